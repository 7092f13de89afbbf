"""Two micro-batches that take turns, so that one computes while the other's tokens travel.

Each runs the ordinary forward or backward pass on a thread of its own, but only one runs at a time.
They switch at fixed places, so every rank issues its collectives in the same order.
"""

import os
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import contextmanager
from functools import cache
from threading import Semaphore
from typing import Any

import torch
from torch import Tensor

from dsv3.torch_private import after_backward, with_thread_state

Task = Callable[[], Any]


@cache
def _worker(process: int) -> ThreadPoolExecutor:
    """One thread for good: torch keeps cuDNN's plans for each thread, and never frees them."""
    return ThreadPoolExecutor(1)


class Overlap:
    def __init__(self) -> None:
        self.thread = 0  # Which of the two has the turn. The caller's own is 0.
        self.running = False  # Whether both have work left.

    @contextmanager
    def allowed(self, device: torch.device) -> Iterator[None]:
        """A step. On CUDA, both backward passes would otherwise wait for torch's one thread."""
        self._device, cuda = device, device.type == "cuda"
        # Recomputation repeats a layer's dropout only if no other draws have come between.
        seed = int(torch.randint(2**62, (), device="cpu"))
        self._random = torch.cuda if cuda else torch
        self._other_state = torch.Generator(device if cuda else "cpu").manual_seed(seed).get_state()
        with torch.autograd.set_multithreading_enabled(False):
            yield
        del self._random

    def together(self, own: Task, other: Task, other_first: bool = False) -> tuple[Any, Any]:
        """Both results. If one task raises, the other ends at its next switch."""
        self._turns, self._error, self.running = [Semaphore(0), Semaphore(0)], None, True
        self._own_done = False
        second = _worker(os.getpid()).submit(self._second, with_thread_state(other, self._device))
        try:
            if other_first:
                self.switch()
            result = own()
            self._own_done = True
            self.finish_other()
        except BaseException as error:
            self._error = error
            self._turns[1].release()
            wait([second])
            raise
        finally:
            self.running, self._error = False, None
        return result, second.result()

    def switch(self) -> None:
        """Let the other micro-batch run until it too has to wait, if there is one."""
        if self.running:
            self._wait_for_turn(self._hand_over())

    def finish_other(self) -> None:
        while self.running and not (self.thread and self._own_done):
            self.switch()

    def _second(self, task: Task) -> Any:
        try:
            self._wait_for_turn(1)
            return task()
        except BaseException as error:
            self._error = self._error or error
        finally:
            self.running = False
            if self.thread:
                self._hand_over()

    def _hand_over(self) -> int:
        own, state = self.thread, self._random.get_rng_state()
        self._random.set_rng_state(self._other_state)
        self._other_state, self.thread = state, 1 - own
        self._turns[1 - own].release()
        return own

    def _wait_for_turn(self, thread: int) -> None:
        self._turns[thread].acquire()
        if self._error:
            raise self._error

    def pair(self, run: Callable[[int, Tensor | None], Tensor], h: Tensor | None) -> Tensor:
        """`run(0, ...)` and `run(1, ...)` on the halves of `h`, as one result.

        Its backward is the mirror image: the one that followed goes first.
        """
        a, b = (None, None) if h is None else (x.detach().requires_grad_() for x in h.chunk(2))
        outputs = self.together(lambda: run(0, a), lambda: run(1, b))
        anchor = outputs[0].new_empty(0, requires_grad=True) if h is None else h
        return _Joined.apply(anchor, self, (a, b), outputs)


class _Joined(torch.autograd.Function):
    """Two hidden states, one after the other, or the sum of two losses."""

    @staticmethod
    def forward(ctx: Any, h: Tensor, overlap: Overlap, inputs: tuple, outputs: tuple) -> Tensor:
        with torch.enable_grad():  # An edge keeps the graph, and not the values.
            edges = [torch.autograd.graph.get_gradient_edge(x.view_as(x)) for x in outputs]
        # FSDP ends backward with the pass that it saw begin, so that one must outlast the other.
        edges[1].node.register_prehook(lambda _: after_backward(overlap.finish_other))
        ctx.pair = overlap, inputs, edges
        return torch.cat(outputs) if outputs[0].ndim else outputs[0] + outputs[1]

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple:
        overlap, inputs, edges = vars(ctx).pop("pair")
        first, second = grad.chunk(2) if grad.ndim else (grad, grad)
        overlap.together(
            lambda: torch.autograd.backward(edges[0], first),
            lambda: torch.autograd.backward(edges[1], second),
            other_first=True,
        )
        found = [x.grad for x in inputs if x is not None and x.grad is not None]
        return torch.cat(found) if found else None, None, None, None
