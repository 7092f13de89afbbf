"""What every op owes to torch: a true schema and fake, tracing, and no assumed device."""

import inspect
import os
import subprocess
import sys

import pytest
import torch
from torch.utils._pytree import tree_map_only

from dsv3_kernels import ops, twins
from dsv3_kernels.gemm.tiles import GENERAL
from tests.kernels.helpers import DEVICE, Calls, assert_near, layer_inputs, outcome, randn

DIFFERENTIABLE = {"route", "gather", "combine", "rms_norm", "swiglu", "rotate", "attention"}
BY_NODES = {"grouped_mm", "grouped_mm_pair", "expert_up", "expert_down_grad", "weight_grad"}
OTHERS = {"sort_count", "sort_place", "combine_with_sums", "weight_grad_add"}
OTHERS |= {"route_grad", "combine_grad", "rms_norm_grad", "swiglu_grad"}
OTHERS |= {"attention_query_grad", "attention_key_grad", "attention_viewers"}


def moved(m, x, router):
    weights, ids = m.route(x @ router, None, top_k=2, n_group=2, topk_group=1)
    order = m.sort(ids, 4)
    return m.combine(m.gather(x, order).sin(), order, weights)


def everything(m, x, router, gate, up, down, sinks=(None, None, None)):
    x = m.rms_norm(moved(m, x, router), router[:, 0], 1e-6)
    angles = x.new_ones(1, x.shape[0], 2)
    q = m.rotate(x[None, :, None], angles.cos(), angles.sin(), True)
    first_keys = (torch.arange(x.shape[0], dtype=torch.int32, device=x.device) // 4 * 4)[None]
    x = m.attention(q, q[..., :12], x[None, :, 12:], q, 0.3, first_keys)[0, :, 0]
    weights, ids = m.route(x @ router, None, top_k=2)
    x = m.experts(x, weights, ids, gate, up, down, sinks=sinks)
    rows = m.grouped_mm(x, gate, m.sort(ids[:, :1], 4).offsets)
    return m.swiglu(rows, rows.cos())


def inputs_for(tokens=6):
    _, (x, _, *w) = layer_inputs(tokens, 16, 8, 4, 2)
    return [x, randn(16, 4), *w]


@pytest.fixture(scope="module")
def calls():
    torch.manual_seed(0)
    inputs = [x.requires_grad_() for x in inputs_for()]
    with Calls() as seen:
        sinks = lambda add: add(torch.zeros_like(inputs[2])), None, None
        everything(ops, *inputs, sinks).sum().backward()
    return {op.name().removeprefix("dsv3::"): (op, args) for op, args in seen.calls}


@pytest.mark.parametrize("name", sorted(DIFFERENTIABLE | BY_NODES | OTHERS))
def test_opcheck(calls, name):
    op, args = calls[name]
    args = tree_map_only(torch.Tensor, torch.Tensor.detach, args)
    if name in DIFFERENTIABLE:
        args[0].requires_grad_()
    assert set(torch.library.opcheck(op, args).values()) == {"SUCCESS"}


@pytest.mark.parametrize(("module", "function"), [(ops, everything), (twins, moved)])
def test_compiles_without_a_graph_break_for_any_token_count(module, function):
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="aot_eager")
    for tokens, stance in (7, "default"), (11, "fail_on_recompile"):
        inputs = inputs_for(tokens)[: 5 if function is everything else 2]
        want, upstream = outcome(function, twins, inputs)
        with torch.compiler.set_stance(stance):
            got, _ = outcome(compiled, module, inputs, upstream)
        for ours, theirs in zip(got, want, strict=True):
            assert_near(ours, theirs, torch.float32)


@pytest.mark.parametrize(("module", "function", "count"), [(ops, everything, 5), (twins, moved, 2)])
def test_no_default_device_is_assumed_and_no_value_is_read(module, function, count):
    inputs = [x.requires_grad_() for x in inputs_for()[:count]]
    with torch.device("meta"):
        function(module, *inputs).sum().backward()
    assert all(x.grad.device.type == DEVICE and x.grad.isfinite().all() for x in inputs)
    blanks = [x.detach().to("meta").requires_grad_() for x in inputs]
    function(module, *blanks).sum().backward()
    assert [x.grad.shape for x in blanks] == [x.shape for x in inputs]


def test_each_kernel_has_a_twin_with_its_signature():
    for name in twins.__all__:
        if inspect.isfunction(twin := getattr(twins, name)):
            assert inspect.signature(getattr(ops, name)) == inspect.signature(twin), name


def test_tf32_follows_torchs_setting():
    assert GENERAL[0].options()["PRECISION"] == "ieee"
    torch.set_float32_matmul_precision("high")
    try:
        assert GENERAL[0].options()["PRECISION"] == "tf32"
    finally:
        torch.set_float32_matmul_precision("highest")


def test_twins_need_no_triton_and_a_cpu_tensor_is_told_of_the_interpreter():
    script = """
import sys, torch
sys.modules["triton"] = None
import dsv3_kernels.twins
del sys.modules["triton"]
from dsv3_kernels import ops, route
assert not ops.supports("cpu")
route(torch.ones(1, 2), None, top_k=1)
"""
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run([sys.executable, "-c", script], env=env, capture_output=True, text=True)
    assert "set TRITON_INTERPRET=1" in result.stderr.splitlines()[-1]
