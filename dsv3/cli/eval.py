"""Measure a model's loss over all records of some data."""

import math
from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING

from dsv3.cli import data as data_flags
from dsv3.cli import flags
from dsv3.cli.output import print_json, say, speaks
from dsv3.cli.setup import Setup, set_up
from dsv3.errors import NotFiniteError, UsageError
from dsv3.parallel.layout import Layout

if TYPE_CHECKING:
    from dsv3.data.rows import Sequences
    from dsv3.model.transformer import DeepseekV3

TOKENS_AT_ONCE = 4096  # In a forward call, unless --micro-batch-size says otherwise.


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_model_flags(parser)
    flags.add_adapter_flag(parser)
    data_flags.add_data_flags(parser)
    flags.add_batch_flags(parser, reads_data=True)
    flags.add_layout_flags(parser)
    flags.add_rank_flags(parser)


def run(args: Namespace) -> int:
    if not args.data:
        raise UsageError("Give the data to evaluate on: --data PATH.")
    setup = set_up(args)
    from dsv3.data.batches import Loader, existing
    from dsv3.data.tokenizer import ByteTokenizer

    path, tokenizer = existing(args.data), data_flags.tokenizer_for(args, setup)
    args.seq_len = args.seq_len or data_flags.usual_length(args, setup, tokenizer, pairs=True)
    batch, template = _batch(args, setup), data_flags.template_for(setup, tokenizer)
    sizes = batch.seq_len, setup.config.vocab_size
    data, _ = Loader(tokenizer or ByteTokenizer(), *sizes, template, args.pack, tail=True).load(
        path
    )
    if args.show_data:
        data_flags.show(args, data, tokenizer)
        return 0

    model = setup.model()
    fresh = " (fresh weights)" * (not setup.source)
    say(f"Evaluating {args.model}{fresh} with {setup.describe(model, batch.seq_len)}", aside=True)
    loss, tokens = loss_over(model, data, batch)
    if not math.isfinite(loss):
        raise NotFiniteError(f"The loss is {loss}. Check the weights, or try --dtype float32.")
    perplexity = math.exp(loss) if loss < 700 else math.inf
    if args.json:
        print_json({"loss": loss, "tokens": tokens, "perplexity": perplexity} | data.counts)
    else:
        say(f"loss {loss:.4f}, perplexity {perplexity:,.2f}, over {tokens:,} scored tokens")
    return 0


def loss_over(model: "DeepseekV3", data: "Sequences", batch: flags.Batch) -> tuple[float, int]:
    """The mean loss of all scored tokens, and their number. Each row goes to one data rank."""
    from rich.console import Console
    from rich.progress import track

    from dsv3.parallel.state import parallel_of
    from dsv3.training.evaluation import mean_loss
    from dsv3.training.rows import checked_rows

    parallel, total, count = parallel_of(model), 0.0, 0
    dp, unit = parallel.mesh["dp"], math.lcm(parallel.layout.sequence_multiple, 64)
    console, starts = Console(stderr=True), range(0, len(data), batch.size)
    quiet = not (speaks() and console.is_terminal)
    for start in track(starts, "Evaluating", console=console, transient=True, disable=quiet):
        rows = min(batch.size, len(data) - start)
        share = -(-rows // dp.size)
        tokens, scored = data.batch(start, share * dp.size, None)
        positions = data.positions(start, share * dp.size, None)
        scored[rows:] = False  # These only give every rank a row.
        # What follows the last scored token of all rows changes nothing.
        width = -(-int(scored.any(0).nonzero().max()) // unit) * unit + 1
        own = slice(dp.index * share, (dp.index + 1) * share), slice(width)
        positions = None if positions is None else positions[own]
        result = mean_loss(
            model, checked_rows(model, tokens[own], scored[own], positions), batch.micro_size
        )
        total += result["loss"].item() * result["tokens"].item()
        count += int(result["tokens"].item())
    return total / count, count


def _batch(args: Namespace, setup: Setup) -> flags.Batch:
    """No pipeline schedule runs, so any number of micro-batches will do."""
    layout = Layout(**{name: getattr(setup.layout, name) for name in ("dp", "cp", "tp", "sp")})
    batch = flags.batch_from(args, layout, setup.config)
    usual = 2 ** (max(TOKENS_AT_ONCE // batch.seq_len, 1).bit_length() - 1)
    return batch._replace(micro_size=args.micro_batch_size or usual)
