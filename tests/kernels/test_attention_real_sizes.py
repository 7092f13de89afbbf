"""Attention on a GPU. Only here can a race within a program or a miscompiled tile show."""

import pytest
import torch

from dsv3.backends import attention_kernel, get_backend
from dsv3.config import Config
from dsv3_kernels import ops, twins
from tests.kernels.attention_cases import GLM, TINY, V3, check, documents, gradients, problem
from tests.kernels.helpers import (
    DEVICE,
    Calls,
    assert_near,
    assert_repeats_its_bits,
    poisoned,
    tiles_of,
)

pytestmark = pytest.mark.gpu
BF16 = torch.bfloat16
PACKED = [[1, 700, 1, 1, 1300, 50], [2053]]


@pytest.mark.parametrize("choice", range(3))
@pytest.mark.parametrize("packed", [False, True], ids=["one document", "packed"])
def test_every_tile_of_v3_is_right_and_repeats_its_bits(packed, choice):
    first_keys = documents(PACKED)[:, -1999:] if packed else None
    with tiles_of(0, choice), poisoned():
        check(problem(2, 1999, 2053, 4, V3, BF16), first_keys)
        inputs = problem(2, 1999, 2053, 16, V3, BF16)  # Several waves of programs.
        grad = torch.randn_like(inputs[3][:, :1999])
        assert_repeats_its_bits(lambda: gradients(ops, inputs, first_keys, grad=grad))


@pytest.mark.parametrize(
    ("widths", "dtype"),
    [(GLM, BF16), (TINY, BF16), (V3, torch.float16), (V3, torch.float32), ((70, 6, 67), BF16)],
    ids=str,
)
def test_other_widths_and_types(widths, dtype):
    with poisoned():
        check(problem(2, 1999, 2053, 2, widths, dtype), documents(PACKED)[:, -1999:])


@pytest.mark.parametrize(("queries", "keys", "heads"), [(1, 1, 1), (3, 200, 2), (0, 5, 2)])
def test_rows_shorter_than_a_tile_launch(queries, keys, heads):
    check(problem(1, queries, keys, heads, V3, BF16))


def test_keys_past_2_to_the_31_elements():
    q, k, k_rope, v = problem(1, 64, 66_000, 128, (128, 64, 128), BF16)
    first_keys = torch.full((1, 64), 65_800, dtype=torch.int32, device=DEVICE)
    want = twins.attention(q, *(x[:, 65_800:] for x in (k, k_rope, v)))
    assert_near(ops.attention(q, k, k_rope, v, None, first_keys), want.float(), BF16)


@pytest.mark.parametrize("tokens", [512, 4096])
def test_auto_runs_the_attention_that_it_names(tokens):
    backend, device = get_backend("auto").on(torch.device(DEVICE)), torch.device(DEVICE)
    named = attention_kernel(backend, Config.load("deepseek-v3"), tokens, 1, BF16, device)
    q, k, k_rope, v = (x.requires_grad_() for x in problem(1, tokens, tokens, 2, V3, BF16))
    if named == "cuDNN":
        k, k_rope = torch.cat([k, k_rope[:, :, None].expand(-1, -1, 2, -1)], -1), k_rope[..., :0]
    with Calls() as calls:
        out = backend.attention(q, k, k_rope, v, 0.1)
    assert (
        "_scaled_dot_product_cudnn_attention" if named == "cuDNN" else "attention"
    ) in calls.names
    assert_near(out, twins.attention(q, k, k_rope, v, 0.1).float(), BF16)
