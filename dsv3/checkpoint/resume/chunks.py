"""Boxes of tensors in and out of `torch.distributed.checkpoint`, which cuts them anew on loading.

Its own planners know one box a tensor and rank. ZeRO-1 holds several, hence the two here.
"""

import hashlib
import io
import math
import os
import pickle
import warnings
from collections.abc import Collection, Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any

import torch
import torch.distributed.checkpoint as dcp
from torch import Tensor
from torch.distributed import ProcessGroup
from torch.distributed.checkpoint import filesystem, metadata, planner
from torch.distributed.checkpoint.planner_helpers import create_read_items_for_chunk_list

from dsv3.files import brief
from dsv3.parallel.shards import LocalShard
from dsv3.torch_private import CHECKPOINT_METADATA_HELPERS

METADATA = ".metadata"
_PLAIN_RECORDS = CHECKPOINT_METADATA_HELPERS | {
    "torch.Size",
    *(str(dtype) for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)),
    "torch.distributed.checkpoint.metadata.ChunkStorageMetadata",
    "torch.distributed.checkpoint.metadata.Metadata",
    "torch.distributed.checkpoint.metadata.MetadataIndex",
    "torch.distributed.checkpoint.metadata.TensorProperties",
    "torch.distributed.checkpoint.metadata.TensorStorageMetadata",
}


def write(folder: Path, chunks: list[LocalShard], group: ProcessGroup | None) -> dict[str, str]:
    """Every rank of `group` must call it. Returns the SHA-256 of each file that this one wrote."""
    warnings.filterwarnings("ignore", "torch.distributed is (disabled|unavailable)")
    writer = _Writer(folder)
    try:
        dcp.save(
            {},
            storage_writer=writer,
            planner=_SavePlanner(chunks),
            process_group=group,
            no_dist=group is None,
        )
    except dcp.CheckpointException as failures:  # Raised on all ranks, and no `Exception`.
        raise failures.failures[min(failures.failures)][0] from None
    return writer.fs.sums


class Reader:
    """It trusts nothing in the folder. A fault there raises whatever it causes."""

    def __init__(self, folder: Path, files: Collection[str]) -> None:
        with (folder / METADATA).open("rb") as file:
            found = _Unpickler(file).load()
        for place in found.storage_data.values():
            if place.relative_path not in files or place.transform_descriptors:
                raise ValueError(f"{METADATA} points to {brief(place.relative_path)}")
        self.tensors: dict[str, Any] = found.state_dict_metadata
        self.storage = dcp.FileSystemReader(folder)
        self.storage.set_up_storage_reader(found, False)

    def fill(self, chunks: list[LocalShard]) -> None:
        """Needs no other rank. It asks only for tensors, which torch loads with `weights_only`."""
        items = []
        for chunk in chunks:
            saved = self.tensors.get(chunk.name)
            if saved is None or tuple(saved.size) != tuple(chunk.shape):
                raise ValueError(f"it has no {chunk.name} of {list(chunk.shape)}")
            reads = create_read_items_for_chunk_list(chunk.name, saved, [_box(chunk)])
            if sum(math.prod(read.lengths) for read in reads) != chunk.tensor.numel():
                raise ValueError(f"a part of {chunk.name} is missing")
            items += reads
        self.storage.read_data(planner.LoadPlan(items), _LoadPlanner(chunks)).wait()


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        if (path := f"{module}.{name}") not in _PLAIN_RECORDS:
            raise pickle.UnpicklingError(f"{METADATA} names {brief(path)}, which is not allowed")
        return super().find_class(module, name)


def _box(chunk: LocalShard) -> metadata.ChunkStorageMetadata:
    return metadata.ChunkStorageMetadata(torch.Size(chunk.offset), chunk.tensor.shape)


def _index(chunk: LocalShard) -> metadata.MetadataIndex:
    return metadata.MetadataIndex(chunk.name, chunk.offset)


class _SavePlanner(dcp.DefaultSavePlanner):
    def __init__(self, chunks: list[LocalShard]) -> None:
        super().__init__(flatten_state_dict=False, flatten_sharded_tensors=False)
        self.chunks = {_index(chunk): chunk for chunk in chunks}

    def create_local_plan(self) -> planner.SavePlan:
        items = []
        for index, chunk in self.chunks.items():
            properties = metadata.TensorProperties(chunk.tensor.dtype)
            data = planner.TensorWriteData(_box(chunk), properties, torch.Size(chunk.shape))
            items.append(planner.WriteItem(index, planner.WriteItemType.SHARD, tensor_data=data))
        return planner.SavePlan(items)

    def resolve_data(self, write_item: planner.WriteItem) -> Tensor:
        return self.chunks[write_item.index].tensor


class _LoadPlanner(dcp.DefaultLoadPlanner):
    def __init__(self, chunks: list[LocalShard]) -> None:
        super().__init__()
        self.tensors = {_index(chunk): chunk.tensor for chunk in chunks}

    def lookup_tensor(self, index: metadata.MetadataIndex) -> Tensor:
        return self.tensors[index]


class _SummedFile(io.BufferedWriter):
    """Hashes what passes. It holds an error back, since `torch.save` would hide it in its own."""

    def __init__(self, path: Path) -> None:
        super().__init__(io.FileIO(path, "w"))
        self.sum = hashlib.sha256()
        self.error: OSError | None = None

    def write(self, data: Any) -> int:
        if not self.error:
            self.sum.update(data)
            try:
                super().write(data)
            except OSError as error:
                self.error = error
        return len(data)

    def flush(self) -> None:
        """`close` does it."""

    def close(self) -> None:
        if self.closed:
            return
        with closing(self.raw):
            if self.error:
                raise self.error
            super().flush()
            os.fsync(self.fileno())


class _SummingFileSystem(filesystem.FileSystem):
    def __init__(self) -> None:
        self.sums: dict[str, str] = {}

    @contextmanager
    def create_stream(self, path: Any, mode: str) -> Iterator[io.IOBase]:
        with _SummedFile(path) as file:
            yield file
        self.sums[path.name] = file.sum.hexdigest()

    def rename(self, path: Any, new_path: Any) -> None:
        super().rename(path, new_path)
        self.sums[new_path.name] = self.sums.pop(path.name)


class _Writer(dcp.FileSystemWriter):
    fs: _SummingFileSystem

    def __init__(self, folder: Path) -> None:
        # Copying ahead would touch CUDA from the saving thread, whose device is GPU 0.
        super().__init__(folder, sync_files=False, per_thread_copy_ahead=0)
        self.fs = _SummingFileSystem()

    def storage_meta(self) -> None:
        """torch's would put a path object into the pickle."""
