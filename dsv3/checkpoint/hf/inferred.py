"""What the names of a folder's tensors say about its model, and its config.json does not."""

from collections.abc import Collection
from dataclasses import replace

from dsv3.checkpoint.hf.names import layer_of, prediction_layers
from dsv3.checkpoint.hf.published import PREFIXES
from dsv3.config import Config
from dsv3.config.families import family_of


def without_absent_prediction(config: Config, held: Collection[str]) -> tuple[Config, list[str]]:
    """Drops the MTP modules that the files lack. transformers saves only their count."""
    layers = set(map(layer_of, held))
    depths = enumerate(prediction_layers(config), 1)
    found = max((depth for depth, layer in depths if layer in layers), default=0)
    if found == config.num_nextn_predict_layers or not layers:
        return config, []
    note = (
        f"config.json has num_nextn_predict_layers={config.num_nextn_predict_layers}, but the "
        f"files hold {found} multi-token prediction module(s). Going on with {found}."
    )
    return replace(config, num_nextn_predict_layers=found), [note]


def from_names(config: Config, held: Collection[str], prefixes: dict[str, str]) -> Config:
    """Whether the MTP modules have indexers and the routers a bias, and how the names start."""
    if prefixes:
        config = replace(config, extra=config.extra | {PREFIXES: prefixes})
    if held and config.index_topk:
        indexed = {layer_of(name) for name in held if ".indexer." in name}
        config = replace(config, prediction_indexer=bool(indexed & {*prediction_layers(config)}))
    if held and family_of(config).optional_bias:
        biased = any(name.endswith(".e_score_correction_bias") for name in held)
        config = replace(config, router_bias=biased)
    return config
