"""A world without hardware: one rank of a fake process group, computing on meta tensors."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from functools import lru_cache, partial
from typing import Any
from unittest.mock import patch

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import Tensor
from torch.nn.attention.bias import CausalBias

from dsv3 import torch_private
from dsv3.errors import UsageError
from dsv3.planning.values import Values, tensors_in
from dsv3.planning.watcher import Watcher
from dsv3.torch_private import op_name, op_writes
from dsv3_kernels import twins

META = torch.device("meta")


@contextmanager
def fake_world(rank: int, world_size: int, device: str) -> Iterator[None]:
    """Inside, meta tensors take the paths that tensors on `device` would."""
    if dist.is_initialized():
        raise UsageError("A run without hardware needs a process that has joined no other ranks.")
    with ExitStack() as stack:
        torch_private.join_fake_group(rank, world_size)
        stack.callback(dist.destroy_process_group)
        stack.callback(torch_private.forget_meshes)
        stand_ins: list[Any] = [
            patch.object(dist, "new_subgroups_by_enumeration", _own_subgroup),
            patch.object(F, "scaled_dot_product_attention", partial(_fused_attention, device)),
            patch.object(Tensor, "is_cpu", property(lambda t: device == "cpu" or not t.is_meta)),
            *torch_private.fsdp_on_meta(),
        ]
        for stand_in in stand_ins:
            stack.enter_context(stand_in)
        yield


def _own_subgroup(lines: list[list[int]], timeout: Any, backend: Any, group_desc: str) -> tuple:
    """The other ranks' groups are thousands, and nobody waits for this one to make them."""
    own = next(line for line in lines if dist.get_rank() in line)
    return dist.new_group(own, timeout, backend, group_desc=group_desc), []


def _fused_attention(
    device: str, q: Tensor, k: Tensor, v: Tensor, mask: Any = None, **options: Any
) -> Tensor:
    """On meta, torch would pick the kernel that stores all S × S scores; no real device does."""
    if device == "cuda":
        causal = options.pop("is_causal", False) or isinstance(mask, CausalBias)
        bias = None if isinstance(mask, CausalBias) else mask
        attend = torch_private.fused_attention_cuda
        return attend(q, k, v, bias, q.requires_grad, is_causal=causal, **options)[0]
    if mask is not None:
        mask = q.new_empty(q.shape[-2], k.shape[-2])
    return torch_private.fused_attention_cpu(q, k, v, attn_mask=mask, **options)[0]


class MetaMode(Watcher):
    """Runs operations on meta tensors, and answers the host where it reads one."""

    def __init__(self) -> None:
        super().__init__()
        self.values = Values()
        self.arrivals: list[Tensor] = []  # The answer to each hop's all-to-all of counts.

    def run(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        name = op_name(op)
        if name == "_c10d_functional::wait_tensor":
            return args[0]
        if op.is_view:
            return op(*args, **kwargs)
        inputs = tensors_in(*args, kwargs)
        to_host = getattr(kwargs.get("device"), "type", None) == "cpu"
        if to_host and not inputs and _is_buffer(name, args, kwargs):
            kwargs = kwargs | {"device": META}
        elif not any(t.is_meta for t in inputs) and kwargs.get("device") != META:
            return op(*args, **kwargs)
        elif name in ("aten::_local_scalar_dense", "aten::nonzero") or to_host:
            return self._read(op, args, kwargs)
        result = self._shaped(op, args, kwargs)
        self._follow(op, args, kwargs, result)
        return result

    def _read(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        if not self.values.known(args):
            if "device" in kwargs:  # FSDP moves its buffers to the device of the mesh.
                return op(*args, **kwargs | {"device": META})
            raise RuntimeError(f"{op} needs values that a run without hardware doesn't have.")
        answer = self.values.call(op, args, kwargs)()
        if op_name(op) != "aten::nonzero":
            return answer
        self.values.set(result := answer.to(META), lambda: answer)
        return result

    def _shaped(self, op: Any, args: tuple, kwargs: dict[str, Any]) -> Any:
        """Most shape rules are slow Python, and layers repeat: ask each question once."""
        if op_name(op) == "aten::_grouped_mm":  # torch's rule knows bfloat16 only.
            a, b, offsets = args[:3]
            return a.new_empty(*(offsets.shape if b.ndim == 2 else ()), len(a), b.shape[-1])
        if op_name(op) == "aten::addmm" and "out" in kwargs:  # torch 2.11's lacks `out_dtype`.
            return kwargs["out"]
        if "c10d" in op.namespace or torch.Tag.inplace_view in op.tags:
            return op(*args, **kwargs)
        if known := _answer_to(op, _signature(args), _signature(tuple(kwargs.items()))):
            return args[0] if known[0] == "in place" else _make(known[0])
        result = op(*args, **kwargs)
        if args and result is args[0]:
            known.append("in place")
        elif isinstance(result, Tensor | tuple) and not op_writes(op):
            held = {t.untyped_storage() for t in tensors_in(*args, kwargs)}
            if not any(t.untyped_storage() in held for t in tensors_in(result)):
                known.append(_signature(result))
        return result

    def _follow(self, op: Any, args: tuple, kwargs: dict[str, Any], result: Any) -> None:
        """Whole numbers that follow from known ones are known."""
        name, values = op_name(op), self.values
        results = tensors_in(result)
        if all(t.is_floating_point() or t.is_complex() for t in results):
            return
        if name == "dsv3::sort_place" and values.known(args[0]):
            ids, groups = values.get(args[0]), len(result[0])
            values.set(result[0], lambda: twins.sort(ids(), groups).offsets)
        elif name == "_c10d_functional::all_to_all_single":
            values.set(result, partial(_of_shape, self.arrivals, result.shape))
        elif op.namespace == "aten" and (_reads_nothing(name) or values.known(args, kwargs)):
            real = values.call(op, args, kwargs)
            for position, tensor in enumerate(results):
                values.set(tensor, partial(lambda n: tensors_in(real())[n], position))
        elif op_writes(op):
            values.forget(results[0])


def _of_shape(tensors: list[Tensor], shape: torch.Size) -> Tensor:
    return next(tensor for tensor in tensors if tensor.shape == shape)


@lru_cache(maxsize=2**15)
def _answer_to(*question: Any) -> list[Any]:
    """Empty until the question has been answered."""
    return []


def _is_buffer(name: str, args: tuple, kwargs: dict[str, Any]) -> bool:
    """FSDP makes its buffers on the device of the mesh, which is the CPU's."""
    dtype = kwargs.get("dtype") or torch.float32
    return name in ("aten::empty", "aten::zeros") and (
        dtype.is_floating_point or dtype.itemsize == 1
    )


def _reads_nothing(name: str) -> bool:
    return name.startswith("aten::new_") or name.endswith("_like")


def _signature(value: Any) -> Any:
    if isinstance(value, Tensor):
        return Tensor, value.shape, value.stride(), value.dtype
    if isinstance(value, (list, tuple)):
        return tuple, *map(_signature, value)
    return type(value), value


def _make(signature: tuple) -> Any:
    kind, *rest = signature
    if kind is Tensor:
        return torch.empty_strided(rest[0], rest[1], dtype=rest[2], device=META)
    return tuple(map(_make, rest)) if kind is tuple else rest[0]
