"""What crosses between nodes and what hides it, in traces of V3's own layers."""

import json

import pytest

from dsv3_tools.__main__ import main
from tests.planning.real_runs import measured_memory
from tests.ranks import on_ranks

V3 = "--model deepseek-v3 --seq-len 4096 --micro-batch-size 1 --set first_k_dense_replace=0"
V3 += " --set num_hidden_layers=4 --set num_nextn_predict_layers=0"
NODES = "--ep 64 --gpus-per-node 8"
TOKEN = 7168 * 2


def layouts(capsys, flags):
    assert main(f"layouts --json {V3} {flags}".split()) == 0
    return json.loads(capsys.readouterr().out)


def large(report, op="all_to_all"):
    return [row for row in report["collectives"] if row["op"] == op and row["bytes"] > 1e8]


def test_a_token_crosses_to_each_of_its_four_nodes_once(capsys):
    report = layouts(capsys, f"{NODES} --phase forward --layers 1")
    flat = 2 * 4096 * 8 * TOKEN * 7 / 8  # Out and back, to each of its eight ranks.
    assert 0.5 < report["totals"]["bytes_between_nodes"] / flat < 0.51
    hops = [(row["hop"], row["bytes"] // 4096 // TOKEN) for row in large(report)]
    assert hops == [("between_nodes", 4), ("in_node", 8), ("in_node", 8), ("between_nodes", 4)]
    assert layouts(capsys, "--ep 64 --phase forward")["totals"]["bytes_between_nodes"] == 0


@pytest.mark.parametrize(
    "flags",
    [NODES, "--ep 8 --recompute full", f"{NODES} --pp 2 --schedule dualpipev --split 0,2,2,0"],
)
def test_overlap_hides_the_all_to_alls_and_changes_no_total(capsys, flags):
    flags += " --rank 64" * ("--pp" in flags)
    plain, both = layouts(capsys, flags), layouts(capsys, f"{flags} --overlap")
    assert both["totals"] == plain["totals"]
    assert {row["micro_batch"] for row in both["linears"] + large(both)} == {0, 1}
    shared_experts = 3 * 2 * 4096 * 7168 * 2048
    shares = [
        sum(row["overlapped_flops"] >= shared_experts for row in large(x)) / len(large(x))
        for x in (plain, both)
    ]
    assert shares[0] < 0.75 < shares[1]


def test_the_latents_and_zero_1s_buckets_travel_behind_compute(capsys):
    report = layouts(capsys, "--cp 2 --ep 2 --dp 2 --zero 1")
    own = [row for row in report["collectives"] if row["module"].startswith("model.layers.2")]
    rows = [row for row in own if row["op"] in ("all_gather", "reduce_scatter")]
    assert {row["mesh_dim"] for row in rows} == {"cp", "dp_cp", "edp"}
    assert all(row["overlapped_flops"] >= 2 * 2048 * 1536 * 24576 for row in rows)


@pytest.mark.sweep
def test_deepseeks_own_layout_fits(capsys):
    flags = "--model deepseek-v3 --world-size 2048 --gpu h800 --pp 16 --ep 64 --zero 1 --fp8"
    flags += " --schedule dualpipev --recompute selective --batch-size 15360 --seq-len 4096"
    assert main(f"memory --json {flags} --micro-batch-size 1".split()) == 0
    assert json.loads(capsys.readouterr().out)["fits"]


@pytest.mark.slow
@pytest.mark.parametrize("schedule", ["1f1b", "interleaved", "zero-bubble", "dualpipev"])
def test_a_pipelines_peak_does_not_grow_with_its_micro_batches(schedule):
    """The weights are small beside the hidden states, so that any buffer would show."""
    flags = f"--pp 4 --schedule {schedule} --recompute full --micro-batch-size 1 --seq-len 128"
    flags += " --set num_hidden_layers=8 --set first_k_dense_replace=9 --set intermediate_size=32"
    flags += " --set num_nextn_predict_layers=0 --set vocab_size=64"
    runs = [f"{flags} --batch-size {count}" for count in (8, 64)]
    ratios = [many[1] / few[1] for few, many in on_ranks(4, measured_memory, runs, timeout=3000)]
    print(f"{schedule}: {max(ratios):.3f}")
    assert max(ratios) < 1.1
