"""The small files that travel with a model's weights: tokenizer, generation config, licence."""

from fnmatch import fnmatch
from pathlib import Path

from dsv3.data.tokenizer import TOKENIZER_FILES, Tokenizer
from dsv3.files import file_error

TOKENIZER_PATTERNS = (*TOKENIZER_FILES, "tokenization_*.py", "*.model", "vocab.*", "merges.txt")
COMPANIONS = (
    *TOKENIZER_PATTERNS,
    "generation_config.json",
    "configuration_*.py",  # The publishers' code, which `auto_map` names. Copied, never run.
    "modeling_*.py",
    "LICENSE*",
)
MODEL_FILES = ("config.json", "*.safetensors", "*.safetensors.index.json", *COMPANIONS)
MAX_BYTES = 2**28


def read_companions(folder: Path) -> dict[str, bytes]:
    files = {}
    for path in sorted({path for pattern in COMPANIONS for path in folder.glob(pattern)}):
        if path.name.startswith(".") or not path.is_file():
            continue
        if path.stat().st_size > MAX_BYTES:
            raise file_error(path, f"over the limit of {MAX_BYTES:,} bytes. Move it elsewhere.")
        try:
            files[path.name] = path.read_bytes()
        except OSError as error:
            raise file_error(path, f"cannot be read: {error.strerror}.") from None
    return files


def remember_companions(model: object, folder: Path) -> None:
    """Keeps their contents on the model, since the folder may be gone by the time it is saved."""
    vars(model)["companions"] = read_companions(folder)


def companions_of(model: object) -> dict[str, bytes]:
    return vars(model).get("companions", {})


def with_tokenizer(files: dict[str, bytes], tokenizer: Tokenizer | None) -> dict[str, bytes]:
    """Replaces the tokenizer among `files`. The old one's settings are dropped with it."""
    if tokenizer is None:
        return files
    new = {name: text.encode() for name, text in tokenizer.files.items()}
    if new["tokenizer.json"] != files.get("tokenizer.json"):
        files = {name: data for name, data in files.items() if not is_tokenizer_file(name)}
    return files | new


def is_tokenizer_file(name: str) -> bool:
    return any(fnmatch(name, pattern) for pattern in TOKENIZER_PATTERNS)
