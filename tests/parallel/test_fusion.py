"""What the fused experts promise, through the model's own modules and the trainer."""

from contextlib import nullcontext
from dataclasses import replace
from unittest import mock

import pytest
import torch

from dsv3 import Config, Layout
from dsv3.backends import get_backend
from dsv3.backends.main_grad import attach_sink
from dsv3.model.moe import MoE
from dsv3.optim import masters
from dsv3.parallel.collectives import AllToAll
from dsv3.parallel.dispatch import AllToAllDispatcher, Route
from dsv3.parallel.mesh import Mesh
from tests.parallel.layouts import trainer_for
from tests.ranks import on_ranks

pytest.importorskip("triton")
from tests.kernels.helpers import Calls

T, D, K, WIDTH = 4096, 7168, 8, 2048


def routed_layer(model="deepseek-v3"):
    """It has no values, so any wait on the host is an error."""
    with torch.device("meta"):
        moe = MoE(replace(Config.load(model), n_shared_experts=0), get_backend("triton"))
        return moe.bfloat16(), torch.empty(1, T, D, dtype=torch.bfloat16, requires_grad=True)


def launches(model):
    moe, x = routed_layer(model)
    with Calls() as forward:
        y, _ = moe(x)
    with Calls() as backward:
        torch.autograd.grad(y, [x, *moe.parameters()], torch.empty_like(y))
    return forward.names, backward.names


def test_launches_stay_within_8_and_10_whatever_the_number_of_experts():
    forward, backward = launches("deepseek-v3")
    assert len(forward) <= 8 and len(backward) <= 10 and (forward, backward) == launches("kimi-k2")


def test_float32_buffers_add_no_launch():
    moe, x = routed_layer()
    for weight in moe.parameters():
        buffer = torch.empty_like(weight, dtype=torch.float32)
        attach_sink(weight, lambda add, buffer=buffer: add(buffer))
    y, _ = moe(x)
    with Calls() as backward:
        torch.autograd.grad(y, x, torch.empty_like(y))
    assert len(backward.names) == 10, backward.names


def test_backward_keeps_little_beyond_the_input_and_the_up_projections():
    (moe, x), kept = routed_layer(), set()
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.add(t.untyped_storage()), id):
        moe(x)
    kept -= {weight.untyped_storage() for weight in moe.parameters()}
    assert 1 <= sum(storage.nbytes() for storage in kept) / (2 * T * D + 4 * T * K * WIDTH) <= 1.1


def test_a_whole_layer_waits_on_the_host_once_under_ep():
    moe, x = routed_layer()
    mesh = Mesh(Layout(dp=1, etp=1), "cpu")
    mesh.axes["ep_etp"] = replace(mesh.alone, ranks=tuple(range(8)))
    moe.dispatch = lambda t: AllToAllDispatcher(t, Route(mesh, 32, moe.gate.backend, fp8=False))
    with (
        mock.patch.object(torch.Tensor, "tolist", return_value=[T // 2] * 24) as wait,
        mock.patch.multiple(AllToAll, launch=lambda _, t: t, settle=lambda _, t: t),
    ):
        moe(x)[0].sum().backward()
    assert wait.call_count == 1 and x.grad.shape == x.shape


def gradients(case, fused):
    """Of four micro-batches in bfloat16, and how many weights' gradients went through a sink."""
    model = {"num_hidden_layers": 4, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
    sink, buffers = masters.BucketedMasters._sink, set()

    def counted(self, buffer, add):
        buffers.add(id(buffer))
        sink(self, buffer, add)

    with (
        mock.patch.object(masters.BucketedMasters, "_sink", counted),
        nullcontext() if fused else mock.patch.object(masters, "attach_sink"),
    ):
        trainer = trainer_for(case | {"model": model, "dtype": "bfloat16", "micro": 1})[0]
    generator = torch.Generator().manual_seed(trainer.data_rank)
    trainer.forward_backward(torch.randint(53, (4, 5), generator=generator))
    projections = sum("_proj" in name for name, _ in trainer.model.named_parameters())
    assert len(buffers) >= projections if fused else not buffers, (case, len(buffers), projections)
    return [master.values.grad for master in trainer._masters.all]


def worst_errors(cases):
    pairs = [zip(gradients(case, True), gradients(case, False), strict=True) for case in cases]
    errors = [[(a - b).norm() / (b.norm() + 1e-9) for a, b in each] for each in pairs]
    return [torch.stack(each).max().item() for each in errors]


SCHEDULES = "1f1b", "gpipe", "interleaved", "zero-bubble", "dualpipev"
LAYOUTS = [{"zero": 0}, {"zero": 1}, {"tp": 2}, *({"pp": 2, "schedule": s} for s in SCHEDULES)]


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels don't take CPU tensors here")
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.slow)])
def test_sinks_take_every_projections_gradient_and_match_the_unfused_one(backend):
    cases = [layout | {"backend": backend} for layout in LAYOUTS]
    for errors in on_ranks(2, worst_errors, cases, timeout=3000):
        # Autograd rounds each micro-batch's gradient to bfloat16; a sink need not.
        assert all(error < 2**-7 for error in errors), list(zip(cases, errors, strict=True))
