"""The table of tensor names: what a Hugging Face folder stores, and where the model keeps it."""

import re
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from dsv3.checkpoint.hf.tensor_files import Box
from dsv3.config import Config
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.shards import SCALE as SCALE
from dsv3.parallel.shards import LocalShard
from dsv3.parallel.state import EMBEDDING as EMBEDDING

HEAD = "lm_head.weight"
ROUTING_BIAS = ".e_score_correction_bias"


class Stored(NamedTuple):
    """One tensor of a folder in the published form, which has a tensor for each expert."""

    source: str  # The model's name for it,
    expert: int | None  # and its place there, if that is a stack of experts.
    shape: tuple[int, ...]
    optional: bool = False  # A copy or an empty tensor, which not every writer keeps.


def stored_tensors(config: Config) -> dict[str, Stored]:
    """Read off the model itself, so that shapes are described in one place."""
    with torch.device("meta"):
        model = DeepseekV3(config, "eager", seed=0)
    table = {}
    for name, tensor in (*model.named_parameters(), *model.named_buffers()):
        shape = tuple(tensor.shape)
        if ".experts." not in name:
            table[name] = Stored(name, None, shape)
            continue
        for expert in range(shape[0]):
            table[expert_name(name, expert)] = Stored(name, expert, shape[1:])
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
    return table


def expert_name(stack: str, expert: int) -> str:
    module, _, projection = stack.removesuffix(SCALE).rpartition(".")
    return f"{module}.{expert}.{projection}.weight{SCALE * stack.endswith(SCALE)}"


def split_experts(name: str, box: Box) -> dict[str, Box]:
    """The folder's tensors that a box of the model's tensor `name` touches, and its box of each."""
    if ".experts." not in name:
        return {name: box}
    return {expert_name(name, expert): box[1:] for expert in range(box[0].start, box[0].stop)}


def local_parts(piece: LocalShard) -> Iterator[tuple[str, Box, Tensor]]:
    """A piece by the folder's names. The tensors are views of it."""
    if piece.tensor.numel():
        boxes = split_experts(piece.name, piece.box)
        views = piece.tensor if ".experts." in piece.name else [piece.tensor]
        yield from zip(boxes, boxes.values(), views, strict=True)


def fused_place(stored: Stored) -> tuple[str, int, int]:
    """An expert's weight as transformers fuses it: the tensor, an expert's rows, its own first."""
    module, _, projection = stored.source.rpartition(".")
    rows = stored.shape[0]
    if projection == "down_proj":
        return stored.source, rows, 0
    return f"{module}.gate_up_proj", 2 * rows, rows if projection == "up_proj" else 0


def is_quantised(name: str) -> bool:
    """Whether an FP8 folder keeps it in FP8: the projections of attention, MLPs and experts."""
    return re.search(r"\.(self_attn|mlp)\..*_proj\w*\.weight$", name) is not None


def prediction_layers(config: Config) -> range:
    first = config.num_hidden_layers
    return range(first, first + config.num_nextn_predict_layers)


def layer_of(name: str) -> int | None:
    match = re.match(r"model\.layers\.([0-9]{1,9})\.", name)
    return int(match[1]) if match else None


def in_layer(name: str, layer: int) -> str:
    return f"model.layers.{layer}.{name.split('.', 3)[3]}"
