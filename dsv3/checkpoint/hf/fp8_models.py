"""Filling and saving a model whose projections stay in FP8.

Such a model remembers the type of each of its folder's tensors, and is saved in the same ones.
"""

from collections.abc import Callable, Mapping
from functools import reduce
from typing import Any

import torch
from torch import Tensor, nn

from dsv3.checkpoint.hf import names
from dsv3.checkpoint.hf.block_scales import BLOCK, FP8, PER_MATRIX, quantise, scale_shape
from dsv3.checkpoint.hf.folder import Folder
from dsv3.checkpoint.hf.names import SCALE, Stored, Table, local_parts, stored_shards
from dsv3.checkpoint.hf.tensor_files import DTYPES, Box
from dsv3.config import Config
from dsv3.files import file_error
from dsv3.model.init import init_weights
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.build import build
from dsv3.parallel.parallelize import fill_fresh

Types = dict[str, torch.dtype]  # By a folder's names, those of scales included.
Read = Callable[[str, Box], tuple[Tensor, Tensor]]  # A box of the values, and all the scales.


def usual_types(config: Config) -> Types:
    """The dtypes of the weights that `dsv3 checkpoint convert` quantises, and of their scales."""
    types: Types = {}
    for name, stored in names.stored_tensors(config).items():
        if names.is_quantised(name) and not stored.optional:
            types |= {name: FP8, name + SCALE: torch.float32}
    return types


def folder_types(config: Config, source: Folder, places: Mapping[str, str]) -> Types:
    """Each tensor's dtype, if the kernels can take them. A folder without FP8 gets quantised."""
    types = {name: source.dtype(place) for name, place in places.items()}
    for name, place in places.items():
        values, scales, first_row, *_ = source.weights[place]
        if scales is None:
            continue
        if source.block != PER_MATRIX and (source.block != BLOCK or first_row % BLOCK[0]):
            raise _refusal(source, f"{place} does not start a grid of 128×128 blocks")
        if types[name] != FP8:
            raise _refusal(source, f"{place} is {values.dtype}, not F8_E4M3")
        if not (names.is_quantised(name) or name.endswith("eh_proj.weight")):
            raise _refusal(source, f"{place} is quantised, and is not a projection")
        types[name + SCALE] = DTYPES[scales.dtype]
    by_module: dict[str, torch.dtype | None] = {}
    for name, stored in names.stored_tensors(config).items():
        if stored.expert is not None:
            module, kind = stored.source.rpartition(".")[0], types.get(name + SCALE)
            if by_module.setdefault(module, kind) != kind:
                raise _refusal(source, f"the weights of {module} are not all quantised alike")
    return types if FP8 in types.values() else types | usual_types(config)


def _refusal(source: Folder, cause: str) -> Exception:
    fix = "Load it without fp8, or convert it to bfloat16 first with `dsv3 checkpoint convert`."
    return file_error(source.path, f"cannot be kept in FP8: {cause}. {fix}")


def widest_type(types: Types) -> torch.dtype:
    """The type that holds the other weights exactly. Routers keep their own."""
    others = {
        dtype
        for name, dtype in types.items()
        if dtype != FP8 and not name.endswith(SCALE) and ".mlp.gate." not in name
    }
    return reduce(torch.promote_types, others)


def build_with(config: Config, types: Types, **options: Any) -> DeepseekV3:
    table = names.stored_tensors(config)
    held = {table[name].source: types[name + SCALE] for name in types if types[name] == FP8}
    model = build(config, fp8=held, **options)
    vars(model)["folder_types"] = types
    return model


def types_of(model: nn.Module, dtype: torch.dtype | None) -> Types:
    """The dtypes that saving keeps: all of the folder's or, given a `dtype`, only the FP8 ones."""
    types: Types = vars(model).get("folder_types", {})
    return {n: t for n, t in types.items() if not dtype or t == FP8 or n.endswith(SCALE)}


def with_scales(table: Table, types: Types) -> Table:
    return table | {
        name + SCALE: Stored(s.source + SCALE, s.expert, scale_shape(s.shape))
        for name, s in table.items()
        if name + SCALE in types
    }


def read_from(
    source: Folder, places: Mapping[str, str], name: str, box: Box
) -> tuple[Tensor, Tensor]:
    weight = source.weights[places[name]]
    if weight.scales is None:
        return _quantised(source.read(places[name]), box)
    values, scales, _ = source.read_stored(places[name], box)
    assert scales is not None
    top, grid = weight.first_row // BLOCK[0], scale_shape(source.table[places[name]].shape)
    return values, scales.expand(grid) if source.block == PER_MATRIX else scales[
        top : top + grid[0]
    ]


def _quantised(weight: Tensor, box: Box) -> tuple[Tensor, Tensor]:
    """Quantises the whole weight before cutting it, so that every layout has the same blocks."""
    values, scales = quantise(weight)
    return values[box], scales


@torch.no_grad()
def fill_fp8(model: DeepseekV3, table: Table, read: Read) -> None:
    own = {shard.name: shard for shard in stored_shards(model, table)}
    for key, shard in own.items():
        weight = key.removesuffix(SCALE)
        if weight == key or (weight in table and table[weight].added):
            continue
        parts = local_parts(own[weight], table) if weight in own else ()
        values = {name: (box, view) for name, box, view in parts}
        for name, _, scales in local_parts(shard, table):
            # Under ZeRO-3 a rank also keeps the scales of matrices that it only ever gathers.
            box, view = values.get(name := name.removesuffix(SCALE), ((slice(0, 1),) * 2, None))
            found = read(name, box)
            scales.copy_(found[1])
            if view is not None:
                view.copy_(found[0])


def fresh_model(config: Config, **options: Any) -> DeepseekV3:
    """A model with the seed's initial weights, quantised to FP8."""
    model, table = build_with(config, usual_types(config), **options), names.stored_tensors(config)

    def read(name: str, box: Box) -> tuple[Tensor, Tensor]:
        source, expert, shape, *_ = table[name]
        weight = torch.empty(1, *shape, dtype=torch.float32, device=next(model.parameters()).device)
        place = (config.n_routed_experts, *shape), (expert or 0, 0, 0)
        init_weights(source, weight, model.seed, config.initializer_range, *place)
        return _quantised(weight[0], box)

    fill_fresh(model)
    fill_fp8(model, table, read)
    return model
