"""Packed and padded rows, a loss of one's own and routing replay, under each kind of layout."""

import pytest
import torch.distributed as dist

from dsv3 import Layout, Trainer, record_routing
from tests.parallel.layouts import awkward_model
from tests.ranks import on_ranks
from tests.training.records import all_errors, assert_close, error, packed

QUICK = [
    {"cp": 2, "ep": 2, "recompute": "full"},
    {"tp": 2, "sp": True, "recompute": "selective"},
    {"pp": 2, "schedule": "dualpipev"},
    {"ep": 2, "zero": 3},
]
SWEEP = [
    {"cp": 2, "tp": 2, "sp": True, "ep": 4, "backend": "eager"},
    {"pp": 2, "cp": 2, "zero": 1, "recompute": "full"},
    {"pp": 2, "tp": 2, "sp": True, "schedule": "zero-bubble"},
    {"pp": 2, "ep": 2, "zero": 3, "schedule": "gpipe"},
    {"tp": 2, "ep": 2, "zero": 1},
]
SLOW = [
    {"cp": 2, "backend": "triton"},
    {"tp": 2, "sp": True, "backend": "triton", "recompute": "selective"},
    {"pp": 2, "backend": "triton"},
    {"pp": 2, "backend": "eager", "schedule": "interleaved"},
    {"cp": 2, "compile": True, "recompute": "full"},
]


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        pytest.param(2, QUICK, id="two"),
        pytest.param(4, SWEEP, id="four", marks=pytest.mark.sweep),
        pytest.param(2, SLOW, id="backends", marks=pytest.mark.slow),
    ],
)
def test_every_rank_gets_one_ranks_results(ranks, cases):
    for found in on_ranks(ranks, all_errors, cases, timeout=3000):
        pairs = zip(cases, found, strict=True)
        assert_close({f"{case} {name}": x for case, errors in pairs for name, x in errors.items()})


def uneven_rows_and_a_head_that_trains_alone():
    trainers, rows = [], packed()[0]
    for layout in None, Layout(ep=2, zero=3):
        model = awkward_model("torch", layout)
        for name, p in model.named_parameters():
            p.requires_grad_(name.startswith("lm_head"))
        trainers.append(Trainer(model, micro_batch_size=2))
    (one, sharded), own = trainers, rows[dist.get_rank() :]
    with record_routing(sharded.model) as seen:
        errors = {"log_probs": error(sharded.log_probs(own), one.log_probs(own))}
    assert len(seen.routed_experts) == len(own) and sharded.evaluate(own)["tokens"] == 7 * 19
    one.forward_backward(rows)
    sharded.forward_backward(rows.chunk(2)[sharded.data_rank])
    return errors | {"norm": abs(sharded.step()["grad_norm"] / one.step()["grad_norm"] - 1)}


def test_ranks_may_score_different_numbers_of_rows_and_zero3_trains_a_head_alone():
    for errors in on_ranks(2, uneven_rows_and_a_head_that_trains_alone):
        assert_close(errors)
