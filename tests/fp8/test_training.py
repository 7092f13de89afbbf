"""Training in FP8: on one rank, under layouts, and by the commands."""

import json
from collections import Counter

import pytest
import torch

from dsv3 import Trainer, record
from dsv3.fp8.backend import Fp8Backend
from dsv3.parallel import dispatch
from dsv3.verification.compare import compare, first_fault
from dsv3_tools.__main__ import main
from tests.fp8 import loss_curves
from tests.fp8.oracle import distance
from tests.parallel.layouts import awkward_model, check_layouts, reference_for, trainer_for
from tests.parallel.test_layouts import COVERING
from tests.ranks import on_ranks

SHALLOW = {"num_hidden_layers": 2, "first_k_dense_replace": 1, "num_nextn_predict_layers": 1}
QUICK = [
    {"ep": 2, "zero": 1, "micro": 2, "recompute": "selective"},
    {"tp": 2, "sp": True, "ep": 2, "recompute": "full", "dtype": "bfloat16"},
    {"tp": 2, "etp": 1},
    {"cp": 2, "zero": 3},
    {"pp": 2, "schedule": "zero-bubble", "split": [0, 1, 1, 0]},
]


def tokens(rows=4):
    return torch.randint(53, (rows, 9), generator=torch.Generator().manual_seed(0))


def gradients(trainer):
    trainer.forward_backward(tokens())
    return torch.cat([p.grad.flatten() for p in trainer.model.parameters()])


def test_only_the_projections_are_fp8_in_all_three_passes():
    trainer = Trainer(awkward_model(**SHALLOW), fp8=True)
    with record(trainer.model) as report:
        trainer.forward_backward(tokens())
    passes = Counter((row["name"], row["pass"]) for row in report.linears)
    for row in report.linears:
        wide = row["name"].endswith(("lm_head", "mlp.gate", "eh_proj"))
        types = {row["gemm"][side]["dtype"] for side in "ab"}
        assert types == {"float32" if wide else "float8_e4m3fn"}, row["name"]
        assert len({passes[row["name"], kind] for kind in ("forward", "dgrad", "wgrad")}) == 1


def test_weights_are_quantised_once_a_step_and_never_go_stale(monkeypatch):
    model, made = awkward_model(**SHALLOW), []
    trainer, ops = Trainer(model, lr=0.1, micro_batch_size=1, fp8=True), model.backend.fp8
    blocks = ops.blocks
    monkeypatch.setattr(ops, "blocks", lambda w, two: made.append(w) or blocks(w, two))
    weights = sum("_proj" in n and "eh_proj" not in n for n, _ in model.named_parameters())
    for step in 1, 2:
        trainer.forward_backward(tokens())
        trainer.forward_backward(tokens())
        trainer.step()
        assert len(made) == 2 * weights * step  # Each one, and its transpose.
    for _ in range(2):
        plain = torch.nn.functional.cross_entropy(model(tokens()[:, :-1]).mT, tokens()[:, 1:])
        assert trainer.evaluate(tokens())["loss"].item() == pytest.approx(plain.item(), rel=1e-5)
        model.load_state_dict({name: 2 * t for name, t in model.state_dict().items()})
    Trainer(model)
    assert not any(isinstance(getattr(m, "backend", None), Fp8Backend) for m in model.modules())


def test_the_kernels_give_the_twins_gradients():
    pytest.importorskip("triton")
    if torch.cuda.is_available():
        pytest.skip("needs the interpreter")
    fields = SHALLOW | {"num_nextn_predict_layers": 0}
    ours, twins, wide = (
        gradients(Trainer(awkward_model(backend, **fields), fp8=fp8))
        for backend, fp8 in (("triton", True), ("torch", True), ("torch", False))
    )
    assert distance(ours, twins) < 0.01 < distance(wide, twins) < 0.3


def test_a_parametrised_or_changed_weight_is_not_read_from_an_old_copy():
    model = awkward_model(**SHALLOW)
    block, trainer = model.model.layers["0"], Trainer(model, fp8=True)
    torch.nn.utils.parametrize.register_parametrization(
        block.mlp.down_proj, "weight", torch.nn.ReLU()
    )
    with torch.no_grad():
        for _ in range(2):
            plain = torch.nn.functional.cross_entropy(model(tokens()[:, :-1]).mT, tokens()[:, 1:])
            torch.testing.assert_close(trainer.evaluate(tokens())["loss"], plain)
            block.mlp.up_proj.weight.mul_(3)


def test_a_replaced_norm_does_not_trouble_a_trainer():
    model = awkward_model(**SHALLOW)
    expected = Trainer(model).evaluate(tokens())
    model.model.layers["0"].input_layernorm = torch.nn.RMSNorm(32, 1e-6)
    torch.testing.assert_close(Trainer(model).evaluate(tokens()), expected)


def test_verify_catches_gradients_a_quarter_too_large():
    trainer, batch, fields = trainer_for(in_fp8([{}], **SHALLOW)[0])
    experts = trainer.model.model.layers["1"].mlp.experts
    experts.register_forward_hook(lambda _, args, out: out + 0.25 * (out - out.detach()))
    assert ".mlp." in first_fault(compare(trainer, reference_for(1, batch, fields, True))).name


def in_fp8(cases, **fields):
    return [case | {"fp8": True, "model": case.get("model", {}) | fields} for case in cases]


def layouts_and_a_fault(cases):
    """Then the first layout again, with each token's scales doubled on their way."""
    results, arrive = check_layouts(cases, 2), dispatch.from_bytes
    dispatch.from_bytes = lambda on, codes, scales, dtype: arrive(on, codes, 2 * scales, dtype)
    trainer, batch, fields = trainer_for(cases[0])
    fault = first_fault(compare(trainer, reference_for(2, batch, fields, True)))
    return results, fault and fault.name


def test_layouts_match_one_rank_and_a_wrong_scale_does_not():
    results, fault = on_ranks(2, layouts_and_a_fault, in_fp8(QUICK, **SHALLOW))[0]
    print(results)
    assert [failed for failed, _ in results] == [[]] * len(QUICK)
    assert fault == "model.layers.1.mlp"


@pytest.mark.slow
@pytest.mark.parametrize("ranks", [2, 4])
def test_every_kind_of_layout_matches_one_rank(ranks):
    results = on_ranks(ranks, check_layouts, in_fp8(COVERING[ranks]), 2, timeout=3400)[0]
    print([f"{error:.0e}" for _, error in results])
    assert [failed for failed, _ in results] == [[]] * len(results)


@pytest.mark.slow
def test_compiled_blocks_match_one_rank():
    cases = in_fp8([{"ep": 2, "compile": True, "recompute": "selective"}], **SHALLOW)
    assert on_ranks(2, check_layouts, cases, 2, timeout=3400)[0][0][0] == []


def test_train_and_verify_take_the_flag(tmp_path, capsys):
    small = ["--set", "num_hidden_layers=2", "--batch-size", "2", "--seq-len", "8", "--json"]
    losses = []
    for more in [], ["--fp8"]:
        assert main(["train", *small, *more, "--steps", "1", "--out", f"{tmp_path}/{more}"]) == 0
        losses.append(json.loads(capsys.readouterr().out)["loss"])
    assert 0 < abs(losses[0] - losses[1]) < 0.05
    assert main(["verify", *small, "--fp8"]) == 0
    assert "with FP8" in capsys.readouterr().err


@pytest.mark.slow
def test_the_held_out_loss_is_within_a_hundredth_of_bfloat16s(tmp_path):
    finals = [
        [curve[loss_curves.STEPS] for curve in pair] for pair in loss_curves.compare(tmp_path)
    ]
    print(finals)
    wide, narrow = map(sum, zip(*finals, strict=True))
    assert narrow != wide and narrow == pytest.approx(wide, rel=0.01)
