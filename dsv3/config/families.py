"""One entry for each `model_type`: how its config.json and its tensor names map onto ours.

The source of each is its class in transformers. The model never sees this table.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dsv3.config import spellings
from dsv3.config.presets import DEEPSEEK_V2_LITE, DEEPSEEK_V3, GLM_5, INDEXER
from dsv3.config.spellings import Fields

# The type for a model that no class of transformers computes. Its Auto classes refuse this type.
# Under one of their own types they would run the model and ignore the fields that differ.
OWN_MODEL_TYPE = "dsv3"

NO_INDEXER: Fields = {
    "index_topk": None,
    "index_n_heads": 64,
    "index_head_dim": 128,
    "indexer_rope_interleave": False,
    "indexer_types": None,
    "prediction_indexer": True,
}
# The fields that V3 does not have, each with the value that leaves V3 as it is.
AS_IN_V3: Fields = NO_INDEXER | {
    "mlp_layer_types": None,
    "router_bias": True,
    "post_mlp_layernorm": False,
    "llama_4_scaling_beta": 0.0,
}
# Fields that change the mathematics, each with the one value that is implemented.
REFUSED: Fields = {
    "hidden_act": "silu",
    "attention_bias": False,
    "attention_dropout": 0.0,
    "partial_rotary_factor": 1.0,
    "sliding_window": None,
    "per_layer_config": None,
}
# DeepSeek's own code and the serving engines read more than transformers does.
REFUSED_IN_V3 = REFUSED | {
    "mlp_bias": False,
    "moe_layer_freq": 1,
    "seq_aux": True,
    "llama_4_scaling": None,
}
V3_ROUTING: Fields = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_EXPERTS = {"num_local_experts": "n_routed_experts"}
_ALIASES = _EXPERTS | {"num_experts": "n_routed_experts"}
_V3_ALIASES = _ALIASES | {"num_mtp_layers": "num_nextn_predict_layers"}


class Family(NamedTuple):
    architecture: str
    defaults: Fields  # What a file means by leaving a field out.
    # Our fields that its class does not read, each with the value that it computes.
    constants: Fields
    refused: Fields = REFUSED
    aliases: Mapping[str, str] = _EXPERTS  # Its other names for our fields.
    required: tuple[str, ...] = ()  # These may not be null.
    stated: tuple[str, ...] = tuple(V3_ROUTING)  # Constants that the serving engines do read.
    computes: Callable[[Fields], bool] = lambda fields: True  # Any further condition on a model.
    read: Callable[[Fields, Fields], None] = lambda document, defaults: None  # These edit it.
    write: Callable[[Fields], None] = lambda document: None
    renamed: tuple[tuple[str, str], ...] = ()  # Patterns in its tensors' names, and ours for them.
    carried: str = "(?!)"  # The tensors that we don't run, unless the model has them.
    uncounted_prediction: bool = False  # Its files may hold MTP modules that its config omits.
    optional_bias: bool = False  # Its files may lack the routers' biases, which then are zero.
    stacked_experts: bool = False  # As `gate_up_proj` and `down_proj`, and not one by one.


class Wrapper(NamedTuple):
    """A model with a vision tower, whose `text_config` is of one of the families."""

    architecture: str
    text_type: str  # Where `text_config` names none.


# Among a config's `extra`: the rest of the file, if the config was its `text_config`.
OUTER = "outer_config"
PREFIX = "language_model."  # Of the text model's tensors in a wrapper's folder.
TOWERS = "vision_tower", "mm_projector", "multi_modal_projector"
IN_TOWERS = rf"(model\.)?({'|'.join(TOWERS)})\."
WITHOUT_PREFIX = (
    (r"^language_model\.lm_head\.", "lm_head."),
    (r"^(model\.)?language_model\.(model\.)*", "model."),
    (r"^model\.blocks\.", "model.layers."),  # As transformers saves Kimi K2.5.
)
WRAPPERS = {
    "kimi_k25": Wrapper("Kimi_K25ForConditionalGeneration", "deepseek_v3"),
    "mistral3": Wrapper("Mistral3ForConditionalGeneration", "mistral"),
}


def _constants(*free: str, **values: Any) -> Fields:
    return {k: v for k, v in (AS_IN_V3 | V3_ROUTING | values).items() if k not in free}


def _routes_as_v3(fields: Fields) -> bool:
    return V3_ROUTING.items() <= fields.items()


def _routes_as_v2(fields: Fields) -> bool:
    unlike = fields["topk_method"] != "noaux_tc" and fields["scoring_func"] == "softmax"
    return unlike and fields["rope_interleave"] and not fields["norm_topk_prob"]


_V3 = DEEPSEEK_V3 | {"rope_scaling": None, "max_position_embeddings": 4096}
_LATER = _V3 | {"num_nextn_predict_layers": 0}
_ONE_GROUP = {"n_group": 1, "topk_group": 1}
_GLM = GLM_5 | {"num_nextn_predict_layers": 0, "rope_theta": 10000.0}
_GLM |= {"bos_token_id": 0, "eos_token_id": 1}
_SPARSE = *INDEXER, "prediction_indexer", "mlp_layer_types"
_NO_EXPERTS = {
    "moe_intermediate_size": 2048,
    "n_routed_experts": 256,
    "n_shared_experts": 1,
    "num_experts_per_tok": 8,
    "n_group": 8,
    "topk_group": 4,
    "norm_topk_prob": True,
    "routed_scaling_factor": 2.5,
    "first_k_dense_replace": 4096 + 64,  # As many layers as a model can have.
}

_DEEPSEEK_V3 = Family(
    "DeepseekV3ForCausalLM",
    _V3,
    AS_IN_V3 | {"embedding_initializer_range": None},
    REFUSED_IN_V3 | {"index_topk": None},
    _V3_ALIASES,
    computes=_routes_as_v3,
)

FAMILIES = {
    "deepseek_v3": _DEEPSEEK_V3,
    "deepseek_v2": _DEEPSEEK_V3._replace(
        architecture="DeepseekV2ForCausalLM",
        defaults=DEEPSEEK_V2_LITE
        | {"hidden_size": 4096, "intermediate_size": 11008, "moe_intermediate_size": 1407}
        | {"num_hidden_layers": 32, "num_attention_heads": 32, "first_k_dense_replace": 0}
        | {"num_experts_per_tok": None, "aux_loss_alpha": 1e-4, "q_lora_rank": 1536}
        | {"rope_scaling": None, "max_position_embeddings": 2048}
        | {"bos_token_id": 1, "eos_token_id": 2},
        computes=_routes_as_v2,
        read=spellings.refuse_ambiguous_weights,
    ),
    "kimi_k2": _DEEPSEEK_V3,
    "deepseek_v32": Family(
        "DeepseekV32ForCausalLM",
        _LATER | INDEXER | {"max_position_embeddings": 163840},
        _constants(*_SPARSE, rope_interleave=True),
        REFUSED | {"mlp_bias": False},
        _ALIASES,
        required=("q_lora_rank", "index_topk"),
        read=spellings.read_attention_types,
        carried=r"model\.layers\.61\.",
        uncounted_prediction=True,
    ),
    "glm_moe_dsa": Family(
        "GlmMoeDsaForCausalLM",
        _GLM,
        _constants(*_SPARSE, "indexer_types", rope_interleave=True, indexer_rope_interleave=True),
        REFUSED | {"mlp_bias": False},
        _ALIASES,
        required=("q_lora_rank", "index_topk"),
        stated=(*V3_ROUTING, "rope_interleave", "indexer_rope_interleave"),
        read=spellings.read_indexer_types,
        write=spellings.write_indexer_types,
        carried=r"model\.layers\.78\.",
        uncounted_prediction=True,
    ),
    "glm4_moe_lite": Family(
        "Glm4MoeLiteForCausalLM",
        _GLM
        | {"hidden_size": 2048, "intermediate_size": 10240, "moe_intermediate_size": 1536}
        | {"num_hidden_layers": 47, "num_attention_heads": 20, "q_lora_rank": 768}
        | {"n_routed_experts": 64, "num_experts_per_tok": 4, "routed_scaling_factor": 1.8},
        _constants("mlp_layer_types"),
        aliases=_EXPERTS | {"head_dim": "qk_rope_head_dim"},
        read=spellings.read_one_dense_layer,
        write=spellings.write_mlp_types,
        carried=r"model\.layers\.47\.",
        uncounted_prediction=True,
    ),
    "youtu": Family(
        "YoutuForCausalLM",
        _LATER
        | {"vocab_size": 128256, "hidden_size": 2048, "intermediate_size": 6144}
        | {"num_hidden_layers": 32, "num_attention_heads": 16, "tie_word_embeddings": True}
        | {"max_position_embeddings": 131072, "bos_token_id": 128000, "eos_token_id": 128001},
        _constants(**_NO_EXPERTS),
        aliases={},
        stated=(),
        computes=lambda fields: bool(fields["embedding_initializer_range"]),
        read=spellings.read_initializer_ranges,
    ),
    "sarvam_mla": Family(
        "DeepseekV3ForCausalLM",
        _LATER
        | _ONE_GROUP
        | {"vocab_size": 262144, "hidden_size": 4096, "intermediate_size": 16384}
        | {"num_hidden_layers": 32, "num_attention_heads": 64, "first_k_dense_replace": 1}
        | {"n_routed_experts": 128, "q_lora_rank": None, "initializer_range": 0.006},
        _constants(),
        aliases=_V3_ALIASES | {"num_shared_experts": "n_shared_experts"},
        read=spellings.read_head_widths,
        write=spellings.write_publishers_fields,
    ),
    "axk1": Family(
        "AXK1ForCausalLM",
        _LATER
        | {"vocab_size": 163840, "num_attention_heads": 64, "first_k_dense_replace": 1}
        | {"n_routed_experts": 192, "max_position_embeddings": 32768}
        | {"bos_token_id": 163691, "eos_token_id": 163691},
        _constants("mlp_layer_types", "router_bias", post_mlp_layernorm=True),
        required=("q_lora_rank",),
        stated=("scoring_func",),
        read=spellings.read_expert_frequency,
        write=spellings.write_mlp_types,
        renamed=((r"\.mlp\.post_mlp_layernorm\.", ".post_mlp_layernorm."),),
        carried=r".*\.(post_mlp_layernorm\.weight|inv_freq)$",
        optional_bias=True,
    ),
    "mistral4": Family(
        "Mistral4ForCausalLM",
        _LATER
        | _ONE_GROUP
        | {"vocab_size": 131072, "hidden_size": 4096, "intermediate_size": 12288}
        | {"num_hidden_layers": 36, "num_attention_heads": 32, "first_k_dense_replace": 0}
        | {"n_routed_experts": 128, "num_experts_per_tok": 4, "routed_scaling_factor": 1.0}
        | {"q_lora_rank": 1024, "kv_lora_rank": 256, "qk_nope_head_dim": 64}
        | {"max_position_embeddings": 1048576, "bos_token_id": 1, "eos_token_id": 2},
        _constants(spellings.BETA, scoring_func="softmax", router_bias=False),
        stated=(),
        computes=lambda fields: bool(fields["rope_scaling"]),  # Its class fails without YaRN.
        read=spellings.read_query_scale,
        write=spellings.write_query_scale,
        renamed=WITHOUT_PREFIX,
        carried=IN_TOWERS,
        stacked_experts=True,
    ),
    OWN_MODEL_TYPE: Family("Dsv3ForCausalLM", _V3, {}, REFUSED_IN_V3, _V3_ALIASES),
}
# A model that is not of a family that computes it is saved as the first of these that does.
GENERAL = "deepseek_v3", "deepseek_v2", "deepseek_v32", "glm_moe_dsa", OWN_MODEL_TYPE


def fitting_type(fields: Fields) -> str:
    """The config's own family if its class computes this model, or else the first that does."""

    def fits(family: Family) -> bool:
        same = all(fields[name] == value for name, value in family.constants.items())
        return same and all(map(fields.get, family.required)) and family.computes(fields)

    names = fields["extra"].get("model_type"), *GENERAL
    return next(name for name in names if name in FAMILIES and fits(FAMILIES[name]))


def family_of(config: Any) -> Family:
    return FAMILIES[fitting_type(vars(config))]


def is_wrapped(config: Any) -> bool:
    return OUTER in config.extra
