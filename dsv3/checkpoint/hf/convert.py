"""Converts weights to another dtype, holding one output file in memory at a time."""

import contextlib
from collections.abc import Callable, Collection, Iterator
from itertools import chain
from pathlib import Path

import torch
from torch import Tensor

from dsv3.checkpoint.hf import block_scales, carried, names, published, sources, writing
from dsv3.checkpoint.hf.block_scales import FP8
from dsv3.checkpoint.hf.folder import Folder
from dsv3.checkpoint.hf.tensor_files import Spec, specs_of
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
    held = {*folder.index, *folder.entries}
    scaled = {name.removesuffix(names.SCALE) for name in held if name.endswith(names.SCALE)}
    if dtype == FP8 and scaled & folder.table.keys():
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
    table = names.stored_tensors(config)
    groups = published.groups_of(config, table)
    unused = carried.to_save(folder.carried(), config, groups)
    specs = stored_specs(config, dtype, folder.float32_routers()) | specs_of(unused)
    plans = writing.plan_files([specs])
    document = writing.config_document(config, _unquantised(dtype), companions)
    if dtype == FP8:
        document["quantization_config"] = block_scales.settings_for(config, stated=False)

    def read(name: str) -> Tensor:
        stored = table[name]
        # A tied folder fills a separate head from the embedding.
        place = next(n for n in (name, stored.source, names.EMBEDDING) if n in folder.weights)
        empty = not all(stored.shape)
        return change(
            stored, torch.empty(stored.shape, device="cpu") if empty else folder.read(place)
        )

    def converted() -> Iterator[Tensor]:
        for name, members in groups.items():
            kind = specs[name].dtype
            if not published.is_stack(name):
                yield from _converted(name, read(members[0]), kind)
                continue
            each = len(members) // config.n_routed_experts
            experts = (members[start : start + each] for start in range(0, len(members), each))
            parts = (_converted(name, torch.cat([*map(read, own)]), kind) for own in experts)
            yield from map(torch.stack, zip(*parts, strict=True))

    def tensors() -> Iterator[Tensor]:
        done, total = 0, sum(spec.nbytes for spec in specs.values())
        for tensor in chain(converted(), unused.values()):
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
    specs, table = {}, names.stored_tensors(config)
    for name, members in published.groups_of(config, table).items():
        shape, first = published.joined_shape(name, members, table), members[0]
        if dtype == FP8 and names.is_quantised(first) and all(shape):
            specs[name] = Spec(FP8, shape)
            specs[name + names.SCALE] = Spec(torch.float32, block_scales.scale_shape(shape))
        elif first in float32:
            specs[name] = Spec(torch.float32, shape)
        else:
            specs[name] = Spec(table[first].dtype or _unquantised(dtype), shape)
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
