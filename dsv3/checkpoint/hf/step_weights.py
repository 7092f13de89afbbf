"""A training checkpoint's weights, read under the names that a Hugging Face folder gives them."""

import math
import warnings
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from dsv3.checkpoint.hf import carried, names, token_ids
from dsv3.checkpoint.hf.assets import read_carried, read_companions
from dsv3.checkpoint.hf.block_scales import BLOCK
from dsv3.checkpoint.hf.folder import Folder
from dsv3.checkpoint.hf.published import Naming
from dsv3.checkpoint.hf.tensor_files import DTYPES, Box, Entry, Reader
from dsv3.checkpoint.ranks import Ranks
from dsv3.checkpoint.resume.manager import newest_whole
from dsv3.checkpoint.resume.step_folder import StepFolder
from dsv3.checkpoint.resume.training_state import CHUNK_ELEMENTS
from dsv3.files import printable
from dsv3.parallel.shards import LocalShard
from dsv3.run_states import only_an_adapter, states

_CODES = {dtype: code for code, dtype in DTYPES.items()}


class StepWeights(Folder):
    """The checkpoint at `path`. If it was chosen from a `run`, an older one may stand in for it."""

    def __init__(self, path: Path, changes: names.Changes | None, run: Path | None) -> None:
        self.path, self.changes, self.run, self.step = path, changes, run, StepFolder(path)
        if self.step.lora:
            raise only_an_adapter(run or path, self.step.base[0])
        self.block, self.index, self.notes, self.problems = BLOCK, {}, [], []
        # A checkpoint of version 0.1.0 may state other special tokens than it was taught.
        self.files = read_companions(path) | token_ids.stated(self.step.config.to_dict())
        self.files = token_ids.as_taught(self.files, self.files)
        ids = token_ids.document(self.files, token_ids.CONFIG)
        del self.files[token_ids.CONFIG]
        ids.pop(token_ids.PAD, None)
        self.config = replace(self.step.config, **ids)
        self.table = names.stored_tensors(self.config, changes)
        self.naming = Naming(self.config)
        self.reader = _ChunkReader(self.step, self.table)
        self.entries, self.weights, tensors = {}, {}, self.step.reader.tensors
        with self.step.reading():
            for name, stored in self.table.items():
                if not stored.optional and (saved := tensors.get(stored.source)):
                    dtype, shape = saved.properties.dtype, saved.size[stored.expert is not None :]
                    size = math.prod(shape) * dtype.itemsize
                    self.entries[name] = Entry(path, name, _CODES[dtype], tuple(shape), 0, size)
        self._match()

    def verified(self, ranks: Ranks | None = None) -> Folder:
        """The newest checkpoint whose checksums hold. Rank 0 lists them, as the run may go on."""
        together: Callable[[Callable[[], Any]], Any] = ranks.together if ranks else lambda f: f()

        def whole(path: Path) -> StepWeights:
            found = together(lambda: StepWeights(path, self.changes, self.run))
            together(lambda: found.step.verify(*(ranks.rank, ranks.size) if ranks else ()))
            return found

        if not self.run:
            return whole(self.path)
        paths = [path for path in states(self.run, masters=True) if path.name != "model"]
        found = newest_whole((ranks.gather(paths)[0] if ranks else paths) or [self.path], whole)
        note = f"Taking the weights of step {found.step.position.step}, from {found.path}."
        warnings.warn(printable(note), stacklevel=4)
        return found.checked()

    def companions(self) -> dict[str, bytes]:
        return self.files

    def carried(self) -> dict[str, Tensor]:
        with self.step.reading():
            return carried.unpacked(read_carried(self.path))


class _ChunkReader(Reader):
    def __init__(self, step: StepFolder, table: names.Table) -> None:
        self.step, self.table = step, table
        self.last: tuple[Any, Tensor] | None = None

    def read(self, entry: Entry, box: Box) -> Tensor:
        source, expert, shape, *_ = self.table[entry.name]
        if expert is None:
            return self._part(source, shape, box, DTYPES[entry.dtype])
        # Small experts share a chunk, which is read whole.
        total, count = self.step.config.n_routed_experts, max(CHUNK_ELEMENTS // math.prod(shape), 1)
        first = expert - expert % count
        box = slice(first, min(first + count, total)), *box
        if not self.last or self.last[0] != (source, box):
            self.last = (source, box), self._part(source, (total, *shape), box, DTYPES[entry.dtype])
        return self.last[1][expert - first].clone()

    def _part(self, name: str, shape: tuple[int, ...], box: Box, dtype: torch.dtype) -> Tensor:
        part = torch.empty([s.stop - s.start for s in box], dtype=dtype, device="cpu")
        with self.step.reading():
            self.step.reader.fill(
                [LocalShard(name, part, shape, tuple(s.start for s in box), True)]
            )
        return part
