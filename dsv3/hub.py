"""Finds what a name refers to: a path on this machine, or else a repository on the hub."""

import re
from collections.abc import Iterable
from pathlib import Path

from dsv3.errors import UsageError, require, suggestion
from dsv3.files import path_suggestion, printable, user_path


def locate(source: str | Path, patterns: Iterable[str], names: Iterable[str] = ()) -> Path:
    """The path `source`, or a local copy of the hub repository's files that match `patterns`.

    `names` are the other things that the caller accepts, for the message when it is neither.
    """
    path = user_path(source)
    try:
        if str(source) and path.exists():
            return path
    except (OSError, ValueError) as error:
        raise UsageError(printable(f"{source} cannot be opened: {error}.")) from None
    if _is_hub_name(str(source)):
        return _download(str(source), list(patterns))
    names = list(names)
    choices = f", nor one of {', '.join(names)}" if names else ""
    hint = suggestion(str(source).lower(), names) or path_suggestion(path)
    raise UsageError(printable(f"{str(source)!r} is no file or folder{choices}.{hint}"))


def _is_hub_name(source: str) -> bool:
    """Whether `source` looks like `owner/model`. A typo in a local path must not start a download."""
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", source, re.ASCII) is not None
        and not source.lower().endswith(".json")
        and not Path(source).parent.exists()
    )


def _download(name: str, patterns: list[str]) -> Path:
    purpose = f"{name} is no file or folder. Fetching it from the Hugging Face hub"
    client = require("huggingface_hub", "hub", purpose)
    try:
        return Path(client.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The client's errors, and its HTTP library's, share no base.
        cause = str(error).strip().partition("\n")[0]
        raise UsageError(
            printable(f"{name} is no file or folder, and the hub did not supply it: {cause}")
        ) from None
