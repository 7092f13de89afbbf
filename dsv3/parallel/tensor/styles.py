"""The `ParallelStyle`s of tensor and sequence parallelism.

Weights become DTensors, and each rank multiplies by its own shard. Activations stay plain tensors.
Between a fan-out and the next fan-in, the `tp` ranks work on different heads, columns or words of
the same tokens. Elsewhere they repeat the same work or, under `sp`, each takes 1/tp of a sequence.
Unlike torch's styles, these communicate once for several linears, and asynchronously.
"""

from dataclasses import dataclass
from typing import Any

from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Shard
from torch.distributed.tensor.parallel import ParallelStyle

from dsv3.fp8.weights import HeldLinear
from dsv3.lora.modules import LoraHeldLinear, LoraLinear
from dsv3.model.layers import MLP, Embedding, Linear
from dsv3.model.rope import Rotary
from dsv3.parallel.collectives import AllGather, AllReduce, Identity, ReduceScatter, Split, exchange
from dsv3.parallel.shards import distribute
from dsv3.parallel.state import Parallel
from dsv3.parallel.tensor.vocabulary import ShardedEmbedding


@dataclass(eq=False)
class Style(ParallelStyle):
    parallel: Parallel

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        self.shard(module, device_mesh)
        return module

    def shard(self, module: Any, mesh: DeviceMesh) -> None:
        raise NotImplementedError

    def shard_adapter(self, module: Any, mesh: DeviceMesh, cut: str, dim: int, whole: str) -> None:
        """One factor is cut as the weight is, so the adapter needs no collective of its own."""
        if isinstance(module, LoraLinear):
            setattr(module, cut, distribute(module.get_parameter(cut), mesh, Shard(dim)))
            self.parallel.beside_shards.add((module, whole))


class FanOut(Style):
    """From here on each rank needs every token, and works out a part of each one's gradient."""

    def shard(self, module: Any, mesh: DeviceMesh) -> None:
        axis, sp = self.parallel.mesh["tp"], self.parallel.layout.sp
        forward, backward = (AllGather, ReduceScatter) if sp else (Identity, AllReduce)

        def fan_out(x: Tensor) -> Tensor:
            return exchange(x, forward(axis), backward(axis))

        if isinstance(module, MLP):
            vars(module)["fan_out"] = fan_out
        else:
            module.register_forward_pre_hook(lambda _, args: fan_out(args[0]))


class FanIn(Style):
    """The ranks' partial results are summed after this module."""

    def shard(self, module: Any, mesh: DeviceMesh) -> None:
        axis, sp = self.parallel.mesh["tp"], self.parallel.layout.sp
        forward, backward = (ReduceScatter, AllGather) if sp else (AllReduce, Identity)
        module.register_forward_hook(
            lambda _, args, out: exchange(out, forward(axis), backward(axis)),
            prepend=is_plain(module),  # A user's hook is to see the whole result.
        )


class OwnAngles(Style):
    """Under `sp` the indexer has this rank's positions, and attention the angles of them all."""

    def shard(self, module: Any, mesh: DeviceMesh) -> None:
        own = Split(self.parallel.sequence_axis)
        module.register_forward_pre_hook(
            lambda _, args: (*args[:2], Rotary(own(args[2].cos), own(args[2].sin)))
        )


class Columns(Style):
    """Each rank makes its own columns of the output, which are rows of the weight.

    A user's wrapper can't be cut, so each rank runs all of it and keeps its own columns.
    """

    def shard(self, module: Any, mesh: DeviceMesh) -> None:
        if is_plain(module):
            module.weight = distribute(module.weight, mesh, Shard(0))
            self.shard_adapter(module, mesh, "lora_B", 0, whole="lora_A")
            return
        axis = self.parallel.mesh["tp"]

        def own_columns(_: nn.Module, args: tuple, out: Tensor) -> Tensor:
            each = -(-out.shape[-1] // axis.size)
            return out[..., axis.index * each : (axis.index + 1) * each].contiguous()

        self.parallel.in_wrappers.update(module.modules())
        module.register_forward_hook(own_columns)


class PartialSums(Style):
    """Each rank has columns of the input, or some of the words, and gives a partial sum.

    A user's wrapper can't be cut, so each rank runs all of it, and the first one's result counts.
    """

    gathers = True  # Whether a wrapper's input is in parts.

    def shard(self, module: Any, mesh: DeviceMesh) -> None:
        if is_plain(module):
            embeds = isinstance(module, Embedding)
            module.weight = distribute(module.weight, mesh, Shard(0 if embeds else 1))
            if embeds:
                ShardedEmbedding.adopt(module)
            self.shard_adapter(module, mesh, "lora_A", 1, whole="lora_B")
            return
        axis = self.parallel.mesh["tp"]

        def all_columns(_: nn.Module, args: tuple) -> Tensor:
            return exchange(
                args[0].transpose(1, -1), AllGather(axis), ReduceScatter(axis)
            ).transpose(1, -1)

        self.parallel.in_wrappers.update(module.modules())
        if self.gathers:
            module.register_forward_pre_hook(all_columns, prepend=True)
        module.register_forward_hook(lambda _, args, out: out * (axis.index == 0))


class Rows(PartialSums):
    """Partial sums, which are added up at once."""

    def shard(self, module: Any, mesh: DeviceMesh) -> None:
        super().shard(module, mesh)
        FanIn(self.parallel).shard(module, mesh)


class Words(Rows):
    gathers = False


class WrappedMLP(PartialSums):
    """For shared experts between a fan-out and a fan-in, where a user has wrapped them."""

    gathers = False


def is_plain(module: nn.Module) -> bool:
    """Whether it is one of our matrices, with an adapter at most, so that it can be cut."""
    if type(module) in (LoraLinear, LoraHeldLinear):
        return len(list(module.parameters())) == 3
    ours = type(module) in (Linear, HeldLinear, Embedding, ShardedEmbedding)
    return ours and len(list(module.parameters())) == 1
