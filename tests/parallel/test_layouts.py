"""Every layout against one eager rank: losses, norm, every gradient, bias and replicas."""

import random
from itertools import combinations

import pytest

from dsv3 import Layout
from tests.parallel.layouts import check_layouts
from tests.ranks import on_ranks

TIED = {"tie_word_embeddings": True}
V2 = {
    "q_lora_rank": None,
    "scoring_func": "softmax",
    "topk_method": "greedy",
    "n_shared_experts": 0,
    "extra": {"pad_token_id": 40},
    "num_nextn_predict_layers": 0,
}
ONE_OF_EACH = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 0}
COVERING = {
    2: [
        {"micro": 2},
        {"ep": 2, "backend": "eager"},
        {"tp": 2, "model": V2},
        {"tp": 2, "sp": True, "recompute": "selective", "model": TIED},
        {"tp": 2, "etp": 1},
        {"cp": 2, "zero": 1, "recompute": "full"},
        {"pp": 2, "model": TIED},
        {"ep": 2, "zero": 1, "dtype": "bfloat16"},
        {"ep": 2, "backend": "triton", "model": {"num_hidden_layers": 3}, "batch": 2},
    ],
    4: [
        {"ep": 2, "zero": 1, "micro": 1},
        {"ep": 4},
        {"ep": 2, "zero": 3, "micro": 1, "recompute": "full"},
        {"ep": 2, "etp": 2, "tp": 2},
        {"ep": 2, "tp": 2, "sp": True, "cp": 2, "zero": 1},
        {"tp": 2, "cp": 2, "ep": 2, "backend": "triton", "model": ONE_OF_EACH, "batch": 1},
        {"tp": 4, "model": {"vocab_size": 5}},  # The last rank has no word.
        {"tp": 2, "sp": True, "zero": 3, "recompute": "selective"},
        {"pp": 4, "schedule": "gpipe", "split": [1, 1, 2, 1]},  # Two stages have no experts.
        {"pp": 2, "schedule": "interleaved", "zero": 3, "model": TIED},
        {"pp": 2, "schedule": "zero-bubble", "tp": 2, "recompute": "full"},
        {"pp": 2, "schedule": "dualpipev", "ep": 2, "zero": 1, "recompute": "selective"},
    ],
}
OPTIONS = [
    {"dp": 2},
    {"tp": 2},
    {"tp": 2, "sp": True},
    {"cp": 2},
    {"ep": 2},
    {"ep": 4},
    {"etp": 2},
    {"dp": 2, "zero": 1},
    {"dp": 2, "zero": 3},
    *(
        {"pp": 2, "schedule": s}
        for s in ("1f1b", "gpipe", "interleaved", "zero-bubble", "dualpipev")
    ),
    {"recompute": "selective"},
    {"recompute": "full"},
    {"backend": "triton"},
    {"micro": 1},
    {"model": TIED},
]


def check(world_size, cases, steps):
    results = on_ranks(world_size, check_layouts, cases, steps, timeout=3400)[0]
    assert [
        (case, failed) for case, (failed, _) in zip(cases, results, strict=True) if failed
    ] == []
    return max(error for _, error in results)


@pytest.mark.parametrize("world_size", COVERING)
@pytest.mark.sweep
def test_covering_layouts_match_one_rank(world_size):
    check(world_size, COVERING[world_size], steps=2)


def mix(options):
    """The options together, and the least world size; None if they conflict."""
    case = {key: value for option in options for key, value in option.items()}
    if any(case[key] != value for option in options for key, value in option.items()):
        return None
    degrees = {key: case[key] for key in ("pp", "cp", "tp", "ep", "etp") if key in case}
    dp = case.pop("dp", None)
    return case, max(
        2, Layout(**degrees).least_world_size, Layout(dp=dp, **degrees).least_world_size
    )


def matrix(world_size):
    generator = random.Random(0)
    small = [mix(chosen) for n in (1, 2) for chosen in combinations(OPTIONS, n)]
    large = [mix(generator.sample(OPTIONS, generator.randint(4, 7))) for _ in range(400)]
    large = [found for found in large if found and found[1] <= 8][:24]
    cases = [found[0] for found in small + large if found and found[1] == world_size]
    if world_size == 8:
        cases += [{"ep": 4}, {"ep": 8, "zero": 3}, {"cp": 4, "tp": 2, "sp": True}, {"pp": 4}]
        cases += [{"tp": 2, "zero": zero} for zero in (0, 1, 3)]  # Uneven shards beside replicas.
    cases = [case for n, case in enumerate(cases) if case not in cases[:n]]
    if world_size == 8:  # The interpreter is slow, so it gets the least batch that these take.
        return [case | {"batch": 4 if "backend" in case else 16} for case in cases]
    return cases


@pytest.mark.slow
@pytest.mark.parametrize("world_size", [2, 4, 8])
def test_each_option_each_pair_and_larger_mixes_match_one_rank(world_size):
    cases = matrix(world_size)
    worst = check(world_size, cases, steps=3)
    print(f"{len(cases)} layouts on {world_size} ranks; worst gradient error {worst:.1e}")
