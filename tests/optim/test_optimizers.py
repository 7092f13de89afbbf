from types import SimpleNamespace

import pytest
import torch

from dsv3 import Layout, Trainer
from dsv3.errors import UsageError
from dsv3.optim.probing import is_elementwise
from tests.optim import cases
from tests.optim.cases import error, model_for, optimizer_for, step, trainer_for

MODEL = model_for()
ELEMENTWISE = "ASGD Adadelta Adagrad Adam AdamW Adamax NAdam RAdam RMSprop Rprop SGD OwnOptimizer"
WHOLE = "Muon Adafactor ClipsEachTensor DecaysMatrices Decomposes CouplesTensors MuonAndAdamW"


def probed(optimizer, **layout):
    mesh = SimpleNamespace(from_all=lambda own: [own])
    parallel = SimpleNamespace(distributed=True, mesh=mesh, layout=Layout(**layout))
    return is_elementwise(optimizer, parallel)


@pytest.mark.parametrize("kind", [*ELEMENTWISE.split(), *WHOLE.split()])
def test_an_elementwise_optimizer_is_known_by_its_behaviour(kind):
    assert probed(optimizer_for(kind, MODEL)) == (kind in ELEMENTWISE.split())


def test_a_warm_up_from_zero_does_not_make_muon_look_elementwise():
    optimizer = optimizer_for("Muon", MODEL)
    torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: step / 10)
    assert not probed(optimizer)


def test_probing_leaves_the_optimizer_and_its_hooks_alone():
    optimizer, calls = optimizer_for("Adam", MODEL), []
    optimizer.register_step_post_hook(lambda *_: calls.append(1))
    before = optimizer.state_dict()
    probed(optimizer)
    assert (optimizer.state_dict(), calls) == (before, [])


def test_an_optimizer_that_couples_tensors_is_refused_in_a_pipeline():
    with pytest.raises(UsageError, match=r"CouplesTensors couples .* pp=1"):
        probed(optimizer_for("CouplesTensors", MODEL), pp=2)


def test_assigning_to_the_data_of_a_dtensor_is_refused():
    class Normalises(cases.OwnOptimizer):
        def update(self, p, momentum):
            p.data = p.data - momentum / momentum.norm()

    with pytest.raises(UsageError, match=r"Normalises assigns to `p\.data`"):
        probed(Normalises(MODEL.parameters()))


@pytest.mark.parametrize("kind", ["LBFGS", "SparseAdam"])
def test_an_optimizer_that_cannot_step_is_refused_by_name(kind):
    with pytest.raises(UsageError, match=f"{kind} needs"):
        trainer_for(kind)


def test_a_scheduler_sets_the_rate_of_the_adopted_optimizer():
    trainer = trainer_for("SGD", dtype=torch.bfloat16)
    schedule = torch.optim.lr_scheduler.StepLR(trainer.optimizer, 1, 0.5)
    trainer.state_dict()
    step(trainer, 0)
    schedule.step()
    trainer.forward_backward(cases.TOKENS)
    assert trainer.step()["lr"] == 5e-4


def test_a_group_added_later_is_pointed_at_its_masters():
    model = model_for().bfloat16()
    first, *rest = model.parameters()
    trainer = Trainer(model, torch.optim.SGD([first]), clip=None)
    trainer.optimizer.add_param_group({"params": rest})
    expected = Trainer(whole := model_for().bfloat16(), optimizer_for("SGD", whole), clip=None)
    for each in trainer, expected:
        step(each, 0)
    assert error(trainer, expected) == 0


def test_wrapped_optimizers_with_groups_of_their_own_are_refused():
    model = model_for().bfloat16()
    optimizer = torch.optim.SGD(model.parameters())
    optimizer.inner = torch.optim.Adam(model.parameters())
    with pytest.raises(UsageError, match="list of their own groups"):
        Trainer(model, optimizer)
