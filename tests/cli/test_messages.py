"""What commands say, and that the fixes which they offer work."""

import re
import shlex
from pathlib import Path

import numpy as np
import pytest

from dsv3 import Config, DeepseekV3, save_pretrained
from dsv3.errors import UsageError
from tests.checkpoint.runs import metrics
from tests.checkpoint.test_damage import file_size_limit
from tests.cli.short import MODEL, SHORT

PLAN = "plan", *MODEL, "--backend=torch", "--recompute=none", "--top=1"


@pytest.mark.parametrize(
    "command",
    [
        *(f"train --{name} ''" for name in ("data", "eval-data", "out", "config", "tokenizer")),
        *(f"{name} --model=" for name in ("train", "verify", "generate", "plan", "compile")),
        "generate --prompt-file ''",
        "memory --expert-counts ''",
        "bench --csv ''",
        "bench --compare ''",
        "checkpoint audit ''",
        "checkpoint convert '' b",
        "checkpoint convert a ''",
        "plot loss a ''",
        "plot load a --out ''",
        "train --config options.toml",
    ],
)
def test_an_empty_path_is_refused(dsv3, command):
    Path("options.toml").write_text('data = ""')
    done = dsv3(*shlex.split(command))
    assert done.status == 2 and "the path is empty" in done.err
    assert len(list(Path().iterdir())) == 2


def test_an_empty_path_is_refused_in_python(dsv3):
    with pytest.raises(UsageError, match="the path is empty"):
        save_pretrained(DeepseekV3(Config(num_hidden_layers=1)), "")


@pytest.mark.parametrize("out", [[], ["--out=my run"]])
@pytest.mark.parametrize(("limit", "every"), [(100, 1), (10_000, 1), (10_000, 0), (100_000, 0)])
def test_the_advice_after_a_first_save_that_fails_works(dsv3, out, limit, every):
    flags = *SHORT, "--steps=3", f"--save-every={every}", *out
    with file_size_limit(limit):
        done = dsv3(*flags)
    more = shlex.split(re.search("repeat the command with (.*) and it starts", done.err)[1])
    assert done.status == 2 and dsv3(*flags, *more).status == 0
    assert [row["step"] for row in metrics(Path(more[-1]))] == [1, 2, 3]


def test_the_advice_after_the_model_cannot_be_saved_works(dsv3):
    flags = *SHORT, "--steps=1", "--out=run"
    dsv3(*flags)
    with file_size_limit(10_000):
        done = dsv3(*flags, "--resume")
    more = shlex.split(re.search("with (.*) and it goes on from step-1", done.err)[1])
    assert done.status == 2 and dsv3(*flags, *more).status == 0


@pytest.mark.parametrize(
    ("before", "mistake", "advice", "fix"),
    [
        ("", "", "add (--resume) to go on", "{}"),
        ("", "", "choose another (--out)", "{}=other"),
        ("--lr=1e12", "", "add (--resume) to start it over", "{}"),
        ("--steps=2", "--resume", r"Give (--steps \d+) or more", "{}"),
        ("", "--out='my text.txt'", "give (--out) a folder", "{}=other"),
        ("", "--out='my text.txt/a'", "choose another (--out)", "{}=other"),
        ("", "--resume --set=hidden_size=8", "or another (--out)", "{}=other"),
    ],
)
def test_the_fix_for_a_runs_folder_works(dsv3, before, mistake, advice, fix):
    flags = *SHORT, "--steps=1", "--out=run"
    dsv3(*flags, *before.split())
    done = dsv3(*flags, *shlex.split(mistake))
    fix = fix.format(re.search(advice, done.err)[1])
    assert done.status and dsv3(*flags, *shlex.split(mistake), *fix.split()).status == 0


@pytest.mark.parametrize(
    ("mistake", "advice", "fix"),
    [
        ("memory --cp=2 --seq-len=9", r"multiple of 4: (\d+)", "--seq-len={}"),
        ("memory --dp=2 --batch-size=3", r"use (\d+) or", "--batch-size={}"),
        ("memory --reserve=1", "needs (--gpu)", "{}=h100"),
        ("layouts --rank=1", "a larger (--world-size)", "{}=2"),
        ("layouts --layers=9", r"from 0 to (\d+)", "--layers={}"),
        ("layouts --real-routing --device=cpu", "needs (--live)", "{}"),
        (
            "plan --world-size=2 --batch-size=3 --micro-batch-size=2 --top=1",
            r"multiple of (\d+)",
            "--batch-size={}",
        ),
    ],
)
def test_the_fix_that_a_tool_offers_works(dsv3, mistake, advice, fix):
    name, *flags = mistake.split()
    flags = name, *MODEL, "--backend=torch", "--seq-len=8", *flags
    done = dsv3(*flags)
    assert done.status == 2
    assert dsv3(*flags, fix.format(re.search(advice, done.err)[1])).status == 0


def test_random_weights_and_sample_text_are_each_named_when_it_is_so(dsv3):
    def said(*flags):
        out = dsv3(*SHORT, *flags).out
        return "weights are random" in out, "text is a sample" in out

    assert said("--steps=1", "--out=run") == (True, True)
    assert said("--steps=1", "--data=my text.txt") == (True, False)
    assert said("--steps=1", "--model=run/model") == (False, True)
    assert said("--steps=2", "--out=run", "--resume") == (False, True)


@pytest.mark.parametrize(
    "command",
    [
        (*SHORT, "--steps=1"),
        (*SHORT, "--steps=1", "--set=rope_scaling.factor=2"),
        (*PLAN, "--world-size=1"),
        ("memory", *MODEL, "--backend=torch"),
        ("layouts", *MODEL, "--backend=torch", "--layers=0"),
        ("verify", *MODEL, "--batch-size=1", "--device=cpu"),
        ("bench", "routing", *MODEL, "--model=tiny", "--device=cpu", "--repeats=0"),
    ],
    ids=lambda command: command[0],
)
def test_a_length_past_the_context_names_yarn_whose_settings_work(dsv3, command):
    flags = *command, "--set=max_position_embeddings=8", "--seq-len=20"
    done = dsv3(*flags)
    settings = re.search("warning: .*of 20 is past .* of 8.* YaRN, add (.*)", done.err)[1]
    again = dsv3(*flags, *settings.split())
    assert done.status == again.status == 0 and "YaRN" not in again.err


def test_a_length_that_comes_from_an_array_names_its_shape(dsv3):
    np.save("ids.npy", np.zeros((1, 99), int))
    flags = "train", *MODEL, "--set=max_position_embeddings=50", "--steps=1", "--batch-size=1"
    done = dsv3(*flags, "--data=ids.npy")
    assert done.status == 0 and "shape [1, 99]" in done.out and "shape [1, 99]" in done.err


def test_the_experts_of_a_prediction_module_that_is_off_are_not_called_unused(dsv3):
    for depth in 0, 1:
        flags = "--steps=1", "--mtp-weight=0", f"--set=num_nextn_predict_layers={depth}"
        assert dsv3(*SHORT, *flags, f"--out=run-{depth}").status == 0
    without, off = (metrics(Path(f"run-{depth}"))[0]["unused_experts"] for depth in (0, 1))
    assert off == without


def test_giving_the_length_silences_the_warning_about_an_arrays_shape(dsv3):
    np.save("ids.npy", np.zeros((1, 9), int))
    flags = "train", *MODEL, "--steps=1", "--batch-size=1", "--data=ids.npy"
    assert "its shape is [1, 9]" in dsv3(*flags).err
    assert "its shape" not in dsv3(*flags, "--seq-len=8").err


def test_the_advice_after_too_high_a_rate_works(dsv3):
    failed = dsv3(*SHORT, "--steps=1", "--lr=1e12", "--out=a run")
    more = shlex.split(failed.err.partition("a lower --lr and ")[2])
    assert failed.status == 1 and dsv3(*SHORT, "--steps=1", "--lr=1e-3", *more).status == 0
