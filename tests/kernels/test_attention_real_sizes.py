"""Attention on a GPU. Only here can a race within a program or a miscompiled tile show."""

from types import SimpleNamespace

import pytest
import torch

from dsv3.backends import attention_kernel, get_backend
from dsv3.backends.eager import whole_keys
from dsv3.config import Config
from dsv3_kernels import ops, twins
from dsv3_kernels.conformance.attention import Attention
from tests.kernels.attention_cases import (
    GLM,
    LIMITS,
    TINY,
    V3,
    check,
    documents,
    error,
    gradients,
    problem,
    sized,
    with_first_keys,
)
from tests.kernels.helpers import (
    DEVICE,
    Calls,
    assert_conforms,
    assert_near,
    assert_repeats_its_bits,
    every_case,
    poisoned,
    tiles_of,
)

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16
REAL = {case.name: case for case in Attention.real()}
PACKED = [[1, 700, 1, 1, 1300, 50], [2053]]


@pytest.mark.parametrize("choice", range(3))
@pytest.mark.parametrize("packed", [False, True], ids=["one document", "packed"])
def test_every_tile_of_v3_is_right_and_repeats_its_bits(packed, choice):
    first_keys = documents(PACKED)[:, -1999:] if packed else None
    with tiles_of(0, choice), poisoned():
        check(REAL["V3, packed" if packed else "V3 after a prefix"].but(heads=4, dtype=BF16))
        inputs = problem(2, 1999, 2053, 16, V3, BF16)  # Several waves of programs.
        grad = torch.randn_like(inputs[3][:, :1999])
        assert_repeats_its_bits(lambda: gradients(ops, inputs, first_keys, grad=grad))


@pytest.mark.parametrize(
    ("widths", "dtype"),
    [(GLM, BF16), (TINY, BF16), (V3, torch.float16), (V3, torch.float32), ((70, 6, 67), BF16)],
    ids=str,
)
def test_other_widths_and_types(widths, dtype):
    check(
        sized(2, 1999, 2053, 2, widths, dtype, mask="documents", starts=REAL["V3, packed"].starts)
    )


@every_case("attention", real=True)
def test_it_conforms(operation, case):
    assert_conforms(operation, case)


@pytest.mark.parametrize("choice", range(3))
def test_left_padding_and_blocks_of_keys_that_no_query_sees(choice):
    with tiles_of(0, choice):
        check(REAL["V3, padded"].but(dtype=BF16))


def test_first_keys_need_not_rise_or_be_in_range():
    first_keys = torch.randint(-200, 2300, (2, 1999), dtype=torch.int32)
    first_keys[0, :2] = torch.tensor([-(2**31), 2**31 - 1])
    check(with_first_keys(sized(2, 1999, 2053, 2, V3, BF16), first_keys))


@pytest.mark.parametrize("dtype", [BF16, torch.float16, torch.float32], ids=str)
def test_large_scores_do_not_overflow(dtype):
    check(REAL["V3, huge scores"].but(dtype=dtype))


@pytest.mark.parametrize(("queries", "keys", "heads"), [(1, 1, 1), (3, 200, 2), (0, 5, 2)])
def test_rows_shorter_than_a_tile_launch(queries, keys, heads):
    check(sized(1, queries, keys, heads, V3, BF16))


def test_keys_past_2_to_the_31_elements():
    q, k, k_rope, v = problem(1, 64, 66_000, 128, (128, 64, 128), BF16)
    first_keys = torch.full((1, 64), 65_800, dtype=torch.int32, device=DEVICE)
    want = twins.attention(q, *(x[:, 65_800:] for x in (k, k_rope, v)))
    assert_near(ops.attention(q, k, k_rope, v, None, first_keys), want.float(), BF16)


@pytest.mark.parametrize(("tokens", "dtype"), [(512, BF16), (4096, BF16), (512, torch.float32)])
def test_auto_runs_the_attention_that_it_names(tokens, dtype):
    backend, device = get_backend("auto").on(torch.device(DEVICE)), torch.device(DEVICE)
    named = attention_kernel(backend, Config.load("deepseek-v3"), tokens, 1, dtype, device)

    def as_the_model_does(q, k, k_rope, v, scale, first_keys):
        if backend.joins_keys(q, tokens, v.shape[3]):
            k, k_rope = whole_keys(k, k_rope), k_rope[..., :0]
        return backend.attention(q, k, k_rope, v, scale)

    with Calls() as calls:
        inputs = problem(1, tokens, tokens, 2, V3, dtype)
        grad = torch.randn_like(inputs[3])
        model = SimpleNamespace(attention=as_the_model_does)
        found = gradients(model, inputs, None, 0.1, grad)
    wanted = gradients(twins, [x.double() for x in inputs], None, 0.1, grad)
    assert max(map(error, found, wanted)) <= LIMITS[dtype]
    cudnn = "_scaled_dot_product_cudnn_attention"
    for name in cudnn, f"{cudnn}_backward":
        assert (name in calls.names) == (named == "cuDNN")
    for name in "attention", "attention_query_grad", "attention_key_grad":
        assert (name in calls.names) == (named == "our kernel")
