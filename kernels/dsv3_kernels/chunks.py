"""How many queries the sparse kernels take at once, and the scratch memory for them.

It needs no Triton, so that a planner can ask.
"""

from collections.abc import Sequence

from torch import Tensor

# Elements in a chunk's largest tensor.
LEAST, MOST_SCORES, MOST_PAIRS = 2**17, 2**26, 2**29


def queries_to_score(batch: int, queries: int, length: int) -> int:
    """Of each sequence. Their scores are an eighth of S × T at most, unless that is little."""
    room = min(max(LEAST, queries * length // 8), MOST_SCORES // max(batch, 1))
    return max(min(room // max(length, 1), queries), 1)


def queries_to_differentiate(shape: Sequence[int], length: int, slots: int) -> int:
    """Of all sequences. Their pairs take no more room than a query for each key would."""
    batch, queries, heads, width = shape
    room = min(max(LEAST, batch * length * heads * width), MOST_PAIRS)
    return max(min(room // max(slots * max(width, 2 * padded_heads(heads)), 1), batch * queries), 1)


def padded_heads(heads: int) -> int:
    return (heads + 15) // 16 * 16


def scratch_bytes(op: str, args: Sequence[Tensor]) -> int:
    """What an op holds beside its results, with a GPU's fast tiles. It is 0 for all other ops."""
    op = op.removeprefix("dsv3::")
    if op not in ("index_topk", "attention_mass", "sparse_attention_grad", "index_scores_grad"):
        return 0
    q, keys = args[:2]
    (batch, queries, heads, width), length = q.shape, keys.shape[1]
    if op == "index_topk":
        return 4 * batch * queries_to_score(batch, queries, length) * length
    slots = args[3 if op == "index_scores_grad" else 2].shape[2]
    by_block = 4 * -(-slots // 128) * heads  # A float for each head and block of keys.
    if op == "attention_mass":
        return batch * queries * by_block
    pitch = padded_heads(heads) * (1 if op == "index_scores_grad" else 2)
    each = q.itemsize * (pitch * width + slots * (pitch + width)) + by_block
    each += slots * (4 + 4 + 8)  # The pairs' keys, then sorted, and their order.
    totals = 4 * keys.numel() * (keys.itemsize < 4)  # In float32 they are the result.
    return queries_to_differentiate(q.shape, length, slots) * each + totals


def pair_bytes(op: str, args: Sequence[Tensor]) -> int:
    """What the op writes to scratch memory and reads back, over all its chunks."""
    op = op.removeprefix("dsv3::")
    if op == "index_topk":  # Its passes over a query's scores are taken to hit in L2.
        return 8 * args[0].shape[0] * args[0].shape[1] * args[1].shape[1]
    if op not in ("sparse_attention_grad", "index_scores_grad"):
        return 0
    heads, width = args[0].shape[2:]
    indices, parts = (args[3], 1) if op == "index_scores_grad" else (args[2], 2)
    return indices.numel() * args[0].itemsize * ((2 * parts + 1) * padded_heads(heads) + 2 * width)
