import json
import os
import subprocess
import sys

import pytest

GEMMS = {"grouped_mm", "expert_up", "expert_down_grad", "weight_grad"}
OTHERS = {"route", "route_grad", "sort_count", "sort_place", "gather", "combine", "combine_grad"}


def python(*arguments, status=0):
    env = {key: value for key, value in os.environ.items() if key != "TRITON_INTERPRET"}
    env["PYTHONPATH"] = os.pathsep.join(sys.path)
    result = subprocess.run([sys.executable, *arguments], env=env, capture_output=True, text=True)
    assert result.returncode == status, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def found():
    return json.loads(python("-m", "tests.kernels.machine_code"))


def test_machine_code(found):
    """One test, so that one process compiles, however the tests are spread."""
    assert [kernel for kernel in found["good"] if kernel["faults"]] == []
    for target, instruction in ("sm_80", "HMMA"), ("sm_90", "HGMMA"), ("sm_100", "UTCHMMA"):
        kernels = [kernel for kernel in found["good"] if kernel["target"] == target]
        assert {kernel["name"] for kernel in kernels} >= GEMMS | OTHERS
        for kernel in kernels:
            assert kernel["spill_bytes"] == 0
            if kernel["name"] in GEMMS:
                assert kernel["tensor_core"] == [instruction]
                assert kernel["buffers"] >= 3
                assert ("UTMALDG" in kernel["copy"]) == (target != "sm_80")
            else:
                assert not kernel["tensor_core"], "it was given a neighbour's instructions"

    assert len(set(found["builds"])) == 1, "a new token count compiled anew"

    assert {kernel["name"] for kernel in found["awkward"]} == {"grouped_mm", "weight_grad"}
    assert not any("UTMALDG" in kernel["copy"] for kernel in found["awkward"])

    too_deep, too_shallow = (" ".join(kernel["faults"]) for kernel in found["bad"])
    assert "shared memory" in too_deep
    assert "not pipelined" in too_shallow


@pytest.mark.slow
def test_every_tile_of_every_preset_is_within_its_limits():
    kernels = json.loads(python("-m", "dsv3_tools", "compile", "--json"))["kernels"]
    assert {kernel["target"] for kernel in kernels} == {"sm_80", "sm_89", "sm_90", "sm_100"}
    assert all(kernel["registers"] > 0 and kernel["spill_bytes"] == 0 for kernel in kernels)
    assert "0 fail their limits" in python("-m", "dsv3_tools", "compile", "--target", "sm_90")
