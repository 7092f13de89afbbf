"""The tensors of a folder that the model does not run, such as a vision tower.

They go through every save unchanged. A model keeps them on rank 0, as one more of its small files,
and so do its training checkpoints.
"""

import re
from collections.abc import Collection, Mapping

import safetensors.torch
from torch import Tensor

from dsv3.checkpoint.hf.names import layer_of, prediction_layers
from dsv3.checkpoint.hf.token_ids import CARRIED, Files
from dsv3.config import Config
from dsv3.config.families import IN_TOWERS, family_of, is_wrapped

_ACTIVATION_SCALE = "activation_scale"  # It means something only beside its FP8 weight.


def among(names: Collection[str], config: Config) -> set[str]:
    """Those of `names`, which the model of `config` lacks, that its folder may hold."""
    family = family_of(config)
    pattern = re.compile(family.carried + f"|{IN_TOWERS}" * is_wrapped(config))
    found = {name for name in names if pattern.match(name)}
    if family.uncounted_prediction:
        modules = {layer_of(name) for name in names if name.endswith(".eh_proj.weight")}
        beyond = {layer for layer in modules if (layer or 0) >= prediction_layers(config).stop}
        found |= {name for name in names if layer_of(name) in beyond}
    return found


def packed(tensors: Mapping[str, Tensor]) -> Files:
    return {CARRIED: safetensors.torch.save(dict(tensors))} if tensors else {}


def unpacked(files: Mapping[str, bytes]) -> dict[str, Tensor]:
    return safetensors.torch.load(files[CARRIED]) if CARRIED in files else {}


def is_activation_scale(name: str) -> bool:
    return name.endswith(_ACTIVATION_SCALE)


def to_save(
    tensors: Mapping[str, Tensor], config: Config, own: Collection[str], static_fp8: bool = False
) -> dict[str, Tensor]:
    """Those that have a place in a folder with `config`, beside the model's `own` tensors."""
    others = [name for name in tensors if name not in own]
    scales = set(filter(is_activation_scale, others))
    kept = among(others, config) | (scales if static_fp8 else set())
    return {name: tensors[name] for name in sorted(kept)}
