"""`position_ids` and `attention_mask`: no document reads, predicts or balances with another."""

import pytest
import torch
from torch import nn

from dsv3 import Config, DeepseekV3, Trainer, generate
from dsv3.backends import AUTO_ON_GPU, get_backend
from dsv3.errors import UsageError
from dsv3.model.attention import Attention
from tests.parallel.layouts import awkward_model
from tests.training.records import alone, assert_close, documents_errors, gradient_error, packed

TOKENS = torch.arange(12).view(2, 6)


@pytest.mark.parametrize(
    "backend", ["eager", "torch", pytest.param("triton", marks=pytest.mark.slow)]
)
def test_packed_and_padded_rows_give_each_records_own_results(backend):
    assert_close(documents_errors({"backend": backend}))


@pytest.mark.parametrize("backend", ["torch", "triton", AUTO_ON_GPU])
def test_attention_keeps_to_documents_that_cross_its_blocks(backend):
    lengths = torch.tensor([70, 1, 60, 19])
    first_keys = (lengths.cumsum(0) - lengths).repeat_interleave(lengths).int()
    first_keys = torch.stack([first_keys, first_keys.clamp(max=71)])[:, 10:]
    shapes = (2, 140, 1, 24), (2, 150, 1, 16), (2, 150, 8), (2, 150, 1, 16)
    operands, slope = (
        [torch.randn(s, requires_grad=True) for s in shapes],
        torch.randn(2, 140, 1, 16),
    )
    results = []
    for name in backend, "eager":
        out = get_backend(name).attention(*operands, 0.2, first_keys)
        results.append([out, *torch.autograd.grad(out, operands, slope)])
    torch.testing.assert_close(*results, atol=1e-5, rtol=1e-4)


def test_padding_on_either_side_gives_the_logits_of_transformers(tmp_path):
    transformers = pytest.importorskip("transformers")
    from dsv3 import save_pretrained

    save_pretrained(model := awkward_model(num_nextn_predict_layers=0), tmp_path)
    theirs = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    mask = torch.tensor([[0, 0, 1, 1, 1, 1], [1, 1, 1, 1, 0, 0]])
    for given in {}, {"position_ids": (mask.cumsum(1) - 1).masked_fill(mask == 0, 1)}:
        ours = model(TOKENS, attention_mask=mask, **given)
        expected = theirs(TOKENS, attention_mask=mask, **given).logits
        assert ours.isfinite().all()
        torch.testing.assert_close(ours[mask == 1], expected[mask == 1], atol=1e-5, rtol=1e-4)
    spread = 3 * torch.arange(1, 7)[None]  # One row serves all, and the distances matter.
    expected = theirs(TOKENS, torch.ones_like(mask), position_ids=spread).logits
    torch.testing.assert_close(model(TOKENS, position_ids=spread), expected, atol=1e-5, rtol=1e-4)


def test_a_row_of_padding_alone_has_finite_logits_and_gradients():
    model = awkward_model()
    model(TOKENS, attention_mask=torch.zeros_like(TOKENS)).sum().backward()
    assert all(p.grad.isfinite().all() for p in model.parameters() if p.grad is not None)


def test_a_subclass_that_knows_nothing_of_documents_still_keeps_them_apart():
    class Plain(DeepseekV3):
        def forward(self, tokens):
            return super().forward(tokens)

    model = awkward_model()
    model.__class__ = Plain
    tokens, scored, positions = packed()
    (trainer := Trainer(model)).forward_backward(tokens, scored, position_ids=positions)
    assert gradient_error(trainer, alone()[1]) < 1e-4


@pytest.mark.parametrize(
    ("given", "message"),
    [
        ({"position_ids": torch.zeros(2, 5).long()}, r"like tokens, \[2, 6\], not \[2, 5\]"),
        ({"position_ids": torch.zeros(2, 6)}, "must be integers"),
        ({"attention_mask": torch.ones(2, 1, 6, 6)}, "like tokens"),
        ({"attention_mask": torch.tensor([[1, 1, 1, 2, 2, 2]])}, "only 0, for padding, and 1"),
        ({"attention_mask": torch.tensor([[1, 1, 0, 0, 1, 1]])}, "padding between the tokens"),
    ],
)
def test_what_cannot_be_honoured_is_refused(given, message):
    with pytest.raises(UsageError, match=message):
        awkward_model()(TOKENS, **given)


def test_padding_may_stand_between_documents():
    model, mask = awkward_model(), torch.tensor([[1, 1, 0, 0, 1, 1]])
    logits = model(TOKENS, attention_mask=mask, position_ids=torch.tensor([[0, 1, 2, 3, 0, 1]]))
    torch.testing.assert_close(logits[:, 4:], model(TOKENS[:, 4:]))


class DropsTheCore(nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x, rotary, core=None):
        return self.inner(x, rotary)


class OwnAttend(Attention):
    def attend(self, q, k, k_rope, v):
        return 2 * super().attend(q, k, k_rope, v)


@pytest.mark.parametrize("kind", [DropsTheCore, OwnAttend])
def test_an_attention_that_would_read_across_documents_is_refused(kind):
    model = awkward_model()
    layer = model.model.layers[1]
    if kind is DropsTheCore:
        layer.self_attn = kind(layer.self_attn)
    else:
        layer.self_attn.__class__ = kind
    model(TOKENS)
    with pytest.raises(UsageError, match="Layer 1 has an attention of your own"):
        model(TOKENS, position_ids=TOKENS % 3)


def test_generate_refuses_a_forward_that_sets_the_positions():
    class Restarts(DeepseekV3):
        def forward(self, tokens, **kwargs):
            return super().forward(tokens, position_ids=torch.zeros_like(tokens), **kwargs)

    with pytest.raises(UsageError, match="sets the positions"):
        generate(Restarts(Config()), TOKENS, 2)


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_a_packed_step_never_waits_on_the_host(backend):
    with torch.device("meta"):
        model = DeepseekV3(Config(num_hidden_layers=2), backend).bfloat16()
        rows, experts = torch.zeros(2, 17).long(), torch.zeros(2, 16, 1, 4).long()
    trainer = Trainer(model, qk_clip=100)
    given = {"position_ids": rows, "attention_mask": rows, "routed_experts": experts}
    trainer.forward_backward(rows, loss_fn=lambda x, _: x.sum(), auxiliary_losses=True, **given)
    assert trainer.step()["max_logits"].shape == (3, 4)
