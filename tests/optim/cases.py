"""A very small model, optimizers of each kind, and steps on gradients that no layout rounds."""

import warnings

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from dsv3 import Config, DeepseekV3, Layout, Trainer, parallelize
from dsv3.parallel.shards import local_shards
from tests.checkpoint.runs import SMALL

# Two ranks divide neither the vocabulary, the dense width nor the latent.
FIELDS = SMALL | {"kv_lora_rank": 7, "num_nextn_predict_layers": 0, "tie_word_embeddings": True}
TOKENS = torch.randint(29, (4, 9), generator=torch.Generator().manual_seed(0))


class OwnOptimizer(torch.optim.Optimizer):
    """Momentum SGD as a user might write it, with state from its constructor."""

    def __init__(self, params):
        super().__init__(params, {"lr": 0.1})
        self.decay = 0.5
        for p in self.param_groups[0]["params"]:
            self.state[p]["momentum"] = torch.full_like(p, 0.125)

    @torch.no_grad()
    def step(self):
        for p in filter(lambda p: p.grad is not None, self.param_groups[0]["params"]):
            self.update(p, self.state[p]["momentum"].mul_(self.decay).add_(p.grad))

    def update(self, p, momentum):
        p.sub_(momentum, alpha=self.param_groups[0]["lr"])


class AssignsData(OwnOptimizer):
    def update(self, p, momentum):
        p.data = p.data - 0.1 * momentum


class ClipsEachTensor(OwnOptimizer):
    def update(self, p, momentum):
        p.sub_(momentum / max(momentum.norm().item(), 1.0))


class DecaysMatrices(OwnOptimizer):
    def update(self, p, momentum):
        p.mul_(0.9 if p.ndim > 1 else 1.0).sub_(momentum)


class Decomposes(OwnOptimizer):
    def update(self, p, momentum):
        p.sub_(momentum / torch.linalg.svdvals(momentum).amax() if p.ndim > 1 else momentum)


class CouplesTensors(OwnOptimizer):
    def update(self, p, momentum):
        p.sub_(momentum / len(self.param_groups[0]["params"]))


class MuonAndAdamW(torch.optim.Optimizer):
    def __init__(self, params):
        params = list(params)
        super().__init__(params, {})
        self.parts = [
            torch.optim.Muon([p for p in params if p.ndim == 2]),
            torch.optim.AdamW([p for p in params if p.ndim != 2], foreach=True),
        ]
        self.param_groups = [group for part in self.parts for group in part.param_groups]
        for part in self.parts:
            part.state = self.state

    def step(self):
        for part in self.parts:
            part.step()


def optimizer_for(kind, model):
    if kind == "default":
        return None
    if kind == "muon":
        return kind
    if kind == "Muon":
        return torch.optim.Muon([p for p in model.parameters() if p.ndim == 2], lr=0.02)
    classes = vars(torch.optim) | globals()
    return classes[kind](model.parameters())


def model_for(layout=None, seed=0, extras=False, dtype=torch.float32):
    model = DeepseekV3(Config(**FIELDS), "eager", seed=seed)
    if extras:
        block, generator = model.model.layers["1"], torch.Generator().manual_seed(seed)
        block.extra = extra = nn.Module()
        if extras != "no scalar":  # `fully_shard` refuses one.
            extra.scalar = nn.Parameter(torch.randn((), generator=generator))
        extra.row = nn.Parameter(torch.randn(1, 5, generator=generator))
        extra.frozen = nn.Parameter(torch.randn(3, generator=generator), requires_grad=False)
        extra.register_buffer("count", torch.tensor(seed))
        extra.register_buffer("table", torch.randn(2, 3, 4, generator=generator))
        extra.register_buffer("mask", torch.randn(3, 3, generator=generator) > 0)
        extra.register_buffer("scratch", torch.zeros(2), persistent=False)
    model.to(dtype)
    return model if layout is None else parallelize(model, Layout(**layout))


def trainer_for(kind, layout=None, dtype=torch.float32, **options):
    model = model_for(layout, dtype=dtype, **options)
    with warnings.catch_warnings(action="ignore"):
        return Trainer(model, optimizer_for(kind, model), lr=0.01, clip=None)


def step(trainer, seed):
    """Muon rounds to bfloat16, which would magnify the last bits that layouts sum differently."""
    trainer.forward_backward(TOKENS.chunk(trainer.data_ranks)[trainer.data_rank])
    boxes = {shard.name: shard.box for shard in local_shards(trainer.model)}
    for master in trainer._masters.all:
        generator = torch.Generator().manual_seed(seed + sum(master.name.encode()))
        whole = torch.randn(master.parameter.shape, generator=generator)
        master.gradient.copy_(master.own(whole[boxes[master.name]].contiguous()))
    trainer.step()


def error(trainer, expected):
    """The largest difference of this rank's shards from one rank's weights."""
    whole, shards = expected.model.state_dict(), local_shards(trainer.model)
    pairs = [(s.tensor.to(whole[s.name]), whole[s.name][s.box]) for s in shards if s.name in whole]
    return torch.cat([(a.float() - b.float()).abs().flatten() for a, b in pairs]).max().item()


def flat(state, prefix=""):
    """A copy of a state_dict with one level of keys, and whole tensors."""
    if isinstance(state, dict):
        items = sorted(state.items())
        return {k: v for key, inner in items for k, v in flat(inner, f"{prefix}/{key}").items()}
    if isinstance(state, DTensor):
        state = state.full_tensor()
    return {prefix: state.clone() if isinstance(state, torch.Tensor) else state}
