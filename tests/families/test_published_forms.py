"""Folders as the publishers write them: quantised, with tensors to spare, or with some absent."""

import pytest
import torch
from torch.testing import assert_close

import dsv3
from dsv3.checkpoint.hf.convert import convert
from dsv3.checkpoint.hf.folder import Folder
from dsv3.errors import UsageError
from tests.families.oracles import (
    TOKENS,
    assert_same_tensors,
    config_in,
    loaded_by_transformers,
    random_model,
    tensors_in,
    write,
)

FP8 = torch.float8_e4m3fn
INT4 = {"num_bits": 4, "group_size": 32, "strategy": "group", "symmetric": True, "type": "int"}


def compressed(**changes):
    groups = {"group_0": {"targets": ["Linear"], "weights": INT4 | changes}}
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "config_groups": groups,
    }


def in_int4(folder, target):
    """Kimi's folder with random INT4 experts, and the weights that they stand for."""
    config = config_in(folder)
    config["text_config"]["quantization_config"] = compressed()
    plain = {
        n.replace(".model.blocks.", ".model.layers."): t for n, t in tensors_in(folder).items()
    }
    stored = dict(plain)
    for name in [name for name in plain if ".mlp.experts." in name]:
        rows, columns = stored.pop(name).shape
        nibbles = torch.randint(16, (rows, columns))
        scales = (torch.rand(rows, columns // 32) / 20).bfloat16()
        words = sum(nibbles[:, i::8] << 4 * i for i in range(8))
        stored[f"{name}_packed"], stored[f"{name}_scale"] = words.int(), scales
        stored[f"{name}_shape"] = torch.tensor([rows, columns], dtype=torch.int32)
        plain[name] = (nibbles - 8) * scales.float()[:, torch.arange(columns) // 32]
    return write(target, config, stored), plain


def in_fp8_by_matrix(folder, target):
    """Mistral's folder with one scale for each matrix, and the weights that it stands for."""
    settings = {"quant_method": "fp8", "activation_scheme": "static", "weight_block_size": None}
    plain = tensors_in(folder)
    stored = dict(plain)
    for name in [name for name in plain if name.startswith("language") and "_proj" in name]:
        stacked = plain[name].ndim == 3
        scale = (plain[name].abs().amax((-2, -1), keepdim=stacked) / 400).bfloat16()
        stored[name], stored[f"{name}_scale_inv"] = (plain[name] / scale).to(FP8), scale
        activations = f"{name}_activation_scale".replace(".weight_", ".")
        stored[activations] = torch.rand(scale.shape[:1]).bfloat16()
        plain[name] = stored[name].float() * scale.float()
    return write(target, config_in(folder) | {"quantization_config": settings}, stored), plain


@pytest.mark.parametrize(
    ("family", "quantise"), [("kimi_k25", in_int4), ("mistral3", in_fp8_by_matrix)]
)
def test_quantised_weights_are_read_exactly_and_saved_plain(saved, tmp_path, family, quantise):
    folder, plain = quantise(saved(family)[1], tmp_path / "quantised")
    ours = dsv3.load_pretrained(folder)
    dsv3.save_pretrained(ours, tmp_path / "saved")
    convert(folder, tmp_path / "converted", torch.float32)
    for copy in tmp_path / "saved", tmp_path / "converted":
        assert_same_tensors(tensors_in(copy), plain)
        assert "quantization_config" not in (copy / "config.json").read_text()
    expected = loaded_by_transformers(family, tmp_path / "saved")(TOKENS).logits
    assert_close(ours(TOKENS), expected, atol=1e-4, rtol=0)


def test_a_box_of_an_int4_weight_may_start_inside_a_word(saved, tmp_path):
    folder, plain = in_int4(saved("kimi_k25")[1], tmp_path)
    name, box = "model.layers.1.mlp.experts.2.up_proj.weight", (slice(3, 9), slice(13, 45))
    assert Folder(folder).checked().read(name, box).equal(plain[f"language_model.{name}"][box])


def test_bad_int4_folders_are_refused_by_name(saved, tmp_path):
    folder, _ = in_int4(saved("kimi_k25")[1], tmp_path)
    config, tensors = config_in(folder), tensors_in(folder)
    name = "language_model.model.layers.1.mlp.experts.2.up_proj.weight_scale"
    write(folder, config, {n: t for n, t in tensors.items() if n != name})
    with pytest.raises(UsageError, match=f"missing: {name}"):
        dsv3.load_pretrained(folder)
    for change in {"symmetric": False}, {"num_bits": 8}, {"group_size": 0}:
        write(folder, config | {"quantization_config": compressed(**change)}, tensors)
        with pytest.raises(UsageError, match=next(iter(change))):
            dsv3.load_pretrained(folder)


def test_weights_held_in_fp8_with_one_scale_a_matrix_are_saved_as_they_came(saved, tmp_path):
    folder, _ = in_fp8_by_matrix(saved("mistral3")[1], tmp_path / "a")
    held = dsv3.load_pretrained(folder, fp8=True)
    dsv3.save_pretrained(held, tmp_path / "b")
    assert_same_tensors(tensors_in(tmp_path / "b"), tensors_in(folder))
    assert config_in(tmp_path / "b")["quantization_config"]["weight_block_size"] is None
    found, expected = held(TOKENS[:, :4]), dsv3.load_pretrained(folder)(TOKENS[:, :4])
    assert (found - expected).norm() < 0.3 * expected.norm()  # Its activations are rounded too.


def test_stacked_experts_are_quantised_in_blocks(tmp_path):
    random_model("mistral4", moe_intermediate_size=128, num_hidden_layers=1).save_pretrained(
        tmp_path / "a"
    )
    convert(tmp_path / "a", tmp_path / "b", FP8)
    dsv3.save_pretrained(dsv3.load_pretrained(tmp_path / "b", fp8=True), tmp_path / "c")
    stored = tensors_in(tmp_path / "b")
    assert stored["model.layers.0.mlp.experts.gate_up_proj_scale_inv"].shape == (8, 2, 1)
    assert_same_tensors(tensors_in(tmp_path / "c"), stored)
    before, after = (dsv3.load_pretrained(tmp_path / name).state_dict() for name in "ab")
    assert_close(after, before, atol=1e-3, rtol=2**-4)


@pytest.mark.parametrize("family", ["deepseek_v32", "kimi_k25"])
def test_only_the_published_matrices_are_quantised(saved, tmp_path, family):
    convert(saved(family)[1], tmp_path / "a", FP8)
    stored = tensors_in(tmp_path / "a")
    quantised = {name for name, tensor in stored.items() if tensor.dtype == FP8}
    indexer = {name.split(".")[-2] for name in quantised if ".indexer." in name}
    assert indexer == ({"wq_b", "wk"} if family == "deepseek_v32" else set())
    assert not any("vision" in name or "projector" in name for name in quantised)
    dsv3.save_pretrained(dsv3.load_pretrained(tmp_path / "a", fp8=True), tmp_path / "b")
    assert_same_tensors(tensors_in(tmp_path / "b"), stored)


def test_axk1_has_no_bias_and_keeps_its_unused_tensors(saved, tmp_path):
    folder = saved("axk1")[1]
    tensors = {n: t for n, t in tensors_in(folder).items() if "e_score" not in n}
    tensors["model.layers.1.post_mlp_layernorm.weight"] = torch.randn(64).bfloat16()
    tensors["model.layers.0.self_attn.rotary_emb.inv_freq"] = torch.randn(4)
    folder = write(tmp_path / "a", config_in(folder), tensors)
    expected = loaded_by_transformers("axk1", folder)(TOKENS).logits
    stated = dsv3.load_pretrained(folder, config=dsv3.Config.load(folder))
    assert_close(stated(TOKENS), expected, atol=1e-4, rtol=0)
    dsv3.save_pretrained(ours := dsv3.load_pretrained(folder), tmp_path / "b")
    assert_close(ours(TOKENS), expected, atol=1e-4, rtol=0)
    assert_same_tensors(tensors_in(tmp_path / "b"), tensors)


def test_a_wrapper_keeps_a_head_that_its_config_would_tie(saved, tmp_path):
    theirs, folder = saved("kimi_k25")
    config = {k: v for k, v in config_in(folder).items() if k != "tie_word_embeddings"}
    ours = dsv3.load_pretrained(write(tmp_path, config, tensors_in(folder)))
    assert_close(ours(TOKENS), theirs(TOKENS).logits, atol=1e-4, rtol=0)


@pytest.mark.parametrize("lacking", ["nothing", "its indexer", "a count in the config"])
def test_a_prediction_module_is_saved_as_it_came(saved, tmp_path, lacking):
    config = dsv3.Config.load(saved("glm_moe_dsa")[1]).override(["num_nextn_predict_layers=1"])
    dsv3.save_pretrained(dsv3.DeepseekV3(config, seed=0), tmp_path / "a")
    document, tensors = config_in(tmp_path / "a"), tensors_in(tmp_path / "a")
    if lacking == "its indexer":
        tensors = {n: t for n, t in tensors.items() if "layers.4.self_attn.indexer" not in n}
    elif lacking != "nothing":
        del document["num_nextn_predict_layers"]
    model = dsv3.load_pretrained(write(tmp_path / "a", document, tensors))
    dsv3.save_pretrained(model, tmp_path / "b")
    assert_same_tensors(tensors_in(tmp_path / "b"), tensors)
    if model.config.num_nextn_predict_layers:
        assert dsv3.Trainer(model).forward_backward(TOKENS)["mtp_loss"] > 0
        plain = dsv3.generate(model, TOKENS, 4)
        assert dsv3.generate(model, TOKENS, 4, speculate=True).equal(plain)


def test_a_tensor_that_the_family_does_not_have_is_still_refused(saved, tmp_path):
    folder, name = saved("kimi_k25")[1], "language_model.model.layers.0.mlp.gate_proj.bias"
    write(tmp_path, config_in(folder), tensors_in(folder) | {name: torch.zeros(3)})
    with pytest.raises(UsageError, match=f"unknown: {name}"):
        dsv3.load_pretrained(tmp_path)


def test_mistrals_tensors_load_beside_a_plain_config_that_names_no_block_size(saved, tmp_path):
    folder, plain = in_fp8_by_matrix(saved("mistral3")[1], tmp_path / "a")
    config = config_in(folder)["text_config"] | {"tie_word_embeddings": True}
    write(folder, config | {"quantization_config": {"quant_method": "fp8"}}, tensors_in(folder))
    dsv3.save_pretrained(dsv3.load_pretrained(folder), tmp_path / "b")
    assert_same_tensors(tensors_in(tmp_path / "b"), plain)
