import json
import sys
from contextlib import redirect_stderr, redirect_stdout

import pytest
import torch

from dsv3.cli.main import RANK_COMMANDS, parse
from dsv3.presets import PRESETS
from dsv3_tools import gpu_check
from dsv3_tools.__main__ import main as dsv3
from dsv3_tools.benchmarks import SUITES
from dsv3_tools.gpu_check import Step


def assert_rehearsed(out):
    assert gpu_check.main(["--rehearse", "--seconds", "3000", "--out", str(out)]) == 0
    report = (out / "report.md").read_text()
    assert "skipped" in report and "TFLOP/s" in report and (out / "run/metrics.jsonl").exists()
    rows = [row for path in out.glob("*.json") for row in json.loads(path.read_text())["results"]]
    assert {row["suite"] for row in rows} >= {"routing", "gemm", "experts", "block", "step"}


def test_every_step_runs_on_a_cpu(tmp_path, monkeypatch):
    """Our own commands run in this process, which spares five imports of torch."""
    start = gpu_check._within

    def run(seconds, command, stdout, stderr, **options):
        if command[2] == "pytest":
            return start(seconds, command, stdout=stdout, stderr=stderr, **options)
        with redirect_stdout(stdout), redirect_stderr(stderr):
            return "FAILED" if dsv3(command[3:]) else "ok"

    monkeypatch.setattr(gpu_check, "_within", run)
    assert_rehearsed(tmp_path / "out")


@pytest.mark.slow
def test_every_step_runs_in_its_own_process(tmp_path):
    assert_rehearsed(tmp_path / "out")


def test_the_flags_for_a_gpu_have_no_typo(tmp_path):
    commands = RANK_COMMANDS | {"bench": "dsv3_tools.bench"}
    for step in gpu_check.plan(tmp_path, rehearsal=False)[1:]:
        args = parse("dsv3", commands, step.arguments[2:])
        assert args.device == "cuda" and set(getattr(args, "suites", [])) <= set(SUITES)
        assert args.model in PRESETS


def test_a_failure_or_a_hang_does_not_stop_the_rest(tmp_path):
    steps = [
        Step("hangs", ["-c", "import time; time.sleep(600)"], 1),
        Step("fails", ["-c", "raise SystemExit('the' + ' cause')"], 300),
        Step("works", ["-c", "print(6 * 7)"], 300),
    ]
    assert gpu_check.check(steps, tmp_path, 300, "Title") == 1
    report = (tmp_path / "report.md").read_text()
    for words in "hangs | OUT OF TIME", "fails | FAILED", "the cause", "works | ok", "\n42\n":
        assert words in report


def test_a_late_step_may_still_print_what_it_has_found(tmp_path):
    script = "import time\ntry: time.sleep(600)\nfinally: print('half done')"
    result = gpu_check.take(Step("late", ["-S", "-c", script], 1), tmp_path, 3)
    assert result["status"] == "OUT OF TIME" and result["output"].startswith("half done")


def test_the_gpu_tests_need_no_optional_package_or_plugin(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "hypothesis", None)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    hide = "sys.modules.update(hypothesis=None, transformers=None, safetensors=None)"
    script = f"import sys, pytest; {hide}; sys.exit(pytest.main())"
    arguments = gpu_check.plan(tmp_path, rehearsal=False)[0].arguments[2:]
    result = gpu_check.take(Step("tests", ["-c", script, *arguments, "--co"], 1), tmp_path, 800)
    assert result["status"] == "ok", result["output"]


def test_no_gpu_and_a_used_folder_are_refused_with_the_fix(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    assert gpu_check.main(["--out", str(tmp_path / "new")]) == 2
    assert "--rehearse" in capsys.readouterr().err and not (tmp_path / "new").exists()
    (tmp_path / "report.md").write_text("mine")
    assert gpu_check.main(["--rehearse", "--out", str(tmp_path)]) == 2
    assert (tmp_path / "report.md").read_text() == "mine"
