"""A fault in one module of transformers' model is found there, and none where there is none."""

import pytest
import torch
import torch.nn.functional as F

import dsv3
from tests.comparison.conftest import TOKENS, pair_of
from tests.families import oracles
from tests.model.test_against_transformers import MODELS

pytestmark = pytest.mark.filterwarnings("ignore:.*prediction")
both_types = pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
bfloat16_in_sweeps = pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.sweep)], ids=str
)
DENSE, SPARSE = "model.layers.0", "model.layers.1"
MLP = "", ".gate_proj", ".up_proj", ".down_proj"
ATTENTION = "", ".q_a_proj", ".q_a_layernorm", ".q_b_proj", ".kv_a_proj_with_mqa"
ATTENTION += ".kv_a_layernorm", ".kv_b_proj", ".o_proj"
MODULES = [
    *("model.embed_tokens", "model.norm", "lm_head", SPARSE),
    *(f"{SPARSE}.{name}" for name in ("input_layernorm", "post_attention_layernorm")),
    *(f"{SPARSE}.self_attn{name}" for name in ATTENTION),
    *(f"{SPARSE}.mlp{name}" for name in ("", ".gate", ".experts")),
    *(f"{SPARSE}.mlp.shared_experts{name}" for name in MLP),
    *(f"{DENSE}.mlp{name}" for name in MLP),
]


def plant(model, name, change):
    """Changes a module's output. A router's is its weights."""

    def hook(_, args, out):
        if not isinstance(out, tuple):
            return change(out)
        at = int(name.endswith(".gate"))
        return *out[:at], change(out[at]), *out[at + 1 :]

    model.get_submodule(name).register_forward_hook(hook)


def in_backward_only(factor):
    def change(x):
        x = x.clone()
        x.register_hook(lambda grad: factor * grad)
        return x

    return change


def off(report, phase):
    return {check.module for check in report.checks if check.cause and check.phase == phase}


@bfloat16_in_sweeps
@pytest.mark.parametrize("name", MODULES)
def test_a_wrong_output_is_laid_to_its_module_alone(name, dtype, reference, theirs):
    factor = 1.001 if dtype == torch.float32 else 1.05
    plant(theirs.to(dtype), name, lambda x: factor * x)
    report = dsv3.compare(reference, theirs, TOKENS, backward=False)
    assert report.first == name and off(report, "forward") == {name}
    assert "times the reference's" in str(report)


@pytest.mark.sweep
@both_types
@pytest.mark.parametrize("name", MODULES)
def test_a_wrong_gradient_is_laid_to_its_module_alone(name, dtype, reference, theirs):
    plant(theirs.to(dtype), name, in_backward_only(1.001 if dtype == torch.float32 else 1.1))
    report = dsv3.compare(reference, theirs, TOKENS)
    assert report.first_forward is None
    assert report.first == report.first_backward == name and off(report, "backward") == {name}


def drop_one_row(x):
    return x.index_fill(0, torch.tensor(65), 0)


FAULTS = {
    "softmax scale": (".self_attn", lambda m: setattr(m, "scaling", 20**-0.5)),
    "future keys": (".self_attn", lambda m: setattr(m, "is_causal", False)),
    "epsilon": (".self_attn.kv_a_layernorm", lambda m: setattr(m, "variance_epsilon", 0.1)),
    "no bias": (".mlp.gate", lambda m: m.e_score_correction_bias.zero_()),
    "no groups": (".mlp.gate", lambda m: setattr(m, "topk_group", 4)),
    "one expert fewer": (".mlp.gate", lambda m: setattr(m, "top_k", 3)),
    "not normalised": (".mlp.gate", lambda m: setattr(m, "norm_topk_prob", False)),
    "experts swapped": (".mlp.experts", lambda m: m.down_proj.copy_(m.down_proj.roll(1, 0))),
    "one row dropped": (".mlp.experts", lambda m: plant(m, "", drop_one_row)),
    "NaN": (".mlp.experts", lambda m: m.down_proj[:8].fill_(torch.nan)),
    "activation": (".mlp.shared_experts", lambda m: setattr(m.act_fn, "forward", F.gelu)),
    "weight gradient": (".mlp.experts", lambda m: m.gate_up_proj.register_hook(lambda g: 2 * g)),
}


@pytest.mark.sweep
@both_types
@pytest.mark.parametrize("fault", FAULTS)
def test_faults_that_implementations_have_had(fault, dtype, reference, theirs):
    name, spoil = FAULTS[fault]
    with torch.no_grad():
        spoil(theirs.to(dtype).get_submodule(SPARSE + name))
    report = dsv3.compare(reference, theirs, TOKENS)
    assert report.first == SPARSE + name
    assert off(report, "forward") <= {SPARSE + name} or fault == "one expert fewer"


def test_two_faults_are_both_found_and_what_lies_between_only_inherits(reference, theirs):
    names = f"{DENSE}.self_attn.o_proj", "model.layers.2.mlp.experts"
    for name in names:
        plant(theirs, name, lambda x: 1.5 * x)
    report = dsv3.compare(reference, theirs, TOKENS)
    assert (report.first_forward, report.first_backward) == names
    between = next(row for row in report.by_depth() if row["depth"] == SPARSE)
    assert between["own_error"] < 1e-5 and between["error"] > 0.1


def test_a_near_tie_is_counted_and_a_clear_choice_is_a_fault(reference, theirs):
    """Experts 0 and 1 get the same scores, so the bias alone decides between them."""
    gates = [model.get_submodule(f"{SPARSE}.mlp.gate") for model in (reference, theirs)]
    for nudge, first in (1e-6, None), (1e-2, f"{SPARSE}.mlp.gate"):
        with torch.no_grad():
            for gate, bias in zip(gates, (-nudge, nudge), strict=True):
                gate.weight[1] = gate.weight[0]
                gate.e_score_correction_bias[:2] = torch.tensor([0, bias])
        report = dsv3.compare(reference, theirs, TOKENS)
        assert report.first == first
        assert first or sum(check.near_ties for check in report.checks) > 0


@both_types
@pytest.mark.parametrize("name", MODELS)
def test_no_fault_is_found_where_there_is_none(name, dtype, tmp_path):
    reference, theirs = pair_of(name, tmp_path)
    report = dsv3.compare(reference, theirs.to(dtype), TOKENS)
    assert report.first is None, str(report)
    assert len(report.checks) > 200


@pytest.mark.sweep
@both_types
@pytest.mark.parametrize("family", oracles.FIELDS)
def test_nor_in_another_family(family, dtype, tmp_path):
    theirs = oracles.random_model(family)
    theirs.save_pretrained(tmp_path)
    reference = dsv3.load_pretrained(tmp_path, backend="eager")
    report = dsv3.compare(reference, theirs.to(dtype), oracles.TOKENS)
    assert report.first is None, str(report)
    assert len(report.checks) > 200


@both_types
def test_an_indexer_that_chooses_other_keys_is_named(dtype, tmp_path):
    theirs, name = oracles.random_model("deepseek_v32"), f"{SPARSE}.self_attn.indexer"
    theirs.save_pretrained(tmp_path)
    reference = dsv3.load_pretrained(tmp_path, backend="eager")
    plant(theirs.to(dtype), name, lambda keys: torch.arange(6).expand_as(keys).type_as(keys))
    report = dsv3.compare(reference, theirs, oracles.TOKENS)
    assert report.first == name and off(report, "forward") == {name}
