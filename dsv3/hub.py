"""Finds what a name refers to: a path on this machine, or else a repository on the hub."""

import os
import re
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType

from dsv3.errors import UsageError, require, suggestion
from dsv3.files import path_suggestion, printable, user_path
from dsv3.run_states import newest_state

_LOG_IN = "log in with `hf auth login`, or set HF_TOKEN to an access token"


def locate(source: str | Path, patterns: Iterable[str], names: Iterable[str] = ()) -> Path:
    """The path `source`, or a local copy of the hub repository's files that match `patterns`.

    A run's folder stands for its newest state, unless it holds the first of `patterns` itself.
    `names` are the other things that the caller accepts, for the message when it is neither.
    """
    path, patterns = user_path(source), list(patterns)
    if is_hub_name(source):
        return _download(str(source), patterns)
    if _exists(source):
        return path if patterns and (path / patterns[0]).exists() else newest_state(path)
    names = list(names)
    choices = f", nor one of {', '.join(names)}" if names else ""
    hint = suggestion(str(source).lower(), names) or path_suggestion(path)
    raise UsageError(printable(f"{str(source)!r} is no file or folder{choices}.{hint}"))


def is_hub_name(source: str | Path) -> bool:
    """Whether `source` looks like `owner/model`. A typo in a local path must fetch nothing."""
    return (
        re.fullmatch(r"\w[\w.-]*/\w[\w.-]*", str(source), re.ASCII) is not None
        and not str(source).lower().endswith(".json")
        and not _exists(Path(source).parent)
    )


def _exists(source: str | Path) -> bool:
    try:
        return bool(str(source)) and user_path(source).exists()
    except (OSError, ValueError) as error:
        raise UsageError(printable(f"{source} cannot be opened: {error}.")) from None


def _download(name: str, patterns: list[str]) -> Path:
    purpose = f"{name} is no file or folder. Fetching it from the Hugging Face hub"
    client = require("huggingface_hub", "hub", purpose)
    try:
        return Path(client.snapshot_download(name, allow_patterns=patterns))
    except Exception as error:  # The client's errors, and its HTTP library's, share no base.
        raise UsageError(printable(_refusal(name, error, client))) from None


def _refusal(name: str, error: BaseException, client: ModuleType) -> str:
    """Why the hub did not supply `name`, and what to do about it."""
    causes = [error]
    while causes[-1].__cause__:  # The client wraps what it met while it looked in its cache.
        causes.append(causes[-1].__cause__)
    kinds = {kind.__name__ for cause in causes for kind in type(cause).__mro__}
    statuses = {getattr(getattr(cause, "response", None), "status_code", 0) for cause in causes}
    hub, said = client.constants.ENDPOINT, str(causes[-1]).strip().partition("\n")[0].rstrip(".")
    token = "the token in HF_TOKEN" if os.getenv("HF_TOKEN") else "your saved token"
    refused = f" The hub refused {token}: it may be wrong, expired or without access."
    refused *= bool(statuses & {401, 403} and client.get_token())
    if "GatedRepoError" in kinds:
        return (
            f"{name} is a gated repository.{refused} Accept its terms or request access at "
            f"{hub}/{name}, then {_LOG_IN} of that account."
        )
    start = f"{name} is no file or folder, and"
    if "RepositoryNotFoundError" in kinds or statuses & {401, 403, 404}:
        return (
            f"{start} on the hub it does not exist or is private.{refused} Check the spelling, "
            f"or {_LOG_IN} that may read it."
        )
    if "OfflineModeIsEnabled" in kinds:
        return (
            f"{start} offline mode is on while the hub's cache lacks some of its files. Unset "
            "HF_HUB_OFFLINE and TRANSFORMERS_OFFLINE, or name a local folder."
        )
    if kinds & {"LocalEntryNotFoundError", "TransportError"}:
        return (
            f"{start} the hub at {hub} cannot be reached ({said}). Check the connection and try "
            "again, or name a local folder."
        )
    return f"{start} the hub did not supply it: {said}."
