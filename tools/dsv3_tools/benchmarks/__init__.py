"""The suites of `dsv3 bench`.

A suite is a function that takes a `cases.Setting` and yields `cases.Case`s, one at a time so that
only one holds memory. To add one, write it and name it here.
"""

SUITES = {
    "routing": "experts:routing",
    "sort": "experts:sort_and_combine",
    "gemm": "gemm:grouped_gemms",
    "experts": "experts:expert_layer",
    "attention": "attention:everything",
    "sparse": "sparse:everything",
    "block": "models:block",
    "step": "models:training_step",
    "decode": "decoding:latent_attention",
    "generate": "decoding:generation",
    "cpu": "models:cpu",
    "fp8": "fp8:everything",
}
# The suites in which `--peer` times a function, and the operations that it may be, usual first.
PEERS = {
    "routing": ("route",),
    "gemm": ("grouped_mm",),
    "experts": ("experts",),
    "attention": ("attention",),
    "sparse": ("sparse_attention", "index_topk"),
    "fp8": ("grouped_mm_fp8", "quantize_fp8"),
}
IN_FP8 = {"gemm": "fp8:gemms", "experts": "fp8:expert_layer"}  # What --fp8 puts in their place.
