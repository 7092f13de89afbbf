"""An op skips the dispatcher only where that can't be told."""

import pytest
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.testing._internal.two_tensor import TwoTensor

from dsv3_kernels.target import custom_op


@custom_op("test_bytes")
def read_bytes(x: Tensor) -> Tensor:
    """Reads the storage, as a kernel does."""
    if x.untyped_storage().device.type == "meta":
        return x.new_empty(x.shape)
    return torch.empty(0).set_(x.untyped_storage(), 0, x.shape, x.stride()).clone()


@custom_op("test_touch", mutates=("buffer",))
def touch(scale: float, buffer: Tensor) -> None:
    assert type(scale) is float


def test_plain_tensors_skip_the_dispatcher(monkeypatch):
    monkeypatch.setattr(read_bytes, "_opoverload", None)
    for mode in torch.no_grad, torch.inference_mode:
        with mode():
            assert read_bytes(torch.nn.Parameter(torch.ones(2))).tolist() == [1, 1]


def test_a_function_mode_sees_the_op():
    seen = []

    class Mode(TorchFunctionMode):
        def __torch_function__(self, func, types, args=(), kwargs=None):
            seen.append(func)
            return func(*args, **kwargs or {})

    x = torch.ones(2)
    with Mode():
        read_bytes(x)
    assert seen == [torch.ops.dsv3.test_bytes.default]


def test_the_profiler_sees_the_op():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        read_bytes(torch.ones(2))
    assert "dsv3::test_bytes" in [event.name for event in profile.events()]


@pytest.mark.parametrize("strict", [False, True])
def test_export_keeps_the_op(strict):
    class Module(torch.nn.Module):
        def forward(self, x):
            return read_bytes(x)

    graph = torch.export.export(Module(), (torch.ones(2),), strict=strict).graph
    assert torch.ops.dsv3.test_bytes.default in [node.target for node in graph.nodes]


def test_tensors_whose_storage_is_not_their_value_are_written_out():
    x = torch.tensor([[1.0, 2.0], [3.0, 4.0]])
    assert torch.equal(read_bytes(x._neg_view()), -x)
    assert torch.equal(read_bytes(torch._efficientzerotensor(2)), torch.zeros(2))
    assert torch.equal(read_bytes(TwoTensor(x, 2 * x)).b, 2 * x)
    assert torch.equal(torch.func.functionalize(read_bytes)(x), x)


def test_an_op_without_a_backward_refuses_one():
    with pytest.raises(RuntimeError, match="no autograd formula"):
        read_bytes(torch.ones(2, requires_grad=True)).sum().backward()


@pytest.mark.parametrize("scale", [2, torch.tensor(2.0)])
def test_a_number_of_another_type_is_converted(scale):
    assert touch(scale, torch.ones(2)) is None


def test_autograd_learns_of_a_mutation():
    x = torch.ones(2, requires_grad=True)
    y = x * (factor := torch.ones(2))
    touch(1.0, factor)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()
