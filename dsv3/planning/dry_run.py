"""One rank's work on one micro-batch, by the real model and the real `Trainer`."""

from collections.abc import Callable, Iterator, Sequence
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
from dsv3.parallel.layout import Layout, micro_batches_together, overlaps, runs_pairs
from dsv3.parallel.pipeline.schedules import RunStage
from dsv3.parallel.state import Parallel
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

    @property
    def together(self) -> int:
        return micro_batches_together(self.layout)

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


Flight = list[Any]  # A stage, its input and its output, from its forward to its backward.


class DryRun(Trainer):
    """A step in which micro-batches go through the pipeline one at a time, and nothing is updated.

    `announce(part, stage)` is called as each part begins: "publish" and "start"; for each stage
    "receive" and "forward", and later "receive gradient" and either "backward", or "inputs" and
    "weights"; and "finish".
    """

    def __init__(self, model: DeepseekV3, job: Job) -> None:
        names = "optimizer", "dtype", "fp8", "qk_clip", "indexer_weight", "indexer_warmup"
        super().__init__(model, **{name: getattr(job, name) for name in names})
        with self._copies.in_use(anew=True):  # They last through the step, as the weights do.
            self._copies.make()
        self.copies = self._copies.made

    def run_step(
        self,
        job: Job,
        announce: Callable[[str, Stage | None], None],
        rounds: Sequence[bool] = (False,),
        orthogonalize: bool = True,
        paired: bool = False,
    ) -> None:
        """Run the step's last micro-batches or, under `overlap`, its last pairs of them.

        `rounds` says of each whether it postpones its weight gradients. With `paired`, DualPipeV's
        own pairs run: after a "warm-up", a stage's forward is a "pair" with the other's backward.
        """
        self.paired = paired
        self.announce, self.rounds, self.orthogonalize = announce, rounds, orthogonalize
        announce("publish", None)
        self._masters.publish(wait=False)  # The last step's weights travel as this one begins.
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
        layout = self._parallel.layout
        if self.paired and overlaps(layout) and not runs_pairs(layout):
            self._forward_beside_backward(run)
        else:
            each = micro_batches_together(layout)
            for left, split in enumerate(self.rounds, -len(self.rounds)):
                self.split = split
                self._pass_through(run, max(run.count + each * left, 0), each)
        self.announce("finish", None)

    def _step_optimizer(self) -> None:
        """All else that an optimizer does is done in place, and without other ranks."""
        if self.orthogonalize:
            self.run_muon()
        self._clip_heads()

    def tokens(self, shape: tuple[int, int]) -> Tensor:
        if self._device.type == "meta":
            return torch.zeros(shape, dtype=torch.int64, device="meta")
        generator = torch.Generator().manual_seed(self.data_rank)
        return torch.randint(self.model.config.vocab_size, shape, generator=generator)

    def _pass_through(self, run: Objective, number: int, each: int) -> None:
        """Forward and backward of `each` micro-batches, from `number` on."""
        links = Links(self._parallel, partial(run.hidden, each))
        flights = [
            self._forward(run.pair if each == 2 else run, number, links, s) for s in links.own
        ]
        while flights:
            self._backward(flights.pop(), links)

    def _forward(self, run: RunStage, number: int, links: "Links", stage: Stage) -> Flight:
        self.announce("receive", None)
        h = links.hidden_for(stage)
        self.announce("forward", stage)
        return links.pass_on(stage, h, run(stage, number, h))

    def _backward(self, flight: Flight, links: "Links") -> None:
        stage, weight_grads = flight[0], self._parallel.mesh.weight_grads
        self.announce("receive gradient", None)
        gradient = links.gradient_for(stage)
        self.announce("inputs" if self.split else "backward", stage)
        weight_grads.held = self.split
        flight[2].backward(gradient)
        weight_grads.held = False
        links.pass_back(flight)
        del gradient
        if self.split:
            self.announce("weights", stage)
        weight_grads.run()

    def _forward_beside_backward(self, run: Objective) -> None:
        """DualPipeV's steady state: the last micro-batch goes backward as another goes forward."""
        links, announce = Links(self._parallel, run.hidden), self.announce
        announce("warm-up", None)
        self.announce = lambda *_: None
        flights = [self._forward(run, run.count - 1, links, stage) for stage in links.own]
        self.announce = announce
        for stage in links.own:
            flight = flights.pop()
            announce("receive", None)
            h = links.hidden_for(stage)
            announce("receive gradient", None)
            gradient = links.gradient_for(flight[0])
            announce("pair", stage)
            tasks = partial(run, stage, run.count - 2, h), partial(flight[2].backward, gradient)
            out, _ = self._parallel.mesh.overlap.together(*tasks, other_first=True)
            self._parallel.mesh.weight_grads.run()
            announce("send", None)
            links.pass_on(stage, h, out)
            announce("send gradient", None)
            links.pass_back(flight)


class Links:
    """Between a rank's stages and their neighbours, with nothing else in flight."""

    def __init__(self, parallel: Parallel, room: Callable[[], Tensor]) -> None:
        self.axis, self.stages, self.own = parallel.mesh["pp"], parallel.stages, parallel.own_stages
        self.room = room
        self.kept: dict[int, Tensor] = {}  # What one of this rank's stages hands to its other one.

    def hidden_for(self, stage: Stage) -> Tensor | None:
        return None if stage.first else self._receive(stage, -1).requires_grad_()

    def gradient_for(self, stage: Stage) -> Tensor | None:
        return None if stage.last else self._receive(stage, 1)

    def pass_on(self, stage: Stage, h: Tensor | None, out: Tensor) -> Flight:
        if not stage.last:
            self._send(out, stage.number + 1)
        return [stage, h, out]

    def pass_back(self, flight: Flight) -> None:
        stage, h, _ = flight
        if h is not None and h.grad is not None:
            self._send(h.grad, stage.number - 1)
        flight.clear()

    def _receive(self, stage: Stage, side: int) -> Tensor:
        if (source := self.stages[stage.number + side].rank) == self.axis.index:
            return self.kept.pop(stage.number)
        dist.recv(buffer := self.room(), self.axis.ranks[source], self.axis.group)
        return buffer

    def _send(self, x: Tensor, number: int) -> None:
        if (target := self.stages[number].rank) == self.axis.index:
            self.kept[number] = x.detach()
        else:
            dist.send(x.detach().contiguous(), self.axis.ranks[target], self.axis.group)
