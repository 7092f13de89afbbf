import json
import shlex

import pytest

from dsv3.planning import search
from dsv3.planning.cost import traffic
from dsv3.planning.gpus import GPUS
from dsv3_tools.__main__ import main
from tests import ranks
from tests.planning.real_runs import job_of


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
    like, gpu = job_of("--device cuda --batch-size 16")[0], GPUS["a100"]
    layouts = search.layouts(like.config, 4, like.seq_len, gpu, {"tp": 1, "ep": 1})
    candidates = [job for layout in layouts for job in search.jobs(like, layout, 1)]
    finder = search.Search(like.config, gpu)
    best = next(finder.fastest(candidates))
    every = [finder._profile(j).step_seconds(j, finder.stages(j.layout)) for j in candidates]
    assert sum(best.seconds.values()) == min(seconds.total() for seconds in every)


def test_traffic_leaves_the_node_only_where_the_ranks_do():
    gpu = GPUS["h100"]
    inside, between = traffic("all_reduce", 450e9, range(8), gpu).values()
    assert (inside, between) == (2 * 7 / 8, 0)
    assert list(traffic("all_to_all", 50e9, range(0, 32, 8), gpu).values()) == [0, 3 / 4]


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
        ("--model deepseek-v3 --world-size 8", "more or larger GPUs"),
        ("--world-size 8 --tp 3", "does not divide 4 heads"),
        ("--world-size 7 --batch-size 3", "multiple of 7"),
        ("--gpu v100", "invalid choice"),
    ],
)
def test_hopeless_searches_say_why(capsys, flags, message):
    assert main(["plan", *flags.split()]) == 2
    assert message in capsys.readouterr().err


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
