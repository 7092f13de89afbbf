"""Prompts in a folder's chat template."""

from collections.abc import Sequence
from pathlib import Path

from dsv3.data.chat_template import (
    MAX_GROWTH,
    PLACES,
    Messages,
    Renderer,
    TemplateError,
    find_template,
)
from dsv3.files import file_error


def render_chats(folder: Path, chats: Sequence[Messages], positions: int) -> list[str]:
    """For each chat, the text that asks for the assistant's reply, start token and all.

    How much the template may add to the messages follows from the model's `positions`.
    """
    if not (template := find_template(folder)):
        fix = "Leave out --chat to continue the prompt as it is."
        raise file_error(folder, f"there is no chat template, in {PLACES}. {fix}")
    try:
        with Renderer(template, min(max(8 * positions, 2**16), MAX_GROWTH)) as render:
            return [render(messages, True) for messages in chats]
    except TemplateError as error:
        fix = "Write the prompt out, without --chat."
        raise file_error(template.path, f"the chat template failed ({error}). {fix}") from None
