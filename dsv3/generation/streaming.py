"""Turning tokens into text as they arrive."""

from collections.abc import Sequence

from dsv3.data.tokenizer import Tokenizer

CONTEXT = 4  # Tokens: a character has at most four bytes.


class TextStream:
    """Tokens can't be decoded one by one: a character may span several, and some tokenizers drop
    the space before a text's first word. So each is decoded after the last few that were shown.
    """

    def __init__(self, tokenizer: Tokenizer, before: Sequence[int] = ()) -> None:
        self.decode = tokenizer.decode
        self.shown, self.held = list(before[-CONTEXT:]), list[int]()

    def add(self, token: int) -> str:
        """The text that `token` completes, which may be none."""
        self.held.append(token)
        text = self._held_text()
        return self.flush() if text and not text.endswith("\ufffd") else ""

    def flush(self) -> str:
        text = self._held_text()
        self.shown, self.held = self.held, []
        return text

    def _held_text(self) -> str:
        known, whole = self.decode(self.shown), self.decode(self.shown + self.held)
        return whole[len(known) :] if whole.startswith(known) else self.decode(self.held)
