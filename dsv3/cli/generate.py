"""Continue prompts, or answer them through the folder's chat template."""

import sys
import time
import warnings
from argparse import ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from dsv3.checkpoint.adapter.locating import locate_adapter
from dsv3.cli import flags
from dsv3.cli.output import print_json, say, speaks
from dsv3.cli.setup import Setup, set_up
from dsv3.config import Config
from dsv3.config.presets import PRESETS
from dsv3.errors import UsageError
from dsv3.files import brief, printable, read_text
from dsv3.hub import locate
from dsv3.run_states import has_vocabulary

if TYPE_CHECKING:
    from dsv3.data.tokenizer import Tokenizer
    from dsv3.generation.loop import Completion, Options
    from dsv3.model.transformer import DeepseekV3


def add_arguments(parser: ArgumentParser) -> None:
    flags.add_model_flags(parser)
    flags.add_adapter_flag(parser)
    flags.add_layout_flags(parser)
    flags.add_rank_flags(parser)
    add = parser.add_argument_group("prompts", "Give several to make a batch.").add_argument
    prompt: dict[str, Any] = {"dest": "prompts", "action": "append", "default": []}
    add("--prompt", metavar="TEXT", **prompt)
    add("--prompt-ids", type=_token_ids, metavar="1,2,3", **prompt)
    add("--prompt-file", type=Path, metavar="PATH", help="a text file, as one prompt", **prompt)
    add("--chat", action="store_true", help="each text is a user's turn in the chat template")
    add("--system", metavar="TEXT", help="the system message of --chat")
    add("--tokenizer", help="bytes, a tokenizer.json or a hub name (default: the model folder's)")
    add = parser.add_argument_group("generation").add_argument
    count, number = flags.at_least(0), flags.at_least(0, float)
    add("--max-new-tokens", type=count, default=128, help="default: %(default)s")
    add("--temperature", type=number, default=0.0, help="default: 0, which is greedy")
    add("--top-k", type=count, default=0, help="sample from this many best tokens (default: all)")
    add(
        "--top-p",
        type=number,
        default=1.0,
        help="sample from the likeliest tokens whose probabilities add up to this (default: 1)",
    )
    add(
        "--end-ids",
        type=_token_ids,
        metavar="1,2",
        help="tokens that end a sequence (default: the model folder's; '' for none)",
    )
    add(
        "--speculate",
        action="store_true",
        help="speculative decoding with the MTP module; the output is the same",
    )
    add(
        "--prefill-chunk",
        type=flags.at_least(1),
        help="prompt tokens in each forward call (default: 2048)",
    )


def run(args: Namespace) -> int:
    _check_flags(args)
    given = [read_text(prompt) if isinstance(prompt, Path) else prompt for prompt in args.prompts]
    given = _in_template(given, args) if args.chat else given  # Before torch's slow import.
    setup = set_up(args)
    from dsv3.generation.api import checked_prompts
    from dsv3.generation.batch import check_supported, require_cache_room
    from dsv3.generation.cache import cache_elements

    check_supported(setup.config, setup.layout, args.speculate)
    tokenizer = _tokenizer(args, setup)
    encoded = [_encode(prompt, args, setup, tokenizer) for prompt in given]
    prompts = checked_prompts(encoded, setup.config, args.max_new_tokens)
    options = _options(args, setup, tokenizer)
    # Before any weights are fetched, for the fewest prompts that a rank gets and the shortest.
    least = len(prompts) // (setup.layout.dp or 1), min(map(len, prompts)) + args.max_new_tokens
    require_cache_room(cache_elements(setup.config, *least), setup.dtype, setup.device)
    model = setup.model()
    fresh = " (fresh weights)" * (not setup.source)
    adapted = f" and {setup.adapter.path}" if setup.adapter else ""
    say(f"Generating from {args.model}{fresh}{adapted} with {setup.describe(model)}", aside=True)

    continued = [[] if args.chat else prompt for prompt in prompts]  # A reply stands alone.
    printing = speaks() and not args.json
    first, started = _Printer(tokenizer, continued[0], printing), time.perf_counter()
    results = _complete_all(model, prompts, options, args.seed, first)
    seconds = time.perf_counter() - started
    first.finish()
    for prompt, result in zip(continued[1:], results[1:], strict=True):
        _Printer(tokenizer, prompt, printing).finish(result.tokens)
    _report(args, continued, results, tokenizer, seconds)
    return 0


def _token_ids(text: str) -> list[int]:
    """As people paste them: `1,2,3`, `[1, 2, 3]` or `1 2 3`."""
    parts = text.strip().strip("[]").replace(",", " ").split()
    if not all(part.isascii() and part.isdigit() and len(part) < 19 for part in parts):
        raise ArgumentTypeError(f"{brief(text)} is not a list of token ids, as 1,2,3")
    return [int(part) for part in parts]


def _check_flags(args: Namespace) -> None:
    if not args.prompts:
        raise UsageError("Give a prompt: --prompt TEXT, --prompt-ids 1,2,3 or --prompt-file PATH.")
    if args.system is not None and not args.chat:
        raise UsageError("--system is a message of the chat template. Add --chat.")
    if args.chat and any(isinstance(prompt, list) for prompt in args.prompts):
        raise UsageError("--chat wraps text, not --prompt-ids. Use --prompt, or leave out --chat.")
    if not args.temperature and (args.top_k > 1 or 0 < args.top_p < 1):
        warnings.warn("--top-k and --top-p do nothing unless --temperature is set.", stacklevel=1)


def _tokenizer(args: Namespace, setup: Setup) -> "Tokenizer | None":
    from dsv3.data.tokenizer import ByteTokenizer, folder_tokenizer, load_tokenizer

    needed = not all(isinstance(prompt, list) for prompt in args.prompts)
    if args.tokenizer:
        return load_tokenizer(args.tokenizer)
    if not setup.folder:
        return ByteTokenizer() if needed else None
    try:
        return folder_tokenizer(setup.folder)
    except UsageError as error:
        if needed:
            raise
        warnings.warn(f"{error} Going on with ids alone.", stacklevel=1)
        return None


def _in_template(texts: list[str], args: Namespace) -> list[str]:
    from dsv3.data.tokenizer import TOKENIZER_FILES
    from dsv3.generation.chat import render_chats

    positions = Config.load(args.model).override(args.set).max_position_embeddings
    folder = None if args.adapter is None else locate_adapter(args.adapter, TOKENIZER_FILES)[0]
    if not (folder and has_vocabulary(folder)):
        folder = None if args.model.lower() in PRESETS else locate(args.model, TOKENIZER_FILES)
    if not (folder and folder.is_dir()):
        raise UsageError("--chat needs a --model folder that has a chat template.")
    system = [] if args.system is None else [{"role": "system", "content": args.system}]
    chats = [[*system, {"role": "user", "content": text}] for text in texts]
    return render_chats(folder, chats, positions)


def _encode(
    prompt: str | list[int], args: Namespace, setup: Setup, tokenizer: "Tokenizer | None"
) -> list[int]:
    if isinstance(prompt, list):
        return prompt
    if tokenizer is None:
        raise UsageError(
            f"{printable(setup.folder)} has no tokenizer.json or tiktoken.model. Name one with "
            "--tokenizer (or `--tokenizer bytes`), or give --prompt-ids."
        )
    # Only a chat template says whether a start token comes first.
    return tokenizer.encode(prompt, start=not args.chat)


def _options(args: Namespace, setup: Setup, tokenizer: "Tokenizer | None") -> "Options":
    from dsv3.checkpoint.hf.assets import read_companions
    from dsv3.generation.api import default_end_tokens, folder_settings
    from dsv3.generation.batch import CHUNK
    from dsv3.generation.loop import Options
    from dsv3.generation.sampling import Sampling

    ends = args.end_ids
    if ends is None:
        files = read_companions(setup.source.path) if setup.source else {}
        settings = folder_settings(setup.adapter.companions(files) if setup.adapter else files)
        ends = default_end_tokens(setup.config, settings)
        if tokenizer and tokenizer.eos_id is not None and (args.chat or not ends):
            ends.append(tokenizer.eos_id)  # It is what chat templates close a turn with.
    sampling = Sampling(args.temperature, args.top_k, args.top_p)
    return Options(args.max_new_tokens, sampling, ends, args.speculate, args.prefill_chunk or CHUNK)


def _complete_all(
    model: "DeepseekV3", prompts: list[list[int]], options: "Options", seed: int, first: "_Printer"
) -> list["Completion"]:
    """Deal the prompts to the data-parallel ranks, and collect the results on all."""
    from dsv3.generation.loop import complete
    from dsv3.generation.sampling import keys_for
    from dsv3.parallel.state import parallel_of

    def show(row: int, token: int) -> None:
        if row == 0:
            first.add(token)

    mesh = parallel_of(model).mesh
    dp = mesh["dp"]
    own = slice(dp.index, None, dp.size)
    results = complete(model, prompts[own], options, keys_for(prompts, seed)[own], show)
    shares = mesh.from_all(results)
    return [shares[dp.ranks[i % dp.size]][i // dp.size] for i in range(len(prompts))]


class _Printer:
    """A prompt and what follows it: as text that can't command a terminal, or else as ids."""

    def __init__(self, tokenizer: "Tokenizer | None", prompt: list[int], on: bool) -> None:
        from dsv3.generation.streaming import TextStream

        self.on, self.comma = on, ""
        self.stream = tokenizer and TextStream(tokenizer, prompt)
        self._write(tokenizer.decode(prompt) if tokenizer else "")

    def add(self, token: int) -> None:
        if self.on:
            self._write(self.stream.add(token) if self.stream else f"{self.comma}{token}")
            self.comma = ","

    def finish(self, tokens: Sequence[int] = ()) -> None:
        for token in tokens:
            self.add(token)
        self._write((self.stream.flush() if self.stream else "") + "\n")

    def _write(self, text: str) -> None:
        if self.on and text:
            encoding = sys.stdout.encoding or "utf-8"
            shown = printable(text).encode(encoding, "backslashreplace").decode(encoding)
            print(shown, end="", flush=True)


def _report(
    args: Namespace,
    prompts: list[list[int]],
    results: list["Completion"],
    tokenizer: "Tokenizer | None",
    seconds: float,
) -> None:
    count = sum(len(result.tokens) for result in results)
    summary = f"{count} new tokens in {seconds:.2f} s, the prompts' time included."
    rows = [
        {
            "token_ids": r.tokens,
            "text": tokenizer and tokenizer.decode_after(prompt, r.tokens),
            "finish": r.finish,
        }
        for prompt, r in zip(prompts, results, strict=True)
    ]
    document: dict[str, Any] = {"results": rows, "seconds": seconds}
    if args.speculate:
        drafted, accepted = sum(r.drafted for r in results), sum(r.accepted for r in results)
        rate = accepted / drafted if drafted else None
        document |= {"drafted": drafted, "accepted": accepted, "acceptance_rate": rate}
        summary += f" Acceptance rate: {rate or 0:.1%} ({accepted} of {drafted} drafts)."
    say(summary, aside=True)
    if args.json:
        print_json(document)
