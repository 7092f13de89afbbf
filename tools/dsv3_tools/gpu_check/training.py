"""Train under torchrun with the `triton` backend, then with `eager`, and hold the two together.

The arguments are those of `dsv3 train`, whose default text is Python's language reference.
"""

import json
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from dsv3.cli.output import print_table, say

Metrics = list[dict[str, Any]]
# Relative. The first step has the same weights on both sides; after it, rounding drifts apart.
FIRST_LOSS, FIRST_GRAD_NORM, LATER_LOSS = 2e-3, 3e-2, 3e-2


def train(backend: str, flags: list[str]) -> Metrics:
    torchrun = "-m torch.distributed.run --standalone --local-addr 127.0.0.1 --nproc-per-node 1"
    with TemporaryDirectory() as out:
        job = ["-m", "dsv3.run", "--backend", backend, "--out", out, *flags]
        if code := subprocess.call([sys.executable, *torchrun.split(), *job], stdout=sys.stderr):
            raise SystemExit(f"Training with the {backend} backend ended with status {code}.")
        return [json.loads(line) for line in Path(out, "metrics.jsonl").read_text().splitlines()]


def faults(ours: Metrics, eager: Metrics) -> list[str]:
    limits = [(0, "loss", FIRST_LOSS), (0, "grad_norm", FIRST_GRAD_NORM)]
    limits += [(step, "loss", LATER_LOSS) for step in range(1, len(eager))]
    return [
        f"At step {step + 1}, {name} is {ours[step][name]:.4f} where eager's is "
        f"{eager[step][name]:.4f}; they may differ by {limit:.1%}."
        for step, name, limit in limits
        if not abs(ours[step][name] - eager[step][name]) <= limit * eager[step][name]
    ]


def main(flags: list[str]) -> int:
    ours, eager = (train(backend, flags) for backend in ("triton", "eager"))
    rows = [
        [a["step"], *(f"{run[name]:.4f}" for name in ("loss", "grad_norm") for run in (a, b))]
        for a, b in zip(ours, eager, strict=True)
    ]
    print_table(["step", "loss", "eager's", "gradient norm", "eager's"], rows)
    for fault in (found := faults(ours, eager)):
        say(fault)
    return int(bool(found))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
