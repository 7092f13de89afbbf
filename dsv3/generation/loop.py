"""The host's side: stepping a batch until all its sequences have ended, on all ranks."""

from collections.abc import Callable, Collection, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from functools import cache

import torch
import torch.distributed as dist
from torch import Tensor

from dsv3.backends.own import overridden
from dsv3.errors import NotFiniteError
from dsv3.generation.batch import CHUNK, GREEDY, Batch, Chunk, chunks
from dsv3.generation.sampling import Sampling
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.forward import is_customised
from dsv3.parallel.local_weights import on_local_weights
from dsv3.parallel.routing_record import record_of
from dsv3.parallel.state import parallel_of


@dataclass(frozen=True)
class Options:
    max_new_tokens: int
    sampling: Sampling = GREEDY
    end_tokens: Collection[int] = ()
    speculate: bool = False
    chunk: int = CHUNK
    stop: Callable[[list[int]], bool] | None = None  # Whether these new tokens end a sequence.


@dataclass
class Completion:
    tokens: list[int] = field(default_factory=list)  # The new ones, with the end token.
    finish: str | None = None  # "end" or "length"
    drafted: int = 0
    accepted: int = 0
    routed: Tensor | None = None  # If it is recorded, the routing of all its tokens but the last.

    def add(self, token: int, options: Options) -> None:
        if token < 0:
            raise NotFiniteError(
                f"The logits of new token {len(self.tokens) + 1} are NaN. The weights may hold "
                "NaN, or overflow in this dtype."
            )
        self.tokens.append(token)
        if token in options.end_tokens or (options.stop and options.stop(self.tokens)):
            self.finish = "end"
        elif len(self.tokens) == options.max_new_tokens:
            self.finish = "length"


@torch.inference_mode()
def complete(
    model: DeepseekV3,
    prompts: Sequence[Sequence[int]],
    options: Options,
    keys: Sequence[int] | None = None,
    on_token: Callable[[int, int], object] | None = None,
) -> list[Completion]:
    """Continue this rank's prompts. One with none, or that ends early, still serves its experts."""
    size = options.max_new_tokens
    results = [Completion(finish=None if size else "length") for _ in prompts]
    most = _most_of_peers(model)
    if not most(len(prompts) * size):
        return results

    def take(news: list[list[int]]) -> None:
        for row, (result, tokens) in enumerate(zip(results, news, strict=False)):
            for token in tokens:
                if not result.finish:
                    result.add(token, options)
                    if on_token:
                        on_token(row, token)

    def reach() -> int:
        pairs = zip(prompts, results, strict=True)
        lengths = [len(p) + len(r.tokens) + options.speculate for p, r in pairs if not r.finish]
        return max(lengths, default=0)

    # The DTensors are unwrapped once, not in each call of each module.
    with on_local_weights(model.modules()), _uncompiled(model):
        rows = prompts or [[0]]  # A rank serves its experts only from within a call of its own.
        record = record_of(model) is not None
        batch = Batch(model, rows, max(size, 1), options.sampling, keys, options.speculate, record)
        own = list(chunks([len(row) for row in rows], options.chunk))
        calls = most(len(own))
        for chunk in own:
            batch.prefill(chunk)
        for _ in range(calls - len(own)):  # The peers' prompts have more chunks.
            Batch(model, [[0]], 1, speculate=options.speculate).prefill(Chunk(slice(1), 0, 1))
        take(batch.pending[:, :1].tolist())

        replays = replayed(batch) if can_capture(model) else None
        while most(needed := reach()):
            news = (next(replays) if replays else batch.step(max(needed, 1))).tolist()
            take(_judged(news, results) if options.speculate else news)
    for row, (prompt, result) in enumerate(zip(prompts, results, strict=True)):
        if batch.routed is not None:
            result.routed = batch.routed[row, : len(prompt) + len(result.tokens) - 1]
    return results


def _judged(news: list[list[int]], results: list[Completion]) -> list[list[int]]:
    """The tokens of a speculative step that count."""
    for result, (_, _, right) in zip(results, news, strict=False):
        if not result.finish:
            result.drafted += 1
            result.accepted += right
    return [[first, second][: 1 + right] for first, second, right in news]


def can_capture(model: DeepseekV3) -> bool:
    """Other backends, and sending tokens to other ranks, may wait on the host for their sizes."""
    device = next(model.parameters()).device
    alone = device.type == "cuda" and not parallel_of(model).distributed
    plain = not is_customised(model, DeepseekV3)  # A replay would skip a user's Python.
    backend = model.backend.on(device)
    return alone and plain and backend.name == "triton" and not overridden(backend)


def replayed(batch: Batch) -> Iterator[Tensor]:
    """Steps of `batch`: a plain one, which compiles the kernels, then replays of a CUDA graph."""
    device = batch.cache.device
    main, side = torch.cuda.current_stream(device), _side_stream(device)
    side.wait_stream(main)
    with torch.cuda.stream(side):  # So that cuBLAS makes its workspace before the capture.
        first = batch.step()
    main.wait_stream(side)
    yield first
    # Capture sets up the state of torch's generator, which must stay usable outside inference.
    with torch.cuda.device(device), torch.inference_mode(False):
        graph = torch.cuda.CUDAGraph()
        capture = torch.cuda.graph(graph, stream=side, capture_error_mode="thread_local")
        with capture, torch.inference_mode():
            new = batch.step()  # Recorded, not run.
    while True:
        graph.replay()
        yield new


@cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """One for all calls, since each new stream would keep a cuBLAS workspace of its own."""
    return torch.cuda.Stream(device)


def _most_of_peers(model: DeepseekV3) -> Callable[[int], int]:
    """The largest of a number over the ranks that swap tokens, and so must step together."""
    parallel = parallel_of(model)
    layout = parallel.layout
    if layout.dp == 1 or layout.tp % (layout.ep * layout.expert_tp) == 0:
        return lambda number: number  # They are `tp` ranks, which have the same prompts.

    def most(number: int) -> int:
        shared = torch.tensor(number, device="cpu")
        dist.all_reduce(shared, dist.ReduceOp.MAX, parallel.mesh.cpu_group)
        return int(shared)

    return most


def _uncompiled(model: DeepseekV3) -> AbstractContextManager[object]:
    """Blocks that were compiled for training would compile again for each new length."""
    compiled = parallel_of(model).layout.compile
    return torch.compiler.set_stance("force_eager") if compiled else nullcontext()
