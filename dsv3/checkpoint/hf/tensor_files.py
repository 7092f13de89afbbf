"""The safetensors format: a length, a JSON header, then the tensors' bytes end to end.

The library of that name is the oracle in the tests. It cannot say which tensors of a cut-off file
are lost, nor write a file without holding all of it, so the few lines that do are here.
"""

import json
import math
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dsv3.files import brief, file_error, parse_json, refuse_lfs_pointer

MAX_HEADER_BYTES = 100_000_000  # The format's own limit.
DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
}

Box = tuple[slice, ...]


class Spec(NamedTuple):
    dtype: torch.dtype
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Entry(NamedTuple):
    """A tensor in a file."""

    path: Path
    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def at(self, index: int) -> "Entry":
        step = (self.end - self.start) // self.shape[0]
        start = self.start + index * step
        return self._replace(shape=self.shape[1:], start=start, end=start + step)

    def read(self, box: Box) -> Tensor:
        """A copy of `box`. Only its pages are read, and they are unmapped again on return."""
        dtype = DTYPES[self.dtype]
        try:
            mapped = np.memmap(self.path, f"<i{dtype.itemsize}", "r", self.start, self.shape)
        except (OSError, ValueError) as error:
            raise file_error(self.path, f"changed or became unreadable: {error}.") from None
        return torch.from_numpy(np.array(mapped[box])).view(dtype)


def read_header(path: Path) -> dict[str, Entry]:
    """The tensors that a file promises. In a file that was cut off, some end past its size."""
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
                return Entry(path, dtype, tuple(shape), base + start, base + end)
    raise file_error(path, f"its header is damaged at {brief(name)}. Download it again.")


def write_file(path: Path, specs: Mapping[str, Spec], tensors: Iterable[Tensor]) -> None:
    """Writes `tensors`, which come in the order of `specs`, holding one at a time."""
    codes = {dtype: code for code, dtype in DTYPES.items()}
    header: dict[str, Any] = {"__metadata__": {"format": "pt"}}
    starts, end = {}, 0
    # Wider types go first, so that every tensor is aligned.
    for name, spec in sorted(specs.items(), key=lambda item: -item[1].dtype.itemsize):
        starts[name], end = end, end + spec.nbytes
        span = [starts[name], end]
        header[name] = {"dtype": codes[spec.dtype], "shape": spec.shape, "data_offsets": span}
    text = json.dumps(header, separators=(",", ":")).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        for (name, spec), tensor in zip(specs.items(), tensors, strict=True):
            assert spec == (tensor.dtype, tensor.shape), name
            if tensor.numel():
                file.seek(8 + len(text) + starts[name])
                file.write(tensor.contiguous().view(torch.uint8).numpy().data)
        file.flush()
        os.fsync(file.fileno())
