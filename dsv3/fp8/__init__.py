"""Block-scaled FP8 outside the kernels: linears, stored weights, and tokens on their way."""
