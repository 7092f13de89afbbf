"""Compares a Hugging Face folder with its config from the headers alone, and reads boxes of it."""

import re
import warnings
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dsv3.checkpoint.hf import carried, inferred, int4, names, published
from dsv3.checkpoint.hf.assets import read_companions
from dsv3.checkpoint.hf.block_scales import PER_MATRIX, block_size, dequantise, scale_shape
from dsv3.checkpoint.hf.tensor_files import DTYPES, Box, Entry, Reader, read_header
from dsv3.checkpoint.ranks import Ranks
from dsv3.config import Config
from dsv3.config.families import is_wrapped
from dsv3.errors import UsageError
from dsv3.files import brief, file_error, printable, read_json

SINGLE_FILE, INDEX = "model.safetensors", "model.safetensors.index.json"
_PLAIN, _FP8 = ("F32", "BF16", "F16", "F64"), ("F8_E4M3", "F8_E5M2")
_COMPARED_AT_ONCE = 2**19  # Elements.


class Problem(NamedTuple):
    kind: str  # missing file, damaged file, cut off, missing, unknown, misshapen, duplicate
    name: str  # Of a file or a tensor.
    detail: str


class Weight(NamedTuple):
    """Where the files keep one tensor of the published form."""

    values: Entry
    scales: Entry | None
    first_row: int  # These two locate an expert within a tensor that transformers has fused.
    expert: int | None
    words: Entry | None = None  # Of an INT4 weight, whose `values` are then its scales.


class Folder:
    """A Hugging Face folder, with the problems that its headers show."""

    def __init__(self, path: Path, changes: names.Changes | None = None) -> None:
        self.path = path
        if not self.path.is_dir():
            raise file_error(self.path, "this is a file. Name the folder that holds the weights.")
        stated = Config.load(self.path)
        try:
            self.block, self.group = block_size(stated), int4.group_size(stated)
        except UsageError as error:
            raise file_error(self.path / "config.json", str(error)) from None
        self.problems: list[Problem] = []
        self.entries: dict[str, Entry] = {}  # What the files hold, without a family's prefix.
        self.weights: dict[str, Weight] = {}  # What the model needs, by the published names.
        self.reader, self.changes = Reader(), changes
        self.naming = published.Naming(stated)
        self.index = {self.naming.ours(name): file for name, file in self._read_index().items()}
        files = self._files()
        self._read_headers(files)
        self.block = PER_MATRIX if inferred.has_scalar_scales(self.entries) else self.block
        held = {*self.entries, *self.index}
        self.config, self.notes = inferred.without_absent_prediction(stated, held)
        self.config = inferred.from_names(self.config, held, self.naming.unusual(self.entries))
        if is_wrapped(stated) and stated.tie_word_embeddings and self._has_its_own_head():
            self.config = replace(self.config, tie_word_embeddings=False)
        self.table = names.stored_tensors(self.config, changes)
        self._match()
        if self.problems and not self.index:
            self._blame_absent_files(files)

    def checked(self) -> "Folder":
        """Returns this folder, or raises an error that lists its first problems."""
        if not self.problems:
            return self
        lines = [f"  {kind}: {name} ({detail})" for kind, name, detail in self.problems[:5]]
        if more := len(self.problems[5:]):
            lines.append(f"  and {more:,} more, which `dsv3 checkpoint audit` lists")
        fix = "Use the config.json of these weights"
        if self.problems[0].kind in ("missing file", "damaged file", "cut off"):
            fix = "Copy or download it again"
        elif self.changes:
            fix = "Give the model the same added modules as the one that was saved"
        elif any(problem.kind == "unknown" for problem in self.problems):
            fix += (
                ". If the saved model had modules of your own, build it with them again and call "
                "dsv3.load_weights(model, folder)"
            )
        raise file_error(self.path, "\n".join([f"cannot be loaded. {fix}.", *lines]))

    def verified(self, ranks: Ranks | None = None) -> "Folder":
        """The folder to read, after the checks that need its values. `ranks` share the reading."""
        share = (ranks.rank, ranks.size) if ranks else (0, 1)
        copies = [n for n in self.weights if self.table[n].optional and n != self.table[n].source]
        found = {name for name in copies if self._differs(name, *share)}
        found = found.union(*ranks.gather(found) if ranks and copies else ())
        if names.HEAD in found:
            cause = f"{names.HEAD} differs from the embedding. Set tie_word_embeddings to false."
            raise file_error(self.path, cause)
        for name in sorted(found):
            note = f"{name} differs from {self.table[name].source}, which is used in its place."
            warnings.warn(printable(f"{self.path}: {note}"), stacklevel=4)
        return self

    def companions(self) -> dict[str, bytes]:
        return read_companions(self.path)

    def carried(self) -> dict[str, Tensor]:
        """The tensors that the model does not run, by their names in the files."""
        return {entry.name: self.reader.read(entry, ()) for entry in self.unused}

    def float32_routers(self) -> set[str]:
        """Those among 16-bit weights, as transformers keeps them. Rounding would reroute."""
        types = {name: self.dtype(name) for name in self.weights if not self.table[name].added}
        mixed = any(t.itemsize == 2 for name, t in types.items() if self.table[name].dtype is None)
        return {n for n, t in types.items() if mixed and names.is_router(n) and t == torch.float32}

    def read(self, name: str, box: Box | None = None) -> Tensor:
        """A box of a tensor in the published form, dequantised to float32 if need be."""
        if words := self.weights[name].words:
            rows, columns = box or tuple(slice(0, size) for size in self.table[name].shape)
            stored = (self.reader.read(e, (rows,)) for e in (words, self.weights[name].values))
            return int4.unpacked(next(stored), next(stored), columns, self.group)
        values, scales, box = self.read_stored(name, box)
        return values if scales is None else dequantise(values, box, scales, self.block)

    def read_stored(self, name: str, box: Box | None = None) -> tuple[Tensor, Tensor | None, Box]:
        """A box's values as stored, all the scales of its matrix, and its place in that matrix."""
        values, scales, first, expert, _ = self.weights[name]
        box = box or tuple(slice(0, size) for size in self.table[name].shape)
        if expert is None:
            return self.reader.read(values, box), scales and self._scales(scales, ()), box
        own, box = (
            slice(expert, expert + 1),
            (slice(first + box[0].start, first + box[0].stop), box[1]),
        )
        part = self.reader.read(values, (own, *box))[0]
        return part, scales and self._scales(scales, (own,)), box

    def dtype(self, name: str) -> torch.dtype:
        return DTYPES[self.weights[name].values.dtype]

    def _scales(self, scales: Entry, box: Box) -> Tensor:
        found = self.reader.read(scales, box)
        return found.view(1, 1) if self.block == PER_MATRIX else found[0] if box else found

    def _read_index(self) -> dict[str, str]:
        path = self.path / INDEX
        if (self.path / SINGLE_FILE).exists() or not path.exists():  # As transformers chooses.
            return {}
        document = read_json(path)
        index = document.get("weight_map") if isinstance(document, dict) else None
        if not isinstance(index, dict) or not all(isinstance(v, str) for v in index.values()):
            raise file_error(path, 'it needs a "weight_map" from tensor names to file names.')
        for file in set(index.values()):
            if Path(file).name != file or not file.isprintable() or file in ("", ".."):
                raise file_error(path, f"{brief(file)} is not the name of a file in this folder.")
        return index

    def _files(self) -> list[str]:
        if (self.path / SINGLE_FILE).exists():
            return [SINGLE_FILE]
        files = set(self.index.values()) or {p.name for p in self.path.glob("[!.]*.safetensors")}
        if not files and any(p.suffix in (".bin", ".pt", ".pth") for p in self.path.iterdir()):
            cause = "its weights are pickles, which can run code. Convert them to safetensors."
            raise file_error(self.path, cause)
        return sorted(files) or [SINGLE_FILE]

    def _read_headers(self, files: list[str]) -> None:
        for file in files:
            path = self.path / file
            if not path.is_file():
                self._report("missing file", file, "the weights are in it")
                continue
            try:
                header = read_header(path)
                size, whole = path.stat().st_size, max((e.end for e in header.values()), default=0)
                if size == whole:
                    self.reader.open(path)  # So that `audit` passes only what will load.
            except UsageError as error:
                self._report("damaged file", file, str(error).removeprefix(f"{path}: "))
                continue
            if size < whole:
                self._report("cut off", file, f"it has {size:,} of {whole:,} bytes")
            elif header and size > whole:  # As when a download starts again at the end of a part.
                self._report("damaged file", file, f"it has {size:,} bytes, not {whole:,}")
            for entry in header.values():
                name = self.naming.ours(entry.name)
                if entry.end > size:
                    self._report("cut off", entry.name, f"in {file}")
                if name in self.entries and name not in self.index:
                    self._report("duplicate", name, f"in {self.entries[name].path.name} and {file}")
                if name not in self.entries or self.index.get(name) == file:
                    self.entries[name] = entry

    def _has_its_own_head(self) -> bool:
        """A wrapper's config ties the head by default. transformers keeps one that differs."""
        pair = [self.entries[n] for n in (names.HEAD, names.EMBEDDING) if n in self.entries]
        if self.problems or len(pair) < 2 or any(len(entry.shape) != 2 for entry in pair):
            return names.HEAD in self.index and names.EMBEDDING in self.index
        head, embedding = (self.reader.read(entry, (slice(0, 16),)).float() for entry in pair)
        return not head.equal(embedding)

    def _match(self) -> None:
        """Finds each expected tensor, under its own name or within a fused one."""
        if self.config.tie_word_embeddings and names.HEAD not in self.table:
            self.table[names.HEAD] = self.table[names.EMBEDDING]._replace(optional=True)
            if names.HEAD in self.entries and names.EMBEDDING not in self.entries:
                self.entries[names.EMBEDDING] = self.entries.pop(names.HEAD)
        sound: dict[str, bool] = {}
        for name, stored in self.table.items():
            key, shape, first = name, stored.shape, 0
            if name + int4.PACKED in self.entries and len(shape) == 2 and not stored.added:
                sound |= dict.fromkeys((name + suffix for suffix in int4.SUFFIXES), True)
                self._match_int4(name, *shape)
                continue
            if stored.expert is not None and name not in self.entries:
                fused, rows, row = names.fused_place(stored)
                if fused in self.entries:
                    key, shape, first = fused, (self.config.n_routed_experts, rows, shape[1]), row
            if stored.added:
                exact = tuple(code for code, dtype in DTYPES.items() if dtype == stored.dtype)
                sound[name] = self._is(name, shape, exact if {*exact} - {*_PLAIN} else _PLAIN)
            elif key not in sound:
                sound[key] = (key in self.entries or not stored.optional) and self._fits(key, shape)
            if sound[key]:
                values = self.entries[key]
                scales = None if stored.added else self.entries.get(key + names.SCALE)
                self.weights[name] = Weight(
                    values, scales, first, stored.expert if key != name else None
                )
        others = {n: e for n, e in self.entries.items() if n.removesuffix(names.SCALE) not in sound}
        kept, self.unused = carried.among(others, self.config), list[Entry]()
        for name, entry in others.items():
            if name in kept or (self.block == PER_MATRIX and carried.is_activation_scale(name)):
                self.unused.append(entry)
            elif not name.endswith(".rotary_emb.inv_freq"):  # Old releases saved these constants.
                detail = f"in {entry.path.name}, but not in the config's model"
                self._report("unknown", entry.name, detail)

    def _match_int4(self, name: str, rows: int, columns: int) -> None:
        words, scales = name + int4.PACKED, name + int4.SCALE
        fits = self._is(words, (rows, -(-columns // int4.PER_WORD)), ("I32",))
        if self._is(scales, (rows, -(-columns // self.group)), _PLAIN) and fits:
            self.weights[name] = Weight(self.entries[scales], None, 0, None, self.entries[words])

    def _fits(self, name: str, shape: tuple[int, ...]) -> bool:
        """FP8 values never pass without scales, nor scales without FP8 values."""
        scale = name + names.SCALE
        quantised = scale in self.entries or (
            name in self.entries and self.entries[name].dtype in _FP8
        )
        if quantised and len(shape) > 1:
            grid = scale_shape(shape, self.block)
            if self.block == PER_MATRIX and scale in self.entries:  # Its ones may be left out.
                held = self.entries[scale].shape
                grid = held if held in (grid[:-2], grid[:-1]) else grid
            scales_fit = self._is(scale, grid, (*_PLAIN, "F8_E8M0"))
            return self._is(name, shape, _FP8) and scales_fit
        if scale in self.entries:
            self._report("unknown", scale, "only matrices have scales")
        return self._is(name, shape, _PLAIN)

    def _is(self, name: str, shape: tuple[int, ...], dtypes: tuple[str, ...]) -> bool:
        entry = self.entries.get(name)
        place = f", in {self.index[name]}" if name in self.index else ""
        name = entry.name if entry else self.naming.theirs(name)
        if entry is None:
            self._report("missing", name, f"expected {list(shape)}{place}")
        elif entry.shape != shape:
            self._report("misshapen", name, f"it is {list(entry.shape)}, expected {list(shape)}")
        elif entry.dtype not in dtypes:
            self._report("misshapen", name, f"it is {entry.dtype}, expected {' or '.join(dtypes)}")
        else:
            return True
        return False

    def _blame_absent_files(self, files: list[str]) -> None:
        """Reports an unfinished download, which has no index yet, from the files' numbers."""
        numbered = re.search(r"-of-([0-9]+)\.safetensors$", files[0])
        if numbered and len(files) < (count := int(numbered[1])):
            detail = f"and {count - len(files):,} of the {count:,} files of weights"
            self.problems.insert(0, Problem("missing file", INDEX, detail))

    def _differs(self, copy: str, rank: int, ranks: int) -> bool:
        """Compares this rank's share of a copy of the embedding or head with the original."""
        original, _, (rows, columns), *_ = self.table[copy]
        alike = self.dtype(copy) == self.dtype(original) and self.dtype(copy).itemsize > 1
        rtol, atol = (0, 0) if alike else (2**-7, 2**-24)  # One may be rounded from the other.
        count = max(_COMPARED_AT_ONCE // columns, 1)
        for first in range(0, rows, count)[rank::ranks]:
            box = slice(first, min(first + count, rows)), slice(0, columns)
            ours, theirs = (self.read(name, box).float() for name in (copy, original))
            if not torch.allclose(ours, theirs, rtol, atol, equal_nan=True):
                return True
        return False

    def _report(self, kind: str, name: str, detail: str) -> None:
        self.problems.append(Problem(kind, name, detail))
