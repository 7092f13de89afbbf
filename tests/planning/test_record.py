import pytest
import torch
from torch import nn

import dsv3


def passes(report):
    return sorted((row["name"], row["pass"]) for row in report.linears)


def test_any_module_is_recorded_even_where_shapes_are_alike():
    model = nn.Sequential(nn.Linear(6, 6), nn.ReLU(), nn.Linear(6, 6))
    with dsv3.record(model) as report:
        loss = model(torch.randn(2, 3, 6)).sum()
        loss.backward()
    wanted = [("0", "forward"), ("0", "wgrad"), ("2", "dgrad"), ("2", "forward"), ("2", "wgrad")]
    assert passes(report) == wanted
    assert all(next(iter(row["operands"].values()))["size"] == [2, 3, 6] for row in report.linears)
    assert report.linears[0]["gemm"]["b"]["stride"] == [1, 6]


def test_inference_mode_hides_no_linear():
    model = nn.Linear(4, 5)
    with torch.inference_mode(), dsv3.record(model) as report:
        model(torch.randn(4, 3).T)
    assert [row["operands"]["input"]["stride"] for row in report.linears] == [[1, 3]]


def test_recording_changes_no_result_and_leaves_no_hook():
    model, tokens = dsv3.DeepseekV3(dsv3.Config(), "eager"), torch.randint(256, (1, 8))
    with pytest.raises(KeyError), dsv3.record(model):
        recorded = model(tokens)
        raise KeyError
    assert torch.equal(recorded, model(tokens))
    assert not any(m._forward_hooks or m._forward_pre_hooks for m in model.modules())


@pytest.mark.parametrize("experts", ["eager", "grouped_mm"])
def test_no_product_of_transformers_deepseek_is_missed(experts):
    from transformers import DeepseekV3Config, DeepseekV3ForCausalLM

    fields = dsv3.Config(num_hidden_layers=2, num_nextn_predict_layers=0).to_dict()
    config = DeepseekV3Config(**fields, experts_implementation=experts)
    model, tokens = DeepseekV3ForCausalLM(config), torch.randint(256, (2, 8))
    with dsv3.record(model) as report:
        model(tokens).logits.sum().backward()
    weights = {
        name: p for name, p in model.named_parameters() if p.ndim > 1 and "embed" not in name
    }
    used = sum(p.numel() * (4 / 16 if p.ndim == 3 else 1) for p in weights.values())
    flops = dict.fromkeys(("forward", "dgrad", "wgrad"), 2 * 16 * used)
    assert report.totals()["linear_flops"] == flops
    assert ("model.layers.1.self_attn.kv_b_proj", "wgrad") in passes(report)
