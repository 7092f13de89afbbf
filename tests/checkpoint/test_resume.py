import json
import math
import shutil
import signal
import tarfile
import threading
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.distributed.run import get_args_parser

from dsv3.checkpoint.hf.convert import convert
from dsv3.checkpoint.resume import chunks, training_state
from dsv3.cli import stopping
from dsv3.data.batches import Sequences
from dsv3.errors import NotFiniteError, UsageError
from dsv3_tools.__main__ import main as dsv3
from tests.checkpoint.folders import differing, tensors_in
from tests.checkpoint.runs import (
    after_step,
    assert_same_run,
    checkpoints,
    contents,
    copy_at_step_2,
    metrics,
    saved_tensors,
    signal_after_step,
    train,
)


@given(st.lists(st.integers(1, 5), min_size=1, max_size=3), st.data())
def test_boxes_are_exactly_the_flat_run(shape, data):
    start = data.draw(st.integers(0, math.prod(shape)))
    stop = data.draw(st.integers(start, math.prod(shape)))
    whole, found = torch.arange(math.prod(shape)).view(shape), []
    boxes = list(training_state.boxes(tuple(shape), start, stop))
    for offset, size in boxes:
        box = tuple(slice(a, a + n) for a, n in zip(offset, size, strict=True))
        found += whole[box].flatten().tolist()
    assert found == list(range(start, stop)) and len(boxes) < 2 * len(shape)


@pytest.mark.filterwarnings("error")
def test_resumed_run_is_bit_identical_and_warns_of_nothing(unbroken, halfway, capsys):
    assert train(halfway, "--resume") == 0
    assert "step 2/4" not in capsys.readouterr().out
    assert_same_run(halfway, unbroken)
    assert all(t.any() for name, t in saved_tensors(halfway, 2).items() if "_bias" in name)


def test_bfloat16_resumes_from_the_masters_and_converts_to_the_same_model(out):
    train(out, "--dtype=bfloat16")
    again = copy_at_step_2(out, out.with_name("again"))
    train(again, "--dtype=bfloat16", "--resume")
    assert_same_run(again, out)
    convert(out, out.with_name("converted"), torch.bfloat16)
    assert contents(out.with_name("converted")) == contents(out / "model")


def test_random_state_comes_back(out):
    drawn = []
    with after_step(1, lambda: torch.rand(5)), after_step(3, lambda: drawn.append(torch.rand(3))):
        train(out)
    with after_step(1, lambda: drawn.append(torch.rand(3))):
        train(copy_at_step_2(out, out.with_name("again")), "--resume")
    assert torch.equal(*drawn)


def test_steps_go_on_during_a_save_without_changing_it(unbroken, out, monkeypatch):
    write, stepped = chunks.write, threading.Event()

    def held_back(*arguments):
        assert stepped.wait(60)
        return write(*arguments)

    def look():
        assert not list(out.glob("checkpoints/step-*"))
        stepped.set()

    monkeypatch.setattr(chunks, "write", held_back)
    with after_step(3, look):
        train(out)
    torch.testing.assert_close(saved_tensors(out, 2), saved_tensors(unbroken, 2), rtol=0, atol=0)


def test_checkpoint_in_flight_outlives_a_diverging_step(out):
    def diverge():
        raise NotFiniteError("NaN")

    with after_step(3, diverge), pytest.raises(NotFiniteError):
        train(out)
    assert checkpoints(out) == ["step-2"]


@pytest.mark.parametrize("which", [signal.SIGTERM, signal.SIGINT])
def test_signal_saves_that_step_and_stops(unbroken, out, which, capsys):
    before = signal.getsignal(which)
    with signal_after_step(3, which), signal_after_step(3, which):  # Launchers repeat it.
        assert train(out, "--json") == 128 + which
    report = json.loads(capsys.readouterr().out)
    assert (report["step"], report["finished"], signal.getsignal(which)) == (3, False, before)
    assert checkpoints(out) == ["step-2", "step-3"] and not (out / "model").exists()
    with signal_after_step(1, which):  # In the last step, there is nothing left to stop.
        assert train(out, "--resume") == 0
    assert_same_run(out, unbroken)


def test_second_ctrl_c_stops_at_once(out, monkeypatch):
    monkeypatch.setattr(stopping, "ECHO_SECONDS", -1)
    twice = signal_after_step(1, signal.SIGINT), signal_after_step(1, signal.SIGINT)
    with twice[0], twice[1], pytest.raises(KeyboardInterrupt):
        train(out)


def test_finished_run_is_resumed_harmlessly_and_extended(unbroken, out, capsys):
    shutil.copytree(unbroken, out)
    (out / "model" / "config.json").unlink()  # As a kill while the model is replaced leaves it.
    assert train(out, "--resume", "--json") == 0
    assert json.loads(capsys.readouterr().out)["loss"] == metrics(unbroken)[-1]["loss"]
    assert contents(out) == contents(unbroken)
    with pytest.raises(UsageError, match="at step 4, past --steps 3"):
        train(out, "--resume", "--steps=3")
    assert contents(out) == contents(unbroken)
    with pytest.warns(UserWarning, match="--steps was 4 and is now 11"):
        train(out, "--resume", "--steps=11", "--keep-checkpoints=2")
    assert [line["step"] for line in metrics(out)] == list(range(1, 12))
    assert checkpoints(out) == ["step-10", "step-11"]


def test_other_batch_size_neither_skips_nor_repeats_data(halfway, monkeypatch):
    batch, served = Sequences.batch, []

    def spy(self, start, count, seed):
        served.extend(range(start, start + count) if seed is not None else ())
        return batch(self, start, count, seed)

    monkeypatch.setattr(Sequences, "batch", spy)
    with signal_after_step(1), pytest.warns(UserWarning, match="--batch-size was 4 and is now 3"):
        train(halfway, "--resume", "--batch-size=3")
    with pytest.warns(UserWarning, match="--batch-size was 3 and is now 5"):
        train(halfway, "--resume", "--batch-size=5")
    assert served == list(range(8, 16))


def test_other_data_seed_and_rate_are_warned_of(halfway):
    tokens = halfway.with_name("tokens.npy")
    np.save(tokens, np.load(tokens)[::-1])
    with pytest.warns(UserWarning) as caught:
        train(halfway, "--resume", "--seed=1", "--lr=0.02")
    assert [str(warning.message).split(" was ")[0] for warning in caught] == [
        "--seed",
        "--lr",
        "The data is not the one that the checkpoint",
    ]


@pytest.mark.parametrize("change", ["routed_scaling_factor=1.5", "hidden_size=1000000000"])
def test_other_model_is_refused_by_field_before_it_is_built(halfway, change):
    before, (name, value) = contents(halfway), change.split("=")
    with pytest.raises(UsageError, match=f"another model, with {name}=[0-9.]+, not {value}"):
        train(halfway, "--resume", "--set", change)
    assert contents(halfway) == before


@pytest.mark.parametrize("lines", [1.5, 2, 2.5, 4])
def test_metrics_hold_each_step_once_after_a_torn_line(unbroken, halfway, lines):
    old = (halfway / "metrics.jsonl").read_text().splitlines(keepends=True)
    torn = old[int(lines)][:20] if lines % 1 else ""
    (halfway / "metrics.jsonl").write_text("".join(old[: int(lines)]) + torn)
    train(halfway, "--resume")
    assert metrics(halfway) == metrics(unbroken)


def test_resume_without_a_checkpoint_starts_over(unbroken, halfway, capsys):
    (halfway / "checkpoints/step-2").rename(halfway / "checkpoints/.partial-0")
    for folder in (halfway, halfway.with_name("new")):
        train(folder, "--resume")
        assert "starting at step 1" in capsys.readouterr().out
        assert checkpoints(folder) == ["step-2", "step-4"]
        assert metrics(folder) == metrics(unbroken)


def test_starting_over_keeps_a_model_that_has_no_checkpoint(unbroken, out):
    shutil.copytree(unbroken, out, ignore=shutil.ignore_patterns("checkpoints"))
    with pytest.raises(UsageError, match="holds a run; choose another"):
        train(out)
    with pytest.warns(UserWarning, match="kept in .*earlier-1"):
        train(out, "--resume", "--steps=1", f"--model={out / 'model'}")
    assert contents(out / "earlier-1/model") == contents(unbroken / "model")
    assert contents(out / "model") != contents(unbroken / "model")
    assert metrics(out / "earlier-1") == metrics(unbroken) and len(metrics(out)) == 1


def test_resuming_without_the_runs_data_is_refused(out, capsys):
    out.with_name("text.txt").write_text("Some words of my own. " * 9)
    job = ["train", "--set=num_hidden_layers=1", "--seq-len=8", "--batch-size=2", f"--out={out}"]
    assert dsv3([*job, "--steps=1", f"--data={out.with_name('text.txt')}"]) == 0
    before = contents(out)
    assert dsv3([*job, "--steps=2", "--resume"]) == 2
    assert "trained with --data" in capsys.readouterr().err and contents(out) == before


def test_folder_takes_one_run_at_a_time(unbroken, out):
    def intrude():
        with pytest.raises(UsageError, match="another run is writing here"):
            train(out, "--resume")

    with after_step(1, intrude):
        train(out)
    with pytest.raises(UsageError, match="already holds a run; add --resume"):
        train(out)
    assert_same_run(out, unbroken)


def test_fine_tuning_resumes_with_its_generation_config(unbroken, out):
    source = shutil.copytree(unbroken / "model", out.with_name("source"))
    (source / "generation_config.json").write_text('{"temperature": 0.3}')
    train(out, "--model", source)
    again = copy_at_step_2(out, out.with_name("again"))
    train(again, "--model", source, "--resume")
    assert_same_run(again, out)
    shutil.rmtree(source)
    convert(again / "checkpoints/step-4", source, torch.float32)
    assert "generation_config.json" in contents(source)
    assert contents(source) == contents(out / "model")


@pytest.mark.parametrize("elements", [1, 600])  # Less than a row; three of the four experts.
def test_large_tensors_are_cut_and_joined_again(unbroken, out, monkeypatch, elements):
    monkeypatch.setattr(training_state, "CHUNK_ELEMENTS", max(elements, 100))
    monkeypatch.setattr("dsv3.checkpoint.hf.step_weights.CHUNK_ELEMENTS", elements)
    train(out, "--save-every=0")
    assert checkpoints(out) == ["step-4"]
    for name, source in ("ours", out / "checkpoints"), ("theirs", unbroken / "model"):
        convert(source, out.with_name(name), torch.float8_e4m3fn)
    assert not differing(tensors_in(out.with_name("ours")), tensors_in(out.with_name("theirs")))


def test_a_checkpoint_is_not_converted_into_itself(halfway):
    with pytest.raises(UsageError, match="outside the source"):
        convert(halfway, halfway / "checkpoints/step-2/model", torch.float32)


def test_torchrun_passes_the_flags_on():
    ours = ["--save-every", "2", "--keep-checkpoints", "1", "--resume"]
    assert get_args_parser().parse_args(["-m", "dsv3.run", *ours]).training_script_args == ours


def test_format_1_still_resumes(out):
    """Never make this file anew. Two ranks wrote it under ZeRO-1, and went on to these losses."""
    with tarfile.open(Path(__file__).with_name("format-1.tar.xz")) as archive:
        archive.extractall(out / "checkpoints", filter="data")
    model = ["num_hidden_layers=1", "first_k_dense_replace=0", "num_nextn_predict_layers=0"]
    model += ["hidden_size=8", "moe_intermediate_size=4"]
    train(out, "--resume", "--lr=0.05", *(f"--set={field}" for field in model))
    losses = {line["step"]: line["loss"] for line in metrics(out)}
    assert losses == pytest.approx({2: 3.376021, 3: 3.332575, 4: 3.279741}, abs=2e-5)


def test_resume_makes_no_weights_that_it_would_overwrite(unbroken, halfway, monkeypatch):
    monkeypatch.delattr("dsv3.cli.setup.Setup.fill")
    with monkeypatch.context() as patch:  # Memory that is never filled must never count.
        patch.setattr(torch, "empty_like", partial(torch.full_like, fill_value=math.nan))
        train(halfway, "--resume")
    assert_same_run(halfway, unbroken)


def test_a_tilde_in_out_does_not_split_the_run_over_two_folders(unbroken, out, monkeypatch):
    monkeypatch.setenv("HOME", str(out.parent))
    monkeypatch.chdir(out.parent)
    train(out, "--out=~/run")
    assert_same_run(out, unbroken)


@pytest.mark.filterwarnings("error")
def test_ids_of_another_tokenizer_do_not_replace_it_by_bytes(out):
    train(out, "--set=vocab_size=300", "--steps=1")
    assert contents(out / "model").keys() == {"config.json", "model.safetensors"}
    own = {"tiktoken.model": b"ranks", "tokenizer_config.json": b"{}"}  # As Kimi K2 has it.
    for name, data in own.items():
        (out / "model" / name).write_bytes(data)
    tuned = out.with_name("tuned")
    train(tuned, "--model", out / "model", "--set=vocab_size=300", "--steps=1")
    assert own.items() < contents(tuned / "model").items()
    assert not (tuned / "model" / "tokenizer.json").exists()
