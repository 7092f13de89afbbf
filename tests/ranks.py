"""Starting Gloo ranks on loopback. It takes seconds, so one launch should serve many checks."""

import gc
import json
import os
import socket
import subprocess
import sys
import tempfile
from datetime import timedelta
from importlib import import_module
from pathlib import Path

ROOT = Path(__file__).parent.parent


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def environment(**more):
    paths = os.pathsep.join(str(ROOT / folder) for folder in (".", "kernels", "tools"))
    ours = {"PYTHONPATH": paths, "OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo"}
    ours["PYTHONFAULTHANDLER"] = "1"  # A rank that crashes says where it was.
    return os.environ | ours | more


def torchrun(ranks, *arguments):
    """The command that starts `ranks` ranks of `python -m dsv3.run`."""
    meet = ["--master-addr", "127.0.0.1", "--master-port", str(free_port())]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={ranks}", *meet]
    return [*launcher, "-m", "dsv3.run", *map(str, arguments)]


def run(command, timeout=600, **more):
    env = environment(**more)
    return subprocess.run(command, capture_output=True, text=True, env=env, timeout=timeout)


def on_ranks(count, function, *arguments, timeout=800):
    """Call a module-level `function` on `count` ranks. Arguments and results go through JSON."""
    with tempfile.TemporaryDirectory() as folder:
        call = [count, folder, function.__module__, function.__name__, arguments]
        done = run([sys.executable, "-m", "tests.ranks", json.dumps(call)], timeout)
        assert done.returncode == 0, done.stdout[-2000:] + done.stderr[-6000:]
        return [json.loads(Path(folder, f"{rank}.json").read_text()) for rank in range(count)]


def _rank(rank, count, folder, function, arguments):
    import torch.distributed as dist

    store = dist.FileStore(f"{folder}/store", count)
    patience = timedelta(seconds=240)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=count, timeout=patience)
    Path(folder, f"{rank}.json").write_text(json.dumps(function(*arguments)))
    dist.barrier()
    dist.destroy_process_group()


def _main(count, folder, module, name, arguments):
    gc.set_threshold(50_000)  # As in conftest.py.
    import torch.multiprocessing

    # Forking after the imports pays for them once.
    import_module("dsv3.training.trainer")
    call = count, folder, getattr(import_module(module), name), arguments
    torch.multiprocessing.start_processes(_rank, call, count, start_method="fork")


if __name__ == "__main__":
    _main(*json.loads(sys.argv[1]))
