"""`max_logits` and its twin, beside the definition in float64."""

from unittest.mock import patch

import pytest
import torch

from dsv3_kernels import ops, twins
from dsv3_kernels.flash.max_logits import max_logits_op
from tests.kernels.attention_cases import GLM, TINY, V3, documents, problem
from tests.kernels.helpers import DEVICE, assert_repeats_its_bits, poisoned, tiles_of

BF16 = torch.bfloat16
both = pytest.mark.parametrize("module", [ops, twins], ids=["kernel", "twin"])


def check(inputs, first_keys=None, module=ops, scale=None):
    found = module.max_logits(*inputs[:3], scale, first_keys)
    q, k, k_rope = (x.detach().double() for x in inputs[:3])
    plain, keys = k.shape[-1], torch.arange(k.shape[1], device=q.device)
    scores = torch.einsum("bshn,bthn->bsht", q[..., :plain], k)
    scores += torch.einsum("bshr,btr->bsht", q[..., plain:], k_rope)
    scores *= q.shape[-1] ** -0.5 if scale is None else scale
    seen = keys <= keys[len(keys) - q.shape[1] :, None, None]
    if first_keys is not None:
        seen = seen & (keys >= first_keys[:, :, None, None])
    wanted = scores.where(seen, -torch.inf).amax(-1).float()
    torch.testing.assert_close(found, wanted, rtol=1e-4, atol=1e-4)
    return found


@both
@pytest.mark.parametrize(
    ("widths", "dtype"),
    [(V3, BF16), (GLM, torch.float16), ((7, 0, 1), torch.float32), ((0, 6, 1), BF16)],
    ids=str,
)
def test_each_models_widths_and_keys_of_one_part(module, widths, dtype):
    check(problem(2, 19, 37, 3, widths, dtype), module=module)


@pytest.mark.parametrize(
    ("arch", "widths", "dtype"),
    [(80, V3, BF16), (90, V3, BF16), (100, GLM, BF16), (90, (20, 4, 1), torch.float32)],
    ids=str,
)
def test_a_gpus_tiles_on_documents_of_odd_lengths_after_a_prefix(arch, widths, dtype):
    with tiles_of(arch), poisoned():
        check(problem(1, 139, 171, 1, widths, dtype), documents([[1, 40, 1, 128, 1]])[:, -139:])


@both
def test_a_query_that_sees_no_key_gets_minus_infinity(module):
    first_keys = torch.tensor([[5] * 9, [99] * 9], dtype=torch.int32, device=DEVICE)
    found = check(problem(2, 9, 9, 2, TINY), first_keys, module)
    assert found.isneginf().sum() == 2 * (5 + 9)


@both
@pytest.mark.parametrize("scale", [0.3, -0.3, 0.0])
def test_logits_that_are_all_negative_and_scales_of_any_sign(module, scale):
    q, *keys = problem(1, 5, 7, 2, TINY)
    check([-q.abs(), *(x.abs() for x in keys)], None, module, scale)


@both
def test_no_gradient_is_recorded_and_no_query_is_needed(module):
    inputs = [x.requires_grad_() for x in problem(1, 3, 3, 2, TINY)]
    assert not check(inputs, module=module).requires_grad
    assert module.max_logits(*problem(2, 0, 0, 3, TINY)[:3]).shape == (2, 0, 3)


def test_the_twin_goes_through_blocks_of_queries():
    with patch.dict(twins.max_logits.__globals__, MOST_SCORES=2 * 2 * 23 * 4):
        check(problem(2, 17, 23, 2, TINY), documents([[9, 14], [23]])[:, -17:], twins)


def test_it_compiles_whole_and_runs_on_meta():
    q, k, k_rope, _ = problem(1, 5, 7, 2, TINY)
    arguments = q, k, k_rope, None, 0.2
    assert set(torch.library.opcheck(max_logits_op._opoverload, arguments).values()) == {"SUCCESS"}
    compiled = torch.compile(ops.max_logits, fullgraph=True, backend="aot_eager")
    assert torch.equal(compiled(q, k, k_rope), ops.max_logits(q, k, k_rope))
    for module in ops, twins:
        assert module.max_logits(*(x.to("meta") for x in arguments[:3])).shape == (1, 5, 2)


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True], ids=["one document", "packed"])
@pytest.mark.parametrize(
    ("widths", "dtype"), [(V3, BF16), (GLM, torch.float16), (V3, torch.float32)], ids=str
)
def test_long_rows_on_a_gpu_are_right_and_repeat_their_bits(widths, dtype, packed):
    first_keys = documents([[1, 700, 1, 1, 1300, 50], [2053]])[:, -1999:] if packed else None
    inputs = problem(2, 1999, 2053, 16, widths, dtype)
    with poisoned():
        check(inputs, first_keys)
        assert_repeats_its_bits(lambda: [ops.max_logits(*inputs[:3], None, first_keys)])
