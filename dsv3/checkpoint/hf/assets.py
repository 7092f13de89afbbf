"""The small files that travel with a model's weights: tokenizer, generation config, code, licence.

The publishers' code is searched as text for the files that it needs. It is copied, and never run.
"""

import json
import re
from collections.abc import Iterable, Iterator, Mapping
from fnmatch import fnmatch
from pathlib import Path, PurePosixPath
from typing import Any

from dsv3.checkpoint.hf import token_ids
from dsv3.checkpoint.hf.token_ids import (
    CARRIED,
    CONFIG,
    GENERATION,
    SETTINGS,
    TOKENIZER,
    Files,
    document,
)
from dsv3.data.tokenizer import TIKTOKEN, TOKENIZER_FILES, ByteTokenizer, Tokenizer
from dsv3.files import file_error

TOKENIZER_PATTERNS = (
    *TOKENIZER_FILES,
    "tokenization_*.py",
    "*.model",
    "*.tiktoken",
    "tokenizer.model.*",
    "tokenizer.*.json",
    "tekken.json",
    "vocab.*",
    "merges.txt",
    "additional_chat_templates/*.jinja",
)
# These prepare the images for a vision tower.
PROCESSORS = "processor_config.json", "preprocessor_config.json", "video_preprocessor_config.json"
CODE = "configuration_*.py", "modeling_*.py"
COMPANIONS = (*TOKENIZER_PATTERNS, GENERATION, *PROCESSORS, *CODE, "LICENSE*")
SMALL_FILES = (CONFIG, "*.safetensors.index.json", *COMPANIONS)
MAX_BYTES = 2**28

_IMPORT = re.compile(
    r"^[ \t]*(?:from[ \t]+(\.*+)([\w.]{0,200})[ \t]+)?import[ \t]+(\([^()]*\)|.*)", re.MULTILINE
)
_QUOTED_FILE = re.compile(r"""["']((?:\w+/)*\w[\w-]*(?:\.[\w-]+)+)["']""")
# Weights, and what a save writes for itself.
_NEVER = re.compile(
    r"(config|state)\.json|.*\.(safetensors|bin|pth?|ckpt|gguf|distcp)(\.index\.json)?"
)


def read_companions(folder: Path) -> Files:
    paths = sorted({path for pattern in COMPANIONS for path in folder.glob(pattern)})
    names = {path.relative_to(folder).as_posix() for path in paths if path.name[0] != "."}
    files, tried = Files(), set[str]()
    names.add(CONFIG)
    while names:
        for name in sorted(names):
            if (path := folder / name).is_file():
                files[name] = _read(path)
        tried |= names
        names = needed_by(files) - tried
    files.pop(CONFIG, None)
    return files


def _read(path: Path) -> bytes:
    if path.stat().st_size > MAX_BYTES:
        raise file_error(path, f"over the limit of {MAX_BYTES:,} bytes. Move it elsewhere.")
    try:
        return path.read_bytes()
    except OSError as error:
        raise file_error(path, f"cannot be read: {error.strerror}.") from None


def needed_by(files: Mapping[str, bytes]) -> set[str]:
    """The names that `files` refer to by `auto_map`, imports or quotes. Not all of them exist."""
    mapping = CONFIG, SETTINGS, *PROCESSORS
    names = {name for file in mapping for name in mapped_code(document(files, file))}
    named = [value for key, value in document(files, SETTINGS).items() if "_file" in key]
    names.update(_QUOTED_FILE.findall(json.dumps(named)))
    for name in files:
        if name.endswith(".py"):
            code = files[name].decode(errors="replace")
            names.update(_imported(code, PurePosixPath(name)), _QUOTED_FILE.findall(code))
    return {name for name in names if len(name) < 200 and not _NEVER.fullmatch(name)}


def mapped_code(settings: Mapping[str, Any]) -> set[str]:
    """The files of this folder that an `auto_map` names. `owner/model--` points to another."""
    found = re.findall(r'"([\w-]+)\.\w+"', json.dumps(settings.get("auto_map"), ensure_ascii=False))
    return {f"{module}.py" for module in found if "--" not in module}


def _imported(code: str, file: PurePosixPath) -> Iterator[str]:
    for dots, package, names in _IMPORT.findall(code):
        above = file.parent.parts[: max(len(file.parts) - len(dots), 0)] if dots else ()
        for name in re.findall(r"[\w.]{1,200}", re.sub("#.*", "", names)) or [""]:
            parts = [*above, *filter(None, f"{package}.{name}".split("."))]
            for module in ("/".join(parts[:end]) for end in range(1, len(parts) + 1)):
                yield from (f"{module}.py", f"{module}/__init__.py")


def remember_companions(model: object, step: Path, carried: bool) -> None:
    """Takes over a checkpoint's files and token ids, so that a resumed run saves the same."""
    ids = token_ids.stated(document({CONFIG: _read(step / CONFIG)}, CONFIG))
    vars(model)["companions"] = (
        read_companions(step) | ids | (read_carried(step) if carried else {})
    )


def read_carried(step: Path) -> Files:
    return {CARRIED: (step / CARRIED).read_bytes()} if (step / CARRIED).is_file() else {}


def companions_of(model: Any) -> Files:
    """Their contents are kept on the model, since its folder may be gone when it is saved.

    The config.json among them holds only the ids of special tokens, for `with_tokenizer` to mend.
    """
    return token_ids.stated(model.config.to_dict()) | vars(model).get("companions", {})


def with_tokenizer(files: Files, tokenizer: Tokenizer | None) -> Files:
    """Puts the tokenizer and its special tokens' ids among `files`, in place of any others."""
    if tokenizer is None:
        return files
    new = {name: text.encode() for name, text in tokenizer.files.items()}
    if not _same_vocabulary(new, files):
        others = _with_needs(files.keys() - _of_tokenizer(files), files)
        kept = {name: files[name] for name in sorted(others) if not is_tokenizer_file(name)}
    elif isinstance(tokenizer, ByteTokenizer):  # It has no settings, and the folder may.
        return new | files
    else:
        kept = files
    source = Path(tokenizer.name).parent
    if not isinstance(tokenizer, ByteTokenizer) and (source / SETTINGS).is_file():
        beside = read_companions(source)
        kept = kept | {name: beside[name] for name in sorted(_of_tokenizer(beside))}
    if TIKTOKEN in new:  # A tokenizer.json beside it would be read in its place.
        kept = {name: data for name, data in kept.items() if name != TOKENIZER}
    saved = kept | new
    if TOKENIZER in saved and mapped_code(settings := document(saved, SETTINGS)) - saved.keys():
        del settings["auto_map"]  # Its code is absent, and tokenizer.json needs none.
        settings["tokenizer_class"] = "PreTrainedTokenizerFast"
        saved[SETTINGS] = token_ids.encoded(settings)
    return token_ids.as_taught(saved, files, tokenizer)


def _same_vocabulary(new: Files, old: Files) -> bool:
    if TIKTOKEN in new:
        return new[TIKTOKEN].split() == old.get(TIKTOKEN, b"").split()
    return TOKENIZER in old and document(new, TOKENIZER) == document(old, TOKENIZER)


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in TOKENIZER_PATTERNS)


def _of_tokenizer(files: Files) -> set[str]:
    return _with_needs(filter(is_tokenizer_file, files), files) - {GENERATION}


def _with_needs(names: Iterable[str], files: Files) -> set[str]:
    found = set(names)
    while more := (needed_by({name: files[name] for name in found}) & files.keys()) - found:
        found |= more
    return found
