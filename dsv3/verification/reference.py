"""What one eager rank does in a few steps, recorded."""

from dataclasses import dataclass, field
from functools import partial
from typing import Any

from torch import Tensor, nn

from dsv3.lora.attach import lora_of
from dsv3.model.attention import Attention
from dsv3.model.indexer import Index, Indexer
from dsv3.model.router import Routing
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.shards import SCALE
from dsv3.training.trainer import Trainer
from dsv3.verification.update import trial_update

LR = 1e-3


@dataclass
class Step:
    tokens: Tensor  # The global batch.
    outputs: dict[str, Tensor] = field(default_factory=dict)  # Of `watched` modules, as they ran.
    routing: dict[int, Routing] = field(default_factory=dict)
    # By indexer: its heads' weights, which tell micro-batches apart, and the keys that it chose.
    index_weights: dict[str, Tensor] = field(default_factory=dict)
    chosen: dict[str, Tensor] = field(default_factory=dict)
    numbers: dict[str, float] = field(default_factory=dict)  # The losses and the gradient norm.
    biases: dict[str, Tensor] = field(default_factory=dict)  # After the update.


@dataclass
class Reference:
    weights: dict[str, Tensor]  # Before the first step.
    gradients: dict[str, Tensor]  # Of the first step, in the order that forward uses the weights.
    steps: list[Step]
    updates: dict[str, Tensor] = field(default_factory=dict)  # Of `trial_update`, if asked for.


def record(
    model: DeepseekV3,
    batches: list[Tensor],
    fp8: bool = False,
    optimizer: str = "adamw",
    qk_clip: float | None = None,
    **options: Any,
) -> Reference:
    names = {id(p): name for name, p in model.named_parameters()}
    weights = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    reference = Reference(weights, {}, [])
    trainer = Trainer(model, optimizer, lr=LR, fp8=fp8, qk_clip=qk_clip, **options)
    used: list[nn.Parameter] = []

    def note_use(module: nn.Module, _: Any) -> None:
        used.extend(module.parameters(recurse=False))

    def note_output(name: str, _: nn.Module, args: Any, out: Any) -> None:
        reference.steps[-1].outputs[name] = first_of(out).detach()

    def note_routing(layer: int, _: nn.Module, args: Any, out: Routing) -> None:
        reference.steps[-1].routing[layer] = Routing(*(t.detach() for t in out))

    def note_index(name: str, _: nn.Module, args: Any, out: Index) -> None:
        reference.steps[-1].index_weights[name] = out.weights.detach()

    def note_keys(name: str, _: nn.Module, args: Any, out: Tensor) -> None:
        reference.steps[-1].chosen[name] = out

    for name, indexer in indexers(model).items():
        indexer.register_forward_hook(partial(note_index, name))
        indexer.chosen.register_forward_hook(partial(note_keys, name))
    for module in model.modules():
        module.register_forward_pre_hook(note_use)
    for name, module in watched(model).items():
        module.register_forward_hook(partial(note_output, name))
    for layer, router in model.routers().items():
        router.register_forward_hook(partial(note_routing, layer))
    for tokens in batches:
        reference.steps.append(step := Step(tokens))
        losses = trainer.forward_backward(tokens)
        step.numbers = {name: loss.item() for name, loss in losses.items()}
        if not reference.gradients:
            unique = {names[id(p)]: p.grad for p in used}
            reference.gradients = {n: g.clone() for n, g in unique.items() if g is not None}
        step.numbers |= numbers_of(trainer.step())
        step.biases = {name: bias.clone() for name, bias in biases_of(model).items()}
    if optimizer != "adamw" or qk_clip or lora_of(model):
        reference.updates = trial_update(trainer, weights)
    return reference


def numbers_of(stats: dict[str, Any]) -> dict[str, float]:
    """From what `Trainer.step` returns."""
    clipped = {"max_logit": stats["max_logits"].max().item()} if "max_logits" in stats else {}
    return {"grad_norm": stats["grad_norm"], **clipped}


def biases_of(model: DeepseekV3) -> dict[str, Tensor]:
    return {name: bias for name, bias in model.named_buffers() if not name.endswith(SCALE)}


def watched(model: DeepseekV3) -> dict[str, nn.Module]:
    """The modules whose outputs are compared. Each gives [B, S, D] under any layout."""
    modules = model.named_modules()
    return {n: m for n, m in modules if isinstance(m, Attention) or n.endswith(".mlp")}


def indexers(model: DeepseekV3) -> dict[str, Indexer]:
    return {name: module for name, module in model.named_modules() if isinstance(module, Indexer)}


def first_of(out: Any) -> Tensor:
    return out[0] if isinstance(out, tuple) else out
