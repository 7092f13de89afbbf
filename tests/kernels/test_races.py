"""No kernel depends on the order of its programs, and the checks that say so can fail."""

import re
from functools import cache
from itertools import product
from pathlib import Path

import pytest
import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

import dsv3_kernels
from dsv3_kernels import ops
from dsv3_kernels.conformance.strides import bits
from dsv3_kernels.fp8 import ops as fp8
from dsv3_kernels.interpreter import refusing_races, shuffled
from dsv3_kernels.races import AccessLog, RaceError
from dsv3_kernels.target import INTERPRETED, Gpu, Target, pinned
from tests.kernels.attention_cases import TINY, documents, gradients, problem
from tests.kernels.helpers import (
    assert_repeats_its_bits,
    ends,
    fp8_layer,
    layer,
    layer_inputs,
    outcome,
    poisoned,
    randn,
    sunk_gradients,
)

pytestmark = pytest.mark.skipif(not INTERPRETED, reason="the kernels are compiled here")
BF16 = torch.bfloat16


def with_gradients(function, *inputs):
    return outcome(function, ops, inputs)[0]


def routing():
    def moved(m, logits, x):
        weights, ids = m.route(logits, None, top_k=3, n_group=4, topk_group=2)
        order = m.sort(ids, 128)
        return m.combine(m.gather(x, order), order, weights)

    return with_gradients(moved, randn(37, 128), randn(37, 136, dtype=BF16))


def grouped():
    x, w = randn(300, 48, dtype=BF16), randn(3, 144, 48, dtype=BF16)
    return with_gradients(lambda m, x, w: m.grouped_mm(x, w, ends([140, 0, 155])), x, w)


def expert_layer():
    ids, inputs = layer_inputs(110, 48, 32, 2, 2, BF16, skip=0.1)
    return [*with_gradients(layer(ids), *inputs), *sunk_gradients(ids, inputs)]


def pointwise():
    angles = randn(1, 5, 8)

    def chain(m, x, gain):
        x = m.swiglu(*m.rms_norm(x, gain, 1e-6).chunk(2, -1))
        return m.rotate(x.view(1, 5, -1, 24), angles.cos(), angles.sin(), True)

    return with_gradients(chain, randn(5, 3360, dtype=BF16), randn(3360, dtype=BF16))


def attention():
    first_keys = documents([[70, 1, 99], [150, 20]])[:, -140:]
    inputs = problem(2, 140, 170, 2, TINY, BF16)
    return [*gradients(ops, inputs, first_keys), ops.max_logits(*inputs[:3], None, first_keys)]


def decoding():
    q, cache = randn(1, 1, 70, 48, dtype=BF16), randn(1, 300, 48, dtype=BF16)
    return [ops.attend_latent(q, cache, torch.tensor([[280]]), 32, 0.1)]


def sparse():
    q, k, weights = randn(1, 2, 16, 32, dtype=BF16), randn(1, 20, 32, dtype=BF16), randn(1, 2, 16)
    q, k, weights = (torch.cat([x, -x]) for x in (q, k, weights))
    indices = ops.index_topk(q, k, weights, 12)
    found = with_gradients(lambda m, q, k: m.sparse_attention(q, k, indices, 16), q, k)
    found += with_gradients(lambda m, *x: m.index_scores(*x, indices), q, k, weights)
    return [indices, *found, ops.attention_mass(q, k, indices)]


def fp8_expert_layer():
    ids, inputs = layer_inputs(20, 144, 144, 2, 2, BF16, skip=0.1)
    return fp8_layer(ids, inputs) + fp8_layer(ids, inputs, sunk=True)


def fp8_gemms():
    x, offsets, buffer = randn(40, 48, dtype=BF16), ends([25, 12]), randn(2, 48, 48)
    rows, w = fp8.rows(x, True), fp8.blocks(randn(2, 48, 48), True)
    columns = fp8.columns(x, None, offsets, None, True)
    fp8.weight_grad_add(*columns, *columns, offsets, len(x), buffer)
    stored = fp8.weight_grad(*columns, *columns, offsets, len(x), BF16)
    return [*rows, *w, *columns, buffer, stored, fp8.mm(*rows, *w, offsets, None, BF16)]


def fp8_pointwise():
    x, factors = randn(9, 136, dtype=BF16), randn(9)
    rows, gated = fp8.rows_and_columns(x), fp8.gated(x, x, factors, True)
    grads = fp8.gated_grad(x, *gated[2:], factors, ends([9]))
    return [*rows, *gated, *grads, *fp8.rms_norm(x, x[0], 1e-6), fp8.dequantize(*rows[:2], BF16)]


# Each with an architecture whose blocks it takes: sm_90 stores by descriptors, sm_89 by pointers.
WORKLOADS = [
    (work, 90) for work in (routing, pointwise, attention, decoding, sparse, fp8_pointwise)
]
WORKLOADS += product((grouped, expert_layer, fp8_gemms), (89, 90))
SLOW = [pytest.param(fp8_expert_layer, arch, marks=pytest.mark.slow) for arch in (89, 90)]
SLOW += [pytest.param(attention, 89, marks=pytest.mark.slow)]


@cache
def results(work, arch, seed):
    """The bits of what `work` gives, and for each kernel the most programs that wrote."""
    torch.manual_seed(0)
    target = Target(arch, processors=4, block=Gpu.block)
    with pinned(target), poisoned(), shuffled(seed), refusing_races() as writers:
        return [bits(x) for x in work()], writers


def same_when_shuffled(work, arch):
    ordered, mixed = (results(work, arch, seed)[0] for seed in (None, 1))
    return all(torch.equal(a, b) for a, b in zip(ordered, mixed, strict=True))


@pytest.mark.parametrize(("work", "arch"), WORKLOADS + SLOW)
def test_shuffled_programs_give_the_same_bits(work, arch):
    assert same_when_shuffled(work, arch)


def test_every_kernel_has_been_shuffled_with_several_programs_that_write():
    sources = (path.read_text("utf-8") for path in Path(dsv3_kernels.__path__[0]).rglob("*.py"))
    kernels = {name for text in sources for name in re.findall(r"def (\w+_kernel)\(", text)}
    seen = {name for case in WORKLOADS for name, n in results(*case, 1)[1].items() if n > 1}
    assert kernels == seen, "WORKLOADS must launch each kernel with more than one program"


@triton.jit
def planted(out, blocks, FAULT: tl.constexpr):
    """Each program owns 4 elements of `out`, and the last one reaches into the first's."""
    program = tl.program_id(0)
    mine, last = 4 * program + tl.arange(0, 4), program == tl.num_programs(0) - 1
    values = tl.full((4,), 1.0, tl.float32) + program
    if FAULT == "read":
        values += tl.load(out + 3, last, 0.0)
    tl.store(out + mine, values)
    if last:
        if FAULT == "store":
            tl.store(out + 3, 9.0)
        elif FAULT == "one byte":
            tl.store(out.to(tl.pointer_type(tl.int8)) + 14, 9)
        elif FAULT == "atomic add":
            tl.atomic_add(out + 3, 9.0)
        elif FAULT == "compare and swap":
            tl.atomic_cas(out.to(tl.pointer_type(tl.int32)) + 3, 0x3F800000, 9)
        elif FAULT == "descriptor store":
            blocks.store([0], values)
        elif FAULT == "descriptor reduction":
            blocks.atomic_add([0], values)
        elif FAULT == "none":
            tl.store(out + 3, 9.0, program < 0)
            tl.store(out + mine, tl.load(out + mine) * 2)


FAULTS = ["store", "one byte", "atomic add", "compare and swap", "read"]
FAULTS += ["descriptor store", "descriptor reduction"]


def launch(fault, programs=2):
    out = torch.zeros(4 * programs)
    planted[(programs,)](out, TensorDescriptor.from_tensor(out, [4]), fault)
    return [out]


@pytest.mark.parametrize("seed", [None, 0])
@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_race_fails_its_launch_in_either_order(fault, seed):
    words = "program 1 reads an element of out" if fault == "read" else "same element of out"
    with shuffled(seed), pytest.raises(RaceError, match=f"In planted, .*{words}"):
        launch(fault)


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_race_changes_bits_when_shuffled(fault, monkeypatch):
    monkeypatch.setattr(AccessLog, "check", lambda _: None)
    assert not same_when_shuffled(lambda: launch(fault), 0)


def test_masked_stores_and_a_programs_own_elements_are_no_race():
    with refusing_races() as writers:
        assert launch("none", 5)[0][::4].tolist() == [1, 2, 3, 4, 10]
    assert writers == {"planted": 5}


def test_a_seed_gives_one_order_in_which_each_program_runs_once(monkeypatch):
    def order(seed):
        seen = []
        monkeypatch.setattr(AccessLog, "check", lambda log: seen.extend(log.writes))
        with shuffled(seed):
            launch("", 9)
        return [write.program for write in seen]

    assert order(1) == order(1) != order(2)
    assert sorted(order(1)) == order(None) == list(range(9))


def test_repeating_finds_one_changed_bit_and_takes_nan_as_itself():
    zeros = iter([0.0] * 7 + [-0.0] + [0.0] * 3)
    with pytest.raises(AssertionError, match=r"changed \[0, 1\] times"):
        assert_repeats_its_bits(lambda: torch.tensor([[torch.nan], [next(zeros)]]), times=10)
