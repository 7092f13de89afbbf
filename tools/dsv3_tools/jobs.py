"""From flags to a job and a GPU: what `layouts`, `memory` and `plan` share."""

from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import fields, replace
from pathlib import Path
from typing import TYPE_CHECKING

from dsv3.cli import flags
from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.files import printable
from dsv3.parallel.layout import Layout
from dsv3.planning.gpus import BEST_MATMUL, GIB, GPUS, Gpu

if TYPE_CHECKING:
    from dsv3.planning.dry_run import Job

MOST_RANKS = 2**20
MOST_TOKENS = 2**22  # In a micro-batch. Their choices of experts are real tensors.
FIGURES = {
    "memory": ("--gpu-memory", "GIB", "the memory of one GPU"),
    "reserve": (
        "--reserve",
        "GIB",
        "memory set aside for CUDA and NCCL (default: 8%% of the memory)",
    ),
    "tflops": ("--gpu-tflops", "TFLOPS", "the speed of a large bfloat16 matmul"),
    "bandwidth": ("--gpu-bandwidth", "GB/S", "the bandwidth of its own memory"),
    "link": ("--gpu-link", "GB/S", "the bandwidth in each direction between GPUs of one node"),
    "network": ("--gpu-network", "GB/S", "each GPU's bandwidth in each direction between nodes"),
}


def add_job_flags(parser: ArgumentParser, counts: bool = True) -> None:
    flags.add_model_flags(parser)
    flags.add_batch_flags(parser)
    flags.add_layout_flags(parser)
    flags.add_lora_flags(parser)
    flags.add_indexer_flags(parser)
    flags.add_optimizer_flags(parser)
    device = parser.flags["--device"]  # type: ignore[attr-defined]
    device.help = "the device to plan for (default: cuda, even on a machine without one)"
    parser.add_argument(
        "--world-size",
        type=flags.at_least(1),
        help="ranks in all (default: the fewest that the layout needs)",
    )
    if counts:
        about = "a JSON list of a micro-batch's tokens for each expert (default: even)"
        parser.add_argument("--expert-counts", type=Path, metavar="FILE", help=about)


def add_skew_flag(parser: ArgumentParser) -> None:
    about = "uneven routing: one ep rank gets this many times its share of tokens (default: 1)"
    parser.add_argument("--skew", type=flags.at_least(1, float), default=1, help=about)


def add_gpu_flags(parser: ArgumentParser, figures: tuple[str, ...], default: str | None) -> None:
    add = parser.add_argument_group("GPU", "Your own figures replace those of --gpu.").add_argument
    about = (
        f"the GPU to plan for (default: {default})"
        if default
        else "say whether the run fits this GPU"
    )
    add("--gpu", type=str.lower, choices=GPUS, default=default, help=about)
    for name in figures:
        flag, unit, about = FIGURES[name]
        kind = flags.at_least(0.001 * (name != "reserve"), float)
        add(flag, dest=f"gpu_{name}", type=kind, metavar=unit, help=about)


def gpu_from(args: Namespace) -> Gpu | None:
    own = {name: x for name in FIGURES if (x := getattr(args, f"gpu_{name}", None)) is not None}
    if not args.gpu and "memory" not in own:
        if own:
            raise UsageError("--reserve needs --gpu or --gpu-memory.")
        return None
    gpu = replace(GPUS[args.gpu or "h100"], **own)
    gpu = replace(gpu, per_node=args.gpus_per_node or gpu.per_node)
    gpu = replace(gpu, peak=gpu.tflops / BEST_MATMUL) if "tflops" in own else gpu
    if args.backend == "triton" and not gpu.triton:
        raise UsageError(f"The triton backend doesn't run on the {gpu.name}. Use --backend torch.")
    if args.fp8 and not gpu.fp8:
        raise UsageError(f"The {gpu.name} has no FP8. Leave out --fp8, or name another --gpu.")
    if gpu.usable_bytes <= 0:
        raise UsageError(f"A reserve of {gpu.reserve:g} GiB leaves none of {gpu.memory:g} GiB.")
    return replace(gpu, name="your GPU") if own.keys() - {"reserve"} else gpu


def lacks_triton(args: Namespace) -> bool:
    return bool(getattr(args, "gpu", None)) and not GPUS[args.gpu].triton


def backend_note(args: Namespace, job: "Job") -> list[str]:
    note = f"The triton backend doesn't run on AMD's GPUs, so this is for {job.backend}."
    return [note] * lacks_triton(args)


def config_from(args: Namespace) -> Config:
    if (args.world_size or 1) > MOST_RANKS:
        raise UsageError(f"A world size of {args.world_size} is above the limit, {MOST_RANKS}.")
    return flags.configured(Config.load(args.model), args)


def job_from(args: Namespace, training: bool = True) -> "Job":
    config, layout = config_from(args), flags.layout_from(args)
    ranks = args.world_size or layout.least_world_size
    if hasattr(args, "gpu") and (gpu := gpu_from(args)):
        layout = replace(layout, gpus_per_node=args.gpus_per_node or gpu.filled(ranks).per_node)
    layout = resolved(layout, ranks, config)
    if training:
        batch = flags.batch_from(args, layout, config)
    else:  # No schedule runs, so a single sequence will do for a pipeline.
        batch = flags.batch_from(args, replace(layout, pp=1, split=None), config)
    from dsv3.planning.routing import read_counts

    path, tokens = args.expert_counts, batch.micro_size * batch.seq_len
    counts = read_counts(path, config, tokens) if path else None
    return replace(make_job(args, config, layout, batch), counts=counts)


def resolved(layout: Layout, world_size: int, config: Config) -> Layout:
    try:
        return layout.resolve(world_size, config)
    except UsageError as error:
        raise UsageError(str(error).replace("torchrun --nproc-per-node", "--world-size")) from None


def make_job(args: Namespace, config: Config, layout: Layout, batch: flags.Batch) -> "Job":
    import torch

    from dsv3.planning.dry_run import Job

    if batch.micro_size * batch.seq_len > MOST_TOKENS:
        raise UsageError(
            f"A micro-batch of {batch.micro_size} × {batch.seq_len} tokens is above the limit, "
            f"{MOST_TOKENS:,}. Give a smaller --micro-batch-size or --seq-len."
        )
    device = args.device or "cuda"
    dtype = getattr(torch, args.dtype or ("bfloat16" if device == "cuda" else "float32"))
    backend = "torch" if args.backend == "auto" and lacks_triton(args) else args.backend
    job = Job(config, layout, *batch, device, dtype, backend, fp8=args.fp8)
    names = "optimizer", "qk_clip", "indexer_weight", "indexer_warmup"
    return replace(job, lora=flags.lora_from(args), **{name: getattr(args, name) for name in names})


@contextmanager
def without_data(backend: str) -> Iterator[None]:
    """Around a dry run. Where it fails in a user's backend, this says what that must do."""
    try:
        yield
    except UsageError:
        raise
    except Exception as error:
        if ":" not in backend:
            raise
        raise UsageError(
            f"{backend} failed on meta tensors, which have no data ({type(error).__name__}: "
            f"{error}). Register its kernel with torch.library.custom_op and a fake, or run it on "
            "real tensors with `layouts --live`."
        ) from None


def recipe_flags(job: "Job") -> list[str]:
    """The flags for LoRA and the optimizer."""
    words, lora = [], job.lora
    if lora:
        words += ["--lora-rank", str(lora.rank)]
        words += ["--lora-alpha", str(lora.alpha).removesuffix(".0")] * (lora.alpha != lora.rank)
        words += ["--lora-targets", ",".join(lora.targets)] if lora.targets else []
    words += ["--optimizer", job.optimizer] * (job.optimizer != "adamw")
    words += ["--indexer-warmup"] * job.indexer_warmup
    words += ["--indexer-weight", f"{job.indexer_weight:g}"] * (job.indexer_weight != 1)
    return words + ["--qk-clip", str(job.qk_clip).removesuffix(".0")] * (job.qk_clip is not None)


def layout_flags(layout: Layout) -> list[str]:
    """The flags that give a resolved layout, given its world size."""
    usual, words = Layout(dp=layout.dp, etp=replace(layout, etp=None).expert_tp), []
    for name in (field.name for field in fields(Layout)):
        if (value := getattr(layout, name)) != getattr(usual, name):
            text = ",".join(map(str, value)) if name == "split" else str(value)
            flag = f"--{name.replace('_', '-')}"
            words += [flag] if value is True else [flag, text]
    return words


def describe(job: "Job") -> dict[str, object]:
    dtype = str(job.dtype).removeprefix("torch.")
    batch = {key: getattr(job, key) for key in ("batch_size", "micro_batch_size", "seq_len")}
    return {"backend": job.backend, "device": job.device, "dtype": dtype, "fp8": job.fp8, **batch}


def headline(job: "Job", generating: bool = False) -> str:
    import torch

    from dsv3.backends import attention_kernel, get_backend

    choice = ""
    if job.cudnn:
        length = 1 if generating else job.seq_len  # Prefill is never cuDNN's.
        rows = job.config, length, job.layout.cp, job.dtype, torch.device("meta")
        choice = f" (attention by {attention_kernel(get_backend(job.traced_backend), *rows)})"
    recipe = printable(" ".join(recipe_flags(job)))
    return (
        "backend {backend}{0}, {dtype}{1} on {device}, micro-batches of {micro_batch_size} × "
        "{seq_len} tokens".format(choice, " with FP8" * job.fp8, **describe(job))
    ) + (recipe and f", with {recipe}")


def gib(size: float) -> str:
    return f"{size / GIB:,.1f} GiB" if size >= GIB else f"{size / 2**20:,.1f} MiB"
