"""Loads and saves Hugging Face folders, on one rank or under any layout."""

import gc
import warnings
from collections import deque
from functools import partial
from itertools import chain
from pathlib import Path
from typing import Any

import torch

from dsv3.backends import BackendChoice
from dsv3.checkpoint.adapter.adapter import Adapter
from dsv3.checkpoint.adapter.base import Base, base_of, fingerprint
from dsv3.checkpoint.adapter.sources import open_adapter
from dsv3.checkpoint.hf import carried, fp8_models, names, sources, writing
from dsv3.checkpoint.hf.assets import companions_of, with_tokenizer
from dsv3.checkpoint.hf.block_scales import FP8, PER_MATRIX, settings_for
from dsv3.checkpoint.hf.folder import Folder
from dsv3.checkpoint.hf.gathering import Gathering
from dsv3.checkpoint.hf.published import Joining
from dsv3.checkpoint.hf.tensor_files import specs_of
from dsv3.checkpoint.hf.token_ids import GENERATION
from dsv3.checkpoint.ranks import Ranks
from dsv3.config import Config
from dsv3.config.lora import Lora
from dsv3.data.tokenizer import Tokenizer
from dsv3.errors import UsageError
from dsv3.files import file_error, printable, user_path
from dsv3.hub import is_hub_name
from dsv3.lora.attach import lora_of
from dsv3.lora.modules import is_factor
from dsv3.model.transformer import DeepseekV3
from dsv3.parallel.build import build
from dsv3.parallel.layout import Layout
from dsv3.parallel.parallelize import fill_fresh
from dsv3.parallel.state import parallel_of, require_known_weights


def load_pretrained(
    folder: str | Path,
    *,
    dtype: torch.dtype | None = None,
    backend: BackendChoice = "auto",
    layout: Layout | None = None,
    device: torch.device | str | None = None,
    config: Config | None = None,
    fp8: bool = False,
    lora: Lora | None = None,
    adapter: str | Path | None = None,
) -> DeepseekV3:
    """The model in a Hugging Face folder, or in the hub repository of that name.

    A training checkpoint serves too, and so does a run's folder, for its newest state.
    FP8 weights are dequantised to `dtype`, by default float32. With `fp8` they stay as they are,
    a folder that has none is quantised, and the other weights default to the folder's type.
    Under a `layout`, each rank reads only its own part.
    `config` replaces the folder's own, to keep only the first few layers or to use a subclass.
    `lora` freezes the model and gives it fresh adapters. `adapter` does so with saved ones, from a
    folder in PEFT's format, a hub name, or a run with LoRA or one of its checkpoints.
    """
    if lora is not None and (adapter is not None or not isinstance(lora, Lora)):
        raise UsageError("Give lora=dsv3.Lora(rank) for a fresh adapter, or adapter=FOLDER alone.")
    writing.check_dtype(dtype or torch.float32)
    source = sources.preview(folder)
    options = {"layout": layout, "device": device, "backend": backend}
    if sources.lacks_weights(folder, source):
        lora = lora if adapter is None else open_adapter(adapter, config or source.config).lora
        try_building(source, config or source.config, dtype, fp8, lora=lora, **options)
    source = sources.opened(folder, source)
    if saved := None if adapter is None else open_adapter(adapter, config or source.config):
        saved.check_base(source)
        lora = saved.lora
    model = load_from(source, config or source.config, dtype, fp8, lora=lora, **options)
    finish_loading(model, folder, saved)
    return model


def finish_loading(model: DeepseekV3, name: str | Path, adapter: Adapter | None) -> None:
    """Gives a model that has its weights a saved or a fresh adapter, if it was built for one."""
    if is_hub_name(name):
        vars(model)["lora_base"] = base_of(model)._replace(name=str(name))
    if adapter:
        adapter.fill(model)
    elif lora_of(model):
        fill_fresh(model, {name for name, _ in model.named_parameters() if is_factor(name)})


def try_building(
    source: Folder, config: Config, dtype: torch.dtype | None, fp8: bool, **options: Any
) -> None:
    """Refuses a config, a layout or a size that cannot work, before any weight is fetched."""
    places_in(source, config)
    if fp8:
        types = fp8_models.usual_types(config)
        fp8_models.build_with(config, types, dtype=dtype or torch.bfloat16, **options)
    else:
        build(config, dtype=dtype or torch.float32, **options)
    gc.collect()  # A sharded model refers to itself, and its memory is needed for the real one.


def load_from(
    source: Folder, config: Config, dtype: torch.dtype | None, fp8: bool, **options: Any
) -> DeepseekV3:
    places = places_in(source, config)
    if fp8:
        types = fp8_models.folder_types(config, source, places)
        dtype = dtype or fp8_models.widest_type(types)
        model = fp8_models.build_with(config, types, dtype=dtype, **options)
    else:
        model = build(config, dtype=dtype or torch.float32, **options)
    fill(model, source)
    return model


def load_weights(model: DeepseekV3, folder: str | Path) -> None:
    """Loads a folder, run or checkpoint into a model that you built, with or without `parallelize`.

    This is how a model with modules of your own is loaded: it must have the same ones as the
    model that was saved. Every rank must call it. A folder that does not match changes nothing.
    """
    if any(weight.is_meta for weight in model.parameters()):
        raise UsageError(
            "A model on the meta device has no room for weights. Parallelize it first."
        )
    stages = Ranks(model) if parallel_of(model).layout.pp > 1 else None
    source = sources.preview(folder, names.changes_of(model, stages))
    if sources.lacks_weights(folder, source):
        places_in(source, model.config)
    fill(model, sources.fetched(folder, source).checked())


def save_pretrained(
    model: DeepseekV3,
    folder: str | Path,
    *,
    dtype: torch.dtype | None = None,
    tokenizer: Tokenizer | None = None,
) -> None:
    """Writes a folder that transformers loads, in `dtype` or else the model's own.

    Every rank of a sharded model must call it, and all must see the same folder. The tokenizer
    and generation config of the folder that the model came from are saved with it, and so are
    its tensors that the model does not run, such as a vision tower. With a
    `tokenizer`, the saved configs state its start and end tokens. Weights that
    are held in FP8 stay so, and that model's other tensors default to their folder's types.
    Parameters and persistent buffers that you added are saved under their names; `load_weights`
    reads such a folder.
    """
    require_known_weights(model)
    if lora_of(model):
        raise UsageError(
            "This model has an adapter. Save that with save_adapter; `dsv3 checkpoint merge` then "
            "makes an ordinary folder of it and its base."
        )
    target, ranks = user_path(folder), Ranks(model)
    if any(weight.is_meta for weight in model.parameters()):
        raise UsageError("A model on the meta device has no weights to save.")
    if dtype := dtype or parallel_of(model).dtype:
        writing.check_dtype(dtype)
    fixed = fp8_models.types_of(model, dtype)
    table = names.stored_tensors(model.config, names.changes_of(model, ranks))
    table = fp8_models.with_scales(table, fixed)
    per_matrix = FP8 in fixed.values() and vars(model).get("scales_per_matrix", False)
    joining = Joining(model.config, table, per_matrix)
    gathering = Gathering(model, table, dtype, ranks, fixed, joining.groups.values())
    shares = [joining.specs(share) for share in gathering.shares()]
    unused = carried.unpacked(companions_of(model) if ranks.rank == 0 else {})
    unused = carried.to_save(unused, model.config, joining.groups, per_matrix)
    plans = writing.plan_files([shares[0] | ranks.gather(specs_of(unused))[0], *shares[1:]])

    def write() -> None:
        tensors = gathering.tensors()
        try:
            joined = joining.tensors(shares[ranks.rank], tensors)
            writing.write_files(target, plans[ranks.rank], chain(joined, unused.values()))
        except UsageError:
            deque(tensors, maxlen=0)  # The other ranks are still waiting to send and to receive.
            raise
        deque(tensors, maxlen=0)  # What is left to send.
        if ranks.rank == 0:
            files = companions_of(model)
            if tokenizer and (target / GENERATION).is_file():  # It stays, so it must agree too.
                files.setdefault(GENERATION, (target / GENERATION).read_bytes())
            files = with_tokenizer(files, tokenizer)
            main_dtype = gathering.specs[names.EMBEDDING].dtype
            config = writing.config_document(model.config, main_dtype, files)
            if FP8 in fixed.values():
                config["quantization_config"] = settings_for(model.config, per_matrix)
            writing.describe(target, plans, config, files)

    ranks.together(lambda: writing.begin(target), first_only=True)
    try:
        ranks.together(write)
    except BaseException:
        if ranks.rank == 0:
            writing.discard(target)
        raise
    ranks.together(lambda: writing.publish(target), first_only=True)


def _table(config: Config, source: Folder) -> names.Table:
    return source.table if config == source.config else names.stored_tensors(config, source.changes)


def places_in(source: Folder, config: Config) -> dict[str, str]:
    """The folder's name for each tensor of a model with `config`, which may have fewer layers."""
    places, shift = {}, source.config.num_hidden_layers - config.num_hidden_layers
    for name, stored in _table(config, source).items():
        if stored.optional or _starts_fresh(name, config, source.config):
            continue
        layer, place = names.layer_of(name), name
        if layer is not None and layer >= config.num_hidden_layers:  # A prediction module.
            place = names.in_layer(name, layer + shift)
        found = source.table.get(place)
        beyond = layer in range(source.config.num_hidden_layers, config.num_hidden_layers)
        if found is None or beyond or found.shape != stored.shape:
            held = "nothing" if found is None or beyond else list(found.shape)
            ours, theirs = vars(config), vars(source.config)
            changed = [f"{k}={v}" for k, v in theirs.items() if k != "extra" and ours.get(k) != v]
            raise file_error(
                source.path,
                f"the model needs {name} as {list(stored.shape)}, for which the folder has "
                f"{held}. Its weights are for {', '.join(changed)}.",
            )
        # A tied folder can fill a separate head, from the embedding.
        places[name] = found.source if found.optional else place
    if config.tie_word_embeddings and not source.config.tie_word_embeddings:
        cause = f"tie_word_embeddings would discard its {names.HEAD}. Set that to false."
        raise file_error(source.path, cause)
    return places


def _starts_fresh(name: str, config: Config, held: Config) -> bool:
    """An indexer or a routing bias that the model has, and a folder with `held` is without."""
    if ".self_attn.indexer." in name:
        predicts = names.layer_of(name) in names.prediction_layers(config)
        return not held.index_topk or (predicts and not held.prediction_indexer)
    return name.endswith(".e_score_correction_bias") and not held.router_bias


@torch.no_grad()
def fill(model: DeepseekV3, source: Folder) -> None:
    """Every rank of a sharded model must call it, with a folder that has been checked."""
    places = places_in(source, model.config)
    source = source.verified(ranks := Ranks(model))
    kept, files = source.float32_routers(), source.companions()
    if ranks.rank == 0 and not lora_of(model):
        files = files | carried.packed(source.carried())
    per_matrix = source.block == PER_MATRIX and any(w.scales for w in source.weights.values())
    vars(model).update(companions=files, float32_routers=bool(kept), scales_per_matrix=per_matrix)
    mark = fingerprint(source) if lora_of(model) else None
    vars(model)["lora_base"] = Base(str(source.path.absolute()), mark)
    for layer, router in () if parallel_of(model).dtype else model.routers().items():
        if (
            router.weight.itemsize == 2
            and places.get(f"model.layers.{layer}.mlp.gate.weight") in kept
        ):
            router.float()
    table = _table(model.config, source)
    if fresh := {name for name in table.keys() - places.keys() if not table[name].optional}:
        if any(".indexer." in name for name in fresh):
            lack = "no indexer" + " for its MTP modules" * bool(source.config.index_topk)
            note = f"{source.path} has {lack}, so the model gets a fresh one, to be warmed up."
            warnings.warn(printable(note), stacklevel=3)
        fill_fresh(model, fresh)
        table = {name: stored for name, stored in table.items() if name not in fresh}
    usual = {name: stored for name, stored in table.items() if not stored.added}
    fp8_models.fill_fp8(model, usual, partial(fp8_models.read_from, source, places))
    for shard in names.stored_shards(model, table):
        for name, box, view in names.local_parts(shard, table):
            if name in table and (table[name].added or view.dtype != FP8):
                view.copy_(source.read(places[name], box))
