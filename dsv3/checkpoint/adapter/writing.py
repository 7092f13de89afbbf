"""Saves a model's adapter as PEFT does, on one rank or under any layout."""

import json
import warnings
from collections.abc import Mapping
from pathlib import Path

import torch
from einops import rearrange
from torch import Tensor

from dsv3.checkpoint.adapter import peft_config
from dsv3.checkpoint.adapter.base import base_of, settings_of
from dsv3.checkpoint.adapter.peft_config import BASE, MTP_WEIGHTS, PREFIX, WEIGHTS
from dsv3.checkpoint.hf import names, writing
from dsv3.checkpoint.hf.assets import companions_of, with_tokenizer
from dsv3.checkpoint.hf.tensor_files import write_file
from dsv3.checkpoint.hf.token_ids import CARRIED
from dsv3.checkpoint.ranks import Ranks
from dsv3.config.families import is_wrapped
from dsv3.config.lora import Size
from dsv3.data.tokenizer import Tokenizer
from dsv3.errors import UsageError
from dsv3.files import file_error, user_path
from dsv3.lora.attach import Matrix, lora_of, matrices_of
from dsv3.lora.modules import is_factor
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.shards import local_shards
from dsv3.run_states import ADAPTER_CONFIG, CONFIG
from dsv3.torch_private import uncompiled


def save_adapter(
    model: DeepseekV3, folder: str | Path, *, tokenizer: Tokenizer | None = None
) -> None:
    """Writes the model's adapter, for PEFT to load onto transformers' model of the same base.

    Every rank of a sharded model must call it, and rank 0 writes. The base's tokenizer is saved
    with it, or else `tokenizer`.
    """
    model, target = uncompiled(model), user_path(folder)
    if not (lora := lora_of(model)):
        raise UsageError("This model has no adapter. Use add_lora first, or save_pretrained.")
    if any(weight.is_meta for weight in model.parameters()):
        raise UsageError("A model on the meta device has no adapter to save.")
    ranks, matrices, sizes = Ranks(model), matrices_of(model.config), lora._sizes
    if foreign := sizes.keys() - matrices.keys():
        raise UsageError(f"{min(foreign)} is in a module of your own, which PEFT's model lacks.")
    if others := [n for n, p in model.named_parameters() if p.requires_grad and not is_factor(n)]:
        warnings.warn(f"{others[0]} trains too, but an adapter can't hold it.", stacklevel=2)
    files = _gathered(model, matrices, sizes, ranks)

    def write() -> None:
        if (target / CONFIG).exists():
            raise file_error(target, "it holds a model. Give the adapter a folder of its own.")
        base, layers = base_of(model), model.config.num_hidden_layers
        theirs = {n: m for n, m in matrices.items() if (names.layer_of(n) or 0) < layers}
        document = peft_config.document(sizes, theirs, base.name, is_wrapped(model.config))
        settings = json.dumps(document, indent=2) + "\n"
        small = with_tokenizer(companions_of(model), tokenizer)
        small = {name: data for name, data in small.items() if name not in (CONFIG, CARRIED)}
        known = {"fingerprint": base.fingerprint, "config": settings_of(model.config)}
        small[BASE] = json.dumps(known).encode()
        writing.begin(target)
        try:
            with writing.writing_to(target):
                for name, tensors in files.items():
                    write_file(target / writing.STAGING / name, tensors)
            writing.stage(target, small | {ADAPTER_CONFIG: settings.encode()})
            writing.publish(target, ADAPTER_CONFIG, [MTP_WEIGHTS])
        finally:
            writing.discard(target)

    ranks.together(write, first_only=True)


def _gathered(
    model: DeepseekV3, matrices: Mapping[str, Matrix], sizes: Mapping[str, Size], ranks: Ranks
) -> dict[str, dict[str, Tensor]]:
    """On rank 0, the tensors of each file. They travel one matrix at a time."""
    own = {s.name: s for s in local_shards(model) if is_factor(s.name) and s.owner}
    files: dict[str, dict[str, Tensor]] = {WEIGHTS: {}}
    for name, (rank, _) in sizes.items():
        shapes = matrices[name].shapes(rank)
        parts = [(n, own[n].box, own[n].tensor.to("cpu", copy=True)) for n in shapes if n in own]
        parts = [part for theirs in ranks.to_first(parts) for part in theirs]
        if ranks.rank:
            continue
        whole = {factor: parts[0][2].new_empty(shape) for factor, shape in shapes.items()}
        for factor, box, values in parts:
            whole[factor][box] = values
        a, *rows = whole.values()
        b = torch.cat(rows, -2)
        if a.ndim == 3:
            a, b = rearrange(a, "e r i -> (e r) i"), rearrange(b, "e o r -> o (r e)")
        predicts = (names.layer_of(name) or 0) >= model.config.num_hidden_layers
        holder = peft_config.holder(name, matrices[name], sizes)
        key = PREFIX + peft_config.peft_name(holder, is_wrapped(model.config))
        file = files.setdefault(MTP_WEIGHTS if predicts else WEIGHTS, {})
        file |= {f"{key}.lora_A.weight": a.contiguous(), f"{key}.lora_B.weight": b.contiguous()}
    return files
