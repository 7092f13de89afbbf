"""Choosing a command, reading its flags, and running it."""

import argparse
import json
import sys
import warnings
from importlib import import_module
from pathlib import Path
from typing import Any, NoReturn

from dsv3 import __version__
from dsv3.cli.failure import report
from dsv3.cli.output import show_warning
from dsv3.errors import UsageError, suggestion
from dsv3.files import brief, file_error, read_toml

RANK_COMMANDS = {name: f"dsv3.cli.{name}" for name in ("train", "verify", "generate")}


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        stop = "" if message.endswith((".", "?")) else "."
        raise UsageError(f"{message}{stop} See `{self.prog} --help`.")

    @property
    def flags(self) -> dict[str, argparse.Action]:
        return {flag: action for action in self._actions for flag in action.option_strings}


def main(
    program: str, commands: dict[str, str], argv: list[str] | None = None, default: str = ""
) -> int:
    """`commands` maps each name to its module."""
    argv = sys.argv[1:] if argv is None else argv
    try:
        with warnings.catch_warnings():
            warnings.showwarning = show_warning
            args = parse(program, commands, argv, default)
            status = import_module(commands[args.command]).run(args)
    except (Exception, KeyboardInterrupt) as error:
        return report(error)
    if (dist := sys.modules.get("torch.distributed")) and dist.is_initialized():
        dist.destroy_process_group()
    return status


def parse(
    program: str, commands: dict[str, str], argv: list[str], default: str = ""
) -> argparse.Namespace:
    parser = Parser(prog=program, description="DeepSeek-V3 in PyTorch.")
    parser.add_argument("--version", action="version", version=f"dsv3 {__version__}")
    choices = parser.add_subparsers(dest="command", required=True, metavar="COMMAND")
    for name, path in commands.items():
        module = import_module(path)
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(choices.add_parser(name, help=summary, description=summary))
    if default and (not argv or (argv[0].startswith("-") and argv[0] != "--version")):
        argv = [default, *argv]
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        parser.error(f"There is no command {brief(argv[0])}.{suggestion(argv[0], commands)}")
    args, unknown = parser.parse_known_args(argv)
    own = choices.choices[args.command]
    if unknown:
        word = unknown[0].partition("=")[0]
        own.error(f"{args.command} has no flag {brief(word)}.{suggestion(word, own.flags)}")
    if getattr(args, "config", None):
        args = parser.parse_args([argv[0], *_flags_from(args.config, own), *argv[1:]])
    return args


def _flags_from(path: Path, parser: Parser) -> list[str]:
    """An option file, spelt as the flags that it stands for."""
    flags = []
    for key, value in read_toml(path).items():
        flag = "--" + key.replace("_", "-")
        if flag not in parser.flags or flag in ("--config", "--help"):
            known = [name.removeprefix("--") for name in parser.flags]
            raise file_error(path, f"there is no option {brief(key)}.{suggestion(key, known)}")
        if parser.flags[flag].nargs == 0:
            if not isinstance(value, bool):
                raise file_error(path, f"{key} must be true or false, not {brief(value)}.")
            flags += [flag] * value
        elif flag == "--set" and isinstance(value, dict | list):
            entries = _assignments(value) if isinstance(value, dict) else value
            flags += [f"--set={entry}" for entry in entries]
        else:
            text = ",".join(map(str, value)) if isinstance(value, list) else value
            flags.append(f"{flag}={text}")
    try:
        parser.parse_known_args(flags)
    except UsageError as error:
        if "required" not in str(error):
            raise file_error(path, str(error)) from None
    return flags


def _assignments(table: dict[str, Any]) -> list[str]:
    return [f"{key}={json.dumps(value, default=str)}" for key, value in table.items()]
