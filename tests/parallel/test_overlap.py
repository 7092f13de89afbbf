"""Two hops between nodes, and micro-batches that take turns, against one eager rank."""

import itertools
import os
import threading
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch._C._distributed_c10d import _get_work_registry_size

from dsv3 import Config, DeepseekV3, Layout, Trainer, parallelize
from dsv3.errors import UsageError
from dsv3.parallel.build import build
from dsv3.parallel.weight_grad_store import WeightGradStore
from tests.parallel.layouts import AWKWARD, awkward_model, check_layouts
from tests.ranks import on_ranks

SMALL = {"num_hidden_layers": 4, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
NODES = {"ep": 4, "gpus_per_node": 2}
QUICK = [
    NODES,
    NODES | {"overlap": True, "zero": 1, "recompute": "selective"},
    {"ep": 2, "pp": 2, "schedule": "dualpipev", "overlap": True, "recompute": "full"},
    NODES | {"overlap": True, "zero": 3},
]
OTHERS = [
    NODES | {"overlap": True} | case
    for case in (
        {"batch": 12, "micro": 1},  # One is left over.
        {"zero": 3, "recompute": "full", "batch": 16, "micro": 1},
        {"zero": 3, "batch": 12, "micro": 1, "model": {"aux_loss_alpha": 0.0}},
        {"zero": 3, "recompute": "selective", "tp": 2, "sp": True},
        {"tp": 2, "recompute": "full"},
        {"cp": 2, "tp": 2, "sp": True, "zero": 1},
        {"ep": 2, "etp": 2},
        {"ep": 1, "etp": 4, "cp": 2},
        {"fp8": True, "zero": 1},
        {"dtype": "bfloat16", "batch": 16},
        {"backend": "eager"},
        {"model": {"n_shared_experts": 0}},
        {"model": {"index_topk": 5, "index_n_heads": 2, "index_head_dim": 8}, "cp": 2},
    )
]
PIPELINES = [
    {"ep": 2, "pp": 2, "overlap": True, "schedule": schedule, "batch": 16} | case
    for schedule in ("1f1b", "gpipe", "interleaved", "zero-bubble", "dualpipev")
    for case in ({"zero": 1}, {"zero": 3, "recompute": "full"})
]
SLOW = [
    NODES | {"overlap": True, "backend": "triton"},
    NODES | {"overlap": True, "compile": True, "recompute": "selective"},
]
EIGHT = [
    NODES | {"pp": 2, "schedule": "dualpipev", "overlap": True, "zero": 1, "batch": 16},
    NODES | {"pp": 2, "schedule": "dualpipev", "overlap": True, "fp8": True, "batch": 16},
    {"ep": 8, "gpus_per_node": 4, "overlap": True, "batch": 16},
    {"ep": 4, "etp": 2, "gpus_per_node": 2, "overlap": True, "tp": 2},
    {"ep": 4, "gpus_per_node": 6, "zero": 3, "overlap": True, "batch": 16},
]


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        pytest.param(4, QUICK, id="quick"),
        pytest.param(4, OTHERS, id="others", marks=pytest.mark.sweep),
        pytest.param(4, PIPELINES, id="pipelines", marks=pytest.mark.sweep),
        pytest.param(4, SLOW, id="backends", marks=pytest.mark.slow),
        pytest.param(8, EIGHT, id="eight", marks=pytest.mark.slow),
    ],
)
def test_nodes_and_overlap_give_one_ranks_gradients(ranks, cases):
    cases = [case | {"model": SMALL | case.get("model", {})} for case in cases]
    results = on_ranks(ranks, check_layouts, cases, 2, timeout=3000)[0]
    assert [(c, failed) for c, (failed, _) in zip(cases, results, strict=True) if failed] == []


TOKENS = torch.randint(53, (4, 17), generator=torch.Generator().manual_seed(0))


def gradients(trainer, **given):
    trainer.forward_backward(TOKENS.roll(dist.get_rank(), 1), **given)
    return [master.gradient.clone() for master in trainer._masters.all]


def trainer_with(change=None, **fields):
    with torch.device("meta"):
        model = DeepseekV3(Config(**AWKWARD | SMALL), "torch", seed=7)
    if change:
        change(model)
    return Trainer(parallelize(model, Layout(**fields), device="cpu"), micro_batch_size=1)


def each_micro_batch_replays_its_own_routing_even_if_a_node_gets_no_token():
    for highest in 8, 4:  # The second node has experts 4 to 7.
        experts = torch.rand(4, 16, 3, highest).topk(3).indices
        plain = gradients(trainer_with(ep=4), routed_experts=experts)
        for recompute in "none", "full":
            trainer = trainer_with(**NODES, overlap=True, recompute=recompute)
            torch.testing.assert_close(gradients(trainer, routed_experts=experts), plain)


def recomputation_repeats_each_micro_batchs_dropout():
    def drop(model):
        for block in model.model.layers.values():
            block.self_attn.register_forward_hook(lambda _, args, out: F.dropout(out))
            block.register_forward_hook(lambda _, args, out: (F.dropout(out[0]), out[1]))

    found = []
    for recompute in "none", "full":
        trainer = trainer_with(drop, **NODES, overlap=True, recompute=recompute)
        torch.manual_seed(0)
        found.append(gradients(trainer))
    torch.testing.assert_close(*found)


def an_error_in_either_micro_batch_ends_both_and_the_next_step_runs():
    trainer = trainer_with(**NODES, overlap=True)
    expected, threads = gradients(trainer), threading.active_count()
    for fatal in 0, 1:
        calls = itertools.count()
        with (
            trainer.model.model.layers[2].register_forward_pre_hook(
                lambda *_, fatal=fatal, calls=calls: [][0] if next(calls) == fatal else None
            ),
            pytest.raises(IndexError),
        ):
            gradients(trainer)
        assert threading.active_count() == threads
    trainer.optimizer.zero_grad()
    torch.testing.assert_close(gradients(trainer), expected)


def weights_that_travel_into_the_next_step_give_the_same_bits():
    found = []
    for wait in True, False:
        model = awkward_model("torch", Layout(ep=2, zero=1), **SMALL)
        trainer = Trainer(model, dtype=torch.bfloat16, fp8=True, lr=0.01)
        trainer.wait_for_weights = wait
        for _ in range(3):
            gradients(trainer)
            trainer.step()
        found.append([trainer.evaluate(TOKENS)["loss"], *gradients(trainer)])
    torch.testing.assert_close(*found, atol=0, rtol=0)


def recomputation_waits_for_all_that_it_starts_on_one_lasting_thread():
    def shared_only(model):
        for name, p in model.named_parameters():
            p.requires_grad_(".shared_experts." in name)

    trainer, threads = trainer_with(shared_only, cp=2, ep=4, overlap=True, recompute="full"), set()
    trainer.model.lm_head.register_forward_hook(lambda *_: threads.add(threading.get_native_id()))
    for _ in range(2):
        trainer.forward_backward(TOKENS)
        assert not (trainer.model.parallel.mesh.transfers.moving or _get_work_registry_size())
    assert len(threads) == 2


def torchruns_nodes_are_the_default():
    for local, wanted in ("4", None), ("2", 2), ("3" if dist.get_rank() < 3 else "1", 1):
        with mock.patch.dict(os.environ, LOCAL_WORLD_SIZE=local):
            models = trainer_with(ep=4).model, build(Config(**AWKWARD), layout=Layout(ep=4))
            assert [model.parallel.layout.gpus_per_node for model in models] == [wanted] * 2


def run_checks():
    recomputation_waits_for_all_that_it_starts_on_one_lasting_thread()
    each_micro_batch_replays_its_own_routing_even_if_a_node_gets_no_token()
    recomputation_repeats_each_micro_batchs_dropout()
    an_error_in_either_micro_batch_ends_both_and_the_next_step_runs()
    weights_that_travel_into_the_next_step_give_the_same_bits()
    torchruns_nodes_are_the_default()
    return "done"


@pytest.mark.sweep
def test_what_the_two_micro_batches_share_is_kept_apart():
    assert on_ranks(4, run_checks) == ["done"] * 4


def test_an_interrupted_steps_weight_gradients_never_run():
    store, ran = WeightGradStore(), []
    store.add(lambda: ran.append("postponed"))
    store.take()
    store.add(lambda: ran.append("waiting"))
    store.clear()
    store.taken(), store.run()
    assert not ran


def test_overlap_asks_for_pairs_of_micro_batches():
    alone, staged = Layout(ep=2, overlap=True), Layout(ep=2, pp=2, overlap=True)
    assert [alone.micro_batch_size(n) for n in (2, 8, 9)] == [1, 4, 3]
    assert staged.micro_batch_size(8) == 2 and Layout(overlap=True).micro_batch_size(1) == 1
    with pytest.raises(UsageError, match=r"too few micro-batches for overlap.* of 2 "):
        alone.micro_batch_size(1)
    with pytest.raises(UsageError, match="leaves overlap too few pairs"):
        staged.micro_batch_size(8, 4)
