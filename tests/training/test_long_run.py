"""A leak of a few tensors a step shows only after many steps."""

import subprocess
import sys
import time
from pathlib import Path

import pytest

from tests.ranks import environment, torchrun

STEPS, MIB = 2000, 2**20


def resident_bytes(pid):
    return int(Path(f"/proc/{pid}/status").read_text().split("VmRSS:")[1].split()[0]) * 1024


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="reads the ranks' memory from /proc")
def test_memory_stays_flat_over_2000_steps(tmp_path):
    job = f"--steps {STEPS} --ep 2 --zero 1 --batch-size 4 --seq-len 32 --device cpu --tensorboard"
    command = torchrun(2, *job.split(), "--save-every=100", "--eval-every=100", "--out", tmp_path)
    log, seen = tmp_path / "metrics.jsonl", {}
    with subprocess.Popen(command, env=environment()) as launcher:
        while launcher.poll() is None:
            step = log.read_text().count("\n") if log.exists() else 0
            if 0 < step < STEPS - 20:
                ranks = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text()
                seen[step] = max(map(resident_bytes, ranks.split()))
            time.sleep(1)
    assert launcher.returncode == 0
    fifths = [max(v for s, v in seen.items() if s * 5 // STEPS == n) / MIB for n in range(5)]
    print("The fuller rank's most in each 400 steps, MiB:", [round(size) for size in fifths])
    assert fifths[-1] < fifths[1] + 16  # 14 kB a step, less than one of its hidden states.
