"""Train a model on text or tokens."""

import warnings
from argparse import ArgumentParser, Namespace
from dataclasses import fields
from pathlib import Path
from typing import TYPE_CHECKING

from dsv3.cli import flags
from dsv3.cli.output import print_json, say, speaks
from dsv3.cli.setup import Setup, set_up

if TYPE_CHECKING:
    from dsv3.tokenizer import Tokenizer


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_model_flags(parser)
    flags.add_batch_flags(parser)
    flags.add_layout_flags(parser)
    flags.add_rank_flags(parser)
    add = parser.add_argument_group("training").add_argument
    count, rate = flags.at_least(1), flags.at_least(0, float)
    add("--data", type=Path, help="text, JSON Lines, a folder of those, or a .npy of token ids")
    add("--eval-data", type=Path, help="held-out data (default: a small tail of the text)")
    add("--tokenizer", help="bytes, a tokenizer.json or a hub name (default: the model folder's)")
    add("--steps", type=count, default=300, help="default: %(default)s")
    add("--lr", type=rate, help="the peak learning rate (default: by the model's width)")
    add("--warmup-steps", type=flags.at_least(0), help="default: a tenth of the steps, up to 2000")
    add("--weight-decay", type=rate, default=0.1, help="default: %(default)s")
    add("--clip", type=rate, default=1.0, help="the largest gradient norm; 0 for no limit")
    add("--bias-update-rate", type=rate, default=1e-3, help="default: %(default)s")
    add("--mtp-weight", type=rate, default=0.3, help="of the prediction loss (default: 0.3)")
    add("--eval-every", type=count, metavar="STEPS", help="default: only after the last step")
    add("--eval-batches", type=count, help="default: the steps, up to 8")
    add("--out", type=Path, metavar="DIR", help="default: a new folder under runs/")


def run(args: Namespace) -> int:
    setup = set_up(args)
    from dsv3.checkpoint.huggingface import save_pretrained
    from dsv3.cli.progress import Progress
    from dsv3.parallel.launch import on_rank_zero
    from dsv3.training import loop, run_folder
    from dsv3.training.data import load_data, ready_made_length

    args.seq_len = args.seq_len or ready_made_length(args.data)
    batch = flags.batch_from(args, setup.layout, setup.config)
    tokenizer = _tokenizer(args, setup)
    vocab_size = setup.config.vocab_size
    data = load_data(
        args.data, args.eval_data, tokenizer, seq_len=batch.seq_len, vocab_size=vocab_size
    )
    setup.join()
    on_rank_zero(lambda: run_folder.check(args.out))
    model = setup.model(training=True)
    out = on_rank_zero(lambda: run_folder.create(args.out))

    if args.lr is None:
        args.lr = loop.usual_lr(setup.config, fresh=not setup.folder)
    args.batch_size, args.micro_batch_size, args.seq_len = batch
    recipe = loop.Recipe(**{field.name: getattr(args, field.name) for field in fields(loop.Recipe)})
    trainer = recipe.trainer(model, setup.dtype)
    say(f"Training {args.model} with {setup.describe(model)}", aside=args.json)
    say(
        f"{recipe.steps} steps of {batch.size} × {batch.seq_len} tokens, "
        f"from {len(data[0]):,} sequences, into {out}",
        aside=args.json,
    )
    with Progress(recipe.steps, aside=args.json) as progress:
        for metrics in loop.train(trainer, recipe, *data):
            if speaks():
                run_folder.record(out, metrics)
                progress.show(metrics)
    save_pretrained(model, out / "model", dtype=setup.dtype, tokenizer=tokenizer)
    say(f"Saved the model in {out / 'model'}", aside=args.json)
    if args.json:
        print_json({"out": str(out), "backend": model.backend.on(setup.device).name, **metrics})
    return 0


def _tokenizer(args: Namespace, setup: Setup) -> "Tokenizer":
    from dsv3.tokenizer import folder_tokenizer, load_tokenizer

    if args.tokenizer:
        return load_tokenizer(args.tokenizer)
    if setup.folder and (own := folder_tokenizer(setup.folder)):
        return own
    if setup.folder:
        warnings.warn(
            f"{setup.folder} has no tokenizer, so text is read as bytes; if its weights were "
            "trained on other tokens, give --tokenizer.",
            stacklevel=1,
        )
    return load_tokenizer("bytes")
