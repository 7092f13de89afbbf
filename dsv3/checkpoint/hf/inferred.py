"""What a folder's headers say about its model, and its config.json does not."""

from collections.abc import Collection, Mapping
from dataclasses import replace

from dsv3.checkpoint.hf.names import SCALE, layer_of, prediction_layers
from dsv3.checkpoint.hf.published import PREFIXES
from dsv3.checkpoint.hf.tensor_files import Entry
from dsv3.config import Config
from dsv3.config.families import family_of


def has_scalar_scales(entries: Mapping[str, Entry]) -> bool:
    """Whether its FP8 weights have one scale each. A stack of experts has one for each expert."""
    shapes = {entry.shape for name, entry in entries.items() if name.endswith(SCALE)}
    return () in shapes and all(len(shape) != 2 for shape in shapes)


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
