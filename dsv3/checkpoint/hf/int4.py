"""INT4 weights as Kimi K2.5 publishes them, in the packed format of compressed-tensors.

Column 8j + i is bits 4i to 4i + 3 of word j. Its weight is (those bits − 8) × its group's scale.
"""

import json

import torch
from torch import Tensor

from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.files import brief

METHOD = "compressed-tensors"
SUFFIXES = PACKED, SCALE, SHAPE = "_packed", "_scale", "_shape"  # Of a weight's name.
PER_WORD, USUAL_GROUP = 8, 32
_READ = {
    "format": "pack-quantized",
    "type": "int",
    "num_bits": 4,
    "symmetric": True,
    "strategy": "group",
}


def group_size(config: Config) -> int:
    """The columns that share a scale in a folder with this config."""
    settings = config.extra.get("quantization_config")
    if not isinstance(settings, dict) or settings.get("quant_method") != METHOD:
        return USUAL_GROUP
    sizes = []
    groups = settings.get("config_groups")
    for group in groups.values() if isinstance(groups, dict) and groups else [{}]:
        match group:
            case {"input_activations": dict()}:
                raise UsageError(
                    f"quantization_config has input_activations, but {METHOD} can be read only "
                    "with quantised weights alone. Use the model's bfloat16 release."
                )
            case {"weights": dict(weights)}:
                stated = settings | weights
            case _:
                stated = settings
        for name, value in _READ.items():
            if stated.get(name) not in (None, value):
                raise UsageError(
                    f"quantization_config has {name}={brief(stated[name])}, but {METHOD} can be "
                    f"read only with {json.dumps(value)}. Use the model's bfloat16 release."
                )
        sizes.append(stated.get("group_size", USUAL_GROUP))
    if any(type(size) is not int or size < 1 or size != sizes[0] for size in sizes):
        raise UsageError(f"group_size must be one whole number from 1 up, not {brief(sizes)}.")
    return int(sizes[0])


def unpacked(words: Tensor, scales: Tensor, columns: slice, group: int) -> Tensor:
    """Those columns of the weight, in float32, from whole rows of its words and its scales."""
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=words.device)
    levels = ((words[..., None] >> shifts) & 15).flatten(1)[:, columns] - 8
    return levels * scales.float().repeat_interleave(group, 1)[:, columns]
