"""The `dsv3` command."""

import sys

from dsv3.cli import main as cli

TOOLS = ("layouts", "memory", "plan", "bench", "compile", "checkpoint", "plot")


def main(argv: list[str] | None = None) -> int:
    return cli.main("dsv3", cli.RANK_COMMANDS | {t: f"dsv3_tools.{t}" for t in TOOLS}, argv)


if __name__ == "__main__":
    sys.exit(main())
