"""What `layouts`, `memory`, `plan`, `bench` and `compile` make of FP8."""

import json
import subprocess
import sys

import pytest
import torch

from dsv3.backends import get_backend
from dsv3.errors import UsageError
from dsv3.fp8.backend import require_fp8
from dsv3_tools.__main__ import main
from dsv3_tools.benchmarks import measure
from tests import ranks
from tests.planning.real_runs import memory_rows

pytest.importorskip("triton")
V3_LAYER = (
    "--model deepseek-v3 --set num_hidden_layers=4 --layers 3 --ep 8 --seq-len 4096 --batch-size 8"
)
SMALL = "--model tiny --device cpu --seq-len 8 --batch-size 2 --repeats 1"


@pytest.fixture
def run(capsys):
    def document(words):
        assert main([*words.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)

    return document


def test_v3s_dispatch_sends_about_half_and_layouts_shows_the_scales(run):
    wide, narrow = (run(f"layouts {V3_LAYER} {flag}") for flag in ("", "--fp8"))

    def sent(report, phase):
        rows = [c for c in report["collectives"] if (c["op"], c["pass"]) == ("all_to_all", phase)]
        return [(c["dtype"], c["bytes"]) for c in rows]

    (*dispatch, combine), (*wide_dispatch, wide_combine) = (
        sent(narrow, "forward"),
        sent(wide, "forward"),
    )
    share = sum(size for _, size in dispatch) / sum(size for _, size in wide_dispatch)
    print(share)
    assert share < 0.53 and combine == wide_combine and combine[0] == "bfloat16"
    assert sorted(sent(narrow, "backward")) == sorted(sent(narrow, "forward")[1:])

    def products(report):
        return sorted([row[key] for key in ("name", "pass", *"mnk")] for row in report["linears"])

    assert products(narrow) == products(wide)
    rows = {r["pass"]: r["operands"] for r in narrow["linears"] if "kv_a_proj" in r["name"]}
    assert {
        (phase, role): (operand["dtype"], operand["scales"]["size"], operand["scales"]["tile"])
        for phase, operands in rows.items()
        for role, operand in operands.items()
        if "scales" in operand
    } == {
        ("forward", "input"): ("float8_e4m3fn", [4096, 56], [1, 128]),
        ("forward", "weight"): ("float8_e4m3fn", [5, 56], [128, 128]),
        ("dgrad", "grad_output"): ("float8_e4m3fn", [4096, 5], [1, 128]),
        ("dgrad", "weight"): ("float8_e4m3fn", [5, 56], [128, 128]),
        ("wgrad", "grad_output"): ("float8_e4m3fn", [32, 576], [128, 1]),
        ("wgrad", "input"): ("float8_e4m3fn", [32, 7168], [128, 1]),
    }


@pytest.mark.parametrize(
    "flags", ["--phase inference --tp 2", "--phase forward", "--zero 3 --dp 2"]
)
def test_other_phases_name_the_same_linears(run, flags):
    flags = f"layouts --set num_hidden_layers=2 --seq-len 16 {flags}"
    wide, narrow = (run(f"{flags} {flag}")["linears"] for flag in ("", "--fp8"))
    assert sorted(r["name"] for r in narrow) == sorted(r["name"] for r in wide)
    assert any("fp8" in row["op"] for row in narrow)


def test_memory_counts_the_copies_and_the_narrower_activations(run):
    flags = "memory --set num_hidden_layers=2 --set num_nextn_predict_layers=0 --set vocab_size=8"
    wide, narrow, selective = (
        run(f"{flags} {more}")["stages"][0] for more in ("", "--fp8", "--fp8 --recompute selective")
    )
    assert narrow["parameters"]["expert"] == pytest.approx(2 * wide["parameters"]["expert"], 0.01)
    assert narrow["activations"]["expert"] < 0.65 * wide["activations"]["expert"]
    assert selective["activation_bytes"] < narrow["activation_bytes"] < wide["activation_bytes"]


@pytest.mark.slow
def test_the_peak_is_that_of_a_real_run():
    for flags, _, _, _, peak, measured in memory_rows(["--fp8 --ep 2 --zero 1", "--fp8 --zero 3"]):
        assert peak == pytest.approx(measured, rel=0.05), flags


def test_plan_passes_the_flag_on_and_refuses_a_gpu_without_fp8(run, capsys):
    flags = "plan --fp8 --world-size 1 --top 1 --recompute none --micro-batch-size 1"
    assert "--fp8" in run(f"{flags} --set num_hidden_layers=2")["layouts"][0]["flags"]
    assert main([*flags.split(), "--gpu", "a100"]) == 2
    assert "a100 has no FP8" in capsys.readouterr().err


def test_a_gpu_without_fp8_is_refused_before_any_work(monkeypatch):
    monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _: (8, 0))
    require_fp8(get_backend("torch"), torch.device("cuda"))
    with pytest.raises(UsageError, match=r"sm_89 or later.*sm_80.*torch backend"):
        require_fp8(get_backend("triton"), torch.device("cuda"))


def test_bench_checks_fp8_and_replays_its_gemms(run, capsys, monkeypatch, tmp_path):
    monkeypatch.setattr(measure, "measure_peak", lambda *_: {"tflops": 1, "gb_per_s": 1})
    monkeypatch.setattr(measure, "_seconds", lambda *_: 1.0)
    monkeypatch.setattr(measure, "_peak_bytes", lambda *_: 1)
    rows = run(f"bench --fp8 --routing skewed {SMALL}")["results"]
    assert {row["suite"] for row in rows} == {"fp8", "attention", "block", "step", "generate"}
    assert {row["contender"] for row in rows} == {"ours", "eager", "without FP8"}
    assert all(row["status"] == "ok" for row in rows)
    words = "layouts --fp8 --layers 1 --seq-len 8 --batch-size 1 --format csv"
    assert main(words.split()) == 0
    (tmp_path / "gemms.csv").write_text(text := capsys.readouterr().out)
    rows = run(f"bench --csv {tmp_path}/gemms.csv {SMALL}")["results"]
    in_fp8 = [line for line in text.splitlines() if "float8" in line]
    assert sum(row["contender"] == "without FP8" for row in rows) == len(in_fp8) > 0


COMPILE = """
import json, sys
from dataclasses import asdict
from dsv3_kernels import offline, workloads
compiler = offline.Compiler(int(sys.argv[1]))
for workload in workloads.FP8_WORKLOADS:
    for rows_each in map(int, sys.argv[2:]):
        compiler.compile(lambda: workload(workloads.Shapes(), rows_each))
print(json.dumps([asdict(report) for report in compiler.reports()]))
"""


@pytest.mark.parametrize(
    "case",
    ["90 1024", *(pytest.param(f"{a} 1024 64 2", marks=pytest.mark.slow) for a in (89, 90, 100))],
)
@pytest.mark.sweep
def test_machine_code_has_no_spills_and_uses_fp8_tensor_cores(case):
    command, env = [sys.executable, "-c", COMPILE, *case.split()], ranks.environment()
    env.pop("TRITON_INTERPRET", None)
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    kernels = [k for k in json.loads(done.stdout) if k["name"].startswith("fp8")]
    assert len({kernel["name"] for kernel in kernels}) == 9
    for kernel in kernels:
        assert kernel["faults"] == [] and kernel["spill_bytes"] == 0, kernel
        if kernel["tile"] and int(kernel["tile"].split("×")[0]) >= 64:
            wanted = {"sm_89": "QMMA", "sm_90": "QGMMA", "sm_100": "UTCQMMA"}[kernel["target"]]
            assert kernel["tensor_core"] == [wanted], kernel
