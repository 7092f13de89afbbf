"""Cutting the layers into pipeline stages."""

from collections.abc import Sequence
from functools import cache
from itertools import accumulate, pairwise

from dsv3.lora.modules import is_factor
from dsv3.model.roles import roles_of
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.layout import Layout, stage_starts, tail_shares
from dsv3.stages import Stage


def plan_stages(model: DeepseekV3, layout: Layout) -> list[Stage]:
    split = layout.split or _balanced_groups(model, layout.stages)
    stages = []
    for number, (start, stop) in enumerate(pairwise(accumulate(split, initial=0))):
        lap, rank = divmod(number, layout.pp)
        if lap and layout.schedule == "dualpipev":  # Out along the ranks and back: the V.
            rank = layout.pp - 1 - rank
        stages.append(
            Stage(number, rank, range(start, stop), number == 0, number == len(split) - 1)
        )
    return stages


def keep_stages(model: DeepseekV3, stages: list[Stage], embedding_copied: bool) -> None:
    """Drop the modules that none of `stages` runs."""
    first, last = any(s.first for s in stages), any(s.last for s in stages)
    for index in map(int, list(model.model.layers)):
        predicts = index >= model.config.num_hidden_layers
        if not (last if predicts else any(index in stage.layers for stage in stages)):
            del model.model.layers[index]
    if not first and not (last and embedding_copied):
        del model.model.embed_tokens
    if not last:
        del model.model.norm, model.lm_head


def balanced_split(layers: Sequence[float], tail: float, stages: int) -> tuple[int, ...]:
    """Layers for each stage, so that the dearest is as cheap as can be. The last adds `tail`."""
    before = list(accumulate(layers, initial=0.0))

    @cache
    def best(start: int, left: int) -> tuple[list[float], tuple[int, ...]]:
        """The stages' costs, dearest first, and their sizes."""
        if left == 1:
            return [before[-1] - before[start] + tail], (len(layers) - start,)
        options = []
        for stop in range(start + 1, len(layers) - left + 3):
            costs, sizes = best(stop, left - 1)
            costs = sorted([before[stop] - before[start], *costs], reverse=True)
            options.append((costs, (stop - start, *sizes)))
        return min(options)  # Of equals, the one that spares early stages: they keep activations.

    return best(0, stages)[1]


def _balanced_groups(model: DeepseekV3, stages: int) -> list[int]:
    """Layers that share an indexer stay in one stage."""
    layers, tail = _costs(model)
    edges = [*stage_starts(model.config), len(layers)]
    costs = [sum(layers[a:b]) for a, b in pairwise(edges)]
    if tail_shares(model.config):  # The last group is a part of the tail.
        *sizes, last = balanced_split(costs[:-1], costs[-1] + tail, stages)
        sizes.append(last + 1)
    else:
        sizes = list(balanced_split(costs, tail, stages))
    return [edges[b] - edges[a] for a, b in pairwise(accumulate(sizes, initial=0))]


def _costs(model: DeepseekV3) -> tuple[list[float], float]:
    """The weights that a token is multiplied by: in each layer, and after the last."""
    config = model.config
    used = config.num_experts_per_tok / config.n_routed_experts
    roles = roles_of(model)
    blocks = [
        sum(
            p.numel() * (used if roles[name].expert else 1)
            for name, p in block.named_parameters(at)
            if not is_factor(name)  # So that an adapter doesn't move the cuts.
        )
        for at, block in ((f"model.layers.{i}", b) for i, b in model.model.layers.items())
    ]
    heads = config.vocab_size * config.hidden_size * (1 + config.num_nextn_predict_layers)
    return blocks[: config.num_hidden_layers], heads + sum(blocks[config.num_hidden_layers :])
