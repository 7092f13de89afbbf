"""Files of activations, which any framework can write: safetensors, or numpy's .npz."""

from collections.abc import Mapping
from pathlib import Path
from zipfile import BadZipFile

import numpy as np
import torch
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from dsv3.comparison.activations import Activations, as_ours, our_name, sorted_keys
from dsv3.errors import suggestion
from dsv3.files import brief, file_error, path_suggestion
from dsv3.model.transformer import DeepseekV3

TOKENS = "tokens"


def write(
    path: Path, tensors: Mapping[str, Tensor], metadata: dict[str, str] | None = None
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(save({name: x.contiguous() for name, x in tensors.items()}, metadata))


def read(path: Path) -> dict[str, Tensor]:
    if not path.is_file():
        raise file_error(path, f"there is no such file.{path_suggestion(path)}")
    try:
        if path.suffix != ".npz":
            return load_file(path)
        with np.load(path, allow_pickle=False) as arrays:
            return {name: _tensor(arrays[name]) for name in arrays}
    except (SafetensorError, BadZipFile, EOFError, TypeError, ValueError) as error:
        cause = f"it must be safetensors, or an .npz of plain arrays ({error})."
        raise file_error(path, cause) from None


def _tensor(array: np.ndarray) -> Tensor:
    if array.dtype == np.dtype("V2"):  # What numpy makes of JAX's bfloat16.
        return torch.from_numpy(array.view(np.int16)).view(torch.bfloat16)
    return torch.from_numpy(array)


def by_our_names(saved: Mapping[str, Tensor], reference: DeepseekV3) -> Activations:
    """A module's bare name stands for its output."""
    modules, found = dict(reference.named_modules()), {}
    grads = {k.removesuffix(".grad"): x for k, x in saved.items() if k.endswith(".grad")}
    for key, x in saved.items():
        if key != TOKENS and not key.endswith(".grad"):
            name = our_name(key, reference)
            found[f"{name}.output" if name in modules else name] = x
    return found | {f"{name}.grad": x for name, x in as_ours(grads, reference).items()}


def like(found: Activations, ours: Activations, length: int, path: Path | str) -> Activations:
    """In the form of `ours`. An unknown name is refused, or its tensor would go unchecked."""
    shaped = {}
    for name, x in found.items():
        if name not in ours:
            cause = f"the reference makes no {brief(name)}.{suggestion(name, ours)}"
            raise file_error(path, f"{cause} `dsv3 compare --save FILE` writes all that it makes.")
        own = ours[name]
        if (x.numel(), x.shape[-1:]) != (own.numel(), own.shape[-1:]):
            cause = f"{name} is {list(x.shape)}, where these tokens and this model give"
            raise file_error(path, f"{cause} {list(own.shape)}, in any leading dimensions.")
        if x.is_floating_point() != own.is_floating_point():
            raise file_error(path, f"{name} is {x.dtype}, and the reference's {own.dtype}.")
        shaped[name] = (x if x.is_floating_point() else x.long()).cpu().reshape(own.shape)
    for name in list(shaped):
        router, _, role = name.rpartition(".")
        if role == "keys":
            shaped[name] = sorted_keys(shaped[name], length)
        elif role == "experts":
            shaped[name], order = shaped[name].sort()
            for key in shaped.keys() & {f"{router}.weights", f"{router}.grad_weights"}:
                shaped[key] = shaped[key].gather(1, order)
        elif role.endswith("weights") and f"{router}.experts" not in shaped:
            raise file_error(path, f"{name} says nothing without {router}.experts. Save both.")
    if not shaped:
        raise file_error(path, "it holds no activations. Name each as its module is named.")
    return {name: shaped[name] for name in ours if name in shaped}
