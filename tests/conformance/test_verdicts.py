"""Every planted fault is found and named, and no right implementation is blamed."""

import re

import pytest
import torch

import dsv3_kernels
from dsv3_kernels import twins
from dsv3_kernels.conformance import OPERATIONS
from dsv3_kernels.conformance.checking import arguments_of, check, upstream_of
from dsv3_kernels.conformance.suite import outcomes
from dsv3_kernels.contracts import FLOATS
from tests.conformance.faulty import FAULTS
from tests.conformance.right import RIGHT

TWINS = {(operation, "the twin"): getattr(twins, operation) for operation in OPERATIONS}


def test_every_public_function_has_cases_with_names_of_their_own():
    assert list(OPERATIONS) == dsv3_kernels.__all__
    for kind in OPERATIONS.values():
        names = [case.name for case in kind.all(torch.bfloat16, real=True)]
        assert len(set(names)) == len(names)
        assert all(case.valid() for case in kind.real())


@pytest.mark.parametrize(  # Only long sums show a 16-bit accumulator, and they shrink slowly.
    "name", [pytest.param(n, marks=[pytest.mark.sweep] * (": sums " in n)) for n in FAULTS]
)
def test_the_first_cause_fits_the_fault(name):
    operation, function, cause, dtype = FAULTS[name]
    found = outcomes(function, OPERATIONS[operation].all(getattr(torch, dtype)), "cpu")
    diagnosis = next(outcome.diagnosis for outcome in found if outcome.status == "failed")
    assert re.search(cause, diagnosis.cause), diagnosis.cause


@pytest.mark.parametrize("name", TWINS | RIGHT, ids=": ".join)
@pytest.mark.parametrize(
    "dtype",
    [pytest.param(d, marks=[] if d == torch.bfloat16 else pytest.mark.sweep) for d in FLOATS],
    ids=str,
)
def test_a_right_implementation_passes(name, dtype):
    found = outcomes((TWINS | RIGHT)[name], OPERATIONS[name[0]].all(dtype), "cpu")
    assert [(each.case.name, each.detail) for each in found if each.status != "ok"] == []


@pytest.mark.slow
@pytest.mark.parametrize("name", RIGHT, ids=": ".join)
def test_a_right_implementation_passes_with_other_seeds(name):
    for dtype in FLOATS:
        for case in OPERATIONS[name[0]].all(dtype):
            for seed in range(100, 1100, 100):
                check(RIGHT[name], case.but(seed=case.seed + seed), "cpu")


def test_a_failure_shrinks_to_its_least_sizes():
    function, kind = FAULTS["grouped_mm: drops_row_65"][1], OPERATIONS["grouped_mm"]
    case = kind(groups=(3, 0, 200, 90), n=70, k=33, spare=4, layout="sliced", values="extreme")
    (outcome,) = outcomes(function, [case], "cpu")
    assert outcome.diagnosis.case == kind(groups=(65,), n=1, k=1)


@pytest.mark.parametrize("operation", OPERATIONS)
def test_the_definitions_make_their_tensors_on_the_inputs_device(operation):
    for case in OPERATIONS[operation].all(torch.float32)[:24]:
        found, given = check(getattr(twins, operation), case, "cpu"), arguments_of(case, "cpu")
        upstream = upstream_of(case, given, "cpu") if case.differentiated() else None
        with torch.device("meta"):
            tensors = [each.unit for each in case.expect(given, found, upstream).values()]
            if next(iter(found.values())).numel():
                tensors += [x for _, wrong in case.mistakes(given, found) for x in wrong.values()]
        assert all(x.is_cpu for x in tensors)
