"""What the steps found: kept for a later run to go on from, and written as a report."""

import hashlib
import json
from contextlib import redirect_stdout
from io import StringIO
from pathlib import Path
from typing import Any, NamedTuple

from dsv3.files import file_error, printable, read_json
from dsv3_tools.benchmarks.report import show

RESULTS, REPORT, BENCH = "results.json", "report.md", "bench.json"
OK, LATE = "ok", "OUT OF TIME"
UNFINISHED = "unfinished"  # The check's own time ended first, which is no fault of the step.
TAIL = 60  # Lines of a step's output that go into the report.
_SOURCES = "dsv3", "kernels", "tools", "tests"


class Result(NamedTuple):
    command: str
    status: str
    seconds: float
    stdout: str
    stderr: str


def fingerprint(root: Path, machine: str) -> str:
    """Results hold only for the code, the GPU and the versions that gave them."""
    digest = hashlib.sha256(machine.encode())
    files = [path for folder in _SOURCES for path in (root / folder).rglob("*.py")]
    for path in sorted([*files, *root.glob("pyproject.toml")]):
        digest.update(repr((str(path.relative_to(root)), path.read_bytes())).encode())
    return digest.hexdigest()[:12]


def read(path: Path, current: str) -> dict[str, Result] | None:
    """The results in a check's folder or its results.json; None if their fingerprint differs."""
    path = path / RESULTS if path.is_dir() else path
    saved = read_json(path)
    try:
        results = {name: Result(**fields) for name, fields in saved["steps"].items()}
        return results if saved["fingerprint"] == current else None
    except (KeyError, TypeError, AttributeError):
        raise file_error(path, f"this is not the {RESULTS} of a GPU check.") from None


def write(
    out: Path, title: str, current: str, names: list[str], results: dict[str, Result]
) -> None:
    """All three files, each replaced whole, so that a check that is killed leaves them sound."""
    ordered = {name: results[name] for name in names if name in results}
    steps = {name: result._asdict() for name, result in ordered.items()}
    _replace(out / RESULTS, json.dumps({"fingerprint": current, "steps": steps}, indent=1))

    lines = [f"# {title}", "", "| Step | Result | Seconds |", "|---|---|---|"]
    for name in names:
        cells = "{status} | {seconds:.0f}".format(**steps[name]) if name in steps else "not run | "
        lines.append(f"| {name} | {cells} |")
    for name, result in ordered.items():
        lines += f"\n## {name}\n\n````\n$ {result.command}\n{_shown(result)}\n````".splitlines()
    _replace(out / REPORT, "\n".join(map(printable, lines)) + "\n")

    if documents := [found for result in ordered.values() if (found := _benchmark(result))]:
        rows = [row for document in documents for row in document["results"]]
        notes = [*dict.fromkeys(note for document in documents for note in document["notes"])]
        _replace(out / BENCH, json.dumps(documents[0] | {"results": rows, "notes": notes}))


def _replace(path: Path, text: str) -> None:
    draft = path.with_name(f".{path.name}")
    draft.write_text(text, encoding="utf-8")
    draft.replace(path)


def _benchmark(result: Result) -> dict[str, Any] | None:
    """The JSON that `dsv3 bench` printed. A peer's library may have printed lines before it."""
    try:
        document = json.loads(result.stdout.splitlines()[-1])
    except (ValueError, IndexError):
        return None
    return document if isinstance(document, dict) and "results" in document else None


def _shown(result: Result) -> str:
    """A benchmark's tables, or the end of another step's output; and what went wrong."""
    lines = result.stdout.splitlines()[-TAIL:]
    if document := _benchmark(result):
        with redirect_stdout(StringIO()) as tables:
            show(document)
        lines = tables.getvalue().splitlines()
    return "\n".join(lines + ([] if result.status == OK else result.stderr.splitlines()[-TAIL:]))
