"""Tokenises a stream of records, a batch at a time, into the files of a cache entry."""

import json
import os
from collections.abc import Iterable, Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import Any, BinaryIO

import numpy as np
from rich.console import Console

from dsv3.data.chat_template import PLACES, ChatTemplate, Renderer
from dsv3.data.corpus import BLANK, Example, Passage, Record
from dsv3.data.messages import Conversation
from dsv3.data.tokenizer import Spans, Tokenizer, common_length
from dsv3.data.turns import Rendered, Turns
from dsv3.files import file_error

SUMMARY = "summary"
_BATCH_CHARACTERS = 2**19


def array_types(tokenizer: Tokenizer) -> dict[str, np.dtype]:
    """The type of each array of an entry, by its name in `token_cache.Tokens`."""
    ids = np.min_scalar_type(max(tokenizer.vocab_size - 1, 0))
    types = dict.fromkeys(("stream", "examples", "chats"), ids) | {"scored": np.dtype(bool)}
    return types | dict.fromkeys(("documents", "bounds", "chat_bounds"), np.dtype(np.int64))


def write_tokens(
    records: Iterable[Record], tokenizer: Tokenizer, template: ChatTemplate | None, entry: Path
) -> None:
    with ExitStack() as stack:
        status = stack.enter_context(Console(stderr=True).status("Tokenising"))
        arrays = {
            name: _Writer(stack.enter_context((entry / name).open("wb")), dtype)
            for name, dtype in array_types(tokenizer).items()
        }
        turns = None
        if template:
            ids = [n for n in (*template.end_ids, tokenizer.eos_id) if n is not None]
            ends = {tokenizer.spell([n]) for n in ids if 0 <= n < tokenizer.vocab_size}
            turns = Turns(stack.enter_context(Renderer(template)), sorted(filter(None, ends)))
        writer, of_ids = _Entry(arrays, tokenizer, turns), ("stream", "examples", "chats")
        for batch in _batches(writer.prepared(records)):
            writer.add_texts([record for record in batch if not isinstance(record, list)])
            writer.add_chats([record for record in batch if isinstance(record, list)])
            for array in arrays.values():
                array.flush()
            status.update(f"Tokenising: {sum(arrays[name].length for name in of_ids):,} tokens")
        for name, array in arrays.items():
            array.file.flush()
            os.fsync(array.file.fileno())
            if not array.length:
                (entry / name).unlink()
    largest = max(arrays[name].largest for name in of_ids)
    (entry / SUMMARY).write_text(json.dumps(writer.summary | {"largest": largest}))


class _Writer:
    def __init__(self, file: BinaryIO, dtype: np.dtype) -> None:
        self.file, self.dtype = file, dtype
        self.length, self.largest = 0, 0
        self.pending: list[np.ndarray] = []

    def add(self, *parts: np.ndarray | list[int]) -> int:
        """Appends the parts, and returns the length so far."""
        for part in parts:
            if len(part):
                self.pending.append(np.asarray(part))
                self.length += len(part)
        return self.length

    def flush(self) -> None:
        if self.pending:
            values = np.concatenate(self.pending, dtype=self.dtype, casting="unsafe")
            self.largest = max(self.largest, int(values.max()))
            self.file.write(values.data)
            self.pending.clear()


class _Document:
    """Joins the ids of overlapping passages into those that the whole text would have.

    A tokenizer treats the two ends of a text specially: it may mark the start of a word, and it
    can't merge across a cut. So passages are joined inside their overlap, where they agree.
    """

    def __init__(self, tokenizer: Tokenizer, text: str, ids: np.ndarray) -> None:
        self.tokenizer = tokenizer
        self.text, self.ids, self.done = text, ids, 0  # The last passage, and its ids given out.

    def add(self, passage: Passage, overlap: np.ndarray, ids: np.ndarray) -> np.ndarray:
        """Takes the next passage, with its ids and its overlap's. Returns those now settled."""
        held, agreed = self.rest(), common_length(overlap, ids)
        redone = len(overlap) - agreed + 1  # From the last id on which all three agree.
        if common_length(overlap[::-1], held[::-1]) < redone:
            # As in a long run of digits, the tokens depend on text before the overlap.
            self.text += passage.text[passage.overlap :]
            self.ids = self.tokenizer.encode_plain([self.text])[0]
            return held[:0]
        self.text, self.ids, self.done = passage.text, ids, agreed - 1
        return held[:-redone]

    def rest(self) -> np.ndarray:
        return self.ids[self.done :]


class _Entry:
    def __init__(
        self, arrays: dict[str, _Writer], tokenizer: Tokenizer, turns: Turns | None
    ) -> None:
        self.arrays, self.tokenizer, self.turns = arrays, tokenizer, turns
        counts = "records", "unscored", "conversations", "longest", "longest_document"
        self.summary: dict[str, Any] = dict.fromkeys(counts, 0) | {"notes": {}}

    def prepared(self, records: Iterable[Record]) -> Iterator[Passage | Example | list[Rendered]]:
        """Counts the records, and renders the conversations."""
        for record in records:
            self.summary["records"] += not isinstance(record, Passage) or record.last
            if record is BLANK:
                self.summary["unscored"] += 1
            elif isinstance(record, Conversation):
                yield self._rendered(record)
            else:
                yield _with_newline(record) if self.tokenizer.eos_id is None else record

    def add_texts(self, batch: list[Passage | Example]) -> None:
        tokenizer, stream, examples = self.tokenizer, self.arrays["stream"], self.arrays["examples"]
        encoded = iter(tokenizer.encode_plain([t for record in batch for t in _texts(record)]))
        for record in batch:
            head, ids = next(encoded), next(encoded)
            if isinstance(record, Example):
                split = tokenizer.prompt_length(*_texts(record), head, ids)
                start = examples.length
                middle = examples.add(tokenizer.opening(ids), ids[:split])
                end = examples.add(ids[split:], _closing(ids[split:], tokenizer))
                self.summary["unscored"] += end <= max(middle, start + 1)
                self._add_bounds("bounds", start, middle, end)
                continue
            if not record.overlap:
                self.document, self.start = _Document(tokenizer, record.text, ids), stream.length
                stream.add(tokenizer.opening(ids))
            else:
                stream.add(self.document.add(record, head, ids))
            if record.last:
                end = stream.add(self.document.rest(), _closing(self.document.ids, tokenizer))
                self._add_bounds("documents", self.start, self.start, end)

    def add_chats(self, batch: list[list[Rendered]]) -> None:
        chats = self.arrays["chats"]
        encoded = iter(self.tokenizer.encode_spans([s.text for chat in batch for s in chat]))
        for chat in batch:
            before = chats.length
            for sequence in chat:
                tokens = next(encoded)
                if (scored := _scored(tokens, sequence)).any():
                    start, end = chats.length, chats.add(tokens.ids)
                    self.arrays["scored"].add(scored)
                    self._add_bounds("chat_bounds", start, self.summary["conversations"], end)
            self.summary["conversations" if chats.length > before else "unscored"] += 1

    def _add_bounds(self, name: str, start: int, middle: int, end: int) -> None:
        self.arrays[name].add([start, middle, end])
        key = "longest_document" if name == "documents" else "longest"
        self.summary[key] = max(self.summary[key], end - start)

    def _rendered(self, conversation: Conversation) -> list[Rendered]:
        if not self.turns:
            raise file_error(
                conversation.place,
                f"a conversation needs a chat template, and there is none in {PLACES}. Give "
                "--model or --tokenizer a folder that has one.",
            )
        sequences, notes = self.turns.sequences(conversation)
        for note in sorted(notes) + ["unscored"] * (not sequences):
            self.summary["notes"].setdefault(note, [0, conversation.place])[0] += 1
        return sequences


def _scored(tokens: Spans, sequence: Rendered) -> np.ndarray:
    """Each token that holds any of a reply, but for the first, which nothing predicts."""
    scored = np.zeros(len(tokens.ids), bool)
    for start, end in sequence.spans:
        # A tokenizer may trim the span of a token of spaces to nothing.
        inside = (tokens.ends > start) & ((tokens.starts < end) | (tokens.ends == end))
        scored |= inside & (start < end)
    scored[:1] = False
    return scored


def _closing(ids: np.ndarray, tokenizer: Tokenizer) -> list[int]:
    end = tokenizer.eos_id
    return [] if end is None or (len(ids) and ids[-1] == end) else [end]


def _with_newline(record: Passage | Example) -> Passage | Example:
    """Without an end token, a document's last word would run into the next document."""
    if isinstance(record, Passage) and record.last and not record.text.endswith("\n"):
        return record._replace(text=record.text + "\n")
    return record


def _texts(record: Passage | Example) -> tuple[str, str]:
    """The start of the record's text, which is its prompt or its overlap, and all of it."""
    if isinstance(record, Example):
        return record.prompt, record.prompt + record.completion
    return record.text[: record.overlap], record.text


def _batches(records: Iterable[Any]) -> Iterator[list[Any]]:
    batch, size = [], 0
    for record in records:
        batch.append(record)
        texts = [s.text for s in record] if isinstance(record, list) else _texts(record)
        size += 64 + sum(map(len, texts))  # Empty records take memory too.
        if size >= _BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    yield batch
