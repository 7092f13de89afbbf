import pytest

pytest.importorskip("triton")

from dsv3_kernels.interpreter import refusing_races, shuffled
from dsv3_kernels.target import INTERPRETED


@pytest.fixture(autouse=INTERPRETED)
def _without_races():
    """Every interpreted launch in this folder is shuffled, and fails if its programs race."""
    with shuffled(0), refusing_races():
        yield
