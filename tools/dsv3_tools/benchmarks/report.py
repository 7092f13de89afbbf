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
_HEADER = "case", "contender", "ms", "spread", "rate", "of peak", "MiB", "ratio", "error"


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
        lines = [_cells(row)[: len(_HEADER) + compared] for row in rows]
        for line, row, above in zip(lines[1:], rows[1:], rows, strict=False):
            line[0] *= row["case"] != above["case"]
        print_table([*_HEADER, *["since saved"] * compared], lines, right=2)
    say("")
    if document["peaks"]:
        say("ratio: its time over ours. spread: the quartiles' distance over the median.")
    for name, peak in document["peaks"].items():
        rates = "{tflops:.3g} TFLOP/s in a dense matmul, {gb_per_s:.0f} GB/s in a copy"
        say(f"Peak, as measured in this run ({name}): {rates.format(**peak)}.")
    for row in document["results"]:
        if "message" in row:
            say("{contender} failed in {suite} ({model}, {case}): {message}".format(**row))
    for note in document["notes"]:
        say(note)


def _key(row: Row) -> tuple:
    return tuple(row[name] for name in KEY)


def _cells(row: Row) -> list[str]:
    def cell(name: str, form: str, unit: float = 1) -> str:
        return "" if row.get(name) is None else form.format(row[name] / unit)

    untimed = "not timed" if row["status"] == "ok" else row["status"].upper()
    return [
        row["case"],
        row["contender"],
        cell("median_ms", "{:.3f}") or untimed,
        cell("spread", "{:.0%}"),
        cell("tflops", "{:.3g} TFLOP/s") or cell("gb_per_s", "{:.1f} GB/s"),
        cell("share_of_peak", "{:.0%}"),
        cell("peak_bytes", "{:.1f}", 2**20),
        cell("ratio", "{:.2f}×"),
        cell("error", "{:.0e}"),
        cell("speedup", "{:.2f}×"),
    ]
