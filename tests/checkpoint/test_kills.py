"""Real processes, really killed."""

import json
import multiprocessing
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, contextmanager
from pathlib import Path

import pytest
import torch.distributed as dist

from dsv3.checkpoint.resume.step_folder import StepFolder
from tests import ranks
from tests.checkpoint.runs import assert_same_run, checkpoints, flags, metrics, train

pytestmark = pytest.mark.slow
KILLS, STEPS = 30, 8


def _rank(rank, count, store, out):
    os.environ.update(RANK=str(rank), WORLD_SIZE=str(count))
    if count > 1:
        dist.init_process_group("gloo", store=dist.FileStore(store), rank=rank, world_size=count)
    layout = f"--ep={count}", "--zero=1"
    train(out, "--resume", f"--steps={STEPS}", "--keep-checkpoints=1", *layout)
    if count > 1:
        dist.destroy_process_group()


def _start(count, out):
    store = Path(tempfile.mkdtemp(dir=out.parent), "store")
    fork = multiprocessing.get_context("fork")
    processes = [fork.Process(target=_rank, args=(r, count, str(store), out)) for r in range(count)]
    for process in processes:
        process.start()
    return processes


def _finish(processes):
    for process in processes:
        process.join()
    return [process.exitcode for process in processes]


def _kill_and_resume(folder, count):
    """Runs in a process of its own, which imports once and forks for each run."""
    __import__("dsv3.training.run")
    __import__("torch._dynamo")
    began, chance, landed = time.monotonic(), random.Random(0), []
    assert _finish(_start(count, folder / "unbroken")) == [0] * count
    length = time.monotonic() - began
    while len(landed) < KILLS:
        out = Path(tempfile.mkdtemp(dir=folder))
        processes = _start(count, out)
        # Most are aimed: after a random wait, at the next checkpoint or at the model.
        aim = chance.choice([".", ".", *["checkpoints/.partial-*"] * 3, "model/.dsv3-partial"])
        time.sleep(chance.uniform(0, length) * (aim != "model/.dsv3-partial"))
        while aim != "." and not any(out.glob(aim)) and processes[0].is_alive():
            time.sleep(0.001)
        time.sleep(chance.uniform(0, length / 20) * aim.startswith("checkpoints"))
        for process in chance.sample(processes, count):
            process.kill()
        if _finish(processes)[0] != -signal.SIGKILL:
            continue  # It had finished.
        saving, exporting = any(out.glob("checkpoints/.partial-*")), any(out.glob("model/.dsv3-*"))
        landed.append([str(out), "save" if saving else "export" if exporting else "other"])
        for step in out.glob("checkpoints/step-*"):
            StepFolder(step).verify()
        assert _finish(_start(count, out)) == [0] * count
    (folder / "landed.json").write_text(json.dumps(landed))


@pytest.mark.parametrize("count", [1, 2])
def test_every_sigkill_resumes_to_the_same_weights(out, count):
    done = ranks.run([sys.executable, "-m", "tests.checkpoint.test_kills", out.parent, str(count)])
    assert done.returncode == 0 and "damaged" not in done.stderr, done.stderr[-4000:]
    landed = json.loads(out.with_name("landed.json").read_text())
    places = [place for _, place in landed]
    print({place: places.count(place) for place in set(places)})
    assert len(landed) == KILLS and places.count("save") >= KILLS // 3
    for folder, _ in landed:
        assert_same_run(Path(folder), out.with_name("unbroken"), STEPS)
        assert not list(Path(folder).rglob("*partial*"))


@contextmanager
def torchrun(out, *more, restarts=0, nodes=1):
    """Gives each node's launcher, once the run has a new checkpoint. There are two ranks in all."""
    job = flags(out, "--zero=1", "--steps=24", "--save-every=4", *more)
    meet = ["--rdzv-backend=c10d", f"--rdzv-endpoint=127.0.0.1:{ranks.free_port()}"]
    meet += ["--local-addr=127.0.0.1", f"--nnodes={nodes}", f"--nproc-per-node={2 // nodes}"]
    command = [sys.executable, "-m", "torch.distributed.run", *meet, f"--max-restarts={restarts}"]
    before = set(out.glob("checkpoints/step-*"))
    with ExitStack() as stack:
        log = stack.enter_context(out.with_suffix(".log").open("w"))
        options = {"stdout": log, "stderr": log, "env": ranks.environment()}
        launchers = []
        for _ in range(nodes):
            launchers.append(subprocess.Popen([*command, "-m", "dsv3.run", *job], **options))
            stack.enter_context(launchers[-1])
            stack.callback(launchers[-1].terminate)
        while launchers[0].poll() is None and set(out.glob("checkpoints/step-*")) <= before:
            time.sleep(0.01)
        yield launchers


def ranks_of(launchers):
    lists = (Path(f"/proc/{p.pid}/task/{p.pid}/children").read_text() for p in launchers)
    return [int(pid) for children in lists for pid in children.split()]


@pytest.mark.skipif(sys.platform != "linux", reason="finds the ranks through /proc")
@pytest.mark.parametrize("nodes", [1, 2])
def test_torchrun_saves_on_a_signal_and_restarts_a_killed_rank(out, nodes):
    log = out.with_suffix(".log")
    with torchrun(out) as (launcher,):
        launcher.send_signal(signal.SIGINT if nodes == 1 else signal.SIGTERM)
        launcher.wait(300)
    step = metrics(out)[-1]["step"]
    assert f"Stopped, and saved step {step}" in log.read_text()
    assert f"step-{step}" in checkpoints(out)
    with torchrun(out, "--resume", restarts=2, nodes=nodes) as launchers:
        other, victim = ranks_of(launchers)
        os.kill(victim, signal.SIGKILL)
        killed = time.monotonic()
        while Path(f"/proc/{other}").exists():
            assert time.monotonic() - killed < 60, "The other rank is still there."
            time.sleep(0.01)
        print(f"The other rank ended {time.monotonic() - killed:.1f} s after the kill.")
        assert [launcher.wait(600) for launcher in launchers] == [0] * nodes, log.read_text()
    assert log.read_text().count("Resuming from") == 2
    with torchrun(out.with_name("unbroken")) as (launcher,):
        assert launcher.wait(300) == 0
    assert_same_run(out, out.with_name("unbroken"), 24)


if __name__ == "__main__":
    _kill_and_resume(Path(sys.argv[1]), int(sys.argv[2]))
