"""From a path to the rows for training and for validation."""

import warnings
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np

from dsv3.data.chat_template import ChatTemplate
from dsv3.data.corpus import default_text
from dsv3.data.packing import piece_rows
from dsv3.data.rows import Examples, ReadyMade, Sequences, Windows
from dsv3.data.token_cache import Tokens, tokenise
from dsv3.data.token_files import AS_STREAM, id_range, is_token_file, open_token_file, rows_shape
from dsv3.data.tokenizer import Tokenizer
from dsv3.data.turns import NOTES
from dsv3.errors import UsageError
from dsv3.files import file_error, path_suggestion, printable, user_path

HELD_OUT_ONE_IN = 20
MAX_HELD_OUT = 1024
LONG_ROW = 1025  # Ready-made rows that are longer than this, and than their number, get a warning.


def ready_made_length(path: Path | None) -> int | None:
    """The sequence length of a 2-D .npy file, or None for data that can be cut to any length."""
    if path is None or not (shape := rows_shape(path := existing(path))):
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
    template: ChatTemplate | None = None,
    pack: bool = False,
) -> tuple[Sequences, Sequences | None]:
    """The training and validation sequences. Without `eval_data`, the text's end is held out."""
    if seq_len < 1:
        raise UsageError(f"--seq-len must be at least 1, not {seq_len}.")
    data, eval_data = (None if path is None else existing(path) for path in (data, eval_data))
    loader = Loader(tokenizer, seq_len, vocab_size, template, pack)
    train, held_out = loader.load(data, hold_out=eval_data is None)
    if eval_data is not None:
        held_out, _ = replace(loader, pack=pack and not is_token_file(eval_data)).load(eval_data)
    first = train.parts[0]
    if isinstance(first, Windows) and len(train) == len(first) and len(first.stream) <= seq_len:
        raise file_error(
            data or "The default text",
            f"its {len(first.stream):,} tokens are too few for one sequence, which takes "
            f"{seq_len + 1:,}. Give more data, or a smaller --seq-len.",
        )
    return train, held_out or None


def existing(path: Path) -> Path:
    path = user_path(path)
    try:
        path.stat()
    except OSError as error:
        raise file_error(
            path, f"cannot be read: {error.strerror}.{path_suggestion(path)}"
        ) from None
    return path


@dataclass(frozen=True)
class Loader:
    tokenizer: Tokenizer
    seq_len: int
    vocab_size: int
    template: ChatTemplate | None = None
    pack: bool = False
    tail: bool = False  # Whether a stream's last tokens get a row, though they don't fill it.

    def load(self, path: Path | None, hold_out: bool = False) -> tuple[Sequences, Sequences]:
        """The rows of `path`, and those of its end that are held out."""
        if path is not None and is_token_file(path):
            return self._token_rows(path), Sequences(self.seq_len)
        source = path or "The default text"
        tokens = tokenise(path, self.tokenizer, self.template) if path else self._default_tokens()
        if (largest := tokens.summary["largest"]) >= self.vocab_size:
            raise file_error(
                source,
                f"the tokenizer ({self.tokenizer.name}) gives token id {largest}, but the model's "
                f"vocab_size is {self.vocab_size}. Use the model's own tokenizer or, for fresh "
                f"weights, --set vocab_size={self.tokenizer.vocab_size}.",
            )
        sizes = len(tokens.documents), len(tokens.bounds), tokens.summary["conversations"]
        kept = [size - hold_out * min(size // HELD_OUT_ONE_IN, MAX_HELD_OUT) for size in sizes]
        parts: list[Any] = []  # Pairs of a part and its held-out end.
        if not (self.pack and path):
            bounds = tokens.bounds[: kept[1]], tokens.bounds[kept[1] :]
            parts.append(self._windows(tokens.stream, hold_out))
            parts.append([Examples(tokens.examples, some, self.seq_len) for some in bounds])
        if path and (self.pack or len(tokens.chats)):
            parts.append(piece_rows(path, tokens, kept, self.seq_len, self.pack))
        arrays = tokens.stream, tokens.examples, tokens.bounds, tokens.chats, tokens.scored
        rows, held_out = (
            Sequences(self.seq_len, *own, packed=self.pack, arrays=arrays)
            for own in zip(*parts, strict=True)
        )
        if not rows:
            turns = " A conversation needs a turn of the assistant's."
            cause = "there is no text in it to predict."
            raise file_error(source, cause + turns * ("unscored" in tokens.summary["notes"]))
        both = *rows.parts, *held_out.parts
        rows.counts = {
            "records": tokens.summary["records"],
            "cut_records": sum(getattr(part, "cut", 0) for part in both),
            "unscored_records": tokens.summary["unscored"],
        }
        cut_prompts = sum(getattr(part, "cut_prompts", 0) for part in both)
        for message in self._remarks(tokens, rows.counts["cut_records"], cut_prompts):
            warnings.warn(printable(f"{source}: {message}"), stacklevel=3)
        return rows, held_out

    def _windows(self, stream: np.ndarray, hold_out: bool) -> list[Windows]:
        windows, cut = len(Windows(stream, self.seq_len)), len(stream)
        if hold_out and windows > 1:
            cut = (windows - min(max(windows // HELD_OUT_ONE_IN, 1), MAX_HELD_OUT)) * self.seq_len
        return [Windows(ids, self.seq_len, self.tail) for ids in (stream[: cut + 1], stream[cut:])]

    def _remarks(self, tokens: Tokens, cut: int, cut_prompts: int) -> Iterator[str]:
        of_all, notes = f"of {tokens.summary['records']:,} records", tokens.summary["notes"]
        if cut:
            prompts = (
                f", and {cut_prompts:,} of {len(tokens.bounds):,} prompts lose their beginning"
            )
            longest = tokens.summary["longest"] - 1
            fix = f" --seq-len {longest} keeps every completion and conversation whole."
            yield (
                f"{cut:,} {of_all} are cut to fit in {self.seq_len} tokens"
                f"{prompts * bool(cut_prompts)}. What is scored goes on in further rows."
                f"{fix * (longest > self.seq_len)}"
            )
        if unscored := tokens.summary["unscored"]:
            first = f" One is {notes['unscored'][1]}." if "unscored" in notes else ""
            yield f"{unscored:,} {of_all} have nothing scored, and are left out.{first}"
        for note, (count, place) in notes.items():
            if note in NOTES:
                yield f"{count:,} {of_all} {NOTES[note]}. The first is {place}."

    def _default_tokens(self) -> Tokens:
        stream, none = np.array(self.tokenizer.encode(default_text())), np.empty((0, 3), np.int64)
        summary = {"largest": int(stream.max()), "records": 1, "unscored": 0, "conversations": 0}
        ids = stream[:0]
        return Tokens(stream, none, ids, none, ids, ids, none, summary | {"notes": {}})

    def _token_rows(self, path: Path) -> Sequences:
        if self.pack:
            fix = "Leave out --pack, or give the records as JSON Lines."
            raise file_error(path, f"--pack needs records, and a .npy has only token ids. {fix}")
        seq_len, vocab_size = self.seq_len, self.vocab_size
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
        part = ReadyMade(ids) if ids.ndim == 2 else Windows(ids, seq_len, self.tail)
        return Sequences(seq_len, part, arrays=[ids])
