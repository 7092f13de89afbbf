"""The command that a run keeps, and how a command with --resume differs from it."""

import json
import os
import shlex
import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import asdict, fields
from pathlib import Path
from typing import Any

from dsv3.checkpoint.resume.manager import CHECKPOINTS, newest_readable
from dsv3.checkpoint.resume.step_folder import StepFolder
from dsv3.cli.flags import launcher
from dsv3.cli.setup import Setup
from dsv3.config import Config
from dsv3.config.presets import PRESETS
from dsv3.data.batches import load_data
from dsv3.data.tokenizer import ByteTokenizer, Tokenizer
from dsv3.errors import UsageError
from dsv3.files import brief, file_error, user_path
from dsv3.training import fingerprints, run_folder

_NO_FLAGS = "data", "data_path", "tokenizer", "tokens", "command"  # Among a checkpoint's settings.
_BEFORE_THEIR_FLAGS = {"pack": False, "qk_clip": None}  # What a checkpoint without them had.
_NOT_KEPT = "help", "config", "out", "resume"
_TOKENISED_ANEW = (
    "The data gives other tokens than the checkpoint was trained with. If the files are the same, "
    "that is because version 0.1.0 tokenised the parts of a text apart, and no flag brings it back."
)


class Command:
    """A command of `train`, from its parser and the values that it was given."""

    def __init__(
        self, parser: ArgumentParser, args: Namespace, config: Config, tokenizer: Tokenizer | None
    ) -> None:
        self.parser, self.given = parser, dict(vars(args))
        self.config, self.tokenizer = config, tokenizer

    def spelt(self, **changes: Any) -> str:
        """For a shell in any folder, with no option file, and without --out and --resume."""
        words, values = [], self.given | changes
        for action in self.parser._actions:
            if action.dest in _NOT_KEPT or (value := values[action.dest]) == action.default:
                continue
            if isinstance(value, bool):
                words.append(action.option_strings[not value])  # The second is --no-FLAG.
                continue
            for item in value if isinstance(value, list) else [value]:
                words += [action.option_strings[0], _word(action.dest, item)]
        start, ranks = values["program"], int(os.getenv("WORLD_SIZE", "1"))
        if ranks > 1:
            start = launcher(ranks, int(os.getenv("LOCAL_WORLD_SIZE", ranks)))
        return f"{start} {shlex.join(['train', *words])}"

    def going_on(self, saved: StepFolder) -> str:
        """The command that goes on unchanged from a checkpoint."""
        kept = saved.position.settings.get("command") or self._rebuilt(saved)
        return run_folder.resuming(kept, saved.path.parent.parent)

    def require_same_model(self, out: Path, setup: Setup | None = None) -> None:
        """Given `setup`, the adapter and its base must be the same too."""
        if saved := newest_readable(out):
            try:
                saved.require_model(self.config)
                if setup:
                    saved.require_adapter(setup.lora, setup.base())
            except UsageError as error:
                raise UsageError(f"{error} {self._advice(saved)}") from None

    def review(self, saved: StepFolder, now: dict[str, Any]) -> None:
        """Refuses, or warns of, the differences between a checkpoint's settings and `now`."""
        step, was = saved.position.step, _BEFORE_THEIR_FLAGS | saved.position.settings
        out, advice = saved.path.parent.parent, self._advice(saved)
        if step > now["steps"]:
            cause = f"the run is at step {step}, past --steps {now['steps']}."
            raise file_error(out, f"{cause} Give --steps {step} or more. {advice}")
        if was.get("data_path") and not now["data_path"] and step < now["steps"]:
            raise file_error(
                out, f"the run was trained with --data {brief(was['data_path'])}. {advice}"
            )
        messages = [*_changed_flags(was, now), *self._changed_data(was, now)]
        if messages and was.get("command") != now["command"] and messages != [_TOKENISED_ANEW]:
            messages[-1] += f" {advice}"
        for message in messages:
            warnings.warn(message, stacklevel=1)

    def warn_of_missing_out(self) -> None:
        """Names the newest run that could be resumed. One of this model is preferred."""
        found = []
        for folder in run_folder.RUNS.glob(f"*/{CHECKPOINTS}"):
            with suppress(UsageError, OSError):
                run_folder.check(folder.parent, resume=True)
                if saved := newest_readable(folder.parent):
                    found.append((saved.config == self.config, saved.path.stat().st_mtime, saved))
        message = "--resume without --out resumes nothing: this run starts over, in a new folder."
        if found:
            saved = max(found, key=lambda entry: entry[:2])[2]
            message += f" The newest run that could be resumed is {saved.path.parent.parent}, "
            message += f"at step {saved.position.step}. {self._advice(saved)}"
        else:
            message += f" No run under {run_folder.RUNS}/ can be resumed; give --out its folder."
        warnings.warn(message, stacklevel=1)

    def _advice(self, saved: StepFolder) -> str:
        return f"To go on unchanged, run:\n  {self.going_on(saved)}"

    def _rebuilt(self, saved: StepFolder) -> str:
        """For a checkpoint that keeps no command: this one, with all that the checkpoint knows."""
        was, fields_then = saved.position.settings, asdict(saved.config)
        changes = {name: was[name] for name in was.keys() - _NO_FLAGS}
        changes["data"] = was.get("data_path") and Path(was["data_path"])
        changes["set"] = self.given["set"] + [
            f"{name}={json.dumps(fields_then[name], separators=(',', ':'))}"
            for name in (field.name for field in fields(Config) if field.compare)
            if getattr(saved.config, name) != getattr(self.config, name)
        ]
        own = self.tokenizer and self.tokenizer.fingerprint()[:16]
        if was.get("tokenizer", own) != own:
            changes["tokenizer"] = saved.path if was["tokenizer"] else None
        return self.spelt(**changes)

    def _changed_data(self, was: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
        def changed(name: str) -> bool:
            return was.get(name, now[name]) != now[name]

        other = "The {} is not the one that the checkpoint was trained with."
        split = "--eval-data was added or left out, which changes how much of --data is held out."
        if changed("tokenizer"):  # Then any text gives other tokens.
            yield other.format("tokenizer")
            if changed("data_path") and changed("tokens"):
                yield "--data was {} and is now {}.".format(*(s["data_path"] for s in (was, now)))
        elif changed("tokens"):
            yield other.format("data")
        elif "tokens" in was:
            yield from [split] * (
                changed("data") and not changed("seq_len") and not changed("pack")
            )
        elif changed("data") and self._sampled(was, self.given["eval_data"]) != was["data"]:
            opposite = None if self.given["eval_data"] else self.given["data"]
            same_file = was.get("data_path") == now["data_path"]
            if self._sampled(was, opposite) == was["data"]:
                yield split
            elif same_file and self.tokenizer and not isinstance(self.tokenizer, ByteTokenizer):
                yield _TOKENISED_ANEW
            else:
                yield other.format("data")

    def _sampled(self, was: dict[str, Any], eval_data: Path | None) -> str | None:
        """The fingerprint that this command's data has at a checkpoint's sequence length."""
        sizes = {"seq_len": was["seq_len"], "vocab_size": self.config.vocab_size}
        with suppress(UsageError), warnings.catch_warnings(action="ignore"):
            tokenizer = self.tokenizer or ByteTokenizer()
            data, _ = load_data(self.given["data"], eval_data, tokenizer, **sizes)
            return fingerprints.of_sequences(data)
        return None


def _changed_flags(was: dict[str, Any], now: dict[str, Any]) -> Iterator[str]:
    for name in now:
        if name not in _NO_FLAGS and was.get(name, now[name]) != now[name]:
            old, new = ("the default" if v is None else brief(v) for v in (was[name], now[name]))
            effect = ", which moves the learning rate's schedule" * name.endswith("steps")
            yield f"--{name.replace('_', '-')} was {old} and is now {new}{effect}."


def _word(name: str, value: Any) -> str:
    if isinstance(value, tuple):
        return ",".join(map(str, value))
    names = {"model": PRESETS, "tokenizer": ["bytes"], "adapter": []}
    local = name in names and str(value).lower() not in names[name] and user_path(value).exists()
    return str(user_path(value).absolute() if local or isinstance(value, Path) else value)
