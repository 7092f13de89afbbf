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
from dsv3.cli.output import prepare_streams, say, show_warning
from dsv3.config import parse_setting
from dsv3.errors import UsageError, suggestion
from dsv3.files import brief, file_error, line_of, parse_toml, read_text

RANK_COMMANDS = {
    name: f"dsv3.cli.{name}" for name in ("train", "eval", "verify", "generate", "dump")
}
MAX_OPTION_CHARACTERS = 2**20
_PATHS_OR_NAMES = "model", "tokenizer", "folder", "source", "adapter"  # They take a hub name too.
_ROPE_TYPE = "type", "rope_type"


class Parser(argparse.ArgumentParser):
    def __init__(self, **options: Any) -> None:
        # An abbreviation that works today would break when a flag is added.
        super().__init__(allow_abbrev=False, **options)

    def error(self, message: str) -> NoReturn:
        stop = "" if message.endswith((".", "?")) else "."
        raise UsageError(f"{message}{stop} See `{self.prog} --help`.")

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        """Refuses an unknown flag here, where the innermost command's own flags are known."""
        parsed, unknown = super().parse_known_args(args, namespace)
        if unknown:
            command, word = self.prog.split()[-1], unknown[0].partition("=")[0]
            self.error(
                f"{command} has no flag {brief(word)}.{suggestion(word.lower(), self.flags)}"
            )
        vars(parsed).setdefault("innermost", self)
        return parsed, unknown

    def exit(self, status: int = 0, message: str | None = None) -> NoReturn:
        sys.stdout.flush()  # After --help, while a closed pipe can still be handled.
        super().exit(status, message)

    def _get_value(self, action: argparse.Action, arg_string: str) -> Any:
        """Refuses an empty path, which pathlib would take for the working folder."""
        if not arg_string and (action.type is Path or action.dest in _PATHS_OR_NAMES):
            fix = "If it comes from a shell variable, set that; the working folder is '.'."
            raise argparse.ArgumentError(action, f"the path is empty. {fix}")
        return super()._get_value(action, arg_string)

    def _check_value(self, action: argparse.Action, value: Any) -> None:
        """Adds the nearest choice, as argparse itself can from Python 3.14."""
        try:
            super()._check_value(action, value)
        except argparse.ArgumentError as error:
            hint = suggestion(str(value).lower(), map(str, action.choices or ()))
            raise argparse.ArgumentError(action, f"{error.message}.{hint}") from None

    @property
    def flags(self) -> dict[str, argparse.Action]:
        return {flag: action for action in self._actions for flag in action.option_strings}


def main(
    program: str, commands: dict[str, str], argv: list[str] | None = None, default: str = ""
) -> int:
    """`commands` maps each name to its module."""
    argv = sys.argv[1:] if argv is None else argv
    prepare_streams()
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
    choices = parser.add_subparsers(dest="command", metavar="COMMAND")
    for name, path in commands.items():
        module = import_module(path)
        summary = (module.__doc__ or "").partition("\n")[0]
        module.add_arguments(choices.add_parser(name, help=summary, description=summary))
    if default and (not argv or (argv[0].startswith("-") and argv[0] != "--version")):
        argv = [default, *argv]
    if argv and not argv[0].startswith("-") and argv[0] not in commands:
        parser.error(f"There is no command {brief(argv[0])}.{suggestion(argv[0], commands)}")
    args = parser.parse_args(argv)
    if not args.command:  # argparse's own check would come first, and hide a misspelt flag.
        parser.error(f"Give a command: {', '.join(commands)}.")
    if getattr(args, "config", None):
        words = len(args.innermost.prog.split()) - len(program.split())  # Two in `plot memory`.
        options = _flags_from(args.config, args, choices.choices.get("train", parser))
        args = parser.parse_args([*argv[:words], *options, *argv[words:]])
    del args.innermost
    args.program = program
    return args


def _flags_from(path: Path, given: argparse.Namespace, train: Parser) -> list[str]:
    """An option file, spelt as the flags that it stands for. A run's file serves the tools too."""
    parser, text = given.innermost, read_text(path, MAX_OPTION_CHARACTERS)
    if text.lstrip().startswith("{"):
        raise file_error(path, "--config takes a TOML file of flags. Give config.json to --model.")
    options: dict[str, list[str]] = {}
    for key, value in parse_toml(text, path).items():
        flag, place = "--" + key.replace("_", "-"), [key]
        if flag in train.flags and flag not in parser.flags:
            say(f"{path}: passing over {key}, an option of train", aside=True)
            continue
        try:
            words = _spelt(key, flag, value, parser)
            if options.setdefault(flag, words) != words:
                raise UsageError(f"{flag[2:]} has two different values. Keep one.")
            parser.parse_args(words)
            if flag == "--set":
                for setting in (word.removeprefix("--set=") for word in words):
                    place = [setting.partition("=")[0], key]
                    parse_setting(setting)
        except ValueError as error:
            raise file_error(path, str(error), line_of(text, place)) from None
        # Flags that gather would add to the file's values. Of settings, the last wins anyway.
        if (
            flag != "--set"
            and _gathers(parser.flags[flag])
            and getattr(given, parser.flags[flag].dest)
        ):
            options[flag] = []
    return [word for words in options.values() for word in words]


def _spelt(key: str, flag: str, value: Any, parser: Parser) -> list[str]:
    if flag == "--set" and isinstance(value, dict):
        return [f"--set={_setting(*entry)}" for entry in value.items()]
    if flag not in parser.flags or flag in ("--config", "--help"):
        hint = suggestion(key.lower(), (name.removeprefix("--") for name in parser.flags))
        if isinstance(value, dict):
            hint += " Options go at the top of the file, under no heading."
        raise UsageError(f"there is no option {brief(key)}.{hint}")
    if isinstance(value, dict):
        raise UsageError(f"{key} takes a value, not a table. A config's fields go under [set].")
    if parser.flags[flag].nargs == 0:
        if not isinstance(value, bool):
            raise UsageError(f"{key} must be true or false, not {brief(value)}.")
        opposite = f"--no-{flag[2:]}"
        return [flag] if value else [opposite] * (opposite in parser.flags)
    several = isinstance(value, list) and _gathers(parser.flags[flag])
    if several and flag == "--prompt-ids":  # A list of numbers is one prompt.
        several = not all(str(item).isdigit() for item in value)
    values = value if several else [value]
    return [f"{flag}={','.join(map(str, v)) if isinstance(v, list) else v}" for v in values]


def _gathers(action: argparse.Action) -> bool:
    return isinstance(action.default, list)


def _setting(key: str, value: Any) -> str:
    # TOML also makes such a table of `rope_scaling.factor = 8`.
    if key == "rope_scaling" and isinstance(value, dict) and value.keys().isdisjoint(_ROPE_TYPE):
        advice = 'To change one, quote its key: "rope_scaling.factor" = 8.'
        warnings.warn(f"a rope_scaling table replaces all of YaRN's fields. {advice}", stacklevel=1)
    return f"{key}={value if isinstance(value, str) else json.dumps(value, default=str)}"
