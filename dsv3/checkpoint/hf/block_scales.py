"""FP8 weights as DeepSeek publishes them: weight = e4m3 value × the scale of its block."""

from typing import Any

import torch
import torch.nn.functional as F
from einops import rearrange
from torch import Tensor

from dsv3.checkpoint.hf import int4
from dsv3.checkpoint.hf.tensor_files import Box
from dsv3.config import Config
from dsv3.config.families import TOWERS, is_wrapped
from dsv3.errors import UsageError
from dsv3.files import brief

FP8 = torch.float8_e4m3fn
BLOCK = 128, 128
PER_MATRIX = 2**31, 2**31  # A block that holds any matrix: Mistral has one scale for each.


def quantization_config() -> dict[str, Any]:
    return {
        "activation_scheme": "dynamic",
        "fmt": "e4m3",
        "quant_method": "fp8",
        "weight_block_size": list(BLOCK),
    }


def settings_for(config: Config, per_matrix: bool = False, stated: bool = True) -> dict[str, Any]:
    """The `quantization_config` of an FP8 folder. With `stated`, the config's own if that fits."""
    own = config.extra.get("quantization_config") or {}
    if per_matrix:
        return {"quant_method": "fp8"} | own | {"weight_block_size": None}
    in_blocks = own.get("quant_method") == "fp8" and own.get("weight_block_size", BLOCK)
    settings = own if stated and in_blocks else quantization_config()
    plain = {"modules_to_not_convert": ["lm_head", *TOWERS, *(f"model.{t}" for t in TOWERS)]}
    return (plain if is_wrapped(config) else {}) | settings | {"weight_block_size": list(BLOCK)}


def block_size(config: Config) -> tuple[int, int]:
    """The rows and columns that share a scale in a folder with this config."""
    match config.extra.get("quantization_config") or quantization_config():
        case {"quant_method": "fp8", **settings}:
            block = settings.get("weight_block_size", BLOCK)
            block = PER_MATRIX if block is None else block
        case {"quant_method": int4.METHOD}:
            return BLOCK
        case {"quant_method": other} | other:
            raise UsageError(
                f"quantization_config names {brief(other)}, but the only quantised weights that "
                f"can be read are fp8, and the INT4 of {int4.METHOD}. Use the model's bfloat16 or "
                "FP8 release."
            )
    match block:
        case [int(rows), int(columns)] if min(rows, columns) > 0:
            return rows, columns
    raise UsageError(f"weight_block_size must be like [128, 128], not {brief(block)}.")


def scale_shape(shape: tuple[int, ...], block: tuple[int, int] = BLOCK) -> tuple[int, ...]:
    *stack, rows, columns = shape
    return *stack, -(-rows // block[0]), -(-columns // block[1])


def dequantise(part: Tensor, box: Box, scales: Tensor, block: tuple[int, int]) -> Tensor:
    """Dequantises `part`, the `box` of a weight, to float32. The box may start inside a block."""
    rows, columns = (torch.arange(s.start, s.stop, device=part.device) for s in box)
    across = scales.float()[:, columns // block[1]]
    bands, heights = (rows // block[0]).unique_consecutive(return_counts=True)
    weight = part.float()
    for band, stripe in zip(bands, weight.split(heights.tolist()), strict=True):
        stripe *= across[band]
    return weight


def quantise(weight: Tensor) -> tuple[Tensor, Tensor]:
    """FP8 values and float32 scales. Each block's largest magnitude maps to FP8's largest."""
    rows, columns = weight.shape
    padded = F.pad(weight.float(), (0, -columns % BLOCK[1], 0, -rows % BLOCK[0]))
    blocks = rearrange(padded, "(n r) (k c) -> n r k c", r=BLOCK[0], c=BLOCK[1])
    largest = torch.maximum(blocks.amax((1, 3)), -blocks.amin((1, 3)))
    scales = (largest / torch.finfo(FP8).max).clamp(min=torch.finfo(torch.float32).tiny)
    blocks /= scales[:, None, :, None]
    return padded[:rows, :columns].to(FP8), scales
