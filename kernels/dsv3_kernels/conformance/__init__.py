"""Checking any implementation of a public function against float64. `dsv3 conform` runs it.

Each operation has a subclass of `Case`, with its hazards, its definition and its tolerance.
"""

from dsv3_kernels.conformance.attention import Attention
from dsv3_kernels.conformance.case import Case
from dsv3_kernels.conformance.fp8 import GroupedMmFp8, QuantizeFp8
from dsv3_kernels.conformance.grouped import GroupedMm
from dsv3_kernels.conformance.indexer import IndexTopk
from dsv3_kernels.conformance.routing import Route
from dsv3_kernels.conformance.sparse import SparseAttention

OPERATIONS: dict[str, type[Case]] = {
    "attention": Attention,
    "grouped_mm": GroupedMm,
    "grouped_mm_fp8": GroupedMmFp8,
    "index_topk": IndexTopk,
    "quantize_fp8": QuantizeFp8,
    "route": Route,
    "sparse_attention": SparseAttention,
}
