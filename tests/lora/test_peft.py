"""Adapters go to PEFT and come from it, and merging keeps their logits."""

import json
import warnings

import pytest
import torch
from safetensors.torch import load_file, save_file

from dsv3 import Config, load_pretrained, save_pretrained
from dsv3.checkpoint.adapter.merge import merge
from dsv3.checkpoint.adapter.writing import save_adapter
from dsv3.checkpoint.hf.convert import convert
from dsv3.errors import UsageError
from tests.checkpoint.folders import V2_LITE, edit_json, our_folder, tensors_in
from tests.lora.models import EVERYTHING, adapted, gap

peft = pytest.importorskip("peft")
transformers = pytest.importorskip("transformers")
pytestmark = pytest.mark.filterwarnings("ignore")
FUSED = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]


def theirs(base):
    load = transformers.AutoModelForCausalLM.from_pretrained
    return load(base, dtype=torch.float32, experts_implementation="eager")


def in_peft(base, adapter):
    """It must take every tensor of the file, and want no other."""
    with warnings.catch_warnings():
        warnings.filterwarnings("error", ".*(missing adapter keys|Unexpected keyword|no matching)")
        model = peft.PeftModel.from_pretrained(theirs(base), adapter)
    held = peft.get_peft_model_state_dict(model, save_embedding_layers=False)
    assert held.keys() == load_file(adapter / "adapter_model.safetensors").keys()
    return model


def by_peft(base, folder, **settings):
    model = peft.get_peft_model(theirs(base), peft.LoraConfig(r=4, lora_alpha=6, **settings))
    for name, p in model.named_parameters():
        if ".lora_" in name:
            p.data.normal_(std=0.1)
    model.save_pretrained(folder)
    return model.eval()


@pytest.mark.parametrize(
    "targets",
    [
        (*EVERYTHING, "eh_proj"),
        None,
        ["experts"],
        ["gate_proj", "experts.down_proj"],
        ["experts.gate_up_proj", "layers.0.self_attn.o_proj", "shared_experts.down_proj"],
    ],
)
def test_peft_loads_our_adapter(base, tmp_path, targets):
    model = adapted(load_pretrained(base), targets)
    save_adapter(model, tmp_path)
    assert gap(model, load_pretrained(base)) > 1e-2
    assert gap(model, in_peft(base, tmp_path)) < 1e-4
    again = load_pretrained(base, adapter=tmp_path)
    assert again.state_dict().keys() == model.state_dict().keys()
    assert all(torch.equal(t, model.state_dict()[n]) for n, t in again.state_dict().items())


@pytest.mark.parametrize(
    "settings",
    [
        {"target_modules": ["kv_b_proj", "o_proj"], "target_parameters": FUSED},
        {"target_modules": "all-linear"},
        {"target_modules": ["gate_proj", "up_proj", "down_proj", "lm_head"], "use_rslora": True},
        {"target_modules": r".*layers\.1\.self_attn\.(q_b|o)_proj", "lora_dropout": 0.1},
        {"target_modules": ["o_proj"], "layers_to_transform": [1]},
        {"target_modules": [], "target_parameters": FUSED[:1]},
        {
            "target_modules": ["q_a_proj", "o_proj"],
            "exclude_modules": ["layers.0.self_attn.q_a_proj"],
            "target_parameters": FUSED,
            "rank_pattern": {"o_proj": 2, "experts.down_proj": 1},
            "alpha_pattern": {"^model.layers.0.self_attn.o_proj": 11},
        },
    ],
)
def test_we_load_pefts_adapter_and_save_it_again(base, tmp_path, settings):
    reference = by_peft(base, tmp_path / "theirs", **settings)
    model = load_pretrained(base, adapter=tmp_path / "theirs")
    assert gap(model, load_pretrained(base)) > 1e-2
    assert gap(model, reference) < 1e-4
    save_adapter(model, tmp_path / "ours")
    assert gap(reference, in_peft(base, tmp_path / "ours")) < 1e-4


def test_adapter_with_a_tensor_for_each_expert_is_read(base, tmp_path):
    """As PEFT wrote them before transformers fused the experts."""
    weights, tensors = tensors_in(base), {}
    for name, weight in weights.items():
        if ".layers.1.mlp.experts." in name:
            rank, alpha = (3, 2) if "up_proj" in name else (2, 6)
            a, b = 0.1 * torch.randn(rank, weight.shape[1]), 0.1 * torch.randn(len(weight), rank)
            key = f"base_model.model.{name.removesuffix('.weight')}"
            tensors |= {f"{key}.lora_A.weight": a, f"{key}.lora_B.weight": b}
            weights[name] = weight + alpha / rank * b @ a
    save_file(tensors, tmp_path / "adapter_model.safetensors")
    settings = {"r": 2, "lora_alpha": 6, "target_modules": r".*experts\.\d+\.\w+"}
    settings |= {"rank_pattern": {"up_proj": 3}, "alpha_pattern": {"up_proj": 2}}
    (tmp_path / "adapter_config.json").write_text(json.dumps(settings))
    merge(base, tmp_path, merged := tmp_path.with_name("per-expert"))
    torch.testing.assert_close(tensors_in(merged), weights)
    assert gap(load_pretrained(base, adapter=tmp_path), load_pretrained(merged)) < 1e-4


@pytest.mark.parametrize("changes", [{}, {"tie_word_embeddings": True}, V2_LITE])
def test_merged_folder_gives_the_unmerged_logits(tmp_path, changes):
    base = our_folder(tmp_path / "base", **changes)
    targets = ["q_proj", "experts"] if changes is V2_LITE else (*EVERYTHING, "eh_proj")
    model = adapted(load_pretrained(base), targets)
    save_adapter(model, tmp_path / "adapter")
    merge(base, tmp_path / "adapter", tmp_path / "merged")
    with warnings.catch_warnings(
        action="error"
    ):  # The MTP module's copy of the head is merged too.
        merged = load_pretrained(tmp_path / "merged")
    assert gap(model, merged) < 1e-4 and gap(model, theirs(tmp_path / "merged")) < 1e-4
    assert gap(model, in_peft(base, tmp_path / "adapter")) < 1e-4
    for layer in list(merged.model.layers.values())[2:]:
        own = model.model.layers[2].eh_proj
        torch.testing.assert_close(
            layer.eh_proj.weight, own.weight + 5 / 3 * own.lora_B @ own.lora_A
        )


def test_fp8_folder_merges_into_a_finer_type(base, tmp_path):
    convert(base, fp8 := tmp_path / "fp8", torch.float8_e4m3fn)
    save_adapter(model := adapted(load_pretrained(fp8)), tmp_path / "adapter")
    merge(fp8, tmp_path / "adapter", tmp_path / "wide", torch.float32)
    assert gap(model, load_pretrained(tmp_path / "wide")) < 1e-4
    specs = merge(fp8, tmp_path / "adapter", tmp_path / "usual")
    assert specs["model.layers.0.self_attn.o_proj.weight"].dtype == torch.bfloat16
    assert "quantization_config" not in Config.load(tmp_path / "usual").extra


@pytest.fixture(scope="module")
def saved(base, tmp_path_factory):
    folder = tmp_path_factory.mktemp("adapter")
    save_adapter(adapted(load_pretrained(base), ["o_proj", "experts"]), folder)
    return folder


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"hidden_size": 40}, r"layers.0.self_attn.o_proj.lora_B.weight has the shape \[36, 3\]"),
        ({"n_routed_experts": 4}, r"experts.base_layer.lora_A.weight has the shape \[24, 36\]"),
        ({"num_hidden_layers": 3}, "it has no .*layers.2.self_attn.o_proj.lora_A.weight"),
        ({"first_k_dense_replace": 2}, r"layers.1.mlp.experts.*belongs to no linear or expert"),
    ],
)
def test_adapter_for_another_model_is_refused(saved, tmp_path, changes, cause):
    other = our_folder(tmp_path / "other", **changes)
    with pytest.raises(UsageError, match=f"adapter_model.safetensors: .*{cause}.*another model"):
        load_pretrained(other, adapter=saved)
    with pytest.raises(UsageError, match=cause):
        merge(other, saved, tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


@pytest.mark.parametrize(
    "settings",
    [
        {"use_dora": True},
        {"modules_to_save": ["norm"]},
        {"init_lora_weights": "pissa_niter_4"},
        {"peft_type": "IA3"},
        {"a_later_variants_config": {"on": 1}},
        {"target_modules": "("},
    ],
)
def test_what_we_do_not_compute_is_refused_by_name(base, tmp_path, settings):
    save_adapter(adapted(load_pretrained(base), ["o_proj"]), tmp_path)
    edit_json(tmp_path / "adapter_config.json", **settings)
    with pytest.raises(UsageError, match=f"adapter_config.json: .*{next(iter(settings))}"):
        load_pretrained(base, adapter=tmp_path)


def test_damaged_or_pickled_weights_are_refused(base, tmp_path):
    save_adapter(adapted(load_pretrained(base), ["o_proj"]), tmp_path)
    weights = tmp_path / "adapter_model.safetensors"
    weights.write_bytes(weights.read_bytes()[:-9])
    with pytest.raises(UsageError, match=r"cut off at .*lora_B"):
        load_pretrained(base, adapter=tmp_path)
    weights.rename(tmp_path / "adapter_model.bin")
    with pytest.raises(UsageError, match=r"adapter_model\.bin: it is a pickle"):
        load_pretrained(base, adapter=tmp_path)


def test_other_weights_of_the_same_shapes_are_noticed(base, tmp_path):
    by_peft(base, tmp_path / "head", target_modules=["lm_head"])
    other = our_folder(tmp_path / "other", initializer_range=0.1)
    with pytest.raises(UsageError, match=r"lm_head\.base_layer\.weight differs"):
        load_pretrained(other, adapter=tmp_path / "head")
    save_adapter(load_pretrained(base, adapter=tmp_path / "head"), tmp_path / "ours")
    with pytest.warns(UserWarning, match="holds other weights"):
        load_pretrained(other, adapter=tmp_path / "ours")


def test_adapter_and_model_are_not_taken_for_each_other(base, saved, tmp_path):
    with pytest.raises(UsageError, match=f"holds an adapter.*--model {base} --adapter"):
        load_pretrained(saved)
    with pytest.raises(UsageError, match=r"has no adapter_config\.json"):
        load_pretrained(base, adapter=base)
    model = load_pretrained(base, adapter=saved)
    with pytest.raises(UsageError, match="save_adapter"):
        save_pretrained(model, tmp_path)
    with pytest.raises(UsageError, match="it holds a model"):
        save_adapter(model, base)
