"""The commands as users run them."""

import json
import subprocess
import sys

import numpy as np
import pytest
import torch

import dsv3
from dsv3.cli.main import RANK_COMMANDS, main
from tests.ranks import ROOT, environment, free_port, run, torchrun

SHORT = ["--steps", "3", "--batch-size", "4", "--seq-len", "16", "--device", "cpu"]


def metrics(out):
    return [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]


def curve(out):
    return [m[key] for m in metrics(out) for key in ("loss", "grad_norm", "eval_loss") if key in m]


def train(*flags):
    return main("dsv3", RANK_COMMANDS, ["train", *map(str, flags)])


@pytest.mark.sweep
def test_the_kernels_on_two_ranks_follow_one_eager_rank(short_run, tmp_path):
    flags = ["--ep", 2, "--backend", "triton", "--out", tmp_path]
    done = run(torchrun(2, *SHORT, *flags), TRITON_INTERPRET="0")
    assert done.returncode == 0, done.stderr
    assert done.stdout.count("backend triton (interpreted)") == done.stdout.count("step 3/3") == 1
    assert "\x1b" not in done.stdout
    assert curve(tmp_path) == pytest.approx(curve(short_run), rel=1e-4)
    tokens = torch.arange(20)[None]
    ours, theirs = (dsv3.load_pretrained(out / "model")(tokens) for out in (tmp_path, short_run))
    torch.testing.assert_close(ours, theirs, atol=1e-3, rtol=0)


@pytest.mark.slow
@pytest.mark.parametrize(("ranks", "layout"), [(1, ""), (4, "--tp 2 --cp 2 --ep 2")])
def test_the_main_job_on_the_kernels_follows_eager(short_run, tmp_path, ranks, layout):
    flags = [*layout.split(), "--backend", "triton", "--out", tmp_path]
    done = run(torchrun(ranks, *SHORT, *flags), timeout=3000)
    assert done.returncode == 0, done.stderr
    print(curve(tmp_path), curve(short_run))
    assert curve(tmp_path) == pytest.approx(curve(short_run), rel=1e-4)


@pytest.mark.sweep
def test_two_agents_train_as_two_nodes(short_run, tmp_path):
    meet = ["--nnodes=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", *meet]
    job = ["-m", "dsv3.run", *SHORT, "--pp", "2", "--out", str(tmp_path)]
    agents = [
        subprocess.Popen([*launcher, f"--node-rank={node}", *job], env=environment())
        for node in (0, 1)
    ]
    try:
        assert [agent.wait(300) for agent in agents] == [0, 0]
    finally:
        for agent in agents:
            agent.terminate()
    assert curve(tmp_path) == pytest.approx(curve(short_run), rel=1e-4)


def test_verify_prints_json_alone():
    done = run(torchrun(2, "verify", *SHORT, "--tp", 2, "--sp", "--ep", 2, "--json"))
    assert done.returncode == 0, done.stderr
    report = json.loads(done.stdout)
    assert report["ok"] and sum(check["kind"] == "gradient" for check in report["checks"]) > 70


def test_verify_fails_and_names_the_module_when_a_backend_is_wrong(monkeypatch, capsys):
    backend = dsv3.DeepseekV3(dsv3.Config(), "torch").backend
    experts = type(backend).experts
    monkeypatch.setattr(type(backend), "experts", lambda *args: 1.01 * experts(*args))
    assert main("dsv3", RANK_COMMANDS, ["verify", *SHORT]) == 1
    assert "first fault is in the output of model.layers.1.mlp" in capsys.readouterr().out


SABOTAGE = """
import os, signal, sys, time
from dsv3.cli.main import RANK_COMMANDS, main
from dsv3.training.trainer import Trainer
def hang():
    signal.signal(signal.SIGTERM, signal.SIG_DFL)  # Or torchrun waits 30 seconds to kill it.
    time.sleep(500)
if os.environ["RANK"] == "1":
    Trainer.step = lambda self: {fault}
sys.exit(main("", RANK_COMMANDS, default="train"))
"""


@pytest.mark.parametrize(
    ("fault", "shown", "timeout"),
    [("1 / 0", "rank 1: failed", 600), ("hang()", "rank 0: another rank stopped", 10)],
)
@pytest.mark.sweep
def test_when_a_rank_fails_all_end_and_only_the_first_error_shows(tmp_path, fault, shown, timeout):
    (tmp_path / "sabotage.py").write_text(SABOTAGE.format(fault=fault))
    command = torchrun(2, *SHORT, "--ep", 2, "--timeout", timeout, "--out", tmp_path / "out")
    at = command.index("dsv3.run")
    command[at - 1 : at + 1] = [str(tmp_path / "sabotage.py")]
    done = run(command, timeout=200)
    assert done.returncode == 1
    assert done.stderr.count("error: rank") == done.stderr.count(shown) == 1, done.stderr


def test_a_folder_that_holds_a_run_is_refused_and_left_alone(short_run, capsys):
    before = metrics(short_run)
    assert train(*SHORT, "--out", short_run) == 2
    assert "already holds a run" in capsys.readouterr().err and metrics(short_run) == before


def test_each_run_without_out_gets_a_new_folder(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    for _ in range(2):
        assert train(*SHORT, "--steps", 1, "--json") == 0
    folders = {json.loads(line)["out"] for line in capsys.readouterr().out.splitlines()}
    assert len(folders) == 2


def test_fine_tuning_logs_the_folders_own_loss_on_ready_made_rows(short_run, tmp_path):
    rows = torch.randint(256, (4, 11))
    np.save(tmp_path / "rows.npy", rows.numpy())
    flags = ["--data", tmp_path / "rows.npy", "--steps", 1, "--batch-size", 4, "--device", "cpu"]
    assert train("--model", short_run / "model", *flags, "--out", tmp_path / "out") == 0
    logits = dsv3.load_pretrained(short_run / "model")(rows[:, :-1])
    expected = torch.nn.functional.cross_entropy(logits.mT, rows[:, 1:]).item()
    assert metrics(tmp_path / "out")[0]["loss"] == pytest.approx(expected, rel=1e-5)


def test_a_run_that_blows_up_stops_and_says_where(tmp_path, capsys):
    assert train(*SHORT, "--lr", "1e18", "--steps", 9, "--out", tmp_path) == 1
    assert "not updated" in capsys.readouterr().err and not (tmp_path / "model").exists()


@pytest.mark.slow
def test_make_run_learns_english_and_uses_every_expert(tmp_path):
    done = run(["make", "-C", str(ROOT), "run", f"ARGS=--out {tmp_path}"], timeout=1500)
    assert done.returncode == 0, done.stderr
    last = metrics(tmp_path)[-1]
    print(last)
    assert last["eval_loss"] < 2.3 and last["unused_experts"] == 0


@pytest.mark.slow
def test_the_main_command_at_its_default_size_matches_eager(tmp_path):
    for backend in ("triton", "eager"):
        flags = ["--ep", 2, "--backend", backend, "--steps", 3, "--dtype", "float32"]
        done = run(torchrun(2, *flags, "--device", "cpu", "--out", tmp_path / backend))
        assert done.returncode == 0, done.stderr
    assert curve(tmp_path / "triton") == pytest.approx(curve(tmp_path / "eager"), rel=1e-4)
