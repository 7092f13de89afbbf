"""Muon on one rank, beside torch's own optimizers, and through a checkpoint."""

import copy

import pytest
import torch

from dsv3 import Trainer
from dsv3.errors import UsageError
from tests.checkpoint import runs
from tests.optim.cases import TOKENS, flat, model_for, step, trainer_for

ADAMW = "embed_tokens", "lm_head", "norm"


def newton_schulz(x):
    """By singular values, in float64."""
    u, s, vh = torch.linalg.svd(x.double(), full_matrices=False)
    s = s / s.norm(dim=-1, keepdim=True).clamp(min=1e-7)
    for _ in range(5):
        s = 3.4445 * s - 4.7750 * s**3 + 2.0315 * s**5
    return (u * s[..., None, :] @ vh).float()


def test_each_matrix_and_expert_gets_moonlights_update_and_the_rest_adamws():
    model = model_for()
    expected = {name: p.detach().clone() for name, p in model.named_parameters()}
    rest = {name: p for name, p in expected.items() if any(word in name for word in ADAMW)}
    groups = [{"params": [p], "weight_decay": 0.3 * (p.ndim > 1)} for p in rest.values()]
    adamw = torch.optim.AdamW(groups, 0.01, (0.9, 0.95))
    momenta = {name: torch.zeros_like(p) for name, p in expected.items() if name not in rest}
    trainer = Trainer(model, "muon", lr=0.01, weight_decay=0.3, clip=None)
    for _ in range(3):
        trainer.forward_backward(TOKENS)
        for name, p in model.named_parameters():
            expected[name].grad = p.grad.clone()
        trainer.step()
        adamw.step()
        for name, momentum in momenta.items():
            w = expected[name]
            update = newton_schulz(w.grad + 0.95 * momentum.mul_(0.95).add_(w.grad))
            w -= 0.01 * (0.2 * max(w.shape[-2:]) ** 0.5 * update + 0.3 * w)
    assert {w.ndim for w in momenta.values()} == {2, 3}
    torch.testing.assert_close(dict(model.named_parameters()), expected, rtol=0, atol=5e-6)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_its_update_is_torchs_to_the_rounding_of_bfloat16(dtype):
    trainer, name = trainer_for("muon", dtype=dtype), "model.layers.0.mlp.up_proj.weight"
    master = next(m for m in trainer._masters.all if m.name == name)
    start, theirs = master.values.detach().clone(), master.values.detach().clone()
    muon = torch.optim.Muon([theirs], 0.01, adjust_lr_fn="match_rms_adamw")
    for seed in range(3):
        step(trainer, seed)
        generator = torch.Generator().manual_seed(seed + sum(name.encode()))
        theirs.grad = torch.randn(theirs.shape, generator=generator)
        muon.step()
    assert (master.values - theirs).norm() < 0.04 * (theirs - start).norm()


def test_a_weight_frozen_later_rests_and_an_expert_without_tokens_only_decays():
    trainer = trainer_for("muon")
    frozen = trainer.model.model.layers[0].self_attn.o_proj.weight.requires_grad_(False)
    moe = trainer.model.model.layers[1].mlp
    moe.gate.e_score_correction_bias[2] = -9
    before, idle = frozen.clone(), moe.experts.up_proj[2].detach().clone()
    trainer.forward_backward(TOKENS)
    trainer.step()
    assert torch.equal(frozen, before)
    assert torch.equal(moe.experts.up_proj[2], idle * (1 - 0.01 * 0.1))


def test_its_state_dict_goes_on_to_the_same_bits_and_refuses_adamws():
    first, second = trainer_for("muon"), trainer_for("muon", seed=1)
    step(first, 0)
    second.load_state_dict(copy.deepcopy(first.state_dict()))
    for trainer in first, second:
        step(trainer, 1)
    ours, theirs = (flat(trainer.state_dict()) for trainer in (first, second))
    tensors = [key for key, value in ours.items() if isinstance(value, torch.Tensor)]
    assert any(key.endswith("momentum_buffer") for key in tensors)
    assert all(torch.equal(ours[key], theirs[key]) for key in tensors)
    adamw = trainer_for("default")
    for source, target in (adamw, first), (first, adamw):
        with pytest.raises(UsageError, match="another optimizer"):
            target.load_state_dict(source.state_dict())


def test_an_unknown_name_is_refused():
    with pytest.raises(UsageError, match="no optimizer 'moun'"):
        Trainer(model_for(), "moun")


def test_a_run_resumes_to_the_same_bits_and_not_with_the_other_optimizer(tmp_path):
    runs.write_tokens(tmp_path)
    flags = "--optimizer=muon", "--qk-clip=0.05", "--dtype=bfloat16"
    runs.train(tmp_path / "whole", *flags)
    out = runs.copy_at_step_2(tmp_path / "whole", tmp_path / "resumed")
    with pytest.raises(UsageError, match="--optimizer muon"):
        runs.train(out, "--resume", *flags[1:])
    assert runs.checkpoints(out) == ["step-2"]
    runs.train(out, "--resume", *flags)
    runs.assert_same_run(out, tmp_path / "whole")
    runs.train(tmp_path / "adamw", "--steps=2")
    with pytest.raises(UsageError, match="--optimizer adamw"):
        runs.train(tmp_path / "adamw", "--resume", *flags)
