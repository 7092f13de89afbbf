"""Kimi's and Moonlight's tokenizer: a tiktoken.model, read without the code that comes with it."""

import ast
import base64
import re
from collections.abc import Iterable, Iterator
from contextlib import suppress
from itertools import pairwise
from pathlib import Path

import numpy as np

from dsv3.data.tokenizer import (
    TIKTOKEN,
    Spans,
    Tokenizer,
    settings_files,
    special_text,
    tokenizer_settings,
)
from dsv3.errors import require
from dsv3.files import brief, file_error, printable, read_text

RESERVED = 256  # Special tokens follow the ranks, whether or not the settings name them.
# The publishers' tokenizer cuts text at these lengths, beyond which tiktoken's matcher overflows.
MAX_CHARACTERS, MAX_RUN = 400_000, 25_000

_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_BEFORE, _AFTER = r"[^\r\n\p{L}\p{N}]?", r"(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
KIMI_PATTERN = (
    rf"[\p{{Han}}]+|{_BEFORE}{_UPPER}*{_LOWER}+{_AFTER}|{_BEFORE}{_UPPER}+{_LOWER}*{_AFTER}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


class TiktokenTokenizer(Tokenizer):
    def __init__(self, path: Path) -> None:
        self.name, self.folder = printable(path), path.parent
        text, settings = read_text(path), tokenizer_settings(path.parent)
        self.files = {TIKTOKEN: text} | settings_files(path.parent)
        ranks = _ranks(path, text)
        added = _added_tokens(path.with_name("tokenizer_config.json"), settings, len(ranks))
        reserved = range(len(ranks), len(ranks) + RESERVED)
        names = {n: f"<|reserved_token_{n}|>" for n in reserved}
        names |= {number: token["content"] for number, token in added.items()}
        self.special = {name: number for number, name in names.items()}
        self.hidden = {n for n in names if added.get(n, {}).get("special", True)}
        self.pattern = _stated_pattern(path.parent) or KIMI_PATTERN
        tiktoken = require("tiktoken", "hub", f"Reading {self.name}")
        try:
            self.engine = tiktoken.Encoding(
                path.name, pat_str=self.pattern, mergeable_ranks=ranks, special_tokens=self.special
            )
        except ValueError as error:
            raise file_error(path.parent, f"the tokenizer's pat_str fails ({error}).") from None
        self.pieces = {number: piece for piece, number in ranks.items()}
        self.pieces |= {number: name.encode() for number, name in names.items()}
        self.vocab_size = max(self.pieces) + 1
        self.eos_id = self.special.get(special_text(settings, "eos_token") or "[EOS]")
        self.named_bos_id = self.special.get(special_text(settings, "bos_token") or "[BOS]")
        self.bos_id = self.named_bos_id if settings.get("add_bos_token") else None

    def encode_plain(self, texts: list[str]) -> list[np.ndarray]:
        encode = self.engine.encode
        parts = ((encode(part, allowed_special="all") for part in _parts(text)) for text in texts)
        return [np.array([token for ids in own for token in ids], np.int64) for own in parts]

    def encode_spans(self, texts: list[str]) -> list[Spans]:
        return [
            Spans.of_bytes(text, ids, [len(self.pieces[token]) for token in ids.tolist()])
            for text, ids in zip(texts, self.encode_plain(texts), strict=True)
        ]

    def prompt_length(self, prompt: str, text: str, alone: np.ndarray, ids: np.ndarray) -> int:
        ends = np.cumsum([len(self.pieces[token]) for token in ids.tolist()])
        return int((ends <= len(prompt.encode())).sum())

    def decode(self, ids: Iterable[int]) -> str:
        return self.spell(token for token in map(int, ids) if token not in self.hidden)

    def spell(self, ids: Iterable[int]) -> str:
        return b"".join(self.pieces.get(int(token), b"") for token in ids).decode(errors="replace")

    def definition(self) -> dict[str, str]:
        return self.files | {"pat_str": self.pattern}


def _ranks(path: Path, text: str) -> dict[bytes, int]:
    ranks = {}
    for number, line in enumerate(text.split("\n"), 1):
        try:
            if line.strip():
                piece, rank = line.split()
                ranks[base64.b64decode(piece, validate=True)] = int(rank)
        except ValueError:
            cause = f"{brief(line)} is not a token in base64 and its rank."
            raise file_error(path, f"{cause} Copy or download the file again.", number) from None
    # tiktoken would panic on either.
    if sorted(ranks.values()) != list(range(len(ranks))):
        raise file_error(path, "its ranks must be 0, 1, 2 and so on, each for a token of its own.")
    if missing := [byte for byte in range(256) if bytes([byte]) not in ranks]:
        raise file_error(path, f"it has no token for the byte {missing[0]:#04x}. Is it cut off?")
    return ranks


def _added_tokens(path: Path, settings: dict, first: int) -> dict[int, dict]:
    listed = settings.get("added_tokens_decoder")
    if not listed or not isinstance(listed, dict):
        raise file_error(
            path,
            f'{TIKTOKEN} needs this file beside it, with the special tokens in "added_tokens_'
            "decoder\". Copy it from the model's folder.",
        )
    for number, token in listed.items():
        text = token.get("content") if isinstance(token, dict) else None
        if not (
            number.isdecimal() and first <= int(number) < 2**31 and isinstance(text, str) and text
        ):
            raise file_error(
                path,
                f'the added token {brief(number)} needs a "content", and an id after the '
                f"{first:,} of {TIKTOKEN}. Are both files of one model?",
            )
    return {int(number): token for number, token in listed.items()}


def _stated_pattern(folder: Path) -> str | None:
    """The `pat_str` that the folder's code spells out. The code is parsed, and never run."""
    for path in sorted(folder.glob("tokenization_*.py")):
        with suppress(SyntaxError, ValueError, TypeError, RecursionError, MemoryError):
            for node in ast.walk(ast.parse(read_text(path, 2**20))):
                match node:
                    case ast.Assign([ast.Name("pat_str")], ast.Constant(str(pattern))):
                        return pattern
                    case ast.Assign(
                        [ast.Name("pat_str")],
                        ast.Call(ast.Attribute(ast.Constant("|"), "join"), [choices]),
                    ):
                        return "|".join(ast.literal_eval(choices))
    return None


def _parts(text: str) -> Iterator[str]:
    for start in range(0, len(text), MAX_CHARACTERS):
        part = text[start : start + MAX_CHARACTERS]
        runs = re.finditer(r"\s+|\S+", part) if len(part) > MAX_RUN else ()
        cuts = [cut for run in runs for cut in range(run.start() + MAX_RUN, run.end(), MAX_RUN)]
        yield from (part[a:b] for a, b in pairwise([0, *cuts, len(part)]))
