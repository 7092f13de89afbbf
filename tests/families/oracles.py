"""Each family, small and random, as transformers builds and saves it."""

import json

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

SIZES = {
    "vocab_size": 264,
    "hidden_size": 64,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "kv_lora_rank": 16,
    "q_lora_rank": 24,
    "qk_nope_head_dim": 12,
    "qk_rope_head_dim": 8,
    "v_head_dim": 10,
    "max_position_embeddings": 240,
    "initializer_range": 0.15,
    "bos_token_id": 0,
    "eos_token_id": None,
}
EXPERTS = SIZES | {"moe_intermediate_size": 32, "n_routed_experts": 8, "num_experts_per_tok": 3}
EXPERTS |= {"n_group": 4, "topk_group": 2, "routed_scaling_factor": 1.7, "rms_norm_eps": 0.01}
# With 16 heads, no two keys tie at a score of 0. transformers breaks such ties in no set order.
SPARSE = EXPERTS | {"index_topk": 6, "index_n_heads": 16, "index_head_dim": 12}
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 6}
YARN |= {"rope_theta": 100.0, "mscale": 1.0, "mscale_all_dim": 1.0}
MIXED = {"mlp_layer_types": ["sparse", "dense", "sparse", "dense"]}
MISTRAL = EXPERTS | {"rope_parameters": YARN | {"llama_4_scaling_beta": 0.3}}
TOWER = {"num_hidden_layers": 1, "hidden_size": 16, "intermediate_size": 8}
TOWER |= {"num_attention_heads": 2, "patch_size": 2}

FIELDS = {
    "deepseek_v32": SPARSE | {"first_k_dense_replace": 1, "rope_parameters": YARN},
    "glm_moe_dsa": SPARSE | MIXED | {"index_topk_pattern": "FSFS"},
    # transformers reads neither of these two.
    "glm4_moe_lite": EXPERTS | {"first_k_dense_replace": 3, "scoring_func": "softmax"},
    "youtu": SIZES,
    "sarvam_mla": EXPERTS | {"q_lora_rank": None, "rope_parameters": YARN},
    "axk1": EXPERTS | {"moe_layer_freq": 2, "first_k_dense_replace": 0, "topk_method": "none"},
    "mistral4": MISTRAL,
    "mistral3": {
        "text_config": MISTRAL | {"model_type": "mistral4"},
        "vision_config": TOWER | {"model_type": "pixtral", "head_dim": 8, "image_size": 4},
    },
    "kimi_k25": {
        "text_config": EXPERTS | {"first_k_dense_replace": 1, "num_nextn_predict_layers": 0},
        "vision_config": TOWER | {"pos_emb_height": 2, "pos_emb_width": 2},
        "projection_hidden_size": 16,
        "tie_word_embeddings": False,
    },
}
# The quick suite takes those whose tensors have names of their own.
QUICK_OR_SWEEP = [
    family
    if family in ("axk1", "mistral3", "kimi_k25")
    else pytest.param(family, marks=pytest.mark.sweep)
    for family in FIELDS
]
CLASSES = {
    "mistral4": "Mistral4ForCausalLM",
    "mistral3": "AutoModelForImageTextToText",
    "kimi_k25": "AutoModelForImageTextToText",
}
TOKENS = torch.randint(12, 256, (2, 21), generator=torch.Generator().manual_seed(0))


def class_of(family):
    return getattr(transformers, CLASSES.get(family, "AutoModelForCausalLM"))


def from_config(family, fields):
    config = transformers.AutoConfig.for_model(family, **json.loads(json.dumps(fields)))
    return getattr(class_of(family), "from_config", class_of(family))(config)


def random_model(family, **changes):
    torch.manual_seed(1)
    model = from_config(family, FIELDS[family] | changes).eval()
    with torch.no_grad():
        for name, tensor in model.state_dict().items():
            if tensor.ndim == 1:
                tensor.normal_(0 if "bias" in name else 1, 0.1)
    return model


def loaded_by_transformers(family, folder):
    model, report = class_of(family).from_pretrained(folder, output_loading_info=True)
    assert not any(report.values()), report
    return model


def tensors_in(folder):
    return {n: t for path in folder.glob("*.safetensors") for n, t in load_file(path).items()}


def config_in(folder):
    return json.loads((folder / "config.json").read_text())


def write(folder, config, tensors):
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config))
    save_file({name: t.contiguous() for name, t in tensors.items()}, folder / "model.safetensors")
    return folder


def assert_same_tensors(found, expected):
    assert found.keys() == expected.keys()
    for name, tensor in expected.items():
        assert found[name].dtype == tensor.dtype, name
        assert found[name].float().equal(tensor.float()), name
