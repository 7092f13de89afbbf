"""What a suite is given, and what it gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor

from dsv3.backends import Backend, get_backend
from dsv3.config import Config
from dsv3.parallel.capacity import require_room

Run = Callable[[], Sequence[Tensor]]
OURS, REFERENCE, CEILING = "ours", "eager", "torch.bmm"
WITHOUT_FP8 = "without FP8"
DENSE = {"dense": OURS, "dense, torch backend": "torch backend"}  # And whose attention each is.


class Declined(Exception):
    """A peer does not take this case, for the reason given. That is no failure."""


class Peer(NamedTuple):
    """A function from `--peer`, which is called as `operation` is."""

    name: str
    operation: str
    function: Callable[..., Any]


@dataclass
class Case:
    """One piece of work, and the ways to do it. Each returns the tensors that are to be checked.

    `runs` holds OURS and REFERENCE. A CEILING does as much arithmetic, but has another result;
    so have WITHOUT_FP8 and DENSE.
    """

    name: str
    runs: dict[str, Run]
    dtype: torch.dtype
    flops: int = 0
    bytes: int = 0  # The least that must be read and written, where that bounds the speed.
    routed: bool = False  # Rounding may send a token to another expert, so rows are judged apart.
    long: bool = False  # The profiler that finds a CPU's peak memory would need gigabytes.
    limit: float | None = None  # Of the relative error, where it is not the type's usual one.
    timed_reference: bool = True  # False where it is only there to check the others.
    notes: list[str] = field(default_factory=list)


@dataclass(frozen=True)
class Setting:
    model: str
    config: Config
    device: torch.device
    dtype: torch.dtype
    backend: str  # The built-in one, and never "auto".
    batch_size: int
    seq_len: int
    routings: tuple[str, ...]
    held: int | None  # How many experts have weights; None for as many as fit easily.
    compile: bool
    seed: int
    fp8: bool = False
    attention_lengths: tuple[int, ...] = ()  # Of the rows on which attention's core is timed.
    own_backend: str | None = None  # A user's subclass of `backend`, as module:Class.
    peers: tuple[Peer, ...] = ()

    @property
    def tokens(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def interpreted(self) -> bool:
        return self.backend == "triton" and self.device.type == "cpu"

    def backends(self) -> dict[str, Backend]:
        """Ours, the reference, the one that a user's derives from, and `torch` beside `triton`."""
        names = {OURS: self.own_backend or self.backend, REFERENCE: "eager"}
        if self.own_backend and self.backend != "eager":
            names[f"{self.backend} backend"] = self.backend
        names |= {"torch backend": "torch"} if self.backend == "triton" else {}
        return {label: get_backend(name) for label, name in names.items()}

    def ours(self) -> Backend:
        return get_backend(self.own_backend or self.backend)

    def peers_of(self, operation: str) -> dict[str, Callable[..., Any]]:
        peers = (peer for peer in self.peers if peer.operation == operation)
        return {peer.name: partial(_declining, peer.function) for peer in peers}

    def functions(self, operation: str) -> dict[str, Callable[..., Any]]:
        """Each backend's, and then the peers'."""
        found = {label: getattr(backend, operation) for label, backend in self.backends().items()}
        return found | self.peers_of(operation)

    def one_rank(self) -> Config:
        """The config with the experts that one rank would hold. They get every token's choices."""
        c = self.config
        room = 1.5e9 if self.device.type == "cuda" else 4e8
        fitting = int(room // (3 * c.hidden_size * c.moe_intermediate_size)) // 8 * 8
        held = self.held or min(c.n_routed_experts, max(fitting, c.num_experts_per_tok))
        if held == c.n_routed_experts:
            return c
        return replace(c, n_routed_experts=held, n_group=1, topk_group=1)

    def require_room(self, values: int) -> None:
        fix = "Use fewer --experts, a shorter --seq-len or a smaller --model."
        require_room(values * self.dtype.itemsize, self.device, "this benchmark", fix)

    def random(self, *shape: int, std: float = 1.0) -> Tensor:
        self.require_room(torch.Size(shape).numel())
        return torch.empty(shape, device=self.device, dtype=self.dtype).normal_(std=std)

    def choices(self, routing: str, experts: int) -> Tensor:
        """[T, K]. `even` loads all experts alike; under `skewed` the n-th is 1/n as attractive."""
        chosen = self.config.num_experts_per_tok
        if routing == "even":
            ids = torch.arange(self.tokens * chosen).view(-1, chosen) % experts
            return ids[torch.randperm(self.tokens)].to(self.device)
        appeal = 1 / (1 + torch.randperm(experts))
        return appeal.expand(self.tokens, -1).multinomial(chosen).to(self.device)


def _declining(function: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    try:
        return function(*args, **kwargs)
    except NotImplementedError as error:
        raise Declined(str(error) or "it raised NotImplementedError") from None


def differentiable(out: Tensor) -> Tensor:
    if not out.requires_grad:
        raise Declined("it has no gradient for these inputs, so this case is not timed")
    return out


def with_gradients(forward: Callable[[], Tensor], inputs: Sequence[Tensor], grad: Tensor) -> Run:
    def run() -> list[Tensor]:
        out = differentiable(forward())
        return [out.detach(), *torch.autograd.grad(out, inputs, grad)]

    return run


def without_gradients(forward: Callable[[], Tensor]) -> Run:
    return torch.no_grad()(lambda: [forward()])
