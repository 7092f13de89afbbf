"""Check your own grouped GEMM against float64: its output and both gradients.

    python examples/check_kernel.py

Put your kernel in `grouped_mm`. This runs `dsv3 conform`, which docs/conformance.md describes.
"""

import sys
from pathlib import Path

from torch import Tensor

from dsv3_tools.__main__ import main as dsv3


def grouped_mm(x: Tensor, w: Tensor, offsets: Tensor) -> Tensor:
    """x [M, K], w [E, N, K] and each expert's end row [E] -> [M, N], zero past the last one."""
    out, first = x.new_zeros(x.shape[0], w.shape[1]), 0
    for weight, end in zip(w, offsets.tolist(), strict=True):
        out[first:end] = x[first:end] @ weight.T
        first = end
    return out


if __name__ == "__main__":
    sys.exit(dsv3(["conform", "grouped_mm", f"{Path(__file__).stem}:grouped_mm", *sys.argv[1:]]))
