"""Real Gloo runs to hold the reports against. `python -m tests.planning.real_runs` prints the
table of docs/planning.md."""

import gc
import json
import warnings
from collections import Counter
from unittest.mock import patch
from weakref import WeakSet, finalize

import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import dsv3
from dsv3.checkpoint.hf.fp8_models import fresh_model
from dsv3.cli.main import parse
from dsv3.parallel.build import build
from dsv3.parallel.parallelize import fill_fresh
from dsv3.planning.dry_run import steered
from dsv3.planning.memory import estimate
from dsv3.planning.tracing import observe
from dsv3.torch_private import is_phantom, local
from dsv3_tools.jobs import job_from
from tests.ranks import on_ranks

RANKS = 4
# Deep enough that one traced layer has to stand for several.
MEMORY_MODEL = "--set num_hidden_layers=10 --set vocab_size=1000 --batch-size 8 --seq-len 64"
MEMORY_RUNS = [
    "--ep 2 --zero 1 --dtype bfloat16",
    "--pp 2 --ep 2 --schedule dualpipev --recompute selective",
    "--tp 2 --ep 4 --sp --zero 3 --micro-batch-size 2",
    "--pp 2 --tp 2 --recompute full --backend eager --micro-batch-size 2",
    "--backend eager",
    "--tp 4 --sp --recompute selective --dtype bfloat16",
    "--cp 2 --ep 2 --etp 2 --zero 1 --recompute full",
    "--zero 3 --dtype bfloat16 --backend eager",
    "--pp 4 --micro-batch-size 1",
    "--pp 2 --schedule gpipe --zero 3 --micro-batch-size 1",
    "--pp 2 --tp 2 --schedule interleaved --dtype bfloat16 --micro-batch-size 2",
    "--pp 2 --ep 2 --schedule zero-bubble --zero 1 --micro-batch-size 1",
    "--tp 2 --zero 1 --optimizer muon --qk-clip 100 --recompute full",
    "--ep 2 --optimizer muon --seq-len 8",  # Muon's scratch memory makes the peak.
    "--pp 2 --zero 3 --optimizer muon --dtype bfloat16",
    "--ep 4 --lora-rank 8 --lora-targets o_proj,experts --dtype bfloat16",
    "--pp 2 --zero 3 --lora-rank 8 --optimizer muon",
    "--tp 2 --ep 2 --zero 1 --lora-rank 8 --fp8",
    "--ep 4 --gpus-per-node 2 --recompute selective",
    "--ep 4 --gpus-per-node 2 --overlap --zero 1",
    "--ep 2 --overlap --zero 3 --recompute full --batch-size 16 --micro-batch-size 1",
    "--pp 2 --ep 2 --overlap --micro-batch-size 1 --batch-size 16",
    "--pp 2 --ep 2 --overlap --schedule dualpipev --micro-batch-size 1 --batch-size 16",
    "--pp 4 --schedule dualpipev --recompute full --micro-batch-size 1 --batch-size 16",
]


def job_of(flags):
    words = ["layouts", "--device", "cpu", "--world-size", str(RANKS), *flags.split()]
    args = parse("dsv3", {"layouts": "dsv3_tools.layouts"}, words)
    return job_from(args, training=args.phase == "backward"), args.phase


def real_model(job):
    options = {"layout": job.layout, "dtype": job.dtype, "backend": job.backend, "lora": job.lora}
    if job.lora and job.fp8:
        return fresh_model(job.config, **options)
    model = build(job.config, **options)
    fill_fresh(model)
    return model


def real_trainer(job):
    options = {"micro_batch_size": job.micro_batch_size, "fp8": job.fp8, "qk_clip": job.qk_clip}
    trainer = dsv3.Trainer(real_model(job), job.optimizer, **options)
    shape = job.batch_size // trainer.data_ranks, job.seq_len + 1
    generator = torch.Generator().manual_seed(trainer.data_rank)
    return trainer, torch.randint(job.config.vocab_size, shape, generator=generator)


def live_reports(runs):
    """The report of a live dry run, and the linears of a whole step under the real schedule."""
    found = []
    for job, phase in map(job_of, runs):
        report, step = observe(real_model(job), job, phase).to_dict(), None
        if phase == "backward":
            trainer, tokens = real_trainer(job)
            routes = job.routes(dist.get_rank())
            with steered(trainer.model, routes), dsv3.record(trainer.model) as whole:
                trainer.forward_backward(tokens)
            step = Counter(map(json.dumps, whole.linears))
        found.append([report, step])
    return found


class Tally(TorchDispatchMode):
    """The bytes of the living storages made inside. It shares no code with `MemoryTracker`."""

    def __init__(self):
        super().__init__()
        self.sizes, self.now, self.peak, self.known = {}, 0, 0, WeakSet()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if DTensor in types:
            return NotImplemented
        result = op(*args, **kwargs or {})
        for tensor in [] if is_phantom() else tree_leaves(result):
            if isinstance(tensor, torch.Tensor) and tensor.is_cpu:
                self.note(tensor.untyped_storage())
        return result

    def note(self, storage):
        if storage not in self.known:
            self.known.add(storage)
            finalize(storage, self.set, id(storage), 0)
        self.set(id(storage), storage.nbytes())

    def set(self, key, size):
        self.now += size - self.sizes.get(key, 0)
        self.sizes[key], self.peak = size, max(self.peak, self.now)


def measured_memory(runs):
    """Static and peak bytes in the second step, with the routers making their own choices."""
    warnings.simplefilter("ignore")
    resize, found = torch.UntypedStorage.resize_, []
    for flags in runs:
        job, tally = job_of(f"{MEMORY_MODEL} {flags}")[0], Tally()

        def resized(storage, size, tally=tally):
            resize(storage, size)
            tally.note(storage)

        with tally, patch.object(torch.UntypedStorage, "resize_", resized):
            trainer, tokens = real_trainer(job)
            trainer.forward_backward(tokens)
            trainer.step()
            gc.collect()
            tally.peak = tally.now
            trainer.forward_backward(tokens)
            static = _static_bytes(trainer)
            trainer.step()
        found.append([static, tally.peak])
    return found


def _static_bytes(trainer):
    masters = [p for group in trainer.optimizer.param_groups for p in group["params"]]
    state = [x for each in trainer.optimizer.state.values() for x in each.values()]
    held = [*trainer.model.parameters(), *trainer.model.buffers(), *masters, *state]
    held += [master.values.grad for master in trainer._masters.all]
    return sum(storage.nbytes() for storage in {local(x).untyped_storage() for x in held})


def memory_rows(runs):
    """For each run and stage: flags, stage, static bytes foretold and held, and the two peaks."""
    by_rank = on_ranks(RANKS, measured_memory, runs)
    for n, flags in enumerate(runs):
        job = job_of(f"{MEMORY_MODEL} {flags}")[0]
        size = RANKS // job.layout.pp
        for row in estimate(job):
            stage = [ranks[n] for ranks in by_rank[row["stage"] * size :][:size]]
            static, peak = by_rank[row["rank"]][n][0], max(peak for _, peak in stage)
            yield flags, row["stage"], row["static_bytes"], static, row["peak_bytes"], peak


if __name__ == "__main__":
    from importlib import import_module

    rows = list(import_module("tests.planning.real_runs").memory_rows(MEMORY_RUNS))
    print("| Flags | Stage | Static | Static error | Peak | Measured peak | Error |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for flags in MEMORY_RUNS:
        same = (row for row in rows if row[0] == flags)
        _, stage, static, held, peak, real = max(same, key=lambda r: abs(r[4] / r[5] - 1))
        numbers = f"{static:,} | {static - held} | {peak:,} | {real:,} | {peak / real - 1:+.1%}"
        print(f"| `{flags}` | {stage} | {numbers} |")
