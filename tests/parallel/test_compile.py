"""Compiled blocks give the numbers of interpreted ones, from few graphs that have no breaks."""

from contextlib import contextmanager
from functools import partial
from unittest.mock import patch

import pytest
import torch

from dsv3 import Config, DeepseekV3, Layout, Trainer, parallelize
from dsv3.cli.flags import layout_from
from dsv3.cli.main import RANK_COMMANDS, parse
from dsv3.errors import UsageError
from dsv3.verification.compare import compare
from tests.parallel.layouts import awkward_model, reference_for, trainer_for
from tests.ranks import on_ranks

SMALL = {"num_hidden_layers": 4, "num_nextn_predict_layers": 0}  # Two blocks of each kind.


@contextmanager
def counting(compiler="aot_eager"):
    """Gives the list of the graphs that get compiled."""
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return torch._dynamo.lookup_backend(compiler)(graph, inputs)

    torch.compiler.reset()
    with patch("torch.compile", partial(torch.compile, backend=backend)):
        yield graphs


def steps(case):
    """The loss and the gradients of two batches, which are routed differently."""
    trainer, _, _ = trainer_for({"model": SMALL} | case)
    generator, found = torch.Generator().manual_seed(trainer.data_rank), []
    for tokens in torch.randint(53, (2, 4, 9), generator=generator):
        found.append(trainer.forward_backward(tokens)["loss"])
    return found + [master.values.grad for master in trainer._masters.all]


def check(cases, compiler="aot_eager"):
    """For each case, its graphs and its worst error against the same layout uncompiled."""
    results = []
    for case in cases:
        with counting(compiler) as graphs:
            pairs = zip(steps(case | {"compile": True}), steps(case), strict=True)
        errors = [(a - b).norm() / (b.norm() + 1e-9) for a, b in pairs]
        results.append([len(graphs), torch.stack(errors).max().item()])
    return results


# Every expert is chosen, so that rounding can't change the choice.
EVERY_EXPERT = SMALL | {"num_experts_per_tok": 8, "n_group": 1, "topk_group": 1}
BFLOAT16 = {"dtype": "bfloat16", "model": EVERY_EXPERT}
# Each case with its graphs: a dense block and one with experts, or where the latter is compiled
# in parts, the dense block, a norm, attention, the router, the shared and the routed experts.
QUICK = [
    ({"tp": 2, "sp": True, "zero": 1, "recompute": "selective", **BFLOAT16}, 2),
    ({"cp": 2, "ep": 2, "recompute": "full"}, 6),
]
SLOW = [
    ({"tp": 2, "sp": True, "recompute": "selective"}, 2),
    ({"tp": 2, "backend": "triton"}, 2),
    ({"cp": 2}, 2),
    ({"cp": 2, "backend": "triton", "recompute": "selective"}, 2),
    ({"ep": 2, "backend": "triton"}, 6),
    ({"zero": 3, "recompute": "full"}, 6),
    ({"pp": 2, "schedule": "zero-bubble"}, 2),
    ({"pp": 2, "schedule": "1f1b", "recompute": "full"}, 1),
]


@pytest.mark.parametrize("cases", [QUICK, pytest.param(SLOW, marks=pytest.mark.slow)])
@pytest.mark.sweep
def test_layouts_compile_into_few_graphs_with_the_same_gradients(cases):
    for results in on_ranks(2, check, [case for case, _ in cases], timeout=3000):
        for (case, wanted), (graphs, error) in zip(cases, results, strict=True):
            limit = 1e-1 if "dtype" in case else 1e-5  # As `verify` allows bfloat16.
            assert graphs == wanted and error < limit, (case, graphs, error)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels don't take CPU tensors here")
@pytest.mark.sweep
def test_blocks_of_one_kind_share_a_graph_on_the_kernels():
    [(graphs, error)] = check([{"backend": "triton"}])
    assert graphs == 2 and error < 1e-5


@pytest.mark.sweep
def test_inductor_gives_the_same_gradients_with_a_prediction_module():
    [(graphs, error)] = check([{"model": SMALL | {"num_nextn_predict_layers": 1}}], "inductor")
    assert graphs == 3 and error < 1e-4


@pytest.mark.slow
def test_hooks_that_are_added_later_still_run_so_verify_sees_every_layer():
    with counting() as graphs:
        trainer, batch, fields = trainer_for({"model": SMALL, "compile": True})
        checks = compare(trainer, reference_for(1, batch, fields))
    assert graphs and all(c.ok for c in checks)
    assert sum(c.kind == "output" for c in checks) == 8


@pytest.mark.slow
@pytest.mark.xfail(torch.__version__ < "2.12", reason="its compiler keeps as much as without")
def test_selective_recomputation_still_saves_memory():
    def kept(recompute):
        sizes = []
        with counting(), torch.autograd.graph.saved_tensors_hooks(sizes.append, lambda _: None):
            model = awkward_model(layout=Layout(compile=True, recompute=recompute), **SMALL)
            model(torch.randint(53, (16, 16)))
        return sum({t.untyped_storage(): t.untyped_storage().nbytes() for t in sizes}.values())

    assert kept("selective") < 0.9 * kept("none")


@pytest.mark.gpu
@pytest.mark.parametrize("backend", ["torch", "auto"])
def test_a_compiled_model_matches_on_a_gpu(backend):
    tokens, results = torch.randint(256, (4, 65), device="cuda"), []
    for compiled in False, True:
        model = DeepseekV3(Config(num_hidden_layers=2, num_nextn_predict_layers=0), backend, seed=0)
        trainer = Trainer(parallelize(model.cuda(), Layout(compile=compiled)), dtype=torch.bfloat16)
        results.append(
            [trainer.forward_backward(tokens)["loss"].item(), trainer.step()["grad_norm"]]
        )
    assert results[1] == pytest.approx(results[0], rel=2e-2)


def test_what_cannot_compile_is_refused_at_the_start(monkeypatch):
    layout = layout_from(parse("dsv3", RANK_COMMANDS, ["train", "--compile"]))
    with pytest.raises(UsageError, match="eager backend"):
        awkward_model("eager", layout)
    monkeypatch.setenv("CXX", "no-such-compiler")
    with pytest.raises(UsageError, match="no-such-compiler was not found"):
        awkward_model("torch", layout)
