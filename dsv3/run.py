"""The entry point for torchrun: `torchrun -m dsv3.run [train|eval|verify|generate|dump] ...`."""

import sys

from dsv3.cli.main import RANK_COMMANDS, main

if __name__ == "__main__":
    sys.exit(main("python -m dsv3.run", RANK_COMMANDS, default="train"))
