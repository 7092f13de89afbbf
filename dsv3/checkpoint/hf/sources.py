"""Opens what stands for a model: a Hugging Face folder, a hub name, a run or a checkpoint.

A hub's files come in the order of their cost: config.json, the other small files, the weights.
"""

import warnings
from pathlib import Path

from dsv3.checkpoint.hf import names
from dsv3.checkpoint.hf.assets import SMALL_FILES, needed_by, read_companions
from dsv3.checkpoint.hf.folder import Folder
from dsv3.checkpoint.hf.step_weights import StepWeights
from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.files import printable, user_path
from dsv3.hub import is_hub_name, locate
from dsv3.run_states import CONFIG, is_step_folder, newest_state, refuse_an_adapter


def preview(
    source: str | Path, changes: names.Changes | None = None, masters: bool = False
) -> Folder:
    """The folder as far as it is known without fetching weights. Nothing is checked yet.

    With `masters`, a finished run gives its last checkpoint rather than its model.
    """
    if is_hub_name(source):
        Config.load(source)
        return Folder(_small_files(source), changes)
    path = locate(source, [CONFIG])
    refuse_an_adapter(path)
    if masters:
        path = newest_state(user_path(source), masters)
    if is_step_folder(path):
        return StepWeights(path, changes, None if path == user_path(source) else user_path(source))
    return Folder(path, changes)


def lacks_weights(source: str | Path, folder: Folder) -> bool:
    """Whether `folder`, the preview of `source`, has weights that are still on the hub."""
    return is_hub_name(source) and bool(folder.problems)


def fetched(source: str | Path, folder: Folder) -> Folder:
    """`folder`, the preview of `source`, with its weights."""
    if not lacks_weights(source, folder):
        return folder
    files = sorted(set(folder.index.values())) or ["*.safetensors"]
    return Folder(locate(source, [CONFIG, *files]), folder.changes)


def opened(source: str | Path, folder: Folder) -> Folder:
    """`folder`, the preview of `source`, fetched and checked against its config."""
    folder = fetched(source, folder).checked()
    for note in folder.notes:
        warnings.warn(printable(f"{folder.path}: {note}"), stacklevel=3)
    return folder


def _small_files(name: str | Path) -> Path:
    """Fetches them, then the code that they name, then what that code needs."""
    path, asked = locate(name, SMALL_FILES), set[str]()
    while True:
        files = read_companions(path) | {CONFIG: (path / CONFIG).read_bytes()}
        if not (wanted := needed_by(files) - files.keys() - asked):
            return path
        asked |= wanted
        try:
            path = locate(name, [CONFIG, *sorted(wanted)])
        except UsageError as error:
            message = f"{error} Going on, but a saved model may lack some of the publisher's code."
            warnings.warn(message, stacklevel=1)
