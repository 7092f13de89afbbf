"""Running layouts against one eager rank, many in one launch."""

import torch
from torch._C._distributed_c10d import _get_work_registry_size

from dsv3 import Config, DeepseekV3, Layout, Trainer, parallelize
from dsv3.verification.compare import compare
from dsv3.verification.reference import LR, record

# A prime vocabulary, 5 layers of which 2 are dense, widths that no degree divides, two
# prediction depths, and a balance loss large enough to matter.
AWKWARD = {
    "vocab_size": 53,
    "hidden_size": 32,
    "intermediate_size": 45,
    "moe_intermediate_size": 12,
    "num_hidden_layers": 5,
    "first_k_dense_replace": 2,
    "num_nextn_predict_layers": 2,
    "n_routed_experts": 8,
    "num_experts_per_tok": 3,
    "n_group": 4,
    "topk_group": 3,
    "q_lora_rank": 12,
    "kv_lora_rank": 10,
    "qk_nope_head_dim": 6,
    "qk_rope_head_dim": 4,
    "v_head_dim": 8,
    "aux_loss_alpha": 0.05,
    "initializer_range": 0.1,
}
IDLE_EXPERT = 5
_references = {}


def awkward_model(backend="torch", layout=None, dtype=torch.float32, **fields):
    """One of its experts never gets a token."""
    with torch.device("meta" if layout else "cpu"):
        model = DeepseekV3(Config(**AWKWARD | fields), backend, seed=7).to(dtype)
    if layout:
        parallelize(model, layout, device="cpu")
    for bias in model.buffers():
        bias[IDLE_EXPERT] = -4
    return model


def reference_for(steps, batch, fields, fp8=False):
    key = steps, batch, fp8, repr(fields)
    if key not in _references:
        model, generator = awkward_model("eager", **fields), torch.Generator().manual_seed(1)
        tokens = torch.randint(model.config.vocab_size, (steps, batch, 17), generator=generator)
        _references[key] = record(model, list(tokens), fp8)
    return _references[key]


def trainer_for(case):
    """A case holds the fields of a Layout, and perhaps backend, dtype, fp8, micro and model."""
    case = dict(case)
    backend, micro, fields = (
        case.pop("backend", "torch"),
        case.pop("micro", None),
        case.pop("model", {}),
    )
    dtype, batch = getattr(torch, case.pop("dtype", "float32")), case.pop("batch", 8)
    fp8 = case.pop("fp8", False)
    layout = Layout(**case)
    model = awkward_model(backend, layout, dtype if layout.zero == 3 else torch.float32, **fields)
    return Trainer(model, lr=LR, micro_batch_size=micro, dtype=dtype, fp8=fp8), batch, fields


def check_layouts(cases, steps):
    """For each case, its failed checks and its worst gradient error."""
    results = []
    for case in cases:
        trainer, batch, fields = trainer_for(case)
        checks = compare(trainer, reference_for(steps, batch, fields, trainer.fp8))
        failed = [f"{c.kind} {c.name} {c.error:.1e} {c.fault}" for c in checks if not c.ok]
        failed += ["a collective was never waited for"] * bool(_get_work_registry_size())
        results.append([failed, max(c.error for c in checks if c.kind == "gradient")])
    return results
