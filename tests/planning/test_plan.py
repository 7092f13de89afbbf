import json
import re
import shlex
import subprocess

import pytest

from dsv3.cli.main import parse
from dsv3.planning import search, streams
from dsv3.planning.gpus import GPUS
from dsv3_tools import plan
from dsv3_tools.__main__ import COMMANDS, main
from tests import ranks
from tests.planning.real_runs import job_of

SMALL = "--set num_hidden_layers=2 --set num_nextn_predict_layers=0 --top 1"
PINNED = f"{SMALL} --pp 1 --tp 1 --zero 1 --recompute none --no-overlap --micro-batch-size 1"


def printed(capsys, words):
    assert main(words.split()) == 0
    return capsys.readouterr().out


def answer(capsys, *words):
    assert main([*words, "--json"]) == 0
    return json.loads(capsys.readouterr().out)


def test_layouts_fit_come_fastest_first_and_have_the_peak_that_memory_gives(capsys):
    gpus = "--world-size", "2", "--gpu-memory", "0.04", "--reserve", "0"
    found = answer(capsys, "plan", *gpus, "--top", "3", "--tp", "1")
    steps = [row["estimated_seconds"]["step"] for row in found["layouts"]]
    assert len(steps) == 3
    assert steps == sorted(steps)
    for row in found["layouts"]:
        checked = answer(capsys, "memory", *gpus, *row["flags"])
        assert checked["fits"]
        assert checked["peak_bytes"] == row["peak_bytes"]


def test_bounds_never_put_a_slower_layout_first():
    like, gpu = job_of("--device cuda --batch-size 16")[0], GPUS["a100"].filled(4)
    layouts = search.layouts(like.config, 4, like.seq_len, gpu, {"tp": 1, "ep": 2})
    candidates = [job for layout in layouts for job in search.jobs(like, layout, 1)]
    assert {job.layout.overlap for job in candidates} == {False, True}
    finder = search.Search(like.config, gpu)
    best = next(finder.fastest(candidates))
    every = [finder.cost(job).step(job, finder.stages(job)).seconds for job in candidates]
    assert best.step.seconds == min(every)


def test_the_figures_of_a_row_agree(capsys):
    words = f"plan {PINNED} --world-size 2 --ep 2 --tokens 1e9".split()
    (row,) = answer(capsys, *words)["layouts"]
    step, *parts = row["estimated_seconds"].values()
    assert step == pytest.approx(sum(parts))
    assert parts[0] == pytest.approx(sum(row["estimated_compute_seconds"].values()))
    steps = int(re.search(r"--steps (\d+)", row["command"])[1])
    assert steps == -(-(10**9) // (16 * 128))
    assert row["estimated_days"] * 86_400 == pytest.approx(steps * step, rel=1e-4)
    assert 0 < row["estimated_mfu"] < 1


def test_it_shows_its_error_its_reasons_and_whose_speeds_it_took(capsys, monkeypatch):
    monkeypatch.setattr(plan, "QUIET_SECONDS", 0)
    words = f"plan {SMALL} --world-size 1 --micro-batch-size 8 --gpu-memory 24"
    assert main(words.split()) == 0
    text, progress = capsys.readouterr()
    assert f"median error in speed is {streams.ERROR['median']:.0%}" in text
    assert re.search("wins by .* over --recompute selective .* less on launches", text)
    assert "The speeds are an H100's" in text and "Routing is even" in text
    assert "Searching 3 layouts" in progress


def test_a_layout_that_fits_only_with_even_routing_is_marked_and_skew_rules_it_out(capsys):
    words = f"plan {PINNED} --world-size 4 --ep 4 --seq-len 512 --reserve 0".split()
    peak = answer(capsys, *words)["layouts"][0]["peak_bytes"]
    words += ["--gpu-memory", str(1.001 * peak / 2**30)]
    assert "no longer fit" in answer(capsys, *words)["assumptions"][0]
    assert main([*words, "--skew", "1.5", "--dp", "4"]) == 2
    assert "activations, which a shorter --seq-len lowers" in capsys.readouterr().err


def test_the_gpus_that_are_said_to_do_will_do(capsys):
    words = f"plan {SMALL} --pp 1 --tp 1 --ep 1 --recompute full --gpu-memory 0.007 --seq-len 8"
    assert main(f"{words} --world-size 1".split()) == 2
    (message,) = capsys.readouterr().err.splitlines()
    assert "optimizer state alone" in message and "--seq-len" not in message
    enough = re.search(r"--world-size (\d+)", message)[1]
    assert answer(capsys, *words.split(), "--world-size", enough)["layouts"]


def test_amd_is_planned_for_the_torch_backend(capsys):
    text = printed(capsys, f"plan {PINNED} --world-size 1 --gpu mi300x")
    assert "backend torch" in text and "triton backend doesn't run" in text


def test_both_commands_start_a_rack_host_by_host_and_keep_the_users_text(capsys, tmp_path):
    words = f"plan {PINNED} --gpu gb200 --world-size 16 --ep 16".split()
    (row,) = answer(capsys, *words, "--data", "my $data; x")["layouts"]
    assert row["estimated_seconds"]["traffic_between_nodes"] == 0
    assert "--nproc-per-node 4 --nnodes 4" in row["command"]
    stubs = 'scontrol() { echo a; }; srun() { printf "%s\\n" "$@"; }\n'
    script = ["bash", "-c", stubs + row["slurm_script"]]
    started = subprocess.run(script, capture_output=True, text=True, check=True).stdout.splitlines()
    train = started[started.index("dsv3.run") + 1 :]
    assert train == shlex.split(row["command"].partition("-m dsv3.run ")[2])
    args = parse("dsv3", {"train": COMMANDS["train"]}, train)
    assert (str(args.data), args.gpus_per_node) == ("my $data; x", 16)


def test_memory_does_not_pass_off_its_toy_batch_as_a_fit(capsys):
    words = "memory --set num_hidden_layers=2 --gpu h100"
    toy = printed(capsys, words)
    assert "It fits" not in toy and "give your own --batch-size and --seq-len" in toy
    assert "It fits" in printed(capsys, f"{words} --batch-size 2 --seq-len 8")


@pytest.mark.parametrize(("per_node", "nodes"), [("3", True), ("4", False)])
def test_pipeline_traffic_crosses_the_nodes_of_the_printed_command(capsys, per_node, nodes):
    flags = "--world-size 4 --pp 2 --tp 1 --ep 1 --recompute none --top 1 --gpus-per-node"
    best = answer(capsys, "plan", *flags.split(), per_node)["layouts"][0]
    assert ("--nproc-per-node 2 --nnodes 2" in best["command"]) == nodes
    seconds = best["estimated_seconds"]
    assert (seconds["traffic_between_nodes"] > 0) == nodes


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--model deepseek-v3 --world-size 8 --dp 8 --pp 1 --tp 1", "more or larger GPUs"),
        ("--gpu mi300x --backend triton", "doesn't run on the mi300x"),
        ("--world-size 8 --tp 3", "does not divide 4 heads"),
        ("--world-size 7 --batch-size 3", "multiple of 7"),
        ("--gpu v100", "invalid choice"),
    ],
)
def test_hopeless_searches_say_why(capsys, flags, message):
    assert main(["plan", *flags.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.sweep
def test_v3_on_64_gpus_is_told_how_many_would_do(capsys):
    assert main(["plan", "--model", "deepseek-v3", "--world-size", "64"]) == 2
    message = capsys.readouterr().err
    assert re.search(r"(192|256) GPUs would do", message) and "--seq-len" not in message


@pytest.mark.slow
def test_printed_command_trains(capsys, tmp_path):
    best = answer(capsys, "plan", "--world-size", "2", "--device", "cpu")["layouts"][0]
    flags = shlex.split(best["command"].partition("-m dsv3.run ")[2])
    done = ranks.run(ranks.torchrun(2, *flags, "--steps", 1, "--out", tmp_path / "run"))
    assert done.returncode == 0, done.stderr


@pytest.mark.slow
def test_layouts_under_torchrun_prints_the_chosen_ranks_report_once(capsys):
    flags = "layouts", "--ep", "2", "--rank", "1", "--device", "cpu", "--seq-len", "16"
    command = [word.replace("dsv3.run", "dsv3_tools") for word in ranks.torchrun(2, *flags)]
    done = ranks.run([*command, "--json"])
    assert done.returncode == 0, done.stderr
    assert json.loads(done.stdout) == answer(capsys, *flags)


def test_a_stage_that_cannot_hold_its_state_is_not_told_to_shorten_its_sequences(capsys):
    flags = "--model moonlight --world-size 8 --pp 2 --ep 4 --split 22,5 --tp 1 --zero 1"
    flags += " --schedule 1f1b --recompute full --no-overlap --micro-batch-size 1 --seq-len 16"
    assert main(f"plan {flags} --gpu-memory 45".split()) == 2
    message = capsys.readouterr().err
    assert "whatever the batch" in message and "--seq-len" not in message


def test_too_few_micro_batches_for_a_schedule_are_named(capsys):
    flags = "--world-size 2 --pp 2 --schedule dualpipev --batch-size 2"
    assert main(f"plan {flags}".split()) == 2
    assert "too few micro-batches for pp=2 with dualpipev" in capsys.readouterr().err
