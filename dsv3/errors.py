"""The errors that commands show as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches
from importlib import import_module
from types import ModuleType

# As in pyproject.toml. Messages name the packages, since dsv3 itself is on no package index.
EXTRAS = {
    "harness": "lm-eval",
    "hub": "huggingface-hub jinja2 tiktoken tokenizers",
    "parquet": "pyarrow",
    "plot": "matplotlib",
    "tensorboard": "tensorboard",
}


class UsageError(ValueError):
    """A mistake that the user can mend. The message names the cause and the fix."""


class NotFiniteError(ArithmeticError):
    """A loss or a gradient is NaN or infinite. Every rank raises it, before the update."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to a misspelt one, or nothing."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""


def require(module: str, extra: str, purpose: str) -> ModuleType:
    """Import what an extra brings. `purpose` begins the message, as in "Drawing"."""
    try:
        return import_module(module)
    except ImportError as error:
        raise UsageError(
            f"{purpose} needs the extra dsv3[{extra}] ({error}). Run `pip install {EXTRAS[extra]}`."
        ) from None
