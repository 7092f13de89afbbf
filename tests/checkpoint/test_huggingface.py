import errno
import json
import os
import shutil
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM

from dsv3 import Config, DeepseekV3, load_pretrained, save_pretrained
from dsv3.checkpoint.hf import writing
from dsv3.checkpoint.hf.pretrained import load_weights
from dsv3.data.tokenizer import ByteTokenizer, folder_tokenizer
from dsv3.errors import UsageError
from tests.checkpoint.folders import (
    SMALL,
    V2_LITE,
    differing,
    edit_json,
    fuse,
    make_fp8,
    our_folder,
    random_model,
    rewrite,
    tensors_in,
)

TOKENS = torch.arange(24).view(2, 12) * 7 % 67
BIAS = "model.layers.1.mlp.gate.e_score_correction_bias"
YARN = {"factor": 4, "original_max_position_embeddings": 8, "mscale": 1, "mscale_all_dim": 0.7}


def resaved(folder, **options):
    save_pretrained(load_pretrained(folder, **options), folder.parent / "again")
    return tensors_in(folder.parent / "again")


@pytest.mark.filterwarnings("ignore:.*prediction module")
@pytest.mark.parametrize(
    ("changes", "form"),
    [
        ({"rope_scaling": YARN}, {"max_shard_size": "20KB"}),
        (V2_LITE, {"save_original_format": False}),
        ({"tie_word_embeddings": True, "n_shared_experts": 0, "rope_interleave": False}, {}),
    ],
    ids=["v3-many-files", "v2-fused", "tied-unshared"],
)
def test_a_folder_goes_to_transformers_and_comes_back(tmp_path, changes, form):
    ours = random_model(**changes)
    save_pretrained(ours, tmp_path / "ours")
    theirs, info = AutoModelForCausalLM.from_pretrained(tmp_path / "ours", output_loading_info=True)
    assert not info["missing_keys"]
    assert all(name.startswith("model.layers.2.") for name in info["unexpected_keys"])
    torch.testing.assert_close(theirs(TOKENS).logits, ours(TOKENS), atol=1e-4, rtol=1e-4)
    theirs.save_pretrained(tmp_path / "theirs", **form)
    back = load_pretrained(tmp_path / "theirs", backend="eager")
    assert back.config == replace(ours.config, num_nextn_predict_layers=0)
    assert torch.equal(back(TOKENS), ours(TOKENS))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_load_then_save_gives_back_every_bit(tmp_path, dtype, monkeypatch):
    folder = our_folder(tmp_path / "a", dtype)
    tensors = tensors_in(folder) | {BIAS: 7 + 0.01 * torch.arange(8)}
    rewrite(folder, tensors)
    monkeypatch.setattr(writing, "MAX_FILE_BYTES", 20_000)
    assert not differing(resaved(folder, dtype=dtype), tensors)
    index = json.loads((tmp_path / "again" / "model.safetensors.index.json").read_text())
    assert index["weight_map"].keys() == tensors.keys()
    assert index["metadata"]["total_size"] == sum(tensor.nbytes for tensor in tensors.values())


@pytest.mark.filterwarnings("ignore:.*prediction module")
def test_float32_routers_in_a_bfloat16_folder_are_not_rounded(tmp_path):
    theirs = AutoModelForCausalLM.from_pretrained(our_folder(tmp_path / "a"), dtype=torch.bfloat16)
    theirs.save_pretrained(tmp_path / "b")
    tensors = tensors_in(tmp_path / "b")
    assert tensors["model.layers.1.mlp.gate.weight"].dtype == torch.float32
    assert not differing(resaved(tmp_path / "b", dtype=torch.bfloat16), tensors)
    model = load_pretrained(tmp_path / "b", dtype=torch.bfloat16)
    assert model(TOKENS).isfinite().all()
    commands = DeepseekV3(model.config).bfloat16()
    load_weights(commands, tmp_path / "b")
    assert not differing(commands.state_dict(), model.state_dict())


def test_the_prediction_module_is_saved_with_its_copies(tmp_path):
    tensors = tensors_in(our_folder(tmp_path))
    for copy, original in ("embed_tokens", "model.embed_tokens"), ("shared_head.head", "lm_head"):
        assert torch.equal(tensors[f"model.layers.2.{copy}.weight"], tensors[f"{original}.weight"])
    tensors["model.layers.2.embed_tokens.weight"] += 1
    rewrite(tmp_path, tensors)
    with pytest.warns(UserWarning, match="layers.2.embed_tokens.weight differs"):
        load_pretrained(tmp_path)


def test_an_absent_prediction_module_is_dropped_aloud(tmp_path):
    tensors = tensors_in(our_folder(tmp_path))
    rewrite(tmp_path, {k: v for k, v in tensors.items() if "layers.2." not in k})
    with pytest.warns(UserWarning, match="hold 0 multi-token prediction"):
        assert load_pretrained(tmp_path).config.num_nextn_predict_layers == 0
    with pytest.raises(UsageError, match=r"layers\.2\.(.|\n)*num_nextn_predict_layers=0"):
        load_weights(random_model(), tmp_path)


@pytest.mark.parametrize("fused", [False, True])
def test_each_fp8_value_gets_the_scale_of_its_own_block(tmp_path, fused):
    folder = our_folder(tmp_path / "a")
    meant = make_fp8(folder, fused=fused)
    with torch.device("meta"):  # Shows a tensor that is made without a device.
        model = load_pretrained(folder)
        save_pretrained(model, tmp_path / "b")
    saved = tensors_in(tmp_path / "b")
    assert not differing(fuse(saved) if fused else saved, meant)
    assert "quantization_config" not in (tmp_path / "b" / "config.json").read_text()


def test_fp8_is_dequantised_even_if_the_config_does_not_mention_it(tmp_path):
    folder = our_folder(tmp_path / "a", kv_lora_rank=512, qk_rope_head_dim=64)
    meant = make_fp8(folder, block=(128, 128))
    edit_json(folder / "config.json", quantization_config=None)
    scales = tensors_in(folder)["model.layers.0.self_attn.kv_a_proj_with_mqa.weight_scale_inv"]
    assert scales.shape == (5, 1)
    assert not differing(resaved(folder), meant)


def test_fewer_layers_keep_their_own_prediction_module(tmp_path):
    tensors = tensors_in(our_folder(tmp_path, num_hidden_layers=3))
    state = load_pretrained(tmp_path, config=SMALL).state_dict()
    for ours, theirs in (1, 1), (2, 3):
        name = "model.layers.{}.self_attn.o_proj.weight"
        assert torch.equal(state[name.format(ours)], tensors[name.format(theirs)])


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"num_hidden_layers": 3, "num_nextn_predict_layers": 0}, "num_hidden_layers=2"),
        ({"n_routed_experts": 4}, "n_routed_experts=8"),
        ({"tie_word_embeddings": True}, "would discard"),
    ],
)
def test_a_config_that_the_weights_do_not_fit_is_refused(tmp_path, changes, cause):
    with pytest.raises(UsageError, match=cause):
        load_pretrained(our_folder(tmp_path), config=replace(SMALL, **changes))


def test_companions_and_unknown_fields_outlive_the_source(tmp_path):
    source, target = our_folder(tmp_path / "a"), tmp_path / "b"
    files = {"generation_config.json": "{}", "tiktoken.model": "x", "chat_template.jinja": "y"}
    for name, text in (files | {"notes.txt": ""}).items():
        (source / name).write_text(text)
    edit_json(source / "config.json", lab="ours", auto_map={"AutoConfig": "absent.Config"})
    model = load_pretrained(source)
    shutil.rmtree(source)
    save_pretrained(model, target, dtype=torch.bfloat16)
    assert {p.name for p in target.iterdir()} == {"config.json", "model.safetensors", *files}
    extra = Config.load(target).extra
    assert (extra["lab"], extra["torch_dtype"], "auto_map" in extra) == ("ours", "bfloat16", False)
    save_pretrained(model, target, tokenizer=ByteTokenizer())
    assert folder_tokenizer(target).name == "bytes"
    assert not (target / "chat_template.jinja").exists()


def test_saving_over_a_model_leaves_none_of_its_weights_and_all_else(tmp_path, monkeypatch):
    (our_folder(tmp_path) / "notes.txt").write_text("mine")
    model = random_model()
    for limit in (20_000, 30_000, 10**9):
        monkeypatch.setattr(writing, "MAX_FILE_BYTES", limit)
        save_pretrained(model, tmp_path)
        assert not differing(load_pretrained(tmp_path).state_dict(), model.state_dict())
    assert {p.name for p in tmp_path.iterdir()} == {"config.json", "model.safetensors", "notes.txt"}


def test_a_full_disk_leaves_the_earlier_model_whole(tmp_path, monkeypatch):
    def full(_):
        raise OSError(errno.ENOSPC, "No space left on device")

    before = {path: path.read_bytes() for path in our_folder(tmp_path).iterdir()}
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space left"):
        save_pretrained(random_model(), tmp_path)
    assert {path: path.read_bytes() for path in tmp_path.iterdir()} == before


def test_a_model_that_left_its_config_behind_is_not_saved(tmp_path):
    model = random_model()
    del model.model.layers["2"]
    with pytest.raises(UsageError, match=r"layers\.2\..* is absent"):
        save_pretrained(model, tmp_path)
    assert not list(tmp_path.iterdir())


def test_mathematics_that_transformers_lacks_is_saved_with_a_warning(tmp_path):
    with pytest.warns(UserWarning, match="No class of transformers"):
        our_folder(tmp_path, scoring_func="softmax")
    assert load_pretrained(tmp_path).config == replace(SMALL, scoring_func="softmax")
