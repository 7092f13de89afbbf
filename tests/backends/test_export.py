"""A block and the whole model export with a dynamic length, and load in a fresh process."""

import sys
from dataclasses import replace

import pytest
import torch

import dsv3
from tests.backends.test_tracers import CONFIG, DEVICE, assert_same
from tests.ranks import run

LOAD = """
import sys
{imports}
for name in sys.argv[1:]:
    module = torch.export.load(name + ".pt2").module()
    results = []
    for inputs in torch.load(name + ".in"):
        module.zero_grad()
        out = module(*inputs)
        out = out[0] if isinstance(out, tuple) else out
        out.square().sum().backward()
        grads = dict((n, p.grad) for n, p in module.named_parameters() if p.grad is not None)
        results.append(grads | dict(out=out))
    torch.save(results, name + ".out")
"""
LENGTH = torch.export.Dim("length", min=2, max=163840)
VARIANTS = {
    "dense": CONFIG,
    "scaled": replace(
        CONFIG,
        llama_4_scaling_beta=0.1,
        rope_scaling={"type": "yarn", "factor": 2.0, "original_max_position_embeddings": 4},
    ),
}


def inputs_of(part, length, config):
    if part == "model":
        return (torch.randint(config.vocab_size, (2, length), device=DEVICE),)
    h = torch.randn(2, length, config.hidden_size, device=DEVICE)
    return h, dsv3.rotary_at(torch.arange(length, device=DEVICE)[None], config)


def exported(part, backend, config, **options):
    if backend == "triton":
        pytest.importorskip("triton")
    model = dsv3.DeepseekV3(config, backend, seed=0).to(DEVICE)
    module, inputs = model if part == "model" else model.model.layers[1], inputs_of(part, 9, config)
    shapes = torch.export.ShapesCollection()
    for x in inputs[0], *(inputs[1] if inputs[1:] else ()):
        shapes[x] = {1: LENGTH}
    return module, torch.export.export(module, inputs, dynamic_shapes=shapes, **options)


def results(module, inputs):
    module.zero_grad()
    out = module(*inputs)
    out = out[0] if isinstance(out, tuple) else out
    out.square().sum().backward()
    return {n: p.grad for n, p in module.named_parameters() if p.grad is not None} | {"out": out}


@pytest.mark.parametrize(
    ("backend", "variant", "imports"),
    [
        ("torch", "dense", "import dsv3; assert 'torch' not in sys.modules; import torch"),
        pytest.param("triton", "dense", "import torch, dsv3", marks=pytest.mark.sweep),
        pytest.param(
            "torch",
            "scaled",
            "import torch.export.pt2_archive._package, dsv3",
            marks=pytest.mark.sweep,
        ),
    ],
)
def test_a_saved_program_gives_the_same_at_other_lengths(backend, variant, imports, tmp_path):
    wanted, config = {}, VARIANTS[variant]
    for part in "model", "block":
        module, program = exported(part, backend, config)
        torch.export.save(program, tmp_path / f"{part}.pt2")
        inputs = [inputs_of(part, length, config) for length in (2, 70)]
        torch.save(inputs, tmp_path / f"{part}.in")
        wanted[tmp_path / part] = [results(module, each) for each in inputs]
    done = run([sys.executable, "-c", LOAD.format(imports=imports), *map(str, wanted)])
    assert done.returncode == 0, done.stderr[-3000:]
    for name, each in wanted.items():
        for found, exact in zip(torch.load(f"{name}.out"), each, strict=True):
            assert found.keys() == exact.keys()
            assert_same([found[key] for key in exact], exact.values())


@pytest.mark.sweep
@pytest.mark.parametrize("backend", ["torch", "triton"])
@pytest.mark.parametrize("way", ["strict", "no_grad", "sparse"])
def test_other_ways_to_export(backend, way):
    config = replace(CONFIG, index_topk=4, index_n_heads=16) if way == "sparse" else CONFIG
    with torch.set_grad_enabled(way != "no_grad"):
        module, program = exported("model", backend, config, strict=way == "strict")
    for length in 3, 21:
        inputs = inputs_of("model", length, config)
        found, exact = results(program.module(), inputs), results(module, inputs)
        assert_same([found[key] for key in exact], exact.values())
