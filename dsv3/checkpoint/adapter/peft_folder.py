"""Reads an adapter in PEFT's format."""

import re
from pathlib import Path

import torch
from einops import rearrange
from torch import Tensor

from dsv3.checkpoint.adapter.adapter import Adapter
from dsv3.checkpoint.adapter.base import SETTINGS, Base
from dsv3.checkpoint.adapter.peft_config import (
    BASE,
    MTP_WEIGHTS,
    PREFIX,
    WEIGHTS,
    PeftConfig,
    holder,
    our_name,
    parameter_name,
)
from dsv3.checkpoint.hf import names
from dsv3.checkpoint.hf.folder import Folder
from dsv3.checkpoint.hf.tensor_files import Entry, Reader, read_header
from dsv3.config import Config
from dsv3.config.families import IN_TOWERS
from dsv3.config.lora import Lora, Size, with_sizes
from dsv3.files import brief, file_error, read_json
from dsv3.lora.attach import Matrix, matrices_of
from dsv3.run_states import ADAPTER_CONFIG

_ANOTHER = "It is an adapter for another model: use it with the one that it was trained on"
# Where the head is a target, PEFT saves the base's weights with the adapter's.
_COPIES = {
    "lm_head.base_layer.weight": names.HEAD,
    names.HEAD: names.HEAD,
    names.EMBEDDING: names.EMBEDDING,
}
_PARTS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
_COMPARED_AT_ONCE = 2**22  # Elements.


class PeftFolder(Adapter):
    def __init__(self, path: Path, config: Config) -> None:
        self.path, self.settings, self.reader = path, PeftConfig(path / ADAPTER_CONFIG), Reader()
        if not (path / WEIGHTS).exists() and (path / "adapter_model.bin").exists():
            cause = "it is a pickle, which can run code. Convert it to safetensors."
            raise file_error(path / "adapter_model.bin", cause)
        self.entries = self._header(path / WEIGHTS)
        name = self.settings.fields.get("base_model_name_or_path")
        known = read_json(path / BASE) if (path / BASE).exists() else None
        known = known if isinstance(known, dict) else {}
        self.base = Base(name or None, known.get("fingerprint"))
        trained = known["config"] if isinstance(known.get("config"), dict) else {}
        self.trained = {key: value for key, value in trained.items() if key in SETTINGS}
        if config.num_nextn_predict_layers and (path / MTP_WEIGHTS).exists():
            held, layers = self._header(path / MTP_WEIGHTS), names.prediction_layers(config)
            self.entries |= {key: e for key, e in held.items() if names.layer_of(key) in layers}
        self.config, self.matrices, self.unused = config, matrices_of(config), set(self.entries)
        self.factors: dict[str, tuple[str, int]] = {}  # Each one's matrix, and its place in that.
        # Before transformers fused the experts, each of their projections had its own adapter.
        self.apart: dict[str, dict[tuple[int, int], Size]] = {}
        self.sizes = {name: size for name in self.matrices if (size := self._match(name))}
        self._refuse_the_rest()
        modules = (self.matrices[name].module.rpartition(".")[2] for name in self.sizes)
        self.lora = with_sizes(Lora(*self.settings.size(), tuple(modules)), self.sizes)
        self.dropout = bool(self.settings.fields.get("lora_dropout"))

    def read(self, name: str) -> Tensor:
        owner, position = self.factors[name]
        matrix = self.matrices[owner]
        if owner in self.apart:
            return self._joined(owner, name, position)
        values = self._values(holder(owner, matrix, self.sizes), "B" if position else "A")
        if len(matrix.shape) == 2:
            return values
        if not position:
            return rearrange(values, "(e r) i -> e r i", e=matrix.shape[0])
        rows = values.split(matrix.shape[1])[position - 1]
        return rearrange(rows, "o (r e) -> e o r", e=matrix.shape[0])

    def check_base(self, source: Folder) -> None:
        super().check_base(source)
        for key in _COPIES.keys() & self.entries.keys():
            entry, name = self.entries[key], _COPIES[key]
            name = name if name in source.weights else names.EMBEDDING
            (rows, columns), step = entry.shape, max(_COMPARED_AT_ONCE // entry.shape[1], 1)
            for first in range(0, rows, step):
                box = slice(first, min(first + step, rows)), slice(0, columns)
                theirs, ours = self.reader.read(entry, box).float(), source.read(name, box).float()
                if not torch.allclose(theirs, ours, 2**-7, 2**-24):  # One may have been rounded.
                    raise self._refusal(entry, f"differs from the model's {name}")

    def _header(self, path: Path) -> dict[str, Entry]:
        header = read_header(path)
        for entry in header.values():
            if entry.end > path.stat().st_size:
                raise file_error(path, f"it is cut off at {brief(entry.name)}. Copy it again.")
        self.reader.open(path)
        self.settings.wrapped |= any(our_name(n) != n.removeprefix(PREFIX) for n in header)
        return {our_name(name): entry for name, entry in header.items()}

    def _match(self, name: str) -> Size | None:
        """Finds a matrix's tensors and checks their shapes. None if it has no adapter."""
        matrix = self.matrices[name]
        *stack, rows, columns = matrix.shape
        parameter = parameter_name(name, matrix)
        if stack and (size := self._match_apart(name)):
            return self._noted(name, size)
        predicts = (names.layer_of(name) or 0) >= self.config.num_hidden_layers
        if predicts and not self._has(matrix.module):  # PEFT's targets never meant MTP modules.
            return None
        wanted = self.settings.targets_parameter(parameter or f"{name}.weight")
        wanted = wanted or (not parameter and self.settings.targets_module(name))
        stacks = self._stacks(matrix) if stack else ()
        if not wanted and not (name in stacks if stack else self._has(name)):
            return None
        size, count = self.settings.size(parameter or name), stack[0] if stack else 1
        outputs = rows * (len(matrix.factors) - 1)
        self._require(holder(name, matrix, stacks), outputs, count * size.rank, columns)
        return self._noted(name, size)

    def _stacks(self, matrix: Matrix) -> list[str]:
        """Those of these experts that have an adapter. A lone one's tensors don't say which."""
        both = [f"{matrix.module}.{name}" for name in _PARTS]
        if self._has(f"{matrix.module}.base_layer"):
            return both
        wanted = [name for name in both if self.settings.targets_parameter(name)]
        return wanted or both[1:] * self._has(matrix.module)

    def _match_apart(self, name: str) -> Size | None:
        """The parts' adapters go side by side, so their ranks add up."""
        (count, rows, columns), found = self.matrices[name].shape, {}
        places = {(e, part): m for e in range(count) for part, m in enumerate(_experts(name, e))}
        for place, module in places.items() if any(map(self._has, places.values())) else ():
            if self._has(module) or self.settings.targets_module(module):
                found[place] = size = self.settings.size(module)
                self._require(module, rows, size.rank, columns)
        if not found:
            return None
        self.apart[name], rank = found, sum(_widths(found))
        return Size(rank, rank * next(iter(found.values())).scale)

    def _joined(self, owner: str, name: str, position: int) -> Tensor:
        size, found = self.sizes[owner], self.apart[owner]
        joined = torch.zeros(self.matrices[owner].shapes(size.rank)[name], device="cpu")
        starts = 0, _widths(found)[0]
        for (expert, part), own in found.items():
            module, ranks = _experts(owner, expert)[part], slice(starts[part], None)
            if not position:
                joined[expert, ranks][: own.rank] = self._values(module, "A")
            elif part == position - 1:
                values = self._values(module, "B").float() * (own.scale / size.scale)
                joined[expert, :, ranks][:, : own.rank] = values
        return joined

    def _noted(self, name: str, size: Size) -> Size:
        factors = self.matrices[name].shapes(size.rank)
        self.factors |= {factor: (name, position) for position, factor in enumerate(factors)}
        return size

    def _has(self, module: str) -> bool:
        return any(f"{module}.lora_{factor}.weight" in self.entries for factor in "AB")

    def _values(self, module: str, factor: str) -> Tensor:
        return self.reader.read(self.entries[f"{module}.lora_{factor}.weight"], ())

    def _require(self, module: str, rows: int, rank: int, columns: int) -> None:
        for factor, shape in ("A", (rank, columns)), ("B", (rows, rank)):
            if not (entry := self.entries.get(key := f"{module}.lora_{factor}.weight")):
                cause = f"it has no {PREFIX}{key}, which {ADAPTER_CONFIG} asks for in this model"
                raise file_error(self.path / WEIGHTS, f"{cause}. {self._advice()}")
            self._check(key, entry, shape)

    def _check(self, key: str, entry: Entry, shape: tuple[int, ...]) -> None:
        if entry.shape != shape:
            needs = f"this model and {ADAPTER_CONFIG} need {list(shape)}"
            raise self._refusal(entry, f"has the shape {list(entry.shape)}, where {needs}")
        if entry.dtype not in ("F32", "BF16", "F16", "F64"):
            cause = f"{entry.name} is {brief(entry.dtype)}. Save it in float32 or bfloat16."
            raise file_error(entry.path, cause)
        self.unused.remove(key)

    def _refuse_the_rest(self) -> None:
        for key in sorted(self.unused):
            entry = self.entries[key]
            if key in _COPIES:
                self._check(key, entry, (self.config.vocab_size, self.config.hidden_size))
            elif re.match(IN_TOWERS, key):
                cause = f"{brief(entry.name)} adapts the vision tower, which dsv3 does not run."
                raise file_error(entry.path, f"{cause} Merge it with PEFT, and load that model.")
            elif ".lora_embedding_" in key or "embed_tokens.base_layer" in key:
                cause = f"{brief(entry.name)} adapts the embedding, which dsv3 does not. Merge it "
                raise file_error(entry.path, f"{cause}with PEFT, and load that model.")
            elif self.config.n_shared_experts or ".shared_experts." not in key:
                raise self._refusal(entry, "belongs to no linear or expert of this model")
        if not self.sizes:
            raise file_error(self.path / WEIGHTS, "it adapts no matrix of this model.")

    def _refusal(self, entry: Entry, cause: str) -> Exception:
        return file_error(entry.path, f"{entry.name[:200]} {cause}. {self._advice()}")

    def _advice(self) -> str:
        return f"{_ANOTHER}, {self.base.name}." if self.base.name else f"{_ANOTHER}."


def _experts(stack: str, expert: int) -> list[str]:
    """The linears of one expert that make up a fused stack."""
    module, _, name = stack.rpartition(".")
    return [f"{module}.{expert}.{part}" for part in _PARTS[name]]


def _widths(found: dict[tuple[int, int], Size]) -> list[int]:
    """The largest rank of the first part, and of the second."""
    return [max((s.rank for (_, p), s in found.items() if p == part), default=0) for part in (0, 1)]
