"""Which style each module gets under tensor parallelism, and a user's plan laid over that."""

from collections.abc import Mapping
from copy import copy
from fnmatch import fnmatchcase

from torch import nn
from torch.distributed.tensor import Replicate, Shard
from torch.distributed.tensor.parallel import (
    ColwiseParallel,
    ParallelStyle,
    RowwiseParallel,
    SequenceParallel,
    parallelize_module,
)

from dsv3.backends import Backend
from dsv3.backends.own import refuse
from dsv3.errors import UsageError, suggestion
from dsv3.model.attention import Attention
from dsv3.model.layers import MLP, Linear
from dsv3.model.moe import MoE
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.state import Parallel
from dsv3.parallel.tensor.styles import (
    Columns,
    FanIn,
    FanOut,
    OwnAngles,
    PartialSums,
    Rows,
    Style,
    Words,
    WrappedMLP,
    is_plain,
)

Plan = Mapping[str, ParallelStyle]
Table = dict[str, type[Style]]

MODEL_PLAN: Table = {"model.embed_tokens": Words, "fan_out": FanOut, "lm_head": Columns}
ATTENTION_PLAN: Table = {
    # The down-projections stay whole, so only the latents fan out: 2,112 values a token in V3.
    "fan_out": FanOut,
    "q_proj": Columns,
    "q_b_proj": Columns,
    "kv_b_proj": Columns,
    "o_proj": Rows,
    "indexer": OwnAngles,
}
MLP_PLAN: Table = {"": FanOut, "gate_proj": Columns, "up_proj": Columns, "down_proj": Rows}
# Shared and routed experts both give partial sums, so one fan-in serves the two.
MOE_PLAN: Table = {"fan_out": FanOut, "fan_in": FanIn}
SHARED_PLAN: Table = {"gate_proj": Columns, "up_proj": Columns, "down_proj": PartialSums}
# torch's styles that mean the same as ours.
STOCK = {Columns: ColwiseParallel(), Rows: RowwiseParallel(), PartialSums: RowwiseParallel()}


def shard_dense(model: DeepseekV3, parallel: Parallel, users: Plan) -> None:
    """Apply our plan and the user's, which `expanded` has given a name for each module."""
    mesh, modules = parallel.mesh.dense["tp"], dict(model.named_modules())
    for name, style in _our_plan(model, parallel).items():
        if name in users and not _means_the_same(users[name], style, modules[name]):
            raise UsageError(
                f"The plan can't change how {name} is split, since its neighbours rely on that. "
                "Leave it out, or replace the whole MLP with a module of your own."
            )
        parallelize_module(modules[name], mesh, style(parallel))
        users = {other: theirs for other, theirs in users.items() if other != name}
    for name, theirs in users.items():
        if module := modules.get(name):  # Or it belongs to another pipeline stage.
            adapted = _adapted(name, module, theirs, parallel)
            parallelize_module(module, mesh, adapted, src_data_rank=None)


def experts_follow_tp(parallel: Parallel) -> bool:
    """Whether every `tp` rank has columns of every expert, as it has of a dense MLP."""
    return parallel.layout.ep == 1 and parallel.layout.etp == parallel.layout.tp


def expanded(plan: Plan, model: nn.Module) -> dict[str, ParallelStyle]:
    """The style of each module that a key matches. As in torch, `*` stands for one level."""
    names, found = [name for name, _ in model.named_modules()], dict[str, ParallelStyle]()
    for key, style in plan.items():
        if not isinstance(style, ParallelStyle):
            raise UsageError(f"The plan's {key!r} must be a ParallelStyle, as ColwiseParallel().")
        levels = key.split(".")
        matches = [
            name
            for name in names
            if name.count(".") + 1 == len(levels) and all(map(fnmatchcase, name.split("."), levels))
        ]
        if not matches:
            raise UsageError(f"The plan's {key!r} matches no module.{suggestion(key, names)}")
        found |= dict.fromkeys(matches, style)
    return found


def _our_plan(model: DeepseekV3, parallel: Parallel) -> Table:
    """Modules are found by their exact class: one in a wrapper is split, and a subclass is not."""
    # Under `sp`, tokens that must travel anyway leave from the rank that routed them.
    dispatched = parallel.layout.sp and not experts_follow_tp(parallel)
    tables = {Attention: ATTENTION_PLAN, MLP: MLP_PLAN, MoE: {} if dispatched else MOE_PLAN}
    plan: Table = {}

    def visit(name: str, module: nn.Module, table: Table | None = None) -> None:
        if table is None:
            table = tables.get(type(module), {})
        inside = dict(module.named_modules())
        plan.update({f"{name}.{at}".strip("."): s for at, s in table.items() if at in inside})
        for at, child in module.named_children():
            path = f"{name}.{at}".strip(".")
            if table is MOE_PLAN and at == "shared_experts":
                holders = {name.partition(".")[0] for name, _ in child.named_parameters()}
                plain = type(child) is MLP and holders == set(SHARED_PLAN)
                visit(path, child, SHARED_PLAN if plain else {"": WrappedMLP})
            elif path not in plan and table.get("") is not WrappedMLP:
                visit(path, child)

    visit("", model, MODEL_PLAN)
    return plan


def _means_the_same(theirs: ParallelStyle, ours: type[Style], module: nn.Module) -> bool:
    stock = STOCK.get(ours)
    layouts = "input_layouts", "output_layouts", "use_local_output"
    same = type(theirs) is type(stock) and is_plain(module)
    return same and all(getattr(theirs, key) == getattr(stock, key) for key in layouts)


def _adapted(
    name: str, module: nn.Module, style: ParallelStyle, parallel: Parallel
) -> ParallelStyle:
    """A plan is written for whole sequences. Under `sp`, each rank has a part of them."""
    sp = parallel.layout.sp
    if module in parallel.in_wrappers:
        raise UsageError(
            f"{name} is in a wrapper that each tp rank runs whole; leave it unplanned."
        )
    if parallel.layout.compile:
        raise UsageError(f"compile doesn't work with a plan's style on {name}; use one of the two.")
    if isinstance(style, SequenceParallel) and not sp:
        raise UsageError(f"SequenceParallel on {name} needs a layout with sp=True.")
    if isinstance(module, Linear):
        refuse(module.backend, ("linear",), f"A plan's style on {name}", "Leave it unplanned.")
        module.backend = Backend()  # Only torch's own product takes DTensors.
    style = copy(style)
    if sp and isinstance(style, ColwiseParallel | RowwiseParallel):
        by_token = (Shard(-2),)
        if style.input_layouts == (Replicate(),) and not isinstance(module, nn.Embedding):
            style.input_layouts = by_token
        if style.output_layouts == (Replicate(),):
            style.output_layouts = by_token
    parallel.on_dtensors.update(module.modules())
    return style
