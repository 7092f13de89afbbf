from math import inf, nan

import numpy as np
import pytest
import torch

from dsv3_kernels import ops, twins
from tests.kernels.helpers import DEVICE, assert_matches_twin, every_dtype, randn, tiles_of

both = pytest.mark.parametrize("module", [ops, twins], ids=["triton", "twin"])
V3 = {"top_k": 8, "n_group": 8, "topk_group": 4, "scale": 2.5}
V2 = {"top_k": 6, "n_group": 8, "topk_group": 3, "scoring": "softmax", "group_score": "max"}
ROUTERS = {
    "v3": (256, V3),
    "v2, groups of 20": (160, V2 | {"normalize": False}),
    "kimi, no power of two": (384, {"top_k": 6}),
    "3 groups": (15, {"top_k": 5, "n_group": 3, "topk_group": 2, "scoring": "softmax"}),
    "groups of one": (4, {"top_k": 2, "n_group": 4, "topk_group": 2}),
}


@every_dtype
@pytest.mark.parametrize(("experts", "options"), ROUTERS.values(), ids=ROUTERS)
def test_choices_weights_and_gradient_match_the_twin(experts, options, dtype):
    logits, bias = randn(experts, 11, dtype=dtype).T, randn(experts) / 50
    with tiles_of(90):
        assert_matches_twin(lambda m, x: m.route(x, bias, **options)[0], logits)
        chosen = ops.route(logits, bias, **options)[1]
    assert torch.equal(chosen, twins.route(logits, bias, **options)[1])


@both
@pytest.mark.parametrize(("group_score", "expected"), [("top2", [2, 3]), ("max", [0, 1])])
def test_a_worked_example(module, group_score, expected):
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.5]], device=DEVICE)
    options = {"top_k": 2, "n_group": 2, "scale": 2.0, "group_score": group_score}
    weights, chosen = module.route(scores.logit(), None, **options)
    assert chosen.tolist() == [expected]
    torch.testing.assert_close(weights, 2 * scores[:, expected] / scores[:, expected].sum())


@both
def test_dropped_groups_stay_dropped_when_all_biased_scores_are_negative(module):
    logits = randn(9, 256)
    chosen = module.route(logits, torch.full((256,), -2.0, device=DEVICE), **V3)[1]
    assert torch.equal(chosen, module.route(logits, None, **V3)[1])


@both
def test_bias_keeps_float32_beside_bfloat16_logits(module):
    logits = torch.zeros(1, 2, dtype=torch.bfloat16, device=DEVICE)
    bias = torch.tensor([7.00, 7.01], device=DEVICE)
    weights, chosen = module.route(logits, bias, top_k=1, normalize=False)
    assert (chosen.item(), weights.item(), weights.dtype) == (1, 0.5, torch.float32)


@both
def test_ties_go_to_the_lower_expert_and_group(module):
    logits = torch.zeros(2, 24, device=DEVICE)
    logits[1, 18:] = 1
    chosen = module.route(logits, None, top_k=8, n_group=4, topk_group=2)[1]
    assert chosen.tolist() == [list(range(8)), [*range(18, 24), 0, 1]]


@both
@pytest.mark.parametrize("scoring", ["sigmoid", "softmax"])
def test_nan_and_inf_keep_ids_valid_and_the_nan_shows(module, scoring):
    logits = randn(6, 160)
    logits[0], logits[1, 157], logits[2], logits[3], logits[4, ::2] = nan, nan, inf, -inf, -inf
    weights, chosen = module.route(logits, randn(160), **V2 | {"scoring": scoring})
    assert all(len(set(row)) == 6 and set(row) <= set(range(160)) for row in chosen.tolist())
    assert weights[:2].isnan().any(1).all()
    assert weights[4:].isfinite().all()


@both
def test_no_tokens(module):
    logits = randn(0, 256).requires_grad_()
    weights, chosen = module.route(logits, None, **V3)
    weights.sum().backward()
    assert (weights.shape, chosen.shape, logits.grad.shape) == ((0, 8), (0, 8), (0, 256))


@both
@pytest.mark.parametrize(
    "mistake", [{"top_k": 9}, {"n_group": 3}, {"topk_group": 2}, {"scoring": "relu"}]
)
def test_a_bad_option_is_refused_by_name(module, mistake):
    with pytest.raises(ValueError, match=next(iter(mistake))):
        module.route(randn(2, 8), None, **{"top_k": 2} | mistake)


@both
def test_an_argument_of_the_wrong_type_is_refused_by_name(module):
    good = {"logits": randn(2, 8), "bias": None, "top_k": 2}
    for name, wrong in [
        ("logits", np.zeros((2, 8))),
        ("bias", [0.0] * 8),
        ("top_k", 2.0),
        ("top_k", True),
        ("n_group", None),
        ("topk_group", None),
        ("normalize", "no"),
        ("scale", None),
        ("scale", torch.ones((), requires_grad=True)),  # The kernel would drop its gradient.
    ]:
        with pytest.raises(TypeError, match=f"^{name} must be"):
            module.route(**good | {name: wrong})
    assert module.route(**good | {"top_k": np.int64(3), "scale": 2})[1].shape == (2, 3)
    loose = {"top_k": torch.tensor(2), "scale": torch.tensor(2.5), "normalize": None}
    plain = module.route(**good, scale=2.5, normalize=False)
    torch.testing.assert_close(module.route(**good | loose), plain)
