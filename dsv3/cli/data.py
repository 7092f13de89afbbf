"""The flags for data that `train` and `eval` share, and what they do."""

import warnings
from argparse import ArgumentParser, Namespace
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsv3.cli import flags
from dsv3.cli.output import print_json, say
from dsv3.cli.setup import Setup
from dsv3.errors import UsageError
from dsv3.files import user_path

if TYPE_CHECKING:
    from dsv3.data.chat_template import ChatTemplate
    from dsv3.data.packing import Piece
    from dsv3.data.rows import Sequences
    from dsv3.data.tokenizer import Tokenizer

LONGEST_USUAL = 4096  # Longer rows must be asked for.


def add_data_flags(parser: ArgumentParser) -> None:
    add = parser.add_argument_group("data").add_argument
    add(
        "--data",
        type=Path,
        help="text; JSON Lines or Parquet of texts, completions or conversations; a folder of "
        "those; or a .npy of token ids",
    )
    add(
        "--tokenizer",
        help="bytes, a tokenizer.json, a tiktoken.model or a hub name (default: the model "
        "folder's)",
    )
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
    paths = args.data, getattr(args, "eval_data", None)
    ids = [path and is_token_file(user_path(path)) for path in paths]
    if setup.folder:
        # Ids need no tokenizer, and runs on them have never recorded a tiktoken.model as theirs.
        needed = not ids[0] or ids[1] is False or args.show_data
        wanted = needed or (setup.folder / "tokenizer.json").exists()
        if wanted and (own := folder_tokenizer(setup.folder)):
            return own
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


def template_for(setup: Setup, tokenizer: "Tokenizer | None") -> "ChatTemplate | None":
    """The one beside the tokenizer, since it is saved with that, or else the model folder's."""
    from dsv3.data.chat_template import ChatTemplate, find_template

    for folder in filter(None, (tokenizer.folder if tokenizer else None, setup.folder)):
        try:
            if template := find_template(folder):
                return template
        except UsageError as error:  # Only a conversation needs it, so only that may fail.
            failing = {"default": "{{ raise_exception(fault) }}"}
            return ChatTemplate(folder, failing, {"fault": str(error)}, [])
    return None


def usual_length(
    args: Namespace, setup: Setup, tokenizer: "Tokenizer | None", pairs: bool = False
) -> int | None:
    """The --seq-len that the data asks for, if any.

    That is the length of ready-made rows, or one that keeps conversations and packed records whole.
    With `pairs`, it does so for prompts and completions that are not packed too.
    """
    from dsv3.data.batches import existing, ready_made_length
    from dsv3.data.token_cache import tokenise
    from dsv3.data.token_files import is_token_file
    from dsv3.data.tokenizer import ByteTokenizer

    if not args.data or is_token_file(path := existing(args.data)):
        return ready_made_length(args.data)
    tokens = tokenise(path, tokenizer or ByteTokenizer(), template_for(setup, tokenizer))
    if not (args.pack or len(tokens.chats) or (pairs and len(tokens.examples))):
        return None
    longest = max(tokens.summary["longest"], args.pack * tokens.summary["longest_document"]) - 1
    multiple = setup.layout.sequence_multiple
    limit = min(setup.config.max_position_embeddings, LONGEST_USUAL)
    # Whole steps of SEQ_LEN, so that the rows are the same under the usual layouts.
    length = min(max(-(-longest // flags.SEQ_LEN), 1) * flags.SEQ_LEN, limit)
    return -(-length // multiple) * multiple


def load(
    args: Namespace, setup: Setup, tokenizer: "Tokenizer | None", seq_len: int
) -> tuple["Sequences", "Sequences | None"]:
    """The rows for training, and those that are held out."""
    from dsv3.data.batches import load_data
    from dsv3.data.tokenizer import ByteTokenizer

    return load_data(
        args.data,
        args.eval_data,
        tokenizer or ByteTokenizer(),
        seq_len=seq_len,
        vocab_size=setup.config.vocab_size,
        template=template_for(setup, tokenizer),
        pack=args.pack,
    )


def show(args: Namespace, data: "Sequences", tokenizer: "Tokenizer | None") -> None:
    """Prints the first rows that the command would take."""
    order = 0, min(args.show_data, len(data)), args.seed if args.command == "train" else None
    rows = [[_runs(piece, tokenizer) for piece in pieces] for pieces in data.rows(*order)]
    if args.json:
        tokens, scored = data.batch(*order)
        scored[:, 0] = False
        shown = [
            {"token_ids": ids, "scored": mask, "records": records}
            for ids, mask, records in zip(tokens.tolist(), scored.tolist(), rows, strict=True)
        ]
        if (positions := data.positions(*order)) is not None:
            shown = [
                a | {"position_ids": b} for a, b in zip(shown, positions.tolist(), strict=True)
            ]
        print_json({"rows": shown, "sequences": len(data), "seq_len": data.seq_len} | data.counts)
        return
    for number, records in enumerate(rows, 1):
        for line in _lines(f"Row {number} of {len(data):,}", records, data):
            say(line)


def _runs(piece: "Piece", tokenizer: "Tokenizer | None") -> list[dict[str, Any]]:
    """A record as runs of tokens that are scored, or are not. Nothing predicts its first."""
    runs, ids, start, done = [], piece.ids.tolist(), 0, ""
    for scored, run in groupby([False, *piece.scored[1:].tolist()]):
        end = start + len(list(run))
        # A run that is spelt alone may lose its first space, or split a character.
        text = tokenizer.spell(ids[:end]) if tokenizer else " ".join(map(str, ids[:end]))
        text = text if end == len(ids) else text.rstrip("\ufffd")
        runs.append({"text": text[len(done) :], "scored": scored, "tokens": end - start})
        start, done = end, text
    return runs


def _lines(title: str, records: list[list[dict[str, Any]]], data: "Sequences") -> Iterator[str]:
    runs = [run for record in records for run in record]
    used, scored = (sum(r["tokens"] for r in runs if r["scored"] >= least) for least in (0, 1))
    yield f"{title}: {used:,} tokens, {scored:,} scored, and {data.seq_len + 1 - used:,} of padding"
    for number, record in enumerate(records, 1):
        if data.packed:
            yield f"  Record {number} of {len(records)}"
        for run in record:
            label = "scored  >" if run["scored"] else "context |"
            lines = run["text"].replace("\n", "\\n\n").removesuffix("\n").split("\n")
            yield from (f"    {label} {line}" for line in lines)
    yield ""
