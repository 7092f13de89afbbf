"""A plain `model(tokens)` under any layout: this rank's sequences in, their whole logits out."""

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor

from dsv3.model.rope import Rotary, rotary_at
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.collectives import Split
from dsv3.parallel.context import all_positions, own_positions
from dsv3.parallel.pipeline.schedules import relay
from dsv3.parallel.pipeline.stages import Stage
from dsv3.parallel.state import Parallel, compute_dtype
from dsv3.parallel.tensor.plan import whole_vocabulary


def whole_logits(model: DeepseekV3, parallel: Parallel, tokens: Tensor) -> Tensor:
    mesh, config = parallel.mesh, model.config
    own, rotary = own_part(tokens, parallel), own_rotary(tokens, model, parallel)

    def run(stage: Stage, h: Tensor | None) -> Tensor:
        h = model.model.embed_tokens(own) if h is None else h
        for index in stage.layers:
            h, _ = model.model.layers[str(index)](h, rotary)
        if not stage.last:
            return h
        logits = model.lm_head(model.fan_out(model.model.norm(h)))
        logits = whole_vocabulary(logits, config.vocab_size, mesh["tp"])
        return all_positions(logits, Split(mesh["cp"]))[:, : tokens.shape[1]].contiguous()

    hidden = empty_hidden(own, model, parallel)
    with torch.set_grad_enabled(torch.is_grad_enabled() and mesh["pp"].size == 1):
        logits = relay(parallel, run, hidden)
    if logits is None:
        logits = hidden.new_empty(*tokens.shape, config.vocab_size)
    if mesh["pp"].size > 1:
        dist.broadcast(logits, mesh["pp"].ranks[parallel.stages[-1].rank], mesh["pp"].group)
    if logits.requires_grad:  # Weight gradients are summed; this makes that DDP's average.
        logits.register_hook(lambda grad: grad / mesh["dp"].size)
    return logits


def own_part(x: Tensor, parallel: Parallel) -> Tensor:
    """This `cp` rank's positions of x [B, S], after zeros at the end make S divide."""
    padded = F.pad(x, (0, -x.shape[1] % parallel.layout.sequence_multiple))
    return own_positions(padded, parallel.mesh["cp"])


def own_rotary(tokens: Tensor, model: DeepseekV3, parallel: Parallel) -> Rotary:
    positions = torch.arange(tokens.shape[1], device=tokens.device)[None]
    return rotary_at(own_part(positions, parallel), model.config)


def empty_hidden(own: Tensor, model: DeepseekV3, parallel: Parallel) -> Tensor:
    """Room for the state that passes between layers, for this rank's tokens `own`."""
    shape = len(own), own.shape[1] // parallel.sequence_axis.size, model.config.hidden_size
    return own.new_empty(shape, dtype=compute_dtype(model))
