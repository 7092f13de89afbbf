import json
import os
import subprocess
import sys
from itertools import product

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


@pytest.mark.sweep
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
                assert {loop["drains"] for loop in kernel["loops"]} == {0}
                assert ("UTMALDG" in kernel["copy"]) == (target != "sm_80")
            else:
                assert not kernel["tensor_core"], "it was given a neighbour's instructions"

    assert len(set(found["builds"])) == 1, "a new token count compiled anew"

    assert {kernel["name"] for kernel in found["awkward"]} == {"grouped_mm", "weight_grad"}
    assert not any("UTMALDG" in kernel["copy"] for kernel in found["awkward"])

    too_deep, too_shallow = (" ".join(kernel["faults"]) for kernel in found["bad"])
    assert "shared memory" in too_deep
    assert "not pipelined" in too_shallow

    assert [kernel["faults"] for kernel in found["chained"]] == [
        ["drains the tensor cores in its inner loop"]
    ]

    # Two lengths gave one build of each. An MMA sums over 16 columns of a width, or 16 rows.
    steps = {
        "attention": 12 + 4,
        "attention_query_grad": 20 + 2 * 4,
        "attention_key_grad": 20 + 3 * 2,
        "max_logits": 12,
    }
    assert [k["name"] for k in found["attention"] if k["tensor_core"]] == list(steps)
    for kernel in found["attention"]:
        assert kernel["faults"] == []
        if mmas := steps.get(kernel["name"]):
            assert (kernel["tensor_core"], kernel["buffers"] >= 3) == (["HGMMA"], True)
            assert [(n["mmas"], n["needed"], n["loads"]) for n in kernel["loops"]] == [
                (mmas, mmas, 0)
            ]


ATTENTION = """
import json, sys, torch
from functools import partial
from dsv3_kernels import offline, workloads
arch, dtype, width, rotary, value = json.loads(sys.argv[1])
shapes = workloads.Shapes(
    head_width=width, rotary_width=rotary, value_width=value, dtype=getattr(torch, dtype)
)
compiler = offline.Compiler(arch)
compiler.compile(partial(workloads.attention, shapes, 1024))
print(json.dumps([(report.name, report.tile, report.faults) for report in compiler.reports()]))
"""


@pytest.mark.slow
@pytest.mark.parametrize("arch", [80, 89, 90, 100])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("widths", [(192, 64, 128), (256, 64, 256), (48, 16, 32)], ids=str)
def test_attention_is_within_its_limits_at_each_models_widths(widths, dtype, arch):
    kernels = json.loads(python("-c", ATTENTION, json.dumps([arch, dtype, *widths])))
    assert len({name for name, _, _ in kernels}) == 5
    assert [kernel for kernel in kernels if kernel[2]] == []


SPARSE = """
import dataclasses, json, sys, torch
from functools import partial
from dsv3_kernels import offline, workloads
arch, dtype, rows_each, fields = json.loads(sys.argv[1])
shapes = workloads.Shapes(**fields, dtype=getattr(torch, dtype))
compiler = offline.Compiler(arch)
compiler.compile(partial(workloads.sparse, shapes, rows_each))
print(json.dumps([dataclasses.asdict(report) for report in compiler.reports()]))
"""
V32, GLM5 = {"index_heads": 64}, {"index_heads": 32, "heads": 64}
SPARSE_CASES = [
    pytest.param(case, marks=pytest.mark.slow)
    for case in product((80, 89, 90, 100), ("bfloat16", "float32"), (2, 1024), (V32, GLM5))
]


@pytest.mark.parametrize(
    "case",
    [pytest.param((90, "bfloat16", 1024, V32), marks=pytest.mark.sweep), *SPARSE_CASES],
    ids=str,
)
def test_the_sparse_kernels_are_within_their_limits(case):
    kernels = json.loads(python("-c", SPARSE, json.dumps(case)))
    assert len({kernel["name"] for kernel in kernels}) == 7
    assert [kernel for kernel in kernels if kernel["faults"]] == []
    if case[:2] == (90, "bfloat16"):
        others = {kernel["name"] for kernel in kernels if kernel["tensor_core"] != ["HGMMA"]}
        assert others == {"index_best", "sparse_key_grad"}  # They multiply nothing.


@pytest.mark.slow
def test_every_tile_of_every_preset_is_within_its_limits():
    kernels = json.loads(python("-m", "dsv3_tools", "compile", "--json"))["kernels"]
    assert {kernel["target"] for kernel in kernels} == {"sm_80", "sm_89", "sm_90", "sm_100"}
    assert all(kernel["registers"] > 0 and kernel["spill_bytes"] == 0 for kernel in kernels)
    assert "0 fail their limits" in python("-m", "dsv3_tools", "compile", "--target", "sm_90")
