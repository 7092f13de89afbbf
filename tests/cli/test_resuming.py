"""What --resume says when the command is not the run's own."""

import hashlib
import json
import os
import shlex
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from dsv3.checkpoint.resume.step_folder import StepFolder
from dsv3.training import fingerprints
from tests import ranks
from tests.checkpoint.runs import assert_same_run, copy_at_step_2, signal_after_step
from tests.cli.short import SHORT, TEXT, TRAIN, offered_command

DATA = "--data=my text.txt"
FIRST = *SHORT, DATA, "--steps=4", "--save-every=2"
RUN, OTHER_DATA = Path("a run"), "The data is not the one"


def without_the_command(out):
    """Leaves the checkpoints with only the settings that the first release wrote."""
    (out / "command.sh").unlink()
    for path in out.glob("checkpoints/*/state.json"):
        old = path.read_bytes()
        state = json.loads(old)
        del state["settings"]["command"], state["settings"]["tokens"]
        path.write_bytes(new := json.dumps(state).encode())
        sums, digests = path.with_name("SHA256SUMS"), (hashlib.sha256(x) for x in (old, new))
        sums.write_text(sums.read_text().replace(*(digest.hexdigest() for digest in digests)))


@pytest.fixture(params=["kept", "released"])
def stopped(request, dsv3):
    """Starts a run with these flags, and stops it at step 2."""

    def start(*flags):
        with signal_after_step(2):
            assert dsv3(*flags, "--out", RUN).status == 143
        if request.param == "released":
            without_the_command(RUN)

    return start


@pytest.mark.parametrize("again", [[], [*TRAIN, DATA, "--steps=3"], TRAIN])
def test_the_printed_command_goes_on_unchanged(dsv3, stopped, again):
    Path("options.toml").write_text("lr = 0.02\nseed = 3\nclip = 0.5")
    first = *FIRST, "--config=options.toml"
    dsv3(*first, "--out=unbroken")
    stopped(*first)
    Path("options.toml").unlink()
    shutil.copytree(RUN, "before")
    program, *words = offered_command(dsv3(*(again or ["train"]), "--resume", "--out", RUN).err)
    shutil.rmtree(RUN)
    Path("before").rename(RUN)
    done = dsv3(*words, "--backend=torch")
    assert (program, done.status, done.err) == ("dsv3", 0, "")
    assert_same_run(RUN, Path("unbroken"))


def test_the_folders_own_command_works_from_another_folder(dsv3, monkeypatch):
    with signal_after_step(1):
        dsv3(*FIRST, "--tokenizer=bytes", "--no-sp", "--split=2", "--out", RUN)
    words = shlex.split((RUN / "command.sh").read_text())
    monkeypatch.chdir("..")
    done = dsv3(*words[1:])
    assert (done.status, done.err) == (0, "") and "checkpoint of step 1" in done.out


@pytest.mark.parametrize(
    ("change", "named"),
    [("--seq-len=12", "--seq-len was 8 and is now 12"), ("--eval-data=my text.txt", "--eval-data")],
)
def test_the_same_file_is_not_called_other_data(dsv3, stopped, change, named):
    stopped(*FIRST)
    done = dsv3(*FIRST, change, "--resume", "--out", RUN)
    assert done.err.count("warning") == 1 and f"warning: {named}" in done.err


def test_other_data_is_noticed_at_another_length(dsv3, stopped):
    stopped(*FIRST)
    Path("my text.txt").write_text(TEXT.upper())
    assert OTHER_DATA in dsv3(*FIRST, "--seq-len=12", "--resume", "--out", RUN).err


def test_data_that_has_moved_is_the_same_data(dsv3, stopped):
    stopped(*FIRST)
    Path("my text.txt").rename("moved.txt")
    assert dsv3(*FIRST, "--data=moved.txt", "--resume", "--out", RUN).err == ""


def write(name, odd):
    """Data of hundreds of sequences, in which only the second depends on `odd`."""
    if name.endswith(".npy"):
        ids = np.arange(900 * 9) % 200
        ids[12] = odd
        np.save(name, ids.reshape(-1, 9) if "rows" in name else ids)
    elif name.endswith(".jsonl"):
        rows = ({"prompt": "a", "completion": f"{odd * (n == 1)}"} for n in range(300))
        Path(name).write_text("\n".join(map(json.dumps, rows)))
    else:
        Path(name).write_text(f"{TEXT[:12]}{odd}{TEXT}")


@pytest.mark.parametrize("name", ["text.txt", "pairs.jsonl", "stream.npy", "rows.npy", "large.npy"])
def test_one_token_outside_the_sample_is_noticed(dsv3, monkeypatch, name):
    if name == "large.npy":
        monkeypatch.setattr(fingerprints, "_REMEMBER_ABOVE_BYTES", 0)
    flags = *SHORT, "--data", name, "--steps=1", "--out=run", "--resume"
    write(name, 1)
    assert dsv3(*flags).err == dsv3(*flags).err == ""
    write(name, 2)
    assert OTHER_DATA in dsv3(*flags).err


def test_resume_without_out_names_the_newest_run_that_can_go_on(dsv3):
    assert "No run under runs/ can be resumed" in dsv3(*SHORT, "--steps=1", "--resume").err
    with signal_after_step(2):
        dsv3(*FIRST, "--out=runs/0 wanted")
    damaged = shutil.copytree("runs/0 wanted", "runs/damaged") + "/checkpoints/step-2"
    Path(damaged, "state.json").unlink()
    Path("runs/empty/checkpoints").mkdir(parents=True)
    done = dsv3(*SHORT, "--steps=1", "--resume")
    assert done.status == 0 and "warning: --resume without --out" in done.err
    assert "could be resumed is runs/0 wanted, at step 2" in done.err
    assert "checkpoint of step 2" in dsv3(*offered_command(done.err)[1:]).out


@pytest.mark.slow
def test_the_printed_command_starts_as_many_ranks(dsv3):
    assert ranks.run(ranks.torchrun(2, *FIRST, "--ep=2", "--out=unbroken")).returncode == 0
    copy_at_step_2(Path("unbroken"), RUN)
    words = offered_command(dsv3("train", "--resume", "--out", RUN).err)
    assert words[:3] == ["torchrun", "--nproc-per-node", "2"]
    meet = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(ranks.free_port())}
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    done = ranks.run(words, PATH=path, **meet)
    assert done.returncode == 0 and "warning:" not in done.stderr, done.stderr
    assert_same_run(RUN, Path("unbroken"))


def test_a_run_goes_on_after_the_checkpoint_that_it_began_from_is_gone(dsv3):
    dsv3(*FIRST, "--out=parent")
    child = *FIRST, "--model=parent/checkpoints/step-2"
    dsv3(*child, "--out=unbroken")
    with signal_after_step(2):
        dsv3(*child, "--out", RUN)
    shutil.rmtree("parent")
    done = dsv3(*shlex.split((RUN / "command.sh").read_text())[1:])
    assert done.status == 0 and "warning" not in done.err, done.err
    assert_same_run(RUN, Path("unbroken"))


@pytest.mark.parametrize("inside", ["checkpoints", "checkpoints/step-2"])
def test_a_checkpoint_is_not_taken_for_the_runs_folder(dsv3, inside):
    dsv3(*FIRST, "--out", RUN)
    done = dsv3(*FIRST, "--resume", "--out", RUN / inside)
    assert done.status == 2 and f"give --out the run, {RUN.resolve()}." in done.err


def test_a_prediction_module_that_is_off_gains_no_moments_by_resuming(dsv3):
    flags = *FIRST, "--set=num_nextn_predict_layers=1", "--mtp-weight=0", "--out", RUN
    with signal_after_step(2):
        dsv3(*flags)
    dsv3(*flags, "--resume")
    before, after = (StepFolder(RUN / f"checkpoints/step-{n}").reader.tensors for n in (2, 4))
    assert set(before) == set(after)
