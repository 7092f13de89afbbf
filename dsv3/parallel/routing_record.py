"""Recording the experts that each token went to, under any layout, so that they can be replayed."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.inputs.given import expert_layers
from dsv3.model.context import Context
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.collectives import AllGather, AllReduce, Split
from dsv3.parallel.context import all_positions
from dsv3.parallel.forward import ShardedContext
from dsv3.parallel.state import Parallel, parallel_of
from dsv3.torch_private import uncompiled


class RoutingRecord:
    def __init__(self) -> None:
        self.latest: Tensor | None = None

    @property
    def routed_experts(self) -> Tensor:
        """Those of the latest call, for this rank's rows: int64 [B, S, expert layers, K]."""
        if self.latest is None:
            raise UsageError("No routing was recorded. Call the model inside `record_routing`.")
        return self.latest


@contextmanager
def record_routing(model: DeepseekV3) -> Iterator[RoutingRecord]:
    """Inside, the model, a `Trainer` and `generate` note the experts that each token goes to.

    Pass the record's `routed_experts` to the model or the `Trainer` to replay them. Under a layout
    every rank must record.
    """
    model, record = uncompiled(model), RoutingRecord()
    outer, parallel = record_of(model), parallel_of(model)

    def note(_: nn.Module, inputs: tuple[Tensor, Context], h: Tensor) -> None:
        tokens, context = inputs
        if type(context) in (Context, ShardedContext):  # The others are a part of a larger call.
            own = stacked(context.experts, h, model.config)
            record.latest = gathered(own, parallel, tokens.shape[1])

    vars(model)["routing_record"] = record
    try:
        with model.model.register_forward_hook(note):
            yield record
    finally:
        vars(model)["routing_record"] = outer


def record_of(model: Any) -> RoutingRecord | None:
    return vars(uncompiled(model)).get("routing_record")


def stacked(experts: Mapping[int, Tensor], h: Tensor, config: Config) -> Tensor:
    """[B, S, expert layers, K] for the tokens of `h`, with zeros for layers that are elsewhere."""
    layers = expert_layers(config)
    out = h.new_zeros(*h.shape[:2], len(layers), config.num_experts_per_tok, dtype=torch.int64)
    for index in experts.keys() & layers:
        out[:, :, layers.index(index)] = experts[index]
    return out


def gathered(own: Tensor, parallel: Parallel, length: int) -> Tensor:
    """What `stacked` gave each rank, for all positions and stages."""
    of_stage = AllGather(parallel.sequence_axis)(own)
    whole = all_positions(of_stage, Split(parallel.mesh["cp"]))[:, :length]
    return AllReduce(parallel.mesh["pp"])(whole).contiguous()
