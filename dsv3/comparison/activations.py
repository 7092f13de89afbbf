"""Running any model of this architecture while noting, or replacing, what its modules exchange.

Each tensor is noted as MODULE.ROLE. The roles are `input` and `output`; for a router `logits`,
`weights` and `experts`; for an indexer `keys`; `grad_ROLE` for their gradients; and a parameter's
gradient is PARAMETER.grad. A saved file uses the same names.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from dsv3.config.families import WITHOUT_PREFIX, family_of
from dsv3.errors import UsageError
from dsv3.model.indexer import Index, Indexer
from dsv3.model.router import Router, Routing
from dsv3.model.transformer import DeepseekV3
from dsv3.torch_private import call_eagerly, uncompiled

Activations = dict[str, Tensor]  # On the CPU, in the order in which they were made.
WHOLE = "model"  # Stands for the whole model, whose output is the logits.


def trace(
    model: nn.Module,
    reference: DeepseekV3,
    tokens: Tensor,
    upstream: Tensor | None,
    fed: Mapping[str, Tensor] | None = None,
) -> Activations:
    """Forward and, given the logits' gradient `upstream`, backward. No `.grad` is changed.

    A tensor that is in `fed` is noted as the model made it, and the model goes on with that of
    `fed`. Each module then has the inputs of the run that `fed` is from, and inherits no error.
    """
    model = uncompiled(model)
    device = next(model.parameters()).device
    taps = _Taps(reference, tokens.shape, fed or {}, upstream is not None)
    with taps.attached(model), torch.set_grad_enabled(upstream is not None):
        out = call_eagerly(model, tokens.to(device))
        logits = getattr(out, "logits", out)
        wanted = [*tokens.shape, reference.config.vocab_size]
        if not isinstance(logits, Tensor) or list(logits.shape) != wanted:
            raise UsageError(
                f"{type(model).__name__} must return the logits, here {wanted}. From transformers, "
                "take the class that ends in ForCausalLM."
            )
        logits = taps.tap(WHOLE, "output", logits)
        if upstream is not None:
            weights = {n: p for n, p in model.named_parameters() if p.requires_grad}
            leaves = [taps.anchor, *weights.values()]
            _, *grads = torch.autograd.grad(logits, leaves, upstream.to(logits), allow_unused=True)
            named = zip(weights, grads, strict=True)
            found = as_ours({n: g for n, g in named if g is not None}, reference)
            taps.noted |= {f"{name}.grad": grad.cpu() for name, grad in found.items()}
    return taps.noted


def our_name(name: str, reference: DeepseekV3) -> str:
    for pattern, ours in *WITHOUT_PREFIX, *family_of(reference.config).renamed:
        name = re.sub(pattern, ours, f"{name}.").removesuffix(".")
    return name


def as_ours(weights: Mapping[str, Tensor], reference: DeepseekV3) -> dict[str, Tensor]:
    """By our names. transformers keeps the experts' gate and up projections as one tensor."""
    found = {our_name(name, reference): weight for name, weight in weights.items()}
    for name in [name for name in found if name.endswith(".experts.gate_up_proj")]:
        names = name.replace("gate_up", "gate"), name.replace("gate_up", "up")
        found |= zip(names, found.pop(name).chunk(2, 1), strict=True)
    return found


def sorted_keys(keys: Tensor, length: int) -> Tensor:
    """Each query's chosen keys [B·S, K] in rising order, and then -1 for those it can't see."""
    keys = keys.reshape(-1, keys.shape[-1]).long()
    positions = torch.arange(len(keys), device=keys.device)[:, None] % length
    keys = keys.where((keys >= 0) & (keys <= positions), length).sort().values
    return keys.where(keys < length, -1)


class _Taps:
    def __init__(
        self, reference: DeepseekV3, shape: torch.Size, fed: Mapping[str, Tensor], backward: bool
    ) -> None:
        self.reference, self.shape, self.fed = reference, shape, fed
        self.noted: Activations = {}
        # Through this, backward reaches every tap, even in a frozen model.
        self.anchor = torch.zeros((), requires_grad=backward)

    @contextmanager
    def attached(self, model: nn.Module) -> Iterator[None]:
        ours = dict(self.reference.named_modules())
        theirs = {our_name(name, self.reference): m for name, m in model.named_modules()}
        # transformers keeps A.X-K1's last norm inside `mlp`, whose output is then not ours.
        wider = {
            name
            for name in theirs.keys() - {""}
            for part, _ in theirs[name].named_children()
            if name != WHOLE and our_name(f"{name}.{part}", self.reference) != f"{name}.{part}"
        }
        with ExitStack() as stack:
            for module in theirs.values():
                stack.callback(setattr, module, "training", module.training)
            model.eval()
            for name, module in theirs.items():
                kind = ours.get(name)
                if kind is None or isinstance(kind, nn.Identity) or name in ("", WHOLE):
                    continue
                leave = partial(self._output, name)
                if isinstance(kind, Router):
                    leave = partial(self._routing, name, kind)
                elif isinstance(kind, Indexer):
                    leave = partial(self._index, name)
                    if isinstance(module, Indexer):
                        stack.enter_context(module.chosen.register_forward_hook(leave))
                # Around any other hooks, which are thus part of the module.
                enter = partial(self._input, name)
                hook = module.register_forward_pre_hook(enter, prepend=True, with_kwargs=True)
                stack.enter_context(hook)
                if name not in wider:
                    stack.enter_context(module.register_forward_hook(leave))
            yield

    def tap(self, module: str, role: str, x: Tensor) -> Tensor:
        if x.numel() != self.shape.numel() * x.shape[-1]:
            return x
        names = f"{module}.{role}", f"{module}.grad_{role}"
        return _Tap.apply(x, self.anchor, *(partial(self._swap, name) for name in names))

    def _swap(self, name: str, x: Tensor) -> Tensor:
        """A copy with the same strides, since a kernel's fault may depend on them."""
        self.noted.setdefault(name, x.detach().to("cpu", copy=True).reshape(-1, x.shape[-1]))
        values = self.fed.get(name, x)
        values = values.reshape(x.shape) if values.numel() == x.numel() else x
        if 0 in x.stride():
            return values.to(x, copy=True)
        return x.new_empty_strided(x.shape, x.stride()).copy_(values)

    def _absorbed(self, name: str) -> bool:
        """Our sparse attention gives `kv_b_proj` unit vectors, which no other model's gets."""
        top_k = self.reference.config.index_topk
        return name.endswith(".kv_b_proj") and bool(top_k and self.shape[1] > top_k)

    def _input(self, name: str, _: nn.Module, args: tuple, kwargs: dict) -> tuple[tuple, dict]:
        if self._absorbed(name):
            return args, kwargs
        if args and isinstance(args[0], Tensor) and args[0].is_floating_point():
            args = self.tap(name, "input", args[0]), *args[1:]
        elif not args and "hidden_states" in kwargs:
            kwargs = kwargs | {"hidden_states": self.tap(name, "input", kwargs["hidden_states"])}
        return args, kwargs

    def _output(self, name: str, _: nn.Module, args: tuple, out: Any) -> Any:
        if self._absorbed(name):
            return out
        if isinstance(out, tuple):
            return self.tap(name, "output", out[0]), *out[1:]
        return self.tap(name, "output", out) if isinstance(out, Tensor) else out

    def _routing(self, name: str, router: Router, _: nn.Module, args: tuple, out: Any) -> Any:
        """Each token's experts are put in rising order, since implementations differ in theirs."""
        if not (isinstance(out, tuple) and len(out) == 3):
            return out
        logits, weights, own = out
        own, order = own.sort()
        weights = weights.gather(-1, order)
        experts = self._swap(f"{name}.experts", own)
        total = logits.shape[-1]
        experts = experts.where(((experts >= 0) & (experts < total)).all(-1, keepdim=True), own)
        # Where the choice is replaced, the weights are those of the new one, from these logits.
        moved = (experts != own).any(-1, keepdim=True)
        if moved.any():
            replayed = router.replay(Routing(logits.float(), weights, own), experts).weights
            weights = replayed.type_as(weights).where(moved, weights)
        self.noted.setdefault(f"{name}.logits", logits.detach().cpu().reshape(-1, total).clone())
        return getattr(out, "_make", tuple)([logits, self.tap(name, "weights", weights), experts])

    def _index(self, name: str, module: nn.Module, args: tuple, out: Any) -> Any:
        if isinstance(out, Index):
            self.noted |= {f"{name}.index_{k}": x.detach().cpu() for k, x in out._asdict().items()}
        if not isinstance(out, Tensor):
            return out
        keys = self._swap(f"{name}.keys", sorted_keys(out, self.shape[1]))
        if not isinstance(module, nn.Identity):  # transformers has no -1, but may repeat a key.
            keys = keys.where(keys >= 0, keys[:, :1])
        return keys.view(out.shape).type_as(out)


class _Tap(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, anchor: Tensor, forward: Any, backward: Any) -> Tensor:
        ctx.swap = backward
        return forward(x)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None, None, None]:
        return ctx.swap(grad), None, None, None
