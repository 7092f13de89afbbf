"""Save one operation's or module's real inputs, outputs and gradients, as safetensors."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import Any

from dsv3.cli import flags
from dsv3.cli.output import print_json, print_table, say
from dsv3.cli.sample import add_sample_flags, sample
from dsv3.cli.setup import set_up
from dsv3.errors import UsageError
from dsv3.files import file_error, user_path


def add_arguments(parser: ArgumentParser) -> None:
    add = parser.add_argument
    add(
        "target",
        nargs="?",
        metavar="TARGET",
        help="a backend's operation, as grouped_mm, route or attention; or a module, as "
        "self_attn.kv_b_proj or model.layers.3.mlp",
    )
    about = "the layer to look in (default: the first that has TARGET)"
    add("--layer", type=flags.at_least(0), help=about)
    add("--rank", type=flags.at_least(0), default=0, help="the rank to save (default: %(default)s)")
    about = "the file to write (default: %(default)s)"
    add("--out", type=Path, default="dump.safetensors", metavar="FILE", help=about)
    flags.add_model_flags(parser)
    flags.add_batch_flags(parser)
    flags.add_layout_flags(parser)
    add_sample_flags(parser)
    flags.add_lora_flags(parser)
    flags.add_adapter_flag(parser)
    flags.add_rank_flags(parser)


def run(args: Namespace) -> int:
    if not args.target:
        raise UsageError("Name an operation or a module, as in `dump grouped_mm --layer 3`.")
    if (out := user_path(args.out)).suffix != ".safetensors":
        raise file_error(out, "--out must be a file that ends in .safetensors.")
    setup = set_up(args)
    batch, ranks = flags.batch_from(args, setup.layout, setup.config), setup.layout.least_world_size
    if args.rank >= ranks:
        raise UsageError(
            f"There is no rank {args.rank} among the {ranks} running. Real values need every rank: "
            "start them with torchrun."
        )
    import torch.distributed as dist

    from dsv3.comparison.dump import Dump, locate
    from dsv3.parallel.build import require_step_room
    from dsv3.parallel.state import parallel_of
    from dsv3.training.trainer import Trainer

    locate(setup.config, args.target, args.layer, setup.fp8)  # Before any weight is fetched.
    held = setup.device, setup.dtype, setup.fp8, setup.lora
    require_step_room(setup.config, setup.layout, batch, *held)
    rows = sample(args, setup, batch.size, batch.seq_len)
    model = setup.model(training=True)
    operation, place = locate(setup.config, args.target, args.layer, setup.fp8)
    mesh = parallel_of(model).mesh
    dump = Dump(model, operation, place, keeps=mesh["world"].index == args.rank)
    trainer = Trainer(model, micro_batch_size=batch.micro_size, dtype=setup.dtype, fp8=setup.fp8)
    trainer.forward_backward(*(t.chunk(mesh["dp"].size)[mesh["dp"].index] for t in rows))
    if dump.calls:
        dump.save(out)
    calls: list[Any] = [dump.calls]
    if ranks > 1:
        dist.broadcast_object_list(calls, args.rank, mesh.cpu_group)
    if not calls[0]:
        raise UsageError(
            f"Rank {args.rank} made no call of {args.target} in {place}. Under --pp, that may be "
            "another rank's. A sparse model calls attention on rows of up to index_topk tokens, "
            "and sparse_attention and index_topk on longer ones."
        )
    if args.json:
        print_json({"out": str(out), "rank": args.rank, "calls": calls[0]})
        return 0
    table = [
        [f"{number}.{name}", call["module"], *(x[key] for key in ("dtype", "size", "stride"))]
        for number, call in enumerate(calls[0])
        for name, x in call["tensors"].items()
    ]
    print_table(["tensor", "module", "dtype", "size", "stride"], table, right=5)
    say(f"Wrote {len(calls[0])} call(s) of {args.target} on rank {args.rank} to {out}")
    return 0
