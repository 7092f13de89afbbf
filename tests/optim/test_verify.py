"""`verify` with the flags for LoRA and the optimizer: what it passes, and what it would catch."""

import json

import pytest

from dsv3.optim import muon
from dsv3.verification import compare, update
from dsv3_tools.__main__ import main

SMALL = "--set num_hidden_layers=2 --batch-size 2 --seq-len 16 --device cpu --json"


def verify(capsys, flags):
    status = main(["verify", *SMALL.split(), *flags.split()])
    found = json.loads(capsys.readouterr().out)
    assert status == (not found["ok"])
    return found


@pytest.mark.parametrize("more", ["", "--fp8", "--dtype bfloat16 --lora-rank 1"])
def test_it_compares_both_factors_of_each_adapter_and_nothing_frozen(capsys, more):
    found = verify(capsys, f"--lora-rank 4 --lora-targets o_proj,experts --optimizer muon {more}")
    assert found["ok"]
    for kind in "gradient", "update":
        names = {c["name"].rpartition(".")[2][:6] for c in found["checks"] if c["kind"] == kind}
        assert names == {"lora_A", "lora_B"}


def test_a_wrong_gradient_of_a_shows_although_a_fresh_b_is_zero(capsys, monkeypatch):
    def doubled(trainer, kind, expected, limit, read, masters=compare._masters):
        def wrong(master):
            return read(master) * (1 + (kind == "gradient" and "lora_A" in master.name))

        return masters(trainer, kind, expected, limit, wrong)

    monkeypatch.setattr(compare, "_masters", doubled)
    assert "lora_A" in verify(capsys, "--lora-rank 4")["first_fault"]["name"]


@pytest.mark.parametrize(
    ("module", "name", "fault"),
    [(muon, "ITERATIONS", 4), (update, "clip_heads", lambda *_: None)],
    ids=["muon", "qk-clip"],
)
def test_a_wrong_update_shows_although_no_logit_is_near_the_limit(
    capsys, monkeypatch, module, name, fault
):
    flags = "--optimizer muon --qk-clip 100"
    found = verify(capsys, flags)
    assert found["ok"] and "max_logit" in {check["name"] for check in found["checks"]}

    def faulty(*args):
        monkeypatch.setattr(module, name, fault)
        return update.trial_update(*args)

    monkeypatch.setattr(compare, "trial_update", faulty)
    assert verify(capsys, flags)["first_fault"]["kind"] == "update"
