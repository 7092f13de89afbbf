"""Build every kernel and tile for several GPUs, without one, and check the machine code."""

import argparse
import os
from concurrent.futures import ProcessPoolExecutor
from dataclasses import asdict
from functools import partial
from importlib.util import find_spec
from itertools import groupby
from multiprocessing import get_context
from typing import Any

from dsv3.cli import flags
from dsv3.cli.output import print_json, print_table, say
from dsv3.config import Config
from dsv3.errors import UsageError

_TARGETS = ("sm_80", "sm_89", "sm_90", "sm_100")
_MODELS = ("deepseek-v3", "deepseek-v2-lite", "moonlight", "kimi-k2", "deepseek-v3.2", "glm-5")
_COLUMNS = ("kernel", "target", "tile", "instructions", "builds", "registers", "spilled", "shared")
_LOOP_COLUMNS = ("MMAs/needed", "stages", "drains")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--target", action="append", choices=_TARGETS, help="may be repeated (default: all)"
    )
    parser.add_argument(
        "--model", help="a preset, config.json or folder (default: every published preset)"
    )
    parser.add_argument(
        "--set", action="append", default=[], metavar="KEY=VALUE", help="override a config field"
    )
    parser.add_argument(
        "--dtype", choices=("bfloat16", "float32"), default="bfloat16", help="(default: bfloat16)"
    )
    parser.add_argument("--fp8", action="store_true", help="only the FP8 kernels")
    flags.add_json_flag(parser)


def run(args: argparse.Namespace) -> int:
    if find_spec("triton") is None:
        raise UsageError("compile needs Triton, which has wheels for Linux only. Run it there.")
    models = [args.model] if args.model else _MODELS
    configs = [Config.load(model).override(args.set) for model in models]
    targets = list(dict.fromkeys(args.target or _TARGETS[args.fp8 :]))
    if args.fp8 and "sm_80" in targets:
        raise UsageError("sm_80 has no FP8. Leave out --fp8, or name a later --target.")
    kernels: list[dict[str, Any]] = []
    say(f"Compiling for {', '.join(targets)}: a minute or so each at first.", aside=True)
    # Fresh processes, since one that has imported the interpreter can't compile.
    workers = min(len(targets), len(os.sched_getaffinity(0)))
    with ProcessPoolExecutor(workers, get_context("spawn")) as pool:
        for found in pool.map(partial(_build, configs, args.dtype, args.fp8), targets):
            say(f"{found[0]['target']}: {len(found)} kernels", aside=True)
            kernels += found
    if args.json:
        print_json({"kernels": kernels})
    else:
        _print_table(kernels)
    return int(any(kernel["faults"] for kernel in kernels))


def _build(configs: list[Config], dtype: str, only_fp8: bool, target: str) -> list[dict[str, Any]]:
    os.environ.pop("TRITON_INTERPRET", None)
    from dsv3_kernels.workloads import compile_all

    shapes = [_shapes(config, dtype) for config in configs]
    return list(map(asdict, compile_all(int(target.removeprefix("sm_")), shapes, only_fp8)))


def _shapes(c: Config, dtype: str) -> Any:
    import torch

    from dsv3_kernels.workloads import Shapes

    grouped, biased = c.topk_method != "greedy", c.topk_method == "noaux_tc"
    return Shapes(
        hidden=c.hidden_size,
        expert_width=c.moe_intermediate_size,
        experts=c.n_routed_experts,
        top_k=c.num_experts_per_tok,
        n_group=c.n_group if grouped else 1,
        topk_group=c.topk_group if grouped else 1,
        scoring=c.scoring_func,
        group_score="top2" if biased else "max",
        normalize=c.norm_topk_prob,
        biased=biased and c.router_bias,
        heads=c.num_attention_heads,
        head_width=c.qk_nope_head_dim + c.qk_rope_head_dim,
        rotary_width=c.qk_rope_head_dim,
        value_width=c.v_head_dim,
        latents=tuple(rank for rank in (c.q_lora_rank, c.kv_lora_rank) if rank),
        index_heads=c.index_n_heads if c.index_topk else 0,
        index_width=c.index_head_dim,
        index_top_k=c.index_topk or 0,
        dtype=getattr(torch, dtype),
    )


def _print_table(kernels: list[dict[str, Any]]) -> None:
    """One row for each kernel, target and tile, with the worst figures of its builds."""

    def label(kernel: dict[str, Any]) -> tuple[str, str, str]:
        return kernel["name"], kernel["target"], kernel["tile"]

    rows = []
    for names, group in groupby(sorted(kernels, key=label), label):
        builds = list(group)
        worst = [
            max(b[key] for b in builds) for key in ("registers", "spill_bytes", "shared_bytes")
        ]
        used = dict.fromkeys(opcode for b in builds for opcode in b["tensor_core"] + b["copy"])
        rows.append([*names, " ".join(used), *(f"{n:,}" for n in (len(builds), *worst))])
        rows[-1] += _loop_cells(builds)
    print_table([*_COLUMNS, *_LOOP_COLUMNS], rows, right=4)
    say("The last three columns are for one step of the inner loop. A drain is a wait that leaves")
    say("no warpgroup MMA in flight, as a softmax or an FP8 scaling between products needs.")
    failed = [kernel for kernel in kernels if kernel["faults"]]
    for kernel in failed:
        say(f"FAILED {' '.join(label(kernel)).strip()}: {'; '.join(kernel['faults'])}")
    say(f"{len(kernels)} kernels were compiled, not run; {len(failed)} fail their limits.")


def _loop_cells(builds: list[dict[str, Any]]) -> list[str]:
    loops = [loop for build in builds for loop in build["loops"]]
    if not loops:
        return [""] * len(_LOOP_COLUMNS)
    most = max(
        loops, key=lambda loop: (loop["mmas"] / (loop["needed"] or loop["mmas"]), loop["mmas"])
    )
    mmas = "/".join(str(count) for count in (most["mmas"], most["needed"]) if count)
    stages = min(build["buffers"] for build in builds)
    return [mmas, str(stages), str(max(loop["drains"] for loop in loops))]
