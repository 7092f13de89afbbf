import errno
import hashlib
import io
import json
import os
import pickle
import random
import resource
import shutil
from contextlib import contextmanager

import pytest
import torch

from dsv3.checkpoint.hf.convert import convert
from dsv3.checkpoint.resume.step_folder import DamagedError, StepFolder
from dsv3.errors import UsageError
from tests.checkpoint.runs import assert_same_run, checkpoints, contents, train

DATA = "__0_0.distcp"


def flip(path, at=None):
    data = bytearray(path.read_bytes())
    data[len(data) // 2 if at is None else at] ^= 1
    path.write_bytes(data)


def rewrite(path, data):
    """Replaces a file, and its checksum too."""
    old, new = (hashlib.sha256(content).hexdigest() for content in (path.read_bytes(), data))
    path.write_bytes(data)
    sums = path.with_name("SHA256SUMS")
    sums.write_text(sums.read_text().replace(old, new))


@contextmanager
def file_size_limit(size):
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, before[1]))
    try:
        yield
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)


@pytest.fixture
def finished(unbroken, out):
    return shutil.copytree(unbroken, out)


def test_no_flipped_bit_cut_or_missing_file_goes_unseen(halfway):
    folder, chance = halfway / "checkpoints/step-2", random.Random(0)
    for path in list(folder.iterdir()):
        whole = path.read_bytes()
        places = [0, len(whole) - 1, *chance.sample(range(len(whole)), 10)]
        line_ends = [at + 1 for at, byte in enumerate(whole[:-1]) if byte == 10][:8]
        harms = [whole[:at] + bytes([whole[at] ^ 1]) + whole[at + 1 :] for at in places]
        for data in [*harms, *(whole[:at] for at in places + line_ends), None]:
            path.unlink() if data is None else path.write_bytes(data)
            with pytest.raises(DamagedError, match="step-2 is damaged"):
                StepFolder(folder).verify()
        path.write_bytes(whole)
    StepFolder(folder).verify()


def test_damaged_checkpoint_is_skipped_kept_and_not_counted(unbroken, finished):
    flip(finished / "checkpoints/step-4" / DATA)
    (finished / "checkpoints/step-9").mkdir()
    with pytest.warns(UserWarning) as caught:
        train(finished, "--resume", "--keep-checkpoints=1")
    assert "step-9 is damaged: SHA256SUMS is missing" in str(caught[0].message)
    assert f"step-4 is damaged: {DATA} does not match" in str(caught[1].message)
    assert checkpoints(finished) == ["damaged-step-4", "damaged-step-9", "step-4"]
    assert_same_run(finished, unbroken)


def test_all_damaged_is_refused_and_nothing_changes(finished):
    for step in finished.glob("checkpoints/*"):
        flip(step / DATA)
    before, target = contents(finished), finished.with_name("converted")
    for attempt in (
        lambda: train(finished, "--resume"),
        lambda: convert(finished, target, torch.half),
    ):
        with pytest.warns(UserWarning), pytest.raises(UsageError, match="No other checkpoint"):
            attempt()
    assert contents(finished) == before and not target.exists()


def test_later_format_is_refused_rather_than_skipped(finished):
    state = finished / "checkpoints/step-4/state.json"
    rewrite(state, json.dumps({"format": 2}).encode())
    with pytest.raises(UsageError, match=r"its format is 2.*Upgrade"):
        train(finished, "--resume")


class MakesFolder:
    def __init__(self, path):
        self.path = str(path)

    def __reduce__(self):
        return os.mkdir, (self.path,)


def code_in_metadata(step, found, mark):
    found.planner_data = MakesFolder(mark)
    return "not allowed"


def code_for_a_tensor(step, found, mark):
    place, payload = next(iter(found.storage_data.values())), io.BytesIO()
    torch.save(MakesFolder(mark), payload)
    place.offset, place.length = (step / DATA).stat().st_size, payload.tell()
    rewrite(step / DATA, (step / DATA).read_bytes() + payload.getvalue())
    return "Weights only load failed"


def path_outside(step, found, mark):
    shutil.copy(step / DATA, step.parent)
    next(iter(found.storage_data.values())).relative_path = f"../{DATA}"
    return "points to"


def hole(step, found, mark):
    found.state_dict_metadata["lm_head.weight"].chunks[0].sizes = torch.Size([28, 16])
    return "a part of lm_head.weight is missing"


@pytest.mark.parametrize("alter", [code_in_metadata, code_for_a_tensor, path_outside, hole])
def test_right_checksums_earn_no_trust(halfway, alter):
    step, mark = halfway / "checkpoints/step-2", halfway.with_name("mark")
    found = pickle.loads((step / ".metadata").read_bytes())
    cause = alter(step, found, mark)
    rewrite(step / ".metadata", pickle.dumps(found))
    with pytest.raises(DamagedError, match=cause):
        train(halfway, "--resume")
    if alter is not code_for_a_tensor:  # That one is a moment, which a model does not need.
        with pytest.raises(DamagedError, match=cause):
            convert(step, halfway.with_name("converted"), torch.float32)
    assert not mark.exists()


def test_file_size_limit_stops_the_run_and_leaves_the_last_checkpoint(unbroken, halfway, capsys):
    before = contents(halfway / "checkpoints")
    with file_size_limit(100_000), pytest.raises(UsageError) as caught:
        train(halfway, "--resume", "--save-every=1", "--keep-checkpoints=1")
    assert "File too large" in str(caught.value) and "from step-2" in str(caught.value)
    assert contents(halfway / "checkpoints") == before
    assert contents(halfway / "model") == contents(unbroken / "model")  # That much did fit.
    train(halfway, "--resume")
    assert_same_run(halfway, unbroken)


@pytest.mark.parametrize("name", [DATA, ".metadata.tmp", "state.json", "SHA256SUMS"])
def test_full_disk_at_any_file_leaves_the_last_checkpoint(halfway, monkeypatch, name):
    fsync, before = os.fsync, contents(halfway / "checkpoints")

    def full(descriptor):
        for path in halfway.glob(f"checkpoints/.partial-*/{name}"):
            if os.path.samestat(path.stat(), os.fstat(descriptor)):
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(UsageError, match="No space left on device"), pytest.warns(UserWarning):
        train(halfway, "--resume", "--steps=1999", "--save-every=3", "--keep-checkpoints=1")
    assert contents(halfway / "checkpoints") == before and not (halfway / "model").exists()
