import pytest
import torch

from dsv3.checkpoint.resume import chunks
from dsv3.checkpoint.resume.training_state import TrainingState
from dsv3.errors import UsageError
from tests.optim.cases import error, flat, step, trainer_for


@pytest.mark.parametrize("kind", ["default", "Muon"])
def test_a_fresh_state_dict_has_the_keys_of_a_stepped_one(kind):
    trainer = trainer_for(kind)
    fresh = flat(trainer.state_dict())
    step(trainer, 0)
    assert fresh.keys() == flat(trainer.state_dict()).keys()


@pytest.mark.parametrize("kind", ["default", "Adagrad", "NAdam"])
def test_taking_and_loading_a_fresh_state_does_not_change_the_first_step(kind):
    untouched, asked, loaded = trainer_for(kind), trainer_for(kind), trainer_for(kind, seed=1)
    step(loaded, 5)
    loaded.load_state_dict(asked.state_dict())
    for trainer in untouched, asked, loaded:
        step(trainer, 0)
    assert error(asked, untouched) == error(loaded, untouched) == 0


def test_a_loaded_state_shares_no_memory_with_its_source():
    source, target = trainer_for("default"), trainer_for("default", seed=1)
    step(source, 0)
    target.load_state_dict(source.state_dict())
    for trainer in target, source:
        step(trainer, 1)
    assert error(target, source) == 0


def test_the_learning_rate_is_restored():
    source, target = trainer_for("SGD"), trainer_for("SGD")
    source.optimizer.param_groups[0]["lr"] = 0.25
    target.load_state_dict(source.state_dict())
    assert target.optimizer.param_groups[0]["lr"] == 0.25


def test_weights_set_since_the_last_step_are_in_the_masters():
    trainer = trainer_for("SGD", dtype=torch.bfloat16)
    with torch.no_grad():
        trainer.model.model.norm.weight.fill_(3)
    assert (trainer.state_dict()["model"]["model.norm.weight"] == 3).all()


def test_the_state_of_another_model_is_refused_by_name():
    with pytest.raises(UsageError, match=r"differ in model\.layers\.1\.extra"):
        trainer_for("SGD").load_state_dict(trainer_for("SGD", extras=True).state_dict())


def test_state_that_wrapped_optimizers_keep_to_themselves_is_not_silently_lost():
    trainer = trainer_for("MuonAndAdamW")
    trainer.optimizer.parts[0].state = {}
    with pytest.raises(UsageError, match=r"inner\.state = self\.state"):
        trainer.state_dict()


def test_format_1_carries_parameters_and_persistent_buffers_of_any_shape(tmp_path):
    source, target = (trainer_for("default", seed=seed, extras=True) for seed in (1, 2))
    step(source, 0)
    files = chunks.write(tmp_path, TrainingState(source.model, source._optim).own_chunks(), None)
    state, reader = TrainingState(target.model, target._optim), chunks.Reader(tmp_path, files)
    state.make_moments(1)
    state.restore(reader)
    for trainer in source, target:
        step(trainer, 1)
    assert error(target, source) == 0
    assert not any("scratch" in name for name in reader.tensors)
