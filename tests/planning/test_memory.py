import json
from itertools import pairwise

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dsv3 import Config
from dsv3.planning import memory, routing
from dsv3_tools.__main__ import main
from tests.planning.real_runs import MEMORY_RUNS, job_of, memory_rows


def report(capsys, flags):
    assert main(["memory", "--json", *flags.split()]) == 0
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    "runs", [MEMORY_RUNS[:3], pytest.param(MEMORY_RUNS[3:], marks=pytest.mark.slow)]
)
@pytest.mark.sweep
def test_static_bytes_are_exact_and_the_peak_is_that_of_a_real_run(runs):
    for flags, stage, static, held, peak, measured in memory_rows(runs):
        assert static == held, f"stage {stage}: {flags}"
        assert peak == pytest.approx(measured, rel=0.05), f"stage {stage}: {flags}"


@pytest.mark.parametrize(
    "flags", ["--zero 3 --dp 4", "--pp 2 --schedule zero-bubble --split 5,5,1,1"]
)
def test_standing_in_for_like_layers_changes_no_total(monkeypatch, flags):
    job, _ = job_of(f"--set num_hidden_layers=12 --backend triton {flags}")
    composed = list(memory.estimate(job))
    monkeypatch.setattr(memory, "shortened", lambda job, _: (job, [1] * 12))
    for short, whole in zip(composed, memory.estimate(job), strict=True):
        assert short["static_bytes"] == whole["static_bytes"]
        for key in "activation_bytes", "peak_bytes":  # Small tallies have a row for each layer.
            assert short[key] == pytest.approx(whole[key], abs=10_000)


@pytest.mark.parametrize(
    ("preset", "published", "biases"),
    [
        ("deepseek-v3", 671_026_404_352, 0),
        ("deepseek-v2-lite", 15_706_484_224, 0),
        ("moonlight", 15_960_110_208, 26 * 64),  # These two are published with their biases.
        ("kimi-k2", 1_026_408_232_448, 60 * 384),
    ],
)
def test_parameter_counts_are_the_published_ones(preset, published, biases):
    counts = memory.count_parameters(memory.meta_model(Config.load(preset)))
    assert counts["total_parameters"] + biases == published
    assert preset != "deepseek-v3" or counts["active_parameters"] == 37_552_282_624


def test_early_stages_have_more_micro_batches_in_flight(capsys):
    flags = "--pp 4 --split 1,1,1,1 --batch-size 8 --micro-batch-size 1"
    stages, all_at_once = (report(capsys, flags + x)["stages"] for x in ("", " --schedule gpipe"))
    assert [stage["in_flight"] for stage in stages] == [4, 3, 2, 1]
    assert [stage["in_flight"] for stage in all_at_once] == [8] * 4
    ratio = all_at_once[2]["activation_bytes"] / stages[2]["activation_bytes"]
    assert ratio == pytest.approx(4, rel=0.1)


def test_skew_reaches_the_experts_of_the_busiest_rank(capsys, tmp_path):
    flags = "--ep 4 --batch-size 4 --seq-len 64 --backend torch"
    (counts := tmp_path / "counts.json").write_text(str([0] * 12 + [64] * 4))
    even, skewed, last = (
        report(capsys, f"{flags} {more}")["stages"][0]
        for more in ("", "--skew 4", f"--expert-counts {counts}")
    )
    assert skewed["activations"]["expert"] > 3 * even["activations"]["expert"]
    assert skewed["static_bytes"] == even["static_bytes"]
    assert (last["rank"], last["activations"]) == (3, skewed["activations"])
    assert main(["memory", *flags.split(), "--skew", "5"]) == 2
    assert "4 times its share at most" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "advice"),
    [
        ("--world-size 2", ["--tp", "--zero"]),
        ("--world-size 4 --ep 2 --skew 2", ["--micro-batch-size"]),
        ("--world-size 2 --tp 2 --etp 1", ["--recompute"]),
        ("--pp 2 --schedule dualpipev", ["--schedule"]),
    ],
)
def test_advised_changes_give_the_peaks_that_they_promise(capsys, flags, advice):
    found = report(capsys, f"{flags} --gpu-memory 0.01")
    assert not found["fits"]
    fullest = max(found["stages"], key=lambda row: row["peak_bytes"])["stage"]
    for change in map({c["flags"][0]: c for c in found["changes"]}.get, advice):
        changed = report(capsys, f"{flags} --gpu h100 {' '.join(change['flags'])}")
        assert changed["fits"]
        assert changed["stages"][fullest]["peak_bytes"] == change["peak_bytes"]
        assert change["peak_bytes"] < found["peak_bytes"]


def test_generation_cache_holds_a_ranks_share_of_the_latents():
    job, _ = job_of("--dtype bfloat16")
    assert memory.cache_bytes(job) == 4 * 4 * 128 * (32 + 16) * 2


@given(st.integers(1, 40), st.integers(1, 4), st.booleans())
def test_choices_keep_the_counts_and_repeat_no_expert_for_a_token(tokens, parts, even):
    counts = (
        torch.rand(tokens, 16).pow(torch.arange(16)).topk(4).indices.flatten().bincount(None, 16)
    )
    ids = routing.choices(Config(), tokens, None if even else counts.tolist(), parts)
    found = ids.flatten().bincount(None, 16)
    assert found.max() - found.min() <= 1 if even else torch.equal(found, counts)
    assert all(a != b for row in ids.sort().values.tolist() for a, b in pairwise(row))
