"""What `dump` saves is enough to redo the call, forward and backward."""

import json

import pytest
import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file

from dsv3.backends.eager import OPERATIONS
from dsv3_kernels import twins
from dsv3_tools.__main__ import main
from tests.ranks import run, torchrun

SHORT = "--device cpu --set num_hidden_layers=2 --batch-size 2 --seq-len 8"


def dumped(path):
    with safe_open(path, "pt") as file:
        calls, tensors = json.loads(file.metadata()["calls"]), load_file(path)
    return [(c, {k: tensors[f"{n}.{k}"] for k in c["tensors"]}) for n, c in enumerate(calls)]


def dump(flags, tmp_path):
    assert main(f"dump {SHORT} {flags} --out {tmp_path}/d.safetensors".split()) == 0
    return dumped(tmp_path / "d.safetensors")


def redo(function, call, tensors):
    inputs = {k: x for k, x in tensors.items() if not k.startswith(("output", "grad_"))}
    learned = [k for k in inputs if f"grad_{k}" in tensors]
    for name in learned:
        inputs[name].requires_grad_()
    out = function(**inputs, **call["arguments"])
    out, name = (out[0], "output.weights") if isinstance(out, tuple) else (out, "output")
    found = {name: out}
    if learned:
        grads = torch.autograd.grad(out, [inputs[k] for k in learned], tensors[f"grad_{name}"])
        found |= {f"grad_{k}": grad for k, grad in zip(learned, grads, strict=True)}
    live = slice(int(inputs["offsets"][-1]) if "offsets" in inputs else None)
    for name, x in found.items():
        rows = slice(None) if name == "grad_w" else live
        assert (x - tensors[name])[rows].abs().max() <= 1e-4 * x.abs().max(), name
        assert x.any()
    return learned


def function_of(operation):
    return {
        "linear": lambda x, weight: F.linear(x, weight),
        "experts": lambda experts, pairs=None, **rest: twins.experts(ids=experts, **rest),
    }.get(operation) or getattr(twins, operation)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_operations_calls_can_be_redone(operation, tmp_path):
    sparse = "--set index_topk=3" * (operation in ("index_topk", "sparse_attention"))
    for call, tensors in dump(f"{operation} --layer 1 {sparse}", tmp_path):
        assert call["module"].startswith("model.layers.1.")
        assert redo(function_of(operation), call, tensors) or operation == "index_topk"


def test_strides_are_the_real_ones_and_recomputation_adds_no_call(tmp_path):
    ((call, _),) = dump("attention --recompute full", tmp_path)
    assert call["tensors"]["v"]["stride"] == [8 * 4 * 64, 4 * 64, 64, 1]  # Between the heads' keys.
    assert call["tensors"]["v"]["storage_offset"] == 32 and "grad_v" in call["tensors"]


@pytest.mark.parametrize("flags", ["", "--recompute selective", f"--data {__file__}"])
def test_a_module_comes_with_its_weights_and_its_own_share_of_each_gradient(flags, tmp_path):
    """The input of this projection is read by another too."""
    calls = dump(f"self_attn.q_a_proj --micro-batch-size 1 {flags}", tmp_path)
    assert len(calls) == 2
    for call, tensors in calls:
        assert redo(function_of("linear"), call, tensors) == ["x", "weight"]


@pytest.mark.parametrize("flags", ["", "--fp8", "--lora-rank 2 --dtype bfloat16"])
def test_a_whole_layer(flags, tmp_path):
    ((_, tensors),) = dump(f"model.layers.1 {flags}", tmp_path)
    names = "h", "rotary.cos", "output.0", "output.1.experts", "grad_output.0", "grad_h"
    assert tensors.keys() >= {*names, "mlp.experts.up_proj", "mlp.gate.e_score_correction_bias"}
    assert ("grad_mlp.experts.up_proj" in tensors) == ("lora" not in flags)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("grouped_mm --layer 0", "another --layer"),
        ("kv_bproj", "Did you mean kv_b_proj"),
        ("route --layer 9", "0 to 2"),
        ("route --rank 1", "torchrun"),
        ("grouped_mm --fp8", "Dump a module"),
        ("index_topk", "made no call"),
    ],
)
def test_a_mistake_is_named_and_nothing_is_written(flags, message, tmp_path, capsys):
    assert main(f"dump {SHORT} {flags} --out {tmp_path}/d.safetensors".split()) == 2
    assert message in capsys.readouterr().err and not list(tmp_path.iterdir())


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("target", "layout", "name", "size"),
    [
        ("grouped_mm", "--ep 2", "w", [8, 64, 128]),
        ("kv_b_proj", "--tp 2 --sp", "weight", [128, 32]),
        ("kv_b_proj", "--zero 3", "weight", [256, 32]),
        ("attention", "--pp 2 --split 1,1", "q", [1, 8, 4, 48]),
    ],
)
def test_another_ranks_share(target, layout, name, size, tmp_path):
    flags = f"dump {target} {SHORT} {layout} --layer 1 --rank 1 --out {tmp_path}/d.safetensors"
    done = run(torchrun(2, *flags.split(), "--json"))
    assert done.returncode == 0, done.stderr[-3000:]
    calls = dumped(tmp_path / "d.safetensors")
    assert json.loads(done.stdout)["calls"][0]["tensors"][name]["size"] == size
    for call, tensors in calls:
        assert redo(function_of(call["operation"] or "linear"), call, tensors)
