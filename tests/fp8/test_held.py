"""Models that hold their weights in FP8: loading, saving and generating, whole and sharded."""

import json
from pathlib import Path

import pytest
import torch

import dsv3
from dsv3.checkpoint.hf.convert import convert
from dsv3.checkpoint.hf.fp8_models import build_with, fresh_model, usual_types
from dsv3.errors import UsageError
from dsv3.fp8.linears import projections
from dsv3.parallel.build import build
from dsv3_tools.__main__ import main
from tests.checkpoint.folders import SMALL, differing, make_fp8, our_folder, rewrite, tensors_in
from tests.fp8 import oracle
from tests.fp8.oracle import E4M3, distance
from tests.ranks import on_ranks

# Halved, each of these starts inside a block and then crosses into the next.
WIDE = {
    "intermediate_size": 300,
    "moe_intermediate_size": 300,
    "v_head_dim": 72,
    "hidden_size": 132,
}
TOKENS = torch.randint(67, (2, 6), generator=torch.Generator().manual_seed(0))
LAYOUTS = [{"tp": 2}, {"ep": 2}, {"etp": 2}, {"pp": 2}]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """As published: bfloat16 beside FP8. Neighbouring blocks have scales far apart."""
    torch.manual_seed(0)
    root = tmp_path_factory.mktemp("fp8")
    convert(our_folder(root / "wide", torch.bfloat16, **WIDE), root / "fp8", E4M3)
    tensors = tensors_in(root / "fp8")
    for name in tensors:
        if name.endswith("_scale_inv"):
            tensors[name] *= 0.05 + 0.4 * torch.rand_like(tensors[name])
    rewrite(root / "fp8", tensors)
    return root / "fp8"


def test_saving_gives_back_every_tensor_bit_for_bit(folder, tmp_path):
    for number, dtype in enumerate([None, torch.float32]):
        model = dsv3.load_pretrained(folder, dtype=dtype, fp8=True)
        assert model.lm_head.weight.dtype == (dtype or torch.bfloat16)
        dsv3.save_pretrained(model.float().to("cpu", torch.float64), out := tmp_path / str(number))
        assert differing(tensors_in(out), tensors_in(folder)) == []
        assert (out / "config.json").read_text() == (folder / "config.json").read_text()
    held = {t.dtype for m in projections(model).values() for t in m.parameters()}
    assert held == {E4M3}


def test_other_types_of_scales_and_of_norms_come_back_too(folder, tmp_path):
    (source := tmp_path / "source").mkdir()
    (source / "config.json").write_text((folder / "config.json").read_text())
    tensors = tensors_in(folder)
    tensors |= {n: t.to(torch.float8_e8m0fnu) for n, t in tensors.items() if "_scale_inv" in n}
    tensors["model.norm.weight"] = torch.rand(132)
    rewrite(source, tensors)
    model = dsv3.load_pretrained(source, fp8=True)
    assert distance(model(TOKENS), dsv3.load_pretrained(source)(TOKENS)) < 0.3
    dsv3.save_pretrained(model, tmp_path / "out")
    assert differing(tensors_in(tmp_path / "out"), tensors) == []


def test_a_wide_folder_is_quantised_as_convert_does(folder, tmp_path):
    convert(folder.parent / "wide", tmp_path / "converted", E4M3)
    dsv3.save_pretrained(dsv3.load_pretrained(folder.parent / "wide", fp8=True), tmp_path / "ours")
    assert differing(*(tensors_in(tmp_path / name) for name in ("ours", "converted"))) == []
    assert dsv3.load_pretrained(tmp_path / "ours")(TOKENS).isfinite().all()


def test_fresh_weights_are_the_seeds_own():
    wide, held = (
        dsv3.DeepseekV3(SMALL, seed=3).state_dict(),
        fresh_model(SMALL, seed=3).state_dict(),
    )
    for name, weight in wide.items():
        if held[name].dtype == E4M3:
            found = oracle.numbers((held[name], held[f"{name}_scale_inv"]), (128, 128))
            assert distance(found, weight) < 0.04
        else:
            assert torch.equal(held[name], weight)


def test_a_linear_multiplies_by_the_folders_own_numbers(folder):
    name, x = "model.layers.0.mlp.down_proj", torch.randn(5, 300, requires_grad=True)
    weight = dsv3.load_pretrained(folder).get_submodule(name).weight.double()
    y = dsv3.load_pretrained(folder, dtype=torch.float32, fp8=True).get_submodule(name)(x)
    assert distance(y, oracle.rounded(x.detach()) @ weight.T) < 1e-6
    assert distance(torch.autograd.grad(y.sum(), x)[0], weight.sum(0).expand(5, -1)) < 1e-6


@pytest.mark.parametrize("backend", ["torch", "triton"])
def test_decoding_follows_a_whole_pass(folder, backend):
    if backend == "triton" and (not pytest.importorskip("triton") or torch.cuda.is_available()):
        pytest.skip("needs the interpreter")
    model, seen = dsv3.load_pretrained(folder, dtype=torch.float32, backend=backend, fp8=True), []
    with model.lm_head.register_forward_hook(lambda *call: seen.append(call[2].flatten())):
        out = dsv3.generate(model, TOKENS[:1], 2, end_tokens=[])
    wide = dsv3.load_pretrained(folder, backend="eager")(out[:, :-1])[0, -2:]
    assert 1e-3 < distance(torch.stack(seen), wide) < 0.15


def sharded(folder, out):
    whole, errors = dsv3.load_pretrained(folder, dtype=torch.float32, fp8=True), []
    with torch.no_grad():
        logits, tokens = whole(TOKENS), dsv3.generate(whole, TOKENS, 4, speculate=True)
        for number, sizes in enumerate(LAYOUTS):
            layout = dsv3.Layout(**sizes)
            loaded = dsv3.load_pretrained(folder, dtype=torch.float32, layout=layout, fp8=True)
            errors.append(distance(loaded(TOKENS), logits))
            assert layout.pp > 1 or torch.equal(dsv3.generate(loaded, TOKENS, 4), tokens)
            dsv3.save_pretrained(loaded, Path(out, str(number)))
        errors.append(distance(dsv3.parallelize(whole, dsv3.Layout(ep=2, tp=2))(TOKENS), logits))
    dsv3.save_pretrained(whole, Path(out, str(len(LAYOUTS))))
    with pytest.raises(UsageError, match="zero=3 and compile are for training"):
        dsv3.load_pretrained(folder, layout=dsv3.Layout(zero=3), fp8=True)
    return errors


def test_shards_that_start_inside_a_block(folder, tmp_path):
    errors = on_ranks(2, sharded, str(folder), str(tmp_path))[0]
    assert max(errors) < 1e-3, errors
    for number in range(len(errors)):
        assert differing(tensors_in(tmp_path / str(number)), tensors_in(folder)) == []


def test_v3_in_fp8_holds_about_half_of_bfloat16s_bytes():
    config, options = dsv3.Config.load("deepseek-v3"), {"device": "meta", "dtype": torch.bfloat16}
    narrow, wide = (
        sum(t.nbytes for t in model.state_dict().values())
        for model in (build_with(config, usual_types(config), **options), build(config, **options))
    )
    print(narrow, wide)
    assert narrow / wide < 0.55


def test_the_command_generates_what_the_function_does(folder, capsys):
    flags = ["generate", "--fp8", "--prompt-ids", "1,2,3", "--max-new-tokens", "4", "--json"]
    assert main([*flags, "--model", str(folder), "--dtype", "bfloat16", "--device", "cpu"]) == 0
    found = json.loads(capsys.readouterr().out)["results"][0]["token_ids"]
    assert (
        found
        == dsv3.generate(dsv3.load_pretrained(folder, fp8=True), [[1, 2, 3]], 4)[0][3:].tolist()
    )
    assert main(flags) == 0


def test_what_cannot_be_held_or_trained_is_refused(folder, tmp_path):
    with pytest.raises(UsageError, match=r"Trainer\(model, fp8=True\)"):
        dsv3.Trainer(dsv3.load_pretrained(folder, fp8=True))
    make_fp8(our_folder(tmp_path), block=(8, 16))
    with pytest.raises(UsageError, match=r"128×128 blocks.*without fp8"):
        dsv3.load_pretrained(tmp_path, fp8=True)
