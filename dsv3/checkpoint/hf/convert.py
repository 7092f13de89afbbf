"""Converts weights to another dtype, holding one output file in memory at a time."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from pathlib import Path

import torch
from torch import Tensor

from dsv3.checkpoint.hf import block_scales, names, sources, writing
from dsv3.checkpoint.hf.block_scales import FP8
from dsv3.checkpoint.hf.folder import Folder
from dsv3.checkpoint.hf.tensor_files import Spec
from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.files import file_error

Progress = Callable[[int, int], None]  # Bytes written so far, and in all.


def convert(
    source: str | Path, target: Path, dtype: torch.dtype, progress: Progress | None = None
) -> dict[str, Spec]:
    """Copies a model into the published form. Returns the tensors written.

    `source` is a Hugging Face folder, a training checkpoint, or a run, for its newest whole one.
    """
    folder = sources.preview(source, masters=True)
    check_target(target, folder.path)
    if dtype == FP8 and any(
        name.endswith(names.SCALE) for name in (*folder.index, *folder.entries)
    ):
        raise _fp8_already(folder)
    folder = sources.opened(source, folder).verified()
    check_target(target, folder.path)
    if dtype == FP8 and any(weight.scales for weight in folder.weights.values()):
        raise _fp8_already(folder)
    return export(folder, target, dtype, progress, folder.config, folder.companions())


def _fp8_already(folder: Folder) -> UsageError:
    return file_error(folder.path, "it is FP8 already. Quantising twice only loses precision.")


def check_target(target: Path, source: Path) -> None:
    if target.resolve().is_relative_to(source.resolve()):
        raise file_error(target, "the target must lie outside the source. Name a new folder.")
    taken = target.is_dir() and any(path.name != writing.STAGING for path in target.iterdir())
    if taken or target.is_file():
        raise file_error(target, "it exists already. Name a new folder, or an empty one.")
    writing.require_writable(target)


def export(
    folder: Folder,
    target: Path,
    dtype: torch.dtype,
    progress: Progress | None,
    config: Config,
    companions: dict[str, bytes],
    change: Callable[[names.Stored, Tensor], Tensor] = lambda _, weight: weight,
) -> dict[str, Spec]:
    """Writes each tensor of a model with `config`, as `change` makes it of the folder's."""
    existed = target.exists()
    table, specs = (
        names.stored_tensors(config),
        stored_specs(config, dtype, folder.float32_routers()),
    )
    plans = writing.plan_files([specs])
    document = writing.config_document(config, _unquantised(dtype), companions)
    if dtype == FP8:
        document["quantization_config"] = block_scales.quantization_config()

    def tensors() -> Iterator[Tensor]:
        done, total = 0, sum(spec.nbytes for spec in specs.values())
        for name, stored in table.items():
            # A tied folder fills a separate head from the embedding.
            place = next(n for n in (name, stored.source, names.EMBEDDING) if n in folder.weights)
            weight = (
                folder.read(place) if all(stored.shape) else torch.empty(stored.shape, device="cpu")
            )
            for tensor in _converted(name, change(stored, weight), specs[name].dtype):
                done += tensor.nbytes
                if progress:
                    progress(done, total)
                yield tensor.contiguous()

    writing.begin(target)
    try:
        writing.write_files(target, plans[0], tensors())
        writing.describe(target, plans, document, companions)
    except BaseException:
        writing.discard(target)
        if not existed:
            with contextlib.suppress(OSError):
                target.rmdir()
        raise
    writing.publish(target)
    return specs


def stored_specs(
    config: Config, dtype: torch.dtype, float32: Collection[str] = ()
) -> dict[str, Spec]:
    """Every tensor of a folder in `dtype`. In FP8, a weight is followed by its scales."""
    specs = {}
    for name, stored in names.stored_tensors(config).items():
        if dtype == FP8 and names.is_quantised(name) and all(stored.shape):
            specs[name] = Spec(FP8, stored.shape)
            specs[name + names.SCALE] = Spec(torch.float32, block_scales.scale_shape(stored.shape))
        elif name in float32:
            specs[name] = Spec(torch.float32, stored.shape)
        else:
            specs[name] = Spec(stored.dtype or _unquantised(dtype), stored.shape)
    return specs


def _unquantised(dtype: torch.dtype) -> torch.dtype:
    return torch.bfloat16 if dtype == FP8 else dtype


def _converted(name: str, weight: Tensor, dtype: torch.dtype) -> tuple[Tensor, ...]:
    if dtype != FP8:
        return (weight.to(dtype),)
    values, scales = block_scales.quantise(weight)
    if not scales.isfinite().all():
        raise UsageError(f"{name} holds NaN or infinity, which would spoil its whole FP8 block.")
    return values, scales
