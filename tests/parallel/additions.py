"""What users add to a model. Each function changes one, and may give a plan for `parallelize`."""

import torch
from torch import nn
from torch.distributed.tensor.parallel import ColwiseParallel, RowwiseParallel

import dsv3
from dsv3.model.attention import Attention
from dsv3.model.layers import MLP

SIZES = {"vocab_size": 37, "hidden_size": 16, "intermediate_size": 24, "moe_intermediate_size": 8}
SIZES |= {"num_hidden_layers": 2, "n_routed_experts": 4, "n_group": 1, "topk_group": 1}
SIZES |= {"num_experts_per_tok": 2, "q_lora_rank": 8, "kv_lora_rank": 8, "num_attention_heads": 2}
SIZES |= {"qk_nope_head_dim": 4, "qk_rope_head_dim": 4, "v_head_dim": 4, "initializer_range": 0.3}
CONFIG = dsv3.Config(**SIZES)


class Capped(dsv3.DeepseekV3):
    """Its forward has the signature of the first release, and a weight that acts on the logits."""

    def __init__(self, *args, **kwargs):
        super().__init__(*args, **kwargs)
        self.shift = nn.Parameter(torch.linspace(-1, 1, CONFIG.vocab_size, device="cpu"))

    def forward(self, tokens):
        return torch.tanh(super().forward(tokens) + self.shift)


class Adapted(nn.Module):
    """A wrapper with weights of its own, which is not linear."""

    def __init__(self, base, inputs, outputs):
        super().__init__()
        self.base, self.extra = base, nn.Linear(inputs, outputs)

    def forward(self, x):
        return self.base(x) + self.extra(x).sin()


class Branch(nn.Module):
    def __init__(self):
        super().__init__()
        self.up, self.down = nn.Linear(16, 12), nn.Linear(12, 16)
        self.gains = nn.ParameterList([torch.zeros(16)])
        self.register_buffer("table", torch.randn(2, 16))

    def forward(self, x):
        return self.down(self.up(x).tanh()) * (1 + self.gains[0]) + self.table[1]


def root_hook(model):
    model.register_forward_hook(lambda _, args, logits: logits.roll(1, -1) * 0.5)


def wrapped_linears(model):
    dense, sparse = (model.model.layers[index] for index in "01")
    for owner, name in (
        (sparse.self_attn, "kv_b_proj"),
        (dense.self_attn, "o_proj"),
        (dense.mlp, "up_proj"),
        (sparse.mlp.shared_experts, "down_proj"),
        (model, "lm_head"),
    ):
        base = getattr(owner, name)
        setattr(owner, name, Adapted(base, base.in_features, base.out_features))
    mtp = model.model.layers["2"].mlp
    mtp.shared_experts = Adapted(mtp.shared_experts, 16, 16)


def branches(model):
    for block in model.model.layers.values():
        block.mlp.mine = Branch()
        block.mlp.register_forward_hook(_add_branch)


def _add_branch(mlp, args, out):
    extra = mlp.mine(args[0])
    return (out[0] + extra, out[1]) if isinstance(out, tuple) else out + extra


def stock_styles(model):
    branches(model)
    return {
        "model.layers.*.mlp.mine.up": ColwiseParallel(),
        "model.layers.*.mlp.mine.down": RowwiseParallel(),
        "model.layers.*.self_attn.kv_b_proj": ColwiseParallel(),
    }


def z_loss(model):
    for router in model.routers().values():
        router.z_loss = dsv3.AuxiliaryLoss("z_loss", weight=0.5)
        router.register_forward_hook(_penalise)


def _penalise(router, _, routing):
    router.z_loss(routing.logits.logsumexp(-1).square())


def logit_loss(model):
    model.penalty = dsv3.AuxiliaryLoss("logit_loss", weight=0.5)
    model.register_forward_hook(lambda m, _, out: (m.penalty(out.square().mean(-1)), out)[1])


class GeGLU(MLP):
    def forward(self, x):
        return self.down_proj(nn.functional.gelu(self.gate_proj(x)) * self.up_proj(x))


class NormedQueries(Attention):
    def queries(self, q_latent, rotary):
        return self.q_norm(super().queries(q_latent, rotary))

    def up_project(self, latent, k_rope):
        k, v = super().up_project(latent, k_rope)
        return k, -4 * v.tanh()


def subclassed_parts(model):
    dense, sparse = (model.model.layers[index] for index in "01")
    dense.mlp.__class__, dense.self_attn.__class__ = GeGLU, NormedQueries
    dense.self_attn.q_norm = nn.RMSNorm(8)
    sparse.mlp.shared_experts.gate = nn.Linear(16, 1)
    sparse.mlp.shared_experts.register_forward_hook(lambda m, x, y: y * m.gate(x[0]).sigmoid())


def everything(model):
    plan = stock_styles(model)
    del plan["model.layers.*.self_attn.kv_b_proj"]
    for add in wrapped_linears, z_loss, logit_loss:
        add(model)
    return plan


ADDITIONS = {f.__name__: f for f in (root_hook, wrapped_linears, branches, stock_styles, z_loss)}
ADDITIONS |= {"logit_loss": logit_loss, "subclass": lambda model: None, "everything": everything}
ADDITIONS |= {"subclassed_parts": subclassed_parts}
SUBCLASSED = "subclass", "everything"


def model_with(addition, layout=None, device="cpu"):
    with torch.device(device):
        model = (Capped if addition in SUBCLASSED else dsv3.DeepseekV3)(CONFIG, "torch", seed=3)
    torch.manual_seed(5)
    plan = ADDITIONS[addition](model)
    return dsv3.parallelize(model, layout, plan=plan, device="cpu") if layout else model
