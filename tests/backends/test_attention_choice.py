"""Which attention each backend runs, and what it holds."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

from dsv3 import Config, DeepseekV3
from dsv3.backends import AUTO_ON_GPU, attention_kernel
from dsv3.generation.batch import Batch, Chunk
from dsv3.torch_private import lower_right_mask, peak_cpu_bytes
from dsv3_tools.__main__ import main

pytest.importorskip("triton")
from tests.kernels.helpers import Calls

META = torch.device("meta")
ONE_LAYER = replace(Config.load("tiny"), num_hidden_layers=1, num_nextn_predict_layers=0)


@pytest.mark.parametrize(
    ("backend", "tokens", "dtype", "named"),
    [
        ("triton", 2049, torch.bfloat16, "our kernel"),
        ("triton", 2049, torch.float32, "our kernel"),
        (AUTO_ON_GPU, 2049, torch.bfloat16, "cuDNN"),
        (AUTO_ON_GPU, 2048, torch.bfloat16, "our kernel"),
        (AUTO_ON_GPU, 2049, torch.float32, "SDPA"),
        (AUTO_ON_GPU, 16, torch.float32, "SDPA"),
    ],
)
def test_only_auto_leaves_long_plain_rows_and_float32_to_torch(backend, tokens, dtype, named):
    with torch.device("meta"):
        model = DeepseekV3(ONE_LAYER, backend).to(dtype)
        with Calls() as calls:
            model(torch.zeros(1, tokens, dtype=torch.int64))
    ours = named == "our kernel"
    assert ("attention" in calls.names, "cat" not in calls.names) == (ours, ours)
    assert named == attention_kernel(model.backend, ONE_LAYER, tokens, 1, dtype, META)


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("backend", [AUTO_ON_GPU, "torch", "eager"])
def test_a_long_prefill_is_kept_from_cudnn_and_evaluation_is_not(monkeypatch, backend, mode):
    attend, offered = F.scaled_dot_product_attention, []

    def spy(*arguments, **options):
        offered.append(torch.backends.cuda.cudnn_sdp_enabled())
        return attend(*arguments, **options)

    monkeypatch.setattr(F, "scaled_dot_product_attention", spy)
    with META:
        model = DeepseekV3(ONE_LAYER, backend).bfloat16()
    with mode():
        Batch(model, [[0] * 2049], 1).prefill(Chunk(slice(1), 0, 2049))
        assert offered == ([] if backend == AUTO_ON_GPU else [False])
        model(torch.zeros(1, 2049, dtype=torch.int64, device=META))
        assert offered[-1]


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ("", "cuDNN"),
        ("--cp 2", "our kernel"),
        ("--phase inference", "our kernel"),
        ("--dtype float32", "SDPA"),
        ("--dtype float32 --cp 2", "SDPA"),
    ],
)
def test_the_planner_prints_autos_choice(capsys, flags, named):
    assert main(["layouts", "--seq-len", "8192", "--layers", "1", *flags.split()]) == 0
    assert f"backend triton (attention by {named})" in capsys.readouterr().err


@pytest.mark.parametrize(("dtype", "size"), [("bfloat16", 2), ("float32", 4)])
def test_only_auto_keeps_whole_keys_and_selective_recomputation_drops_them(capsys, dtype, size):
    def kept(backend, recompute):
        flags = f"--backend {backend} --recompute {recompute} --batch-size 1 --seq-len 4096"
        layers = f"--dtype {dtype} --set num_hidden_layers=1 --set num_nextn_predict_layers=0"
        assert main(["memory", *flags.split(), *layers.split(), "--json"]) == 0
        return json.loads(capsys.readouterr().out)["stages"][0]["activation_bytes"]

    whole_keys, rotary_key = 4096 * 4 * 48 * size, 4096 * 16 * size
    extra = [kept("auto", mode) - kept("triton", mode) for mode in ("none", "selective")]
    assert extra == pytest.approx([whole_keys - rotary_key, 0], abs=64)


def test_the_mask_for_a_prefix_takes_no_memory():
    assert peak_cpu_bytes(lambda: lower_right_mask(2048, 4096)) == 0
