"""Other stacks' published training runs, as `plan`'s flags, to hold its estimates against.

`python -m tests.planning.published_runs` fits the constants of `streams.Efficiency`, and prints
the table of docs/plan.md, in which each run is estimated with constants fitted to the others.
"""

from contextlib import ExitStack
from functools import cache
from itertools import product
from typing import NamedTuple
from unittest.mock import patch

import numpy as np

from dsv3.cli.main import parse
from dsv3.parallel import mesh
from dsv3.planning import routing
from dsv3.planning.cost import Cost
from dsv3.planning.search import Search
from dsv3.planning.streams import Efficiency
from dsv3_tools import jobs, plan


class Run(NamedTuple):
    name: str
    tokens_per_s_per_gpu: int
    flags: str
    one_hop: bool = False  # Its tokens cross between nodes for each rank, not once for each node.
    stays_gathered: bool = False  # Its FSDP gathers and reduces once a step, as our ZeRO-1 does.


def even_split(layers, stages):
    """torchtitan and Automodel count the embedding and the head as a layer each."""
    sizes = [(layers + 2) // stages + (n < (layers + 2) % stages) for n in range(stages)]
    return ",".join(map(str, [sizes[0] - 1, *sizes[1:-1], sizes[-1] - 1]))


V3 = "--model deepseek-v3"
NO_MTP = f"{V3} --set num_nextn_predict_layers=0"
# MooreThreads/SimuMax at 1b8ca90, docs/b200/b200_release_v1.2_summary.md: Megatron-LM.
SIMUMAX = (
    f"{NO_MTP} --set num_hidden_layers=4 --set first_k_dense_replace=1 --set topk_group=3 "
    "--gpu b200 --world-size 8 --zero 1"
)
# mlc-ai/pith-train at 9930bea, benchmarks/end2end/baseline.json.
PITH = "--model deepseek-v2-lite --gpu h200 --zero 3 --optimizer muon --overlap"
PITH_PP = f"{PITH} --schedule dualpipev"
# pytorch/torchtitan, pull request 2107.
TITAN = (
    f"{NO_MTP} --gpu h100 --world-size 512 --pp 8 --ep 32 --zero 3 --schedule interleaved "
    "--recompute full --batch-size 1024"
)
# NVIDIA-NeMo/Automodel at 01926a5, docs/performance-summary.md.
AUTOMODEL = (
    f"{NO_MTP} --gpu h100 --pp 4 --ep 64 --zero 3 --schedule interleaved --recompute full "
    f"--split {even_split(61, 32)}"
)
RUNS = [
    Run("Megatron, 4 layers of V3, 8 B200s", 27_162, f"{SIMUMAX} --ep 8 --batch-size 32"),
    Run("The same, batch 256", 31_651, f"{SIMUMAX} --ep 8 --batch-size 256"),
    Run("The same, pp 2", 24_107, f"{SIMUMAX} --set n_group=4 --pp 2 --ep 4 --batch-size 128"),
    Run(
        "PithTrain, V2-Lite, 8 H200s, pp 4",
        15_552,
        f"{PITH_PP} --world-size 8 --pp 4 --ep 2 --batch-size 32",
        stays_gathered=True,
    ),
    Run(
        "The same, pp 2, cp 2",
        8_769,
        f"{PITH_PP} --world-size 8 --pp 2 --cp 2 --ep 2 --batch-size 32",
        stays_gathered=True,
    ),
    Run(
        "The same, 16 H200s, ep 16",
        14_082,
        f"{PITH} --world-size 16 --ep 16 --batch-size 64",
        one_hop=True,
        stays_gathered=True,
    ),
    Run(
        "The same, 32 H200s, pp 4, ep 8",
        17_916,
        f"{PITH_PP} --world-size 32 --pp 4 --ep 8 --batch-size 128",
        stays_gathered=True,
    ),
    Run("torchtitan, V3, 512 H100s", 346, TITAN, one_hop=True, stays_gathered=True),
    Run("The same, with DeepEP", 579, TITAN, stays_gathered=True),
    # NVIDIA-NeMo/Megatron-Bridge at e0f6f55, examples/model_verification_cards/moonlight-16b-a3b.
    Run(
        "Megatron-Bridge, Moonlight, 16 H100s",
        10_670,
        "--model moonlight --gpu h100 --world-size 16 --ep 16 --zero 1 --recompute selective "
        "--batch-size 1024",
        one_hop=True,
    ),
    Run(
        "Automodel, V3, 256 H100s",
        1_002,
        f"{AUTOMODEL} --world-size 256 --batch-size 512",
        stays_gathered=True,
    ),
    Run(
        "The same, 1,024 H100s",
        865,
        f"{AUTOMODEL} --world-size 1024 --batch-size 8192",
        stays_gathered=True,
    ),
    # NVIDIA-NeMo/Megatron-Bridge at 046fb48, docs/performance-summary-archive.md. Overlap and
    # recomputation are those of Megatron-LM's later recipe for the same layout.
    Run(
        "Megatron-Bridge, V3, 1,024 H100s",
        1_297,
        f"{V3} --gpu h100 --world-size 1024 --tp 2 --pp 8 --ep 64 --zero 1 --schedule interleaved "
        f"--split {'2,' * 30}1,0 --recompute selective --fp8 --overlap --batch-size 8192",
    ),
    # arXiv:2412.19437: 180,000 GPU hours for 10¹² tokens.
    Run(
        "DeepSeek, V3, 2,048 H800s",
        1_543,
        f"{V3} --gpu h800 --world-size 2048 --pp 16 --ep 64 --zero 1 --schedule dualpipev "
        "--recompute selective --fp8 --overlap --batch-size 15360",
    ),
]
# What the runs leave unsaid is pinned too. Their memory is not ours, and is not checked.
USUAL = (
    "--pp 1 --tp 1 --cp 1 --schedule 1f1b --recompute none --no-overlap --micro-batch-size 1 "
    "--seq-len 4096 --gpu-memory 1000"
)
GRID = [
    Efficiency(*values)
    for values in product(
        (0.6, 0.65, 0.7, 0.75, 0.8, 0.85),
        (0.5, 0.6, 0.7, 0.8, 0.9),
        (6e-6, 8e-6, 10e-6, 12e-6, 15e-6),
    )
]


def words_of(run):
    return ["plan", *USUAL.split(), *run.flags.split()]


@cache
def traced(run, matched):
    """With `matched`, it has the two features that `plan` has no flag for, as the run had them."""
    words = words_of(run) + ["--zero", "1"] * (matched and run.stays_gathered)
    args = parse("dsv3", {"plan": "dsv3_tools.plan"}, words)
    config, gpu = jobs.config_from(args), jobs.gpu_from(args)
    (job,) = plan.candidates_from(args, config, gpu, args.world_size)
    finder = Search(config, gpu.filled(args.world_size))
    with ExitStack() as patches:
        for module in (mesh, routing) if matched and run.one_hop else ():
            patches.enter_context(patch.object(module, "ranks_together", lambda layout: layout.ep))
        finder.cost(job).step(job, finder.stages(job))  # All its traces are made here.
    return job, finder.stages(job), finder.cost(job).profile


@cache
def ratio(run, efficiency, matched=False):
    """Of the estimated speed to the published one."""
    job, stages, profile = traced(run, matched and (run.one_hop or run.stays_gathered))
    seconds = Cost(profile, efficiency).step(job, stages).seconds
    return job.batch_size * job.seq_len / seconds / job.world_size / run.tokens_per_s_per_gpu


def best_for(runs):
    """The constants with the least sum of squared log ratios."""
    return min(GRID, key=lambda x: sum(np.log(ratio(run, x)) ** 2 for run in runs))


def fit():
    """For all the runs, and without each."""
    return best_for(RUNS), [best_for([x for x in RUNS if x != run]) for run in RUNS]


def errors_by_source():
    """A stack's runs share their quirks, so leaving out all of them is the harder test."""
    stacks = np.cumsum([not run.name.startswith("The same") for run in RUNS])
    apart = [best_for([r for r, s in zip(RUNS, stacks, strict=True) if s != own]) for own in stacks]
    return [abs(ratio(run, x) - 1) for run, x in zip(RUNS, apart, strict=True)]


if __name__ == "__main__":
    best, without = fit()
    print(f"{best}\n\n| Run | Published | Estimated | Error | Left out | Matched |")
    print("|---|--:|--:|--:|--:|--:|")
    errors = []
    for run, others in zip(RUNS, without, strict=True):
        errors.append([ratio(run, best) - 1, ratio(run, others) - 1, ratio(run, others, True) - 1])
        speed, cells = run.tokens_per_s_per_gpu, " | ".join(f"{x:+.0%}" for x in errors[-1])
        print(f"| {run.name} | {speed:,} | {speed * ratio(run, best):,.0f} | {cells} |")
    for name, summary in ("Median", np.median), ("Worst", np.max):
        print(f"| {name} | | |", *(f"{x:.0%} |" for x in summary(np.abs(errors), axis=0)))
    errors = errors_by_source()
    print(f"\nWith each source left out: median {np.median(errors):.0%}, worst {max(errors):.0%}")
