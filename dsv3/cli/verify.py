"""Check a layout's loss and gradients against one rank running the eager backend."""

from argparse import ArgumentParser, Namespace
from dataclasses import asdict
from typing import TYPE_CHECKING, Any

from dsv3.cli import flags
from dsv3.cli.output import print_json, print_table, say
from dsv3.cli.setup import Setup, set_up

if TYPE_CHECKING:
    from dsv3.model.transformer import DeepseekV3
    from dsv3.verification.compare import Check
    from dsv3.verification.reference import Reference


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_model_flags(parser)
    flags.add_batch_flags(parser)
    flags.add_layout_flags(parser)
    flags.add_lora_flags(parser)
    flags.add_optimizer_flags(parser)
    flags.add_indexer_flags(parser)
    flags.add_rank_flags(parser)
    parser.add_argument(
        "--steps",
        type=flags.at_least(1),
        default=1,
        help="training steps to compare (default: %(default)s)",
    )
    parser.set_defaults(dtype="float32")


def run(args: Namespace) -> int:
    setup = set_up(args)
    batch = flags.batch_from(args, setup.layout, setup.config)
    from dsv3.lora.attach import excite
    from dsv3.parallel.launch import on_rank_zero
    from dsv3.training.trainer import Trainer
    from dsv3.verification.compare import compare, first_fault
    from dsv3.verification.reference import LR

    reference = _reference(setup, batch, args)
    model = setup.model(training=True)
    excite(model)  # A fresh adapter's B is zero, which would leave A with no gradient to compare.
    say(f"Verifying {args.model} with {setup.describe(model, batch.seq_len)}", aside=args.json)
    trainer = Trainer(
        model,
        args.optimizer,
        lr=LR,
        micro_batch_size=batch.micro_size,
        dtype=setup.dtype,
        fp8=setup.fp8,
        qk_clip=args.qk_clip,
        **_of_indexer(args),
    )
    checks = compare(trainer, reference)
    fault = first_fault(checks)
    if args.json:
        found = {"first_fault": fault and asdict(fault), "checks": list(map(asdict, checks))}
        print_json({"ok": not fault, **found})
    else:
        _print(checks, fault)
    return on_rank_zero(lambda: 1 if fault else 0)  # No rank exits before the table is out.


def _of_indexer(args: Namespace) -> dict[str, Any]:
    return {"indexer_weight": args.indexer_weight, "indexer_warmup": args.indexer_warmup}


def _reference(setup: Setup, batch: flags.Batch, args: Namespace) -> "Reference":
    """Each rank works it out for itself, so that only the verdicts have to travel."""
    import torch

    from dsv3.lora.attach import excite
    from dsv3.parallel.build import build, require_step_room
    from dsv3.parallel.capacity import SHRINK, require_room
    from dsv3.verification.reference import record

    # Each weight and a copy. One that trains has in float32 a gradient, a copy of it, and moments.
    frozen, trained = 2 if setup.fp8 else 8, 20 if args.optimizer == "muon" else 24
    weights = build(setup.config, device="meta", lora=setup.lora).parameters()
    needed = sum(p.numel() * (trained if p.requires_grad else frozen) for p in weights)
    require_room(needed, setup.device, "the unsharded reference", f"To verify a layout, {SHRINK}.")
    held = setup.device, setup.dtype, setup.fp8, setup.lora
    require_step_room(setup.config, setup.layout, batch, *held)
    setup.fetch(training=True)
    model = _unsharded(setup)
    excite(model)
    generator = torch.Generator().manual_seed(setup.seed)
    shape = args.steps, batch.size, batch.seq_len + 1
    batches = torch.randint(setup.config.vocab_size, shape, generator=generator)
    return record(
        model, list(batches), setup.fp8, args.optimizer, args.qk_clip, **_of_indexer(args)
    )


def _unsharded(setup: Setup) -> "DeepseekV3":
    """In float32, but for an adapter's base that is held in FP8."""
    import torch

    from dsv3.checkpoint.hf.fp8_models import fresh_model
    from dsv3.checkpoint.hf.pretrained import load_from
    from dsv3.parallel.build import build

    options: dict[str, Any] = {"device": setup.device, "backend": "eager", "dtype": torch.float32}
    options |= {"seed": setup.seed, "lora": setup.lora}
    if not (setup.fp8 and setup.lora):
        return setup.fill(build(setup.config, **options))
    if setup.source:
        return load_from(setup.source, setup.config, fp8=True, **options)
    return fresh_model(setup.config, **options)


def _print(checks: list["Check"], fault: "Check | None") -> None:
    shown = [c for c in checks if not c.ok or c.kind not in ("weight", "output")]
    rows = []
    for c in sorted(shown, key=lambda check: check.kind in ("gradient", "update")):
        numbers = ["" if n is None else f"{n:.6f}" for n in (c.value, c.reference)]
        name = c.name if c.kind in ("number", "bias", "routing") else f"{c.kind} {c.name}"
        rows.append([name, *numbers, f"{c.error:.1e}", f"{c.limit:.0e}", "ok" if c.ok else "WRONG"])
    print_table(["check", "layout", "one rank", "error", "limit", ""], rows)
    if fault:
        where = f"the {fault.kind} of {fault.name}" if "." in fault.name else fault.name
        say(f"FAILED. The first fault is in {where}: {fault.fault or 'it differs'}.")
    else:
        say(f"OK: all {len(checks)} checks match one eager rank.")
