"""The machine, the results as tables, and their comparison with a saved run."""

import platform
from contextlib import suppress
from importlib.metadata import PackageNotFoundError, version
from itertools import groupby
from pathlib import Path
from typing import Any

from dsv3 import __version__
from dsv3.cli.output import print_table, say
from dsv3.files import file_error, read_json

Row = dict[str, Any]
KEY = "suite", "model", "dtype", "case", "contender"


def machine(device: str) -> dict[str, Any]:
    import torch

    from dsv3.backends.products import CPU, WIDENED

    versions = {
        "python": platform.python_version(),
        "dsv3": __version__,
        "torch": torch.__version__,
    }
    for package in ("triton", "transformers", "liger-kernel"):
        with suppress(PackageNotFoundError):
            versions[package] = version(package)
    if device == "cuda":
        return {"hardware": torch.cuda.get_device_name(), "versions": versions}
    name = CPU.get("cpu_name") or platform.machine()
    bfloat16 = "without" if torch.bfloat16 in WIDENED else "with"
    instructions = f"{torch.backends.cpu.get_cpu_capability()}, {bfloat16} bfloat16 instructions"
    return {"hardware": f"{name} ({instructions})", "versions": versions}


def read_saved(path: Path) -> tuple[str, dict[tuple, float]]:
    """The hardware of a saved run, and its times."""
    saved = read_json(path)
    try:
        timed = [row for row in saved["results"] if 0 < (row.get("median_ms") or 0) < 1e12]
        return str(saved["hardware"]), {_key(row): float(row["median_ms"]) for row in timed}
    except (KeyError, TypeError, ValueError, AttributeError):
        raise file_error(path, "this is not the output of `dsv3 bench --json`.") from None


def compare(document: dict[str, Any], hardware: str, times: dict[tuple, float]) -> None:
    """Gives each row that the saved run has too its `speedup` since then."""
    shared = [row for row in document["results"] if _key(row) in times and row.get("median_ms")]
    for row in shared:
        row["speedup"] = times[_key(row)] / row["median_ms"]
    if hardware != document["hardware"]:
        document["notes"].append(f"The saved run was on other hardware: {hardware}.")
    if not shared:
        document["notes"].append("The saved run has none of these cases; give it the same flags.")


def show(document: dict[str, Any]) -> None:
    versions = ", ".join(f"{name} {number}" for name, number in document["versions"].items())
    say(f"{document['hardware']}; {versions}")
    compared = any("speedup" in row for row in document["results"])
    for _, group in groupby(document["results"], lambda row: _key(row)[:3]):
        rows = list(group)
        say("")
        threads = f", {rows[0]['threads']} thread(s)" if rows[0]["device"] == "cpu" else ""
        say("{suite}: {model}, {dtype}, backend {backend} on {device}".format(**rows[0]) + threads)
        hidden = ["since saved"] * (not compared) + ["device ms"] * (rows[0]["device"] == "cpu")
        header = [title for title in _cells(rows[0]) if title not in hidden]
        lines = [[cells[title] for title in header] for cells in map(_cells, rows)]
        for line, row, above in zip(lines[1:], rows[1:], rows, strict=False):
            line[0] *= row["case"] != above["case"]
        print_table(header, lines, right=2)
    say("")
    if document["peaks"]:
        say("ratio: its time over ours. spread: the quartiles' distance over the median.")
    if any(row.get("device_ms") for row in document["results"]):
        say("device ms: the GPU's own time; blank where the host can't queue a whole call ahead.")
    for name, peak in document["peaks"].items():
        rates = "{tflops:.3g} TFLOP/s in a dense matmul, {gb_per_s:.0f} GB/s in a copy"
        say(f"Peak, as measured in this run ({name}): {rates.format(**peak)}.")
    failed = "{contender} failed in {suite} ({model}, {case}): {message}"
    forms = {"failed": failed, "declined": "{contender} declined: {message}"}
    messages = [
        forms[row["status"]].format(**row) for row in document["results"] if "message" in row
    ]
    for note in dict.fromkeys(messages + document["notes"]):
        say(note)


def _key(row: Row) -> tuple:
    return tuple(row[name] for name in KEY)


def _cells(row: Row) -> dict[str, str]:
    def cell(name: str, form: str, unit: float = 1) -> str:
        return "" if row.get(name) is None else form.format(row[name] / unit)

    untimed = {"ok": "not timed", "declined": "declined"}.get(row["status"], row["status"].upper())
    return {
        "case": row["case"],
        "contender": row["contender"],
        "ms": cell("median_ms", "{:.3f}") or untimed,
        "device ms": cell("device_ms", "{:.3f}"),
        "spread": cell("spread", "{:.0%}"),
        "rate": cell("tflops", "{:.3g} TFLOP/s") or cell("gb_per_s", "{:.1f} GB/s"),
        "of peak": cell("share_of_peak", "{:.0%}"),
        "MiB": cell("peak_bytes", "{:.1f}", 2**20),
        "ratio": cell("ratio", "{:.2f}×"),
        "error": cell("error", "{:.0e}"),
        "since saved": cell("speedup", "{:.2f}×"),
    }
