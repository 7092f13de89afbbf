"""Token ids in .npy files."""

import os

import numpy as np
import pytest

from dsv3.data import token_files
from dsv3.data.batches import ready_made_length
from dsv3.errors import UsageError
from tests.data.files import load, targets


@pytest.mark.parametrize(
    ("ids", "cause"),
    [
        (np.arange(301), "token id 300"),
        (np.arange(-100, 40), "token id -100"),
        (np.zeros(50), "integers"),
        (np.zeros((2, 9), int), "--seq-len 8"),
        (np.zeros((2, 2, 17), int), "shape"),
        (np.array([[1], [1, 2]], object), "equal length"),
    ],
)
def test_bad_token_files_are_refused(tmp_path, ids, cause):
    np.save(tmp_path / "a.npy", ids)
    with pytest.raises(UsageError, match=cause):
        load(tmp_path / "a.npy")


def test_token_files_read_in_any_integer_layout(tmp_path, monkeypatch):
    monkeypatch.setattr(token_files, "_REMEMBER_ABOVE_BYTES", 0)
    ids = np.arange(34).reshape(2, 17)
    np.save(tmp_path / "rows.npy", np.asfortranarray(ids.astype(">u2")))
    np.save(tmp_path / "stream.npy", ids.flatten())
    assert [ready_made_length(tmp_path / n) for n in ("rows.npy", "stream.npy")] == [16, None]
    assert load(tmp_path / "rows.npy")[0].batch(0, 2, None)[0].tolist() == ids.tolist()
    assert targets(load(tmp_path / "stream.npy")[0]) == bytes(range(1, 33))
    os.truncate(tmp_path / "stream.npy", 200)
    with pytest.raises(UsageError, match="cut off"):
        load(tmp_path / "stream.npy")


@pytest.mark.parametrize("shape", [(1, 99999), (1, 50), (4, 5000), (5000, 2)])
def test_a_sequence_length_from_an_odd_shape_is_not_taken_in_silence(tmp_path, shape):
    np.save(path := tmp_path / "a.npy", ids := np.zeros(shape, np.uint8))
    named = rf"shape is \[{shape[0]}, {shape[1]}\].*--seq-len {shape[1] - 1}.*reshape"
    with pytest.warns(UserWarning, match=named):
        assert ready_made_length(path) == shape[1] - 1
    with pytest.raises(UsageError, match=named):
        load(path)
    np.save(path, ids.reshape(-1))
    assert ready_made_length(path) is None and len(load(path)[0]) == (ids.size - 1) // 16


def test_a_column_of_ids_is_refused_with_its_shape_and_the_fix(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((99, 1), int))
    with pytest.raises(UsageError, match=r"shape is \[99, 1\].*reshape"):
        load(tmp_path / "a.npy")


@pytest.mark.filterwarnings("error")
def test_ordinary_ready_made_rows_get_no_warning(tmp_path):
    np.save(tmp_path / "a.npy", np.zeros((8, 129), int))
    assert ready_made_length(tmp_path / "a.npy") == 128
