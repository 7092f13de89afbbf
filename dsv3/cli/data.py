"""The flags for data that `train` and `eval` share, and what they do."""

import warnings
from argparse import ArgumentParser, Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from dsv3.cli import flags
from dsv3.cli.setup import Setup
from dsv3.files import user_path

if TYPE_CHECKING:
    from dsv3.data.batches import Sequences
    from dsv3.data.tokenizer import Tokenizer


def add_data_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        type=Path,
        help="text; JSON Lines or Parquet of texts, completions or conversations; a folder of "
        "those; or a .npy of token ids",
    )
    add("--tokenizer", help="bytes, a tokenizer.json or a hub name (default: the model folder's)")
    add(
        "--pack",
        action="store_true",
        help="fill each row with whole records, which do not attend to each other",
    )
    add(
        "--show-data",
        type=flags.at_least(1),
        metavar="N",
        help="print the first N rows as the model would get them, with the scored part marked, "
        "and stop",
    )


def tokenizer_for(args: Namespace, setup: Setup) -> "Tokenizer | None":
    """None for ids from a tokenizer that nothing names. The model must not claim to read bytes."""
    from dsv3.data.token_files import is_token_file
    from dsv3.data.tokenizer import ByteTokenizer, folder_tokenizer, load_tokenizer

    if args.tokenizer:
        return load_tokenizer(args.tokenizer)
    if setup.folder and (own := folder_tokenizer(setup.folder)):
        return own
    paths = args.data, getattr(args, "eval_data", None)
    ids = [path and is_token_file(user_path(path)) for path in paths]
    if ids[0] and setup.config.vocab_size > ByteTokenizer.vocab_size:
        if paths[1] and not ids[1]:
            warnings.warn("--eval-data is read as bytes unless you give --tokenizer.", stacklevel=1)
        return None
    if setup.folder:
        warnings.warn(
            f"{setup.folder} has no tokenizer, so text is read as bytes; if its weights were "
            "trained on other tokens, give --tokenizer.",
            stacklevel=1,
        )
    return load_tokenizer("bytes")


def load(
    args: Namespace, setup: Setup, tokenizer: "Tokenizer | None", seq_len: int
) -> tuple["Sequences", "Sequences | None"]:
    """The rows for training, and those that are held out."""
    from dsv3.data.batches import load_data
    from dsv3.data.tokenizer import ByteTokenizer

    sizes = {"seq_len": seq_len, "vocab_size": setup.config.vocab_size}
    return load_data(args.data, args.eval_data, tokenizer or ByteTokenizer(), **sizes)


def show(args: Namespace, data: "Sequences", tokenizer: "Tokenizer | None") -> None:
    raise NotImplementedError
