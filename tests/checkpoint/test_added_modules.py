"""Saving and loading a model with parameters and buffers that its config does not describe."""

from pathlib import Path

import pytest
import torch
from torch import nn

from dsv3 import Layout, load_pretrained, load_weights, parallelize, save_pretrained
from dsv3.errors import UsageError
from tests.checkpoint.folders import differing, our_folder, random_model, tensors_in
from tests.ranks import on_ranks

LAYOUTS = {"tp": {"tp": 2}, "ep": {"ep": 2}, "zero3": {"zero": 3}, "pp": {"pp": 2}}


class Mine(nn.Module):
    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList([nn.Linear(3, 5)])  # Named like the routed experts.
        self.register_buffer("steps", torch.randint(2**60, ()))
        self.register_buffer("mask", torch.rand(9, 2) > 0.5)
        self.register_buffer("mean", torch.randn(3))
        self.register_buffer("scratch", torch.randn(2), persistent=False)


def extended(seed):
    torch.manual_seed(seed)
    model = random_model()
    model.model.layers["0"].mine, model.model.layers["1"].mlp.mine = Mine(), Mine()
    model.register_buffer("root_mine", torch.randn(2))  # Every pipeline stage keeps this one.
    return model


def added(tensors):
    return {name: tensor for name, tensor in tensors.items() if "mine" in name}


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    save_pretrained(extended(0), folder := tmp_path_factory.mktemp("added"))
    return folder


def test_added_tensors_are_saved_under_their_names(saved):
    assert not differing(added(tensors_in(saved)), added(extended(0).state_dict()))


def test_a_model_with_the_same_modules_loads_every_bit(saved):
    load_weights(model := extended(1), saved)
    assert not differing(model.state_dict(), extended(0).state_dict())


def test_a_plain_load_names_an_added_tensor_and_the_fix(saved):
    with pytest.raises(UsageError, match=r"load_weights(.|\n)*unknown: .*mine\."):
        load_pretrained(saved)


def test_an_added_tensor_that_the_folder_lacks_is_named(tmp_path):
    with pytest.raises(UsageError, match=r"missing: .*mine\.experts\.0\.bias"):
        load_weights(extended(0), our_folder(tmp_path))


def test_dtype_casts_added_parameters_and_not_buffers(tmp_path):
    save_pretrained(extended(0), tmp_path, dtype=torch.bfloat16)
    found = [
        tensors_in(tmp_path)[f"model.layers.0.mine.{name}"].dtype
        for name in ("experts.0.bias", "mean")
    ]
    assert found == [torch.bfloat16, torch.float32]


@pytest.mark.parametrize("name", ["model.layers.0.self_attn.kv_b_proj", "model.layers.1.mlp"])
def test_a_wrapped_module_is_saved_and_loaded_under_its_new_name(tmp_path, name):
    first, second = random_model(), random_model()
    for model in first, second:
        model.set_submodule(name, nn.Sequential(model.get_submodule(name)))
    save_pretrained(first, tmp_path)
    load_weights(second, tmp_path)
    assert not differing(second.state_dict(), first.state_dict())


def load_and_save(source, root):
    for case, layout in LAYOUTS.items():
        model = parallelize(extended(1), Layout(**layout), device="cpu")
        load_weights(model, source)
        save_pretrained(model, Path(root, case))


@pytest.fixture(scope="module")
def from_ranks(saved, tmp_path_factory):
    on_ranks(2, load_and_save, str(saved), str(root := tmp_path_factory.mktemp("ranks")))
    return root


@pytest.mark.parametrize("case", LAYOUTS)
def test_added_tensors_pass_through_a_layout_unchanged(saved, from_ranks, case):
    assert not differing(tensors_in(from_ranks / case), tensors_in(saved))
