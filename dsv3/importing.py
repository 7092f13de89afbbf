"""Importing a function or a class that the user names on the command line."""

import sys
import traceback
from importlib import import_module, invalidate_caches
from pathlib import Path
from typing import Any

from dsv3.errors import UsageError, suggestion
from dsv3.files import brief


def imported(spec: str) -> Any:
    """What "module:name" names. The module is in the current folder, or else on Python's path."""
    module, _, name = spec.partition(":")
    if not all(word.isidentifier() for word in (*module.split("."), *name.split("."))):
        raise UsageError(
            f"{brief(spec)} is not module:name. For `matmul` in ./my/kernels.py, "
            "write my.kernels:matmul."
        )
    if (folder := str(Path.cwd())) not in sys.path:
        sys.path.insert(0, folder)  # It stays, since the module may import its neighbours later.
    invalidate_caches()
    try:
        found = import_module(module)
    except (Exception, SystemExit) as error:
        raise UsageError(_why_not(module, error)) from None
    place = getattr(found, "__file__", None) or module
    for word in name.split("."):
        if not hasattr(found, word):
            raise UsageError(f"{place} has no {name}.{suggestion(word, dir(found))}")
        found = getattr(found, word)
    return found


def _why_not(module: str, error: BaseException) -> str:
    if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
        hint = " Leave out the .py." if module.endswith(".py") else ""
        return f"There is no module {module} in {Path.cwd()} or on Python's path.{hint}"
    last = traceback.extract_tb(error.__traceback__)[-1]
    place = "" if isinstance(error, SyntaxError) else f" ({last.filename}, line {last.lineno})"
    return f"Importing {module} raised {type(error).__name__}: {error}{place}"
