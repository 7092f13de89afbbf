"""The ids of the start, end and padding tokens, as a saved model's configs state them.

Training takes these tokens from the tokenizer, and generation takes them from config.json and
generation_config.json. So a save brings the two configs into line with the tokenizer.
"""

import json
from collections.abc import Mapping
from contextlib import suppress
from typing import Any

from dsv3.config.config_json import text_config
from dsv3.config.presets import PRESETS
from dsv3.data.tokenizer import SETTINGS_FILES, TIKTOKEN, VOCABULARIES, ByteTokenizer, Tokenizer

CONFIG, GENERATION = "config.json", "generation_config.json"
TOKENIZER, SETTINGS = "tokenizer.json", "tokenizer_config.json"
# The tensors that the model does not run. With a `.safetensors`, a checkpoint passes for a model.
CARRIED = "carried.tensors"
BOS, EOS, PAD = KEYS = "bos_token_id", "eos_token_id", "pad_token_id"

Files = dict[str, bytes]  # By their paths within a folder.


def document(files: Mapping[str, bytes], name: str) -> dict[str, Any]:
    """A file's JSON object, or else an empty one. A save must not fail over a file it copies."""
    with suppress(KeyError, ValueError, RecursionError):
        if isinstance(found := json.loads(files[name]), dict):
            return found
    return {}


def encoded(settings: Mapping[str, Any]) -> bytes:
    return (json.dumps(settings, indent=2) + "\n").encode()


def stated(config: Mapping[str, Any]) -> Files:
    """A config.json that holds only the ids of `config`."""
    text = text_config(dict(config))
    return {CONFIG: encoded({key: text[key] for key in KEYS if key in text})}


def vocabulary(files: Mapping[str, bytes]) -> dict[int, str]:
    """The token for each id of the tokenizer.json among `files`, or else of the tiktoken.model."""
    definition = document(files, TOKENIZER)
    if TOKENIZER not in files and TIKTOKEN in files:
        with suppress(LookupError, TypeError, AttributeError, ValueError):
            lines = (line.split() for line in files[TIKTOKEN].decode().splitlines() if line)
            special = document(files, SETTINGS)["added_tokens_decoder"].items()
            return {int(n): text for text, n in lines} | {int(n): t["content"] for n, t in special}
    with suppress(LookupError, TypeError, AttributeError):
        vocab = definition["model"]["vocab"]  # Unigram lists pairs of a token and its score.
        pairs = (
            vocab.items() if isinstance(vocab, dict) else ((v[0], i) for i, v in enumerate(vocab))
        )
        added = {token["id"]: token["content"] for token in definition.get("added_tokens", ())}
        return {number: token for token, number in pairs} | added
    return {}


def as_taught(files: Files, before: Files, tokenizer: Tokenizer | None = None) -> Files:
    """`files`, with the ids of the tokenizer among them. `before` has the one that it replaced."""
    config, generation = document(files, CONFIG), document(files, GENERATION)
    now = vocabulary(files)
    same = all(before.get(name) == files.get(name) for name in VOCABULARIES)
    was = now if same else vocabulary(before)
    own = _named(files, now)
    if tokenizer:
        own |= {BOS: own[BOS] if tokenizer.bos_id is None else tokenizer.bos_id}
        own |= {EOS: tokenizer.eos_id}
    stale = {number for number, token in was.items() if now.get(number) != token}
    presets = [(preset.get(BOS), preset.get(EOS)) for preset in PRESETS.values()]
    ends = config.get(EOS)
    pair: tuple[Any, Any] = config.get(BOS), tuple(ends) if isinstance(ends, list) else ends
    if now and not was and pair in presets and not isinstance(tokenizer, ByteTokenizer):
        added = {token["id"] for token in document(files, TOKENIZER).get("added_tokens", ())}
        if TOKENIZER not in files:
            added = set(map(int, document(files, SETTINGS)["added_tokens_decoder"]))
        ids = {pair[0], *(ends if isinstance(ends, list) else [ends])}
        stale = ids - added  # They are a preset's, and words here.

    def ends_turns(number: int) -> bool:
        """Kimi's configs name `<|im_end|>`, which only its template writes, and not its [EOS]."""
        found = [document(files, name).get("chat_template") for name in SETTINGS_FILES]
        found.append(files.get("chat_template.jinja", b"").decode(errors="replace"))
        return len(now.get(number, "")) > 2 and now[number] in json.dumps(found, ensure_ascii=False)

    def mended(settings: dict[str, Any], key: str, taught: int | None) -> dict[str, Any]:
        value = settings.get(key)
        listed = value if isinstance(value, list) else [value]
        ids = [number for number in listed if type(number) is int and number not in stale]
        if taught is not None and taught not in ids:
            # Lists and chat models name further end tokens. A single one was just wrong.
            further = isinstance(value, list) or value != config.get(EOS)
            ids = [taught, *(n for n in ids if key == EOS and (further or ends_turns(n)))]
        return {} if ids == listed or (value is None and not ids) else {key: _plain(ids)}

    # The tokenizer's padding token stays out of config.json, where it would freeze its embedding.
    changes = {
        k: v for key in KEYS for k, v in mended(config, key, (own | {PAD: None})[key]).items()
    }
    files = files | {CONFIG: encoded(config | changes)}
    if GENERATION in files or own[PAD] not in (None, (config | changes).get(PAD)):
        # transformers reads no id from config.json once a folder has a generation config.
        absent = (key for key in KEYS if generation.get(key) is None and own[key] is not None)
        new = generation | {key: (config | changes).get(key) for key in absent}
        for key in KEYS:
            new |= mended(new, key, own[key])
        if new != generation:
            files[GENERATION] = encoded(new)
    return files


def _plain(ids: list[int]) -> int | list[int] | None:
    return ids if len(ids) > 1 else next(iter(ids), None)


def _named(files: Files, tokens: Mapping[int, str]) -> dict[str, int | None]:
    settings = document(files, "special_tokens_map.json") | document(files, SETTINGS)
    named = {key: settings.get(key.removesuffix("_id")) for key in KEYS}
    texts = {key: v.get("content") if isinstance(v, dict) else v for key, v in named.items()}
    return {key: next((n for n in tokens if tokens[n] == texts[key]), None) for key in KEYS}
