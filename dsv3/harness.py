"""The model `dsv3` of lm-evaluation-harness: `python -m dsv3.harness --model dsv3 ...`.

Importing this module registers it. Under torchrun every rank gets all requests, the data ranks
share them out, and each returns all results.
"""

import hashlib
import math
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import cached_property, partial
from typing import Any, TypeVar

import torch
from rich.console import Console
from rich.progress import track
from torch.nn.utils.rnn import pad_sequence

from dsv3.checkpoint.hf.assets import companions_of
from dsv3.cli import data as data_flags
from dsv3.cli import flags
from dsv3.cli.failure import report
from dsv3.cli.main import Parser
from dsv3.cli.output import speaks
from dsv3.cli.setup import set_up
from dsv3.data.chat_template import PLACES, Messages, Renderer, TemplateError
from dsv3.data.tokenizer import ByteTokenizer, folder_tokenizer, load_tokenizer
from dsv3.errors import UsageError, require, suggestion
from dsv3.files import file_error
from dsv3.generation.api import default_end_tokens, folder_settings
from dsv3.generation.loop import Options, complete
from dsv3.generation.sampling import Sampling, keys_for
from dsv3.parallel.state import parallel_of

try:
    require("lm_eval.models", "harness", "lm-evaluation-harness")  # Its own models register too.
except UsageError as missing:
    if __name__ == "__main__":
        sys.exit(report(missing))
    raise

from lm_eval.__main__ import cli_evaluate
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import normalize_gen_kwargs, postprocess_generated_text
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

__all__: list[str] = []

MAX_NEW_TOKENS, BATCH_SIZE = 256, 8
_ALIASES = {"pretrained": "model", "peft": "adapter"}  # As the harness's `hf` model calls them.
_SAMPLING = "temperature", "top_k", "top_p"
Result = TypeVar("Result")


@register_model("dsv3")
class HarnessModel(TemplateLM):
    def __init__(
        self,
        batch_size: int | str = 1,
        max_batch_size: int | None = None,
        max_length: int | None = None,
        add_bos_token: bool | None = None,
        prefix_token_id: int | None = None,
        enable_thinking: bool | None = None,
        think_end_token: str | None = None,
        **options: Any,
    ) -> None:
        """`options` are the flags of `dsv3 generate` for the model and the layout, as keywords."""
        super().__init__()
        args = _parsed(options)
        setup = set_up(args)
        own = load_tokenizer(args.tokenizer) if args.tokenizer else None
        own = own or (folder_tokenizer(setup.folder) if setup.folder else ByteTokenizer())
        if not own:
            raise file_error(args.model, "it has no tokenizer. Name one with tokenizer=.")
        self.vocabulary, self.template = own, data_flags.template_for(setup, own)
        self.model, self._device = setup.model(), setup.device
        self.parallel, self.add_bos = parallel_of(self.model), add_bos_token is not False
        automatic = str(batch_size).startswith("auto")
        self.batch_size = (max_batch_size or BATCH_SIZE) if automatic else int(batch_size)
        self.max_length = max_length or setup.config.max_position_embeddings
        self.think_end_token = think_end_token
        switches = ("thinking", "enable_thinking") if enable_thinking is not None else ()
        self.variables = dict.fromkeys(switches, enable_thinking)
        self.ends = default_end_tokens(setup.config, folder_settings(companions_of(self.model)))
        self.ends += [] if own.eos_id is None else [own.eos_id]
        if add_bos_token:
            own.bos_id = own.named_bos_id
        firsts = prefix_token_id, own.named_bos_id, own.eos_id, *self.ends, *own.encode("\n")
        self.prefix = next(token for token in firsts if token is not None)

    @property
    def eot_token_id(self) -> int:
        return self.ends[-1] if self.ends else self.prefix

    @property
    def prefix_token_id(self) -> int:
        return self.prefix

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        return self.vocabulary.encode(string, self.add_bos and add_special_tokens is not False)

    def _loglikelihood_tokens(self, requests: list[Any], **_: Any) -> list[tuple[float, bool]]:
        results = self._shared([request[1:] for request in requests], self._score, "loglikelihood")
        for (texts, *_ids), result in zip(requests, results, strict=True):
            self.cache_hook.add_partial("loglikelihood", texts, result)
        return results

    def loglikelihood_rolling(self, requests: list[Any], **_: Any) -> list[float]:
        windows, owners = [], []
        for number, request in enumerate(requests):
            ids = self.tok_encode(request.args[0])
            for window in get_rolling_token_windows(ids, self.prefix, self.max_length, 1):
                windows.append(make_disjoint_window(window))
                owners.append(number)
        totals, scores = [0.0] * len(requests), self._shared(windows, self._score, "rolling")
        for number, (score, _greedy) in zip(owners, scores, strict=True):
            totals[number] += score
        for request, total in zip(requests, totals, strict=True):
            self.cache_hook.add_partial("loglikelihood_rolling", request.args, total)
        return totals

    def generate_until(self, requests: list[Any], **_: Any) -> list[str]:
        groups, texts = dict[str, list[int]](), [""] * len(requests)
        for number, request in enumerate(requests):
            groups.setdefault(repr(request.args[1]), []).append(number)
        for numbers in groups.values():
            asked = normalize_gen_kwargs(requests[numbers[0]].args[1], MAX_NEW_TOKENS)
            if unknown := asked.keys() - {"until", "max_gen_toks", "do_sample", *_SAMPLING}:
                raise UsageError(f"dsv3 generates without {min(unknown)}. Take it out of the task.")
            if (room := self.max_length - asked["max_gen_toks"]) < 1:
                raise UsageError(
                    f"{asked['max_gen_toks']} new tokens leave no room for a prompt in "
                    f"{self.max_length}. Lower max_gen_toks, or raise max_length."
                )
            prompts = [
                self.tok_encode(requests[n].args[0])[-room:] or [self.prefix] for n in numbers
            ]
            keys = keys_for(prompts, int(torch.randint(2**62, (), device="cpu")))
            items = [(prompt, [key]) for prompt, key in zip(prompts, keys, strict=True)]
            results = self._shared(items, partial(self._generate, asked), "generate_until")
            for number, text in zip(numbers, results, strict=True):
                texts[number] = text
                self.cache_hook.add_partial("generate_until", requests[number].args, text)
        return texts

    @property
    def tokenizer_name(self) -> str:
        """The harness keeps its requests under this name, so it follows the template."""
        text = f"{self.vocabulary.fingerprint()} {self.chat_template(True)} {self.variables}"
        return "dsv3-" + hashlib.sha256(text.encode()).hexdigest()[:16]

    def chat_template(self, chat_template: bool | str = False) -> str | None:
        return self.template.sources["default"] if chat_template and self.template else None

    def apply_chat_template(
        self, chat_history: Messages, add_generation_prompt: bool = True
    ) -> str:
        """Without the generation prompt, the text stops inside the last turn, to be continued."""
        mark, render = "<the model goes on here>", self._renderer
        if not add_generation_prompt:
            *before, last = chat_history
            chat_history = [*before, {**last, "content": last["content"] + mark}]
        try:
            text = render(chat_history, add_generation_prompt, **self.variables)
        except TemplateError as error:
            raise file_error(render.template.path, f"the chat template failed ({error}).") from None
        return text if add_generation_prompt else text.partition(mark)[0]

    @cached_property
    def _renderer(self) -> Renderer:
        if not self.template:
            raise UsageError(f"There is no chat template in {PLACES}. Don't ask to apply one.")
        renderer = Renderer(self.template)
        weakref.finalize(self, renderer.__exit__)
        return renderer

    def _shared(
        self, items: Sequence[Any], work: Callable[[list[Any], slice], list[Result]], title: str
    ) -> list[Result]:
        """The result for each pair of lists of ids. `work` does this rank's slice of a batch."""
        dp, results = self.parallel.mesh["dp"], dict[int, Result]()
        order = sorted(range(len(items)), key=lambda n: -sum(map(len, items[n])))
        size = self.batch_size * dp.size
        starts, console = range(0, len(order), size), Console(stderr=True)
        for start in track(starts, title, console=console, disable=not speaks()):
            numbers = order[start : start + size]
            numbers += numbers[:1] * (-len(numbers) % dp.size)  # Every rank needs a row.
            own = work([items[number] for number in numbers], slice(dp.index, None, dp.size))
            shares = self.parallel.mesh.from_all(own)
            for place, number in enumerate(numbers):
                results[number] = shares[dp.ranks[place % dp.size]][place // dp.size]
        return [results[number] for number in range(len(items))]

    @torch.no_grad()
    def _score(self, pairs: list[Any], own: slice) -> list[tuple[float, bool]]:
        """The log-probability of each continuation, and whether it is the greedy one."""
        if (longest := max(len(continuation) for _, continuation in pairs)) > self.max_length:
            raise UsageError(f"A continuation of {longest} tokens is past max_length. Raise that.")
        rows = [
            torch.tensor([*a, *b][-self.max_length - 1 :], device=self.device) for a, b in pairs
        ]
        multiple = self.parallel.layout.sequence_multiple
        width = math.ceil(max(max(map(len, rows)) - 1, 1) / multiple) * multiple
        tokens = pad_sequence([*rows[own], rows[0].new_zeros(width + 1)], batch_first=True)
        results = []
        for logits, row, (_, continuation) in zip(
            self.model(tokens[:-1, :-1]), rows[own], pairs[own], strict=True
        ):
            first = len(row) - len(continuation)
            scores, targets = logits[first - 1 : len(row) - 1].float().log_softmax(-1), row[first:]
            total = scores.gather(1, targets[:, None]).sum().item()
            results.append((total, torch.equal(scores.argmax(-1), targets)))
        return results

    def _generate(self, asked: dict[str, Any], items: list[Any], own: slice) -> list[str]:
        until = [text for text in asked["until"] if text]

        def stop(tokens: list[int]) -> bool:
            if self.think_end_token:  # Stop strings count only after the reasoning.
                return False
            recent = self.vocabulary.spell(tokens[-4 * max(map(len, until), default=0) - 4 :])
            return any(text in recent for text in until)

        sampling = Sampling(**{name: asked[name] for name in _SAMPLING if name in asked})
        options = Options(asked["max_gen_toks"], sampling, self.ends, stop=stop)
        prompts, keys = [prompt for prompt, _ in items[own]], [key for _, (key,) in items[own]]
        texts = (
            self.vocabulary.decode(r.tokens) for r in complete(self.model, prompts, options, keys)
        )
        return [postprocess_generated_text(text, until, self.think_end_token) for text in texts]


def _parsed(options: dict[str, Any]) -> Any:
    parser = Parser(prog="dsv3 generate")
    for add in flags.add_model_flags, flags.add_layout_flags, flags.add_rank_flags:
        add(parser)
    flags.add_adapter_flag(parser)
    parser.add_argument("--tokenizer")
    options.pop("trust_remote_code", None)  # It is meant for data sets: we run no folder's code.
    ignored = {"device": "cuda:0", "dtype": "auto"}  # The harness's defaults give way to ours.
    given = {_ALIASES.get(k, k): v for k, v in options.items() if v not in (None, ignored.get(k))}
    if "model" not in given:
        raise UsageError("Name the model, as in `--model_args pretrained=FOLDER`.")
    return parser.parse_args(list(_words(given, parser)))


def _words(given: dict[str, Any], parser: Parser) -> Iterator[str]:
    known = {flag[2:].replace("-", "_") for flag in parser.flags} - {"", "help", "config", "json"}
    for name, value in given.items():
        if name not in known:
            hint = suggestion(name, [*known, *_ALIASES, "max_length"])
            raise UsageError(f"The model dsv3 has no argument {name}.{hint}")
        flag = name.replace("_", "-")
        yield f"--{'no-' * (not value)}{flag}" if isinstance(value, bool) else f"--{flag}={value}"


if __name__ == "__main__":
    try:
        cli_evaluate()
    except UsageError as mistake:
        sys.exit(report(mistake))
