"""Packed and padded rows, a loss of one's own and routing replay, under each kind of layout."""

import pytest

from tests.ranks import on_ranks
from tests.training.records import all_errors, assert_close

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
