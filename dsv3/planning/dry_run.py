"""One rank's work on one micro-batch, by the real model and the real `Trainer`."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from functools import partial
from importlib.util import find_spec
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from dsv3.backends import AUTO_ON_GPU
from dsv3.checkpoint.hf.fp8_models import build_with, usual_types
from dsv3.config import Config
from dsv3.config.lora import Lora
from dsv3.model.moe import MoE
from dsv3.model.router import Routing
from dsv3.model.transformer import DeepseekV3
from dsv3.optim.master import Master
from dsv3.optim.muon import Muon
from dsv3.parallel.build import build
from dsv3.parallel.layout import Layout
from dsv3.parallel.pipeline.schedules import SPLIT_BACKWARD
from dsv3.planning.fake_world import MetaMode, fake_world
from dsv3.planning.routing import Routes, skewed_counts
from dsv3.stages import Stage
from dsv3.training.objective import Objective
from dsv3.training.trainer import Trainer


@dataclass(frozen=True)
class Job:
    """All that decides what the ranks run."""

    config: Config
    layout: Layout  # Resolved.
    batch_size: int
    micro_batch_size: int
    seq_len: int
    device: str = "cuda"
    dtype: torch.dtype = torch.bfloat16
    backend: str = "auto"
    counts: tuple[int, ...] | None = None  # A micro-batch's tokens for each expert; None is even.
    fp8: bool = False
    cudnn: bool = False  # Whether long rows' attention is cuDNN's, as under `auto`.
    lora: Lora | None = None
    optimizer: str = "adamw"
    qk_clip: float | None = None
    indexer_weight: float = 1.0
    indexer_warmup: bool = False

    def __post_init__(self) -> None:
        if self.backend == "auto":
            kernels = self.device == "cuda" and find_spec("triton")
            object.__setattr__(self, "backend", "triton" if kernels else "torch")
            object.__setattr__(self, "cudnn", bool(kernels))

    @property
    def traced_backend(self) -> str:
        return AUTO_ON_GPU if self.cudnn else self.backend

    @property
    def world_size(self) -> int:
        return self.layout.least_world_size

    @property
    def micro_batches(self) -> int:
        return self.batch_size // (self.layout.dp or 1) // self.micro_batch_size

    def under(self, **changes: Any) -> "Job":
        return replace(self, layout=replace(self.layout, **changes))

    def skewed(self, skew: float) -> "Job":
        """With `skew` times its share of the tokens on one `ep` rank; as it is, if that is 1."""
        if skew == 1:
            return self
        tokens = self.micro_batch_size * self.seq_len
        return replace(self, counts=skewed_counts(self.config, self.layout.ep, tokens, skew))

    def routes(self, rank: int, seq_len: int | None = None) -> Routes:
        tokens = self.micro_batch_size * (seq_len or self.seq_len)
        return Routes(self.config, self.layout, rank, tokens, None if seq_len else self.counts)


@contextmanager
def fake_rank(
    job: Job, rank: int, generating: bool = False
) -> Iterator[tuple[DeepseekV3, MetaMode]]:
    with fake_world(rank, job.world_size, job.device):
        held = job.fp8 and (generating or job.lora)
        make: Any = partial(build_with, types=usual_types(job.config)) if held else build
        model = make(
            job.config,
            layout=job.layout,
            device="meta",
            dtype=job.dtype,
            backend=job.traced_backend,
            lora=job.lora,
            indexer_warmup=job.indexer_warmup,
        )
        with MetaMode() as world:
            yield model, world


@contextmanager
def steered(model: DeepseekV3, routes: Routes, world: MetaMode | None = None) -> Iterator[None]:
    """Inside, the routers' choices are those of `routes`."""

    def routed(_: Any, __: Any, routing: Routing) -> None:
        if world:
            world.values.set(routing.experts, lambda: routes.routed)
        else:
            routing.experts.data.copy_(routes.routed.view_as(routing.experts))

    def received(_: Any, args: tuple) -> None:
        assert world and args[2].shape == routes.received.shape
        world.values.set(args[2], lambda: routes.received)

    with ExitStack() as hooks:
        for moe in model.modules():
            if isinstance(moe, MoE):
                hooks.enter_context(moe.gate.register_forward_hook(routed))
                if world:
                    world.arrivals = routes.arrivals
                    hooks.enter_context(moe.experts.register_forward_pre_hook(received))
        yield


class DryRun(Trainer):
    """A step in which micro-batches go through the pipeline one at a time, and nothing is updated.

    `announce(part, stage)` is called as each part begins: "start"; for each micro-batch and stage
    "receive", "forward", then "receive", "backward", "weights"; and "finish".
    """

    def __init__(self, model: DeepseekV3, job: Job) -> None:
        names = "optimizer", "dtype", "fp8", "qk_clip", "indexer_weight", "indexer_warmup"
        super().__init__(model, **{name: getattr(job, name) for name in names})
        self._copies.make()  # They last through the step, so they count with the weights.
        self.copies = self._copies.made

    def run_step(
        self,
        job: Job,
        announce: Callable[[str, Stage | None], None],
        rounds: int = 1,
        split: bool = False,
        orthogonalize: bool = True,
    ) -> None:
        """Run the step's last `rounds` micro-batches. `split` holds back the weight gradients."""
        self.announce, self.rounds, self.orthogonalize = announce, rounds, orthogonalize
        self.split = split or (job.layout.pp > 1 and job.layout.schedule in SPLIT_BACKWARD)
        announce("start", None)
        self.micro_batch_size = job.micro_batch_size
        tokens = self.tokens((job.micro_batches * job.micro_batch_size, job.seq_len + 1))
        self.forward_backward(tokens)
        self.gradients = [master.values.grad for master in self.masters]
        self.step()

    @property
    def masters(self) -> list[Master]:
        return self._masters.all

    def blank_gradients(self) -> None:
        with self._masters.collecting():
            pass

    @torch.no_grad()
    def run_muon(self) -> None:
        """Its collectives and scratch memory. The gradients stand in for the momentum."""
        if isinstance(self.optimizer, Muon):
            self.optimizer.add_updates(lambda master: master.gradient, lr=0.0, momentum=1.0)

    def _fp8_weights(self, anew: bool) -> AbstractContextManager:
        return super()._fp8_weights(anew=False)

    def _run_micro_batches(self, run: Objective) -> None:
        weight_grads = self._parallel.mesh.weight_grads
        weight_grads.held = self.split
        for number in range(run.count - self.rounds, run.count):
            self._micro_batch(run, number, self.announce)
        weight_grads.held = False
        self.announce("finish", None)

    def _step_optimizer(self) -> None:
        """All else that an optimizer does is done in place, and without other ranks."""
        if self.orthogonalize:
            self.run_muon()
        self._clip_heads()
        self._masters.publish()

    def tokens(self, shape: tuple[int, int]) -> Tensor:
        if self._device.type == "meta":
            return torch.zeros(shape, dtype=torch.int64, device="meta")
        generator = torch.Generator().manual_seed(self.data_rank)
        return torch.randint(self.model.config.vocab_size, shape, generator=generator)

    def _micro_batch(self, run: Objective, number: int, announce: Callable[..., None]) -> None:
        axis, stages = self._parallel.mesh["pp"], self._parallel.stages
        kept: list[Tensor] = []  # What one of this rank's stages hands to its other one.

        def receive(source: int) -> Tensor:
            if stages[source].rank == axis.index:
                return kept.pop()
            dist.recv(buffer := run.hidden(), axis.ranks[stages[source].rank], axis.group)
            return buffer

        def send(x: Tensor, target: int) -> None:
            if stages[target].rank == axis.index:
                kept.append(x.detach())
            else:
                dist.send(x.detach().contiguous(), axis.ranks[stages[target].rank], axis.group)

        flights = []
        for stage in self._parallel.own_stages:
            announce("receive", None)
            h = None if stage.first else receive(stage.number - 1).requires_grad_()
            announce("forward", stage)
            flights.append((stage, h, run(stage, number, h)))
            if not stage.last:
                send(flights[-1][2], stage.number + 1)
        while flights:
            stage, h, out = flights.pop()
            announce("receive gradient", None)
            gradient = None if stage.last else receive(stage.number + 1)
            announce("backward", stage)
            out.backward(gradient)
            if h is not None and h.grad is not None:
                send(h.grad, stage.number - 1)
            del h, out, gradient
            announce("weights", stage)
            axis.weight_grads.take()()
