import json
from unittest.mock import Mock

import pytest
import torch

from dsv3.backends.fast import TorchBackend
from dsv3_tools.__main__ import main
from dsv3_tools.benchmarks import experts, measure
from dsv3_tools.benchmarks.cases import Case

SMALL = ["--model", "tiny", "--device", "cpu", "--seq-len", "8", "--batch-size", "2"]
PEAK = {"tflops": 2.0, "gb_per_s": 4.0}


@pytest.fixture
def bench(capsys, monkeypatch):
    """Every call of a contender takes two milliseconds."""
    monkeypatch.setattr(measure, "measure_peak", lambda *_: PEAK)
    monkeypatch.setattr(measure, "_seconds", lambda *_: 2e-3)

    def run(*arguments, status=0):
        found = main(["bench", *map(str, arguments), *SMALL, "--repeats", "2"])
        out, err = capsys.readouterr()
        assert found == status, out + err
        return err if status == 2 else json.loads(out) if "--json" in arguments else out

    return run


def test_the_expert_layer_is_checked_against_every_peer_and_counted_rightly(bench):
    rows = bench("experts", "--routing", "skewed", "--json")["results"]
    names = {row["contender"].split()[0] for row in rows}
    assert names == {"ours", "eager", "F.grouped_mm", "transformers", "torch.bmm"}
    assert all(row["status"] == "ok" and row["peak_bytes"] > 0 for row in rows)
    flops = 16 * 4 * 3 * 2 * 128 * 64  # T, K, three projections, D, I
    assert rows[0]["tflops"] == pytest.approx(flops / 2e-3 / 1e12)
    assert rows[-1]["share_of_peak"] == pytest.approx(3 * rows[0]["tflops"] / 2)


@pytest.mark.parametrize(
    "changes",
    [
        [],
        [
            "--set",
            "topk_method=greedy",
            "--set",
            "scoring_func=softmax",
            "--set",
            "norm_topk_prob=false",
        ],
    ],
)
def test_transformers_gets_the_same_model_in_the_cpu_suite(bench, changes):
    document = bench("cpu", "--set", "num_hidden_layers=2", *changes, "--json")
    theirs = [row for row in document["results"] if row["contender"].startswith("transformers")]
    assert {row["dtype"] for row in theirs} == {"float32", "bfloat16"}, document["notes"]
    assert all(row["status"] == "ok" for row in theirs), theirs


@pytest.mark.parametrize("suite", ["experts", "block", "step"])
def test_a_wrong_result_is_never_timed(bench, monkeypatch, suite):
    right = TorchBackend.experts
    monkeypatch.setattr(TorchBackend, "experts", lambda *args: 1.5 * right(*args))
    ours = [r for r in bench(suite, "--json", status=1)["results"] if r["contender"] == "ours"]
    assert ours and all(row["status"] == "wrong" and "median_ms" not in row for row in ours)


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels are compiled here")
def test_interpreted_kernels_are_checked_but_never_timed(bench):
    sizes = ["--experts", 4, "--set", "hidden_size=32", "--routing", "skewed"]
    suites = "routing", "sort", "gemm", "experts"
    rows = bench(*suites, *sizes, "--backend", "triton", "--json")["results"]
    assert all(row["status"] == "ok" and "median_ms" not in row for row in rows)
    assert any(row["error"] for row in rows if row["contender"] == "ours")


def test_contenders_take_turns_and_a_broken_peer_hides_nothing(monkeypatch):
    order, times = [], {"ours": 1.0, "eager": 2.0}

    def seconds(run, device, calls):
        order.append(name := "ours" if run is runs["ours"] else "eager")
        return times[name]

    monkeypatch.setattr(measure, "_seconds", seconds)
    runs = {
        "ours": lambda: [torch.ones(256)],
        "eager": lambda: [torch.ones(256)],
        "x": lambda: 1 / 0,
    }
    ours, eager, broken = measure.measure(Case("", runs, torch.float32), torch.device("cpu"), 3)
    assert order == ["ours", "eager", "eager", "ours", "ours", "eager"]
    assert (ours["peak_bytes"], eager["ratio"], broken["status"]) == (1024, 2.0, "failed")


@pytest.mark.parametrize(
    ("error", "status", "suites"),
    [(KeyboardInterrupt, 130, {"routing"}), (RuntimeError, 1, {"routing", "sort", "gemm"})],
)
def test_an_interrupt_or_a_broken_suite_loses_no_result(bench, monkeypatch, error, status, suites):
    monkeypatch.setattr(experts, "sort_and_combine", Mock(side_effect=error))
    rows = bench("routing", "sort", "gemm", "--routing", "even", "--json", status=status)["results"]
    assert {row["suite"] for row in rows} == suites and rows[0]["median_ms"]


def test_the_defaults_spare_a_cpu(monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "0" if torch.cuda.is_available() else "1")
    monkeypatch.setattr("dsv3_tools.bench._run_suite", suite := Mock())

    def work(*arguments):
        assert main(["bench", "--device", "cpu", *arguments]) == 0
        return suite.call_args.args[2].tokens, suite.call_args.args[3].repeats

    assert work() == (512, 3) and work("cpu") == (1024, 10)
    assert work("gemm", "--backend", "triton")[0] == 8


def test_a_saved_run_is_compared_case_by_case(bench, tmp_path):
    saved = bench("routing", "--json")
    saved["results"][0]["median_ms"], saved["hardware"] = 6, "an abacus"
    (tmp_path / "saved.json").write_text(json.dumps(saved))
    table = bench("routing", "--compare", tmp_path / "saved.json")
    assert "3.00×" in table and "other hardware: an abacus" in table


def test_the_csv_of_layouts_is_timed_line_by_line(bench, capsys, tmp_path):
    assert (
        main(["layouts", "--layers", "1", "--seq-len", "8", "--batch-size", "1", "--format", "csv"])
        == 0
    )
    text = capsys.readouterr().out
    (tmp_path / "gemms.csv").write_text(text.replace(",", ";"), "utf-8-sig", newline="\r\n")
    rows = bench("--csv", tmp_path / "gemms.csv", "--json")["results"]
    assert sum(row["contender"] == "ours" for row in rows) == len(text.splitlines()) - 1
    assert {row["status"] for row in rows} == {"ok"}
    assert any(row["contender"] == "F.grouped_mm" and "wgrad" in row["case"] for row in rows)


@pytest.mark.parametrize(
    ("flag", "text", "cause"),
    [
        ("--csv", "", "no column m"),
        ("--csv", "m,n,k\n", "no matrix products"),
        ("--csv", "m,n,k\n1,2,3\n4,-5,6\n", "line 3: n must be"),
        ("--csv", "m,n,k\n99999999,99999999,8\n", "too large"),
        ("--compare", "[1]", "not the output"),
    ],
)
def test_a_bad_file_is_refused_by_name(bench, tmp_path, flag, text, cause):
    (tmp_path / "file").write_text(text)
    assert cause in bench(flag, tmp_path / "file", status=2)


def test_mistaken_flags_are_refused_with_the_fix(bench):
    assert "Did you mean experts?" in bench("expert", status=2)
    assert "not for gemm" in bench("gemm", "--compile", status=2)
    assert "chooses 4 experts" in bench("gemm", "--experts", 2, status=2)


def test_no_repeats_only_check(capsys):
    assert main(["bench", "routing", *SMALL, "--repeats", "0", "--json"]) == 0
    document = json.loads(capsys.readouterr().out)
    assert [(row["status"], "median_ms" in row) for row in document["results"]] == [
        ("ok", False)
    ] * 2
    assert not document["peaks"]
