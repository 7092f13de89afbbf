"""Two hops between nodes, and micro-batches that take turns, against one eager rank."""

import pytest

from tests.parallel.layouts import check_layouts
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
