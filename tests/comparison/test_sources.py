"""Our own models and saved files as the other side, and the command."""

import json
from copy import deepcopy

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

import dsv3
from dsv3.errors import UsageError
from dsv3_tools.__main__ import main
from tests.backends.own_backends import Wrong
from tests.comparison.conftest import TOKENS
from tests.comparison.test_planted_faults import SPARSE, in_backward_only, plant

pytestmark = pytest.mark.filterwarnings("ignore:.*prediction")
SHORT = "compare --device cpu --set num_hidden_layers=2 --seq-len 16"


def on(reference, backend, dtype=torch.float32):
    other = deepcopy(reference).to(dtype)
    other.backend = backend
    return other


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize("backend", ["torch", pytest.param("triton", marks=pytest.mark.sweep)])
def test_our_backends_match(reference, backend, dtype):
    device = "cuda" if torch.cuda.is_available() else "cpu"
    report = dsv3.compare(reference, on(reference, backend, dtype).to(device), TOKENS[:, :20])
    assert report.first is None and report.dtype in str(dtype)


def test_a_users_kernel_is_named_and_neither_model_changes(reference):
    other, before = on(reference, Wrong, torch.bfloat16), list(reference.parameters())
    logits = other(TOKENS)
    assert dsv3.compare(reference, other, TOKENS).first == f"{SPARSE}.mlp.experts"
    assert other(TOKENS).equal(logits) and other.training
    assert all(a is b for a, b in zip(before, reference.parameters(), strict=True))
    assert all(p.grad is None for p in (*before, *other.parameters()))
    with torch.inference_mode():
        assert dsv3.compare(reference, other, TOKENS + 0, tolerance=100).first is None


def test_frozen_recomputed_and_compiled_wrappers_are_seen_through(reference):
    other = dsv3.parallelize(on(reference, "torch"), dsv3.Layout(recompute="selective"))
    plant(other.requires_grad_(False), f"{SPARSE}.self_attn.q_b_proj", in_backward_only(2))
    report = dsv3.compare(reference, torch.compile(other), TOKENS)
    assert (report.first_forward, report.first) == (None, f"{SPARSE}.self_attn.q_b_proj")


def outputs_of(model, wanted=lambda name: True):
    """As a user of another framework would save them: float32 arrays by the modules' names."""
    found = {"tokens": TOKENS.numpy()}

    def keep(name):
        return lambda _, __, out: found.update({name: out.detach().float().numpy()})

    for name, _ in model.named_modules():
        if wanted(name):
            model.get_submodule(name).register_forward_hook(keep(name))
    model(TOKENS)
    return found


def is_layer(name):
    return name.rpartition(".")[0] == "model.layers" or name in ("model.embed_tokens", "lm_head")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("fault", [None, SPARSE])
def test_a_file_of_the_layers_outputs_names_the_layer(reference, theirs, dtype, fault, tmp_path):
    if fault:
        plant(theirs, f"{fault}.self_attn.o_proj", lambda x: 1.5 * x)
    np.savez(tmp_path / "theirs.npz", **outputs_of(theirs.to(dtype), is_layer))
    report = dsv3.compare(reference, tmp_path / "theirs.npz")
    assert {check.module for check in report.checks if check.cause} == {fault} - {None}
    assert report.dtype in str(dtype)


def test_a_saved_file_matches_until_a_tensor_in_it_is_changed(tmp_path, capsys):
    path = tmp_path / "all.safetensors"
    assert main(f"{SHORT} --backend torch --save {path}".split()) == 0
    tensors = load_file(path)
    for key, first in {
        None: None,
        f"{SPARSE}.mlp.gate.weights": f"{SPARSE}.mlp.gate",
        f"{SPARSE}.self_attn.o_proj.input": f"{SPARSE}.self_attn",
        f"{SPARSE}.mlp.experts.up_proj.grad": f"{SPARSE}.mlp.experts",
    }.items():
        save_file(tensors | ({key: 1.01 * tensors[key]} if key else {}), path)
        capsys.readouterr()
        command = f"compare --device cpu --set num_hidden_layers=2 --other {path} --json"
        assert main(command.split()) == bool(first)
        assert json.loads(capsys.readouterr().out)["first"] == first


@pytest.mark.parametrize(
    ("tensors", "message"),
    [
        ({"model.layer.1": torch.zeros(96, 48)}, r"no 'model.layer.1'. Did you mean"),
        ({SPARSE: torch.zeros(2, 48, 47)}, r"is \[2, 48, 47\]"),
        ({}, "no activations"),
        ({f"{SPARSE}.grad_input": torch.zeros(96, 48)}, "lm_head.grad_output"),
        ({f"{SPARSE}.mlp.gate.weights": torch.zeros(96, 4)}, "Save both"),
        ({"tokens": TOKENS.flip(0)}, "other tokens"),
    ],
)
def test_a_file_that_would_go_unchecked_is_refused(reference, tensors, message, tmp_path):
    save_file(tensors, tmp_path / "bad.safetensors")
    with pytest.raises(UsageError, match=message):
        dsv3.compare(reference, tmp_path / "bad.safetensors", TOKENS)


@pytest.mark.parametrize("name", ["a.npz", "a.safetensors", "a.pt"])
def test_no_pickle_is_opened(reference, name, tmp_path):
    with (tmp_path / name).open("wb") as file:
        np.savez(file, tokens=np.array([{}]))
    with pytest.raises(UsageError, match="must be safetensors"):
        dsv3.compare(reference, tmp_path / name)


@pytest.mark.parametrize(
    "flags",
    [
        "--other transformers",
        "--other transformers --dtype bfloat16",
        "--fp8",
        f"--data {__file__}",
    ],
)
def test_the_command_finds_nothing_in_right_models(flags, capsys):
    assert main(f"{SHORT} {flags}".split()) == 0
    assert "In backward, all" in capsys.readouterr().out


def test_the_command_names_and_draws_a_fault(tmp_path, capsys):
    flags = f"--backend tests.backends.own_backends:Wrong --plot {tmp_path}/errors.svg"
    assert main(f"{SHORT} {flags}".split()) == 1
    assert f"off in forward is {SPARSE}.mlp.experts." in capsys.readouterr().out
    assert f"{SPARSE}.mlp.experts is off" in (tmp_path / "errors.svg").read_text()
