"""The format of one training checkpoint, `step-N/`, and how damage to it is found.

Later formats must keep SHA256SUMS, and the `format` in state.json, so that this code knows them.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import fields, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import torch

from dsv3.checkpoint.resume.chunks import METADATA, Reader
from dsv3.config import Config
from dsv3.config.config_json import updated
from dsv3.config.lora import Lora, Size, as_flags, with_sizes
from dsv3.errors import UsageError
from dsv3.files import brief, file_error, printable
from dsv3.run_states import CONFIG, STATE, SUMS, check_sum, read_sums
from dsv3.run_states import step_folders as step_folders

FORMAT = 1
# For LoRA and Muon, whose checkpoints a reader of format 1 would take for damaged ones.
LATER_FORMAT = 2
# config.json has the tokenizer's ids for these. state.json has those that the run was given.
_TOKEN_IDS = "bos_token_id", "eos_token_id"


class DamagedError(UsageError):
    """An older checkpoint may serve instead."""


class Position(NamedTuple):
    """Where a run stands."""

    step: int
    sequences: int  # How many it has trained on: its place in the data.
    settings: dict[str, Any]  # Its schedule, seed and data, to tell whether they have changed.
    metrics: dict[str, Any]  # Of that step.


class StepFolder:
    """Opening one checks all but its data files, which `verify` does."""

    def __init__(self, path: Path) -> None:
        self.path = path
        with self.reading():
            self.sums = read_sums(path)
            self._verify(STATE)
            state = json.loads((path / STATE).read_bytes())
            version = state["format"]
            known = version == _format(state)
        if not known:
            reads = f"this dsv3 reads {FORMAT}, and {LATER_FORMAT} with LoRA or Muon"
            raise file_error(path, f"its format is {brief(version)}, and {reads}. Upgrade dsv3.")
        with self.reading():
            self.position = Position(*(state[name] for name in Position._fields))
            if tuple(map(type, self.position)) != (int, int, dict, dict):
                raise ValueError(f"{STATE} has a field of the wrong type")
            self._verify(CONFIG)
            self._verify(METADATA)
            self.config = Config.load(path / CONFIG)
            self.given = replace(self.config, **state.get("token_ids", {}))
            self.lora: Lora | None = None
            self.base: tuple[Any, Any] = None, None  # Its name and its fingerprint.
            if saved := state.get("lora"):
                sizes = {name: Size(*size) for name, size in saved["sizes"].items()}
                self.lora = with_sizes(Lora(saved["rank"], saved["alpha"], saved["targets"]), sizes)
                self.base = state["base"]["name"], state["base"]["fingerprint"]

    def verify(self, rank: int = 0, ranks: int = 1) -> None:
        """Reads this rank's share of the files."""
        with self.reading():
            for name in sorted(self.sums.keys() - {STATE, CONFIG, METADATA})[rank::ranks]:
                self._verify(name)

    @cached_property
    def reader(self) -> Reader:
        with self.reading():
            return Reader(self.path, self.sums)

    def require_model(self, config: Config) -> None:
        changed = [
            f"{name}={getattr(self.given, name)}, not {getattr(config, name)}"
            for name in (field.name for field in fields(Config) if field.compare)
            if getattr(config, name) not in (getattr(self.given, name), getattr(self.config, name))
        ]
        if changed:
            raise file_error(
                self.path,
                f"it holds another model, with {'; '.join(changed)}. Give the --model and --set "
                "that the run began with, or another --out.",
            )

    def require_adapter(self, lora: Lora | None, base: tuple[Any, Any]) -> None:
        """`lora` has its sizes. A `base` whose fingerprint is not known yet passes."""
        if (self.lora and self.lora._sizes) != (lora and lora._sizes):
            was, now = as_flags(self.lora), as_flags(lora)
            cause = f"it was trained with {was}, and this command has {now}"
            fix = "Give the LoRA flags or the --adapter that the run began with, or another --out."
            raise file_error(self.path, f"{cause}{', on other matrices' * (was == now)}. {fix}")
        if lora and base[1] not in (None, self.base[1]):
            raise file_error(
                self.path,
                f"its adapter was trained on the base {self.base[0]}, and {base[0]} holds other "
                "weights. Give the --model that the run began with, or another --out.",
            )

    @contextmanager
    def reading(self) -> Iterator[None]:
        """What fails inside is damage, unless the fault lies with this machine."""
        try:
            yield
        except (DamagedError, MemoryError, torch.OutOfMemoryError):
            raise
        except PermissionError as error:
            raise file_error(error.filename, f"cannot be read: {error.strerror}.") from None
        except Exception as error:
            # torch's refusal of a pickle goes on to advise lifting the restriction.
            cause = re.split(r"\n|\. ", str(error) or repr(error))[0].rstrip(".")
            raise DamagedError(printable(f"{self.path} is damaged: {cause}.")) from None

    def _verify(self, name: str) -> None:
        check_sum(self.path, name, self.sums)


def seal(
    folder: Path,
    sums: Mapping[str, str],
    position: Position,
    config: Config,
    companions: Mapping[str, bytes],
    lora: Lora | None = None,
    base: tuple[Any, Any] = (None, None),
) -> None:
    """Adds all else to the files in `sums`, which the ranks wrote."""
    if unseen := sums.keys() - {path.name for path in folder.iterdir()}:
        cause = f"rank 0 cannot see {min(unseen)}. Give --out a folder that all machines share."
        raise file_error(folder.parent, cause)
    # state.json is listed last, so that a list that is cut short lacks it.
    given = {name: getattr(config, name) for name in _TOKEN_IDS}
    state = {**position._asdict(), "token_ids": given}
    if lora:
        state["base"] = {"name": base[0], "fingerprint": base[1]}
        state["lora"] = {key: getattr(lora, key) for key in ("rank", "alpha", "targets")}
        state["lora"]["sizes"] = lora._sizes
    state = {"format": _format(state), **state}
    ids = json.loads(companions.get(CONFIG, "{}"))
    documents = {CONFIG: updated(config.to_dict(), ids), STATE: state}
    files = {**companions, **{n: json.dumps(d, indent=1).encode() for n, d in documents.items()}}
    sums = {**sums, **{name: hashlib.sha256(data).hexdigest() for name, data in files.items()}}
    files[SUMS] = os.fsencode("".join(f"{digest}  {name}\n" for name, digest in sums.items()))
    for name, data in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        write_durably(folder / name, data)
    for parent in {(folder / name).parent for name in files}:
        sync_folder(parent)


def _format(state: dict[str, Any]) -> int:
    muon = state.get("settings", {}).get("optimizer") == "muon"
    return LATER_FORMAT if muon or "lora" in state else FORMAT


def write_durably(path: Path, data: bytes, mode: str = "wb") -> None:
    with path.open(mode) as file:
        file.write(data)
        file.flush()
        os.fsync(file.fileno())


def sync_folder(folder: Path) -> None:
    """Makes the names in it outlast a power cut, on the file systems that offer this."""
    with suppress(OSError):
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)
