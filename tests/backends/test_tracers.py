"""A traced graph, given other inputs than it was traced with, has the function's own gradients."""

from dataclasses import replace
from importlib import import_module

import pytest
import torch
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx

from dsv3 import DeepseekV3, Trainer
from dsv3.backends import get_backend, products
from dsv3.fp8.backend import Fp8Backend
from tests.checkpoint.folders import SMALL

pytestmark = pytest.mark.filterwarnings("ignore::torch.jit.TracerWarning", "ignore:.*deprecated")
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG = replace(SMALL, num_hidden_layers=2, first_k_dense_replace=1, num_nextn_predict_layers=0)
TRACERS = {
    "export": lambda module, inputs: torch.export.export(module, inputs).module(),
    "strict": lambda module, inputs: torch.export.export(module, inputs, strict=True).module(),
    "make_fx": lambda module, inputs: make_fx(module)(*inputs),
    "jit": lambda module, inputs: torch.jit.trace(module, inputs, check_trace=False),
}
SEEN = torch.zeros(1, 9, dtype=torch.int64, device=DEVICE)  # One token, so few experts.
OTHER = torch.arange(1, 10, device=DEVICE)[None]


def model_on(backend):
    if backend == "triton":
        pytest.importorskip("triton")
    return DeepseekV3(CONFIG, backend, seed=0).to(DEVICE)


def traced(tracer, module, inputs, grad=True):
    with torch.set_grad_enabled(grad):
        return TRACERS[tracer](module, inputs)


def with_gradients(function, inputs, leaves):
    out = function(*inputs)
    upstream = torch.linspace(-1, 1, out.numel(), device=DEVICE).view(out.shape)
    return out, *torch.autograd.grad(out, leaves, upstream.type_as(out))


def assert_same(ours, exact):
    for got, wanted in zip(ours, exact, strict=True):
        assert (got - wanted).abs().max() <= 1e-4 * wanted.abs().max()


def model_cases():
    quick = {("torch", "export"), ("triton", "export"), ("torch", "jit"), ("eager", "make_fx")}
    for backend in "eager", "torch", "triton":
        for tracer in TRACERS:
            for grad in True, False:
                marks = () if (backend, tracer) in quick and grad else pytest.mark.slow
                yield pytest.param(backend, tracer, grad, marks=marks)


@pytest.mark.parametrize(("backend", "tracer", "grad"), list(model_cases()))
def test_a_traced_model_has_the_models_gradients(backend, tracer, grad):
    model, reference = model_on(backend), model_on("eager")
    graph = traced(tracer, model, (SEEN,), grad)
    assert_same(
        with_gradients(graph, [OTHER], list(model.parameters())),
        with_gradients(reference, [OTHER], list(reference.parameters())),
    )


@pytest.mark.slow
def test_a_traced_backward_pass_holds_for_other_tokens():
    model = model_on("torch")

    def step(tokens):
        return with_gradients(model, [tokens], list(model.parameters()))

    assert_same(make_fx(step)(SEEN)(OTHER), step(OTHER))


def test_a_trainers_buffers_take_no_gradient_from_a_traced_model():
    model, reference = model_on("torch"), model_on("eager")
    Trainer(model)
    assert_same(
        with_gradients(traced("jit", model, (SEEN,)), [OTHER], list(model.parameters())),
        with_gradients(reference, [OTHER], list(reference.parameters())),
    )


class Call(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        out = self.function(*inputs)
        return out[0] if isinstance(out, tuple) else out


def operands(name, seed):
    generator = torch.Generator().manual_seed(seed)

    def floats(*shapes):
        return [torch.randn(shape, generator=generator).to(DEVICE) for shape in shapes]

    def ints(*values):
        return torch.tensor(values[seed], dtype=torch.int32, device=DEVICE)

    ids = ints([[0, 1], [1, 0], [0, 1]], [[2, -1], [1, 2], [-1, -1]])
    inputs = {
        "grouped_mm": [*floats((6, 8), (3, 4, 8)), ints([6, 6, 6], [1, 1, 5])],
        "experts": [*floats((3, 8), (3, 2)), ids, *floats((3, 4, 8), (3, 4, 8), (3, 8, 4))],
        "attention": floats((1, 3, 2, 6), (1, 5, 2, 4), (1, 5, 2), (1, 5, 2, 4)),
        "route": floats((160, 8), (8,)),
    }[name]
    learned = inputs[:1] if name == "route" else [t for t in inputs if t.is_floating_point()]
    return tuple(inputs), [t.requires_grad_() for t in learned]


@pytest.mark.parametrize("tracer", TRACERS)
@pytest.mark.parametrize("name", ["grouped_mm", "experts", "attention", "route"])
@pytest.mark.parametrize("module", ["ops", "twins"])
def test_a_traced_operation_has_its_gradients(module, name, tracer):
    if module == "ops":
        pytest.importorskip("triton")
    options = {"top_k": 2, "n_group": 2} if name == "route" else {}
    ours, twin = (getattr(import_module(f"dsv3_kernels.{m}"), name) for m in (module, "twins"))
    graph = traced(tracer, Call(lambda *x: ours(*x, **options)), operands(name, 0)[0])
    other = operands(name, 1)
    exact = with_gradients(Call(lambda *x: twin(*x, **options)), *other)
    assert_same(with_gradients(graph, *other), exact)


def test_skipped_pairs_stay_out_of_the_gradients_of_traced_experts():
    graph = traced("make_fx", Call(get_backend("torch").experts), operands("experts", 0)[0])
    other = operands("experts", 1)
    exact = with_gradients(get_backend("eager").experts, *other)
    assert_same(with_gradients(graph, *other), exact)


@pytest.mark.parametrize("grad", [True, False])
@pytest.mark.parametrize("tracer", ["export", "strict", "make_fx"])
@pytest.mark.parametrize("name", ["linear", "experts"])
def test_a_traced_fp8_layer_runs_and_refuses_backward(name, tracer, grad):
    def inputs(seed):
        x, *rest = operands("experts", seed)[0]
        return (x, *rest) if name == "experts" else (x, rest[2][0].detach())

    backend, seen = Fp8Backend(get_backend("torch")), inputs(0)
    layer = Call(lambda *x: getattr(backend, name)(*x))
    layer(*seen)  # A linear notes the FP8 rows of its input, which must not get into the graph.
    out = traced(tracer, layer, seen, grad)(*inputs(1))
    assert_same([out], [layer(*inputs(1))])
    with pytest.raises(RuntimeError, match="no gradient through FP8"):
        out.sum().backward()


def test_the_forward_mode_derivative_survives_onednn(monkeypatch):
    monkeypatch.setattr(products, "ONEDNN_IS_FASTER", True)
    monkeypatch.setattr(products, "AMD", True)
    x, weight = torch.randn(2, 128, 128)
    with torch.no_grad():
        _, tangent = torch.func.jvp(lambda x: get_backend("torch").linear(x, weight), (x,), (x,))
    assert_same([tangent], [x @ weight.T])


@pytest.mark.parametrize("fp8", [False, True])
def test_experts_refuse_a_forward_mode_derivative_in_their_weights(fp8):
    pytest.importorskip("triton")
    backend = Fp8Backend(get_backend("torch")) if fp8 else get_backend("triton")
    *rest, down = (t.detach() for t in operands("experts", 0)[0])
    with torch.no_grad(), forward_ad.dual_level(), pytest.raises(ValueError, match="forward-mode"):
        backend.experts(*rest, forward_ad.make_dual(down, down))
