"""`dsv3.generate`, and the checks that it shares with the command."""

import json
import operator
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsv3.checkpoint.hf.assets import companions_of
from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.files import brief, file_error, parse_json
from dsv3.generation.batch import CHUNK, check_supported
from dsv3.generation.loop import Options, complete
from dsv3.generation.sampling import Sampling, keys_for
from dsv3.inputs.given import expert_layers
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.routing_record import record_of
from dsv3.parallel.state import parallel_of

SETTINGS = "generation_config.json"


def generate(
    model: DeepseekV3,
    tokens: Tensor | Sequence[Tensor | Sequence[int]],
    max_new_tokens: int = 16,
    temperature: float = 0.0,
    *,
    top_k: int = 0,
    top_p: float = 1.0,
    seed: int | None = None,
    end_tokens: Iterable[int] | None = None,
    speculate: bool = False,
    prefill_chunk: int = CHUNK,
    on_token: Callable[[int, int], object] | None = None,
) -> Any:
    """Each prompt followed by its new tokens. A temperature of 0 is greedy.

    A tensor [B, S] gives a tensor, in which a sequence that ends early is padded. A list of
    prompts, of any lengths, gives a list of tensors. A sequence ends with one of `end_tokens`,
    by default the config's and the folder's. Without a `seed`, one is drawn from torch's generator.
    `on_token(row, token)` is called as each token arrives.

    Under a layout every rank calls this with its own prompts; `tp` ranks pass the same ones.
    """
    config, sampling = model.config, Sampling(temperature, top_k, top_p)
    check_supported(config, parallel_of(model).layout, speculate)
    device = next(model.parameters()).device
    if device.type == "meta":
        raise UsageError("A model on the meta device has no weights to generate with.")
    new_tokens = _whole("max_new_tokens", max_new_tokens, 0)
    prompts = checked_prompts(tokens, config, new_tokens)
    settings = folder_settings(companions_of(model))
    if end_tokens is None:
        end_tokens = default_end_tokens(config, settings)
    ends = _ids(end_tokens, "end_tokens")
    chunk = _whole("prefill_chunk", prefill_chunk, 1)
    keys = keys_for(prompts, _agreed(seed, model)) if temperature else None
    options = Options(new_tokens, sampling, ends, speculate, chunk)
    results = complete(model, prompts, options, keys, on_token)

    rows = [prompt + result.tokens for prompt, result in zip(prompts, results, strict=True)]
    if record := record_of(model):
        each = len(expert_layers(config)), config.num_experts_per_tok
        read = max(map(len, rows), default=1) - 1  # The model never reads a row's last token.
        record.latest = torch.full((len(rows), read, *each), -1, device=device)
        for experts, result in zip(record.latest, results, strict=True):
            if result.routed is not None:
                experts[: len(result.routed)] = result.routed
    if not isinstance(tokens, Tensor):
        return [torch.tensor(row, device=device) for row in rows]
    width = max(map(len, rows), default=tokens.shape[1])
    pad = settings.get("pad_token_id", config.extra.get("pad_token_id"))
    filler = [pad] if isinstance(pad, int) else ends[:1]
    padded = [row + filler * (width - len(row)) for row in rows]
    return torch.tensor(padded, dtype=torch.int64, device=tokens.device).view(len(rows), width)


def checked_prompts(tokens: Any, config: Config, new_tokens: int) -> list[list[int]]:
    rows = tokens.tolist() if hasattr(tokens, "tolist") else tokens
    if not isinstance(rows, list | tuple) or any(isinstance(row, int | str) for row in rows):
        raise UsageError(
            "tokens must be integer ids [batch, seq], or a list of prompts, each a list of ids. "
            "For one prompt, pass tokens[None] or [ids]."
        )
    prompts = [_ids(row, f"Prompt {number}") for number, row in enumerate(rows, 1)]
    for number, prompt in enumerate(prompts, 1):
        if not prompt:
            raise UsageError(f"Prompt {number} is empty. Give it at least one token.")
        if stray := [token for token in prompt if not 0 <= token < config.vocab_size]:
            raise UsageError(
                f"Prompt {number} holds token {stray[0]}, but the model's ids run from 0 to "
                f"{config.vocab_size - 1}. Use the tokenizer that it was trained with."
            )
    longest, limit = max(map(len, prompts), default=0), config.max_position_embeddings
    if longest + new_tokens > limit:
        warnings.warn(
            f"A prompt of {longest} tokens and {new_tokens} new ones pass the model's "
            f"max_position_embeddings of {limit}; expect poor text beyond it.",
            stacklevel=3,
        )
    return prompts


def folder_settings(files: Mapping[str, bytes]) -> dict[str, Any]:
    """The generation config among a folder's small files."""
    try:
        text = files.get(SETTINGS, b"{}")
        settings = parse_json(text.decode(json.detect_encoding(text)), SETTINGS)
    except UnicodeDecodeError:
        raise file_error(SETTINGS, "this is not text. Save it as UTF-8.") from None
    if not isinstance(settings, dict):
        raise file_error(SETTINGS, "this must be a JSON object.")
    return settings


def default_end_tokens(config: Config, settings: Mapping[str, Any]) -> list[int]:
    """Those of the generation config, where chat models add their own, and of the config."""
    named = settings.get("eos_token_id"), config.eos_token_id
    what = f"eos_token_id in {SETTINGS}"
    return [token for ids in named if ids is not None for token in _ids(ids, what)]


def _ids(values: Any, what: str) -> list[int]:
    values = values.tolist() if hasattr(values, "tolist") else values
    try:
        return [values] if isinstance(values, int) else list(map(operator.index, values))
    except TypeError:
        raise UsageError(f"{what} must hold whole token ids, not {brief(values)}.") from None


def _whole(name: str, value: Any, least: int) -> int:
    if not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{name} must be a whole number from {least} up, not {brief(value)}.")
    return int(value)


def _agreed(seed: int | None, model: DeepseekV3) -> int:
    """The `tp` ranks must pick the same tokens, even if they were seeded differently."""
    drawn = int(torch.randint(2**62, (), device="cpu")) if seed is None else _whole("seed", seed, 0)
    axis = parallel_of(model).mesh["tp"]
    if axis.size == 1:
        return drawn
    shared = [drawn]
    dist.broadcast_object_list(shared, axis.ranks[0], axis.group)
    return shared[0]
