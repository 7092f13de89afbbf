"""Cuts records into pieces that fit a row, and packs the pieces into rows.

The table of rows is built once and kept in the token cache. It is read and written as a stream, so
memory depends on the length of a row, and not on the number of records.
"""

import os
import struct
import weakref
from bisect import bisect_left, bisect_right
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from tempfile import TemporaryFile
from typing import NamedTuple

import numpy as np

from dsv3.data.token_cache import Tokens, cached, mapped

DOCUMENT, EXAMPLE, CHAT = range(3)
_NAMES = "kept", "held-out"
_INTEGER = np.dtype(np.int64)
_BLOCK = 4096  # Records that are read at once.
_PLACE, _LINKED, _NUMBER = struct.Struct("4q"), struct.Struct("5q"), struct.Struct("q")

# A piece's kind of record, and in that kind's array its start, its first target and its end.
Place = tuple[int, int, int, int]


class Piece(NamedTuple):
    """A record, or as much of one as fits in a row."""

    ids: np.ndarray
    scored: np.ndarray


class _Stored:
    """The file of a mapped array. Its slices are read, since mapped pages would stay resident."""

    def __init__(self, array: np.ndarray) -> None:
        self.dtype, self.shape = array.dtype, array.shape
        if isinstance(array, np.memmap):  # An empty one has no file.
            self.path, self.row_bytes = Path(str(array.filename)), array.strides[0]
            self.descriptor = os.open(self.path, os.O_RDONLY)
            weakref.finalize(self, os.close, self.descriptor)

    def read(self, start: int, end: int) -> np.ndarray:
        data = os.pread(self.descriptor, (end - start) * self.row_bytes, start * self.row_bytes)
        return np.frombuffer(data, self.dtype).reshape(-1, *self.shape[1:])

    def rows(self, first: int, last: int) -> Iterator[list[int]]:
        for start in range(first, last, _BLOCK):
            yield from self.read(start, min(start + _BLOCK, last)).tolist()


class PieceRows:
    def __init__(self, tokens: Tokens, table: Path) -> None:
        self.ids = [_Stored(ids) for ids in (tokens.stream, tokens.examples, tokens.chats)]
        self.scored, self.cut = _Stored(tokens.scored), int(table.with_suffix(".cut").read_text())
        self.places = _Stored(mapped(table.with_suffix(".places"), _INTEGER).reshape(-1, 4))
        self.edges = _Stored(mapped(table.with_suffix(".edges"), _INTEGER))

    def __len__(self) -> int:
        return self.edges.shape[0] - 1

    def __getitem__(self, index: int) -> list[Piece]:
        pieces = []
        for kind, start, target, end in self.places.rows(*self.edges.read(index, index + 2)):
            scored = np.arange(start, end) >= target
            if kind == CHAT:
                scored &= self.scored.read(start, end)
            pieces.append(Piece(self.ids[kind].read(start, end), scored))
        return pieces


def piece_rows(
    source: Path, tokens: Tokens, kept: Sequence[int], seq_len: int, pack: bool
) -> list[PieceRows]:
    """The rows of the first `kept` documents, examples and conversations, and those of the rest.

    Without `pack` they hold only the conversations, with a row for each piece.
    """
    bounds = tokens.documents, tokens.bounds, tokens.chat_bounds
    kinds = [kind for kind in (DOCUMENT, EXAMPLE, CHAT) if pack or kind == CHAT]
    files = {kind: _Stored(bounds[kind]) for kind in kinds if len(bounds[kind])}

    def build(entry: Path) -> None:
        edges = [*kept[:CHAT], bisect_left(tokens.chat_bounds[:, 1], kept[CHAT])]
        for held_out, name in enumerate(_NAMES):
            cutter = _Cutter(tokens, seq_len)
            places = (
                place
                for kind, file in files.items()
                for ends in [(edges[kind], len(bounds[kind])) if held_out else (0, edges[kind])]
                for place in cutter.places(kind, file.rows(*ends))
            )
            rows = first_fit(places, seq_len + 1, entry) if pack else ([p] for p in places)
            _write(rows, entry / name)
            (entry / name).with_suffix(".cut").write_text(str(cutter.cut))

    # The files lie in `home/entry/`, and the home's name stands for the tokenizer and template.
    paths = [file.path for file in files.values()]
    home = {path.parent.parent.name for path in paths}
    holds_out = sum(kept) < sum(map(len, bounds[:CHAT])) + tokens.summary["conversations"]
    variant = f"rows {home} {seq_len} {pack} {holds_out}"
    with cached(source, paths, variant, build) as entry:
        return [PieceRows(tokens, entry / name) for name in _NAMES]


def first_fit(places: Iterable[Place], room: int, folder: Path) -> Iterator[list[Place]]:
    """First-fit decreasing: each row takes the longest piece that still fits, until none does.

    The pieces wait in a file in `folder`, where each points to the one before it of its length.
    """
    newest: dict[int, int] = {}
    with TemporaryFile(dir=folder) as file:
        for number, place in enumerate(places):
            length = place[3] - place[1]
            file.write(_LINKED.pack(*place, newest.get(length, -1)))
            newest[length] = number
        file.flush()
        lengths = sorted(newest)
        while lengths:
            row, left = [], room
            while fitting := bisect_right(lengths, left):
                length = lengths[fitting - 1]
                linked = os.pread(file.fileno(), _LINKED.size, newest[length] * _LINKED.size)
                kind, start, target, end, newest[length] = _LINKED.unpack(linked)
                if newest[length] < 0:
                    del lengths[fitting - 1]
                row.append((kind, start, target, end))
                left -= length
            yield sorted(row)


class _Cutter:
    """Gives every scored token to one piece, and counts the records that don't stay whole."""

    def __init__(self, tokens: Tokens, seq_len: int) -> None:
        self.scored, self.seq_len = _Stored(tokens.scored), seq_len
        self.cut, self.last_cut = 0, -1

    def places(self, kind: int, bounds: Iterable[list[int]]) -> Iterator[Place]:
        room, half = self.seq_len + 1, max(self.seq_len // 2, 1)
        for start, middle, end in bounds:
            target = start + 1 if kind == CHAT else max(middle, start + 1)
            if target >= end:
                continue
            if end - start <= room:
                yield kind, start, target, end
            elif kind == CHAT:
                self.cut += middle != self.last_cut  # A conversation may have several sequences.
                self.last_cut = middle
                targets = start + np.flatnonzero(self.scored.read(start, end))
                while len(targets):  # Each piece has half a row or more before its first target.
                    first = max(start, min(end - room, int(targets[0]) - half))
                    own, targets = np.split(targets, [np.searchsorted(targets, first + room)])
                    yield kind, first, int(own[0]), int(own[-1]) + 1
            else:  # As `Examples` cuts them, so that packing changes no token's context.
                self.cut += 1
                for at in range(max(start, min(end - room, middle - half)), end - 1, self.seq_len):
                    yield kind, at, max(target, at + 1), min(at + room, end)


def _write(rows: Iterable[list[Place]], table: Path) -> None:
    with (
        table.with_suffix(".places").open("wb") as places,
        table.with_suffix(".edges").open("wb") as edges,
    ):
        count = 0
        edges.write(_NUMBER.pack(count))
        for row in rows:
            places.writelines(_PLACE.pack(*place) for place in row)
            edges.write(_NUMBER.pack(count := count + len(row)))
