import json
import runpy
import sys

import pytest
import torch

import dsv3
from tests.ranks import ROOT, run, torchrun


def example(name):
    return runpy.run_path(str(ROOT / "examples" / name))["main"]


@pytest.mark.parametrize(("lost", "status"), [("", 0), ("out[first + 64 : end][:1] = 0", 1)])
def test_the_kernel_check_passes_and_catches_a_lost_row(lost, status, tmp_path):
    text = (ROOT / "examples/check_kernel.py").read_text()
    (script := tmp_path / "mine.py").write_text(
        text.replace("first = end", f"{lost}\n        first = end")
    )
    done = run([sys.executable, script, "--dtype", "bfloat16", "--out", tmp_path])
    assert done.returncode == status, done.stderr
    assert ("fails with 65 rows in a group" in done.stdout) == bool(lost)


def test_fine_tuning_lowers_the_loss_on_its_text(short_run, tmp_path):
    text = "One thing, and then another. " * 20
    (tmp_path / "text.txt").write_text(text)
    example("fine_tune.py")(short_run / "model", tmp_path / "text.txt", tmp_path / "tuned")
    tokens = torch.tensor([list(text.encode()[:33])])
    before, after = (
        dsv3.Trainer(dsv3.load_pretrained(folder)).evaluate(tokens)["loss"]
        for folder in (short_run / "model", tmp_path / "tuned")
    )
    assert after < before - 0.3 and (tmp_path / "tuned/tokenizer.json").exists()


def on_two_ranks(name, *arguments):
    command = torchrun(2, *arguments)
    at = command.index("dsv3.run")
    command[at - 1 : at + 1] = [ROOT / "examples" / name]
    done = run(command)
    assert done.returncode == 0, done.stderr
    return done.stdout


def last_numbers(name, ranks, capsys, *arguments):
    """The number at the end of each line that the example prints."""
    if ranks == 1:
        example(name)(*arguments)
    printed = capsys.readouterr().out if ranks == 1 else on_two_ranks(name, *arguments)
    return [float(line.split()[-1]) for line in printed.splitlines() if line[:1].islower()]


ONE_OR_TWO = pytest.mark.parametrize("ranks", [1, pytest.param(2, marks=pytest.mark.slow)])


@ONE_OR_TWO
def test_dpo_raises_the_margin(ranks, short_run, tmp_path, capsys):
    pairs = [
        {"prompt": f"Is {n} odd?", "chosen": " Yes.", "rejected": " Hm"} for n in range(1, 17, 2)
    ]
    (file := tmp_path / "pairs.jsonl").write_text("\n".join(map(json.dumps, pairs)))
    margins = last_numbers("dpo.py", ranks, capsys, short_run / "model", file, tmp_path / "out")
    assert 0 < margins[0] < margins[1] < margins[2]
    rows = torch.tensor([list(b"Is 3 odd? Yes."), list(b"Is 3 odd? Hm..")])
    before, after = (
        dsv3.Trainer(dsv3.load_pretrained(folder)).log_probs(rows)
        for folder in (short_run / "model", tmp_path / "out")
    )
    assert (after - before)[0, 8:].sum() > (after - before)[1, 8:11].sum()


@ONE_OR_TWO
def test_grpo_raises_the_reward(ranks, short_run, tmp_path, capsys):
    (file := tmp_path / "prompts.txt").write_text("A word: \nAnd one more word: \n")
    rewards = last_numbers("grpo.py", ranks, capsys, short_run / "model", file, tmp_path / "out")
    assert sum(rewards[-4:]) / 4 > sum(rewards[:4]) / 4 + 0.1, rewards


@pytest.mark.slow
def test_fine_tuning_runs_on_two_ranks(short_run, tmp_path):
    printed = on_two_ranks("fine_tune.py", short_run / "model", ROOT / "README.md", tmp_path)
    assert printed.count("step 10 ") == 1
    assert dsv3.load_pretrained(tmp_path).config == dsv3.Config.load(short_run / "model")


@pytest.mark.slow
def test_sizing_says_what_fits_and_what_does_not():
    script = ROOT / "examples/size_cluster.py"
    done = run([sys.executable, script, "deepseek-v2-lite", "--gpus", "1", "8"])
    _, one, eight = done.stdout.splitlines()
    assert "layouts fits 1 × h100" in one and 10 < float(eight.split()[1]) < 80
