"""The flags that mean the same in every command that takes them."""

import math
import os
import re
import warnings
from argparse import ArgumentParser, ArgumentTypeError, BooleanOptionalAction, Namespace
from collections.abc import Callable
from dataclasses import fields
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from dsv3.config import Config
from dsv3.config.lora import Lora
from dsv3.config.presets import PRESETS
from dsv3.errors import UsageError
from dsv3.parallel.layout import RECOMPUTE, SCHEDULES, ZERO_STAGES, Layout

BATCH_SIZE, SEQ_LEN = 16, 128
INDEX_TOPK = 2048  # As in DeepSeek-V3.2.


def at_least(least: float, kind: type = int) -> Callable[[str], Any]:
    def number(text: str) -> Any:
        try:
            value = kind(text)
        except ValueError:
            value = math.nan
        if not least <= value < 2**63:
            what = "a whole number" if kind is int else "a number"
            raise ArgumentTypeError(f"{text!r} is not {what} from {least} up")
        return value

    return number


def whole_numbers(text: str) -> tuple[int, ...]:
    return tuple(at_least(0)(part) for part in text.split(","))


def layer_indices(text: str) -> list[int]:
    found: set[int] = set()
    for part in text.split(","):
        match = re.fullmatch(r"\s*([0-9]{1,5})(?:-([0-9]{1,5}))?\s*", part)
        if not match or int(match[2] or match[1]) < int(match[1]):
            raise ArgumentTypeError(f"{text!r} is not layer indices from 0, as in 3, 0,3 or 3-5")
        found.update(range(int(match[1]), int(match[2] or match[1]) + 1))
    return sorted(found)


class _Backends(tuple[str, ...]):
    """The built-in names, among which argparse also finds any module:Class."""

    def __contains__(self, name: object) -> bool:
        return ":" in str(name) or super().__contains__(name)


def interpret_on_cpu(device: str, *names: str) -> None:
    """Lets Triton run on a CPU, for our backend or a user's code. It reads this on first import."""
    if device == "cpu" and any(name == "triton" or ":" in name for name in names):
        os.environ["TRITON_INTERPRET"] = "1"


def add_model_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("model").add_argument
    add(
        "--model",
        default="tiny",
        help=f"a preset ({', '.join(PRESETS)}) or config.json, for fresh weights; "
        "or a Hugging Face folder, for its weights",
    )
    add("--set", action="append", default=[], metavar="KEY=VALUE", help="override a config field")
    add(
        "--backend",
        choices=_Backends(("auto", "eager", "torch", "triton")),
        default="auto",
        metavar="{auto,eager,torch,triton,MODULE:CLASS}",
        help="eager is the reference, torch is fast PyTorch, and triton is our kernels; auto, the"
        " default, takes triton on a GPU that it supports, and otherwise torch; MODULE:CLASS is"
        " your subclass of dsv3.Backend",
    )
    add("--device", choices=("cpu", "cuda"), help="default: cuda where there is a GPU")
    add("--dtype", choices=("float32", "bfloat16"), help="default: bfloat16 on cuda, else float32")
    add(
        "--fp8",
        action=BooleanOptionalAction,
        default=False,
        help="compute the projections in block-scaled FP8",
    )
    add(
        "--seed",
        type=at_least(0),
        default=0,
        help="fixes fresh weights, the order of data and sampling (default: 0)",
    )
    parser.add_argument(
        "--config",
        type=Path,
        metavar="TOML",
        help="read options from this file; a flag on the command line overrides it",
    )
    add_json_flag(parser)


def add_json_flag(parser: ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print one JSON document")


def add_batch_flags(parser: ArgumentParser, reads_data: bool = False) -> None:
    add, size = parser.add_argument_group("batch").add_argument, at_least(1)
    add(
        "--batch-size",
        type=size,
        help=f"sequences in each step, over all ranks (default: {BATCH_SIZE})",
    )
    add(
        "--micro-batch-size",
        type=size,
        help="sequences in each forward call on a rank (default: the rank's whole share of the "
        "batch, or as many as the pipeline schedule allows)",
    )
    fitted = "; for conversations and --pack, the longest record's, up to 4096" * reads_data
    add("--seq-len", type=size, help=f"tokens in each sequence (default: {SEQ_LEN}{fitted})")


def add_layout_flags(parser: ArgumentParser) -> None:
    group = parser.add_argument_group("layout", "The world size is pp × dp × cp × tp.")
    add, size = group.add_argument, at_least(1)
    add("--pp", type=size, help="pipeline parallelism: ranks that split the layers")
    add(
        "--dp",
        type=size,
        help="data parallelism: ranks that split the batch (default: world size / (pp × cp × tp))",
    )
    add("--cp", type=size, help="context parallelism: ranks that split each sequence")
    add(
        "--tp",
        type=size,
        help="tensor parallelism: ranks that split heads, MLP columns and the vocabulary",
    )
    add(
        "--ep",
        type=size,
        help="expert parallelism: ranks that split the experts; ep × etp must divide dp × cp × tp",
    )
    add("--etp", type=size, help="ranks that split each expert (default: tp when ep is 1, else 1)")
    add("--sp", action=BooleanOptionalAction, help="sequence parallelism over the tp ranks")
    add(
        "--zero",
        type=int,
        choices=ZERO_STAGES,
        help="0 shards nothing over the data-parallel ranks, 1 the optimizer state, and 3 also "
        "the weights and gradients (FSDP)",
    )
    add("--schedule", choices=SCHEDULES, help="the pipeline schedule (default: 1f1b)")
    add(
        "--split",
        type=whole_numbers,
        metavar="N,N",
        help="the number of layers in each pipeline stage (default: stages of about equal work)",
    )
    add(
        "--recompute",
        choices=RECOMPUTE,
        help="activation checkpointing: selective redoes cheap steps in backward, and full whole "
        "layers (default: none)",
    )
    add(
        "--gpus-per-node",
        type=size,
        metavar="N",
        help="consecutive ranks that share a node; a token crosses to each node once (default: "
        "torchrun's, or 8 where a GPU is planned for)",
    )
    if parser.prog.split()[-1] not in ("eval", "generate"):
        about = "hide the experts' all-to-all behind another micro-batch"
        add("--overlap", action=BooleanOptionalAction, help=about)
    if parser.prog.split()[-1] in ("train", "verify"):
        add("--compile", action=BooleanOptionalAction, help="run the blocks through torch.compile")


def add_lora_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("LoRA").add_argument
    add(
        "--lora-rank",
        type=at_least(1),
        metavar="R",
        help="freeze the model, and train updates of this rank; with --fp8 it is held in FP8",
    )
    add(
        "--lora-alpha",
        type=at_least(0, float),
        metavar="A",
        help="the updates are scaled by A / R (default: R)",
    )
    add(
        "--lora-targets",
        type=lambda text: tuple(text.split(",")),
        metavar="NAME,NAME",
        help="the linears to adapt, as in kv_b_proj,o_proj,experts; experts is the routed experts "
        "(default: all of attention)",
    )


def add_adapter_flag(parser: ArgumentParser) -> None:
    about = "a LoRA adapter for --model: a folder in PEFT's format, or the run that trained it"
    parser.add_argument("--adapter", metavar="FOLDER", help=about)


def lora_from(args: Namespace) -> Lora | None:
    rank, alpha, targets = (getattr(args, f"lora_{x}", None) for x in ("rank", "alpha", "targets"))
    if rank is None and (alpha, targets) != (None, None):
        flag = "--lora-targets" if alpha is None else "--lora-alpha"
        raise UsageError(f"{flag} needs --lora-rank, as in --lora-rank 16.")
    return None if rank is None else Lora(rank, alpha, targets)


def add_optimizer_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("optimizer").add_argument
    add(
        "--optimizer",
        choices=("adamw", "muon"),
        default="adamw",
        help="muon orthogonalises the layers' matrices, and leaves the rest to adamw, the default",
    )
    add(
        "--qk-clip",
        type=at_least(1e-6, float),
        metavar="X",
        help="the largest attention logit allowed: each step scales down the heads that passed it "
        "(Kimi K2 used 100)",
    )


def add_indexer_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("sparse attention").add_argument
    add(
        "--indexer-warmup",
        action="store_true",
        help="train only the indexer, on dense attention; a model that has none gets a fresh one",
    )
    add(
        "--indexer-weight",
        type=at_least(0, float),
        default=1.0,
        help="the weight of the indexer's loss; 0 leaves the indexer as it is (default: 1)",
    )


def configured(config: Config, args: Namespace) -> Config:
    """`config` under --set, and with the indexer that --indexer-warmup gives a dense model."""
    fresh = getattr(args, "indexer_warmup", False) and not config.index_topk
    return config.override([f"index_topk={INDEX_TOPK}"] * fresh + args.set)


def add_rank_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--timeout",
        type=at_least(1),
        default=600,
        metavar="SECONDS",
        help="how long a rank waits for the others (default: %(default)s)",
    )


def layout_from(args: Namespace) -> Layout:
    given = {field.name: getattr(args, field.name, None) for field in fields(Layout)}
    return Layout(**{name: value for name, value in given.items() if value is not None})


class Batch(NamedTuple):
    size: int
    micro_size: int
    seq_len: int


def batch_from(args: Namespace, layout: Layout, config: Config, warn: bool = True) -> Batch:
    """For a resolved layout. What the user left open is made to fit; what they gave is checked."""
    dp, multiple = layout.dp or 1, layout.sequence_multiple
    usual = min(SEQ_LEN, config.max_position_embeddings)
    seq_len = args.seq_len or max(multiple, usual - usual % multiple)
    if seq_len % multiple:
        raise UsageError(
            f"A sequence length of {seq_len} can't be split by cp={layout.cp}"
            f"{f' and sp over tp={layout.tp}' if layout.sp else ''}; "
            f"use a multiple of {multiple}: {_around(seq_len, multiple)}."
        )
    unit = dp * (args.micro_batch_size or 1)
    size = args.batch_size or unit * next(filter(layout.accepts, count(-(-BATCH_SIZE // unit))))
    if size % dp:
        raise UsageError(
            f"dp={dp} does not divide a batch size of {size}; use {_around(size, dp)}."
        )
    micro_size = layout.micro_batch_size(size // dp, args.micro_batch_size)
    if warn:
        warn_of_length(seq_len, config)
    return Batch(size, micro_size, seq_len)


def warn_of_length(seq_len: int, config: Config, origin: str = "") -> None:
    """Where it is past the model's context. `origin` is a sentence on where the length is from."""
    limit, yarn = config.max_position_embeddings, config.rope_scaling
    if seq_len <= limit:
        return
    original = yarn.original_max_position_embeddings if yarn else limit
    warnings.warn(
        f"A sequence length of {seq_len} is past the model's max_position_embeddings of {limit}. "
        f"{origin}To extend its context with YaRN, add --set "
        f"rope_scaling.factor={max(-(-seq_len // original), yarn.factor if yarn else 1):g} --set "
        f"rope_scaling.original_max_position_embeddings={original} --set "
        f"max_position_embeddings={seq_len}",
        stacklevel=1,
    )


def launcher(ranks: int, per_node: int) -> str:
    """The start of a command for several ranks. With several nodes it needs two shell variables."""
    nodes = f" --nnodes {ranks // per_node} --node-rank $NODE --master-addr $FIRST_NODE"
    return f"torchrun --nproc-per-node {per_node}{nodes * (ranks > per_node)} -m dsv3.run"


def _around(number: int, multiple: int) -> str:
    below = number - number % multiple
    return f"{below} or {below + multiple}" if below else str(multiple)
