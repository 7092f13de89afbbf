"""Check our results against other implementations, then time each in turn."""

import os
import traceback
from argparse import ArgumentParser, Namespace
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from importlib import import_module
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsv3.cli import flags
from dsv3.cli.failure import is_out_of_memory
from dsv3.cli.output import print_json, say
from dsv3.config import Config
from dsv3.errors import UsageError, suggestion
from dsv3.files import brief
from dsv3_tools.benchmarks import IN_FP8, SUITES, own_peers, report

if TYPE_CHECKING:
    from dsv3_tools.benchmarks.cases import Case, Setting

Suite = Callable[["Setting"], Iterator["Case"]]
GPU_MODELS = "deepseek-v3", "deepseek-v2-lite", "kimi-k2"
GPU_ATTENTION_LENGTHS = 4096, 8192, 16384, 32768
GPU_SPARSE_MODELS, GPU_SPARSE_LENGTHS = ("deepseek-v3.2", "glm-5"), (16384, 65536)
CPU_MODEL = Config(
    vocab_size=4096,
    hidden_size=512,
    intermediate_size=1024,
    moe_intermediate_size=128,
    num_nextn_predict_layers=0,
    num_attention_heads=8,
    q_lora_rank=192,
    kv_lora_rank=64,
    n_routed_experts=64,
    n_group=8,
    topk_group=4,
    num_experts_per_tok=8,
)
COMPILED_SUITES = "attention", "block", "step", "cpu"
FP8_SUITES = "fp8", "attention", "block", "step", "generate"
FP8_LIMIT = 0.2  # Through a whole layer, each value that rounds the other way tips further ones.


def add_arguments(parser: ArgumentParser) -> None:
    about = f"any of {', '.join(SUITES)} (default: all but fp8; on a GPU, nor cpu)"
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=about)
    flags.add_model_flags(parser)
    parser.set_defaults(model=None)
    parser.epilog = f"Without --model, a GPU runs {', '.join(GPU_MODELS)}, and a CPU a small model."
    add, size = parser.add_argument_group("benchmark").add_argument, flags.at_least(1)
    add("--batch-size", type=size, help="sequences (default: 1 on a GPU; 4 on a CPU, 2 for all)")
    add(
        "--seq-len",
        type=size,
        help="tokens a sequence (default: 4096 on a GPU, up to 65536 in some suites; 256 on a CPU)",
    )
    add("--routing", choices=("even", "skewed"), help="default: both")
    add("--experts", type=size, help="how many this rank holds (default: all that fit easily)")
    add("--csv", type=Path, metavar="FILE", help="the GEMMs from `dsv3 layouts --format csv`")
    add("--compile", action="store_true", help=f"compile ours, in {', '.join(COMPILED_SUITES)}")
    add(
        "--repeats",
        type=flags.at_least(0),
        help="timings of each; 0 only checks (default: 10; 3 for all suites on a CPU)",
    )
    add("--threads", type=size, default=1, help="on a CPU (default: 1)")
    add(
        "--peer",
        action="append",
        default=[],
        metavar="[OPERATION=]MODULE:FUNCTION",
        help="check and time your function beside ours; it is called as the suite's operation is",
    )
    add("--compare", type=Path, metavar="JSON", help="an earlier run, saved from --json")


def run(args: Namespace) -> int:
    for name in args.suites:
        if name not in SUITES:
            hint = suggestion(name, SUITES) or f" Use one of {', '.join(SUITES)}."
            raise UsageError(f"There is no suite {brief(name)}.{hint}")
    peers = own_peers.operations(args)
    saved = report.read_saved(args.compare) if args.compare else None
    if args.threads > (os.cpu_count() or 1):
        raise UsageError(f"This machine has {os.cpu_count()} CPU(s); use no more --threads.")
    os.environ.setdefault("USE_HUB_KERNELS", "0")  # Or transformers would download kernels.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")  # The profiler, which finds a CPU's peak memory.
    import torch

    on_gpu = torch.cuda.is_available() and args.suites != ["cpu"]
    args.device = args.device or ("cuda" if on_gpu else "cpu")
    if args.device == "cpu":
        torch.set_num_threads(args.threads)
    flags.interpret_on_cpu(args.device, args.backend, *args.peer)
    short = args.device == "cpu" and not (args.suites or args.csv)  # All suites, on a CPU.
    args.batch_size = args.batch_size or (2 if short else None)
    args.repeats = (3 if short else 10) if args.repeats is None else args.repeats
    functions = own_peers.imported_peers(peers)
    plan = [
        (name, suite, replace(setting, peers=functions))
        for name, suite in _suites(args)
        for setting in _settings(args, name)
    ]
    document = report.machine(args.device)
    document.update(peaks={}, results=[], notes=[])
    status = 0
    try:
        for name, suite, setting in plan:
            say(f"{name}: {setting.model}, {_named(setting.dtype)} ...", aside=True)
            _run_suite(name, suite, setting, args, document)
    except KeyboardInterrupt:
        document["notes"].append("Interrupted: these are the cases that had finished.")
        status = 130
    if saved:
        report.compare(document, *saved)
    document["notes"] = list(dict.fromkeys(document["notes"]))
    print_json(document) if args.json else report.show(document)
    judged = [row for row in document["results"] if row["contender"] in ("ours", *peers)]
    return status or int(any(row["status"] in ("wrong", "failed") for row in judged))


def _suites(args: Namespace) -> list[tuple[str, Suite]]:
    if args.csv:
        from dsv3_tools.benchmarks.gemm import listed_gemms, read_gemms

        if args.suites not in ([], ["gemm"]) or args.compile:
            raise UsageError(
                "--csv lists bare GEMMs; give it with no other suite and no --compile."
            )
        return [("gemm", partial(listed_gemms, read_gemms(args.csv)))]
    usual = FP8_SUITES if args.fp8 else tuple(name for name in SUITES if name != "fp8")
    usual = tuple(name for name in usual if name in COMPILED_SUITES or not args.compile)
    names = args.suites or [name for name in usual if name != "cpu" or args.device == "cpu"]
    if "cpu" in names and args.device != "cpu":
        raise UsageError("The cpu suite runs on the CPU; run it alone, or with --device cpu.")
    if args.compile and (plain := [name for name in names if name not in COMPILED_SUITES]):
        raise UsageError(f"--compile is for {', '.join(COMPILED_SUITES)}, not for {plain[0]}.")
    known = SUITES | IN_FP8 if args.fp8 else SUITES
    places = {name: known[name].split(":") for name in names}
    return [
        (name, getattr(import_module(f"dsv3_tools.benchmarks.{module}"), function))
        for name, (module, function) in places.items()
    ]


def _settings(args: Namespace, suite: str) -> Iterator["Setting"]:
    import torch

    from dsv3.backends import get_backend, require_device
    from dsv3.fp8.backend import require_fp8
    from dsv3.parallel.launch import local_device
    from dsv3_tools.benchmarks.cases import Setting

    device, gpu = local_device(args.device), args.device == "cuda"
    require_device(args.backend, device)
    backend = get_backend(args.backend).on(device).built_in.name
    published = GPU_SPARSE_MODELS if suite == "sparse" else GPU_MODELS
    names = [args.model] if args.model else published if gpu and not args.csv else []
    models = {name: Config.load(name) for name in names} or {
        "csv" if args.csv else "small": CPU_MODEL
    }
    usual = ["bfloat16"] if gpu else ["float32", "bfloat16"] if suite == "cpu" else ["float32"]
    # Interpreted kernels are slow, and only checked.
    batch, length = (1, 4096) if gpu else (1, 8) if backend == "triton" else (4, 256)
    long = GPU_SPARSE_LENGTHS if suite == "sparse" else GPU_ATTENTION_LENGTHS
    lengths = long if gpu and not args.seq_len else (args.seq_len or length,)
    for name, config in models.items():
        config = config.override(args.set)
        if args.experts and args.experts < config.num_experts_per_tok:
            least = config.num_experts_per_tok
            raise UsageError(
                f"Each token of {name} chooses {least} experts; hold at least that many."
            )
        setting = Setting(
            model=" ".join([name, *args.set, *["in FP8"] * args.fp8]),
            config=config,
            device=device,
            dtype=torch.float32,
            backend=backend,
            batch_size=args.batch_size or batch,
            seq_len=args.seq_len or length,
            routings=(args.routing,) if args.routing else ("even", "skewed"),
            held=args.experts,
            compile=args.compile,
            seed=args.seed,
            fp8=args.fp8,
            attention_lengths=lengths,
            own_backend=args.backend if ":" in args.backend else None,
        )
        if args.fp8 or suite == "fp8":
            require_fp8(get_backend(args.backend), device)
        setting.require_room(setting.tokens * config.num_experts_per_tok * config.hidden_size)
        flags.warn_of_length(args.seq_len or 1, config)
        for dtype in [args.dtype] if args.dtype else usual:
            yield replace(setting, dtype=getattr(torch, dtype))


def _run_suite(
    name: str, suite: Suite, setting: "Setting", args: Namespace, document: dict[str, Any]
) -> None:
    import gc

    import torch

    from dsv3_tools.benchmarks.measure import measure, measure_peak

    gc.collect()  # The last suite's model, which refers to itself.
    torch.manual_seed(setting.seed)
    about = {
        "suite": name,
        "model": setting.model,
        "backend": setting.own_backend or setting.backend,
    }
    about |= {"device": args.device, "threads": args.threads, "dtype": _named(setting.dtype)}
    repeats = 0 if setting.interpreted else args.repeats
    if setting.interpreted:
        document["notes"].append("Interpreted kernels are checked, and never timed.")
    try:
        for case in suite(setting):
            document["notes"] += case.notes
            if setting.fp8 and name in (*FP8_SUITES, "cpu") and case.limit is None:
                case.limit = FP8_LIMIT
            dtype = _named(case.dtype)
            if repeats and dtype not in document["peaks"]:
                document["peaks"][dtype] = measure_peak(setting.device, case.dtype)
            for row in measure(case, setting.device, repeats):
                if row.get(rate := "tflops" if case.flops else "gb_per_s"):
                    row["share_of_peak"] = row[rate] / document["peaks"][dtype][rate]
                document["results"].append(about | {"dtype": dtype} | row)
    except UsageError:
        raise
    except Exception as error:  # What has been measured stays, and the other suites may still run.
        failure = {"case": "the rest", "contender": "ours", "status": "failed"}
        if is_out_of_memory(error):
            hint = f"out of memory; use fewer --experts or a shorter --seq-len. {error}"
        else:
            hint = f"{type(error).__name__}: {error}"
            traceback.print_exc()
        document["results"].append(about | failure | {"message": hint[:300]})


def _named(dtype: object) -> str:
    return str(dtype).removeprefix("torch.")
