import json
from dataclasses import dataclass, fields, replace
from typing import Literal

import pytest
from hypothesis import given
from hypothesis import strategies as st
from transformers import AutoConfig, DeepseekV2Config, DeepseekV3Config

from dsv3 import DeepseekV3, load_pretrained, save_pretrained
from dsv3.config import Config, Yarn, option
from dsv3.config.presets import PRESETS
from dsv3.errors import UsageError
from tests.test_files import damaged, reuses_tmp_path, value_or_usage_error

FIELDS = [field.name for field in fields(Config) if field.name != "extra"]


def write(folder, document):
    (folder / "config.json").write_text(json.dumps(document))
    return folder


@pytest.mark.parametrize("name", PRESETS)
def test_a_preset_survives_both_spellings(tmp_path, name):
    config = Config.load(name)
    assert Config.load(write(tmp_path, config.to_dict())) == config
    theirs = AutoConfig.from_pretrained(tmp_path)
    types = {"deepseek-v2-lite": "deepseek_v2", "deepseek-v3.2": "deepseek_v32"}
    assert theirs.model_type == (types | {"glm-5": "glm_moe_dsa"}).get(name, "deepseek_v3")
    assert theirs.num_key_value_heads == config.num_attention_heads
    theirs.save_pretrained(tmp_path)
    assert "rope_parameters" in (tmp_path / "config.json").read_text()
    assert {Config.load(tmp_path / "config.json")} == {config}


@pytest.mark.parametrize("theirs", [DeepseekV3Config(), DeepseekV2Config()], ids=["v3", "v2"])
def test_missing_fields_mean_what_they_mean_to_transformers(theirs):
    ours = Config.from_dict({"model_type": theirs.model_type, "num_experts_per_tok": 8})
    assert ours == Config.from_dict(theirs.to_dict() | {"num_experts_per_tok": 8})


@pytest.mark.parametrize(
    "changes",
    [
        {"scoring_func": "softmax"},
        {"topk_method": "greedy"},
        {"topk_method": "greedy", "scoring_func": "softmax"},  # Its V2 class never normalises.
    ],
)
def test_transformers_refuses_a_model_that_it_would_compute_differently(tmp_path, changes):
    config = Config(**changes)
    assert Config.load(write(tmp_path, config.to_dict())) == config
    with pytest.raises(ValueError, match="dsv3"):
        AutoConfig.from_pretrained(tmp_path)


def test_unknown_fields_are_kept_and_derived_ones_do_not_go_stale():
    config = Config.from_dict(Config().to_dict() | {"note": {"a": [1]}, "qk_head_dim": 48})
    saved = config.override(["num_attention_heads=8"]).to_dict()
    assert config == Config() and saved["note"] == {"a": [1]}
    assert saved["num_key_value_heads"] == 8 and "qk_head_dim" not in saved


def test_null_and_zero_are_read_as_absence():
    nulls = {"n_shared_experts": None, "n_group": None, "topk_group": None, "q_lora_rank": 0}
    config = Config.from_dict(Config().to_dict() | nulls | {"eos_token_id": [1, 2]})
    assert config == Config(
        n_shared_experts=0, n_group=1, topk_group=1, q_lora_rank=None, eos_token_id=(1, 2)
    )


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"attention_bias": True}, "attention_bias"),
        ({"mlp_bias": True}, "mlp_bias"),
        ({"attention_dropout": 0.1}, "attention_dropout"),
        ({"hidden_act": "gelu"}, "hidden_act"),
        ({"moe_layer_freq": 2}, "moe_layer_freq"),
        ({"seq_aux": False}, "seq_aux"),
        ({"num_key_value_heads": 2}, "num_key_value_heads"),
        ({"index_topk": 2048}, "index_topk.*sparse attention.*deepseek_v32"),
        ({"model_type": "llama"}, "model_type='llama'"),
        ({"model_type": "deepseek_v2"}, "norm_topk_prob.*ambiguous"),
        ({"rope_scaling": {"type": "linear", "factor": 2}}, "rope_scaling.*linear"),
        ({"rope_scaling": {"factor": 2}}, "rope_scaling names no type"),
        ({"rope_scaling": {"type": "yarn", "factor": 2, "beta_fsat": 1}}, "mean beta_fast"),
        ({"rope_parameters": {"partial_rotary_factor": 0.5}}, "partial_rotary_factor"),
        ({"num_local_experts": 8}, "num_local_experts and n_routed_experts"),
        ({"hidden_size": "128"}, "hidden_size must be a whole number"),
        ({"hidden_size": True}, "hidden_size must be a whole number"),
        ({"rms_norm_eps": float("nan")}, "rms_norm_eps must be a finite"),
        ({"num_hidden_layers": 10**9}, "num_hidden_layers.*4,096"),
        ({"norm_topk_prob": "false"}, "norm_topk_prob must be true or false"),
        ({"scoring_func": "sigmod"}, "Did you mean sigmoid"),
        ({"qk_rope_head_dim": 15}, "even"),
        ({"n_group": 3}, "n_group=3 does not divide"),
        ({"topk_group": 5}, "topk_group=5"),
        ({"n_group": 16, "topk_group": 8}, "best two"),
        ({"num_experts_per_tok": 9}, "at most 8"),
    ],
)
def test_what_would_change_the_mathematics_is_refused_by_name(tmp_path, changes, cause):
    with pytest.raises(UsageError, match=f"config.json, line 1: .*{cause}"):
        Config.load(write(tmp_path, Config().to_dict() | changes))


def test_a_bad_field_is_reported_on_its_line(tmp_path):
    lines = [
        '{"model_type": "deepseek_v3",',
        '"moe_intermediate_size": 8,',
        '"intermediate_size": 0}',
    ]
    (tmp_path / "config.json").write_text("\n".join(lines))
    with pytest.raises(UsageError, match="line 3: intermediate_size"):
        Config.load(tmp_path)


@reuses_tmp_path
@given(damaged(json.dumps(Config.load("deepseek-v3").to_dict()).encode()))
def test_a_damaged_config_gives_a_config_or_a_usage_error(tmp_path, data):
    value_or_usage_error(Config.load, tmp_path / "CONFIG.JSON", data)


def test_slips_do_not_become_a_full_size_model():
    with pytest.raises(UsageError, match="Did you mean num_hidden_layers"):
        Config.from_dict({"model_type": "deepseek_v3", "num_hiden_layers": 2})
    with pytest.raises(UsageError, match="no Hugging Face config"):
        Config.from_dict({"dim": 2048, "n_layers": 27})
    with pytest.raises(UsageError, match="Did you mean deepseek-v3"):
        Config.load("deepseekv3")


def test_overrides_are_typed_and_checked_together():
    settings = ["n_group=3", "n_routed_experts = 12", "q_lora_rank=None", "rms_norm_eps=1e-5"]
    settings += ["scoring_func=softmax", "rope_interleave=False", "rope_scaling.factor=4"]
    assert Config().override(settings) == Config(
        n_group=3,
        n_routed_experts=12,
        q_lora_rank=None,
        rms_norm_eps=1e-5,
        scoring_func="softmax",
        rope_interleave=False,
        rope_scaling=Yarn(4, 4096),
    )
    v3 = Config.load("deepseek-v3")
    assert v3.override(["rope_scaling.factor=2"]).rope_scaling == replace(v3.rope_scaling, factor=2)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("hiden_size=8", "Did you mean hidden_size"),
        ("hidden_size", "KEY=VALUE"),
        ("hidden_size=1.5", "whole number"),
        ("attention_bias=true", "not supported"),
    ],
)
def test_a_bad_override_is_refused(setting, cause):
    with pytest.raises(UsageError, match=cause):
        Config().override([setting])


@pytest.mark.parametrize("name", [*FIELDS, "rope_parameters", "model_type"])
def test_no_kind_of_value_escapes_as_a_traceback(name):
    for value in (None, True, -1, 0, 3, 0.5, 10**400, float("inf"), "x", [], [[]], {}, {"a": []}):
        try:
            config = Config.from_dict(Config().to_dict() | {name: value})
        except UsageError:
            continue
        assert {Config.from_dict(json.loads(json.dumps(config.to_dict())))} == {config}


@given(st.sampled_from(FIELDS), st.text() | st.integers().map(str) | st.floats().map(str))
def test_any_override_gives_a_config_that_can_be_saved_or_a_usage_error(name, value):
    try:
        config = Config().override([f"{name}={value}"])
    except UsageError:
        return
    assert Config.from_dict(config.to_dict()) == config


@dataclass(frozen=True)
class Mine(Config):
    num_hidden_layers: int = 1
    z_loss_alpha: float = 0.0
    dropout: "float" = option(0.1, least=0, most=1)  # noqa: RUF009
    label: str = ""
    pooling: Literal["mean", "last"] = "mean"
    windows: tuple[int, ...] = ()
    sliding_window: int | None = None  # The plain Config refuses it.


MY_SETTINGS = ["z_loss_alpha=0.001", "dropout=0", "label=7", "pooling=last", "windows=[1, 2]"]
MINE = Mine(z_loss_alpha=0.001, dropout=0.0, label="7", pooling="last", windows=(1, 2))


def test_a_new_field_is_set_by_override():
    assert Mine().override(MY_SETTINGS) == MINE


def test_a_new_field_is_saved_and_read_back(tmp_path):
    config = replace(MINE, sliding_window=8)
    assert Mine.load(write(tmp_path, config.to_dict())) == config


def test_a_new_field_takes_its_default_where_a_file_lacks_it(tmp_path):
    assert Mine.load(write(tmp_path, Config().to_dict())) == Mine(num_hidden_layers=4)


@pytest.mark.parametrize(
    ("setting", "cause"),
    [
        ("dropout=2", "dropout must be a finite number from 0 to 1"),
        ("z_loss_alpha=nan", "z_loss_alpha must be a finite number"),
        ("pooling=man", "Did you mean mean"),
        ("num_hidden_layers=0", "from 1 to 4,096"),
    ],
)
def test_a_new_field_is_held_to_its_range(setting, cause):
    with pytest.raises(UsageError, match=cause):
        Mine().override([setting])


def test_a_subclass_field_survives_a_plain_load_and_save(tmp_path):
    save_pretrained(DeepseekV3(MINE), tmp_path / "a")
    save_pretrained(load_pretrained(tmp_path / "a"), tmp_path / "b")
    assert load_pretrained(tmp_path / "b", config=Mine.load(tmp_path / "b")).config == MINE
