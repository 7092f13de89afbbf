"""Every Triton operation, under the name and signature of its twin in `dsv3_kernels.twins`."""

from dsv3_kernels.activation import swiglu
from dsv3_kernels.contracts import Order, Sink
from dsv3_kernels.decode import attend_latent
from dsv3_kernels.expert_layer import experts
from dsv3_kernels.flash.function import attention
from dsv3_kernels.flash.max_logits import max_logits
from dsv3_kernels.fp8.ops import grouped_mm_fp8, quantize_fp8
from dsv3_kernels.grouped import grouped_mm
from dsv3_kernels.moving import combine, gather
from dsv3_kernels.norm import rms_norm
from dsv3_kernels.rotary import rotate
from dsv3_kernels.routing import route
from dsv3_kernels.sorting import sort
from dsv3_kernels.sparse.function import attention_mass, index_scores, index_topk, sparse_attention
from dsv3_kernels.target import supports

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
    "supports",
    "swiglu",
]
