"""Train or fine-tune a model on text, conversations or tokens."""

import shlex
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsv3.cli import data as data_flags
from dsv3.cli import flags
from dsv3.cli.output import print_json, say, speaks
from dsv3.cli.setup import Setup, set_up
from dsv3.cli.stopping import Signals
from dsv3.errors import UsageError
from dsv3.files import user_path
from dsv3.run_states import step_folders

if TYPE_CHECKING:
    from dsv3.data.tokenizer import Tokenizer
    from dsv3.training.run import Run


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_model_flags(parser)
    flags.add_batch_flags(parser, reads_data=True)
    flags.add_layout_flags(parser)
    flags.add_rank_flags(parser)
    data_flags.add_data_flags(parser)
    flags.add_lora_flags(parser)
    flags.add_adapter_flag(parser)
    flags.add_optimizer_flags(parser)
    flags.add_indexer_flags(parser)
    add = parser.add_argument_group("training").add_argument
    count, rate = flags.at_least(1), flags.at_least(0, float)
    add("--eval-data", type=Path, help="held-out data (default: the end of --data)")
    add("--steps", type=count, default=300, help="optimizer steps; default: %(default)s")
    add(
        "--lr",
        type=rate,
        help="the peak learning rate (default: 2.2e-4 at V3's width, more for narrower models, "
        "and a tenth of that for trained weights, unless they are frozen for LoRA; 1e-3 for "
        "--indexer-warmup)",
    )
    add(
        "--warmup-steps",
        type=flags.at_least(0),
        help="steps over which the learning rate rises (default: a tenth of all, up to 2000)",
    )
    add("--weight-decay", type=rate, default=0.1, help="the weight decay (default: %(default)s)")
    add("--clip", type=rate, default=1.0, help="the largest gradient norm; 0 for no limit")
    add(
        "--bias-update-rate",
        type=rate,
        default=1e-3,
        help="how far each step moves an expert's routing bias to even out the load (default: "
        "%(default)s)",
    )
    add(
        "--mtp-weight",
        type=rate,
        default=0.3,
        help="the weight of the multi-token prediction (MTP) loss (default: 0.3)",
    )
    add(
        "--eval-every",
        type=count,
        metavar="STEPS",
        help="steps between held-out losses (default: only after the last step)",
    )
    add(
        "--eval-batches",
        type=count,
        help="batches in each held-out loss (default: as many as --steps, up to 8)",
    )
    add("--out", type=Path, metavar="DIR", help="the run's folder (default: a new one under runs/)")
    add(
        "--save-every",
        type=flags.at_least(0),
        default=1000,
        metavar="STEPS",
        help="steps between checkpoints; 0 saves only at the end or when stopped (default: "
        "%(default)s)",
    )
    add(
        "--keep-checkpoints",
        type=count,
        default=3,
        metavar="N",
        help="how many of the newest checkpoints to keep (default: 3)",
    )
    add("--resume", action="store_true", help="go on from the newest whole checkpoint in --out")
    add("--profile", action="store_true", help="trace two early steps, into DIR/profile/")
    add("--tensorboard", action="store_true", help="log the metrics in DIR/tensorboard/ too")


def run(args: Namespace) -> int:
    args.model = _model_or_run(args)
    setup = set_up(args)
    from dsv3.checkpoint.resume.manager import CHECKPOINTS
    from dsv3.cli.resuming import Command
    from dsv3.parallel.launch import on_rank_zero
    from dsv3.training import board, fingerprints, loop, run_folder
    from dsv3.training.run import Run

    if args.tensorboard:
        board.writer_class()  # Refused now, if it is missing.
    args.out = args.out and user_path(args.out)
    tokenizer = data_flags.tokenizer_for(args, setup)
    add_arguments(parser := ArgumentParser("dsv3 train"))
    command = Command(parser, args, setup.config, tokenizer)
    if args.resume and args.out:
        command.require_same_model(args.out, setup)
    batch = _batch(args, setup, tokenizer)
    data = data_flags.load(args, setup, tokenizer, batch.seq_len)
    if args.show_data:
        data_flags.show(args, data[0], tokenizer)
        return 0
    origin = {"command": command.spelt(), "data_path": args.data and str(args.data)}
    origin["tokens"] = fingerprints.of_tokens(data[0], args.data and user_path(args.data))
    setup.join()
    on_rank_zero(lambda: run_folder.check(args.out, args.resume))
    if args.resume and not args.out:
        on_rank_zero(command.warn_of_missing_out)
    saved = args.resume and args.out and on_rank_zero(lambda: step_folders(args.out / CHECKPOINTS))
    model = setup.model(training=True, filled=not saved)

    if args.lr is None:
        usual = loop.usual_lr(setup.config, fresh=bool(setup.lora or not setup.source))
        args.lr = loop.INDEXER_WARMUP_LR if args.indexer_warmup else usual
    args.batch_size, args.micro_batch_size, args.seq_len = batch
    recipe = loop.Recipe(**{field.name: getattr(args, field.name) for field in fields(loop.Recipe)})
    trainer = recipe.trainer(model, setup.dtype)
    with run_folder.claimed(args.out, args.resume) as out:
        job = Run(trainer, recipe, data, tokenizer, out, args.keep_checkpoints, origin)
        resumed = args.resume and job.resume(command.review)
        if saved and not resumed:
            raise UsageError(f"The checkpoints in {out} were removed just now. Start again.")
        if not resumed:
            on_rank_zero(lambda: run_folder.keep_command(out, origin["command"]))
        with Signals() as signals:
            for line in _opening(job, args, setup):
                say(line, aside=args.json)
            picked = model.backend.on(setup.device).name
            return _finish(job, args, signals, args.backend if ":" in args.backend else picked)


def _model_or_run(args: Namespace) -> str:
    """A run goes on from its own checkpoint where the folder that it began from is gone."""
    path = user_path(args.model)
    gone = path.is_absolute() and path.suffix != ".json" and not path.exists()
    if gone and args.resume and args.out and step_folders(user_path(args.out) / "checkpoints"):
        say(f"{path} is gone, so the model is the run's own.", aside=True)
        return str(args.out)
    return args.model


def _batch(args: Namespace, setup: Setup, tokenizer: "Tokenizer | None") -> flags.Batch:
    """It is checked against the layout, the memory and the model's context."""
    from dsv3.data.token_files import rows_shape
    from dsv3.parallel.build import require_step_room

    args.seq_len = args.seq_len or data_flags.usual_length(args, setup, tokenizer)
    shape = rows_shape(args.data)
    origin = f"{args.data} has shape {shape}, a sequence a row. " if shape else ""
    try:
        batch = flags.batch_from(args, setup.layout, setup.config, warn=False)
        if not args.show_data:  # The data of any model can be shown on any machine.
            held = setup.device, setup.dtype, setup.fp8, setup.lora, args.indexer_warmup
            require_step_room(setup.config, setup.layout, batch, *held)
    except UsageError as error:
        raise UsageError(f"{error} {origin}".rstrip()) from None
    flags.warn_of_length(batch.seq_len, setup.config, origin)
    return batch


def _opening(job: "Run", args: Namespace, setup: Setup) -> Iterator[str]:
    from dsv3.data.token_files import rows_shape

    count = len(job.data[0])
    shape = f" (the rows of an array of shape {[count, args.seq_len + 1]})"
    yield f"Training {args.model} with {setup.describe(job.trainer.model, args.seq_len)}"
    yield (
        f"{args.steps} steps of {args.batch_size} × {args.seq_len} tokens, "
        f"from {count:,} sequences{shape * bool(rows_shape(args.data))}, into {job.out}"
    )
    if job.position.step:
        yield f"Resuming from the checkpoint of step {job.position.step}"
    elif args.resume:
        yield f"No checkpoint in {job.out} to resume from; starting at step 1"
    if not (job.position.step or setup.source):
        yield "The weights are random; for trained ones, give --model a folder or hub name"
    if not args.data:
        yield "The text is a sample, from Python's manual; to train on your own, give --data"


def _finish(job: "Run", args: Namespace, signals: Signals, backend: str) -> int:
    from dsv3.cli.progress import Progress
    from dsv3.parallel.launch import on_rank_zero

    with Progress(args.steps, aside=args.json) as progress:
        for metrics in _steps(job, args, signals):
            if speaks():
                progress.show(metrics)
    if job.stopped_by:
        then = f"To go on, repeat the command with --resume --out {shlex.quote(str(job.out))}"
        ending = f"Stopped, and saved step {job.position.step}. {then}"
    else:
        saved = job.save_model()
        ending = f"Saved the {saved.name} in {saved}"
    say(ending, aside=args.json)
    if args.json:
        report = {"out": str(job.out), "backend": backend, "finished": not job.stopped_by}
        print_json(report | job.data[0].counts | job.position.metrics)
    if lost := signals.stdout.error:
        say(f"Standard output cannot be written: {lost.strerror}. {ending}", aside=True)
    on_rank_zero(lambda: None)  # Once a rank exits with a status, torchrun ends the others.
    number = job.stopped_by or (signals.number if lost and args.json else 0)
    return 128 + number if number else 0


def _steps(job: "Run", args: Namespace, signals: Signals) -> Iterator[dict[str, Any]]:
    from dsv3.training import board, profiling, run_folder

    first, steps = job.position.step + 1, job.steps(args.save_every, lambda: signals.number)
    if args.profile and first <= args.steps:
        folder = job.out / run_folder.PROFILE
        steps = profiling.profiled(steps, job.trainer, folder, first, args.steps)
        say(f"Each rank's trace goes into {folder}; Perfetto opens it", aside=args.json)
    if args.tensorboard and speaks():
        steps = board.logged(steps, job.out / run_folder.TENSORBOARD, first)
    return steps
