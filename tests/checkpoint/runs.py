"""Very small training runs, made by the command's own code in this process."""

import json
import os
import shutil
import signal
import warnings
from contextlib import contextmanager
from unittest.mock import patch

import numpy as np
import torch
import torch.distributed.checkpoint as dcp

from dsv3 import Trainer
from dsv3.cli import train as command
from dsv3.cli.main import parse

# No degree divides the vocabulary or the dense width. The prediction module puts the embedding on
# two pipeline ranks.
SMALL = {
    "vocab_size": 29,
    "hidden_size": 16,
    "intermediate_size": 21,
    "moe_intermediate_size": 12,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": 0,
    "kv_lora_rank": 8,
    "qk_nope_head_dim": 4,
    "qk_rope_head_dim": 4,
    "v_head_dim": 4,
    "initializer_range": 0.1,
}


def write_tokens(folder):
    np.save(folder / "tokens.npy", np.arange(40 * 9).reshape(40, 9) ** 3 // 7 % 29)


def flags(out, *more):
    """The data is `tokens.npy` beside `out`. Of a flag that is given twice, the last counts."""
    model = [f"--set={name}={value}" for name, value in SMALL.items()]
    run = ["--data", out.parent / "tokens.npy", "--out", out, "--device=cpu", "--backend=torch"]
    recipe = ["--steps=4", "--save-every=2", "--batch-size=4", "--lr=0.01"]
    return [str(flag) for flag in (*model, *run, *recipe, *more)]


def train(out, *more):
    return command.run(parse("dsv3", {"train": command.__name__}, ["train", *flags(out, *more)]))


@contextmanager
def after_step(number, action):
    """Calls `action` once that many steps have been taken within."""
    step, taken = Trainer.step, []

    def counted(trainer):
        taken.append(step(trainer))
        if len(taken) == number:
            action()
        return taken[-1]

    with patch.object(Trainer, "step", counted):
        yield


def signal_after_step(number, which=signal.SIGTERM):
    return after_step(number, lambda: os.kill(os.getpid(), which))


def copy_at_step_2(source, target):
    """As if `source` had been killed just before its last checkpoint."""
    return shutil.copytree(source, target, ignore=shutil.ignore_patterns("step-4", "model"))


def checkpoints(out):
    return sorted(path.name for path in (out / "checkpoints").iterdir())


def metrics(out):
    lines = map(json.loads, (out / "metrics.jsonl").read_text().splitlines())
    return [{k: v for k, v in line.items() if k != "tokens_per_s"} for line in lines]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def saved_tensors(out, step=4):
    """Whole tensors, read by torch's own loader."""
    path = out / "checkpoints" / f"step-{step}"
    found = dcp.FileSystemReader(path).read_metadata().state_dict_metadata
    tensors = {name: torch.empty(t.size, dtype=t.properties.dtype) for name, t in found.items()}
    with warnings.catch_warnings(action="ignore"):
        dcp.load(tensors, checkpoint_id=path, no_dist=True)
    return tensors


def assert_same_run(ours, theirs, step=4):
    assert metrics(ours) == metrics(theirs)
    assert contents(ours / "model") == contents(theirs / "model") != {}
    torch.testing.assert_close(
        saved_tensors(ours, step), saved_tensors(theirs, step), rtol=0, atol=0
    )
