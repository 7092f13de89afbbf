"""The families through training runs, their checkpoints, the tools, and two ranks."""

import json

import pytest
import torch
from torch.testing import assert_close

import dsv3
from dsv3_tools.__main__ import main
from tests.families.oracles import (
    QUICK_OR_SWEEP,
    TOKENS,
    assert_same_tensors,
    config_in,
    loaded_by_transformers,
    tensors_in,
)
from tests.families.test_published_forms import in_fp8_by_matrix, in_int4
from tests.ranks import on_ranks
from tests.training.records import gradient_error, share

STEPS = "--batch-size 2 --seq-len 16 --device cpu --lr 1e-3"


def command(text, capsys):
    assert main([*text.split(), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


@pytest.mark.parametrize("family", QUICK_OR_SWEEP)
def test_a_resumed_run_and_its_checkpoint_are_of_the_family(saved, family, tmp_path, capsys):
    folder, run = saved(family)[1], tmp_path / "run"
    assert command(f"checkpoint audit {folder}", capsys)["ok"]
    command(f"train --model {folder} {STEPS} --steps 1 --out {run}", capsys)
    command(f"train --model {folder} {STEPS} --steps 2 --out {run} --resume", capsys)
    step = run / "checkpoints/step-2"
    assert command(f"checkpoint audit {step}", capsys)["ok"]
    command(f"checkpoint convert {step} {tmp_path}/converted --dtype float32", capsys)
    before, after = tensors_in(folder), tensors_in(run / "model")
    assert_same_tensors(tensors_in(tmp_path / "converted"), after)
    assert after.keys() == before.keys()
    unchanged = {name for name in before if before[name].equal(after[name])}
    assert unchanged == {name for name in before if "vision" in name or "projector" in name}
    assert config_in(run / "model") == config_in(tmp_path / "converted")
    assert config_in(run / "model")["model_type"] == family
    expected = loaded_by_transformers(family, run / "model")(TOKENS).logits
    assert_close(dsv3.load_pretrained(run)(TOKENS), expected, atol=1e-4, rtol=0)
    if family == "axk1":
        logged = json.loads((run / "expert_load.jsonl").read_text().splitlines()[0])
        assert list(logged["layers"]) == ["0", "2"]


def test_routing_is_replayed_where_dense_layers_lie_between(saved):
    model = dsv3.load_pretrained(saved("axk1")[1])
    with dsv3.record_routing(model) as seen:
        logits = model(TOKENS)
    assert seen.routed_experts.shape == (2, 21, 2, 3)
    assert_close(model(TOKENS, routed_experts=seen.routed_experts), logits)


@pytest.mark.parametrize("family", ["glm_moe_dsa", "youtu"])
def test_the_estimate_of_memory_counts_every_kind_of_layer(saved, family, capsys):
    folder = saved(family)[1]
    longer = "--set num_hidden_layers=9"
    if family == "glm_moe_dsa":
        mlps, indexers = (
            ["sparse"] * 7 + ["dense", "sparse"],
            ["full"] + ["shared"] * 5 + ["full"] * 3,
        )
        longer += f" --set mlp_layer_types={mlps} --set indexer_types={indexers}".replace(", ", ",")
    flags = f"--model {folder} {longer} --seq-len 16 --dtype float32".replace("'", '"')
    report = command(f"memory {flags}", capsys)
    held = sum(report["stages"][0]["parameters"].values())
    assert held == pytest.approx(4 * report["total_parameters"], abs=4 * 8 * 9)  # And the biases.


def faults(cases, target):
    found = []
    for number, (folder, layout) in enumerate(cases):
        one, model = (dsv3.load_pretrained(folder, layout=x) for x in (None, dsv3.Layout(**layout)))
        copies = [f"{target}/{number}-{torch.distributed.get_rank()}", f"{target}/{number}"]
        dsv3.save_pretrained(one, copies[0])
        dsv3.save_pretrained(model, copies[1])
        whole, sharded = dsv3.Trainer(one), dsv3.Trainer(model)
        rows = TOKENS[:, :17].repeat(2, 1)
        whole.forward_backward(rows)
        sharded.forward_backward(*share(sharded, rows))
        found.append(gradient_error(sharded, {n: p.grad for n, p in one.named_parameters()}))
    return found


@pytest.mark.sweep
def test_two_ranks_have_the_gradients_and_save_the_tensors_of_one(saved, tmp_path):
    mistral = in_fp8_by_matrix(saved("mistral3")[1], tmp_path / "mistral")[0]
    kimi = in_int4(saved("kimi_k25")[1], tmp_path / "kimi")[0]
    cases = [
        (mistral, {"cp": 2, "ep": 2, "recompute": "selective"}),
        (mistral, {"tp": 2, "sp": True}),
        (kimi, {"tp": 2}),
        (kimi, {"pp": 2}),
        (saved("axk1")[1], {"tp": 2, "sp": True, "ep": 2}),
        (saved("axk1")[1], {"zero": 3}),
        (saved("youtu")[1], {"pp": 2}),
        (saved("glm_moe_dsa")[1], {"pp": 2}),
    ]
    errors = on_ranks(2, faults, [(str(folder), layout) for folder, layout in cases], str(tmp_path))
    assert max(map(max, errors)) < 1e-4, errors
    for number in range(len(cases)):
        assert_same_tensors(
            tensors_in(tmp_path / str(number)), tensors_in(tmp_path / f"{number}-0")
        )
