"""`verify` must catch each fault, name its place, and guess its kind."""

from unittest import mock

import pytest
import torch
import torch.distributed as dist

from dsv3.optim.buckets import Bucket
from dsv3.parallel import context
from dsv3.parallel.shards import local_shards
from dsv3.verification.compare import compare, first_fault
from tests.parallel.layouts import reference_for, trainer_for
from tests.ranks import on_ranks

LAYER = "model.layers.3"


def shard(trainer, name):
    return next(piece.tensor for piece in local_shards(trainer.model) if piece.name == name)


def after_reduction(name, change):
    finish = Bucket.finish_reduction

    def faulty(bucket):
        finish(bucket)
        for master, gradient in zip(bucket.masters, bucket.gradients, strict=True):
            if master.name == name:
                change(gradient)

    return mock.patch.object(Bucket, "finish_reduction", faulty)


def missing_reduction(trainer):
    bucket = trainer._masters.buckets["model.norm.weight", "dp_cp_tp"]
    return mock.patch.object(bucket, "start_reduction")


def ep_times_too_large(trainer):
    return after_reduction(f"{LAYER}.mlp.experts.up_proj", lambda gradient: gradient.mul_(2))


def averaged_not_summed(trainer):
    return after_reduction(f"{LAYER}.mlp.gate.weight", lambda gradient: gradient.div_(2))


def lost_gradient(trainer):
    return after_reduction(f"{LAYER}.self_attn.kv_b_proj.weight", torch.Tensor.zero_)


def swapped_experts(trainer):
    stack = shard(trainer, f"{LAYER}.mlp.experts.down_proj")
    stack[[0, 2]] = stack[[2, 0]]
    return mock.MagicMock()


def latent_gradient_not_summed(trainer):
    trainer.model.get_submodule(f"{LAYER}.self_attn.fan_out")._forward_pre_hooks.clear()
    return mock.MagicMock()


def keys_out_of_order(trainer):
    return mock.patch.object(context, "_in_order", lambda by_rank, axis: by_rank)


def replicas_drift(trainer):
    weight = shard(trainer, f"{LAYER}.input_layernorm.weight")
    return trainer.optimizer.register_step_post_hook(lambda *_: weight.add_(1e-6 * dist.get_rank()))


def bias_from_local_counts(trainer):
    router = trainer.model.routers()[3]
    update = router.update_bias
    return mock.patch.object(router, "update_bias", lambda load, rate: update(load.roll(1), rate))


FAULTS = {
    missing_reduction: ({"tp": 2, "sp": True}, "model.norm.weight", "a missing reduction"),
    ep_times_too_large: (
        {"ep": 2},
        f"{LAYER}.mlp.experts.up_proj",
        "exactly 2× too large: a missing average over ep",
    ),
    averaged_not_summed: ({"zero": 1}, f"{LAYER}.mlp.gate.weight", "exactly 2× too small"),
    lost_gradient: ({"pp": 2}, f"{LAYER}.self_attn.kv_b_proj.weight", "all zero"),
    swapped_experts: ({"ep": 2}, f"{LAYER}.mlp.experts.down_proj", "swapped experts"),
    latent_gradient_not_summed: (
        {"tp": 2},
        f"{LAYER}.self_attn.kv_a_layernorm.weight",
        "a missing reduction",
    ),
    keys_out_of_order: ({"cp": 2}, "model.layers.0.self_attn", "forward pass"),
    replicas_drift: ({}, f"{LAYER}.input_layernorm.weight", "copies differ"),
    bias_from_local_counts: ({}, "routing bias", ""),
}


def plant_all():
    found = {}
    for plant, (case, _, _) in FAULTS.items():
        trainer, batch, fields = trainer_for(case)
        reference = reference_for(1, batch, fields)
        with plant(trainer):
            fault = first_fault(compare(trainer, reference))
        found[plant.__name__] = fault and [fault.name, fault.fault]
    return found


@pytest.fixture(scope="module")
def verdicts():
    return on_ranks(2, plant_all)[0]


@pytest.mark.parametrize("plant", FAULTS)
@pytest.mark.sweep
def test_verify_names_the_planted_fault(verdicts, plant):
    (name, fault), (_, place, kind) = verdicts[plant.__name__], FAULTS[plant]
    assert name == place and kind in fault
