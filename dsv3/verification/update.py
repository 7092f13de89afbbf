"""One step of the optimizer by itself, on gradients that are the same under every layout.

Real gradients would not do. They differ by rounding, which both Adam and Muon magnify wherever a
gradient is small, and the real logits need not reach QK-Clip's limit.
"""

from functools import partial

import torch
from torch import Tensor

from dsv3.model.init import init_weights
from dsv3.optim.qk_clip import clip_heads
from dsv3.parallel.shards import local_shards
from dsv3.training.trainer import Trainer


@torch.no_grad()
def trial_update(trainer: Trainer, weights: dict[str, Tensor]) -> dict[str, Tensor]:
    """How a first step from `weights` changes each of this rank's masters. It ends their use."""
    model, masters, before = trainer.model, trainer._masters, {}
    shards = {shard.name: shard for shard in local_shards(model)}
    trainer.optimizer.state.clear()
    with masters.collecting():
        pass  # That gives each master a gradient.
    for master in masters.all:
        shard = shards[master.name]
        start = weights[master.name][shard.box].contiguous()
        noise = torch.empty_like(start)
        init_weights(master.name, noise, 0, 1.0, shard.shape, shard.offset)
        master.gradient.copy_(master.own(noise))
        before[master.name] = master.values.copy_(master.own(start)).clone()
    clip = None
    if limit := trainer.qk_clip:
        c, device = model.config, next(model.parameters()).device
        shape = c.num_hidden_layers + c.num_nextn_predict_layers, c.num_attention_heads
        # Every head is a little above or below the limit, so its scaling won't hide the update.
        ratios = 1 + 0.03 * torch.arange(shape[0] * shape[1], device=device).sin()
        clip = partial(clip_heads, model, masters, limit * ratios.view(shape), limit)
    trainer._optim.step(then=clip)
    return {master.name: master.values - before[master.name] for master in masters.all}
