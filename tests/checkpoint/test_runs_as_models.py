import hashlib
import json
import os
import shutil
import tarfile
import warnings
from pathlib import Path

import pytest
import torch

from dsv3 import Config, DeepseekV3, Layout, load_pretrained, load_weights, save_pretrained
from dsv3.cli import generate
from dsv3.cli.main import parse
from dsv3.errors import UsageError
from dsv3_tools.__main__ import main
from tests.checkpoint.folders import differing, tensors_in
from tests.checkpoint.runs import saved_tensors, signal_after_step, train
from tests.ranks import on_ranks

pytestmark = pytest.mark.filterwarnings("ignore:Taking the weights")
CPU = "--device cpu --backend eager"


def reseal(step):
    names = [line.split("  ")[1] for line in (step / "SHA256SUMS").read_text().splitlines()]
    lines = (f"{hashlib.sha256((step / n).read_bytes()).hexdigest()}  {n}\n" for n in names)
    (step / "SHA256SUMS").write_text("".join(lines))


def holds(model, run, step):
    ours, saved = model.state_dict(), saved_tensors(run, step)
    return not differing(ours, {name: saved[name] for name in ours})


@pytest.fixture
def stopped_after_finishing(unbroken, out):
    shutil.copytree(unbroken, out)
    with signal_after_step(1):
        train(out, "--resume", "--steps=8")
    return out


@pytest.mark.parametrize(
    "command",
    [
        f"generate {CPU} --prompt-ids 1,2 --max-new-tokens 2 --model",
        f"generate {CPU} --prompt-ids 1,2 --max-new-tokens 2 --fp8 --model",
        f"verify {CPU} --seq-len 8 --batch-size 2 --model",
        f"train {CPU} --steps 1 --batch-size 2 --data tokens.npy --out new --model",
        "checkpoint audit",
    ],
)
def test_a_command_takes_a_stopped_run_and_names_the_step(halfway, monkeypatch, capsys, command):
    monkeypatch.chdir(halfway.parent)
    with warnings.catch_warnings(action="always"):
        assert main([*command.split(), "run"]) == 0
    assert "step-2" in "".join(capsys.readouterr())


def test_a_finished_run_gives_its_model_and_names_the_step(unbroken, capsys):
    assert main(f"generate {CPU} --prompt-ids 1 --max-new-tokens 1 --model {unbroken}".split()) == 0
    assert f"of step 4, from {unbroken / 'model'}" in capsys.readouterr().err


def test_a_config_and_a_tokenizer_are_taken_from_a_run(unbroken, halfway):
    assert Config.load(halfway) == Config.load(unbroken) == Config.load(unbroken / "model")
    command = f"generate {CPU} --prompt a --max-new-tokens 1 --tokenizer {halfway}"
    assert main(command.split()) == 0


@pytest.mark.parametrize("inside", ["", "checkpoints", "checkpoints/step-2"])
def test_the_functions_load_a_checkpoints_weights(halfway, inside):
    model = DeepseekV3(Config.load(halfway / inside))
    load_weights(model, halfway / inside)
    assert holds(model, halfway, 2) and holds(load_pretrained(halfway / inside), halfway, 2)


def test_an_earlier_finish_does_not_hide_a_later_step(stopped_after_finishing):
    os.utime(stopped_after_finishing / "model/config.json")  # As a copy may.
    with pytest.warns(UserWarning, match="weights of step 5"):
        assert holds(load_pretrained(stopped_after_finishing), stopped_after_finishing, 5)


def test_a_kill_before_the_second_model_was_saved_does_not_give_the_first(unbroken, out):
    train(shutil.copytree(unbroken, out), "--resume", "--steps=5")
    shutil.copytree(unbroken / "model", out / "model", dirs_exist_ok=True)
    assert holds(load_pretrained(out), out, 5)


def test_a_model_is_taken_where_the_last_checkpoint_found_no_room(unbroken, out):
    shutil.copytree(unbroken, out, ignore=shutil.ignore_patterns("step-4"))
    assert holds(load_pretrained(out), unbroken, 4)
    assert main(f"checkpoint convert {out} {out}-copy --dtype float32".split()) == 0
    assert holds(load_pretrained(f"{out}-copy"), unbroken, 4)


@pytest.mark.parametrize("file", ["__0_0.distcp", "config.json", "state.json"])
def test_a_damaged_checkpoint_gives_way_aloud(stopped_after_finishing, capsys, file):
    run = stopped_after_finishing
    os.truncate(run / "checkpoints/step-5" / file, 100)
    with pytest.warns(UserWarning, match="step-5 is damaged"):
        assert holds(load_pretrained(run), run, 4)
    with pytest.raises(UsageError, match="damaged"):
        load_pretrained(run / "checkpoints/step-5")
    capsys.readouterr()
    assert main(["checkpoint", "audit", str(run), "--json"]) == 1
    assert file in json.loads(capsys.readouterr().out)["problems"][0]["detail"]


def test_a_run_that_has_saved_nothing_says_so(halfway):
    shutil.rmtree(halfway / "checkpoints")
    with pytest.raises(UsageError, match="saved no checkpoint or model yet"):
        load_pretrained(halfway)


def load_under_layouts(run):
    for number, options in enumerate([{"ep": 2}, {"tp": 2}, {"zero": 3}, {"pp": 2}]):
        save_pretrained(load_pretrained(run, layout=Layout(**options)), f"{run}-{number}")
    os.environ["WORLD_SIZE"] = "2"
    command = f"generate {CPU} --ep 2 --prompt-ids 1 --max-new-tokens 1 --model {run}"
    return generate.run(parse("dsv3", {"generate": generate.__name__}, command.split()))


@pytest.mark.slow
def test_every_layout_reads_the_same_whole_checkpoint(stopped_after_finishing):
    run = stopped_after_finishing
    os.truncate(run / "checkpoints/step-5/__0_0.distcp", 100)  # Only one of the ranks checks it.
    assert on_ranks(2, load_under_layouts, str(run)) == [0, 0]
    for number in range(4):
        assert not differing(tensors_in(Path(f"{run}-{number}")), tensors_in(run / "model"))


def test_format_1_loads_as_a_model(out):
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(out / "checkpoints", filter="data")
    assert holds(load_pretrained(out), out, 2)
    assert load_pretrained(out, dtype=torch.bfloat16).lm_head.weight.dtype == torch.bfloat16
