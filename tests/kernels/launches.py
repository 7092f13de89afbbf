"""Launches over the stub driver for test_launcher.py, whose own process interprets the kernels."""

import gc
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace
from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from dsv3_kernels import launcher, ops
from dsv3_kernels.target import Gpu, pinned
from tests.kernels import stub_driver

DRIVER, GPU = stub_driver.install()
FORWARD = ["sort_count", "sort_place", "expert_up", "grouped_mm", "combine"]
BACKWARD = ["expert_down_grad", "grouped_mm", "combine", *["weight_grad"] * 3]


@dataclass(frozen=True)
class Compared(Gpu):
    """Makes each launch our way, and then Triton's, and requires the same of both."""

    def launch(self, kernel, programs, *args, **options):
        with DRIVER.recording() as launches:
            for _ in range(2):  # The first may be the one that loads the kernel.
                super().launch(kernel, programs, *args, **options)
            if programs:
                kernel[(programs,)](*args, **options)
        assert len(launches) == 3 * bool(programs)
        assert len(set(launches)) <= 1, launches


COMPARED = Compared(**vars(GPU))


@triton.jit
def probe_kernel(source, pair, count, SIZE: tl.constexpr):
    if isinstance(source, tl.tensor_descriptor):
        value = tl.sum(source.load([0, 0]))
    else:
        value = tl.load(source)
    tl.store(pair[0] + tl.arange(0, SIZE) * pair[1], value + count)


def leaves(tokens):
    sizes = [(tokens, 32), (tokens, 2), *[(2, 32, 32)] * 3]
    return [torch.empty(size, dtype=torch.bfloat16, requires_grad=True) for size in sizes]


def layer(target, inputs):
    """Forward in this thread and backward in a new one, which has no CUDA context yet."""
    x, weights, *stacks = inputs
    with pinned(target):
        y = ops.experts(x, weights, torch.zeros(weights.shape, dtype=torch.int64), *stacks)

    def backward():
        with pinned(target):
            torch.autograd.grad(y, inputs, torch.empty_like(y))

    with ThreadPoolExecutor() as pool:
        pool.submit(backward).result()


def check_the_expert_layer():
    for tokens in 16, 17, 40:
        layer(COMPARED, leaves(tokens))
    launcher._encoded.cache_clear()  # So the new thread has descriptors to encode.
    inputs = leaves(33)
    with DRIVER.recording() as launches, patch.object(triton.JITFunction, "run", None):
        layer(GPU, inputs)
    names = [launch.name.removesuffix("_kernel") for launch in launches]
    assert (names[:5], sorted(names[5:])) == (FORWARD, sorted(BACKWARD)), names

    kept = [weakref.ref(x.untyped_storage()) for x in inputs]
    del inputs
    gc.collect()
    assert not any(storage() is not None for storage in kept), "a cache keeps a tensor alive"


def check_misaligned_and_empty_operands():
    memory, offsets = torch.empty(4096, dtype=torch.bfloat16), torch.zeros(2, dtype=torch.int32)
    w = memory[:2048].view(2, 32, 32)
    with pinned(COMPARED):
        for start, rows in (0, 32), (8, 32), (1, 32), (0, 0):
            ops.grouped_mm(memory[start : start + 32 * rows].view(rows, 32), w, offsets)


def check_attention():
    def forward_and_backward(queries, keys):
        sizes = (1, queries, 2, 32), (1, keys, 2, 32), (1, keys, 16)
        inputs = [torch.empty(size, dtype=torch.bfloat16, requires_grad=True) for size in sizes]
        q, (k, v), k_rope = inputs[0], inputs[1].chunk(2, -1), inputs[2]
        out = ops.attention(q, k, k_rope, v, None, torch.zeros(1, queries, dtype=torch.int32))
        torch.autograd.grad(out, inputs, torch.empty_like(out))
        return [weakref.ref(x.untyped_storage()) for x in inputs]

    with pinned(COMPARED):
        for keys in 9, 10:
            forward_and_backward(5, keys)
    with pinned(GPU), DRIVER.recording() as launches, patch.object(triton.JITFunction, "run", None):
        kept = forward_and_backward(7, 40)
    names = [launch.name.removeprefix("attention_") for launch in launches]
    assert names == ["kernel", "query_grad_kernel", "viewers_kernel", "key_grad_kernel"], names
    gc.collect()
    assert not any(storage() is not None for storage in kept), "a cache keeps a tensor alive"


def check_each_specialisation_gets_its_own_kernel():
    x = torch.empty(64)
    usual = {"source": x, "out": x, "step": 16, "count": 16, "SIZE": 16, "num_warps": 4}
    changes = [{}, {"source": x[1:]}, {"source": x.half()}, {"out": x[1:]}, {"step": 1}]
    changes += [{"count": n} for n in (1, 3, 2**31, 0.5)] + [{"SIZE": 32}, {"num_warps": 1}]
    for change in changes:
        source, out, step, count, size, warps = (usual | change).values()
        COMPARED.launch(probe_kernel, 2, source, (out, step), count, SIZE=size, num_warps=warps)


def check_each_descriptor_is_its_own():
    x, out = torch.empty(64, 64), (torch.empty(64), 16)
    views = [x, x[16:], x[:48], x[:, :32], x[::2], x[:32], x.view(torch.int32)]
    sources = [TensorDescriptor.from_tensor(view, [8, 8]) for view in views]
    sources += [replace(sources[0], block_shape=[8, 16]), replace(sources[0], padding="nan")]
    for source in sources:
        COMPARED.launch(probe_kernel, 1, source, out, 16, 16)
    COMPARED.launch(probe_kernel, 1, source=sources[0], pair=out, count=16, SIZE=16)

    sources[0].strides = [65, 1]
    with pytest.raises(RuntimeError, match=r"the stub driver requires .*strides"):
        GPU.launch(probe_kernel, 1, sources[0], out, 16, 16)


def check_the_stream_the_device_and_hooks_are_followed():
    x, seen = torch.empty(64), []
    with DRIVER.recording() as launches:
        for index, DRIVER.stream in (0, 1), (0, 2), (1, 1), (1, 2):
            replace(GPU, index=index).launch(probe_kernel, 1, x, (x, 16), 16, 16)
    assert [launch.stream for launch in launches] == [1, 2, 101, 102]
    assert launches[0].function == launches[1].function != launches[3].function
    assert DRIVER.device == 0

    triton.knobs.runtime.launch_enter_hook.add(seen.append)
    GPU.launch(probe_kernel, 1, x, (x, 16), 16, 16)
    triton.knobs.runtime.launch_enter_hook.remove(seen.append)
    assert len(seen) == 1


if __name__ == "__main__":
    for name, check in list(globals().items()):
        if name.startswith("check_"):
            check()
            print(name)
