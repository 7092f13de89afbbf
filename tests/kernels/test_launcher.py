import shutil
import subprocess
import sys

import pytest

from tests.kernels import stub_driver


@pytest.mark.skipif(not shutil.which("cc"), reason="needs a C compiler, as Triton's launcher does")
def test_the_driver_gets_what_tritons_own_launch_gives_it(tmp_path):
    """One test, so that one process compiles. The checks are in launches.py."""
    command = [sys.executable, "-m", "tests.kernels.launches"]
    env = stub_driver.environment(tmp_path)
    result = subprocess.run(command, env=env, capture_output=True, text=True)
    assert result.returncode == 0, result.stderr
    assert len(result.stdout.split()) == 6
