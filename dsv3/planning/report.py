"""What was recorded on one rank, and the ways to show it."""

import csv
import io
import json
import re
from collections import Counter
from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from itertools import groupby, pairwise
from typing import Any, Self

import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor

from dsv3.files import printable
from dsv3.parallel.mesh import DENSE, EXPERT
from dsv3.parallel.shards import offset_of
from dsv3.parallel.state import parallel_of
from dsv3.torch_private import local

Row = dict[str, Any]
_NUMBER = re.compile(r"(?<=\.)\d+(?=\.|$)")
# Where a spreadsheet would start a formula. In some languages, it ends a cell at a semicolon.
_FORMULA = re.compile(r"""(?:^|(?<=;))(?=[\s"]*[=+@-])""")


@dataclass
class Report:
    """Rows are plain dictionaries, in the order that they ran; docs/planning.md has the keys."""

    rank: int = 0
    world_size: int = 1
    mesh: dict[str, Row] = field(default_factory=dict)
    parameters: list[Row] = field(default_factory=list)
    linears: list[Row] = field(default_factory=list)
    attention: list[Row] = field(default_factory=list)
    collectives: list[Row] = field(default_factory=list)
    attention_flops: int = 0  # Of the products that have no weight in them.
    optimizer_flops: int = 0  # Muon's, on this rank.
    repeat: int | None = None  # The micro-batch that repeats the other's work, under `overlap`.

    def counts(self, row: Row) -> bool:
        """The totals are for one micro-batch."""
        return self.repeat is None or row.get("micro_batch") != self.repeat

    def only(self, wanted: Callable[[str], object]) -> Self:
        """The rows whose name or module is `wanted`."""
        return replace(
            self,
            attention=[row for row in self.attention if wanted(row["name"])],
            parameters=[row for row in self.parameters if wanted(row["name"])],
            linears=[row for row in self.linears if wanted(row["name"])],
            collectives=[row for row in self.collectives if wanted(row["module"])],
        )

    def totals(self) -> Row:
        linears, collectives = (
            list(filter(self.counts, x)) for x in (self.linears, self.collectives)
        )
        return {
            "linear_flops": _sums(linears, "pass", "flops"),
            "attention_flops": self.attention_flops,
            "collective_bytes": _sums(collectives, "mesh_dim", "bytes"),
            "bytes_between_nodes": sum(row["bytes_between_nodes"] for row in collectives),
        } | ({"optimizer_flops": self.optimizer_flops} if self.optimizer_flops else {})

    def to_dict(self) -> Row:
        coordinate = {name: axis["index"] for name, axis in self.mesh.items()}
        document = {"rank": self.rank, "coordinate": coordinate} | vars(self)
        del document["attention_flops"], document["optimizer_flops"], document["repeat"]
        return document | {"totals": self.totals()}

    def lines(self) -> list[str]:
        """One for each linear and collective, with all that is known of it."""
        lines = *map(_linear_line, self.linears), *map(_collective_line, self.collectives)
        return [_one_line(line) for line in lines]

    def csv(self) -> str:
        """The distinct GEMMs, as the matmul gets them, and how often each ran."""
        names: dict[tuple, list[str]] = {}
        for row in self.linears:
            key = [row["op"], row["pass"], row["m"], row["n"], row["k"], row.get("batch", 1)]
            for operand in row["gemm"].values():
                key += [operand["dtype"], *(_spaced(operand[k]) for k in ("size", "stride"))]
            key.append(_spaced(row.get("group_sizes", [])))
            gathered = " ".join(name for name, view in row["gemm"].items() if "gathered" in view)
            names.setdefault((*key, gathered), []).append(row["name"])
        views = [f"{x}_{what}" for x in ("a", "b", "out") for what in ("dtype", "size", "stride")]
        writer = csv.writer(text := io.StringIO(), lineterminator="\n")
        last = "group_sizes", "example", "gathered"
        writer.writerow(["count", "op", "pass", *"mnk", "batch", *views, *last])
        for (*gemm, gathered), same in names.items():
            writer.writerow([len(same), *gemm, _FORMULA.sub("'", _one_line(same[0])), gathered])
        return text.getvalue()

    def parameter_table(self) -> str:
        rows = [
            [name, count, *(p[k] for k in ("dtype", "global_size", "size", "offset")), _placed(p)]
            for name, count, p in folded(self.parameters, "name")
        ]
        header = "parameter", "×", "dtype", "global", "local", "offset", "placements"
        return "\n\n".join([self._heading(), _table(header, rows)])

    def __str__(self) -> str:
        parts = [self._heading()]
        for title, linears in _sections(list(filter(self.counts, self.linears))).items():
            rows = [
                [name, count, *_mnk(row), *map(_brief, row["operands"].values())]
                for name, count, row in folded(linears, "name")
            ]
            parts.append(_table([title, "×", *"MNK", *linears[0]["operands"]], rows))
        parts.append(_attention_table(self.attention))
        rows = [
            [
                name or "-",
                count,
                row["op"],
                row["pass"],
                _where(row),
                f"{row['bytes']:,}",
                f"{row['overlapped_flops']:.3g}",
            ]
            for name, count, row in folded(self.collectives, "module")
        ]
        header = "collectives of", "×", "op", "pass", "mesh dim", "bytes", "FLOPs meanwhile"
        parts.append(_table(header, rows))
        totals = self.totals()
        flops = totals["linear_flops"] | {"attention": self.attention_flops}
        flops["optimizer"] = self.optimizer_flops
        parts.append(
            f"FLOPs: {', '.join(f'{k} {v:.4g}' for k, v in flops.items() if v) or 'none'}\n"
            f"Bytes in collectives: "
            f"{', '.join(f'{k} {v:,}' for k, v in totals['collective_bytes'].items()) or 'none'}"
        )
        if crossing := totals["bytes_between_nodes"]:
            parts[-1] += f"\nBytes sent to other nodes: {crossing:,}"
        return printable("\n\n".join(filter(None, parts)))

    def _heading(self) -> str:
        rows = [[name, a["index"], a["size"], ranges(a["ranks"])] for name, a in self.mesh.items()]
        table = _table(["mesh dim", "index", "size", "ranks"], rows * (self.world_size > 1))
        return f"Rank {self.rank} of {self.world_size}\n{table}".strip()


def describe_rank(model: nn.Module) -> Report:
    """A report of where this rank stands and what it holds, with nothing run yet."""
    report = Report(dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else Report()
    if hasattr(model, "parallel"):
        for name in (*DENSE, *EXPERT[1:]):
            axis = parallel_of(model).mesh[name]
            report.mesh[name] = {"index": axis.index, "size": axis.size, "ranks": list(axis.ranks)}
    for name, p in model.named_parameters():
        row = {"name": name, "dtype": dtype_name(p), "global_size": list(p.shape)}
        row |= {"size": list(local(p).shape), "offset": list(offset_of(p))}
        report.parameters.append(row | {"placements": _placements(p)})
    return report


def dtype_name(tensor: Tensor) -> str:
    return str(tensor.dtype).removeprefix("torch.")


def folded(rows: Iterable[Row], key: str) -> list[tuple[str, int, Row]]:
    """Rows that differ only in the numbers in their names, as one: a name, a count and a row."""
    groups: dict[str, list[Row]] = {}
    for row in rows:
        groups.setdefault(json.dumps(row | {key: _NUMBER.split(row[key])}), []).append(row)
    found = []
    for same in groups.values():
        name, *pieces = _NUMBER.split(same[0][key])
        columns = zip(*(_NUMBER.findall(row[key]) for row in same), strict=True)
        for column, piece in zip(columns, pieces, strict=True):
            numbers = sorted(set(map(int, column)))
            name += (f"{{{ranges(numbers)}}}" if numbers[1:] else column[0]) + piece
        found.append((name, len(same), same[0]))
    return found


def ranges(numbers: list[int]) -> str:
    """As in "0-2,5", or "1,9,…,121" for a long run of equal steps."""
    steps = {b - a for a, b in pairwise(numbers)}
    if len(numbers) > 4 and len(steps) == 1 and steps != {1}:
        return f"{numbers[0]},{numbers[1]},…,{numbers[-1]}"
    runs = [[n for _, n in run] for _, run in groupby(enumerate(numbers), lambda p: p[1] - p[0])]
    return ",".join(f"{run[0]}-{run[-1]}" if run[1:] else str(run[0]) for run in runs)


def _placements(p: Tensor) -> dict[str, str]:
    if not isinstance(p, DTensor):
        return {}
    mesh = p.device_mesh
    every = zip(mesh.mesh_dim_names or range(mesh.ndim), mesh.shape, p.placements, strict=True)
    return {str(name): repr(placement) for name, size, placement in every if size > 1}


def _sums(rows: list[Row], by: str, what: str) -> dict[str, int]:
    sums: Counter[str] = Counter()
    for row in rows:
        sums[row[by]] += row[what]
    return dict(sums)


def _where(row: Row) -> str:
    words = row["mesh_dim"], row.get("hop", "").replace("_", " ")
    number = f", micro-batch {row['micro_batch']}" if "micro_batch" in row else ""
    return " ".join(words).strip() + number


def _section(row: Row) -> str:
    return "recomputed" if row.get("recomputed") else row.get("phase") or row["pass"]


def _sections(linears: list[Row]) -> dict[str, list[Row]]:
    order = "forward", "prefill", "decode", "recomputed", "dgrad", "wgrad"
    sections = {title: [row for row in linears if _section(row) == title] for title in order}
    return {title: rows for title, rows in sections.items() if rows}


def _mnk(row: Row) -> list[object]:
    mnk = [row["m"], row["n"], row["k"]]
    if sizes := row.get("group_sizes"):
        each = min(sizes) if min(sizes) == max(sizes) else f"{min(sizes)}..{max(sizes)}"
        mnk[2 if row["pass"] == "wgrad" else 0] = f"{len(sizes)}×{each}"
    elif "batch" in row:
        mnk[0] = f"{row['batch']}×{row['m']}"
    return mnk


def _placed(operand: Row) -> str:
    shown = (f"{dim}:{placement}" for dim, placement in operand["placements"].items())
    return re.sub(r"eplicate\(\)|artial\(sum\)|hard\(dim=(\d+)\)", r"\1", " ".join(shown))


def _brief(operand: Row) -> str:
    """As in "bf16[2048,512]:[512,1] tp:S1": size, strides and placements."""
    dtype = operand["dtype"].replace("float", "f")
    note = "gathered" if "gathered" in operand else _placed(operand)
    if scales := operand.get("scales"):
        note = "×f32{size}/{tile[0]}x{tile[1]} ".format(**scales) + note
    return f"{dtype}{operand['size']}:{operand['stride']} {note}".replace(", ", ",")


def _linear_line(row: Row) -> str:
    words = [row["name"], _section(row), *(f"{letter}={row[letter]}" for letter in "mnk")]
    for role, operand in row["operands"].items():
        words += [f"{role}={_brief(operand).strip()}", f"of {operand['global_size']}"]
    words += [
        f"{key}={row[key]}" for key in ("batch", "group_sizes", "op", "micro_batch") if key in row
    ]
    return " ".join(words).replace(", ", ",")


def _collective_line(row: Row) -> str:
    rest = (f"{key}={value}" for key, value in row.items() if key not in ("module", "pass", "op"))
    return " ".join([row["module"] or "-", row["pass"], row["op"], *rest])


def _attention_operands(row: Row) -> list[str]:
    return [
        f"{role}={_brief(x | {'placements': {}}).strip()}" for role, x in row["operands"].items()
    ]


def _attention_table(attention: list[Row]) -> str:
    rows = [
        [name, count, row["op"], _section(row), " ".join(_attention_operands(row))]
        for name, count, row in folded(attention, "name")
    ]
    return _table(["attention of", "×", "op", "pass", "operands"], rows)


def _one_line(text: object) -> str:
    """A module's name is its author's text, and may hold anything."""
    return printable(text).replace("\n", r"\n").replace("\t", r"\t")


def _spaced(numbers: list[int]) -> str:
    return " ".join(map(str, numbers))


def _table(header: Iterable[str], rows: list[list[Any]]) -> str:
    """Nothing is ever wrapped or cut: the rows are for reading across, and for grep."""
    cells = [list(header), *([_one_line(cell) for cell in row] for row in rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)
    return "\n".join(lines) if rows else ""
