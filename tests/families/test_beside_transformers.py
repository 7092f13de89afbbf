"""Every family computes, generates, saves and adapts as its class in transformers does."""

from itertools import product

import peft
import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import dsv3
from dsv3.checkpoint.adapter.merge import merge
from tests.families.oracles import (
    FIELDS,
    QUICK_OR_SWEEP,
    TOKENS,
    assert_same_tensors,
    config_in,
    loaded_by_transformers,
    tensors_in,
)

RANDOM = torch.randn(2, 264, 21, generator=torch.Generator().manual_seed(2)).mT


def gradients_of(theirs):
    """By our names. transformers gives the indexers and the vision tower none."""
    found = {}
    for name, weight in theirs.named_parameters():
        name = name.replace("language_model.", "").replace("mlp.post_mlp", "post_mlp")
        if weight.grad is not None and name.endswith("gate_up_proj"):
            halves = name.replace("gate_up", "gate"), name.replace("gate_up", "up")
            found |= dict(zip(halves, weight.grad.chunk(2, 1), strict=True))
        elif weight.grad is not None:
            found[name] = weight.grad
    return found


def backward(logits, upstream):
    root = F.cross_entropy(logits.mT, TOKENS.roll(-1, 1)) if upstream is None else logits
    root.backward(upstream)


@pytest.mark.parametrize(
    ("family", "backend"),
    [
        *product(FIELDS, ["eager", "torch"]),
        pytest.param("mistral4", "triton", marks=pytest.mark.sweep),  # Groups without a bias.
    ],
)
@pytest.mark.parametrize("upstream", [None, RANDOM], ids=["loss", "random"])
def test_logits_and_every_gradient_match(saved, family, backend, upstream):
    theirs, folder = saved(family)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    ours = dsv3.load_pretrained(folder, backend=backend, device=device)
    theirs.zero_grad()
    expected, logits = theirs(TOKENS).logits, ours(TOKENS.to(device)).cpu()
    assert_close(logits, expected, atol=1e-4, rtol=0)
    backward(expected, upstream)
    backward(logits, upstream)
    gradients = {n: p.grad.cpu() for n, p in ours.named_parameters() if ".indexer." not in n}
    wanted = gradients_of(theirs)
    assert gradients.keys() == wanted.keys()
    for name, gradient in gradients.items():
        error = (gradient - wanted[name]).abs().max()
        assert error < 1e-4 * wanted[name].abs().max(), name
        assert error < 2e-4 or upstream is not None, name  # Those gradients are in the hundreds.


@pytest.mark.parametrize("family", FIELDS)
def test_greedy_tokens_match(saved, family):
    theirs, folder = saved(family)
    prompts = TOKENS[:, :8]
    expected = theirs.generate(prompts, max_new_tokens=8, do_sample=False)
    assert dsv3.generate(dsv3.load_pretrained(folder), prompts, 8).equal(expected)


@pytest.mark.parametrize("family", FIELDS)
def test_a_save_has_the_same_type_and_tensors_and_transformers_loads_it(saved, family, tmp_path):
    theirs, folder = saved(family)
    dsv3.save_pretrained(dsv3.load_pretrained(folder), tmp_path)
    assert config_in(tmp_path)["model_type"] == family
    assert config_in(tmp_path)["architectures"] == config_in(folder)["architectures"]
    assert dsv3.Config.load(tmp_path) == dsv3.Config.load(folder)
    assert_same_tensors(tensors_in(tmp_path), tensors_in(folder))
    assert loaded_by_transformers(family, tmp_path)(TOKENS).logits.equal(theirs(TOKENS).logits)


@pytest.mark.parametrize("family", ["axk1", "mistral4", "mistral3", "kimi_k25"])
def test_the_names_that_transformers_uses_inside_load_too(saved, family, tmp_path):
    theirs, _ = saved(family)
    theirs.save_pretrained(tmp_path / "a", save_original_format=False)
    ours, expected = dsv3.load_pretrained(tmp_path / "a"), theirs(TOKENS).logits
    assert_close(ours(TOKENS), expected, atol=1e-4, rtol=0)
    dsv3.save_pretrained(ours, tmp_path / "b")
    assert loaded_by_transformers(family, tmp_path / "b")(TOKENS).logits.equal(expected)


def test_mistrals_query_scale_follows_given_positions(saved):
    theirs, folder = saved("mistral4")
    ours, positions = dsv3.load_pretrained(folder), torch.arange(30, 51)[None]
    expected = theirs(TOKENS, position_ids=positions).logits
    assert_close(ours(TOKENS, position_ids=positions), expected, atol=1e-4, rtol=0)


@pytest.mark.parametrize("family", QUICK_OR_SWEEP)
def test_an_adapter_goes_to_peft_and_back_and_merges(saved, family, tmp_path):
    _, folder = saved(family)
    targets = "kv_b_proj,o_proj," + ("up_proj" if family == "youtu" else "experts")
    ours = dsv3.load_pretrained(folder, lora=dsv3.Lora(2, targets=targets))
    for weight in filter(lambda weight: weight.requires_grad, ours.parameters()):
        weight.data.normal_(0, 0.05)
    expected = ours(TOKENS)
    dsv3.save_adapter(ours, tmp_path / "ours")
    theirs = peft.PeftModel.from_pretrained(
        loaded_by_transformers(family, folder), tmp_path / "ours"
    )
    assert_close(theirs(TOKENS).logits, expected, atol=1e-4, rtol=0)
    theirs.save_pretrained(tmp_path / "theirs")
    again = dsv3.load_pretrained(folder, adapter=tmp_path / "theirs")
    assert_close(again(TOKENS), expected, atol=1e-5, rtol=0)
    merge(folder, tmp_path / "ours", tmp_path / "merged")
    merged = loaded_by_transformers(family, tmp_path / "merged")
    assert_close(merged(TOKENS).logits, expected, atol=1e-4, rtol=0)
