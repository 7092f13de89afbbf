"""Each kernel in plain PyTorch, with the same signature. Needs no Triton."""

from dsv3_kernels.contracts import Order, Sink
from dsv3_kernels.twins.attention import attention, max_logits
from dsv3_kernels.twins.decode import attend_latent
from dsv3_kernels.twins.fp8 import grouped_mm_fp8, quantize_fp8
from dsv3_kernels.twins.matmul import experts, grouped_mm
from dsv3_kernels.twins.pointwise import rms_norm, rotate, swiglu
from dsv3_kernels.twins.routing import route
from dsv3_kernels.twins.sorting import combine, gather, sort
from dsv3_kernels.twins.sparse import attention_mass, index_scores, index_topk, sparse_attention

__all__ = [
    "Order",
    "Sink",
    "attend_latent",
    "attention",
    "attention_mass",
    "combine",
    "experts",
    "gather",
    "grouped_mm",
    "grouped_mm_fp8",
    "index_scores",
    "index_topk",
    "max_logits",
    "quantize_fp8",
    "rms_norm",
    "rotate",
    "route",
    "sort",
    "sparse_attention",
    "swiglu",
]
