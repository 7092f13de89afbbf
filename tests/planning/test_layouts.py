import csv
import io
import json
import warnings
from collections import Counter

import pytest

from dsv3.planning import tracing
from dsv3.planning.report import Report
from dsv3.planning.tracing import trace
from dsv3_tools.__main__ import main
from tests.planning.real_runs import RANKS, job_of, live_reports
from tests.ranks import on_ranks

# Printed in NVIDIA/Fuser pull request 4067: one MoE layer of V3 on rank 0 of 2, for 2048 tokens.
# Every operand there is contiguous.
PUBLISHED_TOKENS = {
    1: 872, 3: 874, 5: 876, 7: 903, 9: 906, 11: 883, 13: 887, 15: 799, 17: 888, 19: 827, 21: 803,
    22: 2048, 23: 480, 25: 174, 27: 52, 29: 14, 31: 2, 34: 2048, 40: 2048,
}  # fmt: skip
PUBLISHED_ATTENTION = {
    "q_a_proj": (1536, 7168),
    "q_b_proj": (12288, 1536),
    "kv_a_proj_with_mqa": (576, 7168),
    "kv_b_proj": (16384, 512),
    "o_proj": (7168, 8192),
}
PUBLISHED_EXPERT = {"gate_proj": (1024, 7168), "up_proj": (1024, 7168), "down_proj": (7168, 1024)}

SMALL = "--set num_hidden_layers=4 --set vocab_size=53 --batch-size 8 --seq-len 16"
LAYOUTS = [
    "--tp 2 --ep 2 --sp --zero 1 --backend eager",
    "--pp 2 --ep 2 --schedule dualpipev --recompute selective",
    "--cp 2 --ep 2 --etp 2 --zero 3 --dtype bfloat16",
    "--tp 2 --ep 4 --phase inference",
]
MORE_LAYOUTS = [
    "--backend eager",
    "--tp 4 --backend eager --recompute full",
    "--tp 2 --sp --cp 2 --micro-batch-size 2",
    "--tp 2 --ep 4 --zero 3 --backend eager",
    "--pp 4 --dtype bfloat16",
    "--pp 2 --tp 2 --schedule zero-bubble --zero 1",
    "--pp 2 --cp 2 --schedule interleaved --backend eager",
    "--pp 2 --tp 2 --phase forward",
]


def output(capsys, flags):
    assert main(["layouts", *flags.split()]) == 0
    return capsys.readouterr().out


def report(capsys, flags):
    return json.loads(output(capsys, f"{flags} --json"))


def contiguous(*size):
    strides = [1]
    for length in size[:0:-1]:
        strides.insert(0, strides[0] * length)
    return [list(size), strides]


def test_published_linears_come_out_exactly(capsys, tmp_path):
    (counts := tmp_path / "counts.json").write_text(
        json.dumps([PUBLISHED_TOKENS.get(expert, 0) for expert in range(256)])
    )
    wanted = {f"self_attn.{name}": ((1, 2048), nk) for name, nk in PUBLISHED_ATTENTION.items()}
    for name, nk in PUBLISHED_EXPERT.items():
        wanted[f"mlp.shared_experts.{name}"] = (1, 2048), nk
        wanted |= {f"mlp.experts.{e}.{name}": ((m,), nk) for e, m in PUBLISHED_TOKENS.items()}
    flags = "--model deepseek-v3 --backend eager --tp 2 --layers 3 --batch-size 1 --seq-len 2048"
    rows = report(capsys, f"{flags} --phase forward --expert-counts {counts}")["linears"]
    found = {
        row["name"].removeprefix("model.layers.3."): [
            [operand["size"], operand["stride"]] for operand in row["operands"].values()
        ]
        for row in rows
    }
    del found["mlp.gate"]  # The published run doesn't list the router.
    assert len(found) == len(rows) - 1 == 65
    assert found == {
        name: [contiguous(*leading, k), contiguous(n, k), contiguous(*leading, n)]
        for name, (leading, (n, k)) in wanted.items()
    }


@pytest.mark.parametrize("runs", [LAYOUTS, pytest.param(MORE_LAYOUTS, marks=pytest.mark.slow)])
@pytest.mark.sweep
def test_report_without_hardware_equals_a_real_run(runs):
    runs = [f"{SMALL} {flags}" for flags in runs]
    for rank, results in enumerate(on_ranks(RANKS, live_reports, runs)):
        for flags, (live, whole_step) in zip(runs, results, strict=True):
            job, phase = job_of(flags)
            dry = trace(job, rank, phase).to_dict()
            for key in live:
                assert dry[key] == live[key], f"{key} of rank {rank}: {flags}"
            assert dry["linears"]
            assert dry["collectives"]
            if whole_step:
                each = Counter(map(json.dumps, dry["linears"] * job.micro_batches))
                assert each == whole_step, f"rank {rank}: {flags}"


@pytest.mark.parametrize("backend", ["eager", "torch", "triton"])
def test_each_linear_has_both_gradients_with_its_own_shape(capsys, backend):
    passes = {"forward": Counter(), "dgrad": Counter(), "wgrad": Counter()}
    for row in report(capsys, f"--backend {backend} --ep 2 --tp 2 --layers 0,2,4")["linears"]:
        m, n, k = (row[letter] for letter in "mnk")
        as_forward = {"forward": (m, n, k), "dgrad": (m, k, n), "wgrad": (k, m, n)}[row["pass"]]
        passes[row["pass"]][row["name"], as_forward, str(row.get("group_sizes"))] += 1
        assert row["flops"] == 2 * m * n * k
    assert passes["forward"] == passes["dgrad"] == passes["wgrad"]
    assert any(".experts." in name for name, *_ in passes["wgrad"])


def test_unreduced_sums_are_partial_and_uneven_shards_keep_their_global_size(capsys):
    found = report(capsys, "--tp 2 --sp --rank 1 --set vocab_size=53 --batch-size 2 --seq-len 8")
    rows = {(row["name"], row["pass"]): row["operands"] for row in found["linears"]}

    def placed(name, kind, role):
        operand = rows[name, kind][role]
        return operand["size"], operand["global_size"], operand["placements"]["tp"]

    attention, whole = "model.layers.1.self_attn", [2, 8, 128]
    assert placed(f"{attention}.o_proj", "forward", "output") == (whole, whole, "Partial(sum)")
    assert placed(f"{attention}.q_b_proj", "dgrad", "grad_input")[2] == "Partial(sum)"
    assert placed(f"{attention}.q_a_proj", "wgrad", "grad_weight")[2] == "Partial(sum)"
    assert placed(f"{attention}.q_a_proj", "wgrad", "input") == ([2, 4, 128], whole, "Shard(dim=1)")
    assert placed("lm_head", "forward", "output") == ([1, 4, 26], [1, 4, 53], "Shard(dim=2)")
    head = next(p for p in found["parameters"] if p["name"] == "lm_head.weight")
    assert (head["size"], head["offset"]) == ([26, 128], [27, 0])


def test_a_far_rank_names_its_own_experts_and_peers(capsys):
    flags = "--model deepseek-v3 --world-size 2048 --rank 777 --pp 16 --ep 64 --backend eager"
    found = report(capsys, f"{flags} --layers 25 --micro-batch-size 1 --seq-len 64")
    assert found["coordinate"] | {"pp": 6, "dp": 9, "ep": 9} == found["coordinate"]
    assert found["mesh"]["ep"]["ranks"] == list(range(768, 832))
    experts = [r for r in found["linears"] if ".experts." in r["name"] and r["pass"] == "forward"]
    assert {row["name"].split(".")[5] for row in experts} == {"36", "37", "38", "39"}
    assert {row["m"] for row in experts} == {64 * 64 * 8 // 256}
    sent = [row["bytes"] for row in found["collectives"] if row["mesh_dim"] == "ep"]
    assert sent.count(64 * 8 * 7168 * 2) == 4


def test_a_trace_of_many_eager_experts_warns_before_it_starts(capsys, monkeypatch):
    said = []
    monkeypatch.setattr(tracing, "trace", lambda *_: said.append(capsys.readouterr()) or Report())
    for more in "--backend eager", "--backend eager --layers 3", "":
        with warnings.catch_warnings(action="always"):
            output(capsys, f"--model deepseek-v3 {more}")
    assert ["--layers" in text.err for text in said] == [True, False, False]


def test_decoding_shows_the_absorbed_weights_by_head(capsys):
    rows = report(capsys, "--phase inference --tp 2 --batch-size 3 --filter 2.self_attn.kv_b")
    seen = [(row["phase"], row.get("batch"), row["m"]) for row in rows["linears"]]
    assert seen == [("prefill", None, 3 * 128), ("decode", 2, 3), ("decode", 2, 3)]
    assert rows["linears"][1]["operands"]["weight"]["global_size"] == [4, 32, 32]


def test_formats_agree_on_how_many_linears_ran(capsys):
    flags = "--backend eager --tp 2 --phase forward"
    found = report(capsys, flags)
    distinct = list(csv.DictReader(io.StringIO(output(capsys, f"{flags} --format csv"))))
    assert len(distinct) < sum(int(row["count"]) for row in distinct) == len(found["linears"])
    lines = output(capsys, f"{flags} --format lines").splitlines()
    assert len(lines) == len(found["linears"]) + len(found["collectives"])
    table = [line.split()[:2] for line in output(capsys, flags).splitlines()]
    assert ["model.layers.{1-3}.mlp.experts.{0-15}.up_proj", "48"] in table
    assert "model.layers.{1-4}.mlp.gate.weight" in output(capsys, f"{flags} --format parameters")


def test_the_csv_marks_each_operand_whose_rows_are_not_the_products(capsys):
    text = output(capsys, "--layers 1 --phase forward --backend triton --format csv")
    rows = list(csv.DictReader(io.StringIO(text)))
    unlike = [row["op"] for row in rows if row["a_size"].split()[0] != row["m"]]
    assert {*unlike} == {row["op"] for row in rows if row["gathered"] == "a"} == {"dsv3::expert_up"}


@pytest.mark.parametrize(
    ("flags", "counts", "message"),
    [
        ("--tp 2 --rank 2", None, "no rank 2 in a world of 2"),
        ("--layers 5", None, "from 0 to 4"),
        ("--layers 3-1", None, "not layer indices"),
        ("--pp 2 --layers 3", None, "another pipeline stage"),
        ("--layers 4 --phase forward", None, "--phase backward"),
        ("--tp 3", None, "does not divide 4 heads"),
        ("--tp 2 --world-size 3", None, "--world-size"),
        ("--pp 2 --phase inference", None, "can't use pp=2"),
        ("--layers 0 --filter nowhere", None, "contains 'nowhere'"),
        ("--batch-size 15360 --seq-len 4096", None, "smaller --micro-batch-size"),
        ("--real-routing", None, "needs --live"),
        ("", "{}", "must be a list"),
        ("", "[1, 2]", "2 counts, but the model 16"),
        ("", str([-1] + [1] * 15), "expert 0 has -1"),
        ("", str([1] * 16), "micro-batch of 4 tokens"),
        ("", str([32] + [0] * 15), "once at most"),
    ],
)
def test_impossible_requests_name_the_cause(capsys, tmp_path, flags, counts, message):
    if counts:
        (path := tmp_path / "counts.json").write_text(counts)
        flags = f"--batch-size 1 --seq-len 8 --expert-counts {path}"
    assert main(["layouts", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    "flags",
    ["--qk-clip 100", '--set index_topk=8 --set indexer_types=["full","full","shared","full"]'],
)
def test_layers_can_be_chosen_where_attention_takes_a_mask(capsys, flags):
    assert main(f"layouts --json --layers 2 --seq-len 16 --backend torch {flags}".split()) == 0
    names = {row["name"] for row in json.loads(capsys.readouterr().out)["linears"]}
    assert "model.layers.2.self_attn.o_proj" in names and all(".2." in name for name in names)
