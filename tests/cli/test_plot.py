"""Each picture shows the numbers that it was given."""

import json
import re
from importlib import import_module

import numpy as np
import pytest
from matplotlib.figure import Figure

from dsv3.cli.main import parse
from dsv3_tools.__main__ import COMMANDS, main


def drawn(*words):
    args = parse("dsv3", COMMANDS, ["plot", *map(str, words)])
    import_module(f"dsv3_tools.pictures.{args.picture}").draw(figure := Figure(), args)
    return figure.axes


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def test_curves_are_the_runs_metrics(short_run):
    logged = rows(short_run / "metrics.jsonl")
    curve, held_out = drawn("loss", short_run)[0].lines
    assert curve.get_xydata().tolist() == [[row["step"], row["loss"]] for row in logged]
    assert held_out.get_xydata().tolist() == [[3, logged[-1]["eval_loss"]]]
    lines = drawn("loss", short_run, short_run / "metrics.jsonl", "--metric", "lr")[0].lines
    assert [line.get_ydata().tolist() for line in lines] == [[row["lr"] for row in logged]] * 2


def test_the_busiest_expert_of_the_worst_layer_is_the_logged_one(short_run):
    maps = [axes for axes in drawn("load", short_run, "--layers", "2") if axes.get_title()]
    busiest, experts = (axes.collections[0].get_array() for axes in maps)
    logged = [row["max_load"] for row in rows(short_run / "metrics.jsonl")]
    assert busiest.shape == (4, 3) and busiest.max(0).tolist() == pytest.approx(logged)
    assert experts.shape == (16, 3) and np.allclose(2 ** experts.max(0), busiest[1])


def test_bars_add_up_to_what_memory_reports(capsys):
    job = ["--pp", "2", "--backend", "torch", "--seq-len", "16"]
    assert main(["memory", *job, "--json"]) == 0
    stages = json.loads(capsys.readouterr().out)["stages"]
    bars = drawn("memory", *job)[0].containers
    kinds = "static", "activation", "temporary", "pipeline_buffer"
    sums = [sum(stage[f"{kind}_bytes"] for kind in kinds) / 2**20 for stage in stages]
    assert sum(kind.datavalues for kind in bars).tolist() == pytest.approx(sums)


def test_1f1b_idles_as_the_textbook_says_and_the_other_schedules_less(tmp_path):
    (tmp_path / "job.toml").write_text("micro-batch-size = 2")

    def idle(schedule):
        title = drawn("schedule", "--schedule", schedule, "--config", tmp_path / "job.toml")[
            0
        ].title
        return int(re.search(r"8 micro-batch\(es\): (\d+)%", title.get_text())[1])

    assert idle("1f1b") == idle("gpipe") == round(100 * 3 / (8 + 3))
    assert idle("1f1b") > idle("interleaved") > idle("zero-bubble")
    assert idle("interleaved") > idle("dualpipev")


def test_a_benchmarks_bars_are_speeds(tmp_path):
    case = {"suite": "s", "model": "m", "dtype": "float32", "case": "c"}
    times = {"eager": 8.0, "ours": 2.0, "failed": None}
    results = [case | {"contender": name, "median_ms": ms} for name, ms in times.items()]
    (tmp_path / "b.json").write_text(json.dumps({"hardware": "a CPU", "results": results}))
    (axes,) = drawn("bench", tmp_path / "b.json")
    assert [bar.get_width() for bar in axes.patches] == [1, 0.25]
    assert [label.get_text() for label in axes.get_yticklabels()] == ["ours", "eager"]


def test_a_run_in_progress_is_drawn_and_its_name_stays_text(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (run := tmp_path / "_é $\\x$ <b>").mkdir()
    (run / "metrics.jsonl").write_text('{"step": 1, "loss": 2}\r\n{"step": 2, "lo', "utf-16")
    assert main(["plot", "loss", run.name, "--out", "new/A.SVG"]) == 0
    assert "_é $\\x$ &lt;b&gt;" in (tmp_path / "new/A.SVG").read_text("utf-8")
    assert "last line is cut off" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("words", "log", "message"),
    [
        ("loss log --metric los", '{"step": 1, "loss": 2}', "Did you mean loss?"),
        ("loss log", '{"step": 1, "loss": "x"}', "log, line 1: loss is 'x', not a number"),
        ("loss log", 'oops\n{"step": 1, "loss": 2}', "log, line 1: not valid JSON"),
        ("loss log", "[1]", "not a log of `train`"),
        ("loss log", "", "no step has been logged"),
        ("loss .", "", "there is no metrics.jsonl here"),
        ("loss log --out log", "{}", "ends in .png"),
        ("load log", '{"step": 1, "layers": {"1": [1], "2": [1, 2]}}', "line 1: this is not a"),
        ("load log --layers 0", '{"step": 1, "layers": {"1": [1]}}', "layer 0 has none"),
        ("bench log", '{"step": 1}', "not the output of `dsv3 bench --json`"),
        ("schedule --pp 16 --tp 8", "", "give --model"),
        ("schedule --batch-size 100000 --micro-batch-size 1", "", "too many to draw"),
        ("lost log", "", "Did you mean loss?"),
    ],
)
def test_a_mistake_leaves_the_earlier_picture(words, log, message, tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "log").write_text(log)
    (picture := tmp_path / f"{words.split()[0]}.png").write_text("earlier")
    assert main(["plot", *words.split()]) == 2
    (line,) = capsys.readouterr().err.splitlines()
    assert message in line and picture.read_text() == "earlier"
