import pytest

from tests.checkpoint.runs import copy_at_step_2, train, write_tokens


@pytest.fixture(scope="session")
def unbroken(tmp_path_factory):
    """A finished run of 4 steps, with checkpoints of steps 2 and 4. Tests must not change it."""
    folder = tmp_path_factory.mktemp("unbroken")
    write_tokens(folder)
    assert train(folder / "run") == 0
    return folder / "run"


@pytest.fixture
def out(tmp_path):
    write_tokens(tmp_path)
    return tmp_path / "run"


@pytest.fixture
def halfway(unbroken, out):
    return copy_at_step_2(unbroken, out)
