"""The table of tensor names: what a Hugging Face folder stores, and where the model keeps it."""

import re
from collections.abc import Iterator, Mapping
from itertools import combinations
from typing import NamedTuple

import torch
from torch import Tensor

from dsv3.checkpoint.hf.tensor_files import Box
from dsv3.checkpoint.ranks import Ranks
from dsv3.config import Config
from dsv3.lora.attach import lora_of
from dsv3.lora.modules import is_factor
from dsv3.model.roles import roles_of
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.shards import SCALE as SCALE
from dsv3.parallel.shards import LocalShard, local_shards
from dsv3.parallel.state import EMBEDDING as EMBEDDING

HEAD = "lm_head.weight"


class Stored(NamedTuple):
    """One tensor of a folder in the published form, which has a tensor for each expert."""

    source: str  # The model's name for it.
    expert: int | None  # Its index in `source`, if that is a stack of experts.
    shape: tuple[int, ...]
    optional: bool = False  # A copy or an empty tensor, which not every writer keeps.
    dtype: torch.dtype | None = None  # Buffers keep theirs, whatever the weights are saved in.
    added: bool = False  # A user added it to the model, so the config does not describe it.


Table = dict[str, Stored]
# How a model differs from its config's: tensors that were added, and None for those now absent.
Changes = Mapping[str, Stored | None]


def stored_tensors(config: Config, changes: Changes | None = None) -> Table:
    """Every tensor of a folder. They are read off a model, so shapes are described in one place."""
    with torch.device("meta"):
        model = DeepseekV3(config, "eager", seed=0)
    table, roles = Table(), roles_of(model)
    for name, tensor in model.named_parameters():
        shape = tuple(tensor.shape)
        if roles[name].expert:
            table |= {expert_name(name, e): Stored(name, e, shape[1:]) for e in range(shape[0])}
        else:
            table[name] = Stored(name, None, shape)
    for name, buffer in model.named_buffers():
        table[name] = Stored(name, None, tuple(buffer.shape), dtype=buffer.dtype)
    head = EMBEDDING if config.tie_word_embeddings else HEAD
    for layer in prediction_layers(config):
        for copy, original in ("embed_tokens", EMBEDDING), ("shared_head.head", head):
            table[f"model.layers.{layer}.{copy}.weight"] = table[original]._replace(optional=True)
    if not config.n_shared_experts:  # transformers gives such a model shared experts of width 0.
        narrow = 0, config.hidden_size
        for layer in model.routers():
            for kind, shape in ("gate", narrow), ("up", narrow), ("down", narrow[::-1]):
                name = f"model.layers.{layer}.mlp.shared_experts.{kind}_proj.weight"
                table[name] = Stored(name, None, shape, optional=True)
    changes = changes or {}
    kept = {name: stored for name, stored in table.items() if stored.source not in changes}
    return kept | {name: stored for name, stored in changes.items() if stored}


def changes_of(model: DeepseekV3, ranks: Ranks | None) -> Changes:
    """The parameters and persistent buffers that a user added, on this rank or any of `ranks`."""
    usual = {stored.source for stored in stored_tensors(model.config).values()}
    persistent, parameters = model.state_dict().keys(), dict(model.named_parameters()).keys()
    held, adapted = {}, lora_of(model)
    for name, tensor, shape, *_ in local_shards(model):
        cast = name in parameters and tensor.is_floating_point() and tensor.itemsize > 1
        if (name in parameters or name in persistent) and not (adapted and is_factor(name)):
            held[name] = Stored(name, None, shape, False, None if cast else tensor.dtype, True)
    for theirs in ranks.gather(held) if ranks else ():
        held = {**theirs, **held}
    added = {name: held[name] for name in sorted(held) if name.removesuffix(SCALE) not in usual}
    # A wrapper renames what it wraps: `kv_b_proj.weight` may become `kv_b_proj.base.weight`.
    unwrapped = {
        ".".join(parts[:start] + parts[end:])
        for parts in (name.split(".") for name in added)
        for start, end in combinations(range(len(parts)), 2)
    }
    return dict.fromkeys(unwrapped & usual - held.keys() - {EMBEDDING}) | added


def expert_name(stack: str, expert: int) -> str:
    module, _, projection = stack.removesuffix(SCALE).rpartition(".")
    return f"{module}.{expert}.{projection}.weight{SCALE * stack.endswith(SCALE)}"


def split_experts(name: str, box: Box, table: Table) -> dict[str, Box]:
    """The folder's tensors that a box of the model's tensor `name` touches, and its box of each."""
    if name in table or name.removesuffix(SCALE) in table:
        return {name: box}
    return {expert_name(name, expert): box[1:] for expert in range(box[0].start, box[0].stop)}


def stored_shards(model: DeepseekV3, table: Table) -> list[LocalShard]:
    """This rank's shards that `table` has a place for. Non-persistent buffers have none."""
    sources = {stored.source for stored in table.values()}
    shards = (shard for shard in local_shards(model) if shard.tensor.numel())
    return [shard for shard in shards if {shard.name, shard.name.removesuffix(SCALE)} & sources]


def local_parts(shard: LocalShard, table: Table) -> Iterator[tuple[str, Box, Tensor]]:
    """Splits a shard into the folder's tensors: the name, the box and a view of the shard."""
    boxes = split_experts(shard.name, shard.box, table)
    views = [shard.tensor] if shard.name in boxes else shard.tensor
    return zip(boxes, boxes.values(), views, strict=True)


def fused_place(stored: Stored) -> tuple[str, int, int]:
    """Where transformers fuses an expert's weight: the tensor, rows per expert, its first row."""
    module, _, projection = stored.source.rpartition(".")
    rows = stored.shape[0]
    if projection == "down_proj":
        return stored.source, rows, 0
    return f"{module}.gate_up_proj", 2 * rows, rows if projection == "up_proj" else 0


def is_quantised(name: str) -> bool:
    """Whether an FP8 folder keeps it in FP8: the projections of attention, MLPs and experts."""
    if ".indexer." in name:
        return name.endswith((".wq_b.weight", ".wk.weight"))
    return re.search(r"\.(self_attn|mlp)\..*_proj\w*\.weight$", name) is not None


def is_router(name: str) -> bool:
    return name.endswith(".mlp.gate.weight")


def prediction_layers(config: Config) -> range:
    first = config.num_hidden_layers
    return range(first, first + config.num_nextn_predict_layers)


def layer_of(name: str) -> int | None:
    match = re.match(r"model\.layers\.([0-9]{1,9})\.", name)
    return int(match[1]) if match else None


def in_layer(name: str, layer: int) -> str:
    return f"model.layers.{layer}.{name.split('.', 3)[3]}"
