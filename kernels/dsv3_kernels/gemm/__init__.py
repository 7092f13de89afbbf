"""The persistent grouped GEMMs. Each op's first arguments are its two operands and the offsets."""
