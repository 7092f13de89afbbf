"""Float32 master weights and their gradients, under each ZeRO stage."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import replace
from functools import partial

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, Shard

from dsv3.backends.main_grad import attach_sink
from dsv3.errors import UsageError
from dsv3.lora.attach import lora_of
from dsv3.model.roles import roles_of
from dsv3.optim.buckets import Bucket
from dsv3.optim.master import Master, tags_of
from dsv3.parallel.local_weights import shadowing
from dsv3.parallel.state import Parallel, compute_dtype
from dsv3.torch_private import apply_to_tensors, local


def make_masters(
    model: nn.Module, parallel: Parallel, dtype: torch.dtype, zero1: bool
) -> "Masters":
    """Without `zero1`, a ZeRO-1 layout keeps its masters unsliced, as ZeRO-0 does."""
    if not parallel.roles:  # A plain model's buckets are ordered as a parallelized one's.
        parallel = replace(parallel, roles=roles_of(model))
    if parallel.dtype is None:
        return BucketedMasters(model, parallel, dtype, zero1)
    if dtype != parallel.dtype:
        raise UsageError(f"Under zero=3, cast the model to {dtype} before it is parallelized.")
    return Masters(model, parallel)


class Masters:
    """As under ZeRO-3, where the parameters are the masters and `fully_shard` does the reducing."""

    def __init__(self, model: nn.Module, parallel: Parallel) -> None:
        self.parallel = parallel
        self.all = [
            Master(name, p, local(p).detach(), p, parallel.owns(name, p))
            for name, p in model.named_parameters()
            if p.requires_grad
        ]
        # Beside uneven shards, each `tp` rank sums a repeated gradient in another order.
        uneven = any(_cut_unevenly(m.parameter, parallel.layout.tp) for m in self.all)
        self.drifting = [m for m in self.all if uneven and parallel.repeated(m.name, m.parameter)]

    @property
    def learning(self) -> list[Master]:
        """Those that have a gradient."""
        return [master for master in self.all if master.values.grad is not None]

    @property
    def pending(self) -> bool:
        """Whether the last gradients are still in place, which `zero_grad` would have ended."""
        return all(
            m.tensor.grad is not None and (m.sliced or m.parameter.grad is not None)
            for m in self.all
        )

    @contextmanager
    def collecting(self, accumulate: bool = False) -> Iterator[None]:
        """Backward passes run inside. Afterwards each `values.grad` is the sum over all ranks."""
        if not accumulate:
            self.clear()
        copied = [(m, axis) for m in self.all if (axis := self.parallel.copy_axis(m.name)).size > 1]
        for master, axis in copied:
            if axis.index:  # The first rank's copy has all that was summed before.
                master.parameter.grad = None
        yield
        for master in self.all:
            if master.parameter.grad is None:
                master.parameter.grad = torch.zeros_like(master.parameter)
            master.values.grad = local(master.parameter.grad).detach()
        for master, axis in copied:
            dist.all_reduce(master.values.grad, group=axis.group)
        tp = self.parallel.mesh["tp"]
        for master in self.drifting:
            dist.broadcast(master.gradient, tp.ranks[0], tp.group)

    def layer_finished(self, layer: int) -> None:
        """Backward has passed through this layer for the last time in the step."""

    def adopt_changes(self) -> None:
        """Weights that the user has loaded or set since the last step replace their masters."""

    def publish(self, wait: bool = True) -> None:
        """Bring the updated masters to the weights that the model computes with."""

    def wait_for_weights(self, layer: int | None = None) -> None:
        """Until those that `publish` sent have arrived: one layer's, or all."""

    def clear(self) -> None:
        for master in self.all:
            master.clear_gradient()


class BucketedMasters(Masters):
    """ZeRO 0 and 1. A layer's gradients travel while backward goes on to the layers before it."""

    def __init__(
        self, model: nn.Module, parallel: Parallel, dtype: torch.dtype, zero1: bool
    ) -> None:
        self.parallel = parallel
        groups: dict[tuple[str, str], dict[str, nn.Parameter]] = defaultdict(dict)
        for name, p in model.named_parameters():
            if p.requires_grad:
                unit = name.split(".")[2] if name.startswith("model.layers.") else name
                # Rounding depends on the place in a bucket, which uneven shards would shift by
                # another amount on each `tp` rank. Then repeated weights would drift apart.
                kind = (
                    "repeated"
                    if parallel.repeated(name, p)
                    else parallel.gradient_axis(name, p).name
                )
                groups[unit, kind][name] = p
        self.buckets = {key: Bucket(named, parallel, dtype, zero1) for key, named in groups.items()}
        tags = [(p, tags_of(p)) for p in model.parameters()]
        if lora_of(model) and compute_dtype(model) == dtype:
            # The base stays as it was loaded, with its routers perhaps in float32.
            apply_to_tensors(model, lambda t: t.to(dtype) if t.requires_grad else t)
        else:
            model.to(dtype)
        for p, own in tags:  # A cast takes them from DTensors.
            vars(p).update(own)
        leaves = {}
        for bucket in self.buckets.values():
            bucket.allocate()
            for master, buffer in zip(bucket.masters, bucket.gradients, strict=True):
                leaves[id(master.parameter)] = self._leaf(master.parameter, buffer)
        self.all = [master for bucket in self.buckets.values() for master in bucket.masters]
        self.stand_ins = [
            (module, name, leaves[id(p)])
            for module in model.modules()
            for name, p in module.named_parameters(recurse=False)
            if p.requires_grad
        ]

    def _leaf(self, parameter: nn.Parameter, buffer: Tensor) -> Tensor:
        """What the model computes with: the local weights, with `buffer` for their gradient."""
        leaf = local(parameter).detach().requires_grad_()
        leaf.grad_dtype = torch.float32
        leaf.grad = buffer
        attach_sink(leaf, partial(self._sink, buffer))
        return leaf

    def _sink(self, buffer: Tensor, add: Callable[[Tensor], None]) -> None:
        mesh = self.parallel.mesh
        mesh.weight_grads.add(partial(add, buffer))
        if mesh["tp"].size == mesh["ep_etp"].size == 1:  # There is no collective to hide behind.
            mesh.weight_grads.run()

    def adopt_changes(self) -> None:
        for bucket in self.buckets.values():
            bucket.adopt_changes()

    @contextmanager
    def collecting(self, accumulate: bool = False) -> Iterator[None]:
        weight_grads = self.parallel.mesh.weight_grads
        self.clear()
        weight_grads.clear()
        for (unit, _), bucket in self.buckets.items():
            if not unit.isdigit():
                bucket.wait()
            bucket.adopt_changes()
            bucket.reset(accumulate)
        with shadowing(self.stand_ins):
            yield
        weight_grads.run()
        for bucket in self.buckets.values():
            bucket.start_reduction()
        for bucket in self.buckets.values():
            bucket.finish_reduction()
            for master, gradient in zip(bucket.masters, bucket.gradients, strict=True):
                master.set_gradient(gradient)

    def layer_finished(self, layer: int) -> None:
        last = layer == self.parallel.stages[-1].layers.stop - 1  # Backward has passed the head.
        for (unit, _), bucket in self.buckets.items():
            if unit == str(layer) or (last and unit == "lm_head.weight"):
                self.parallel.mesh.weight_grads.add(bucket.start_reduction)

    def publish(self, wait: bool = True) -> None:
        """In the order in which forward waits for them."""
        for key in sorted(self.buckets, key=lambda key: key[0].isdigit()):
            self.buckets[key].start_publishing()
        if wait:
            self.wait_for_weights()

    def wait_for_weights(self, layer: int | None = None) -> None:
        for (unit, _), bucket in self.buckets.items():
            if layer is None or unit == str(layer):
                bucket.wait()


def _cut_unevenly(weight: Tensor, tp: int) -> bool:
    """Whether the `tp` ranks' shards of a dense matrix differ in size."""
    place = weight.placements[-1] if isinstance(weight, DTensor) else None
    return isinstance(place, Shard) and weight.ndim == 2 and weight.shape[place.dim] % tp != 0
