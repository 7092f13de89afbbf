"""Larger parts, forward and backward: attention, a block, a training step and a whole model."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from dataclasses import replace
from functools import partial
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from dsv3.backends import Backend
from dsv3.config import Config
from dsv3.fp8.backend import Fp8Backend
from dsv3.fp8.linears import compute_in_fp8
from dsv3.model.rope import rotary_at
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.build import build
from dsv3.parallel.layout import Layout
from dsv3.parallel.parallelize import fill_fresh
from dsv3.training.trainer import Trainer
from dsv3_tools.benchmarks import peers
from dsv3_tools.benchmarks.cases import OURS, Case, Run, Setting, with_gradients

STEP_VOCABULARY = 32768  # With all of V3's, the embedding and the head would be most of the step.


def attention(setting: Setting) -> Iterator[Case]:
    model = one_layer(setting, first_k_dense_replace=1, intermediate_size=8)
    yield _part(setting, model, ".self_attn")


def block(setting: Setting) -> Iterator[Case]:
    yield _part(setting, one_layer(setting), "")


def training_step(setting: Setting) -> Iterator[Case]:
    """Forward, the losses, backward, clipping and AdamW. The weights stay, since the rate is 0."""
    vocabulary = min(setting.config.vocab_size, STEP_VOCABULARY)
    model = one_layer(setting, training=True, vocab_size=vocabulary)
    trainer = Trainer(model, lr=0, bias_update_rate=0, fp8=setting.fp8)
    tokens = _tokens(setting, vocabulary)

    def step() -> Sequence[Tensor]:
        return trainer.forward_backward(tokens)["loss"], torch.tensor(trainer.step()["grad_norm"])

    name = f"1 layer, {model.config.n_routed_experts} experts, {vocabulary} words, {_size(setting)}"
    runs = on_each_backend(setting, model, step)
    yield Case(name, runs, setting.dtype, _flops(model, model.config, setting), routed=True)


def cpu(setting: Setting) -> Iterator[Case]:
    """A whole model under a plain cross-entropy, beside transformers at each of its settings."""
    model = built(setting, replace(setting.config, num_nextn_predict_layers=0))
    tokens, notes = _tokens(setting, model.config.vocab_size), list[str]()

    def step(model: nn.Module) -> Sequence[Tensor]:
        out = model(tokens[:, :-1])
        logits = getattr(out, "logits", out)
        loss = F.cross_entropy(logits.float().flatten(0, 1), tokens[:, 1:].flatten())
        gradients = torch.autograd.grad(loss, trained(model))
        return logits.detach(), gradients[0]  # The embedding's has been through every layer.

    runs = on_each_backend(setting, model, partial(step, model))
    # `batched_mm` is left out: it copies an expert's weights for every token.
    settings = [*product(["sdpa", "eager"], ["grouped_mm"]), ("sdpa", "eager")]
    for name, theirs in peers.transformers_models(model, settings, notes).items():
        runs[name] = partial(step, theirs)
    flops, name = _flops(model, model.config, setting), f"forward and backward, {_size(setting)}"
    yield Case(name, runs, setting.dtype, flops, routed=True, notes=notes)


def one_layer(setting: Setting, training: bool = False, **changes: Any) -> DeepseekV3:
    alone: dict[str, Any] = {
        "num_hidden_layers": 1,
        "first_k_dense_replace": 0,
        "num_nextn_predict_layers": 0,
        "indexer_types": None,
        "mlp_layer_types": None,
        "vocab_size": 8,
        "bos_token_id": None,
        "eos_token_id": None,
    }
    return built(setting, replace(setting.one_rank(), **alone | changes), training)


def trained(module: nn.Module) -> list[nn.Parameter]:
    """Those that the module's result gives a gradient. An indexer has a loss of its own."""
    return [p for name, p in module.named_parameters() if "indexer." not in name]


def built(setting: Setting, config: Config, training: bool = False) -> DeepseekV3:
    model = build(
        config,
        layout=Layout(compile=setting.compile),
        device=setting.device,
        dtype=setting.dtype,
        backend=setting.ours(),
        seed=setting.seed,
        training=training,
    )
    fill_fresh(model)
    compute_in_fp8(model, setting.fp8)
    return model


def _part(setting: Setting, model: DeepseekV3, path: str) -> Case:
    c, notes = model.config, list[str]()
    x, grad = (setting.random(setting.batch_size, setting.seq_len, c.hidden_size) for _ in range(2))
    positions = torch.arange(setting.seq_len, device=x.device)[None]

    def run(model: nn.Module, *args: Any, **kwargs: Any) -> Run:
        module = model.get_submodule(f"model.layers.0{path}")

        def forward() -> Tensor:
            out = module(x, *args, **kwargs)
            return out[0] if isinstance(out, tuple) else out

        everything = with_gradients(forward, [x.requires_grad_(), *trained(module)], grad)
        return lambda: everything()[:2]  # Peers order and fuse their weights in other ways.

    runs = on_each_backend(setting, model, run(model, rotary_at(positions, c)))
    for name, theirs in peers.transformers_models(model, [("sdpa", "grouped_mm")], notes).items():
        rotary = theirs.model.rotary_emb(x, positions)
        runs[name] = run(theirs, position_embeddings=rotary, attention_mask=None)
    flops = _flops(model.get_submodule(f"model.layers.0{path}"), c, setting)
    experts = "" if path else f", {c.n_routed_experts} experts"
    name = f"forward and backward, {_size(setting)}{experts}"
    return Case(name, runs, setting.dtype, flops, routed=not path, notes=notes)


def on_each_backend(setting: Setting, model: DeepseekV3, run: Run) -> dict[str, Run]:
    """One model serves all, since a GPU has room for only one. Only ours is compiled."""
    parts = [module for module in model.modules() if hasattr(module, "backend")]

    def on(backend: Backend, interpret: bool) -> Sequence[Tensor]:
        for module in parts:
            if isinstance(module.backend, Fp8Backend):
                module.backend.plain = backend
            else:
                vars(module)["backend"] = backend
        stance: Callable[..., Any] = torch.compiler.set_stance if interpret else nullcontext
        with stance("force_eager"):
            return run()

    backends = setting.backends()
    if setting.compile:
        backends["uncompiled"] = backends[OURS]
    return {n: partial(on, b, setting.compile and n != OURS) for n, b in backends.items()}


def _flops(module: nn.Module, c: Config, setting: Setting) -> int:
    """Forward and backward: 6 for each weight that a token meets, and the unmasked scores."""
    weights = sum(
        p.numel() * c.num_experts_per_tok // len(p) if p.ndim == 3 else p.numel()
        for name, p in module.named_parameters()
        if p.ndim > 1 and (c.tie_word_embeddings or "embed_tokens" not in name)
    )
    width = c.qk_nope_head_dim + c.qk_rope_head_dim + c.v_head_dim
    scores = c.num_hidden_layers * c.num_attention_heads * width * (setting.seq_len + 1) // 2
    if c.index_topk:  # Over the chosen latents. The indexer's scores are made in forward only.
        keys, width = min(c.index_topk, setting.seq_len), 2 * c.kv_lora_rank + c.qk_rope_head_dim
        pairs = keys - keys * (keys - 1) / 2 / setting.seq_len
        index = c.index_n_heads * c.index_head_dim * (setting.seq_len + 1) / 2 / 3
        indexers = sum(map(c.has_indexer, range(c.num_hidden_layers)))
        scores = int(c.num_hidden_layers * c.num_attention_heads * width * pairs + indexers * index)
    return 6 * setting.tokens * (weights + scores)


def _tokens(setting: Setting, vocabulary: int) -> Tensor:
    setting.require_room(setting.tokens * vocabulary)
    shape = setting.batch_size, setting.seq_len + 1
    return torch.randint(vocabulary, shape, device=setting.device)


def _size(setting: Setting) -> str:
    return f"{setting.batch_size} × {setting.seq_len} tokens"
