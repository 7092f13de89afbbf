"""Refusing what can't fit in memory, and nothing else."""

import resource
from pathlib import Path

import numpy as np
import pytest
import torch

from dsv3 import Config, Layout, Trainer
from dsv3.errors import UsageError
from dsv3.parallel import capacity
from dsv3.planning import memory
from dsv3.planning.dry_run import Job
from dsv3_tools.__main__ import main

GIB, CPU = 2**30, torch.device("cpu")
V2 = {"self/cgroup": "0::/jobs/ours\n", "jobs/ours/memory.max": "max\n"}
V1 = {"self/cgroup": "5:cpu:/\n4:cpuset,memory:/docker/ours\n0::/\n"}
SWAP = {"meminfo": f"MemTotal: 1 kB\nSwapTotal:   {2**20} kB\n"}


@pytest.fixture
def system(tmp_path, monkeypatch):
    """Writes files that stand for /proc and /sys/fs/cgroup."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(capacity, "PROC", tmp_path)
    monkeypatch.setattr(capacity, "CGROUPS", tmp_path)

    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(str(text))

    return write


def assert_room(size, limit):
    capacity.require_room(size, CPU, "it", "")
    with pytest.raises(UsageError, match=limit):
        capacity.require_room(size + 1, CPU, "it", "")


@pytest.mark.parametrize(
    ("files", "room"),
    [
        (V2 | {"jobs/ours/memory.max": GIB}, GIB),
        (V2 | {"jobs/memory.max": GIB}, GIB),
        ({"self/cgroup": "0::/\n", "memory.max": GIB}, GIB),
        (V2 | SWAP | {"jobs/memory.max": GIB}, 2 * GIB),
        (V2 | SWAP | {"jobs/memory.max": GIB, "jobs/memory.swap.max": 0}, GIB),
        (V1 | {"memory/docker/ours/memory.limit_in_bytes": GIB}, GIB),
        (V1 | {"memory/memory.limit_in_bytes": GIB}, GIB),  # As seen inside a container.
        (V1 | SWAP | {"memory/memory.memsw.limit_in_bytes": GIB}, GIB),
    ],
)
def test_the_containers_limit_counts_and_its_ranks_share_it(system, monkeypatch, files, room):
    system(files)
    assert_room(room, "cgroup")
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert_room(room // 2, "cgroup")


@pytest.mark.parametrize(("kind", "flag"), [(resource.RLIMIT_AS, "v"), (resource.RLIMIT_DATA, "d")])
def test_the_processs_limit_is_each_ranks_own(system, monkeypatch, kind, flag):
    unlimited = resource.RLIM_INFINITY
    monkeypatch.setattr(resource, "getrlimit", lambda k: (GIB if k == kind else unlimited,) * 2)
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "2")
    assert_room(GIB, f"ulimit -{flag}")


@pytest.mark.parametrize(
    ("flags", "named", "fix"),
    [
        ("--seq-len=100000 --batch-size=256", "256 × 100000", "--seq-len=8 --batch-size=2"),
        ("--data=ids.npy", "shape [1, 99999]", "--data=stream.npy --batch-size=1"),
        ("--batch-size=10000000000 --micro-batch-size=1", "--batch-size", "--batch-size=1"),
        ("--set=vocab_size=100000000", "model is too large", "--set=vocab_size=256 --seq-len=8"),
    ],
)
def test_a_step_too_large_is_refused_before_the_model_is_made(
    system, monkeypatch, capsys, flags, named, fix
):
    system(V2 | {"jobs/memory.max": 8 * GIB})
    np.save("ids.npy", ids := np.zeros((1, 99999), np.uint8))
    np.save("stream.npy", ids.reshape(-1))
    command = ["train", "--device=cpu", "--steps=1", *flags.split()]
    with monkeypatch.context() as patch:
        patch.delattr("dsv3.cli.setup.Setup.model")
        assert main(command) == 2
    *warnings, message = capsys.readouterr().err.splitlines()
    assert named in message and "8.0 GiB" in message and not Path("runs").exists()
    assert ["save them flat" in line for line in warnings] == [True] * ("ids.npy" in flags)
    assert "save them flat" not in message
    assert main([*command, *fix.split()]) == 0


@pytest.mark.parametrize("allocate", [lambda: torch.empty(2**60), lambda: np.empty(2**58)])
def test_an_allocators_failure_is_one_message(system, monkeypatch, capsys, allocate):
    monkeypatch.setattr(Trainer, "forward_backward", lambda *_, **__: allocate())
    assert main(["train", "--device=cpu"]) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "out of memory" in message and "--micro-batch-size" in message


LAYOUTS = [
    Layout(),
    Layout(recompute="selective"),
    Layout(recompute="full"),
    Layout(tp=2, sp=True, cp=2, ep=4, recompute="selective"),
    Layout(tp=2, sp=True),
    Layout(pp=2, split=(1, 3)),
]
MORE = [("eager", False), ("triton", False), ("triton", True)]


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize(
    ("backend", "fp8"),
    [("torch", False), *(pytest.param(*x, marks=pytest.mark.slow) for x in MORE)],
)
def test_the_bound_is_below_what_a_traced_step_keeps(layout, backend, fp8):
    config = Config(num_nextn_predict_layers=0)
    layout = layout.resolve(layout.least_world_size, config)
    job = Job(config, layout, 2 * layout.dp, 1, 256, "cuda", torch.bfloat16, backend, fp8=fp8)
    stages = list(memory.estimate(job))
    traced = max(stage["activation_bytes"] for stage in stages)
    if layout.recompute == "full":  # The layer that is redone counts as temporary.
        traced = stages[0]["peak_bytes"] - stages[0]["static_bytes"]
    bound = capacity.activation_bytes(config, layout, 256, 1 if fp8 else 2)
    print(f"The bound is {bound / traced:.0%} of it.")
    assert traced / 8 < bound <= traced
