"""Small folders, made by transformers, by the safetensors library, or by hand."""

import json
from dataclasses import replace

import torch
from safetensors.torch import load_file, save_file

from dsv3 import Config, DeepseekV3, save_pretrained

# Sizes that no FP8 block or shard divides evenly.
SMALL = Config(
    vocab_size=67,
    hidden_size=36,
    intermediate_size=44,
    moe_intermediate_size=20,
    num_hidden_layers=2,
    n_routed_experts=8,
    num_experts_per_tok=2,
    n_group=2,
    topk_group=1,
    q_lora_rank=12,
    kv_lora_rank=10,
    qk_nope_head_dim=6,
    qk_rope_head_dim=4,
    v_head_dim=8,
    initializer_range=0.2,
)
V2_LITE = {
    "topk_method": "greedy",
    "scoring_func": "softmax",
    "norm_topk_prob": False,
    "q_lora_rank": None,
    "n_shared_experts": 2,
    "num_nextn_predict_layers": 0,
}


def random_model(**changes):
    """No two of its tensors are alike, not even norms or biases, so that a mix-up shows."""
    model = DeepseekV3(replace(SMALL, **changes), "eager")
    for tensor in model.state_dict().values():
        tensor.add_(0.1 * torch.randn_like(tensor))
    return model


def our_folder(path, dtype=None, **changes):
    save_pretrained(random_model(**changes), path, dtype=dtype)
    return path


def tensors_in(folder):
    return {k: v for file in folder.glob("*.safetensors") for k, v in load_file(file).items()}


def rewrite(folder, tensors):
    save_file({k: v.clone() for k, v in tensors.items()}, folder / "model.safetensors")


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def differing(ours, theirs):
    """The names whose presence, type or bits differ."""

    def bits(tensor):
        return tensor.dtype, tensor.shape, tensor.flatten().view(torch.uint8).tolist()

    shared = ours.keys() & theirs.keys()
    return sorted(
        ours.keys() ^ theirs.keys() | {k for k in shared if bits(ours[k]) != bits(theirs[k])}
    )


def make_fp8(folder, block=(8, 16), fused=False):
    """Replaces the projections by random FP8 values and scales. Returns what all tensors mean."""
    stored, meant = tensors_in(folder), tensors_in(folder)
    names = [name for name in meant if "_proj" in name and "eh_proj" not in name]
    if fused:
        stored = fuse(stored)
        names = [name for name in stored if "_proj" in name and "eh_proj" not in name]
        meant = dict(stored)
    for name in names:
        *stack, rows, columns = stored[name].shape
        values = torch.randn(*stack, rows, columns).to(torch.float8_e4m3fn)
        scales = 0.1 + torch.rand(*stack, -(-rows // block[0]), -(-columns // block[1]))
        stored |= {name: values, f"{name}_scale_inv": scales}
        spread = scales.repeat_interleave(block[0], -2).repeat_interleave(block[1], -1)
        meant[name] = values.float() * spread[..., :rows, :columns]
    rewrite(folder, stored)
    settings = {"quant_method": "fp8", "weight_block_size": block}
    edit_json(folder / "config.json", quantization_config=settings)
    return meant


def fuse(tensors):
    fused = {name: tensor for name, tensor in tensors.items() if ".experts." not in name}
    for module in {name.split(".experts.")[0] for name in tensors.keys() - fused.keys()}:
        gate, up, down = (
            torch.stack([tensors[f"{module}.experts.{e}.{kind}_proj.weight"] for e in range(8)])
            for kind in ("gate", "up", "down")
        )
        fused[f"{module}.experts.gate_up_proj"] = torch.cat([gate, up], 1)
        fused[f"{module}.experts.down_proj"] = down
    return fused
