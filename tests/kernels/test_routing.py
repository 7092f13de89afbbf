import numpy as np
import pytest
import torch

from dsv3_kernels import ops, twins
from tests.kernels.helpers import DEVICE, assert_conforms, every_case, randn, tiles_of

both = pytest.mark.parametrize("module", [ops, twins], ids=["triton", "twin"])


@every_case("route")
def test_it_conforms(operation, case):
    with tiles_of(90):
        assert_conforms(operation, case)


@both
@pytest.mark.parametrize(("group_score", "expected"), [("top2", [2, 3]), ("max", [0, 1])])
def test_a_worked_example(module, group_score, expected):
    scores = torch.tensor([[0.9, 0.1, 0.6, 0.5]], device=DEVICE)
    options = {"top_k": 2, "n_group": 2, "scale": 2.0, "group_score": group_score}
    weights, chosen = module.route(scores.logit(), None, **options)
    assert chosen.tolist() == [expected]
    torch.testing.assert_close(weights, 2 * scores[:, expected] / scores[:, expected].sum())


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
