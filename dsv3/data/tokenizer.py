"""Tokenizers: one token for each byte, or a Hugging Face tokenizer.json; and finding a folder's."""

import hashlib
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dsv3.errors import UsageError, require
from dsv3.files import file_error, parse_json, printable, read_json, read_text
from dsv3.hub import locate

# What transformers keeps of a tokenizer, beside tokenizer.json.
SETTINGS_FILES = (
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "chat_template.json",
)
TIKTOKEN = "tiktoken.model"
VOCABULARIES = ("tokenizer.json", TIKTOKEN)  # A folder that has both is read by the first.
TOKENIZER_FILES = (*VOCABULARIES, *SETTINGS_FILES)
_FETCHED = (*TOKENIZER_FILES, "tokenization_*.py", "additional_chat_templates/*.jinja")


class Spans(NamedTuple):
    """A text's tokens, and for each the first character that it touches and the one after."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray

    @classmethod
    def of_bytes(cls, text: str, ids: np.ndarray, sizes: Sequence[int] | np.ndarray) -> "Spans":
        """For tokens that take `sizes` bytes of the text's UTF-8 in turn."""
        begun = np.cumsum(np.frombuffer(text.encode(), np.uint8) & 0xC0 != 0x80)
        ends = np.cumsum(sizes, dtype=np.int64)
        return cls(ids, begun[ends - np.asarray(sizes, np.int64)] - 1, begun[ends - 1])


class Tokenizer(ABC):
    name: str  # For messages.
    vocab_size: int
    bos_id: int | None = None  # Starts every text, where the tokenizer asks for that.
    named_bos_id: int | None = None  # The settings' `bos_token`, whether or not it starts texts.
    eos_id: int | None = None
    files: dict[str, str]  # What is saved of it, by file name.
    folder: Path | None = None  # Where it was read from.

    @abstractmethod
    def encode_plain(self, texts: list[str]) -> list[np.ndarray]:
        """The ids of each text, without special tokens."""

    @abstractmethod
    def encode_spans(self, texts: list[str]) -> list[Spans]:
        """The same ids, with their places in the text."""

    @abstractmethod
    def decode(self, ids: Iterable[int]) -> str:
        """The text of `ids`. A character that is cut short comes out as U+FFFD."""

    def spell(self, ids: Iterable[int]) -> str:
        """The text of `ids` with the special tokens, which `decode` leaves out."""
        return self.decode(ids)

    def encode(self, text: str, start: bool = True) -> list[int]:
        """The ids of a prompt: the start token, if there is one and `start`, and then the text."""
        try:
            text.encode()
        except UnicodeEncodeError:
            raise UsageError("the text holds bytes that are not UTF-8. Convert it first.") from None
        ids = self.encode_plain([text])[0].tolist()
        return self.opening(ids) + ids if start else ids

    def prompt_length(self, prompt: str, text: str, alone: np.ndarray, ids: np.ndarray) -> int:
        """How many of `ids`, those of `text`, lie wholly in its `prompt`, whose own are `alone`."""
        return common_length(alone, ids)

    def decode_after(self, before: Sequence[int], ids: Sequence[int]) -> str:
        """The text that `ids` add to `before`. Decoded alone, they may lose their first space."""
        known, whole = self.decode(before), self.decode([*before, *ids])
        return whole[len(known) :] if whole.startswith(known) else self.decode(ids)

    def opening(self, ids: Sequence[int] | np.ndarray) -> list[int]:
        """The BOS token to put before `ids`, unless a chat template has already put it there."""
        if self.bos_id is None or (len(ids) and ids[0] == self.bos_id):
            return []
        return [self.bos_id]

    def definition(self) -> dict[str, str]:
        """All that its ids depend on."""
        return self.files

    def fingerprint(self) -> str:
        return hashlib.sha256(json.dumps(self.definition(), sort_keys=True).encode()).hexdigest()


class ByteTokenizer(Tokenizer):
    """A token for each byte of UTF-8. It is saved as a tokenizer.json that does the same."""

    name = "bytes"
    vocab_size = 256

    def __init__(self, folder: Path | None = None) -> None:
        self.folder = folder
        settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            "clean_up_tokenization_spaces": False,
            "model_input_names": ["input_ids", "attention_mask"],
        }
        self.files = {
            "tokenizer.json": json.dumps(_byte_definition(), indent=1),
            "tokenizer_config.json": json.dumps(settings, indent=1),
        }

    def encode_plain(self, texts: list[str]) -> list[np.ndarray]:
        return [np.frombuffer(text.encode(), np.uint8) for text in texts]

    def encode_spans(self, texts: list[str]) -> list[Spans]:
        pairs = zip(texts, self.encode_plain(texts), strict=True)
        return [Spans.of_bytes(text, ids, np.ones_like(ids)) for text, ids in pairs]

    def decode(self, ids: Iterable[int]) -> str:
        # A model may have more tokens than there are bytes. 0xFF is never valid UTF-8.
        return bytes(min(int(token), 0xFF) for token in ids).decode(errors="replace")


class JsonTokenizer(Tokenizer):
    """A tokenizer.json, run by the tokenizers library, with the settings that lie beside it."""

    def __init__(self, path: Path, text: str) -> None:
        self.name, self.folder = printable(path), path.parent
        tokenizers = require("tokenizers", "hub", f"Reading {self.name}")
        try:
            self.engine = tokenizers.Tokenizer.from_str(text)
        except Exception as error:  # The library raises nothing more specific.
            raise file_error(path, f"this is not a tokenizer.json ({error}).") from None
        # A file may ask for either, and would then cut or pad the training text unasked.
        self.engine.no_truncation()
        self.engine.no_padding()
        self.vocab_size = max(self.engine.get_vocab().values(), default=-1) + 1
        self.files = {"tokenizer.json": text} | settings_files(path.parent)
        self.settings = tokenizer_settings(path.parent)
        self.named_bos_id = self._special("bos_token")
        self.bos_id = self.named_bos_id if self.settings.get("add_bos_token") else None
        self.eos_id = self._special("eos_token")
        wrapped = self.engine.encode("a")
        if self.bos_id is None and wrapped.special_tokens_mask[:1] == [1]:
            self.bos_id = wrapped.ids[0]  # Its own post-processor starts texts with this.
        if "tokenizer_config.json" not in self.files:  # Or transformers would guess a class.
            self.files["tokenizer_config.json"] = '{"tokenizer_class": "PreTrainedTokenizerFast"}'

    def encode_plain(self, texts: list[str]) -> list[np.ndarray]:
        # From tokenizers 0.20 on: the same ids without their offsets, in two thirds of the time.
        encode = getattr(self.engine, "encode_batch_fast", self.engine.encode_batch)
        encodings = encode(texts, add_special_tokens=False)
        return [np.array(encoding.ids, np.int64) for encoding in encodings]

    def encode_spans(self, texts: list[str]) -> list[Spans]:
        return [
            Spans(np.array(e.ids, np.int64), *np.array(e.offsets, np.int64).reshape(-1, 2).T)
            for e in self.engine.encode_batch(texts, add_special_tokens=False)
        ]

    def decode(self, ids: Iterable[int]) -> str:
        return self.engine.decode([int(token) for token in ids])

    def spell(self, ids: Iterable[int]) -> str:
        return self.engine.decode([int(token) for token in ids], skip_special_tokens=False)

    def prompt_length(self, prompt: str, text: str, alone: np.ndarray, ids: np.ndarray) -> int:
        length = common_length(alone, ids)
        if length < len(alone):  # What follows the prompt has changed its last tokens.
            spans = self.engine.encode(text, add_special_tokens=False).offsets
            length += sum(end <= len(prompt) for _, end in spans[length:])
        return length

    def _special(self, role: str) -> int | None:
        token = special_text(self.settings, role)
        return None if token is None else self.engine.token_to_id(token)


def common_length(a: np.ndarray, b: np.ndarray) -> int:
    """How many ids at the start of the two are the same."""
    length = min(len(a), len(b))
    differences = np.flatnonzero(a[:length] != b[:length])
    return int(differences[0]) if len(differences) else length


def load_tokenizer(source: str | Path) -> Tokenizer:
    """`bytes`, a tokenizer.json or tiktoken.model, or a folder or hub repository that holds one."""
    if isinstance(source, str) and source.lower() == "bytes":
        return ByteTokenizer()
    path = locate(source, _FETCHED, ["bytes"])
    if path.is_dir():
        path = vocabulary_file(path) or path / "tokenizer.json"
    if path.name == TIKTOKEN:
        from dsv3.data.tiktoken_tokenizer import TiktokenTokenizer

        return TiktokenTokenizer(path)
    text = read_text(path)
    if parse_json(text, path) == _byte_definition():
        return ByteTokenizer(path.parent)
    return JsonTokenizer(path, text)


def folder_tokenizer(folder: str | Path) -> Tokenizer | None:
    """The tokenizer of a model's folder, or None where it has no vocabulary."""
    path = vocabulary_file(locate(folder, _FETCHED))
    return load_tokenizer(path) if path else None


def vocabulary_file(folder: Path) -> Path | None:
    return next((folder / name for name in VOCABULARIES if (folder / name).exists()), None)


def settings_files(folder: Path) -> dict[str, str]:
    return {name: read_text(folder / name) for name in SETTINGS_FILES if (folder / name).exists()}


def special_text(settings: dict[str, Any], role: str) -> str | None:
    """The token that the settings name as `eos_token`, say."""
    token = settings.get(role)
    token = token.get("content") if isinstance(token, dict) else token
    return token if isinstance(token, str) else None


def tokenizer_settings(folder: Path) -> dict[str, Any]:
    special = optional_object(folder / "special_tokens_map.json")
    return special | optional_object(folder / "tokenizer_config.json")


def optional_object(path: Path) -> dict[str, Any]:
    document = read_json(path) if path.exists() else {}
    if not isinstance(document, dict):
        raise file_error(path, "this must be a JSON object.")
    return document


def _byte_definition() -> dict[str, Any]:
    """Byte-level BPE without merges. That format spells each byte as a visible character."""
    visible = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
    others = [byte for byte in range(256) if byte not in visible]
    vocab = {chr(b if b in visible else 256 + others.index(b)): b for b in range(256)}
    level = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": False}
    return {
        "version": "1.0",
        "added_tokens": [],
        "pre_tokenizer": level | {"use_regex": False},
        "decoder": level | {"use_regex": False},
        "model": {"type": "BPE", "vocab": vocab, "merges": []},
    }
