"""Modules that users add to a model: their first values, and where a layout can't serve them."""

import torch
from torch import nn

from dsv3.errors import UsageError
from dsv3.model.attention import Attention
from dsv3.model.moe import Experts, MoE
from dsv3.model.roles import roles_of
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.layout import Layout
from dsv3.torch_private import writes_to

STAGED = "model.embed_tokens.", "model.layers.", "model.norm.", "lm_head."


def give_values(model: DeepseekV3) -> None:
    """Let each user's module that is on the meta device make its values, by `reset_parameters`."""
    roles = roles_of(model)

    def lacking(prefix: str, module: nn.Module) -> dict[str, torch.Tensor]:
        tensors = *module.named_parameters(prefix), *module.named_buffers(prefix)
        return {name: t for name, t in tensors if t.is_meta and not roles[name].init}

    with torch.random.fork_rng([]), torch.device("cpu"):
        torch.default_generator.manual_seed(model.seed)
        for prefix, module in model.named_modules():
            if not hasattr(module, "reset_parameters") or not (blank := lacking(prefix, module)):
                continue
            # One of torch's modules that was written to after its own start wants other values.
            stock = type(module).__module__.startswith("torch.")
            wraps_ours = any(hasattr(inner, "backend") for inner in module.modules())
            if not wraps_ours and not (stock and any(writes_to(t) > 1 for t in blank.values())):
                module.to_empty(device="cpu").reset_parameters()
    for name in lacking("", model):
        raise UsageError(
            f"{name} is on the meta device, and nothing says how it starts. Build its module "
            "outside torch.device('meta'), give that a reset_parameters(), or declare its `roles`."
        )


def check_places(model: DeepseekV3, layout: Layout) -> None:
    """Refuse what this layout would compute wrongly."""
    roles, many = roles_of(model), layout.least_world_size > 1
    for name, p in model.named_parameters():
        if layout.pp > 1 and p.requires_grad and not name.startswith(STAGED):
            raise UsageError(
                f"{name} belongs to no pipeline stage. Put its module inside a layer, the "
                "embedding, the final norm or the head, or go without pp."
            )
    for prefix, module in model.named_modules():
        if many and isinstance(module, MoE):
            inside = module.experts.named_parameters(f"{prefix}.experts")
            for name in (
                name
                for name, _ in inside
                if not isinstance(module.experts, Experts) or not roles[name].expert
            ):
                raise UsageError(
                    f"{name} is in a wrapper round the routed experts or among them, which several "
                    "ranks can't share. Wrap the whole `mlp` instead."
                )
    for index, block in model.model.layers.items():
        ours = any(isinstance(module, Attention) for module in block.modules())
        if not ours and (layout.cp > 1 or (layout.sp and layout.tp > 1)):
            raise UsageError(
                f"Layer {index} has an attention of your own, which would see only this rank's "
                "part of each sequence. Go without cp and sp."
            )
