"""How a run ends: diverged, signalled, or with nowhere to print."""

import json
import math
import os
import pty
import shlex
import signal
import subprocess
import sys
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest

from dsv3.training import logs, loop
from dsv3.training.run import Run
from tests import ranks
from tests.checkpoint.runs import checkpoints, metrics, signal_after_step
from tests.cli.short import SHORT, strict_json

DSV3 = [sys.executable, "-m", "dsv3_tools"]
ENDLESS = "--steps=1000000", "--out=run"
RUN = Path("run")


@pytest.mark.parametrize(
    "flags",
    [
        "--steps=1",
        "--steps=1 --data=ids.npy",  # Nothing is held out.
        "--steps=5 --eval-every=1",
        "--steps=5 --save-every=1",
        "--steps=5 --json",  # With a signal.
    ],
)
def test_a_diverged_step_is_never_saved(dsv3, flags):
    np.save("ids.npy", np.arange(200))
    with signal_after_step(1) if "--json" in flags else nullcontext():
        done = dsv3(*SHORT, "--lr=1e12", "--out=run", *flags.split())
    assert done.status == 1 and "Step 1: " in done.err and "not finite" in done.err
    assert not (RUN / "model").exists() and not list(RUN.glob("checkpoints/*"))
    assert "nan" not in done.out and strict_json(RUN) and len(metrics(RUN)) == 1


def test_the_last_step_fails_where_only_the_next_gradient_would(dsv3):
    """At these rates the norms overflow, which leaves a finite loss."""
    errors = []
    for power in range(5, 9):
        flags = "train", "--set=num_hidden_layers=2", "--batch-size=2", "--seq-len=16"
        errors.append(dsv3(*flags, "--steps=1", f"--lr=1e{power}").err)
    assert any("The loss is finite, but not the gradient" in error for error in errors)


def test_a_diverged_checkpoint_from_before_is_not_made_a_model(dsv3, monkeypatch):
    flags = *SHORT, "--lr=1e12", "--steps=1", "--out=run"
    with monkeypatch.context() as patch:
        patch.setattr(Run, "_require_finite", lambda *_, **__: None)
        assert dsv3(*flags).status == 0
    assert dsv3(*flags, "--resume").status == 1


def test_a_nan_in_an_earlier_log_is_not_written_again(tmp_path):
    (tmp_path / logs.METRICS).write_text('{"step": 1, "loss": 2.0, "eval_loss": NaN}\n')
    logs.rewind(tmp_path, logs.Position(2, 0, {}, {"step": 2, "eval_loss": math.inf}))
    assert strict_json(tmp_path) == [{"step": 1, "loss": 2.0}, {"step": 2}]


def test_trying_the_weights_changes_no_number(dsv3, monkeypatch):
    flags = *SHORT, "--steps=3", "--save-every=1", "--dtype=bfloat16"
    dsv3(*flags, "--out=run")
    monkeypatch.setattr(loop, "require_finite", lambda *_: None)
    dsv3(*flags, "--out=untried")
    assert metrics(RUN) == metrics(Path("untried"))


@pytest.fixture
def disposition():
    before = {}
    yield lambda number, handler: before.update({number: signal.signal(number, handler)})
    for number, handler in before.items():
        signal.signal(number, handler)


@pytest.mark.parametrize("name", ["SIGHUP", "SIGUSR1", "SIGUSR2", "SIGXCPU"])
def test_a_hangup_or_a_schedulers_warning_saves(dsv3, disposition, name):
    disposition(number := getattr(signal, name), signal.SIG_DFL)
    with signal_after_step(2, number):
        assert dsv3(*SHORT, *ENDLESS).status == 128 + number
    assert checkpoints(RUN) == ["step-2"] and signal.getsignal(number) == signal.SIG_DFL


def test_under_nohup_a_hangup_stays_ignored(dsv3, disposition):
    disposition(signal.SIGHUP, signal.SIG_IGN)
    with signal_after_step(1, signal.SIGHUP):
        assert dsv3(*SHORT, "--steps=3", "--out=run").status == 0
    assert checkpoints(RUN) == ["step-3"]


def shell(line):
    env = ranks.environment(PYTHONUNBUFFERED="")
    command = ["bash", "-o", "pipefail", "-c", line]
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=200)


def assert_saved_its_last_step():
    assert checkpoints(RUN) == [f"step-{metrics(RUN)[-1]['step']}"]


def test_output_piped_to_head_saves(dsv3):
    done = shell(f"{shlex.join([*DSV3, *SHORT, *ENDLESS])} | head -2")
    assert done.returncode == 141 and "Stopped, and saved step" in done.stderr
    assert "Traceback" not in done.stderr and "Exception" not in done.stderr
    assert_saved_its_last_step()


@pytest.mark.parametrize(("stream", "more"), [("stdout", []), ("stderr", ["--json"])])
def test_output_to_a_full_disk_saves(dsv3, monkeypatch, stream, more):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, stream, full)
        assert dsv3(*SHORT, *ENDLESS, *more).status == 141
    assert_saved_its_last_step()


def test_a_report_that_cannot_be_printed_is_no_success(dsv3, monkeypatch):
    with Path("/dev/full").open("w") as full, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", full)
        done = dsv3(*SHORT, "--steps=1", "--out=run", "--json")
    assert done.status == 141 and "No space left" in done.err and (RUN / "model").exists()


@pytest.mark.parametrize("stream", ["stdout", "stderr"])
def test_a_closed_stream_stops_nothing_and_spoils_no_json(dsv3, monkeypatch, stream):
    with monkeypatch.context() as patch:
        patch.setattr(sys, stream, None)
        done = dsv3(*SHORT, "--steps=1", *["--json"] * (stream == "stderr"))
        getattr(sys, stream).close()
    assert done.status == 0 and (stream == "stdout" or json.loads(done.out)["finished"])


@pytest.mark.parametrize("command", ["--help", "memory --backend=torch", "memory --json"])
def test_a_tool_whose_reader_has_gone_ends_quietly(dsv3, monkeypatch, command):
    reader, writer = os.pipe()
    os.close(reader)
    with os.fdopen(writer, "w") as pipe, monkeypatch.context() as patch:
        patch.setattr(sys, "stdout", pipe)
        done = dsv3(*command.split())
    assert (done.status, done.err) == (141, "")


@pytest.mark.parametrize("count", [1, pytest.param(2, marks=pytest.mark.slow)])
def test_a_terminal_that_closes_saves(dsv3, count):
    command = [*DSV3, *SHORT, *ENDLESS] if count == 1 else ranks.torchrun(2, *SHORT, *ENDLESS)
    terminal, device = pty.openpty()
    streams = dict.fromkeys(("stdin", "stdout", "stderr"), device)
    command = ["env", "--default-signal=HUP", "setsid", "--ctty", *command]
    with subprocess.Popen(command, env=ranks.environment(TERM="xterm"), **streams) as process:
        try:
            os.close(device)
            seen = b""
            while b"tokens/s" not in seen:
                seen += os.read(terminal, 4096)
            os.close(terminal)
            assert process.wait(100) == 129 or count > 1
        finally:
            process.terminate()
    assert_saved_its_last_step()


@pytest.mark.slow
@pytest.mark.parametrize("layout", ["--pp=2", "--ep=2 --zero=3"])
def test_a_diverged_last_step_fails_on_all_ranks(dsv3, layout):
    flags = "--steps=1", "--lr=1e12", "--out=run", "--data=ids.npy", *layout.split()
    np.save("ids.npy", np.arange(200))
    done = ranks.run(ranks.torchrun(2, *SHORT, *flags))
    assert done.returncode == 1 and done.stderr.count("error: Step 1: ") == 1, done.stderr
    assert not (RUN / "model").exists() and not list(RUN.glob("checkpoints/*"))
