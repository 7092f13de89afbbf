"""Finds an adapter's folder. It needs no torch, so that a chat template can be read early."""

from collections.abc import Iterable
from pathlib import Path

from dsv3.files import file_error, user_path
from dsv3.hub import is_hub_name, locate
from dsv3.run_states import ADAPTER_CONFIG, adapter_states, is_step_folder


def locate_adapter(source: str | Path, patterns: Iterable[str]) -> list[Path]:
    """The folders that can stand for `source`, the newest first. A hub's gets these files."""
    if is_hub_name(source) or not (str(source) and (path := user_path(source)).exists()):
        path = locate(source, [ADAPTER_CONFIG, *patterns])
    paths = adapter_states(path)
    if not ((paths[0] / ADAPTER_CONFIG).exists() or is_step_folder(paths[0])):
        cause = f"it has no {ADAPTER_CONFIG}." if path.is_dir() else "this is a file."
        raise file_error(source, f"{cause} Name an adapter's folder, or that of a run with LoRA.")
    return paths
