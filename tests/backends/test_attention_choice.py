"""Which attention each backend runs, and what it holds."""

import json
from dataclasses import replace

import pytest
import torch

from dsv3 import Config, DeepseekV3
from dsv3.backends import AUTO_ON_GPU, attention_kernel
from dsv3.torch_private import lower_right_mask, peak_cpu_bytes
from dsv3_tools.__main__ import main

pytest.importorskip("triton")
from tests.kernels.helpers import Calls

ONE_LAYER = replace(Config.load("tiny"), num_hidden_layers=1, num_nextn_predict_layers=0)


@pytest.mark.parametrize(
    ("backend", "tokens", "dtype", "ours"),
    [
        ("triton", 2049, torch.bfloat16, True),
        (AUTO_ON_GPU, 2049, torch.bfloat16, False),
        (AUTO_ON_GPU, 2048, torch.bfloat16, True),
        (AUTO_ON_GPU, 2049, torch.float32, True),
    ],
)
def test_only_auto_leaves_long_plain_rows_to_cudnn(backend, tokens, dtype, ours):
    with torch.device("meta"):
        model = DeepseekV3(ONE_LAYER, backend).to(dtype)
        with Calls() as calls:
            model(torch.zeros(1, tokens, dtype=torch.int64))
    assert ("attention" in calls.names, "cat" not in calls.names) == (ours, ours)
    named = attention_kernel(model.backend, ONE_LAYER, tokens, 1, dtype, torch.device("meta"))
    assert named == ("our kernel" if ours else "cuDNN")


@pytest.mark.parametrize(("flags", "named"), [("", "cuDNN"), ("--cp 2", "our kernel")])
def test_the_planner_prints_autos_choice(capsys, flags, named):
    assert main(["layouts", "--seq-len", "8192", "--layers", "1", *flags.split()]) == 0
    assert f"backend triton (attention by {named})" in capsys.readouterr().err


def test_only_cudnn_keeps_whole_keys_and_selective_recomputation_drops_them(capsys):
    def kept(backend, recompute):
        flags = f"--backend {backend} --recompute {recompute} --batch-size 1 --seq-len 4096"
        layers = "--set num_hidden_layers=1 --set num_nextn_predict_layers=0"
        assert main(["memory", *flags.split(), *layers.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["stages"][0]["activation_bytes"]

    whole_keys, rotary_key = 4096 * 4 * 48 * 2, 4096 * 16 * 2
    extra = [kept("auto", mode) - kept("triton", mode) for mode in ("none", "selective")]
    assert extra == pytest.approx([whole_keys - rotary_key, 0], abs=64)


def test_the_mask_for_a_prefix_takes_no_memory():
    assert peak_cpu_bytes(lambda: lower_right_mask(2048, 4096)) == 0
