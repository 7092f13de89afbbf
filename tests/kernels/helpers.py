from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from dsv3_kernels import ops, twins
from dsv3_kernels.conformance import OPERATIONS
from dsv3_kernels.conformance.checking import check
from dsv3_kernels.conformance.strides import bits
from dsv3_kernels.contracts import FLOATS
from dsv3_kernels.fp8 import layers
from dsv3_kernels.fp8 import ops as fp8
from dsv3_kernels.target import Gpu, Target, pinned

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
# The largest error allowed, as a share of the largest value: a few roundings of each type.
TOLERANCES = {torch.float64: 1e-13, torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
every_dtype = pytest.mark.parametrize(
    "dtype", [torch.float32, torch.float16, torch.bfloat16], ids=["f32", "f16", "bf16"]
)


def randn(*size, dtype=torch.float32):
    return torch.randn(size, device=DEVICE).to(dtype)


def ends(sizes):
    return torch.tensor(sizes, device=DEVICE).cumsum(0).int()


def assert_near(got, want, dtype):
    assert got.shape == want.shape
    bound = TOLERANCES[dtype] * want.abs().max().item() if want.numel() else 0
    torch.testing.assert_close(got.to(want.dtype), want, rtol=0, atol=bound)


def outcome(function, module, inputs, upstream=None):
    """The result and every gradient, under a random, strided upstream gradient."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    y = function(module, *leaves)
    if upstream is None:
        upstream = randn(*y.shape, 2, dtype=y.dtype)[..., 0]
    return (y, *torch.autograd.grad(y, leaves, upstream.to(y.dtype))), upstream


def assert_matches_twin(function, *inputs):
    """function(module, *inputs) agrees between the kernels and their twins in a wider type."""
    got, upstream = outcome(function, ops, inputs)
    wide = torch.float64 if sum(x.numel() for x in inputs) < 2**26 else torch.float32
    want, _ = outcome(function, twins, [x.to(wide) for x in inputs], upstream)
    for ours, theirs in zip(got, want, strict=True):
        assert_near(ours, theirs, inputs[0].dtype)
    return got


def case_of(operation, name, dtype=torch.bfloat16):
    """One of the cases of `dsv3 conform`."""
    return next(case for case in OPERATIONS[operation].all(dtype) if case.name == name)


def every_case(*operations, real=False):
    """The cases of `dsv3 conform`, which take turns in the dtypes; or the models' own shapes."""
    pairs = []
    for operation in operations:
        kind = OPERATIONS[operation]
        typed = [{case.name: case for case in kind.all(dtype)} for dtype in FLOATS]
        names = dict.fromkeys(name for cases in typed for name in cases)
        choices = ([cases[name] for cases in typed if name in cases] for name in names)
        found = [cases[turn % len(cases)] for turn, cases in enumerate(choices)]
        found = [case.but(dtype=torch.bfloat16) for case in kind.real()] if real else found
        pairs += [pytest.param(operation, case, id=f"{operation}: {case.name}") for case in found]
    return pytest.mark.parametrize(("operation", "case"), pairs)


def assert_conforms(operation, case, module=ops):
    return check(getattr(module, operation), case, DEVICE)


def assert_repeats_its_bits(run, times=300):
    """run() gives the same tensors each time. The device counts, so the host waits only once."""
    with poisoned():  # Or a store that is lost would leave the last run's right value in place.
        first = [bits(x).clone() for x in run()]
        changed = torch.zeros(len(first), dtype=torch.int64, device=DEVICE)
        for _ in range(times):
            changed += torch.stack(
                [(bits(x) != y).any() for x, y in zip(run(), first, strict=True)]
            )
    assert not changed.any(), f"in {times} runs, each result changed {changed.tolist()} times"


@contextmanager
def tiles_of(arch, choice=0):
    """Interpret a GPU's own blocks and tiles, or on a real GPU force one of its choices."""

    def choose(self, key, choices, trial):
        return choices[choice % len(choices)]

    with ExitStack() as stack:
        for kind in (Target, Gpu):
            stack.enter_context(patch.object(kind, "choose", choose))
        if DEVICE == "cpu":
            stack.enter_context(pinned(Target(arch, block=Gpu.block)))
        yield


@contextmanager
def poisoned():
    """Fill new tensors with NaN, or the largest integer, so that stale memory shows."""

    def new_empty(self, *size, **options):
        x = torch._C.TensorBase.new_empty(self, *size, **options)
        return x.fill_(torch.nan if x.is_floating_point() else torch.iinfo(x.dtype).max)

    with patch.object(torch.Tensor, "new_empty", new_empty):
        yield


class Calls(TorchDispatchMode):
    """Records every op that would launch a kernel, with its arguments."""

    def __init__(self):
        super().__init__()
        self.calls = []

    @property
    def names(self):
        return [op.name().split("::")[1].split(".")[0] for op, _ in self.calls]

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if not (op.is_view or "empty" in op.name()):
            self.calls.append((op, args))
        return op(*args, **kwargs or {})


def layer_inputs(tokens, hidden, width, experts, top_k, dtype=torch.float32, skip=0.0):
    """ids, and the five differentiable inputs of `experts`."""
    ids = torch.rand(tokens, experts, device=DEVICE).argsort(-1)[:, :top_k]
    ids = ids.where(torch.rand(tokens, top_k, device=DEVICE) >= skip, -1)
    gate, up = (randn(experts, width, hidden, dtype=dtype) / hidden**0.5 for _ in range(2))
    down = randn(experts, hidden, width, dtype=dtype) / width**0.5
    return ids, (randn(tokens, hidden, dtype=dtype), randn(tokens, top_k), gate, up, down)


def layer(ids, **options):
    return lambda module, x, weights, *w: module.experts(x, weights, ids, *w, **options)


def sunk_gradients(ids, inputs):
    """Float32 buffers of ones, after the expert layer has added its weights' gradients to them."""
    x, buffers = inputs[0], [torch.ones_like(w, dtype=torch.float32) for w in inputs[2:]]
    sinks = [lambda add, buffer=buffer: add(buffer) for buffer in buffers]
    layer(ids, sinks=sinks)(ops, x.detach().requires_grad_(), *inputs[1:]).backward(x)
    return buffers


def fp8_layer(ids, inputs, sunk=False):
    """The FP8 expert layer's result and gradients. If `sunk`, the weights' are added to ones."""
    x, weights, *stacks = leaves = [t.detach().requires_grad_() for t in inputs]
    buffers = [torch.ones_like(w, dtype=torch.float32) for w in stacks if sunk]
    sinks = [lambda add, buffer=buffer: add(buffer) for buffer in buffers] or [None] * 3
    held = tuple(
        layers.Weight(*fp8.blocks(w.detach(), True), source=w, sink=sink)
        for w, sink in zip(stacks, sinks, strict=True)
    )
    mover = layers.Mover(ops.combine, lambda x: fp8.rows(x.detach(), True))
    y = layers.experts(fp8, mover, x, weights, ops.sort(ids, len(stacks[0])), None, held)
    y.backward(x.detach())
    return [y, *(t.grad for t in leaves if t.grad is not None), *buffers]
