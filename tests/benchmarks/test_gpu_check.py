import json
import shutil
import sys
import threading
import time
from pathlib import Path

import pytest
import torch

from dsv3.cli.main import RANK_COMMANDS, parse
from dsv3.config import Config
from dsv3_kernels.tuning import FILE
from dsv3_tools.__main__ import main as dsv3
from dsv3_tools.benchmarks import SUITES
from dsv3_tools.benchmarks.report import read_saved
from dsv3_tools.gpu_check import __main__ as command
from dsv3_tools.gpu_check import process, results, schedule, training
from dsv3_tools.gpu_check.plan import ROOT, Step, plan
from dsv3_tools.gpu_check.results import LATE, OK, UNFINISHED, Result


@pytest.fixture(autouse=True)
def _elsewhere(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def script(name, code, gib=1):
    return Step(name, ["-S", "-c", code], gib)


def result(status=OK, stdout=""):
    return Result("python", status, 1.0, stdout, "")


@pytest.fixture
def check(monkeypatch):
    """Runs the command on the given steps, and gives its exit status."""

    def run(steps, *flags):
        monkeypatch.setattr(command, "plan", lambda *_: steps)
        return command.main(["--rehearse", *map(str, flags)])

    return run


@pytest.mark.slow
def test_every_step_runs_on_a_cpu(tmp_path):
    assert command.main(["--rehearse", "--seconds", "3000", "--out", "out"]) == 0
    report = Path("out/report.md").read_text()
    assert "skipped" in report and "TFLOP/s" in report and "eager's" in report
    assert {key[0] for key in read_saved(Path("out/bench.json"))[1]} == set(SUITES) - {"cpu"}


def test_benchmarks_become_tables_and_one_file_that_bench_can_read(check, monkeypatch, capsys):
    def in_this_process(step, *_):
        capsys.readouterr()
        assert dsv3(step.arguments[2:]) == 0
        return result(stdout="A library's greeting\n" + capsys.readouterr().out)

    monkeypatch.setattr(process, "take", in_this_process)
    steps = [step._replace(warm_up=None) for step in plan(rehearsal=True)]
    assert check(steps, "--only", "v3-decode", "kimi", "--out", "o") == 0
    assert "TFLOP/s" in Path("o/report.md").read_text()
    assert {key[0] for key in read_saved(Path("o/bench.json"))[1]} == {
        "decode",
        "routing",
        "experts",
    }


def test_the_steps_for_a_gpu_have_no_typo_and_leave_nothing_out():
    steps, suites = plan(rehearsal=False), set()
    for step in steps + [step.warm_up for step in steps if step.warm_up]:
        module, *words = step.arguments[1:]
        if module == "pytest":
            assert (ROOT / words[0]).is_file()
            continue
        words = words if module == "dsv3_tools" else ["train", *words]
        args = parse("dsv3", RANK_COMMANDS | {"bench": "dsv3_tools.bench"}, words)
        assert args.device == "cuda" and Config.load(args.model).override(args.set)
        assert (step.gib is None) == bool(getattr(args, "repeats", 0))  # What is timed runs alone.
        suites |= set(getattr(args, "suites", []))
    assert suites == set(SUITES) - {"cpu"}
    assert len({step.name for step in steps}) == len(steps)
    assert any("tests/generation/test_generate.py" in step.arguments for step in steps)
    assert not any("fp8" in word for step in plan(False, fp8=False) for word in step.arguments)


def test_the_gpu_tests_need_no_optional_package_and_each_is_in_one_shard(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    files = {step.arguments[2] for step in plan(False) if "pytest" in step.arguments}
    code = f"""
import sys, pytest
sys.modules.update(hypothesis=None, transformers=None, chardet=None)
for shard in "1/1", "1/2", "2/2":
    assert not pytest.main([*{sorted(files)}, "-m", "gpu", "--co", "-q", f"--shard={{shard}}"])
    print("=end=")
"""
    found = process.take(Step("tests", ["-c", code]), 800, tmp_path)
    assert found.status == OK, found.stdout + found.stderr
    whole, odd, even, _ = (
        [line for line in part.splitlines() if "::" in line] for part in found.stdout.split("=end=")
    )
    assert odd and even and sorted(odd + even) == sorted(whole)


def test_a_failure_a_crash_or_a_hang_does_not_stop_the_rest(check):
    steps = [
        script("hangs", "import time\ntry: time.sleep(600)\nfinally: print('half', 'done')"),
        script("fails", "raise SystemExit('the' + ' cause')"),
        script("crashes", "import os; os.kill(os.getpid(), 9)"),
        script("works", "print(6 * 7)", None),
    ]
    assert check(steps, "--seconds", 8, "--out", "out") == 1
    report = Path("out/report.md").read_text()
    for words in "hangs | OUT OF TIME", "half done", "fails | FAILED", "the cause":
        assert words in report
    assert "crashes | FAILED" in report and "works | ok" in report and "\n42\n" in report


@pytest.mark.skipif(sys.platform != "linux", reason="it reads /proc")
def test_a_late_steps_workers_end_with_it(tmp_path):
    code = """
import subprocess, time
print(subprocess.Popen(["sleep", "60"], start_new_session=True).pid)
time.sleep(60)
"""
    found = process.take(script("late", code), 3, tmp_path)
    stat = Path(f"/proc/{int(found.stdout)}/stat")
    for _ in range(100):
        try:
            state = stat.read_text().split()[2]
        except OSError:
            state = "Z"
        if state == "Z":
            break
        time.sleep(0.1)
    assert (found.status, state) == (LATE, "Z")


def test_steps_share_cores_and_memory_and_a_benchmark_has_the_gpu_alone(tmp_path, monkeypatch):
    active, company, three = set(), {}, threading.Barrier(3, timeout=60)
    (record := tmp_path / "digest" / FILE).parent.mkdir()

    def take(step, *_):
        active.add(step.name)
        if step.name in "acd":
            three.wait()
        company[step.name] = set(active), record.exists()
        if step.name in "acd":
            three.wait()
        record.write_text("a tile")
        active.remove(step.name)
        return result()

    monkeypatch.setattr(process, "take", take)
    sizes = {"a": 5, "b": 9, "c": 1, "d": 1, "e": 1, "x": None, "y": None, "z": 1}
    steps = [Step(name, [], gib) for name, gib in sizes.items()]
    ended = dict(schedule.run(steps, schedule.Room(3, 8, tmp_path), float("inf"), 100))
    assert list(ended)[-3:] == ["x", "y", "z"] and ended.keys() == sizes.keys()
    assert company["a"][0] == set("acd") and company["b"][0] == {"b"}
    # What was tuned in a crowd is forgotten, and what a benchmark tuned is kept.
    assert (company["x"], company["y"]) == (({"x"}, False), ({"y"}, True))


def test_a_step_that_ran_out_of_memory_beside_others_runs_again_alone(tmp_path, monkeypatch):
    def take(step, *_):
        return result("FAILED", "CUDA out of memory") if step.gib else result()

    monkeypatch.setattr(process, "take", take)
    warm_up = Step("warm-up", [], 1)
    steps = [Step("test", [], 1), warm_up, Step("bench", [], None, warm_up)]
    ended = schedule.run(steps, schedule.Room(1, 8, tmp_path), float("inf"), 100)
    assert [(name, found.status) for name, found in ended] == [
        ("test", "FAILED"),
        ("warm-up", "FAILED"),
        ("test", OK),
        ("bench", OK),
    ]


def test_the_deadline_leaves_a_step_unfinished_and_starts_no_other(tmp_path):
    steps = [script("long", "import time; time.sleep(600)", None), script("next", "")]
    ended = schedule.run(steps, schedule.Room(2, 8, tmp_path), time.monotonic() + 1, 100)
    assert [(name, found.status) for name, found in ended] == [("long", UNFINISHED)]


def test_a_second_run_takes_the_new_steps_first_and_warms_up_only_for_them():
    steps = [Step(name, [], 1) for name in ("hung", "passed", "cut")]
    steps += [Step(name, [], None, Step(f"for {name}", [], 1)) for name in ("timed", "untimed")]
    earlier = {"hung": LATE, "passed": OK, "cut": UNFINISHED, "timed": OK}
    queue = schedule.remaining(steps, {name: result(status) for name, status in earlier.items()})
    assert [step.name for step in queue] == ["cut", "for untimed", "untimed", "hung"]


def test_a_second_run_goes_on_but_never_from_other_code(check, tmp_path, monkeypatch, capsys):
    log, source = tmp_path / "log", tmp_path / "kernels/kernel.py"
    steps = [script(n, f"open({str(log)!r}, 'a').write({n!r})", None) for n in "ab"]
    source.parent.mkdir()
    source.write_text("old")
    monkeypatch.setattr(command, "ROOT", tmp_path)
    assert check(steps, "--only", "a") == 0
    (first,) = Path("runs").glob("gpu-check-*/results.json")
    assert "b | not run" in first.with_name("report.md").read_text()
    shutil.copy(first, "carried.json")
    assert check(steps) == 0 and log.read_text() == "ab"
    assert check(steps, "--resume", "carried.json", "--out", "new") == 0
    assert log.read_text() == "abb" and "a | ok" in Path("new/report.md").read_text()

    source.write_text("new")
    assert check(steps, "--out", "new") == 2 and "other code" in capsys.readouterr().err
    assert check(steps, "--resume", "new", "--only", "b", "--out", "newer") == 0
    assert log.read_text() == "abbb" and "a | not run" in Path("newer/report.md").read_text()
    assert results.fingerprint(tmp_path, "one GPU") != results.fingerprint(tmp_path, "another")


def test_a_result_is_written_before_the_next_step_starts(check, tmp_path):
    reader = f"print(open({str(tmp_path / 'out/report.md')!r}).read())"
    assert check([script("first", "", None), script("second", reader, None)], "--out", "out") == 0
    steps = json.loads(Path("out/results.json").read_text())["steps"]
    assert "first | ok" in steps["second"]["stdout"]


@pytest.mark.parametrize(
    ("step", "name", "value"),
    [(0, "loss", 5.05), (0, "grad_norm", 2.2), (2, "loss", 5.3), (1, "loss", float("nan"))],
)
def test_training_fails_where_it_leaves_eager(monkeypatch, capsys, step, name, value):
    eager = [{"step": n + 1, "loss": 5.0, "grad_norm": 2.0} for n in range(3)]
    runs = {"eager": eager, "triton": [row | {"loss": 5.001} for row in eager]}
    monkeypatch.setattr(training, "train", lambda backend, _: runs[backend])
    assert training.main([]) == 0
    runs["triton"][step][name] = value
    assert training.main([]) == 1 and f"At step {step + 1}, {name}" in capsys.readouterr().out


def test_mistakes_are_refused_with_the_fix(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    Path("report.md").write_text("[1]")
    for flags, words in (
        ("--out new", "--rehearse"),
        ("--rehearse --out .", "not an empty folder"),
        ("--rehearse --only trainig", "Did you mean training?"),
        ("--rehearse --resume report.md", "not the results.json"),
    ):
        assert command.main(flags.split()) == 2 and words in capsys.readouterr().err
    assert [path.read_text() for path in Path().iterdir()] == ["[1]"]


def test_a_host_without_safetensors_is_told_so(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "safetensors", None)
    assert command.main(["--rehearse"]) == 2
    assert "pip install safetensors" in capsys.readouterr().err
