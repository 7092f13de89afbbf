import pytest
import torch

from dsv3_kernels import tuning

TIMES = {"slow": 3.0, "fast": 1.0, "middling": 2.0}


@pytest.fixture
def tune(monkeypatch, tmp_path):
    """Tunes on made-up times, and gives the winner and the choices that were tried."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(tuning, "milliseconds", lambda run: run())

    def tune(key="problem", **options):
        tuning.record_of.cache_clear()  # As in a new process.
        tried = []
        trial = lambda choice: tried.append(choice) or TIMES[choice]  # noqa: E731
        return tuning.fastest((key,), list(TIMES), trial, **options), len(tried)

    yield tune
    tuning.record_of.cache_clear()


def test_a_problem_is_timed_once_and_kept_on_disk(tune):
    assert [tune(), tune(), tune("another")] == [("fast", 3), ("fast", 0), ("fast", 3)]


def test_a_damaged_record_is_timed_again(tune, tmp_path):
    tune()
    next(tmp_path.rglob(tuning.FILE)).write_bytes(b"\xff")
    assert tune() == ("fast", 3)


def test_a_graph_capture_neither_times_nor_records(tune):
    assert [tune(may_time=False), tune(), tune(may_time=False)] == [
        ("slow", 0),
        ("fast", 3),
        ("fast", 0),
    ]


def test_deterministic_mode_does_not_depend_on_timings(tune, monkeypatch):
    tune()
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    assert tune() == ("slow", 0)
