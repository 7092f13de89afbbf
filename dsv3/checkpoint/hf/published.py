"""Between the model's names for its tensors and a family's: a prefix, and stacked experts."""

import re
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor

from dsv3.checkpoint.hf.block_scales import BLOCK
from dsv3.checkpoint.hf.names import SCALE, Table, fused_place
from dsv3.checkpoint.hf.tensor_files import Entry, Spec
from dsv3.config import Config
from dsv3.config.families import PREFIX, WITHOUT_PREFIX, family_of, is_wrapped
from dsv3.errors import UsageError

Groups = dict[str, list[str]]  # For each tensor of the files, those of the table that it holds.
PREFIXES = "tensor_prefixes"  # Among a config's `extra`, and so in training checkpoints.
# How our names start, each with the rest of one such name.
_STARTS = {
    "model.layers.": "0.input_layernorm.weight",
    "model.": "norm.weight",
    "lm_head.": "weight",
}


class Naming:
    """A model is saved with the prefixes of the folder that it came from, or else the family's."""

    def __init__(self, config: Config) -> None:
        rules = *WITHOUT_PREFIX * is_wrapped(config), *family_of(config).renamed
        self.rules = [(re.compile(pattern), ours) for pattern, ours in rules]
        self.usual = {start: PREFIX * is_wrapped(config) + start for start in _STARTS}
        self.starts, stated = dict(self.usual), config.extra.get(PREFIXES)
        for start, theirs in stated.items() if isinstance(stated, dict) else ():
            if start in _STARTS and isinstance(theirs, str) and self.ours(theirs) == start:
                self.starts[start] = theirs

    def ours(self, name: str) -> str:
        for pattern, ours in self.rules:
            name = pattern.sub(ours, name)
        return name

    def theirs(self, name: str) -> str:
        start = next((start for start in _STARTS if name.startswith(start)), "")
        return self.starts.get(start, "") + name.removeprefix(start)

    def unusual(self, entries: Mapping[str, Entry]) -> dict[str, str]:
        """The prefixes of these tensors, where they are not the family's."""
        ends = {start: end for start, end in _STARTS.items() if start + end in entries}
        found = {start: entries[start + end].name.removesuffix(end) for start, end in ends.items()}
        return {start: theirs for start, theirs in found.items() if theirs != self.usual[start]}


def groups_of(config: Config, table: Table) -> Groups:
    """In a stack the experts follow one another, each with its gate before its up-projection."""
    groups, naming, stacked = Groups(), Naming(config), family_of(config).stacked_experts
    for name, stored in table.items():
        key = name
        if stacked and stored.expert is not None:
            weight = stored._replace(source=stored.source.removesuffix(SCALE))
            key = fused_place(weight)[0] + SCALE * name.endswith(SCALE)
        groups.setdefault(naming.theirs(key), []).append(name)
    for members in groups.values():
        members.sort(key=lambda name: table[name].expert or 0)
    return groups


def is_stack(name: str) -> bool:
    return re.search(rf"\.mlp\.experts\.(gate_up|down)_proj({SCALE})?$", name) is not None


def joined_shape(name: str, members: list[str], table: Table) -> tuple[int, ...]:
    last = table[members[-1]]
    if not is_stack(name):
        return last.shape
    experts, (rows, columns) = (last.expert or 0) + 1, last.shape
    return experts, len(members) // experts * rows, columns


class Joining:
    """Makes the files' tensors out of those of `table`, as a model gives them.

    With `per_matrix`, all blocks of an FP8 matrix have the same scale, which is written once.
    """

    def __init__(self, config: Config, table: Table, per_matrix: bool) -> None:
        self.groups, self.table, self.per_matrix = groups_of(config, table), table, per_matrix
        stacked_scales = any(name.endswith(f"gate_up_proj{SCALE}") for name in self.groups)
        if stacked_scales and not per_matrix and config.moe_intermediate_size % BLOCK[0]:
            raise UsageError(
                "This family stacks each expert's gate and up-projection, so in FP8 it needs a "
                f"moe_intermediate_size that {BLOCK[0]} divides. Save a model that was loaded "
                "without fp8, and quantise that with `dsv3 checkpoint convert`."
            )
        self.owners = {members[0]: name for name, members in self.groups.items()}

    def specs(self, share: Mapping[str, Spec]) -> dict[str, Spec]:
        """`share` has whole groups."""
        found = {self.owners[n]: spec.dtype for n, spec in share.items() if n in self.owners}
        return {name: Spec(dtype, self._shape(name)) for name, dtype in found.items()}

    def tensors(self, specs: Mapping[str, Spec], parts: Iterator[Tensor]) -> Iterator[Tensor]:
        for name, (dtype, shape) in specs.items():
            members = self.groups[name]
            if self._is_single(name):
                corners = torch.stack([next(parts)[0, 0] for _ in members])
                yield corners.view(*shape[:1], -1)[..., 0].reshape(shape).clone()
            elif is_stack(name):
                whole = torch.empty(shape, dtype=dtype, device="cpu")
                for place in whole.view(len(members), -1, shape[-1]):
                    place.copy_(next(parts))
                yield whole
            else:
                yield next(parts)

    def _is_single(self, name: str) -> bool:
        first = self.groups[name][0]
        return self.per_matrix and name.endswith(SCALE) and not self.table[first].added

    def _shape(self, name: str) -> tuple[int, ...]:
        shape = joined_shape(name, self.groups[name], self.table)
        return (shape[0], 1, 1) * is_stack(name) if self._is_single(name) else shape
