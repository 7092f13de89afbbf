"""Weights that a step leaves as they are, and warnings where a user may not expect that."""

import warnings

from dsv3.backends.own import overridden
from dsv3.checkpoint.hf.names import prediction_layers
from dsv3.errors import UsageError
from dsv3.lora.attach import lora_of
from dsv3.model.transformer import DeepseekV3
from dsv3.optim.master import Master
from dsv3.parallel.build import indexer_ids, keep_indexers_learning
from dsv3.parallel.state import parallel_of
from dsv3.torch_private import uncompiled


def resting(
    model: DeepseekV3, masters: list[Master], predicted: bool, indexed: bool
) -> list[Master]:
    """Those frozen since the Trainer was made, and MTP modules and indexers that had no loss."""
    off = tuple(f"model.layers.{i}." for i in prediction_layers(model.config) if not predicted)
    named = uncompiled(model).named_parameters(remove_duplicate=False)
    used = {id(p) for name, p in named if p.requires_grad and not name.startswith(off)}
    used -= set() if indexed else indexer_ids(model)
    return [master for master in masters if id(master.parameter) not in used]


def freeze_all_but_indexers(model: DeepseekV3, weight: float) -> None:
    if not model.config.index_topk:
        raise UsageError("This model has no indexer to warm up. Set index_topk in its config.")
    if lora_of(model) or not weight:
        cause = "an indexer_weight of 0" if not weight else "LoRA"
        raise UsageError(f"The indexer's warm-up trains the indexer itself. Go without {cause}.")
    keep_indexers_learning(model)


def thaw_after_warmup(model: DeepseekV3) -> None:
    """The sparse stage trains again what an earlier Trainer's warm-up froze."""
    model = uncompiled(model)
    if "frozen_for_warmup" in vars(model) and parallel_of(model).dtype:
        raise UsageError(
            "Under zero=3, the weights that the indexer's warm-up froze can't be thawed. Save the "
            "model, and load it again for the sparse stage."
        )
    frozen = vars(model).pop("frozen_for_warmup", ())
    for name, p in model.named_parameters():
        if name in frozen and not lora_of(model):
            p.requires_grad_()


def warn_if_unfrozen(model: DeepseekV3, masters: list[Master]) -> None:
    known = {master.name for master in masters}
    late = [name for name, p in model.named_parameters() if p.requires_grad and name not in known]
    if late:
        warnings.warn(
            f"{late[0]} was frozen or absent when this Trainer was made, so it has no master "
            "weight. To train it, make a new Trainer.",
            stacklevel=3,
        )


def warn_if_backward_is_missing(model: DeepseekV3, masters: list[Master]) -> None:
    """A user's bare kernel cuts the graph, and the rest of the model would train as if nothing."""
    if own := overridden(model.backend.on(masters[0].values.device)):
        layers = (m for m in masters if ".layers." in m.name and "lora_A" not in m.name)
        if idle := [m.name for m in layers if m.values.numel() and not m.gradient.any()]:
            warnings.warn(
                f"The gradient of {idle[0]} is all zero. If your {' or '.join(own)} has no "
                "backward, put it in a torch.autograd.Function or a torch.library.custom_op.",
                stacklevel=5,
            )


def warn_if_routers_cannot_learn(model: DeepseekV3) -> None:
    config = model.config
    meant_to = any(p.requires_grad for r in model.routers().values() for p in r.parameters())
    if meant_to and config.num_experts_per_tok == 1 and config.norm_topk_prob:
        warnings.warn(
            "With num_experts_per_tok=1 and norm_topk_prob=true, the chosen expert's weight is "
            "always the same, so the routers get no gradient from the language model's loss. "
            "Set norm_topk_prob=false, or choose more experts for each token.",
            stacklevel=3,
        )
