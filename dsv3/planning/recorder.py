"""Noting each linear and collective of any module, as it runs."""

import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from functools import partial
from itertools import takewhile
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from torch import Tensor, nn

from dsv3.parallel.layout import Layout, overlaps
from dsv3.parallel.mesh import HOPS
from dsv3.parallel.state import parallel_of
from dsv3.planning.attention_rows import noting_attention
from dsv3.planning.collectives import Collective, collective_of
from dsv3.planning.products import FP8_PREFIXES, Product, attention_flops, products_of
from dsv3.planning.report import Report, describe_rank, dtype_name
from dsv3.planning.sites import Site, Sites, called_by_fsdp
from dsv3.planning.values import tensors_in
from dsv3.planning.watcher import Watcher
from dsv3.planning.weights import EXPERTS, Weight, Weights
from dsv3.torch_private import local, op_name
from dsv3_kernels.twins.alike import repeats

COPIES = {"aten::_to_copy", "aten::clone", "aten::constant_pad_nd"}
COPIES |= {prefix + name for prefix in FP8_PREFIXES for name in ("blocks", "dequantize")}


@contextmanager
def record(model: nn.Module) -> Iterator[Report]:
    """Note the linears and collectives of what `model` does inside, in forward and backward.

        with dsv3.record(model) as report:
            model(tokens).sum().backward()
        print(report)  # Or: report.linears, report.collectives, report.to_dict()

    A linear is any matrix product with one of the model's weights.
    """
    with Recorder(model).recording() as report:
        yield report


class Linear(NamedTuple):
    """A product of forward, kept so that those of backward can be told apart."""

    weight: Weight
    mnk: tuple[int, int, int]
    leading: tuple[int, ...]  # The dimensions that the matmul saw as one.


class Recorder(Watcher):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model, self.sites, self.weights = model, Sites(model), Weights(model)
        self.report = describe_rank(model)
        self.labels: dict[str, Any] = {}  # Added to each row.
        self.paused = False
        self.layout = parallel_of(model).layout if hasattr(model, "parallel") else Layout()
        self.first_micro_batch = 0  # The one that rows call 0, under `overlap`.
        self.flops = 0  # So far.
        # By the storage of its output, each collective in flight, and the FLOPs when it began.
        self.in_flight: WeakKeyDictionary[Any, tuple[dict[str, Any], int]] = WeakKeyDictionary()

    @contextmanager
    def recording(self) -> Iterator[Report]:
        with ExitStack() as stack:
            stack.enter_context(self.sites.following())
            stack.enter_context(noting_attention(self))
            for name, module in self.model.named_modules():
                self.weights.add(name, module)
                stack.enter_context(module.register_forward_pre_hook(partial(self._enter, name)))
            with self:
                yield self.report
        for row, began in self.in_flight.values():  # Waited for, though nothing has read them.
            row["overlapped_flops"] = self.flops - began
        self.in_flight.clear()

    def _enter(self, name: str, module: nn.Module, args: tuple) -> None:
        self.weights.add(name, module)
        if isinstance(module, nn.Linear) and args:
            self.sites.stack[-1].notes["input"] = _operand(local(args[0]))

    @property
    def in_use(self) -> Report:
        return Report() if self.paused else self.report

    def labels_at(self, site: Site) -> dict[str, Any]:
        if not overlaps(self.layout) or site.call.micro_batch is None:
            return self.labels
        return self.labels | {"micro_batch": site.call.micro_batch - self.first_micro_batch}

    def saw(self, op: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        if op.is_view:
            return
        name, site = op_name(op), self.sites.current()
        for tensor in tensors_in(*args) if self.in_flight else ():
            if waited := self.in_flight.pop(tensor.untyped_storage(), None):
                waited[0]["overlapped_flops"] = self.flops - waited[1]
        labels, report = self.labels_at(site), self.in_use
        if name in COPIES and (weight := self.weights.find(args[0])):
            self.weights.alias(tensors_in(result)[0], weight)
        attention = attention_flops(op, args, kwargs)
        for product in products_of(op, args, result):
            if row := self._linear(product, site):
                report.linears.append(row | {"op": name} | labels)
                self.flops += product.flops
            elif site.phase == "step":
                report.optimizer_flops += product.flops
            else:
                attention += round(product.flops * repeats())
        self.flops += attention
        report.attention_flops += attention * report.counts(labels)
        if collective := collective_of(op, args, kwargs, result):
            module, phase = site.call.name, site.phase
            if name.startswith("c10d::") and (names := self.weights.held_in(collective.tensor)):
                module, phase = _common_module(names), "step"  # A bucket of ZeRO 0 or 1.
                labels = self.labels
            row = {"op": collective.op, "module": module, "pass": phase}
            report.collectives.append(row := row | self._collective(collective) | labels)
            # FSDP's gathers block a stream of their own.
            if not collective.blocking or (collective.op == "all_gather" and called_by_fsdp()):
                self.in_flight[collective.output.untyped_storage()] = row, self.flops

    def _collective(self, collective: Collective) -> dict[str, Any]:
        hop = collective.group.group_desc if collective.group.group_desc in HOPS else None
        row = {"mesh_dim": self._mesh_dim("ep_etp" if hop else collective.group.group_desc)}
        return (row | {"hop": hop} if hop else row) | {
            "bytes": collective.bytes,
            "dtype": dtype_name(collective.tensor),
            **collective.details,
            "bytes_between_nodes": collective.between_nodes(self.layout.gpus_per_node),
            "overlapped_flops": 0,
        }

    def _mesh_dim(self, group: str) -> str:
        """Of a joint dimension, such as ep_etp, the parts that have more than one rank."""
        name = group.removeprefix("mesh_").replace("default_pg", "world")
        mesh = self.report.mesh
        if all(part in mesh for part in name.split("_")):
            return "_".join(part for part in name.split("_") if mesh[part]["size"] > 1)
        return name

    def _linear(self, product: Product, site: Site) -> dict[str, Any] | None:
        gemm = {key: _operand(getattr(product, key)) for key in ("a", "b", "out")}
        for key, index in ("a", product.a_index), ("b", product.b_index):
            if index is not None:
                gemm[key]["gathered"] = len(index)
        notes, (m, n, k) = site.call.notes, product.mnk
        a, b, out = gemm.values()
        weight = self.weights.find(product.b)
        if product.a_scales is not None and product.b_scales is not None:
            a["scales"] = _operand(product.a_scales) | {"tile": [1, 128]}
            b["scales"] = _operand(product.b_scales) | {"tile": [128, 128 if weight else 1]}
        if not weight and (weight := self.weights.find(product.a)):  # As in W @ x.
            a, b, out, m, n = _turned(b), _turned(a), _turned(out), n, m

        if weight and site.phase != "backward":
            x = a | notes["input"] | {"dtype": a["dtype"]} if "input" in notes else a
            x = x if math.prod(x["size"]) == product.batch * m * k else a
            if product.batch > 1 and x is not a:  # torch gave each sequence the same weight.
                m, b = m * product.batch, _last_two(b)
            elif product.batch > 1:  # The batch is what the ranks divide: heads.
                splits = (s._replace(dim=EXPERTS, whole=0) for s in weight.splits if s.dim)
                weight = replace(weight, splits=tuple(splits))
            leading = tuple(x["size"][:-1]) if x is not a else ()
            linear = notes[weight.name] = Linear(weight, (m, n, k), leading)
            notes.setdefault("awaiting", []).append(linear)
            kind, operands = "forward", {"input": x, "weight": _turned(b), "output": out}
        elif weight:
            linear = notes.get(weight.name) or Linear(weight, (m, k, n), ())
            kind, operands = "dgrad", {"grad_output": a, "weight": b, "grad_input": out}
        elif site.phase == "backward" and (found := _awaited(notes.get("awaiting", []), m, n, k)):
            linear = found
            if linear.mnk != (k, m, n):
                a, b, out, m, n = _turned(b), _turned(a), _turned(out), n, m
            kind, operands = "wgrad", {"grad_output": _turned(a), "input": b, "grad_weight": out}
        else:
            return None

        for role, operand in operands.items():
            if "weight" not in role:
                operand = _unflattened(operand, linear.leading)
            operands[role] = operand | linear.weight.placed(role, operand["size"])
        row = {"name": linear.weight.name, "pass": kind, "m": m, "n": n, "k": k}
        row |= {"flops": product.flops, "operands": operands, "gemm": gemm}
        if product.offsets is not None:
            ends = product.offsets.tolist()
            row["group_sizes"] = [end - start for start, end in zip([0, *ends], ends, strict=False)]
        elif product.batch > 1 and not linear.leading:
            row["batch"] = product.batch
        return row | {"recomputed": True} if site.phase == "recompute" else row


def _awaited(linears: list[Linear], m: int, n: int, k: int) -> Linear | None:
    """No weight is in this product: it is the gradient of the call's last linear of its shape."""
    for shape in (k, m, n), (k, n, m):
        for position in reversed(range(len(linears))):
            if linears[position].mnk == shape:
                return linears.pop(position)
    return None


def _operand(tensor: Tensor) -> dict[str, Any]:
    return {
        "size": list(tensor.shape),
        "stride": list(tensor.stride()),
        "dtype": dtype_name(tensor),
    }


def _turned(operand: dict[str, Any]) -> dict[str, Any]:
    keys = operand.keys() & {"size", "stride", "tile"}
    turned: dict[str, Any] = {key: [*operand[key][:-2], *operand[key][:-3:-1]] for key in keys}
    return (
        operand | turned | ({"scales": _turned(operand["scales"])} if "scales" in operand else {})
    )


def _last_two(operand: dict[str, Any]) -> dict[str, Any]:
    return operand | {key: operand[key][-2:] for key in ("size", "stride")}


def _unflattened(operand: dict[str, Any], leading: tuple[int, ...]) -> dict[str, Any]:
    if len(operand["size"]) != 2 or not leading:
        return operand
    strides = list(operand["stride"])
    for size in leading[:0:-1]:
        strides.insert(0, strides[0] * size)
    return operand | {"size": [*leading, operand["size"][1]], "stride": strides}


def _common_module(names: set[str]) -> str:
    columns = zip(*(name.split(".")[:-1] for name in names), strict=False)
    return ".".join(same[0] for same in takewhile(lambda parts: len(set(parts)) == 1, columns))
