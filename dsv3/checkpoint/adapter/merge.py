"""Adds an adapter to its base's weights, a tensor at a time, and writes an ordinary folder."""

import warnings
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from dsv3.checkpoint.adapter.sources import open_adapter
from dsv3.checkpoint.hf import names, sources
from dsv3.checkpoint.hf.convert import Progress, check_target, export
from dsv3.checkpoint.hf.tensor_files import Spec
from dsv3.files import printable
from dsv3.lora.attach import matrices_of

# The model's name for the weight that each B of a stack belongs to.
_STACKS = {"lora_B_gate": "gate_proj", "lora_B_up": "up_proj", "lora_B_down": "down_proj"}


def merge(
    model: str | Path,
    adapter: str | Path,
    target: Path,
    dtype: torch.dtype | None = None,
    progress: Progress | None = None,
) -> dict[str, Spec]:
    """Returns the tensors written. They are in `dtype`, or else in that of the base's embedding.

    So an FP8 base gives bfloat16 unless told otherwise: FP8 would round most of an update away.
    """
    folder = sources.preview(model)
    check_target(target, folder.path)
    saved = open_adapter(adapter, folder.config)  # Refused before a hub's weights are fetched.
    check_target(target, saved.path)
    config, folder = folder.config, sources.opened(model, folder).verified()
    saved = saved if folder.config == config else open_adapter(adapter, folder.config)
    saved.check_base(folder)
    config, updates = folder.config, {}
    for name, matrix in matrices_of(config).items():
        if size := saved.lora._sizes.get(name):
            a, *bs = matrix.shapes(size.rank)
            for own, b in zip(matrix.factors[1:], bs, strict=True):
                updates[f"{matrix.module}.{_STACKS.get(own, 'weight')}"] = a, b, size.scale
    if flags := saved.differences(config):
        config = replace(config, **saved.trained)
        note = f"{saved.path} was trained with {flags}, so the merged config has that too."
        warnings.warn(printable(note), stacklevel=1)
    if names.HEAD in updates:  # The embedding has no part in the head's update.
        config = replace(config, tie_word_embeddings=False)
    factor = lru_cache(2)(saved.factor)  # A stack's experts come one after another.

    def merged(stored: names.Stored, weight: Tensor) -> Tensor:
        if stored.source not in updates:
            return weight
        *pair, scale = updates[stored.source]
        a, b = (factor(n) if stored.expert is None else factor(n)[stored.expert] for n in pair)
        return weight + (scale * b) @ a

    dtype, files = dtype or folder.dtype(names.EMBEDDING), saved.companions(folder.companions())
    return export(folder, target, dtype, progress, config, files, merged)
