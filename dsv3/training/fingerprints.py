"""Telling whether a run's data has changed. It goes by tokens, not paths, since data may move."""

import hashlib
from pathlib import Path

import numpy as np

from dsv3.data.batches import Sequences
from dsv3.data.corpus import default_text
from dsv3.data.token_cache import cached

SAMPLED_SEQUENCES = 64
_CHUNK_ELEMENTS = 2**22
_REMEMBER_ABOVE_BYTES = 2**26  # A larger file is read once, not by every rank of every run.


def of_sequences(data: Sequences) -> str:
    """Their number, and a sample of them. Checkpoints of every version have this."""
    digest = hashlib.sha256()
    for index in range(0, len(data), -(-len(data) // SAMPLED_SEQUENCES)):
        for tensor in data.batch(index, 1, None):
            digest.update(tensor.numpy().tobytes())
    return f"{len(data)} sequences, {digest.hexdigest()[:16]}"


def of_tokens(data: Sequences, source: Path | None) -> str:
    """Every token of `source`, whatever the sequence length and whatever is held out."""
    mapped = [array for array in data.arrays if isinstance(array, np.memmap) and array.filename]
    texts = [_of_file(array, source) for array in mapped] if source else [default_text()]
    return hashlib.sha256("".join(texts).encode()).hexdigest()[:16]


def _of_file(array: np.memmap, source: Path) -> str:
    """The whole file that `array` maps a part of."""
    path = Path(str(array.filename))

    def scan() -> str:
        digest = hashlib.sha256()
        with path.open("rb") as file:  # Read, since pages that were mapped would stay resident.
            file.seek(array.offset)
            while len(ids := np.fromfile(file, array.dtype, _CHUNK_ELEMENTS)):
                digest.update(ids.astype("<u4").data)
        return digest.hexdigest()

    def build(entry: Path) -> None:
        (entry / "digest").write_text(scan())

    if path.stat().st_size <= _REMEMBER_ABOVE_BYTES:
        return scan()
    with cached(source, [path], f"digest of {path.name}", build) as entry:
        return (entry / "digest").read_text()
