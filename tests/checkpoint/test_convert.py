import argparse
import json

import pytest
import torch

from dsv3 import load_pretrained
from dsv3.checkpoint.hf.block_scales import FP8, quantise
from dsv3.checkpoint.hf.convert import convert
from dsv3.errors import UsageError
from dsv3_tools import checkpoint
from tests.checkpoint.folders import differing, make_fp8, our_folder, rewrite, tensors_in


def command(*arguments):
    parser = argparse.ArgumentParser()
    checkpoint.add_arguments(parser)
    return checkpoint.run(parser.parse_args(map(str, arguments)))


def contents(folder):
    return {path: path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def test_each_block_is_scaled_by_its_own_largest_value():
    weight = torch.randn(300, 130) * torch.logspace(-6, 2, 300)[:, None]
    weight[256:, 128:] = 0
    values, scales = quantise(weight.clone())
    assert values.dtype == FP8 and scales.shape == (3, 2)
    for i, j in ((i, j) for i in range(3) for j in range(2)):
        box = slice(128 * i, 128 * i + 128), slice(128 * j, 128 * j + 128)
        largest = weight[box].abs().max()
        torch.testing.assert_close(scales[i, j] * 448, largest, atol=1e-30, rtol=1e-6)
        back = values[box].float() * scales[i, j]
        torch.testing.assert_close(back, weight[box], atol=largest / 448 / 2**9, rtol=2**-4)


def test_fp8_becomes_bfloat16_without_its_quantization_config(tmp_path, capsys):
    meant = make_fp8(our_folder(tmp_path / "a"))
    (tmp_path / "a" / "generation_config.json").write_text("{}")
    before = contents(tmp_path / "a")
    assert command("convert", tmp_path / "a", tmp_path / "b", "--dtype", "bfloat16", "--json") == 0
    assert json.loads(capsys.readouterr().out)["tensors"] == len(meant)
    wanted = {k: v if k.endswith("_bias") else v.bfloat16() for k, v in meant.items()}
    assert not differing(tensors_in(tmp_path / "b"), wanted)
    assert "quantization_config" not in (tmp_path / "b" / "config.json").read_text()
    assert (tmp_path / "b" / "generation_config.json").exists()
    assert contents(tmp_path / "a") == before


def test_only_the_projections_become_fp8_and_stay_close(tmp_path):
    source = our_folder(tmp_path / "a", torch.bfloat16, intermediate_size=200)
    assert command("convert", source, tmp_path / "b", "--dtype", "fp8") == 0
    quantised = {k for k, v in tensors_in(tmp_path / "b").items() if v.dtype == FP8}
    assert quantised == {k for k in tensors_in(source) if "_proj" in k and "eh_proj" not in k}
    ours, theirs = (load_pretrained(tmp_path / name).state_dict() for name in "ab")
    torch.testing.assert_close(theirs, ours, atol=1e-5, rtol=2**-4)
    with pytest.raises(UsageError, match="FP8 already"):
        convert(tmp_path / "b", tmp_path / "c", FP8)


@pytest.mark.parametrize("target", ["a", "a/inside", "link", "other", "other/file", "other/file/x"])
def test_nothing_is_overwritten(tmp_path, target):
    (tmp_path / "link").symlink_to(our_folder(tmp_path / "a"))
    (tmp_path / "other").mkdir()
    (tmp_path / "other" / "file").write_text("mine")
    before = contents(tmp_path)
    with pytest.raises(UsageError, match="folder"):
        convert(tmp_path / "a", tmp_path / target, torch.bfloat16)
    assert contents(tmp_path) == before


def test_a_target_never_looks_whole_before_it_is(tmp_path):
    def interrupt(done, total):
        assert [path.name for path in (tmp_path / "b").iterdir()] == [".dsv3-partial"]
        if done == total:
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        convert(our_folder(tmp_path / "a"), tmp_path / "b", torch.bfloat16, interrupt)
    assert not (tmp_path / "b").exists()


def test_a_nan_is_not_spread_over_its_block(tmp_path):
    tensors = tensors_in(our_folder(tmp_path / "a"))
    tensors["model.layers.0.mlp.up_proj.weight"][1, 1] = torch.nan
    rewrite(tmp_path / "a", tensors)
    with pytest.raises(UsageError, match=r"layers\.0\.mlp\.up_proj\.weight holds NaN"):
        convert(tmp_path / "a", tmp_path / "b", FP8)


def test_audit_tells_by_its_status_and_prints_names_as_text(tmp_path, capsys):
    assert command("audit", our_folder(tmp_path), "--json") == 0
    assert json.loads(capsys.readouterr().out)["problems"] == []
    rewrite(tmp_path, tensors_in(tmp_path) | {"\x1b[2J[bold]": torch.ones(1)})
    assert command("audit", tmp_path) == 1
    assert "unknown: 1\n  \\x1b[2J[bold]" in capsys.readouterr().out
