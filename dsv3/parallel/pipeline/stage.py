"""torch's pipeline stage, holding memory only for the micro-batches that are in flight.

torch's own has a buffer for every micro-batch of the step, and its looped schedules keep all that
they have sent until the step ends.
"""

from collections.abc import Callable
from typing import Any

import torch.distributed as dist
from torch import Tensor

from dsv3.parallel.weight_grad_store import WeightGradStore
from dsv3.torch_private import pipeline_stage, start_p2p


class _Receipts(dict[int, Any]):
    """By micro-batch, torch's notes on what arrives. Each has a buffer only while it needs one."""

    def __setitem__(self, number: int, notes: Any) -> None:
        super().__setitem__(number, notes)
        self.release(number)

    def allocate(self, number: int) -> None:
        self._replace(number, lambda x: x.new_empty(x.shape))

    def release(self, number: int) -> None:
        self._replace(number, lambda x: x.new_empty(()).expand(x.shape))

    def _replace(self, number: int, make: Callable[[Tensor], Tensor]) -> None:
        for note in self.get(number, ()):
            if (old := getattr(note, "buffer", None)) is not None:
                note.buffer = make(old).requires_grad_(old.requires_grad)


class PipelineStage(pipeline_stage()):  # type: ignore[misc]
    """With `brief`, weight gradients wait until the rank's next backward pass at the latest."""

    def __init__(
        self, *args: Any, store: WeightGradStore, brief: bool, looped: bool, **more: Any
    ) -> None:
        # Backward runs once, and leaves the weight gradients for the schedule to place.
        super().__init__(*args, dw_builder=store.take, **more)
        self.args_recv_info, self.grad_recv_info = _Receipts(), _Receipts()
        self.store, self.brief, self.looped = store, brief, looped
        self.sending: dict[str, list[dist.Work]] = {}

    def get_fwd_recv_ops(self, number: int) -> list[dist.P2POp]:
        self.args_recv_info.allocate(number)
        return super().get_fwd_recv_ops(number)

    def get_bwd_recv_ops(self, number: int) -> list[dist.P2POp]:
        self.grad_recv_info.allocate(number)
        return super().get_bwd_recv_ops(number)

    def get_fwd_send_ops(self, number: int) -> list[dist.P2POp]:
        return self._send("forward", super().get_fwd_send_ops(number))

    def get_bwd_send_ops(self, number: int) -> list[dist.P2POp]:
        return self._send("backward", super().get_bwd_send_ops(number))

    def _send(self, direction: str, ops: list[dist.P2POp]) -> list[dist.P2POp]:
        """As 1F1B does by itself, wait for the last send before the next, and let go of it."""
        if not self.looped:
            return ops
        self.finish_sending(direction)
        self.sending[direction] = start_p2p(ops)
        return []

    def finish_sending(self, *directions: str) -> None:
        for direction in directions:
            for work in self.sending.pop(direction, ()):
                work.wait()

    def forward_one_chunk(self, number: int, *args: Any, **kwargs: Any) -> Any:
        output = super().forward_one_chunk(number, *args, **kwargs)
        self.args_recv_info.release(number)
        return output

    def backward_one_chunk(self, number: int, full_backward: bool = True, **kwargs: Any) -> None:
        if self.brief:  # When the schedule asks for these, nothing is left to do.
            self.store.taken()
        self.store.held = not full_backward
        try:
            super().backward_one_chunk(number, full_backward=full_backward, **kwargs)
        finally:
            self.store.held = False
        self.grad_recv_info.release(number)
