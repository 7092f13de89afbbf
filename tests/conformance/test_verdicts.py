"""Every planted fault is found and named, and no right implementation is blamed."""

import re

import pytest
import torch

import dsv3_kernels
from dsv3_kernels import twins
from dsv3_kernels.conformance import OPERATIONS
from dsv3_kernels.conformance.checking import Failure, arguments_of, check, upstream_of
from dsv3_kernels.conformance.suite import outcomes
from dsv3_kernels.contracts import FLOATS
from tests.conformance.faulty import FAULTS, drops_row_65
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


FIXED = {  # Whether a kernel that was written for one model takes these arguments.
    "grouped_mm": lambda x, w, offsets: w.shape[1] % 128 == w.shape[2] % 128 == 0,
    "attention": lambda *inputs, **_: [x.shape[-1] for x in inputs[1:]] == [128, 64, 128],
    "route": lambda logits, bias, **options: (
        bias is not None
        and (logits.shape[1], options.get("n_group"), options.get("scale")) == (256, 8, 2.5)
    ),
    "sparse_attention": lambda q, latents, indices, value, **_: (q.shape[3], value) == (576, 512),
    "index_topk": lambda q, *_, **__: q.shape[2:] == (64, 128),
    "quantize_fp8": lambda x, *_, **__: x.shape[-1] % 128 == 0,
    "grouped_mm_fp8": lambda x, w, *_, **__: w[0].shape[-2] % 128 == w[0].shape[-1] % 128 == 0,
}


def with_fixed_widths(operation, function):
    def fixed(*inputs, **options):
        if not FIXED[operation](*inputs, **options):
            raise NotImplementedError("other widths")
        return function(*inputs, **options)

    return fixed


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("grouped_mm: drops_row_65", "65 rows in a group"),
        ("attention: top left", "top left"),
        ("attention: sees the last document's end", "document's edge is off by one"),
        ("route: epsilon", "^Tiny scores are lost[^.]*.$"),
    ],
)
def test_fixed_widths_do_not_hide_a_fault(name, cause):
    operation, function, *_ = FAULTS[name]
    cases = OPERATIONS[operation].all(torch.bfloat16)
    found = outcomes(with_fixed_widths(operation, function), cases, "cpu")
    outcome = next(outcome for outcome in found if outcome.status == "failed")
    assert outcome.resized and re.search(cause, outcome.diagnosis.cause), outcome.diagnosis.cause


@pytest.mark.sweep
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.parametrize("dtype", FLOATS, ids=str)
def test_a_right_kernel_of_fixed_widths_passes_every_hazard(operation, dtype):
    function = with_fixed_widths(operation, getattr(twins, operation))
    found = outcomes(function, OPERATIONS[operation].all(dtype), "cpu")
    others = [(each.case.name, each.status) for each in found if each.status != "ok"]
    assert others == [("default arguments", "declined")] * (operation == "route")


@pytest.mark.parametrize("calls", ["once", "twice", "backward twice"])
def test_nondeterminism_does_not_hide_wrong_values(calls):
    def function(x, w, offsets):
        order = torch.randperm(x.shape[1])
        return drops_row_65(x[:, order], w[..., order], offsets)

    (outcome,) = outcomes(function, [OPERATIONS["grouped_mm"](groups=(70,), calls=calls)], "cpu")
    assert "65 rows in a group" in outcome.diagnosis.cause


@pytest.mark.parametrize("factors", [(1, 2), (2, 1), (2, 3)], ids=str)
def test_calls_that_disagree_beyond_rounding_fail_even_if_their_bits_may_differ(factors):
    case, each = OPERATIONS["grouped_mm"](calls="twice", deterministic=False), iter(factors)
    with pytest.raises(Failure, match="disagree, and one is wrong"):
        check(lambda *inputs: twins.grouped_mm(*inputs) * next(each), case, "cpu")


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
