"""What each family's config.json means, what it refuses, and how it is written."""

import json
from dataclasses import replace

import pytest
import torch
import transformers

from dsv3 import Config, DeepseekV3
from dsv3.config.families import AS_IN_V3
from dsv3.errors import UsageError
from dsv3.planning.memory import count_parameters, meta_model
from tests.families.oracles import FIELDS, from_config

FLAT = [family for family in FIELDS if "text_config" not in FIELDS[family]]
SMALL = {"index_topk": 8, "index_n_heads": 2, "index_head_dim": 16}


def read(family, **fields):
    return Config.from_dict({"model_type": family} | fields)


def read_back(config):
    return Config.from_dict(json.loads(json.dumps(config.to_dict())))


@pytest.mark.parametrize("family", [*FLAT, "kimi_k25"])
def test_the_defaults_and_the_parameter_count_are_those_of_transformers(family):
    with torch.device("meta"):
        theirs = from_config(family, {})
    ours = read(family)
    assert ours == Config.from_dict(theirs.config.to_dict()) == read_back(ours)
    assert ours.to_dict()["model_type"] == family
    text = [p for n, p in theirs.named_parameters() if "vision" not in n and "projector" not in n]
    assert count_parameters(meta_model(ours))["total_parameters"] == sum(p.numel() for p in text)


@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({}, "FFFFFFFF"),
        ({"index_topk_freq": 4, "index_skip_topk_offset": 3}, "FFFSSSFS"),
        ({"index_topk_freq": 2}, "FFSFSFSF"),
        ({"index_topk_freq": 2, "index_topk_pattern": "FSSSSSSF"}, "FSSSSSSF"),
        ({"index_topk_pattern": "FSSSSSSF", "indexer_types": ["full"] * 8}, "FFFFFFFF"),
    ],
)
def test_shared_indexers_by_list_pattern_or_frequency(fields, expected):
    config = read("glm_moe_dsa", num_hidden_layers=8, **fields)
    for layers in 8, 3:
        config = config.override([f"num_hidden_layers={layers}"])
        theirs = transformers.AutoConfig.for_model(**config.to_dict())
        assert "".join(kind[0].upper() for kind in theirs.indexer_types) == expected[:layers]
        assert [config.has_indexer(i) for i in range(layers)] == [
            c == "F" for c in expected[:layers]
        ]
        assert read_back(config) == config


@pytest.mark.parametrize(
    ("family", "fields", "cause"),
    [
        ("deepseek_v32", {"q_lora_rank": None}, "q_lora_rank"),
        ("deepseek_v32", {"index_topk": None}, "index_topk"),
        ("deepseek_v32", {"index_head_dim": 32}, "index_head_dim=32.*qk_rope_head_dim=64"),
        ("deepseek_v32", {"layer_types": ["sliding_attention"]}, "layer_types"),
        ("glm_moe_dsa", {"indexer_types": ["shared"] * 78}, "indexer_types must start with full"),
        ("glm_moe_dsa", {"indexer_types": ["full"]}, "indexer_types has 1 entries"),
        ("glm_moe_dsa", {"index_topk_pattern": "FX"}, "index_topk_pattern"),
        ("glm_moe_dsa", {"index_topk_freq": "4"}, "index_topk_freq"),
        ("glm4_moe_lite", {"mlp_layer_types": ["moe"] * 47}, "mlp_layer_types may hold only"),
        ("axk1", {"q_lora_rank": None}, "q_lora_rank"),
        ("axk1", {"moe_layer_freq": 0}, "moe_layer_freq"),
        ("mistral4", {"partial_rotary_factor": 0.25}, "partial_rotary_factor"),
        ("mistral3", {"text_config": {"model_type": "mistral"}}, "'mistral' in text_config"),
        ("kimi_k25", {"text_config": {"attention_bias": True}}, "attention_bias"),
        *((family, {"attention_bias": True}, "attention_bias") for family in FLAT),
        *((family, {"hidden_act": "gelu"}, "hidden_act") for family in FLAT),
    ],
)
def test_what_would_change_the_mathematics_is_refused_by_name(family, fields, cause):
    with pytest.raises(UsageError, match=cause):
        read(family, **fields)


@pytest.mark.parametrize(
    ("family", "fields"),
    [
        ("deepseek_v3", {"mlp_layer_types": ["dense"], "post_mlp_layernorm": True}),
        ("deepseek_v32", {"rope_interleave": False, "indexer_types": ["shared"]}),
        ("glm_moe_dsa", {"indexer_rope_interleave": False, "index_share_for_mtp_iteration": True}),
        ("glm4_moe_lite", {"index_topk": 4, "moe_layer_freq": 2, "topk_method": "greedy"}),
        ("youtu", {"first_k_dense_replace": 1}),
        ("sarvam_mla", {"use_qk_norm": True, "scoring_func": "softmax"}),
        ("mistral4", {"scoring_func": "sigmoid"}),
    ],
)
def test_what_transformers_ignores_is_ignored_and_kept(family, fields):
    config = read(family, **fields)
    assert config == read(family) and fields.items() <= config.to_dict().items()
    other = replace(config, topk_method="greedy", scoring_func="sigmoid", post_mlp_layernorm=False)
    assert other.to_dict()["model_type"] == "dsv3" and read_back(other) == other


def test_sarvams_own_spelling():
    yarn = {"type": "deepseek_yarn", "factor": 40, "original_max_position_embeddings": 4096}
    own = {"num_experts": 16, "num_shared_experts": 2, "head_dim": 576, "q_head_dim": 192}
    config = read("sarvam_mla", rope_scaling=yarn, **own)
    assert (config.n_routed_experts, config.n_shared_experts) == (16, 2)
    assert config.rope_scaling.factor == 40
    assert config.override(["n_routed_experts=32"]).to_dict()["num_experts"] == 32
    code = {"auto_map": {"AutoModelForCausalLM": "modeling.SarvamMLAForCausalLM"}}
    saved = read("sarvam_mla", **own, **code).to_dict()
    assert saved["architectures"] == ["SarvamMLAForCausalLM"] and own.items() <= saved.items()


def test_mistrals_query_scale_needs_yarn_and_takes_padding_at_any_position():
    config = read("mistral4", **FIELDS["mistral4"])
    with pytest.raises(UsageError, match="llama_4_scaling_beta counts positions by YaRN"):
        config.override(["rope_scaling=null"])
    plain = config.override(["rope_scaling=null", "llama_4_scaling_beta=0"])
    assert plain.to_dict()["model_type"] == "dsv3"
    assert read("mistral4", rope_theta=50).rope_theta == 10000  # As in transformers.
    mask = torch.tensor([[0, 0, 1, 1]])
    logits = DeepseekV3(config)(mask, attention_mask=mask, position_ids=mask.cumsum(1) - 1)
    assert logits.isfinite().all()


def test_a_v3_file_keeps_the_other_families_fields_without_reading_them():
    others = {"embedding_initializer_range": 0, "q_head_dim": 192, "v_head_dim": 128}
    config = read("deepseek_v3", **others)
    assert config == read("deepseek_v3") and others.items() <= config.to_dict().items()


@pytest.mark.parametrize(
    ("fields", "model_type"),
    [
        ({"index_n_heads": 3}, "deepseek_v3"),
        ({"mlp_layer_types": ("dense", "dense", "sparse", "sparse")}, "deepseek_v3"),
        (SMALL, "deepseek_v32"),
        (SMALL | {"mlp_layer_types": ("sparse", "dense") * 2}, "deepseek_v32"),
        (SMALL | {"first_k_dense_replace": 9}, "deepseek_v32"),
        (SMALL | {"indexer_rope_interleave": True}, "glm_moe_dsa"),
        (SMALL | {"indexer_types": ("full", "shared") * 2}, "dsv3"),
        (SMALL | {"rope_interleave": False}, "dsv3"),
        ({"llama_4_scaling_beta": 0.1, "rope_scaling": {"type": "yarn", "factor": 2.0}}, "dsv3"),
    ],
)
def test_a_config_is_saved_as_a_type_that_computes_it(fields, model_type):
    config = Config(**fields)
    assert config.to_dict()["model_type"] == model_type and read_back(config) == config
    if model_type == "deepseek_v3":
        assert not config.to_dict().keys() & AS_IN_V3.keys()


def test_more_layers_need_a_longer_list():
    config = read("glm_moe_dsa", index_topk_freq=4)
    with pytest.raises(UsageError, match="indexer_types has 78 entries"):
        config.override(["num_hidden_layers=80"])


@pytest.mark.parametrize("family", FIELDS)
def test_no_kind_of_value_escapes_as_a_traceback(family):
    document = read(family, **FIELDS[family]).to_dict()
    more = "index_topk_pattern", "layer_types", "mlp_layer_types", "moe_layer_freq", "outer_config"
    for name in *document, *more:
        for value in None, 0, "x", [[]], {"a": []}:
            try:
                config = Config.from_dict(document | {name: value})
            except UsageError:
                continue
            assert read_back(config) == config, (name, value)


def test_youtus_fresh_embedding_is_twice_as_wide():
    fields = {k: v for k, v in FIELDS["youtu"].items() if k != "initializer_range"}
    model, usual = DeepseekV3(read("youtu", **fields), seed=0), 2 / (5 * 64) ** 0.5
    assert model.lm_head.weight.std().item() == pytest.approx(2 * usual, rel=0.05)
    assert model.model.layers[0].mlp.up_proj.weight.std().item() == pytest.approx(usual, rel=0.05)
