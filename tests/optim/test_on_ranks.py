"""Optimizers and `state_dict` under each layout, against one rank."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch.distributed.tensor import DTensor

from dsv3 import Trainer
from tests.optim.cases import error, model_for, optimizer_for, step, trainer_for
from tests.ranks import on_ranks

LAYOUTS = {
    "one": None,
    "tp": {"tp": 2},
    "sp": {"tp": 2, "sp": True},
    "ep": {"ep": 2},
    "pp": {"pp": 2},
    "zero1": {"zero": 1},
    "zero3": {"zero": 3},
    "tp-ep": {"tp": 2, "ep": 2},
    "sp-ep-zero1": {"tp": 2, "sp": True, "ep": 2, "zero": 1},
    "tp-zero3": {"tp": 2, "zero": 3},
    "ep-zero3": {"ep": 2, "zero": 3},
    "pp-zero1": {"pp": 2, "zero": 1},
}
# An optimizer, the weights' type, and the layouts that take a step each and hand on their state.
QUICK = [
    "default bfloat16 zero1 zero3 pp zero1",
    "Muon float32 tp zero3 ep zero1",
    "Muon bfloat16 one sp",
    "muon float32 zero1 tp zero3 zero1",
    "OwnOptimizer float32 zero1",
    "AssignsData float32 zero1",
]
TORCH = "ASGD Adadelta Adafactor Adagrad Adam Adamax NAdam RAdam RMSprop Rprop SGD"
OWN = "ClipsEachTensor DecaysMatrices Decomposes MuonAndAdamW"
WIDE = [f"{kind} float32 zero1 zero3 tp zero1" for kind in f"{TORCH} {OWN}".split()]
FOUR_RANKS = [
    "default bfloat16 tp-ep sp-ep-zero1 tp-zero3 pp-zero1 ep-zero3 one",
    "Muon bfloat16 tp-ep sp-ep-zero1 tp-zero3 pp-zero1 ep-zero3 one",
    "muon float32 tp-ep sp-ep-zero1 tp-zero3 pp-zero1 ep-zero3 one",
    "Adafactor float32 tp-zero3 ep-zero3",
]


def relay(case, folder):
    """After each step: the distance from one unbroken rank, and the count of steps."""
    kind, dtype, *layouts = case.split()
    options, found = {"dtype": getattr(torch, dtype), "extras": "no scalar"}, []
    unbroken = trainer_for(kind, **options)
    for number, layout in enumerate(layouts):
        trainer = trainer_for(kind, LAYOUTS[layout], seed=number, **options)
        if number:
            state = trainer.state_dict()
            dcp.load(state, checkpoint_id=f"{folder}/{number - 1}")
            trainer.load_state_dict(state)
        step(trainer, number)
        step(unbroken, number)
        state = trainer.state_dict()
        if number + 1 < len(layouts):
            dcp.save(state, checkpoint_id=f"{folder}/{number}")
        found.append([error(trainer, unbroken), state["step"]])
    return found


def relays(cases, folder):
    return {case: relay(case, f"{folder}/{number}") for number, case in enumerate(cases)}


def holds_dtensors():
    trainer = trainer_for("default", LAYOUTS["tp"], torch.bfloat16)
    step(trainer, 0)
    held = [p for group in trainer.optimizer.param_groups for p in group["params"]]
    held += [trainer.optimizer.state[p]["exp_avg"] for p in held]
    return all(isinstance(x, DTensor) and x.dtype == torch.float32 for x in held)


def zero1_warning():
    model = model_for(LAYOUTS["zero1"])
    with pytest.warns(UserWarning) as caught:
        Trainer(model, optimizer_for("Muon", model))
    return " ".join(str(warning.message) for warning in caught)


def quick_checks(folder):
    return relays(QUICK, folder) | {"dtensors": holds_dtensors(), "warning": zero1_warning()}


@pytest.fixture(scope="module")
def quick(tmp_path_factory):
    return on_ranks(2, quick_checks, str(tmp_path_factory.mktemp("states")))


def assert_as_one_rank(ranks, case):
    for found in ranks:
        errors, steps = zip(*found[case], strict=True)
        assert all(error < 2e-6 for error in errors), (case, errors)
        assert steps == tuple(range(1, len(steps) + 1)), case


@pytest.mark.parametrize("case", QUICK)
def test_steps_and_state_handed_between_layouts_give_one_ranks_weights(quick, case):
    assert_as_one_rank(quick, case)


def test_masters_and_moments_are_float32_dtensors(quick):
    assert all(found["dtensors"] for found in quick)


def test_zero1_says_when_it_cannot_slice_the_masters(quick):
    assert "Muon needs whole tensors" in quick[0]["warning"]


@pytest.mark.slow
@pytest.mark.parametrize(("count", "cases"), [(2, WIDE), (4, FOUR_RANKS)], ids=["wide", "four"])
def test_more_optimizers_and_layouts_give_one_ranks_weights(count, cases, tmp_path):
    ranks = on_ranks(count, relays, cases, str(tmp_path))
    for case in cases:
        assert_as_one_rank(ranks, case)
