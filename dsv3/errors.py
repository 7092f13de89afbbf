"""The errors that commands show as one message, without a traceback."""

from collections.abc import Iterable
from difflib import get_close_matches


class UsageError(ValueError):
    """A mistake that the user can mend. The message names the cause and the fix."""


class NotFiniteError(ArithmeticError):
    """A loss or a gradient is NaN or infinite. Every rank raises it, before the update."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """A sentence that offers the known word nearest to a misspelt one, or nothing."""
    nearest = get_close_matches(word, list(known), n=1)
    return f" Did you mean {nearest[0]}?" if nearest else ""
