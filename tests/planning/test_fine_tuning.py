"""`memory`, `plan` and `layouts` with the flags for LoRA and the optimizer."""

import json
import shlex

import pytest

from dsv3 import Config
from dsv3.cli.main import parse
from dsv3.optim import assignment
from dsv3.optim.muon import flops_of
from dsv3.planning import memory
from dsv3_tools.__main__ import COMMANDS, main
from tests.planning.real_runs import job_of


def answer(capsys, flags):
    assert main([*flags.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_an_adapter_on_v3s_attention_adds_under_5_percent_to_its_frozen_weights(capsys):
    stage = answer(capsys, "memory --model deepseek-v3 --lora-rank 16 --seq-len 8")["stages"][0]
    frozen = 2 * sum(p.numel() for p in memory.meta_model(Config.load("deepseek-v3")).parameters())
    assert frozen < stage["static_bytes"] < 1.05 * frozen
    assert not stage["gradients"]["expert"] and not stage["optimizer_state"]["expert"]


def test_fp8_halves_a_frozen_base_and_muon_the_state_of_the_experts(capsys):
    flags = "--lora-rank 4", "--lora-rank 4 --fp8", "--optimizer adamw", "--optimizer muon"
    bf16, fp8, adamw, muon = (answer(capsys, f"memory {x}")["stages"][0] for x in flags)
    for half, whole, what in (fp8, bf16, "parameters"), (muon, adamw, "optimizer_state"):
        assert half[what]["expert"] == pytest.approx(whole[what]["expert"] / 2, rel=0.01)


def test_muons_scratch_memory_is_bounded_by_a_round_however_deep_the_model(monkeypatch):
    monkeypatch.setattr(assignment, "ROUND_ELEMENTS", 2**16)
    flags = "--optimizer muon --tp 2 --zero 3 --set num_hidden_layers="
    shallow, deep = (memory._muon_scratch(job_of(f"{flags}{n}")[0], 0) for n in (3, 9))
    assert 4 * 2**16 < deep < 1.2 * shallow < 8 * 4 * 2**16


def test_layouts_shows_muons_traffic_and_each_matrixs_flops_once_over_the_ranks(capsys):
    flags = "layouts --tp 2 --set num_hidden_layers=2 --batch-size 2 --seq-len 8"
    adamw = answer(capsys, flags)
    ranks = [answer(capsys, f"{flags} --optimizer muon --rank {rank}") for rank in (0, 1)]
    shapes = [p["global_size"] for p in adamw["parameters"] if "layers" in p["name"]]
    flops = [found["totals"]["optimizer_flops"] for found in ranks]
    assert sum(flops) == sum(flops_of(shape) for shape in shapes if len(shape) > 1)
    assert min(flops) > 0.8 * max(flops)
    assert ranks[0]["totals"]["attention_flops"] == adamw["totals"]["attention_flops"]
    added = [row for row in ranks[0]["collectives"] if row not in adamw["collectives"]]
    assert {(row["op"], row["pass"]) for row in added} == {
        ("all_to_all", "step"),
        ("broadcast", "step"),
    }


def test_layouts_shows_no_weight_gradient_of_a_frozen_weight(capsys):
    rows = answer(capsys, "layouts --lora-rank 4 --lora-targets o_proj,experts --ep 2")["linears"]
    names = {row["name"] for row in rows if row["pass"] == "wgrad"}
    assert names and all(".lora_" in name for name in names)


def test_plans_command_carries_the_flags_and_its_peak_is_memorys(capsys):
    recipe = "--lora-rank 4 --lora-alpha 8 --lora-targets o_proj,experts --optimizer muon"
    fixed = "--world-size 2 --tp 1 --ep 1 --pp 1 --recompute none --top 1"
    best = answer(capsys, f"plan {fixed} {recipe}")["layouts"][0]
    assert recipe in best["command"]
    assert parse("dsv3", COMMANDS, shlex.split(best["command"].partition("dsv3.run ")[2]))
    checked = answer(capsys, f"memory --world-size 2 {' '.join(best['flags'])}")
    assert checked["peak_bytes"] == best["peak_bytes"]


@pytest.mark.parametrize("command", ["memory", "plan"])
@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--lora-rank 4 --qk-clip 100", "LoRA keeps frozen"),
        ("--lora-rank 4 --lora-targets o_prog", "o_proj"),
        ("--lora-rank 4 --lora-targets layers.3.self_attn.o_proj", "in one layer only"),
        ("--lora-alpha 4", "needs --lora-rank"),
    ],
)
def test_what_cannot_be_estimated_is_refused(capsys, command, flags, message):
    assert main([command, *flags.split()]) == 2
    assert message in capsys.readouterr().err
