"""--profile, --tensorboard, and the samples of expert load."""

import json
import shutil
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import dsv3
from dsv3.training import logs, ranges
from dsv3.training.profiling import TRACK, traced_steps
from dsv3_tools.__main__ import main
from tests.ranks import run, torchrun

SHORT = ["--batch-size=4", "--seq-len=16", "--device=cpu"]


def rows(path):
    return [json.loads(line) for line in path.read_text().splitlines()]


def nested(trace):
    """Each range as its path from the outermost. Perfetto drops ranges that merely overlap."""
    events = json.loads(trace.read_text())["traceEvents"]
    ours = [e for e in events if e["ph"] == "X" and e["tid"] == TRACK]
    paths, stack = [], []
    for event in sorted(ours, key=lambda e: (e["ts"], -e["dur"])):
        stack = [(name, end) for name, end in stack if end > event["ts"]]
        stack.append((event["name"], event["ts"] + event["dur"]))
        assert all(end >= stack[-1][1] for _, end in stack), event
        paths.append([name for name, _ in stack])
    return paths, events


@pytest.fixture(scope="module")
def watched(tmp_path_factory):
    out = tmp_path_factory.mktemp("watched") / 'a "quoted" \\name'
    flags = ["--steps=3", "--backend=eager", "--profile", "--tensorboard", "--save-every=1"]
    assert main(["train", *SHORT, *flags, "--out", str(out)]) == 0
    return out


def test_being_watched_changes_no_bit(watched, short_run):
    for a, b in zip(*(rows(out / logs.METRICS) for out in (watched, short_run)), strict=True):
        assert a | {"tokens_per_s": 0} == b | {"tokens_per_s": 0}


def test_each_pass_of_a_linear_holds_its_own_products(watched):
    paths, events = nested(watched / "profile/step-2-rank-0.json")
    calls = "stage 0, micro-batch 0", "model.layers.1", "model.layers.1.self_attn"
    calls += ("model.layers.1.self_attn.kv_b_proj",)
    assert ["step 3", "update"] in paths and ["step 3", "evaluate"] in paths
    for direction, products in ("forward", 1), ("backward", 2):
        assert ["step 2", *(f"{call} {direction}" for call in calls)] in paths
        own = next(e for e in events if e["name"] == f"{calls[-1]} {direction}")
        within = [e for e in events if own["ts"] <= e.get("ts", 0) < own["ts"] + own["dur"]]
        shapes = [e["args"]["Input Dims"][:2] for e in within if e["name"] == "aten::mm"]
        assert len(shapes) == products
        assert all(32 in a + b for a, b in shapes)  # The latent's width.


def test_nvtx_gets_the_same_ranges_and_ends_each_when_backward_has_a_thread(monkeypatch):
    started, ended, backward = [], [], torch.Tensor.backward
    monkeypatch.setattr(ranges.nvtx, "range_start", lambda n: started.append(n) or len(started))
    monkeypatch.setattr(ranges.nvtx, "range_end", ended.append)
    trainer = dsv3.Trainer(dsv3.DeepseekV3(dsv3.Config(num_hidden_layers=2), "torch"))
    with ThreadPoolExecutor(1) as pool, (watcher := ranges.Ranges(True)).following(trainer):
        monkeypatch.setattr(torch.Tensor, "backward", lambda t: pool.submit(backward, t).result())
        trainer.forward_backward(torch.randint(256, (1, 9)))
    assert sorted(ended) == list(range(1, len(started) + 1)) and set(started) == watcher.names
    assert {f"model.layers.1.mlp.experts {x}" for x in ("backward", "deferred")} <= watcher.names
    assert "model.layers.1 reduction deferred" in watcher.names
    assert not any(module._forward_hooks for module in trainer.model.modules())


def test_a_short_run_is_traced_too():
    assert [list(traced_steps(1, last)) for last in (1, 3, 99)] == [[1], [2, 3], [3, 4]]
    assert list(traced_steps(51, 99)) == [53, 54]


def test_after_resuming_each_log_has_each_step_once(watched, tmp_path):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    shutil.copytree(watched, out := tmp_path / "run")
    for step in 2, 3:
        shutil.rmtree(out / f"checkpoints/step-{step}")
    flags = ["--steps=3", "--backend=eager", "--tensorboard", "--resume"]
    assert main(["train", *SHORT, *flags, "--out", str(out)]) == 0
    assert rows(out / logs.EXPERT_LOAD) == rows(watched / logs.EXPERT_LOAD)
    first = rows(out / logs.EXPERT_LOAD)[0]
    assert list(first["layers"]) == ["1", "2", "3", "4"] and sum(first["layers"]["1"]) == 4 * 16 * 4
    shown = EventAccumulator(str(out / "tensorboard")).Reload().Scalars("loss")
    assert [(s.step, s.value) for s in shown] == [
        (row["step"], row["loss"]) for row in rows(out / logs.METRICS)
    ]


def test_load_is_sampled_about_as_often_in_any_long_run():
    for steps in 201, 2000, 99_999:
        sampled = [step for step in range(1, steps + 1) if logs.samples_load(step, steps)]
        assert 100 <= len(sampled) <= 202 and (sampled[0], sampled[-1]) == (1, steps)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("layout", "expected"),
    [
        ("--pp 2 --schedule dualpipev --recompute full", "self_attn recompute"),
        ("--tp 2 --sp --ep 2 --fp8", "mlp.fan_in forward"),
        ("--zero 3 --ep 2 --recompute selective", "mlp.experts backward"),
        ("--zero 1 --compile --set num_hidden_layers=1", "model.layers.0 backward"),
    ],
)
def test_each_rank_writes_a_trace(layout, expected, tmp_path):
    done = run(torchrun(2, *SHORT, *layout.split(), "--steps=2", "--profile", "--out", tmp_path))
    assert done.returncode == 0, done.stderr
    for rank in 0, 1:
        paths, _ = nested(tmp_path / f"profile/step-1-rank-{rank}.json")
        assert any(path[-1].endswith(expected) for path in paths)
