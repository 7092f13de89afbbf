"""The tensor bytes on each pipeline rank, through a whole training step.

A dry run shows what each layer allocates and frees in each part of one micro-batch. Layers that
are alike do alike, and so do micro-batches, so the step is those parts in the schedule's order.
"""

from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import cache, partial
from itertools import groupby, zip_longest
from typing import Any, NamedTuple

import torch

from dsv3.checkpoint.hf.names import layer_of
from dsv3.config import Config
from dsv3.errors import UsageError
from dsv3.files import brief
from dsv3.generation.cache import cache_elements
from dsv3.model.roles import roles_of
from dsv3.model.transformer import DeepseekV3
from dsv3.optim.adamw import MOMENTS
from dsv3.optim.master import Master
from dsv3.optim.muon import MOMENTUM, Muon, flops_of
from dsv3.parallel.pipeline.stages import plan_stages
from dsv3.planning.dry_run import DryRun, Job, fake_rank, steered
from dsv3.planning.memory_tracker import ACTIVATIONS, TEMPORARY, MemoryTracker, Part, Span, in_turn
from dsv3.planning.routing import choices
from dsv3.planning.schedules import Action, defers_weights, turns
from dsv3.planning.values import tensors_in
from dsv3.stages import Stage
from dsv3.torch_private import local

STATIC = "parameters", "gradients", "master_weights", "optimizer_state"

Kind = tuple[bool, bool]  # Whether a layer has experts, and an indexer.


class Observed(NamedTuple):
    static: Counter[tuple[int, str, str]]  # By layer, one of STATIC, and "dense" or "expert".
    parts: list[Part]
    hidden: int  # The bytes that pass from one stage to the next.
    muon_flops: Counter[int]  # By layer, to orthogonalise the whole of this rank's matrices.


def meta_model(config: Config) -> DeepseekV3:
    with torch.device("meta"):
        return DeepseekV3(config, "eager", seed=0)


def count_parameters(model: DeepseekV3) -> dict[str, int]:
    """As the publishers count them: without the prediction modules and the routing bias."""
    config, roles, total, routed = model.config, roles_of(model), 0, 0
    for name, p in model.named_parameters():
        if (layer_of(name) or 0) < config.num_hidden_layers:
            total += p.numel()
            routed += p.numel() * roles[name].expert
    idle = routed - routed // config.n_routed_experts * config.num_experts_per_tok
    return {"total_parameters": total, "active_parameters": total - idle}


def cache_bytes(job: Job) -> int:
    """What generating would keep for a data-parallel rank's share of the batch, on each rank."""
    sequences = job.batch_size // (job.layout.dp or 1)
    return cache_elements(job.config, sequences, job.seq_len) * job.dtype.itemsize


def estimate(
    job: Job, stages: list[Stage] | None = None, only: int | None = None, detail: bool = True
) -> Iterator[dict[str, Any]]:
    """For each pipeline rank, or `only` that one, the bytes on the fullest of its ranks.

    Without `detail` a row has only the peak, which is quicker.
    """
    require_like_layers(job)
    stages = stages or plan_stages(meta_model(job.config), job.layout)
    short, repeats = shortened(job, stages)
    short_stages = plan_stages(meta_model(short.config), short.layout)
    rounds = [False, True] if defers_weights(job.layout) else [False]
    if job.layout.zero == 3 and job.micro_batches > job.together:  # Its first makes gradients.
        rounds = [False, False]
    seen: dict[Any, tuple[list[Stage], Observed]] = {}
    updates: dict[Any, int] = {}
    for index in range(job.layout.pp) if only is None else [only]:
        own = [stage for stage in short_stages if stage.rank == index]
        rank = index * job.world_size // job.layout.pp + _fullest(job)
        shape = tuple((s.first, s.last, *(kind_of(short.config, i) for i in s.layers)) for s in own)
        if (likeness := (shape, _adjacent(own))) not in seen:
            seen[likeness] = own, observe(short, rank, rounds=rounds)
        alike, observed = seen[likeness]
        pairs = list(zip(alike, own, strict=True))
        times = {i: repeats[j] for a, b in pairs for i, j in zip(a.layers, b.layers, strict=True)}
        layers = [layer for stage in stages if stage.rank == index for layer in stage.layers]
        numbers = {b.number: a.number for a, b in pairs}
        if (held := (likeness, *times.values())) not in updates:
            updates[held] = _muon_scratch(job, rank) if job.optimizer == "muon" else 0
        row = {"stage": index, "rank": rank, "layers": layers}
        yield row | _compose(job, own, observed, times, numbers, updates[held], detail)


def require_like_layers(job: Job) -> None:
    for target in (job.lora and job.lora.targets) or ():
        if any(level.isdigit() for level in target.split(".")):
            raise UsageError(
                f"LoRA's target {brief(target)} is in one layer only, and this estimate takes "
                "layers to be alike. For an upper bound, give the name without the layer."
            )


def _muon_scratch(job: Job, rank: int) -> int:
    """Muon deals out all of a stage's matrices together, so no layer can stand for another."""
    with fake_rank(job, rank) as (model, _):
        trainer, tracker = DryRun(model, job), MemoryTracker(model)
        trainer.blank_gradients()
        tracker.announce("finish", None)
        with tracker.keeping():
            trainer.run_muon()
    return tracker.segment.span().peak


def shortened(job: Job, stages: Sequence[Stage]) -> tuple[Job, list[int]]:
    """The job with three at most of a stage's like layers, and how many each one stands for.

    The middle one stands for the rest: under ZeRO-3, a layer's memory depends on its neighbours.
    With a second micro-batch behind the first, it depends on theirs too, so five stay.
    """
    edge = [1] * (job.together if job.layout.zero == 3 else 1)
    repeats: list[int] = []
    split, kinds = [], list[Kind]()
    for stage in stages:
        before = len(repeats)
        for kind, run in groupby(stage.layers, lambda layer: kind_of(job.config, layer)):
            count = len(list(run))
            rest = count - 2 * len(edge)
            times = [*edge, rest, *edge] if rest > 1 else [1] * count
            repeats += times
            kinds += [kind] * len(times)
        split.append(len(repeats) - before)
    return replace(job.under(split=tuple(split)), config=like_layers(job.config, kinds)), repeats


def kind_of(config: Config, layer: int) -> Kind:
    return config.has_experts(layer), config.has_indexer(layer)


def like_layers(config: Config, kinds: Sequence[Kind]) -> Config:
    """The config with one layer of each of `kinds`, and its own prediction modules."""
    dense_modules = max(0, config.first_k_dense_replace - config.num_hidden_layers)
    return replace(
        config,
        num_hidden_layers=len(kinds),
        first_k_dense_replace=len(kinds) + dense_modules,
        mlp_layer_types=tuple("sparse" if experts else "dense" for experts, _ in kinds),
        indexer_types=tuple("full" if indexer else "shared" for _, indexer in kinds),
    )


def observe(
    job: Job, rank: int, make: Callable[[DeepseekV3], MemoryTracker] = MemoryTracker, **options: Any
) -> Observed:
    routes = job.routes(rank)
    with fake_rank(job, rank) as (model, world):
        trainer, tracker = DryRun(model, job), make(model)
        with steered(model, routes, world), tracker.keeping():
            trainer.run_step(job, tracker.announce, orthogonalize=False, **options)
            tracker.set_apart(trainer.gradients)
        static, flops = _static(model, trainer), Counter[int]()
        for master in (m for m in trainer.masters if _moments(trainer, m) == (MOMENTUM,)):
            flops[_place(master.name, job.config)] += flops_of(master.parameter.shape)
    tokens = job.together * job.micro_batch_size * job.seq_len // job.layout.cp
    tokens //= tracker.parallel.sequence_axis.size
    hidden = tokens * job.config.hidden_size * job.dtype.itemsize
    return Observed(static, tracker.parts, hidden, flops)


def _place(name: str, config: Config) -> int:
    """A weight's layer, as a `Segment` numbers them."""
    layer, tail = layer_of(name), config.num_hidden_layers
    return (-1 if "embed_tokens" in name else tail) if layer is None else min(layer, tail)


def _moments(trainer: DryRun, master: Master) -> tuple[str, ...]:
    return trainer.optimizer.moments(master) if isinstance(trainer.optimizer, Muon) else MOMENTS


def _static(model: DeepseekV3, trainer: DryRun) -> Counter:
    static: Counter[tuple[int, str, str]] = Counter()
    roles, counted = roles_of(model), set()

    def add(name: str, what: str, size: int) -> None:
        static[_place(name, model.config), what, "expert" if roles[name].expert else "dense"] += (
            size
        )

    held: list[tuple[str, str, Any]] = [(n, "parameters", x) for n, x in model.named_buffers()]
    frozen = ((name, p) for name, p in model.named_parameters() if not p.requires_grad)
    held += [(name, "parameters", local(p)) for name, p in frozen]
    for prefix, copies in trainer.copies.items():
        name, _ = next(model.get_submodule(prefix).named_parameters(prefix))
        held += [(name, "parameters", tensor) for tensor in tensors_in(copies)]
    for master, gradient in zip(trainer.masters, trainer.gradients, strict=True):
        tensors = local(master.parameter), gradient, master.values
        held += [(master.name, *pair) for pair in zip(STATIC, tensors, strict=False)]
        if size := master.values.nbytes:  # AdamW also counts its steps.
            moments = _moments(trainer, master)
            add(master.name, "optimizer_state", len(moments) * size + 4 * (moments == MOMENTS))
    for name, what, tensor in held:  # Many share a buffer, and a master may be the weight itself.
        if (storage := tensor.untyped_storage()) not in counted:
            counted.add(storage)
            add(name, what, storage.nbytes())
    return static


def _compose(
    job: Job,
    own: list[Stage],
    observed: Observed,
    times: dict[int, int],
    numbers: dict[int, int],
    muon_scratch: int,
    detail: bool,
) -> dict[str, Any]:
    static = {what: {"dense": 0, "expert": 0} for what in STATIC}
    for (layer, what, kind), size in observed.static.items():
        static[what][kind] += size * times.get(layer, 1)
    total = {what: sum(sizes.values()) for what, sizes in static.items()}

    def span(kinds: tuple[str, ...] | None, name: str, stage: Any, later: bool) -> list[Span]:
        name = name if defers_weights(job.layout) else name.replace("inputs", "backward")
        same = [p for p in observed.parts if p[:2] == (name, numbers.get(stage, stage))]
        segments = same[-later].segments if same else []
        spans = [x for s in segments for x in [s.span(kinds)] * times.get(s.layer, 1)]
        updating = name == "finish" and (kinds is None or "other" in kinds)
        return [Span(0, muon_scratch)] * updating + spans

    def most(*kinds: str) -> int:
        return replay(job, own, cache(partial(span, kinds)), 0).peak

    # Under ZeRO-3 gradients come and go with the step, so the tracker has them.
    sharded = job.layout.zero == 3 and job.world_size > 1
    lasting = sum(total.values()) - total["gradients"] * sharded
    peak = lasting + replay(job, own, cache(partial(span, None)), observed.hidden).peak
    if not detail:
        return {"peak_bytes": peak}
    buffers = replay(job, own, lambda *_: [], observed.hidden).peak
    flying = replay(job, own, lambda name, *_: [Span(*[_FLIGHTS.get(name, 0)] * 2)], 0).peak
    return {
        "static_bytes": sum(total.values()),
        "activation_bytes": most(*ACTIVATIONS),
        "temporary_bytes": most(*TEMPORARY),
        "pipeline_buffer_bytes": buffers,
        "peak_bytes": peak,
        "in_flight": flying * job.together,
        **static,
        "activations": {kind: most(kind) for kind in ACTIVATIONS},
        "temporary": {kind: most(kind) for kind in TEMPORARY},
    }


_FLIGHTS = {"forward": 1, "backward": -1, "inputs": -1}


def replay(
    job: Job, own: list[Stage], spans: Callable[[str, int | None, bool], list[Span]], hidden: int
) -> Span:
    """A rank's step, from `spans(part, stage, whether it has run before)`: one for each layer.

    A stage holds its input from forward to backward, and the last gradient that it sent until the
    next. GPipe holds all of those. The looped schedules post each receive about one action early.
    """
    layout, numbers = job.layout, {stage.number for stage in own}
    count = job.micro_batches // job.together
    count = min(count, 2) if layout.stages == 1 else count

    def link(stage: int, side: int) -> int:
        return hidden * (0 <= stage + side < layout.stages and stage + side not in numbers)

    def layers(action: Action) -> list[Span]:
        (part, stage), again = action, action in begun
        begun.add(action)
        found = spans(part, stage, again)
        if part == "forward":
            return [Span(*[link(stage, -1)] * 2), *found]
        if part == "weights":
            return found
        kept = layout.schedule == "gpipe" or stage not in sent
        sent.add(stage)
        after = Span(-link(stage, 1) - link(stage, -1) * (not kept))
        return [Span(*[link(stage, 1)] * 2), *found, after]

    early = sum(link(n, side) for n in numbers for side in (-1, 1)) * (layout.stages > layout.pp)
    steps, begun, sent = (
        [Span(early, early), *spans("start", None, False)],
        set[Action](),
        set[int](),
    )
    for turn in turns(layout, count, own[0].rank):
        for both in zip_longest(
            *map(layers, turn), fillvalue=Span()
        ):  # A pair goes layer by layer.
            steps.append(Span(sum(x.net for x in both), sum(x.peak for x in both)))
    return in_turn([*steps, *spans("finish", None, False)])


def _adjacent(own: list[Stage]) -> bool:
    return any(b.number == a.number + 1 for a in own for b in own)


def _fullest(job: Job) -> int:
    """Within a stage: the first rank has the largest shards, unless another gets more tokens."""
    ids = choices(job.config, job.micro_batch_size * job.seq_len, job.counts, 1)
    loads = (ids.flatten() // (job.config.n_routed_experts // job.layout.ep)).bincount()
    return int(loads.argmax()) * job.layout.expert_tp
