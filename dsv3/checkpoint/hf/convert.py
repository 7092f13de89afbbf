"""Converts weights to another dtype, holding one output file in memory at a time."""

import contextlib
import math
import warnings
from collections.abc import Callable, Iterator, Mapping
from functools import lru_cache
from pathlib import Path

import torch
from torch import Tensor

from dsv3.checkpoint.hf import block_scales, names, writing
from dsv3.checkpoint.hf.assets import read_companions
from dsv3.checkpoint.hf.block_scales import FP8
from dsv3.checkpoint.hf.folder import Folder
from dsv3.checkpoint.hf.tensor_files import Spec
from dsv3.checkpoint.resume.manager import CHECKPOINTS, newest_whole
from dsv3.checkpoint.resume.step_folder import StepFolder, is_step_folder, step_folders
from dsv3.checkpoint.resume.training_state import CHUNK_ELEMENTS
from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.files import file_error, printable, user_path
from dsv3.parallel.shards import LocalShard

Progress = Callable[[int, int], None]  # Bytes written so far, and in all.


def convert(
    source: str | Path, target: Path, dtype: torch.dtype, progress: Progress | None = None
) -> dict[str, Spec]:
    """Copies a model into the published form. Returns the tensors written.

    `source` is a Hugging Face folder, a training checkpoint, or a run, for its newest whole one.
    """
    path = user_path(source)
    if is_step_folder(path):
        return _convert_step(path, target, dtype, progress)
    if not (path / "config.json").exists():
        for steps in filter(None, map(step_folders, (path / CHECKPOINTS, path))):
            return newest_whole(steps, lambda step: _convert_step(step, target, dtype, progress))
    folder = Folder(source).checked()
    _check_target(target, folder.path)
    if dtype == FP8 and any(weight.scales for weight in folder.weights.values()):
        raise file_error(folder.path, "it is FP8 already. Quantising twice only loses precision.")
    for note in folder.notes:
        warnings.warn(printable(f"{folder.path}: {note}"), stacklevel=2)

    def read(name: str) -> Tensor:
        return folder.read(name if name in folder.weights else folder.table[name].source)

    return export(folder.config, read, read_companions(folder.path), target, dtype, progress)


def _convert_step(
    path: Path, target: Path, dtype: torch.dtype, progress: Progress | None
) -> dict[str, Spec]:
    _check_target(target, path)
    folder = StepFolder(path)
    folder.verify()
    config = folder.config
    table = names.stored_tensors(config)

    def rows(name: str, shape: tuple[int, ...], first: int, count: int) -> Tensor:
        part = torch.empty(min(count, shape[0] - first), *shape[1:], device="cpu")
        with folder.reading():
            folder.reader.fill(
                [LocalShard(name, part, shape, (first, *[0] * len(shape[1:])), True)]
            )
        return part

    experts = lru_cache(maxsize=1)(rows)  # Small experts share a chunk, which is read whole.

    def read(name: str) -> Tensor:
        source, expert, shape, *_ = table[name]
        if expert is None:
            return rows(source, shape, 0, shape[0])
        count = max(CHUNK_ELEMENTS // math.prod(shape), 1)
        stack = experts(source, (config.n_routed_experts, *shape), expert - expert % count, count)
        return stack[expert % count]

    return export(config, read, read_companions(path), target, dtype, progress)


def _check_target(target: Path, source: Path) -> None:
    if target.resolve().is_relative_to(source.resolve()):
        raise file_error(target, "the target must lie outside the source. Name a new folder.")
    taken = target.is_dir() and any(path.name != writing.STAGING for path in target.iterdir())
    if taken or target.is_file():
        raise file_error(target, "it exists already. Name a new folder, or an empty one.")


def export(
    config: Config,
    read: Callable[[str], Tensor],
    companions: Mapping[str, bytes],
    target: Path,
    dtype: torch.dtype,
    progress: Progress | None = None,
) -> dict[str, Spec]:
    """Writes a new folder from `read`, which gives each tensor of `names.stored_tensors`."""
    existed = target.exists()
    table, specs = names.stored_tensors(config), stored_specs(config, dtype)
    plans = writing.plan_files([specs])
    document = writing.config_document(config, _unquantised(dtype), companions)
    if dtype == FP8:
        document["quantization_config"] = block_scales.quantization_config()

    def tensors() -> Iterator[Tensor]:
        done, total = 0, sum(spec.nbytes for spec in specs.values())
        for name, stored in table.items():
            weight = read(name) if all(stored.shape) else torch.empty(stored.shape, device="cpu")
            for tensor in _converted(name, weight, specs[name].dtype):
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


def stored_specs(config: Config, dtype: torch.dtype) -> dict[str, Spec]:
    """Every tensor of a folder in `dtype`. In FP8, a weight is followed by its scales."""
    specs = {}
    for name, stored in names.stored_tensors(config).items():
        if dtype == FP8 and names.is_quantised(name) and all(stored.shape):
            specs[name] = Spec(FP8, stored.shape)
            specs[name + names.SCALE] = Spec(torch.float32, block_scales.scale_shape(stored.shape))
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
