"""Generation: attention over the latent cache, the time of a new token, and of a whole call."""

from collections.abc import Iterator, Sequence
from copy import deepcopy
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dsv3.checkpoint.hf.fp8_models import fresh_model
from dsv3.generation.api import generate
from dsv3.generation.batch import Batch, chunks
from dsv3.generation.loop import can_capture, replayed
from dsv3.model.rope import softmax_scale
from dsv3.model.transformer import DeepseekV3
from dsv3_kernels.twins.decode import without_cudnn
from dsv3_tools.benchmarks import peers
from dsv3_tools.benchmarks.cases import Case, Run, Setting, without_gradients
from dsv3_tools.benchmarks.models import STEP_VOCABULARY, built, on_each_backend

STEPS, NEW_TOKENS = 20, 192


def latent_attention(setting: Setting) -> Iterator[Case]:
    """All heads are bound by arithmetic; the 16 of a `tp` rank, by reading the cache."""
    c, many, length = setting.config, 64 * setting.batch_size, setting.seq_len
    heads, latent = c.num_attention_heads, c.kv_lora_rank
    # On a GPU each cache is larger than L2, so that repeated calls still read it from memory.
    shapes = (1, heads, 32 * length), (many, heads, length), (many, min(heads, 16), length)
    for batch, own, keys in dict.fromkeys(shapes):
        q = setting.random(batch, 1, own, latent + c.qk_rope_head_dim)
        cache = setting.random(batch, keys, q.shape[-1])
        positions = torch.full((batch, 1), keys - 1, device=q.device)
        arguments = q, cache, positions, latent, softmax_scale(c)
        runs = {
            name: without_gradients(partial(backend.attend_latent, *arguments))
            for name, backend in setting.backends().items()
        }
        name = f"{batch} × {keys} cached tokens, {own} heads"
        yield Case(name, runs, q.dtype, bytes=cache.nbytes + q.nbytes + q[..., :latent].nbytes)


def generation(setting: Setting) -> Iterator[Case]:
    """One greedy sequence, after a prompt of all the setting's tokens."""
    model, notes, length = _model(setting), list[str](), setting.tokens
    count = min(NEW_TOKENS, length)
    tokens = torch.randint(model.config.vocab_size, (1, length + STEPS), device=setting.device)
    prompt, following = tokens[:, :length], tokens[:, length : length + min(STEPS, count)]
    attentions = ["eager", "sdpa"] if tokens.is_cpu else ["sdpa"]
    settings = [(attention, "grouped_mm") for attention in attentions]
    others = [(attentions[0], "eager"), (attentions[0], "batched_mm")]
    theirs = list(peers.transformers_models(model, settings + others, notes).items())
    size = f"{length} tokens, {model.config.num_hidden_layers} layers"

    logits = model.lm_head.weight.new_empty(1, 1, model.config.vocab_size)
    with model.lm_head.register_forward_hook(lambda *call: logits.copy_(call[2])):
        runs = on_each_backend(setting, model, _our_steps(model, prompt, following, logits))
        if theirs:  # `batched_mm` can't read a long prompt: it copies weights for every token.
            with torch.inference_mode(), without_cudnn(prompt):
                cache = theirs[0][1](prompt, use_cache=True, logits_to_keep=1)[1]
            runs |= {name: _their_steps(peer, deepcopy(cache), following) for name, peer in theirs}
        name = f"{following.shape[1]} steps after {size}"
        yield Case(name, runs, setting.dtype, routed=True, notes=notes)

    exact = setting.dtype == torch.float32 and not setting.fp8

    def checked(out: Tensor) -> Sequence[Tensor]:
        return [out if exact else torch.tensor(out.shape)]

    def call(peer: Any) -> Sequence[Tensor]:
        with torch.inference_mode(), without_cudnn(prompt):
            return checked(peer.generate(prompt, max_new_tokens=count, use_cache=True))

    runs = on_each_backend(setting, model, lambda: checked(generate(model, prompt, count)))
    runs |= {name: partial(call, peer) for name, peer in theirs[: len(settings)]}
    case = Case(f"whole call for {count} after {size}", runs, setting.dtype, long=prompt.is_cpu)
    if not exact:
        case.notes.append("Coarse rounding changes tokens, so a whole call's are only counted.")
    yield case


def _model(setting: Setting) -> DeepseekV3:
    """The first few layers, with no end token."""
    c = setting.one_rank()
    few = replace(
        c,
        num_hidden_layers=min(c.num_hidden_layers, 4 if c.hidden_size <= 1024 else 2),
        first_k_dense_replace=min(c.first_k_dense_replace, 1),
        indexer_types=None,
        mlp_layer_types=None,
        num_nextn_predict_layers=0,
        vocab_size=min(c.vocab_size, STEP_VOCABULARY),
        max_position_embeddings=max(c.max_position_embeddings, setting.tokens + NEW_TOKENS),
        bos_token_id=None,
        eos_token_id=None,
    )
    if setting.fp8:
        options = {key: getattr(setting, key) for key in ("device", "dtype", "seed")}
        options["backend"] = setting.ours()
        return fresh_model(few, **options)
    return built(setting, few)


@torch.inference_mode()
def _our_steps(model: DeepseekV3, prompt: Tensor, following: Tensor, logits: Tensor) -> Run:
    """All contenders are fed the same tokens, so that their logits can be compared."""
    length = prompt.shape[1]
    batch = Batch(model, prompt.tolist(), following.shape[1])
    for chunk in chunks([length]):
        batch.prefill(chunk)
    replays = replayed(batch)

    @torch.inference_mode()
    def run() -> Sequence[Tensor]:
        captured, seen = can_capture(model), []
        batch.positions.fill_(length)
        for reach, token in enumerate(following.split(1, 1), length + 1):
            batch.pending.copy_(token)
            (next(replays) if captured else batch.step(reach)).tolist()
            seen.append(logits.clone())
        return [torch.cat(seen)]

    return run


def _their_steps(peer: Any, cache: Any, following: Tensor) -> Run:
    """Bare forward calls, without the overhead of their `generate`."""

    @torch.inference_mode()
    def run() -> Sequence[Tensor]:
        seen = []
        with without_cudnn(following):
            for token in following.split(1, 1):
                # By position, since releases differ in what they call the cache.
                seen.append(peer(token, None, None, cache, use_cache=True).logits)
                seen[-1].argmax(-1).tolist()
        cache.crop(-len(seen))
        return [torch.cat(seen)]

    return run
