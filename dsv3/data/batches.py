"""Cuts tokens into sequences and batches. Their order follows from the seed and the position."""

import hashlib
import warnings
from pathlib import Path

import numpy as np
import torch
from torch import Tensor

from dsv3.data.corpus import default_text
from dsv3.data.token_cache import Tokens, tokenise
from dsv3.data.token_files import AS_STREAM, id_range, is_token_file, open_token_file, rows_shape
from dsv3.data.tokenizer import Tokenizer
from dsv3.errors import UsageError
from dsv3.files import file_error, path_suggestion, printable, user_path

HELD_OUT_ONE_IN = 20
MAX_HELD_OUT = 1024
LONG_ROW = 1025  # Ready-made rows that are longer than this, and than their number, get a warning.

Row = tuple[np.ndarray, int]  # At most seq_len + 1 ids, and how many at the start are not scored.


class Windows:
    """Rows cut from a stream of tokens. The last token of a row is the first of the next."""

    def __init__(self, stream: np.ndarray, seq_len: int) -> None:
        self.stream, self.seq_len = stream, seq_len

    def __len__(self) -> int:
        # What is left after the last whole window is dropped, unless it is all there is.
        return max((len(self.stream) - 1) // self.seq_len, int(len(self.stream) > 1))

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
        self.cut_prompts = 0
        totals = [0]
        for start in range(0, len(bounds), self.BLOCK):
            first, rows = self._rows(bounds[start : start + self.BLOCK])
            self.cut_prompts += int((first > bounds[start : start + self.BLOCK, 0]).sum())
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

    def __init__(self, seq_len: int, *parts: Windows | ReadyMade | Examples) -> None:
        self.seq_len, self.parts = seq_len, parts

    def __len__(self) -> int:
        return sum(len(part) for part in self.parts)

    def batch(self, start: int, count: int, seed: int | None) -> tuple[Tensor, Tensor]:
        """Returns the tokens and the loss mask, both [count, seq_len + 1] on the CPU.

        They are the sequences from position `start` on, in an endless order that holds every
        sequence once an epoch. `seed` shuffles each epoch; None keeps the order of the files.
        """
        tokens = np.zeros((count, self.seq_len + 1), np.int64)
        scored = np.zeros((count, self.seq_len + 1), np.bool_)
        size = len(self)
        for row in range(count):
            epoch, index = divmod(start + row, size)
            if seed is not None:
                index = shuffled(index, size, f"{seed} {epoch}")
            ids, unscored = self._row(index)
            tokens[row, : len(ids)] = ids
            scored[row, unscored : len(ids)] = True
        return torch.from_numpy(tokens), torch.from_numpy(scored)

    def positions(self, start: int, count: int, seed: int | None) -> Tensor | None:
        return None

    def _row(self, index: int) -> Row:
        for part in self.parts:
            if index < len(part):
                return part[index]
            index -= len(part)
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


def ready_made_length(path: Path | None) -> int | None:
    """The sequence length of a 2-D .npy file, or None for data that can be cut to any length."""
    if path is None or not (shape := rows_shape(path := _existing(path))):
        return None
    rows, width = shape
    if rows == 1 or width == 2 or width > max(rows, LONG_ROW):
        message = (
            f"{path}: its shape is {shape}, so it is read as {rows:,} ready-made "
            f"sequence{'s' * (rows > 1)}, with --seq-len {width - 1}. {AS_STREAM}"
        )
        warnings.warn(printable(message), stacklevel=2)
    return width - 1


def load_data(
    data: Path | None,
    eval_data: Path | None,
    tokenizer: Tokenizer,
    *,
    seq_len: int,
    vocab_size: int,
) -> tuple[Sequences, Sequences | None]:
    """The training and validation sequences. Without `eval_data`, the text's end is held out."""
    if seq_len < 1:
        raise UsageError(f"--seq-len must be at least 1, not {seq_len}.")
    data, eval_data = (None if path is None else _existing(path) for path in (data, eval_data))
    train, held_out = _load(data, tokenizer, seq_len, vocab_size, hold_out=eval_data is None)
    if eval_data is not None:
        held_out, _ = _load(eval_data, tokenizer, seq_len, vocab_size, hold_out=False)
    first = train.parts[0]
    if isinstance(first, Windows) and len(train) == len(first) and len(first.stream) <= seq_len:
        raise file_error(
            data or "The default text",
            f"its {len(first.stream):,} tokens are too few for one sequence, which takes "
            f"{seq_len + 1:,}. Give more data, or a smaller --seq-len.",
        )
    return train, held_out or None


def _existing(path: Path) -> Path:
    path = user_path(path)
    try:
        path.stat()
    except OSError as error:
        raise file_error(
            path, f"cannot be read: {error.strerror}.{path_suggestion(path)}"
        ) from None
    return path


def _load(
    path: Path | None, tokenizer: Tokenizer, seq_len: int, vocab_size: int, hold_out: bool
) -> tuple[Sequences, Sequences]:
    if path is not None and is_token_file(path):
        return Sequences(seq_len, _token_rows(path, seq_len, vocab_size)), Sequences(seq_len)
    source = path or "The default text"
    stream, ids, bounds, largest = tokenise(path, tokenizer) if path else _default_tokens(tokenizer)
    if largest >= vocab_size:
        raise file_error(
            source,
            f"the tokenizer ({tokenizer.name}) gives token id {largest}, but the model's "
            f"vocab_size is {vocab_size}. Use the model's own tokenizer or, for fresh weights, "
            f"--set vocab_size={tokenizer.vocab_size}.",
        )
    windows, cut, kept = len(Windows(stream, seq_len)), len(stream), len(bounds)
    if hold_out:
        kept -= min(kept // HELD_OUT_ONE_IN, MAX_HELD_OUT)
    if hold_out and windows > 1:
        cut = (windows - min(max(windows // HELD_OUT_ONE_IN, 1), MAX_HELD_OUT)) * seq_len
    examples, tail = Examples(ids, bounds[:kept], seq_len), Examples(ids, bounds[kept:], seq_len)
    if cut_prompts := examples.cut_prompts + tail.cut_prompts:
        message = (
            f"{source}: {cut_prompts:,} of {len(bounds):,} prompts lose their beginning, to fit "
            f"in {seq_len} tokens. A larger --seq-len keeps them whole."
        )
        warnings.warn(printable(message), stacklevel=3)
    sequences = Sequences(seq_len, Windows(stream[: cut + 1], seq_len), examples)
    if not sequences:
        raise file_error(source, "there is no text in it to predict.")
    return sequences, Sequences(seq_len, Windows(stream[cut:], seq_len), tail)


def _default_tokens(tokenizer: Tokenizer) -> Tokens:
    stream = np.array(tokenizer.encode(default_text()))
    return Tokens(stream, stream[:0], np.empty((0, 3), np.int64), int(stream.max()))


def _token_rows(path: Path, seq_len: int, vocab_size: int) -> Windows | ReadyMade:
    ids = open_token_file(path)
    if ids.ndim == 2 and ids.shape[1] != seq_len + 1:
        raise file_error(
            path,
            f"its shape is {list(ids.shape)}, so its rows are sequences for --seq-len "
            f"{ids.shape[1] - 1}, not {seq_len}. Use that length. {AS_STREAM}",
        )
    low, high = id_range(path, ids)
    if low < 0 or high >= vocab_size:
        raise file_error(
            path,
            f"it holds token id {low if low < 0 else high}, but the model's vocab_size of "
            f"{vocab_size} allows 0 to {vocab_size - 1}. Make it with the model's tokenizer.",
        )
    return ReadyMade(ids) if ids.ndim == 2 else Windows(ids, seq_len)
