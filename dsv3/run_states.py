"""Which of a run's saved states is the newest: its final model, or one of its checkpoints.

Nothing here needs torch, so that a config or a tokenizer can be taken from a run as well.
"""

import hashlib
import json
import os
import re
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from dsv3.errors import UsageError
from dsv3.files import file_error

SUMS, STATE, CONFIG = "SHA256SUMS", "state.json", "config.json"
ADAPTER_CONFIG = "adapter_config.json"
_SUM_LINE = "([0-9a-f]{64})  ((?:\\w+/)*[^/\0\n]+)\n"
_UNREADABLE = OSError, ValueError, LookupError, TypeError, RecursionError


def is_step_folder(path: Path) -> bool:
    marked = any(path.glob("*.distcp")) or all((path / name).exists() for name in (SUMS, STATE))
    return marked and not any(path.glob("*.safetensors"))


def step_folders(checkpoints: Path) -> list[Path]:
    """The newest first."""
    found = (re.fullmatch("step-([0-9]+)", path.name) for path in checkpoints.glob("step-*"))
    return [checkpoints / m[0] for m in sorted(filter(None, found), key=lambda m: -int(m[1]))]


def states(folder: Path, masters: bool = False) -> list[Path]:
    """The folders that can stand for a run, the newest first. Any other folder stands for itself.

    With `masters`, a finished run's last checkpoint, which is float32, goes before its model.
    """
    return _states(folder, folder / "model" / CONFIG, masters)


def adapter_states(folder: Path) -> list[Path]:
    """The same for a run with LoRA, whose result is an adapter."""
    if (folder / ADAPTER_CONFIG).exists():
        return [folder]
    return _states(folder, folder / "adapter" / ADAPTER_CONFIG, masters=False)


def refuse_an_adapter(folder: Path) -> None:
    """For a folder that is to hold a model."""
    if not (folder / CONFIG).exists() and (folder / ADAPTER_CONFIG).exists():
        base = None
        with suppress(*_UNREADABLE):
            base = json.loads((folder / ADAPTER_CONFIG).read_bytes())["base_model_name_or_path"]
        raise only_an_adapter(folder, base)


def only_an_adapter(folder: Path, base: str | None) -> UsageError:
    flags = f"--model {base or 'BASE'} --adapter {folder}"
    fix = f"Give {flags}, or make a model of the two with `dsv3 checkpoint merge`."
    return file_error(folder, f"it holds an adapter, and not the weights of its base. {fix}")


def has_vocabulary(folder: Path) -> bool:
    """Whether an adapter's folder brings a tokenizer, which then goes before its base's."""
    return any(any(folder.glob(name)) for name in ("tokenizer.json", "*.model", "*.tiktoken"))


def _states(folder: Path, result: Path, masters: bool) -> list[Path]:
    """`result` is the file that a run writes last of all."""
    if not folder.is_dir() or (folder / CONFIG).exists():
        return [folder]
    steps = step_folders(folder / "checkpoints") or step_folders(folder)
    if result.exists() and (not steps or _is_newest(result, steps[0], masters)):
        return [result.parent]
    if not steps and (folder / "metrics.jsonl").exists():
        cause = "this run has saved no checkpoint or model yet."
        raise file_error(folder, f"{cause} Wait for its first save, or name another folder.")
    return steps or [folder]


def newest_state(folder: Path, masters: bool = False) -> Path:
    """The first of `states` that looks whole. A checkpoint's large files are not read."""
    found = states(folder, masters)
    for path in found if found[1:] else ():
        with suppress(*_UNREADABLE):
            sums = read_sums(path)
            for name in {STATE, CONFIG, *sums}:
                if not name.endswith(".distcp"):
                    check_sum(path, name, sums)
            return path
    return found[0]


def logged_step(run: Path) -> int:
    """The last step in a run's metrics, or 0."""
    with suppress(*_UNREADABLE), (run / "metrics.jsonl").open("rb") as file:
        file.seek(max(file.seek(0, os.SEEK_END) - 2**14, 0))
        return int(json.loads(file.readlines()[-1])["step"])
    return 0


def _is_newest(result: Path, step: Path, masters: bool) -> bool:
    """Times alone cannot tell, since a copy may have lost them. The run must have ended too."""
    with suppress(*_UNREADABLE):
        state = json.loads((step / STATE).read_bytes())
        reached, last = state["step"], state["settings"]["steps"]
        # The log is ahead where the disk had room for the model, but not for the last checkpoint.
        if max(reached, logged_step(result.parent.parent)) < last or (masters and reached >= last):
            return False
    written = step / STATE if (step / STATE).exists() else step
    return result.stat().st_mtime >= written.stat().st_mtime


def read_sums(step: Path) -> dict[str, str]:
    text = os.fsdecode(_regular(step / SUMS).read_bytes())
    if not re.fullmatch(f"(?:{_SUM_LINE})+", text):
        raise ValueError(f"{SUMS} is cut off or garbled")
    return {name: digest for digest, name in re.findall(_SUM_LINE, text)}


def check_sum(step: Path, name: str, sums: Mapping[str, str]) -> None:
    if name not in sums:
        raise ValueError(f"{SUMS} is cut off, or does not list {name}")
    with _regular(step / name).open("rb") as file:
        if hashlib.file_digest(file, "sha256").hexdigest() != sums[name]:
            raise ValueError(f"{name} does not match its checksum")


def _regular(path: Path) -> Path:
    if not path.is_file():
        raise ValueError(f"{path.name} is missing")
    return path
