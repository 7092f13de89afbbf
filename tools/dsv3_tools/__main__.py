"""The `dsv3` command."""

import sys

from dsv3.cli import main as cli

TOOLS = (
    "layouts",
    "memory",
    "plan",
    "bench",
    "compile",
    "conform",
    "compare",
    "checkpoint",
    "plot",
)
COMMANDS = cli.RANK_COMMANDS | {name: f"dsv3_tools.{name}" for name in TOOLS}


def main(argv: list[str] | None = None) -> int:
    return cli.main("dsv3", COMMANDS, argv)


if __name__ == "__main__":
    sys.exit(main())
