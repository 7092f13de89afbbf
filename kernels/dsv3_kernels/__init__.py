"""Triton kernels for latent attention and mixtures of experts. Those in `__all__` are public."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from dsv3_kernels.ops import (
        attention,
        grouped_mm,
        grouped_mm_fp8,
        index_topk,
        quantize_fp8,
        route,
        sparse_attention,
    )

__all__ = [
    "attention",
    "grouped_mm",
    "grouped_mm_fp8",
    "index_topk",
    "quantize_fp8",
    "route",
    "sparse_attention",
]


def __getattr__(name: str) -> Any:
    """Import Triton on first use: it has wheels for Linux only, and the twins don't need it."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module("dsv3_kernels.ops"), name)
