"""The FP8 quantisers and GEMMs, against their twins and against float64."""

import inspect
from contextlib import nullcontext
from itertools import pairwise

import pytest
import torch

import dsv3_kernels
from dsv3_kernels import ops, twins
from dsv3_kernels.conformance.checking import arguments_of
from dsv3_kernels.fp8 import ops as kernels
from dsv3_kernels.target import Target, pinned
from tests.fp8.oracle import E4M3, by_tiles, numbers, same_bits
from tests.kernels.helpers import (
    DEVICE,
    Calls,
    assert_conforms,
    assert_repeats_its_bits,
    case_of,
    ends,
    every_case,
    every_dtype,
    fp8_layer,
    layer_inputs,
    poisoned,
    randn,
    tiles_of,
)

ROWS, COLUMNS, BLOCKS = (1, 128), (128, 1), (128, 128)
both_sides = pytest.mark.parametrize("side", [kernels, twins.fp8], ids=["kernel", "twin"])
SIZES = [0, 130, 0, 3, 128]  # Empty groups, a group of two tiles, and one that starts off a tile.
# On a GPU, tensor cores keep about 14 bits within a step. The interpreter sums in float32.
SUMS = 2**-22 if DEVICE == "cpu" else 2**-11

pytestmark = [pytest.mark.gpu] if DEVICE == "cuda" else []
if DEVICE == "cuda" and torch.cuda.get_device_capability() < (8, 9):
    pytest.skip("this GPU has no FP8", allow_module_level=True)


@every_case("quantize_fp8", "grouped_mm_fp8")
def test_it_conforms(operation, case):
    found = assert_conforms(operation, case)
    if operation == "quantize_fp8" and case.values not in ("nan", "inf"):
        assert same_bits(found.values(), assert_conforms(operation, case, twins).values())


@pytest.mark.gpu
@every_case("quantize_fp8", "grouped_mm_fp8", real=True)
def test_it_conforms_at_real_sizes(operation, case):
    assert_conforms(operation, case)


@every_dtype
@pytest.mark.parametrize("tiling", ["rows", "columns", "blocks"])
@pytest.mark.parametrize("scales", ["", ", powers of two"])
def test_quantisers_equal_their_twins_which_equal_torchs_cast(dtype, tiling, scales):
    case = case_of("quantize_fp8", f"{tiling}: outliers and tiny values{scales}", dtype)
    ours, twin = ([*assert_conforms("quantize_fp8", case, m).values()] for m in (ops, twins))
    assert same_bits(ours, twin)
    wanted = by_tiles(arguments_of(case, DEVICE)["x"], case.tile, case.power_of_two)
    assert same_bits((twin[0][: case.rows], twin[1]), wanted)


def test_every_bfloat16_and_its_float32_neighbours_round_as_torch_does():
    every = torch.arange(2**16, dtype=torch.int32, device=DEVICE) << 16
    x = torch.cat([every - 1, every, every + 1]).view(torch.float32)
    x = x[(x.abs() <= 448) & (x.abs() > 2**-12)]
    x = torch.nn.functional.pad(x, (0, -len(x) % 127)).view(-1, 127)
    x = torch.nn.functional.pad(x, (0, 1), value=448.0)  # So that every scale is 1.
    assert same_bits([ops.quantize_fp8(x).values], [x.cpu().to(E4M3)])
    codes = torch.arange(256).byte().view(E4M3)
    assert same_bits([twins.fp8.widen(codes)], [codes.float()])


def assert_rounded_once(got, a, b):
    """`got` is a @ b, given in float64, to half a unit of its own last place."""
    want, kind = a @ b, torch.finfo(got.dtype)
    bound = kind.eps / 2 * want.abs().clamp(min=kind.tiny) + 4 * SUMS * (a.abs() @ b.abs())
    assert ((got.double() - want).abs() <= bound).all()


def check_gemms(side, sizes, n, k, dtype, spare=5):
    """Forward, input gradient and weight gradient. No `sizes` but a number means dense."""
    offsets = None if isinstance(sizes, int) else ends(sizes)
    groups = [sizes] if offsets is None else sizes
    rows, stack = (
        sum(groups) + spare * (offsets is not None),
        () if offsets is None else (len(sizes),),
    )
    x, dy, w = (
        t * randn(*t.shape[:-1], 1).exp()
        for t in (randn(rows, k), randn(rows, n), randn(*stack, n, k))
    )
    x[sum(groups) :] = dy[sum(groups) :] = torch.nan
    spans = [slice(*span) for span in pairwise([0, *ends(groups).tolist()])]
    for a, b in (x, w), (dy, w.mT):
        a, b = side.quantize_fp8(a), side.quantize_fp8(b, BLOCKS)
        got = side.grouped_mm_fp8(a, b, offsets, out_dtype=dtype)
        a, b = numbers(a, ROWS), numbers(b, BLOCKS).view(-1, *b[0].shape[-2:])
        for span, each in zip(spans, b, strict=True):
            assert_rounded_once(got[span], a[span], each.T)
        assert not got[sum(groups) :].any()

    left, right = (side.columns(t, None, offsets, None, False) for t in (dy, x))
    got, buffer = side.weight_grad(*left, *right, offsets, rows, dtype), torch.ones_like(w)
    side.weight_grad_add(*left, *right, offsets, rows, buffer)
    left, right = numbers(left, ROWS), numbers(right, ROWS)
    for e, span in enumerate(spans):
        start = (span.start // 128 + e) * 128
        a, b = (t[:, start : start + span.stop - span.start] for t in (left, right))
        assert_rounded_once(got.view(-1, n, k)[e], a, b.T)
        one = a.new_ones(1, 1)
        a, b = torch.cat([a, one.expand(n, 1)], 1), torch.cat([b, one.expand(k, 1)], 1)
        assert_rounded_once(buffer.view(-1, n, k)[e], a, b.T)


@both_sides
@pytest.mark.parametrize(
    ("sizes", "n", "k", "dtype"),
    [
        (SIZES, 136, 130, torch.bfloat16),
        ([2, 0], 24, 300, torch.float32),
        (131, 576, 136, torch.bfloat16),  # V3's kv_a_proj_with_mqa has 576 rows.
        (1, 3, 1025, torch.float16),
        ([0, 0], 16, 16, torch.float32),
        (0, 16, 16, torch.float32),
    ],
    ids=str,
)
def test_gemms_match_float64_to_the_rounding_of_their_output(side, sizes, n, k, dtype):
    with poisoned():
        check_gemms(side, sizes, n, k, dtype)


@pytest.mark.parametrize(
    ("arch", "choice", "sizes"),
    [(89, 0, [150, 70]), (90, 0, [150, 70]), (90, 1, 130), (90, 0, [3, 9])],
)
def test_a_gpus_own_tiles_and_descriptors(arch, choice, sizes):
    with tiles_of(arch, choice):
        check_gemms(kernels, sizes, 144, 160, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize("choice", [0, 1])
@pytest.mark.parametrize(
    "sizes", [4096, [1500, 0, 77, 2519], [3, 0, 1, 9], [40, 70, 0, 9]], ids=str
)
def test_gemms_at_real_sizes(sizes, choice):
    with tiles_of(0, choice):
        check_gemms(kernels, sizes, 576 if sizes == 4096 else 2048, 7168, torch.bfloat16)


@pytest.mark.gpu
@pytest.mark.parametrize(("tokens", "choice"), [(4096, 0), (4096, 1), (300, 0), (2, 0)])
def test_the_expert_layer_repeats_its_bits(tokens, choice):
    ids, inputs = layer_inputs(tokens, 2048, 1408, 16, 4, torch.bfloat16, skip=0.05)
    with tiles_of(0, choice):
        assert_repeats_its_bits(lambda: fp8_layer(ids, inputs) + fp8_layer(ids, inputs, sunk=True))


@pytest.mark.parametrize("width", [40, 300])
@pytest.mark.parametrize("arch", [None, 90])
def test_fused_quantisers_equal_the_two_steps(width, arch):
    x, up, gain = (
        randn(*size, dtype=torch.bfloat16) for size in ((9, width), (9, width), (width,))
    )
    with tiles_of(arch) if arch else nullcontext(), poisoned():
        y, _, *rows = kernels.rms_norm(x, gain, 1e-6)
        assert torch.equal(y, ops.rms_norm(x, gain, 1e-6))
        assert same_bits(rows, twins.fp8.rows(y, True))
        y, *rows = kernels.swiglu(x, up)
        assert torch.equal(y, ops.swiglu(x, up))
        assert same_bits(rows, twins.fp8.rows(y, True))
        assert same_bits(kernels.rows_and_columns(x), twins.fp8.rows_and_columns(x))
        wide = kernels.dequantize(*rows, torch.bfloat16)
        assert torch.equal(wide.double(), numbers(rows, ROWS))


@both_sides
def test_each_op_has_a_true_schema_and_fake(side):
    x, w, offsets, factors = randn(6, 16), randn(2, 16, 16), ends([2, 4]), randn(6)
    with Calls() as seen:
        rows, blocks = side.rows(x, True), side.blocks(w, False)
        side.mm(*rows, *blocks, offsets, None, x.dtype)
        side.dequantize(*rows, x.dtype)
        side.rows_and_columns(x)
        grads = side.gated_grad(x, *side.gated(x, x, factors, True)[2:], factors, offsets)
        side.mm_pair(*grads[:2], *blocks, *blocks, offsets, x.dtype)
        columns = side.columns(*rows, offsets, None, True)
        side.weight_grad(*columns, *columns, offsets, 6, x.dtype)
        side.weight_grad_add(*columns, *columns, offsets, 6, w)
    assert len(seen.calls) == 11
    for op, args in seen.calls:
        name = op.name().rpartition("fp8_")[2]
        assert str(op._schema).partition("(")[2] == schema_of(twins.fp8, name)
        torch.library.opcheck(op, args, test_utils="test_faketensor")


def schema_of(module, name):
    return str(getattr(module, name)._opoverload._schema).partition("(")[2]


def test_leading_dimensions_and_signatures():
    x = randn(2, 3, 130)
    assert same_bits(
        [t.flatten(0, 1) for t in ops.quantize_fp8(x)], ops.quantize_fp8(x.flatten(0, 1))
    )
    assert same_bits([t[1] for t in ops.quantize_fp8(x, BLOCKS)], twins.quantize_fp8(x[1], BLOCKS))
    assert inspect.signature(dsv3_kernels.grouped_mm_fp8) == inspect.signature(twins.grouped_mm_fp8)


def test_mistakes_are_named():
    x, w = ops.quantize_fp8(randn(4, 130)), ops.quantize_fp8(randn(2, 8, 130), BLOCKS)
    for words, call in (
        ("tile must be", lambda: ops.quantize_fp8(randn(4, 4), (64, 64))),
        ("must be float32", lambda: ops.quantize_fp8(x.values)),
        ("leave out offsets", lambda: ops.quantize_fp8(randn(4, 4), offsets=ends([4]))),
        ("as quantize_fp8 gives", lambda: ops.grouped_mm_fp8(x.values, w, ends([1, 3]))),
        ("with offsets", lambda: ops.grouped_mm_fp8(x, w)),
        ("offsets must be", lambda: ops.grouped_mm_fp8(x, w, ends([4]))),
        ("w's scales", lambda: ops.grouped_mm_fp8(x, (w[0], w[1][..., :1]), ends([1, 3]))),
        ("x must be .values", lambda: ops.grouped_mm_fp8(None, w, ends([1, 3]))),
        ("one expert", lambda: ops.grouped_mm_fp8(x, [t[:0] for t in w], ends([1])[:0])),
        ("one device", lambda: ops.grouped_mm_fp8(x, w, ends([1, 3]).to("meta"))),
        ("out_dtype", lambda: ops.grouped_mm_fp8(x, w, ends([1, 3]), out_dtype="bfloat16")),
    ):
        with pytest.raises(ValueError, match=words):
            call()
    for name, call in (
        ("x", lambda: ops.quantize_fp8([1.0])),
        ("power_of_two", lambda: ops.quantize_fp8(randn(4, 4), power_of_two="no")),
        ("offsets", lambda: ops.quantize_fp8(randn(4, 4), COLUMNS, offsets=[4])),
        ("offsets", lambda: ops.grouped_mm_fp8(x, w, [1, 4])),
        ("x_scales", lambda: ops.grouped_mm_fp8((x.values, 1.0), w, ends([1, 3]))),
    ):
        with pytest.raises(TypeError, match=f"^{name} must be"):
            call()
    with pinned(Target(80)), pytest.raises(ValueError, match=r"sm_89 or later.* is sm_80"):
        ops.quantize_fp8(randn(4, 4))
