"""The FP8 quantisers, GEMMs and expert layer, beside their twins and the work without FP8."""

from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsv3.backends import get_backend, products
from dsv3.fp8.backend import Fp8Backend
from dsv3_kernels.twins import fp8 as twins
from dsv3_tools.benchmarks.cases import (
    OURS,
    REFERENCE,
    WITHOUT_FP8,
    Case,
    Setting,
    with_gradients,
    without_gradients,
)
from dsv3_tools.benchmarks.models import one_layer


def everything(setting: Setting) -> Iterator[Case]:
    for suite in quantizers, gemms, expert_layer:
        yield from suite(setting)


def _ops(setting: Setting) -> dict[str, Any]:
    return {OURS: get_backend(setting.backend).fp8, REFERENCE: twins}


def quantizers(setting: Setting) -> Iterator[Case]:
    x = setting.random(setting.tokens, setting.config.hidden_size)

    def bits(quantize: Any, tile: tuple[int, int]) -> list[Tensor]:
        values, scales = quantize(x, tile, power_of_two=True)
        return [values.view(torch.uint8), scales]

    ways = {name: ops.quantize_fp8 for name, ops in _ops(setting).items()}
    ways |= setting.peers_of("quantize_fp8")
    for tile in (1, 128), (128, 1), (128, 128):
        runs: dict[str, Any] = {name: partial(bits, way, tile) for name, way in ways.items()}
        name = "quantise {}×{} in tiles of {}×{}".format(*x.shape, *tile)
        yield Case(name, runs, setting.dtype, bytes=x.nbytes + x.numel(), limit=0)


def gemms(setting: Setting) -> Iterator[Case]:
    c = setting.one_rank()
    experts, rows = c.n_routed_experts, setting.tokens * c.num_experts_per_tok
    n, k = c.moe_intermediate_size, c.hidden_size
    for routing in setting.routings:
        sizes = setting.choices(routing, experts).flatten().bincount(minlength=experts).tolist()
        # The input gradient of each projection is the other's forward, on a transposed copy.
        for name, shape in ("up forward, down dgrad", (n, k)), ("down forward, up dgrad", (k, n)):
            label = f"{routing}, {experts} experts, {rows}×{shape[0]}×{shape[1]}"
            yield product(f"{name}, {label}", rows, *shape, sizes, setting)
            yield weight_grad(f"{name.split()[0]} wgrad, {label}", rows, *shape, sizes, setting)
    dense = setting.tokens, c.intermediate_size, k
    yield product("dense forward, {}×{}×{}".format(*dense), *dense, [], setting)
    yield weight_grad("dense wgrad, {}×{}×{}".format(*dense), *dense, [], setting)


def product(name: str, m: int, n: int, k: int, sizes: list[int], setting: Setting) -> Case:
    x, w = setting.random(m, k), setting.random(*[len(sizes)] * bool(sizes), n, k)
    ours, offsets = _ops(setting)[OURS], _offsets(sizes, x)
    operands = *ours.rows(x, True), *ours.blocks(w, True), offsets, None, x.dtype
    case = _gemm(name, "mm", operands, (x, w.mT, offsets), setting)
    for label, peer in setting.peers_of("grouped_mm_fp8").items():
        call = partial(peer, operands[:2], operands[2:4], offsets, out_dtype=x.dtype)
        case.runs[label] = without_gradients(call)
    return case


def weight_grad(name: str, m: int, n: int, k: int, sizes: list[int], setting: Setting) -> Case:
    grad, x = setting.random(m, n), setting.random(m, k)
    ours, offsets = _ops(setting)[OURS], _offsets(sizes, x)
    columns = [t for each in (grad, x) for t in ours.columns(each, None, offsets, None, True)]
    return _gemm(
        name, "weight_grad", (*columns, offsets, m, x.dtype), (grad.T, x, offsets), setting
    )


def _offsets(sizes: list[int], like: Tensor) -> Tensor | None:
    return torch.tensor(sizes, device=like.device).cumsum(0).int() if sizes else None


def _gemm(name: str, op: str, operands: tuple, wide: tuple, setting: Setting) -> Case:
    ways: dict[str, Callable[[], Tensor]] = {
        label: partial(getattr(ops, op), *operands) for label, ops in _ops(setting).items()
    }
    a, b, offsets = wide
    ways[WITHOUT_FP8] = partial(products.mm, a, b)
    if offsets is not None:
        ways[WITHOUT_FP8] = partial(products.grouped_mm, *wide)
    runs = {label: without_gradients(way) for label, way in ways.items()}
    # Within 128 of K, tensor cores sum with less than float32's precision.
    return Case(name, runs, setting.dtype, 2 * a.numel() * b.shape[-1], limit=5e-3)


def expert_layer(setting: Setting) -> Iterator[Case]:
    """As within a training step: the weights have been quantised, and all else is yet to be."""
    model = one_layer(setting)
    c, stacks = model.config, list(model.get_submodule("model.layers.0.mlp.experts").parameters())
    x, grad = (setting.random(setting.tokens, c.hidden_size) for _ in range(2))
    weights = torch.rand(len(x), c.num_experts_per_tok, device=x.device)
    inputs = [x.requires_grad_(), weights.requires_grad_(), *stacks]
    ours, twin = (Fp8Backend(get_backend(name)) for name in (setting.backend, "eager"))
    ours.copies = twin.copies = [ours.copy_of(stack.detach()) for stack in stacks]
    ours.sources = twin.sources = list(stacks)
    flops = 6 * weights.numel() * c.hidden_size * c.moe_intermediate_size
    for routing in setting.routings:
        ids = setting.choices(routing, c.n_routed_experts)
        label = f"{routing}, {len(x)} tokens, {c.n_routed_experts} experts"
        calls = {
            name: partial(backend.experts, x, weights, ids, stacks[0], stacks[1], stacks[2])
            for name, backend in ((OURS, ours), (REFERENCE, twin), (WITHOUT_FP8, ours.plain))
        }
        forward = {name: without_gradients(call) for name, call in calls.items()}
        both = {name: with_gradients(call, inputs, grad) for name, call in calls.items()}
        yield Case(f"layer forward, {label}", forward, x.dtype, flops, limit=5e-2)
        yield Case(f"layer forward and backward, {label}", both, x.dtype, 3 * flops, limit=5e-2)
