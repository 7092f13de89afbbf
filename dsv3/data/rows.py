"""Cuts tokens into sequences and batches. Their order follows from the seed and the position."""

import hashlib
from collections.abc import Iterator, Sequence

import numpy as np
import torch
from torch import Tensor

from dsv3.data.packing import Piece, PieceRows

Row = tuple[np.ndarray, int]  # At most seq_len + 1 ids, and how many at the start are not scored.


class Windows:
    """Rows cut from a stream of tokens. The last token of a row is the first of the next."""

    def __init__(self, stream: np.ndarray, seq_len: int, tail: bool = False) -> None:
        self.stream, self.seq_len, self.tail = stream, seq_len, tail

    def __len__(self) -> int:
        # Without `tail`, what follows the last whole window is dropped, unless it is all there is.
        whole, rest = divmod(max(len(self.stream) - 1, 0), self.seq_len)
        return whole + bool(rest and (self.tail or not whole))

    def __getitem__(self, index: int) -> Row:
        return self.stream[index * self.seq_len : (index + 1) * self.seq_len + 1], 0


class ReadyMade:
    """The rows of a 2-D array of token ids, as they are."""

    def __init__(self, rows: np.ndarray) -> None:
        self.rows = rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Row:
        return self.rows[index], 0


class Examples:
    """A row for each prompt with its completion. A long completion goes on in further rows."""

    BLOCK = 1024  # Rows are counted by blocks of examples, so that the index stays small.

    def __init__(self, ids: np.ndarray, bounds: np.ndarray, seq_len: int) -> None:
        self.ids, self.bounds, self.seq_len = ids, bounds, seq_len
        self.cut_prompts = self.cut = 0
        totals = [0]
        for start in range(0, len(bounds), self.BLOCK):
            first, rows = self._rows(bounds[start : start + self.BLOCK])
            shortened = first > bounds[start : start + self.BLOCK, 0]
            self.cut_prompts += int(shortened.sum())
            self.cut += int((shortened & (rows > 0) | (rows > 1)).sum())
            totals.append(totals[-1] + int(rows.sum()))
        self.rows_before = np.array(totals)

    def __len__(self) -> int:
        return int(self.rows_before[-1])

    def __getitem__(self, index: int) -> Row:
        block = int(np.searchsorted(self.rows_before, index, side="right")) - 1
        bounds = self.bounds[block * self.BLOCK : (block + 1) * self.BLOCK]
        first, rows = self._rows(bounds)
        ends = self.rows_before[block] + rows.cumsum()
        example = int(np.searchsorted(ends, index, side="right"))
        start = first[example] + (index - ends[example] + rows[example]) * self.seq_len
        _, completion, end = bounds[example]
        return self.ids[start : min(start + self.seq_len + 1, end)], max(completion - start, 0)

    def _rows(self, bounds: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Where each example's first row starts, and how many rows it has."""
        start, completion, end = np.asarray(bounds).T
        # A prompt loses its beginning to make the example fit, but keeps at least half a row.
        latest = np.minimum(end - self.seq_len - 1, completion - max(self.seq_len // 2, 1))
        first = np.maximum(start, latest)
        return first, np.where(end > completion, -((first + 1 - end) // self.seq_len), 0)


class Sequences:
    """Rows of `seq_len + 1` tokens: all but the last are inputs, all but the first targets."""

    def __init__(
        self,
        seq_len: int,
        *parts: Windows | ReadyMade | Examples | PieceRows,
        packed: bool = False,
        arrays: Sequence[np.ndarray] = (),
    ) -> None:
        """`arrays` are all that the rows are cut from."""
        self.seq_len, self.parts, self.packed, self.arrays = seq_len, parts, packed, arrays
        self.counts: dict[str, int] = {}  # Of the file's records: all, cut and unscored.

    def __len__(self) -> int:
        return sum(len(part) for part in self.parts)

    def batch(self, start: int, count: int, seed: int | None) -> tuple[Tensor, Tensor]:
        """Returns the tokens and the loss mask, both [count, seq_len + 1] on the CPU.

        They are the sequences from position `start` on, in an endless order that holds every
        sequence once an epoch. `seed` shuffles each epoch; None keeps the order of the files.
        """
        tokens = np.zeros((count, self.seq_len + 1), np.int64)
        scored = np.zeros((count, self.seq_len + 1), np.bool_)
        for row, pieces in enumerate(self.rows(start, count, seed)):
            ids, mask = map(np.concatenate, zip(*pieces, strict=True))
            tokens[row, : len(ids)], scored[row, : len(ids)] = ids, mask
        return torch.from_numpy(tokens), torch.from_numpy(scored)

    def positions(self, start: int, count: int, seed: int | None) -> Tensor | None:
        """The position_ids of the same rows, if they are packed. Padding counts as a record."""
        if not self.packed:
            return None
        positions = np.zeros((count, self.seq_len + 1), np.int64)
        for row, pieces in enumerate(self.rows(start, count, seed)):
            lengths = [len(piece.ids) for piece in pieces]
            lengths.append(self.seq_len + 1 - sum(lengths))
            positions[row] = np.concatenate([np.arange(length) for length in lengths])
        return torch.from_numpy(positions)

    def rows(self, start: int, count: int, seed: int | None) -> Iterator[list[Piece]]:
        """The same rows without their padding, each as the records in it."""
        size = len(self)
        for position in range(start, start + count):
            epoch, index = divmod(position, size)
            yield self._row(index if seed is None else shuffled(index, size, f"{seed} {epoch}"))

    def _row(self, index: int) -> list[Piece]:
        for part in self.parts:
            if index >= len(part):
                index -= len(part)
            elif isinstance(part, PieceRows):
                return part[index]
            else:
                ids, unscored = part[index]
                return [Piece(ids, np.arange(len(ids)) >= unscored)]
        raise IndexError(index)


def shuffled(index: int, size: int, key: str) -> int:
    """Element `index` of the permutation of `range(size)` that `key` names, without a table.

    A Feistel network permutes numbers of 2 × `bits` bits. Applying it until the result is below
    `size` narrows that to a permutation of `range(size)`.
    """
    bits = max(2, (size.bit_length() + 1) // 2)
    while True:
        left, right = divmod(index, 1 << bits)
        for turn in range(6):
            noise = hashlib.blake2b(f"{key} {turn} {right}".encode(), digest_size=8).digest()
            left, right = right, (left + int.from_bytes(noise)) % (1 << bits)
        index = left << bits | right
        if index < size:
            return index
