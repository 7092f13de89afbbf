"""Reads and writes safetensors files through the library of that name.

Only the header is parsed here. The library refuses a damaged file as a whole, while `audit` must
say which of its tensors are lost.
"""

import math
import os
from pathlib import Path
from typing import Any, NamedTuple

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file
from torch import Tensor

from dsv3.files import brief, file_error, parse_json, refuse_lfs_pointer

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
REOPEN_AFTER_BYTES = 2**26
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "BOOL": torch.bool,  # The rest are for users' own buffers.
    "C64": torch.complex64,
    **{f"I{bits}": getattr(torch, f"int{bits}") for bits in (8, 16, 32, 64)},
    **{f"U{bits}": getattr(torch, f"uint{bits}") for bits in (8, 16, 32, 64)},
}

Box = tuple[slice, ...]


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def specs_of(tensors: dict[str, Tensor]) -> dict[str, Spec]:
    return {name: Spec(tensor.dtype, tuple(tensor.shape)) for name, tensor in tensors.items()}


class Entry(NamedTuple):
    """A tensor as a file's header describes it."""

    path: Path
    name: str
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int


class Reader:
    """Copies boxes out of files. Only the pages that a box touches are read from the disk.

    Those pages stay mapped while their file is open, so it is opened anew at intervals. Opening it
    for every tensor would parse the header each time.
    """

    def __init__(self) -> None:
        self.file: Any = None
        self.path: Path | None = None
        self.touched = 0

    def open(self, path: Path) -> None:
        try:
            with path.open("rb") as file:  # The library takes only paths that are valid UTF-8.
                name = path if str(path).isprintable() else f"/dev/fd/{file.fileno()}"
                self.file, self.path, self.touched = safe_open(name, "pt"), path, 0
        except (OSError, RuntimeError, SafetensorError) as error:
            raise file_error(path, f"safetensors cannot read it: {error}.") from None

    def read(self, entry: Entry, box: Box) -> Tensor:
        if entry.path != self.path or self.touched > REOPEN_AFTER_BYTES:
            self.open(entry.path)
        self.touched += entry.end - entry.start
        # A slice is a view of the file, and would keep all of its pages mapped.
        with torch.device("cpu"):
            part = self.file.get_slice(entry.name)[box or ...]
        return part.clone(memory_format=torch.contiguous_format)


def read_header(path: Path) -> dict[str, Entry]:
    """The tensors that a file's header lists. In a cut-off file, some end past its size."""
    try:
        with path.open("rb") as file:
            refuse_lfs_pointer(path, file.peek(64))
            length = int.from_bytes(file.read(8), "little")
            text = file.read(length) if length <= MAX_HEADER_BYTES else b"?"
    except OSError as error:
        raise file_error(path, f"cannot be read: {error.strerror}.") from None
    if text[:1] not in (b"{", b""):
        raise file_error(path, "this is not a safetensors file. Download it again.")
    if not text or len(text) < length:
        raise file_error(path, "it is cut off or damaged within its header. Download it again.")
    header = parse_json(text.decode(errors="replace"), path)
    header.pop("__metadata__", None)
    entries = {name: _entry(path, name, item, 8 + length) for name, item in header.items()}
    end = 8 + length
    for name, entry in sorted(entries.items(), key=lambda item: (item[1].start, item[1].end)):
        if entry.start != end:
            raise file_error(path, f"its header is damaged: {brief(name)} is out of place.")
        end = entry.end
    return entries


def _entry(path: Path, name: str, item: Any, base: int) -> Entry:
    match item:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, end]}:
            sane = len(shape) <= 8 and all(type(n) is int and n >= 0 for n in (*shape, start, end))
            known = DTYPES.get(dtype)  # Another type is refused later, by the tensor's name.
            if sane and (not known or end - start == Spec(known, tuple(shape)).nbytes):
                return Entry(path, name, dtype, tuple(shape), base + start, base + end)
    raise file_error(path, f"its header is damaged at {brief(name)}. Download it again.")


def write_file(path: Path, tensors: dict[str, Tensor]) -> None:
    """Writes a file and waits until it is on the disk. Any failure is an `OSError`."""
    path.touch()
    mode = path.stat().st_mode  # The library's temporary file is readable by its owner alone.
    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise OSError(str(error)) from error
    path.chmod(mode)
    with path.open("rb+") as file:
        os.fsync(file.fileno())
