"""Bare matrix products: an expert layer's six, or those in the CSV of `dsv3 layouts`."""

import csv
import io
import math
import re
import warnings
from collections.abc import Callable, Iterator
from dataclasses import replace
from difflib import get_close_matches
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor

from dsv3.backends import products
from dsv3.errors import suggestion
from dsv3.files import brief, file_error, read_text
from dsv3_tools.benchmarks import fp8
from dsv3_tools.benchmarks.cases import (
    CEILING,
    OURS,
    REFERENCE,
    Case,
    Setting,
    differentiable,
    without_gradients,
)

DTYPES = {"float32": torch.float32, "bfloat16": torch.bfloat16}
_OPTIONAL_COLUMNS = "batch", "group_sizes", "pass", "a_dtype", "a_stride", "b_stride"
_HEADER_WITHIN_LINES = 20
_PASSES = "forward", "dgrad", "wgrad"


def grouped_gemms(setting: Setting) -> Iterator[Case]:
    c = setting.one_rank()
    experts, rows = c.n_routed_experts, setting.tokens * c.num_experts_per_tok
    widths = c.moe_intermediate_size, c.hidden_size
    for routing in setting.routings:
        sizes = setting.choices(routing, experts).flatten().bincount(minlength=experts).tolist()
        for name, (n, k) in ("up", widths), ("down", widths[::-1]):
            x, w, dy = (setting.random(*s) for s in ((rows, k), (experts, n, k), (rows, n)))
            for step, a, b in ("forward", x, w.mT), ("dgrad", dy, w), ("wgrad", dy.T, x):
                label = f"{name} {step}, {routing}, {experts} experts, {rows}×{n}×{k}"
                yield _grouped(label, step, a, b, sizes, setting)


def _grouped(
    name: str, step: str, a: Tensor, b: Tensor, sizes: list[int], setting: Setting
) -> Case:
    """[M, K] @ [E, K, N], or [N, M] @ [M, K] for a weight's gradient."""
    offsets = torch.tensor(sizes, device=a.device).cumsum(0).int()
    groups, each = len(sizes), sum(sizes) // len(sizes)

    def loop() -> Tensor:
        if b.ndim == 3:
            return torch.cat([rows @ w for rows, w in zip(a.split(sizes), b, strict=True)])
        return torch.stack([p @ q for p, q in zip(a.split(sizes, 1), b.split(sizes), strict=True)])

    ours = _kernel if setting.backend == "triton" else products.grouped_mm
    ways: dict[str, Callable[[], Tensor]] = {
        OURS: partial(ours, a, b, offsets),
        REFERENCE: loop,
        "F.grouped_mm": partial(products.torch_grouped_mm, a, b, offsets),
    }
    own = setting.peers_of("grouped_mm")
    if setting.ours().overrides("grouped_mm"):
        ways[f"{setting.backend} backend"], own[OURS] = ways[OURS], setting.ours().grouped_mm
    ways |= {label: _pass_of(function, step, a, b, offsets) for label, function in own.items()}
    if each:
        even = [t[: groups * each].unflatten(0, (groups, each)) for t in _by_rows(a, b)]
        ways[CEILING] = partial(
            torch.bmm, *((even[0], b) if b.ndim == 3 else (even[0].mT, even[1]))
        )
    runs = {label: without_gradients(way) for label, way in ways.items()}
    return Case(name, runs, a.dtype, flops=2 * a.numel() * b.shape[-1])


def _pass_of(
    grouped_mm: Callable[..., Tensor], step: str, a: Tensor, b: Tensor, offsets: Tensor
) -> Callable[[], Tensor]:
    """One pass of a user's function. For a gradient, its forward runs once, outside the timing."""
    if step not in ("dgrad", "wgrad"):
        return partial(grouped_mm, a, b.mT, offsets)

    @cache
    @torch.enable_grad()
    def graph() -> tuple[Tensor, Tensor]:
        if step == "dgrad":
            x = a.new_zeros(len(a), b.shape[-1], requires_grad=True)
            return differentiable(grouped_mm(x, b, offsets)), x
        w = a.new_zeros(len(offsets), len(a), b.shape[-1], requires_grad=True)
        return differentiable(grouped_mm(b, w, offsets)), w

    grad = a if step == "dgrad" else a.T
    return lambda: torch.autograd.grad(*graph(), grad, retain_graph=True)[0]


def _by_rows(a: Tensor, b: Tensor) -> list[Tensor]:
    return [a] if b.ndim == 3 else [a.T, b]


def _kernel(a: Tensor, b: Tensor, offsets: Tensor) -> Tensor:
    from dsv3_kernels.gemm.product import grouped_mm_op
    from dsv3_kernels.gemm.weight_grad import weight_grad_op

    if b.ndim == 3:
        return grouped_mm_op(a, b.mT, offsets)
    return weight_grad_op(a.T, b, offsets, None, None)


class Gemm(NamedTuple):
    """A line of the CSV. Each operand has a size, and whether its columns are contiguous."""

    name: str
    dtype: str
    operands: list[tuple[tuple[int, ...], bool]]
    groups: list[int]
    step: str


def read_gemms(path: Path) -> list[Gemm]:
    gemms = []
    for number, line in _table(path):
        try:
            gemms.append(_gemm(line))
        except ValueError as error:
            raise file_error(path, str(error), number) from None
        if gemms[-1].groups and (step := line.get("pass") or "forward").lower() not in _PASSES:
            _warn(path, f"{brief(step)} is timed as forward.{suggestion(step, _PASSES)}", number)
    if not gemms:
        raise file_error(path, "it lists no matrix products.")
    return gemms


def _table(path: Path) -> Iterator[tuple[int, dict[str, str]]]:
    """Each row under the header, after its line's number."""
    rows = _from_header_on(path)
    number, header = next(rows)
    others = [name for name in header if name not in _OPTIONAL_COLUMNS]
    for column in (*"mnk", *_OPTIONAL_COLUMNS):
        if header.count(column) > 1:
            raise file_error(path, f"it has two columns {column}. Keep one.", number)
        if column not in header and (near := get_close_matches(column, others, cutoff=0.88)):
            _warn(path, f"the column {brief(near[0])} is ignored. Did you mean {column}?", number)
    for number, cells in rows:
        if any(cells[len(header) :]):
            raise file_error(path, f"{len(cells)} cells, under a header of {len(header)}.", number)
        if len(cells) < len(header) and "group_sizes" in header:
            _warn(path, "fewer cells than the header. Is the file cut off?", number)
        yield number, dict(zip(header, cells, strict=False))


def _from_header_on(path: Path) -> Iterator[tuple[int, list[str]]]:
    """A spreadsheet may put titles above the header, and chooses the delimiter by its language."""
    text = read_text(path)
    for delimiter in ",;\t":
        reader = csv.reader(io.StringIO(text), delimiter=delimiter, skipinitialspace=True)
        stripped = ([cell.strip() for cell in row] for row in reader)
        rows = ((reader.line_num, cells) for cells in stripped if any(cells))
        try:
            for number, cells in islice(rows, _HEADER_WITHIN_LINES):
                header = ["_".join(re.split(r"[\s-]+", cell.lower())) for cell in cells]
                if set("mnk") <= set(header):
                    yield number, header
                    yield from rows
                    return
        except csv.Error as error:
            raise file_error(path, str(error), reader.line_num) from None
    raise file_error(path, "it has no column m, n or k. Use `dsv3 layouts --format csv`.")


def _warn(path: Path, doubt: str, line: int) -> None:
    warnings.warn(str(file_error(path, doubt, line)), stacklevel=2)


def _gemm(line: dict[str, str]) -> Gemm:
    def numbers(column: str, default: str = "", single: bool = False) -> list[int]:
        words = [word.removesuffix(".0") for word in (line.get(column) or default).split()]
        if not all(w.isdecimal() and len(w) < 13 for w in words) or (single and len(words) != 1):
            raise ValueError(f"{column} must be whole numbers, not {brief(line.get(column, ''))}.")
        return [int(word) for word in words]

    step, dtype = (line.get(column, "").lower() for column in ("pass", "a_dtype"))
    (m,), (n,), (k,) = (numbers(column, single=True) for column in "mnk")
    (batch,), groups = numbers("batch", "1", single=True), numbers("group_sizes")
    shapes: list[tuple[int, ...]] = [(batch, m, k), (batch, k, n)]
    if groups and step == "wgrad":
        shapes = [(m, sum(groups)), (sum(groups), n)]
    elif groups:
        shapes = [(sum(groups), k), (len(groups), k, n)]
    elif batch == 1:
        shapes = [(m, k), (k, n)]
    by_columns = [numbers(f"{x}_stride", "1")[-1] != 1 for x in "ab"]
    size = "×".join(map(str, (m, n, k)))
    name = " ".join(filter(None, [line.get("example"), step, size]))
    operands = list(zip(shapes, by_columns, strict=True))
    return Gemm(name, dtype, operands, groups, step)


def _in_fp8(gemm: Gemm, setting: Setting) -> Case:
    (a, _), (b, _) = gemm.operands
    if gemm.step == "wgrad":
        return fp8.weight_grad(gemm.name, a[-1], a[-2], b[-1], gemm.groups, setting)
    return fp8.product(gemm.name, math.prod(a[:-1]), b[-1], a[-1], gemm.groups, setting)


def listed_gemms(gemms: list[Gemm], setting: Setting) -> Iterator[Case]:
    for gemm in gemms:
        if not all(math.prod(shape) for shape, _ in gemm.operands):
            continue
        own = replace(setting, dtype=DTYPES.get(gemm.dtype, setting.dtype))
        if gemm.dtype == "float8_e4m3fn":
            yield _in_fp8(gemm, own)
            continue
        own.require_room(math.prod(gemm.operands[0][0][:-1]) * gemm.operands[1][0][-1])
        a, b = (
            own.random(*shape[:-2], shape[-1], shape[-2]).mT if by_columns else own.random(*shape)
            for shape, by_columns in gemm.operands
        )
        if gemm.groups:
            case = _grouped(gemm.name, gemm.step, a, b, gemm.groups, own)
        else:
            ways = {OURS: products.mm if a.ndim == 2 else torch.bmm, REFERENCE: torch.matmul}
            runs = {label: without_gradients(partial(way, a, b)) for label, way in ways.items()}
            if a.ndim == 2 and setting.ours().overrides("linear"):
                runs[OURS] = without_gradients(partial(setting.ours().linear, a, b.T))
            case = Case(gemm.name, runs, own.dtype, flops=2 * a.numel() * b.shape[-1])
        if gemm.dtype and gemm.dtype not in DTYPES:
            case.notes.append(f"Products in {brief(gemm.dtype)} were run in {own.dtype}.")
        yield case
