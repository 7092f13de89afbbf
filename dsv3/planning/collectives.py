"""The operations that communicate, under one name each."""

from typing import Any, NamedTuple

import torch.distributed as dist
from torch import Tensor

from dsv3.planning.values import tensors_in
from dsv3.torch_private import group_of, op_arguments, op_name

# By how their names start, without underscores: torch has several forms of each.
KINDS = {
    "allreduce": "all_reduce",
    "allgather": "all_gather",
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "broadcast": "broadcast",
    "send": "send",
    "recv": "recv",
}


class Collective(NamedTuple):
    op: str
    group: dist.ProcessGroup
    tensor: Tensor
    bytes: int  # Of the whole tensor, before scattering or after gathering; of all-to-all's input.
    details: dict[str, Any]
    output: Tensor  # Whoever reads this has waited.
    blocking: bool
    shares: dict[int, float] | None  # Of an all-to-all or a send: the part for each rank.

    def between_nodes(self, per_node: int | None) -> int:
        """The bytes that this rank sends to other nodes, if reductions go node by node."""
        if not per_node or self.op == "recv":
            return 0
        ranks, node = dist.get_process_group_ranks(self.group), dist.get_rank() // per_node
        if self.shares is not None:
            return round(
                self.bytes * sum(x for r, x in self.shares.items() if r // per_node != node)
            )
        near = sum(rank // per_node == node for rank in ranks)
        return round((1 + (self.op == "all_reduce")) * self.bytes * (1 / near - 1 / len(ranks)))


def collective_of(op: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> Collective | None:
    if "c10d" not in op.namespace:
        return None
    name = op_name(op).partition("::")[2].replace("_", "")
    kind = next((kind for start, kind in KINDS.items() if name.startswith(start)), None)
    if not kind:
        return None
    given = op_arguments(op, args, kwargs)
    group = group_of(given["group_name"] if "group_name" in given else given["process_group"])
    if group.size() == 1:
        return None
    # The forms that work in place take their output first.
    output, source = args[:2] if op.namespace == "c10d" else (result, args[0])
    whole = tensors_in(source if kind in ("reduce_scatter", "all_to_all") else output)
    details: dict[str, Any] = {}
    shares = None
    if kind == "all_to_all":
        details["received_bytes"] = sum(t.nbytes for t in tensors_in(output))
        rows = given.get("input_split_sizes") or [1] * group.size()
        ranks = dist.get_process_group_ranks(group)
        shares = {rank: n / (sum(rows) or 1) for rank, n in zip(ranks, rows, strict=True)}
    elif (peer := given.get("dst", given.get("src"))) is not None:
        details["peer"] = dist.get_global_rank(group, peer)
        shares = {details["peer"]: 1.0}
    blocking = op.namespace == "c10d" and (kind in ("send", "recv") or not given.get("async_op", 1))
    size = sum(t.nbytes for t in whole)
    return Collective(kind, group, whole[0], size, details, tensors_in(output)[0], blocking, shares)
