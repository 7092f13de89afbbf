"""One batch of tokens to look at, for `dump` and `compare`."""

from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from dsv3.cli import data as data_flags
from dsv3.cli.setup import Setup

if TYPE_CHECKING:
    from torch import Tensor


def add_sample_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add("--data", type=Path, help="as in train; its first rows are taken (default: random tokens)")
    add("--tokenizer", help="as in train (default: the model folder's)")
    parser.set_defaults(show_data=None)


def sample(args: Namespace, setup: Setup, rows: int, seq_len: int) -> tuple["Tensor", "Tensor"]:
    """Tokens [rows, seq_len + 1], and which of them are scored."""
    import torch

    from dsv3.data.batches import Loader, existing
    from dsv3.data.tokenizer import ByteTokenizer

    vocabulary = setup.config.vocab_size
    if not args.data:
        generator = torch.Generator().manual_seed(setup.seed)
        tokens = torch.randint(vocabulary, (rows, seq_len + 1), generator=generator)
        return tokens, torch.ones_like(tokens, dtype=torch.bool)
    path, tokenizer = existing(args.data), data_flags.tokenizer_for(args, setup)
    template = data_flags.template_for(setup, tokenizer)
    loader = Loader(tokenizer or ByteTokenizer(), seq_len, vocabulary, template, False, tail=True)
    return loader.load(path)[0].batch(0, rows, None)
