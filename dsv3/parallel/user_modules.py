"""Modules that users add to a model: their first values, and where a layout can't serve them."""

import torch
import torch.distributed as dist
from torch import nn

from dsv3.errors import UsageError
from dsv3.model.attention import Attention
from dsv3.model.moe import Experts, MoE
from dsv3.model.roles import roles_of
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.layout import Layout
from dsv3.parallel.mesh import Axis
from dsv3.parallel.recompute import may_be_random
from dsv3.parallel.state import EMBEDDING
from dsv3.parallel.tensor.styles import is_plain
from dsv3.torch_private import writes_to

STAGED = "model.embed_tokens.", "model.layers.", "model.norm.", "lm_head."


def give_values(model: DeepseekV3) -> None:
    """Let users' modules on the meta device make their values by `reset_parameters`.

    Children go before their parents, as in a constructor. What none of them sets is refused.
    """
    roles = roles_of(model)
    blank = {name: t for name, t in _tensors(model).items() if t.is_meta and not roles[name].init}
    # What was written to after its module's own start is meant to have other values.
    rewritten = {t for t in blank.values() if writes_to(t) > 1}
    for t in set(blank.values()):
        unset = torch.full_like(t, torch.nan if t.is_floating_point() else 0, device="cpu")
        unset = nn.Parameter(unset, t.requires_grad) if isinstance(t, nn.Parameter) else unset
        torch.utils.swap_tensors(t, unset)
    with torch.random.fork_rng([]), torch.device("cpu"), torch.no_grad():
        torch.default_generator.manual_seed(model.seed)
        for prefix, module in reversed(list(model.named_modules())) if blank else ():
            own = [t for name, t in _tensors(module, prefix).items() if name in blank]
            wraps_ours = any(hasattr(inner, "backend") for inner in module.modules())
            if own and not wraps_ours and hasattr(module, "reset_parameters"):
                module.reset_parameters()
                for t in own if type(module).__module__.startswith("torch.") else ():
                    if t in rewritten and t.is_floating_point():
                        t.fill_(torch.nan)
    for name, t in _tensors(model).items():
        untouched = t is blank.get(name) and not writes_to(t)
        if name in blank and (t.isnan().any() if t.is_floating_point() else untouched):
            raise UsageError(
                f"{name} is on the meta device, and nothing says how it starts. Build its module "
                "outside torch.device('meta'), set it in a reset_parameters(), or declare `roles`."
            )


def _tensors(module: nn.Module, prefix: str = "") -> dict[str, torch.Tensor]:
    return dict([*module.named_parameters(prefix), *module.named_buffers(prefix)])


def share_random_state(model: DeepseekV3, tp: Axis, device: torch.device) -> None:
    """Ranks that repeat each other's work must draw the same dropout, or their weights drift."""
    if tp.size > 1 and may_be_random(model):
        for source in (torch, torch.cuda) if device.type == "cuda" else (torch,):
            state = source.get_rng_state().to(device)
            dist.broadcast(state, tp.ranks[0], tp.group)
            source.set_rng_state(state.cpu())


def check_places(model: DeepseekV3, layout: Layout) -> None:
    """Refuse what this layout would compute wrongly."""
    roles, many = roles_of(model), layout.least_world_size > 1
    for name, p in model.named_parameters():
        if layout.pp > 1 and p.requires_grad and not name.startswith(STAGED):
            raise UsageError(
                f"{name} belongs to no pipeline stage. Put its module inside a layer, the "
                "embedding, the final norm or the head, or go without pp."
            )
    _check_shared_weights(model, layout)
    routed: dict[str, bool] = {}  # Whether each weight of the routed experts is in our module.
    for prefix, module in model.named_modules():
        if isinstance(module, MoE):
            if layout.tp > 1 and type(module) is not MoE:
                raise UsageError(
                    f"{prefix} is a subclass of MoE, which tp can't split. Wrap or hook the MoE "
                    "instead, or go without tp."
                )
            ours = isinstance(module.experts, Experts)
            routed |= dict.fromkeys(_names(module.experts, f"{prefix}.experts"), ours)
    for name in _names(model) if many else ():
        if name in routed and not (routed[name] and roles[name].expert):
            raise UsageError(
                f"{name} is in a wrapper round the routed experts or among them, which several "
                "ranks can't share. Wrap the whole `mlp` instead."
            )
        if roles[name].expert and name not in routed:
            raise UsageError(
                f"{name} has Role(expert=True), but only our routed experts are split among the "
                "ranks. Leave `expert` out, and it is replicated."
            )
    for index, block in model.model.layers.items():
        ours = any(type(module) is Attention for module in block.modules())
        if not ours and (layout.cp > 1 or (layout.sp and layout.tp > 1)):
            raise UsageError(
                f"Layer {index} has an attention of your own, which would see only this rank's "
                "part of each sequence. Go without cp and sp."
            )


def _names(module: nn.Module, prefix: str = "") -> list[str]:
    return [name for name, _ in module.named_parameters(prefix, remove_duplicate=False)]


def _check_shared_weights(model: DeepseekV3, layout: Layout) -> None:
    """Splitting a weight, or giving it memory, makes one for each of its names."""
    first: dict[nn.Parameter, str] = {}
    roles, many = roles_of(model), layout.least_world_size > 1
    splits = layout.tp > 1 or layout.pp > 1 or (many and layout.zero == 3)
    for name, p in model.named_parameters(remove_duplicate=False):
        other = first.setdefault(p, name)
        ours = model.config.tie_word_embeddings and (other, name) == (EMBEDDING, "lm_head.weight")
        if other == name or (ours and is_plain(model.lm_head)):
            continue
        if splits or (many and roles[name].expert) or (p.is_meta and roles[name].init):
            raise UsageError(
                f"{other} and {name} are one weight, and would become two. Only "
                "tie_word_embeddings with a plain head stays tied under tp, pp, zero=3, among "
                "split experts, or from the meta device. Untie them, or go without those."
            )
