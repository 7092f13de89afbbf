import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import load_file

import dsv3_kernels
from dsv3_kernels import twins
from dsv3_tools.__main__ import main
from tests.conformance import faulty
from tests.ranks import environment


@pytest.fixture
def conform(tmp_path, monkeypatch, capsys):
    """Runs the command on a function, and gives its exit status and JSON."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))

    def run(function, *flags, operation="grouped_mm"):
        monkeypatch.setattr(twins, "tried", function, raising=False)
        spec = function if isinstance(function, str) else "dsv3_kernels.twins:tried"
        status = main(["conform", operation, spec, "--device", "cpu", "--json", *flags])
        printed = capsys.readouterr()
        run.said = printed.err
        return status, json.loads(printed.out)["cases"] if status < 2 else None

    return run


def causes(cases):
    return list(dict.fromkeys(case["cause"] for case in cases if case["status"] == "failed"))


def test_a_function_that_prints_passes_in_three_dtypes_and_nothing_is_written(conform):
    status, cases = conform(lambda *inputs: print("noise") or twins.grouped_mm(*inputs))
    assert status == 0 and {case["status"] for case in cases} == {"ok"}
    assert {case["dtype"] for case in cases} == {"float32", "bfloat16", "float16"}
    assert len({case["name"] for case in cases}) == len(cases) and not list(Path().iterdir())


def test_torchs_grouped_mm_leaves_garbage_and_refuses_a_zero_stride_gradient(conform):
    def adapter(x, w, offsets):
        if not (x.is_contiguous() and w.is_contiguous()) or w.shape[1] % 8 or w.shape[2] % 8:
            raise NotImplementedError("strides must be multiples of 16 bytes")
        return F.grouped_mm(x, w.mT, offs=offsets)

    status, cases = conform(adapter)
    garbage, crash = causes(cases)
    assert status == 1 and "past the last offset are not zeroed" in garbage
    assert "raises RuntimeError in backward" in crash and "zero-stride gradient" in crash


def test_torchs_grouped_mm_needs_aligned_sizes(conform):
    _, cases = conform(lambda x, w, ends: F.grouped_mm(x, w.mT, offs=ends), "--dtype=bfloat16")
    cause = next(case["cause"] for case in cases if case["name"] == "odd sizes (bfloat16)")
    assert "columns of x (K)" in cause and "a multiple of 8" in cause


@pytest.mark.sweep
def test_the_saved_script_fails_until_the_fault_is_mended(conform, tmp_path):
    source = "from tests.conformance.faulty import drops_row_65 as mm\n"
    (module := tmp_path / "own_gemm.py").write_text(source)
    status, cases = conform("own_gemm:mm", "--dtype", "float16", "--out", "kept")
    del sys.modules["own_gemm"]
    (script,) = {tmp_path / case["script"] for case in cases if case["script"]}
    tensors = load_file(script.with_suffix(".safetensors"))
    assert status == 1 and tensors["offsets"].tolist() == [65]
    assert tensors["found output"][64] == 0 != tensors["expected output"][64]
    for wanted, words in (1, "The first, at [64, 0], is 0 for"), (0, "It passes."):
        options = {"cwd": script.parent, "env": environment(), "capture_output": True, "text": True}
        done = subprocess.run([sys.executable, script], **options)
        assert (done.returncode, words in done.stdout) == (wanted, True), done.stderr
        module.write_text("from dsv3_kernels.twins import grouped_mm as mm\n")


class Forward(torch.autograd.Function):
    @staticmethod
    def forward(ctx, *inputs):
        return twins.grouped_mm(*inputs)


@pytest.mark.parametrize("function", [torch.no_grad()(twins.grouped_mm), Forward.apply])
def test_a_function_without_a_backward_passes_only_if_it_says_so(conform, function):
    assert conform(function, "--dtype=float32")[0] == 1 and "--forward-only" in conform.said
    status, cases = conform(function, "--dtype=float32", "--forward-only")
    assert status == 0 and {case["status"] for case in cases} == {"ok"}


def test_a_declined_backward_does_not_hide_a_wrong_output(conform):
    _, cases = conform(lambda *inputs: Forward.apply(*inputs) * 2, "--dtype=float32")
    assert cases[0]["status"] == "failed" and "factor of 2" in cases[0]["cause"]


@pytest.mark.parametrize(("most", "wanted"), [(100, 0), (0, 1), (-1, 1)])
def test_declined_cases_are_listed_and_checking_nothing_does_not_pass(conform, most, wanted):
    def choosy(x, w, offsets):
        if len(x) > most:
            raise NotImplementedError("too many rows")
        return twins.grouped_mm(x, w, offsets)

    status, cases = conform(choosy, "--dtype=float32")
    assert status == wanted and not causes(cases) and "too many rows" in conform.said
    assert ("Nothing was checked" in conform.said) == bool(wanted)
    assert any(case["status"] == "declined" and "too many" in case["detail"] for case in cases)


def test_a_kernel_of_fixed_widths_is_checked_at_them_and_told_so(conform):
    def fixed(x, w, offsets):
        if w.shape[1] % 64 or w.shape[2] % 64 or len(w) > 100:
            raise NotImplementedError("too many experts" if len(w) > 100 else "other widths")
        return twins.grouped_mm(x, w, offsets)

    status, cases = conform(fixed, "--dtype=float32")
    declined = [case["name"] for case in cases if case["status"] == "declined"]
    assert status == 0 and declined == ["160 experts (float32)", "600 experts (float32)"]
    assert "models' widths" in cases[0]["detail"] and "other widths" in cases[0]["detail"]
    assert "ok*" in conform.said and "Most cases" not in conform.said


def test_the_summary_says_when_most_cases_were_declined(conform):
    def one_expert(x, w, offsets):
        if len(w) > 1:
            raise NotImplementedError
        return twins.grouped_mm(x, w, offsets)

    assert conform(one_expert, "--dtype=float32")[0] == 0
    assert "Most cases were declined" in conform.said


def test_results_may_differ_between_calls_only_with_the_flag(conform):
    status, cases = conform(faulty.sums_in_a_random_order, "--dtype=float32")
    assert status == 1 and all("--allow-nondeterminism" in cause for cause in causes(cases))
    status, _ = conform(faulty.sums_in_a_random_order, "--dtype=float32", "--allow-nondeterminism")
    assert status == 0


def test_long_runs_in_a_shrunk_case_are_abbreviated(conform):
    _, cases = conform(faulty.counts_experts_in_a_byte, "--dtype=float32")
    shrunk = next(case["shrunk"] for case in cases if case["shrunk"])
    assert len(shrunk["groups"]) == 257 and "groups=(0,) * 256 + (1,), " in conform.said


def test_an_exit_is_a_failure_and_its_text_stays_text(conform):
    status, cases = conform(lambda *_: sys.exit('"""\x1b[2J\rimport os'), "--dtype=float32")
    script = Path(cases[0]["script"]).read_text()
    assert status == 1 and "\x1b" not in conform.said + script and "\nimport os" not in script
    compile(script, "script", "exec")


def test_the_report_outlives_a_folder_that_cannot_be_written(conform):
    Path("file").touch()
    status, cases = conform(lambda *_: None, "--dtype=float32", "--out=file/below")
    assert status == 1 and cases[0]["script"] is None and "not saved" in conform.said


@pytest.mark.parametrize(
    ("operation", "function", "words"),
    [
        ("rout", "math:sqrt", "Did you mean route?"),
        ("route", "own_absent:f", "There is no module own_absent"),
        ("route", "math:pi", "is a float, not a function"),
        ("grouped_mm", "torch.nn.functional:grouped_mm", "called as grouped_mm(x, w, offsets)"),
    ],
)
def test_a_mistake_is_named(conform, operation, function, words):
    assert conform(function, operation=operation)[0] == 2 and words in conform.said


@pytest.mark.sweep
@pytest.mark.parametrize("operation", dsv3_kernels.__all__)
def test_our_kernels_pass_in_every_dtype(operation, tmp_path):
    pytest.importorskip("triton")
    env, command = (
        environment(),
        ["conform", operation, f"dsv3_kernels:{operation}", "--device=cpu"],
    )
    env.pop("TRITON_INTERPRET", None)
    options = {"cwd": tmp_path, "env": env, "capture_output": True, "text": True}
    done = subprocess.run([sys.executable, "-m", "dsv3_tools", *command], **options)
    assert done.returncode == 0 and "0 failed, 0 declined" in done.stdout, done.stdout + done.stderr
