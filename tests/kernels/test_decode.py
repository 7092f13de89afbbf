"""The decode kernel: interpreted, compiled without a GPU, and on one where there is one."""

import json
import sys

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

from dsv3_kernels import ops, twins
from dsv3_kernels.target import Target, pinned
from dsv3_kernels.twins.decode import without_cudnn
from tests.kernels.helpers import assert_repeats_its_bits
from tests.ranks import run

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCE = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
SCALE = 0.135


def problem(lengths, queries, heads, latent, rope, dtype=torch.float32, room=3):
    q = torch.randn(len(lengths), queries, heads, latent + rope, device=DEVICE).to(dtype)
    cache = torch.randn(len(lengths), max(lengths) + room, latent + rope, device=DEVICE).to(dtype)
    positions = torch.tensor(lengths)[:, None] + torch.arange(-queries, 0)
    return q, cache, positions.to(DEVICE), latent


def expected(q, cache, positions, latent):
    """One query at a time, over just its keys, in float64."""
    out = q.new_empty(*q.shape[:3], latent, dtype=torch.float64)
    for b, row in enumerate(positions.tolist()):
        for s, position in enumerate(row):
            keys = cache[b, : position + 1].double()
            out[b, s] = (SCALE * q[b, s].double() @ keys.T).softmax(-1) @ keys[:, :latent]
    return out


def check(*arguments, attend=ops.attend_latent):
    out, limit = attend(*arguments, SCALE), TOLERANCE[arguments[0].dtype]
    assert out.dtype == arguments[0].dtype
    torch.testing.assert_close(out.double(), expected(*arguments), atol=limit, rtol=limit)


SHAPES = {
    "v3": ([300], 1, 128, 512, 64),
    "v3 with a draft, whose rows see one more key": ([129, 2], 2, 16, 512, 64),
    "odd widths and heads": ([70, 1, 33], 1, 5, 10, 6),
    "a block of rows that spans queries": ([200], 3, 7, 48, 2),
    "too many sequences to split": ([9, 64, 65, 128, 1], 1, 3, 16, 16),
}


@pytest.mark.parametrize("attend", [ops.attend_latent, twins.attend_latent], ids=["kernel", "twin"])
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("shape", SHAPES)
def test_it_is_attention_over_each_querys_own_keys(shape, dtype, attend):
    check(*problem(*SHAPES[shape], dtype), attend=attend)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCE)
@pytest.mark.parametrize("heads", [128, 32, 16])
@pytest.mark.parametrize("lengths", [[32771], [4096, 1, 777], [130] * 300])
def test_every_tile_is_right_on_a_gpu(lengths, heads, dtype):
    check(*problem(lengths, 1, heads, 512, 64, dtype))


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [128, 32, 16])
@pytest.mark.parametrize("lengths", [[32771], [1030] * 300], ids=["split", "whole"])
def test_every_tile_repeats_its_bits_on_a_gpu(lengths, heads):
    arguments = problem(lengths, 1, heads, 512, 64, torch.bfloat16)
    assert_repeats_its_bits(lambda: [ops.attend_latent(*arguments, SCALE)], times=1000)


@pytest.mark.parametrize("arch", [80, 89, 90])
def test_gpu_tiles_and_parts_with_no_keys_merge_to_the_same(arch):
    """More parts than one step of the merge takes, and a draft whose key starts a part."""
    with pinned(Target(arch=arch, processors=48, block=2**12)):
        check(*problem([33, 300], 2, 20, 32, 16, torch.bfloat16, room=1100))


def test_nan_past_a_sequences_end_reaches_no_output():
    q, cache, positions, latent = problem([140, 5], 2, 4, 16, 8, room=200)
    cache[0, 140:] = cache[1, 5:] = torch.nan
    with pinned(Target(processors=8)):
        check(q, cache, positions, latent)


def test_the_twin_keeps_cudnn_from_a_gpus_tensors(monkeypatch):
    attend, enabled = torch.nn.functional.scaled_dot_product_attention, []

    def spy(*arguments, **options):
        enabled.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(torch.nn.functional, "scaled_dot_product_attention", spy)
    monkeypatch.setattr(torch.Tensor, "is_cuda", True)
    check(*problem([9], 1, 2, 16, 8), attend=twins.attend_latent)
    assert enabled == [False] and torch.backends.cuda.cudnn_sdp_enabled()


@pytest.mark.parametrize("math", [False, True])
def test_back_ends_that_the_caller_turned_off_stay_off(math):
    cuda = torch.backends.cuda
    chosen = [SDPBackend.CUDNN_ATTENTION] + [SDPBackend.MATH] * math
    with sdpa_kernel(chosen), without_cudnn(torch.empty(0, device="meta")):
        assert not (cuda.flash_sdp_enabled() or cuda.mem_efficient_sdp_enabled())
        assert (cuda.math_sdp_enabled(), cuda.cudnn_sdp_enabled()) == (math, not math)


def test_keeping_cudnn_away_traces_in_one_graph():
    inputs = [x.to("meta") for x in problem([9], 1, 2, 16, 8)[:3]]
    attend = torch.compile(twins.attend_latent, fullgraph=True, backend="eager")
    assert attend(*inputs, 16, 0.1).shape == (1, 1, 2, 16)


def test_large_scores_do_not_overflow():
    q, cache, positions, latent = problem([260], 1, 4, 16, 8)
    out = ops.attend_latent(1e4 * q, cache, positions, latent, SCALE)
    torch.testing.assert_close(out.double(), expected(1e4 * q, cache, positions, latent))


def test_strided_operands_and_positions_past_the_cache():
    q, cache, positions, latent = problem([40, 90], 2, 4, 16, 8)
    check(q.mT.contiguous().mT, cache.mT.contiguous().mT, positions.T.contiguous().T.int(), latent)
    check(q, cache[:, :50], positions, latent)


def test_offsets_past_two_to_the_31():
    q, small, positions, latent = problem([20, 30, 25], 1, 4, 16, 16, torch.bfloat16)
    untouched = torch.empty(2**31 + 2**12, dtype=torch.bfloat16, device=DEVICE)
    cache = untouched.as_strided(small.shape, (2**30 + 16, 32, 1)).copy_(small)
    check(q, cache, positions, latent)


def test_no_sequences_give_an_empty_result():
    q, cache, positions, latent = problem([4], 1, 2, 16, 8)
    assert ops.attend_latent(q[:0], cache[:0], positions[:0], latent, SCALE).shape == (0, 1, 2, 16)


def test_it_is_a_well_formed_custom_op():
    torch.library.opcheck(torch.ops.dsv3.attend_latent, (*problem([9], 1, 2, 16, 8), SCALE))


@pytest.mark.parametrize("attend", [ops.attend_latent, twins.attend_latent], ids=["kernel", "twin"])
def test_mismatched_operands_are_refused(attend):
    q, cache, positions, latent = problem([4, 4], 1, 2, 16, 8)
    for wrong in cache[:1], cache[..., :-1], cache[:, :0], cache.half():
        with pytest.raises(ValueError, match="need q"):
            attend(q, wrong, positions, latent, SCALE)
    with pytest.raises(ValueError, match="latent=25"):
        attend(q, cache, positions, 25, SCALE)


COMPILE = """
import dataclasses, json, os, sys
os.environ.pop("TRITON_INTERPRET", None)
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from dsv3_kernels import ops
from dsv3_kernels.offline import Compiler

compiler = Compiler(arch=int(sys.argv[1]))
for batch, length in (1, 4096), (1, 1), (3, 129), (2, 163_841), (200, 77), (70_000, 16):
    q, cache = (torch.empty(batch, *s, 576, device="meta").bfloat16() for s in [(1, 128), [length]])
    positions = torch.empty(batch, 1, dtype=torch.int64, device="meta")
    compiler.compile(lambda: ops.attend_latent(q, cache, positions, 512, 0.1))
print(json.dumps([dataclasses.asdict(report) for report in compiler.reports()]))
"""


@pytest.mark.parametrize(
    "arch", [90, *(pytest.param(a, marks=pytest.mark.slow) for a in (80, 100))]
)
def test_v3_compiles_to_tensor_cores_without_spills_and_once_for_all_lengths(arch):
    done = run([sys.executable, "-c", COMPILE, str(arch)])
    assert done.returncode == 0, done.stderr
    reports = json.loads(done.stdout)
    # Split and whole, and the merge.
    assert sorted(r["name"] for r in reports) == ["attend_latent", "attend_latent", "merge_parts"]
    assert [r["faults"] for r in reports] == [[], [], []]
    if arch == 90:  # 36 for the scores, made once, and 2 for the values.
        assert [loop["mmas"] for r in reports for loop in r["loops"]] == [38, 38]
    assert all(r["tensor_core"] for r in reports if r["name"] == "attend_latent")
