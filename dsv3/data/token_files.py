"""Opens a .npy of token ids as a memory map, and checks every id in constant memory."""

from pathlib import Path

import numpy as np

from dsv3.data.token_cache import cached
from dsv3.files import file_error, refuse_lfs_pointer, user_path

AS_STREAM = "If the ids are one stream, save them flat: `numpy.save(path, ids.reshape(-1))`."
_SCAN_ELEMENTS = 2**22
_REMEMBER_ABOVE_BYTES = 2**28  # A larger file is scanned once, not by every rank of every run.


def is_token_file(path: Path) -> bool:
    return path.suffix.lower() == ".npy" and path.is_file()


def open_token_file(path: Path) -> np.memmap:
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.read(64))
    except OSError as error:
        raise file_error(path, f"cannot be read: {error.strerror}.") from None
    try:
        ids = np.lib.format.open_memmap(path, mode="r")  # It never unpickles.
    except Exception as error:  # A damaged header raises whatever Python's parser does.
        raise file_error(
            path,
            f"not a whole .npy array of numbers ({error}). If it was cut off, copy it again; "
            "else write it with numpy.save, from rows of equal length.",
        ) from None
    if ids.dtype.kind not in "iu":
        raise file_error(path, f"token ids must be integers, not {ids.dtype}. Use `.astype(int)`.")
    if ids.ndim not in (1, 2) or ids.size == 0 or ids.shape[-1] < 2:
        raise file_error(
            path,
            f"its shape is {list(ids.shape)}. Token ids are a stream [tokens] or ready-made "
            "sequences [rows, seq_len + 1], of at least two tokens."
            + f" {AS_STREAM}"
            * (ids.size > 1),
        )
    return ids


def rows_shape(path: Path | None) -> list[int] | None:
    """The shape of a 2-D .npy file, or None for any other data."""
    if path is None or not is_token_file(path := user_path(path)):
        return None
    return list(ids.shape) if (ids := open_token_file(path)).ndim == 2 else None


def id_range(path: Path, ids: np.memmap) -> tuple[int, int]:
    """The smallest and the largest token id in the file."""
    if ids.nbytes <= _REMEMBER_ABOVE_BYTES:
        return _scan(path, ids)

    def build(entry: Path) -> None:
        (entry / "range").write_text(" ".join(map(str, _scan(path, ids))))

    with cached(path, [path], "range", build) as entry:
        low, high = (entry / "range").read_text().split()
        return int(low), int(high)


def _scan(path: Path, ids: np.memmap) -> tuple[int, int]:
    ranges = []
    with path.open("rb") as file:  # Read, since pages that were mapped would stay resident.
        file.seek(ids.offset)
        for start in range(0, ids.size, _SCAN_ELEMENTS):
            part = np.fromfile(file, ids.dtype, min(_SCAN_ELEMENTS, ids.size - start))
            ranges += [int(part.min()), int(part.max())]
    return min(ranges), max(ranges)
