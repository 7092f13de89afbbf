import json

import pytest
import transformers  # noqa: F401  Imported under capsys, it would log to a closed stream.

from dsv3.generation import cache
from dsv3_tools.__main__ import main

FLAGS = "--device=cpu --model=tiny --batch-size=1 --seq-len=3 --repeats=1 --json"


@pytest.fixture
def bench(capsys, monkeypatch):
    from dsv3_tools.benchmarks import measure

    monkeypatch.setattr(measure, "measure_peak", lambda *_: {"tflops": 1, "gb_per_s": 1})
    monkeypatch.setattr(measure, "_peak_bytes", lambda *_: 0)

    def bench(*suites):
        main(["bench", *suites, *FLAGS.split(), "--set=num_hidden_layers=2"])
        return json.loads(capsys.readouterr().out)["results"]

    return bench


def test_every_contender_decodes_the_same_and_is_timed(bench):
    rows = bench("decode", "generate")
    assert all(row["status"] == "ok" and row["median_ms"] for row in rows), rows
    assert all(row["gb_per_s"] for row in rows if row["suite"] == "decode")
    assert len({row["case"] for row in rows if "transformers" in row["contender"]}) == 2


def test_a_fault_that_all_our_backends_share_still_shows(bench, monkeypatch):
    right = cache.up_projections
    monkeypatch.setattr(cache, "up_projections", lambda layer: [-w for w in right(layer)])
    steps = [row for row in bench("generate") if "steps" in row["case"]]
    assert {row["status"] for row in steps if "transformers" in row["contender"]} == {"wrong"}
