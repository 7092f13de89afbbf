import json
import os

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from dsv3 import Config, load_pretrained
from dsv3.checkpoint.hf import writing
from dsv3.checkpoint.hf.convert import stored_specs
from dsv3.checkpoint.hf.folder import INDEX, Folder
from dsv3.errors import UsageError
from tests.checkpoint.folders import edit_json, make_fp8, our_folder, rewrite, tensors_in

EXPERT = "model.layers.1.mlp.experts.3.up_proj.weight"
SCALE = f"{EXPERT}_scale_inv"


def problems(folder):
    return [(problem.kind, problem.name) for problem in Folder(folder).problems]


@pytest.fixture
def many_files(tmp_path, monkeypatch):
    monkeypatch.setattr(writing, "MAX_FILE_BYTES", 20_000)
    return sorted(our_folder(tmp_path).glob("*.safetensors"))


def test_v3_in_fp8_has_the_published_number_of_tensors():
    specs = stored_specs(Config.load("deepseek-v3"), torch.float8_e4m3fn)
    assert len(specs) == 91_991
    assert specs["model.layers.0.self_attn.kv_a_proj_with_mqa.weight_scale_inv"].shape == (5, 56)
    assert specs["model.layers.61.eh_proj.weight"].dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("name", "tensor", "kind"),
    [
        (EXPERT, None, "missing"),
        ("model.layers.2.enorm.weight", None, "missing"),
        ("model.layers.1.mlp.gate.e_score_correction_bias", None, "missing"),
        (SCALE, None, "missing"),
        (SCALE, torch.ones(2, 2), "misshapen"),
        (EXPERT, torch.ones(20, 36, dtype=torch.bfloat16), "misshapen"),  # Cast, but not scaled.
        ("model.norm.weight", torch.ones(35), "misshapen"),
        ("model.norm.weight", torch.ones(36, dtype=torch.int8), "misshapen"),
        ("model.layers.1.mlp.experts.8.up_proj.weight", torch.ones(20, 36), "unknown"),
        ("model.layers.0.self_attn.o_proj.bias", torch.ones(36), "unknown"),
    ],
)
def test_a_wrong_tensor_is_named_and_never_loaded(tmp_path, name, tensor, kind):
    make_fp8(our_folder(tmp_path))
    tensors = tensors_in(tmp_path) | {name: tensor}
    rewrite(tmp_path, {k: v for k, v in tensors.items() if v is not None})
    assert problems(tmp_path) == [(kind, name)]
    with pytest.raises(UsageError, match=f"{kind}: {name}"):
        load_pretrained(tmp_path)


def test_half_a_download_names_files_first_and_keeps_the_prediction_module(tmp_path, many_files):
    index = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    lost = {file for name, file in index.items() if "layers.2." in name}
    for file in lost:
        (tmp_path / file).unlink()
    many_files[0].write_text("version https://git-lfs.github.com/spec/v1\n")
    os.truncate(many_files[1], many_files[1].stat().st_size - 1)
    found = problems(tmp_path)
    assert found[:2] == [("damaged file", many_files[0].name), ("cut off", many_files[1].name)]
    assert [kind for kind, _ in found].count("cut off") == 2  # The file, and its last tensor.
    assert {name for kind, name in found if kind == "missing file"} == lost
    assert ("missing", "model.layers.2.enorm.weight") in found
    with pytest.raises(UsageError, match=r"download it again(.|\n)*git lfs pull"):
        load_pretrained(tmp_path)


@pytest.mark.parametrize("file", ["../a.safetensors", "/a.safetensors", "..", "", "a\0"])
def test_an_index_cannot_lead_out_of_the_folder(tmp_path, many_files, file):
    edit_json(tmp_path / INDEX, weight_map={"lm_head.weight": file})
    with pytest.raises(UsageError, match="not the name of a file in this folder"):
        Folder(tmp_path)


def test_without_an_index_a_tensor_in_two_files_is_not_guessed(tmp_path, many_files):
    (tmp_path / INDEX).unlink()
    assert not problems(tmp_path)
    (tmp_path / "old.safetensors").write_bytes(many_files[0].read_bytes())
    assert {kind for kind, _ in problems(tmp_path)} == {"duplicate"}


def test_pickles_and_other_quantisations_are_refused(tmp_path):
    (our_folder(tmp_path) / "model.safetensors").rename(tmp_path / "pytorch_model.bin")
    with pytest.raises(UsageError, match="pickles"):
        load_pretrained(tmp_path)
    edit_json(tmp_path / "config.json", quantization_config={"quant_method": "awq"})
    with pytest.raises(UsageError, match="quantization_config names 'awq'"):
        load_pretrained(tmp_path)


def test_a_separate_head_is_not_dropped_for_a_config_that_says_tied(tmp_path):
    edit_json(our_folder(tmp_path) / "config.json", tie_word_embeddings=True)
    with pytest.raises(UsageError, match=r"lm_head\.weight differs"):
        load_pretrained(tmp_path)


def test_a_file_that_the_library_refuses_fails_the_audit(tmp_path):
    file = our_folder(tmp_path) / "model.safetensors"
    file.write_bytes(file.read_bytes().replace(b'"format":"pt"', b'"format":1234', 1))
    assert problems(tmp_path)[0] == ("damaged file", file.name)


def test_weights_are_as_readable_to_others_as_the_config(tmp_path):
    assert len({path.stat().st_mode for path in our_folder(tmp_path).iterdir()}) == 1


@pytest.fixture
def whole_file(tmp_path):
    return (our_folder(tmp_path) / "model.safetensors").read_bytes()


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.floats(0, 1, exclude_max=True), st.sampled_from(b'019"{[-x\0\xff'), st.booleans())
def test_damage_to_a_header_or_a_cut_anywhere_is_reported(tmp_path, whole_file, place, byte, cut):
    data = bytearray(whole_file)
    if cut:
        del data[int(place * len(data)) :]
    else:
        first = data.index(b'"model.')  # What comes before is metadata, which may say anything.
        at = first + int(place * (data.index(b"]}}") - first))
        data[at] = byte + (data[at] == byte)
    (tmp_path / "model.safetensors").write_bytes(data)
    assert problems(tmp_path)
