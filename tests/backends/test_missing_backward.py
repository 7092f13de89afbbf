"""A kernel without a backward is a newcomer's likeliest mistake, and raises no error by itself."""

import pytest
import torch

import dsv3
from dsv3_kernels import twins

CONFIG = dsv3.Config.load("tiny").override(["num_hidden_layers=2", "num_nextn_predict_layers=0"])
TOKENS = torch.randint(256, (2, 9), generator=torch.Generator().manual_seed(0))


class NoWeightGradient(dsv3.TorchBackend):
    def grouped_mm(self, x, w, offsets):
        return twins.grouped_mm(x, w.detach(), offsets)


class ForwardOnly(dsv3.TorchBackend):
    def attention(self, *args):
        return super().attention(*args).detach()


@pytest.mark.parametrize(
    ("backend", "module"), [(NoWeightGradient, "mlp.experts"), (ForwardOnly, "self_attn")]
)
def test_compare_names_it_and_training_warns(backend, module):
    reference, other = (dsv3.DeepseekV3(CONFIG, kind, seed=0) for kind in ("eager", backend))
    assert dsv3.compare(reference, other, TOKENS).first == f"model.layers.1.{module}"
    (trainer := dsv3.Trainer(other)).forward_backward(TOKENS)
    with pytest.warns(UserWarning, match="is all zero. If your .* has no backward"):
        trainer.step()
