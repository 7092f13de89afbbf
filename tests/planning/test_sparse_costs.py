"""What the planner says of sparse attention, beside counts of real runs and of the equations."""

import json

import pytest
import torch
from torch import nn

import dsv3
from dsv3.torch_private import peak_cpu_bytes
from dsv3_kernels import chunks, twins
from dsv3_kernels.twins import sparse
from dsv3_tools.__main__ import main

S, K, H, W, C = 32, 8, 2, 24, 16


def flops(module, device):
    q, k, weights = (
        torch.randn(1, S, *size, device=device, requires_grad=True) for size in ((H, W), (W,), (H,))
    )
    with dsv3.record(nn.Identity()) as report:
        chosen = module.index_topk(q, k, weights, K)
        module.sparse_attention(q, k, chosen, C).sum().backward()
        module.index_scores(q, k, weights, chosen).backward(module.attention_mass(q, k, chosen))
    return report.attention_flops


def test_one_block_of_a_twin_counts_for_as_many_as_really_run(monkeypatch):
    monkeypatch.setattr(sparse, "LEAST", 4 * K * W)
    # Real recomputation stops before a block's last product, which backward doesn't need.
    with torch.utils.checkpoint.set_checkpoint_early_stop(False):
        assert flops(twins, "meta") == pytest.approx(flops(twins, "cpu"), rel=1e-3)


def test_the_kernels_count_each_product_that_they_make():
    ops = pytest.importorskip("dsv3_kernels.ops")
    attention, mass, scores = (W + C) + 5 * W, 2 * W, W + 3 * W
    choice = S * (S + 1) // 2 * W
    assert flops(ops, "meta") == 2 * H * (choice + S * K * (attention + mass + scores))


def test_the_scratch_that_is_counted_is_what_backward_allocates():
    backward = pytest.importorskip("dsv3_kernels.sparse.backward")
    from dsv3_kernels.target import Target, pinned

    class Idle(Target):
        def launch(self, *args, **options):
            pass

    q, latents = torch.zeros(1, 128, 16, 192), torch.zeros(1, 128, 192)
    indices, out = torch.zeros(1, 128, 128, dtype=torch.int32), torch.zeros(1, 128, 16, 128)
    args = q, latents, indices, out, torch.zeros(1, 128, 16), out, 1.0
    with pinned(Idle(90)):
        peak = peak_cpu_bytes(lambda: backward.sparse_attention_grad_op._function(*args))
    counted = chunks.scratch_bytes("dsv3::sparse_attention_grad", args)
    assert counted == pytest.approx(peak - q.nbytes - latents.nbytes, rel=0.1)


@pytest.mark.sweep
def test_a_plan_knows_that_the_twins_are_slow(capsys):
    def seconds(backend):
        model = "--model glm-5 --set num_hidden_layers=1 --set num_nextn_predict_layers=0"
        fixed = "--world-size 1 --gpu h200 --batch-size 1 --seq-len 8192 --recompute none --top 1"
        assert main(f"plan {model} {fixed} --backend {backend} --json".split()) == 0
        return json.loads(capsys.readouterr().out)["layouts"][0]["estimated_seconds"]["compute"]

    assert seconds("torch") > 2 * seconds("triton")
