"""`dsv3 bench attention`: its peers compute our attention, and its arithmetic is counted."""

import json
from dataclasses import replace

import pytest
import torch
from torch.nn.attention.flex_attention import flex_attention

from dsv3.config import Config
from dsv3_kernels import twins
from dsv3_tools import bench
from dsv3_tools.__main__ import main
from dsv3_tools.benchmarks import attention, attention_peers, measure, report
from dsv3_tools.benchmarks.cases import Setting

CPU = torch.device("cpu")
SETTING = Setting("tiny", Config(), CPU, torch.float32, "torch", 2, 9, (), None, False, 0)
FLAGS = "attention --model tiny --device cpu --batch-size 2 --seq-len 9 --repeats 2 --json"


@pytest.fixture
def core_rows(capsys, monkeypatch):
    monkeypatch.setattr(measure, "measure_peak", lambda *_: {"tflops": 1, "gb_per_s": 1})
    monkeypatch.setattr(measure, "_seconds", lambda *_: 1.0)

    def run(*flags):
        assert main(["bench", *FLAGS.split(), *flags]) == 0
        document = json.loads(capsys.readouterr().out)
        assert document["results"][0]["case"] == "forward and backward, 2 × 9 tokens"
        return [row for row in document["results"] if row["case"].startswith("core")], document

    return run


def test_a_back_end_that_takes_the_case_is_timed_and_the_others_are_noted(core_rows, capsys):
    rows, document = core_rows()
    assert {(row["contender"], row["status"], "median_ms" in row) for row in rows} == {
        ("ours", "ok", True),
        ("eager", "ok", False),
        ("SDPA flash", "ok", True),
        ("SDPA cuDNN", "declined", False),
        ("SDPA memory-efficient", "declined", False),
        ("FlexAttention", "declined", False),
    }
    report.show(document)
    table = capsys.readouterr().out
    assert table.count("FlexAttention declined: it has no") == 1 and "failed" not in table.lower()


@pytest.mark.skipif(torch.cuda.is_available(), reason="the kernels are compiled here")
def test_the_interpreted_kernel_is_checked_on_every_mask_and_never_timed(core_rows):
    rows, _ = core_rows("--backend", "triton", "--set", "num_attention_heads=2")
    checked = [row for row in rows if row["contender"] in ("ours", "SDPA flash")]
    assert len(checked) == 12 and all(row["status"] == "ok" for row in checked)
    assert not any("median_ms" in row for row in rows)


def test_fp8_keeps_to_the_module(core_rows):
    assert core_rows("--fp8")[0] == []


@pytest.mark.parametrize(("queries", "documents"), [(9, 0), (4, 0), (9, 3)])
def test_only_the_scores_that_are_seen_count(queries, documents):
    firsts = attention._documents(2, 9, documents) if documents else None
    forward, both = attention._core(SETTING, "", queries, 9, firsts)
    rows = [[0] * queries] * 2 if firsts is None else firsts.tolist()
    assert all(len(set(row)) == max(documents, 1) for row in rows)
    seen = sum(len(range(at, 9 - queries + s + 1)) for row in rows for s, at in enumerate(row))
    assert forward.flops == 4 * seen * 2 * (48 + 32)
    assert both.flops - forward.flops == 4 * seen * 2 * (3 * 48 + 2 * 32)


def test_the_reference_takes_few_heads_at_a_time_and_sums_the_rotary_keys_gradient(monkeypatch):
    heads, twin = [], twins.attention
    monkeypatch.setattr(attention, "REFERENCE_SCORES", 3 * 2 * 9 * 9)
    monkeypatch.setattr(
        twins, "attention", lambda q, *rest: heads.append(q.shape[2]) or twin(q, *rest)
    )
    _, both = attention._core(replace(SETTING, backend="eager"), "", 9, 9)
    found = both.runs["eager"]()
    assert heads == [3, 1] and len(found) == 5
    torch.testing.assert_close(list(found), both.runs["SDPA flash"]())


@pytest.mark.filterwarnings("ignore:flex_attention called without")
def test_flex_attentions_mask_hides_what_the_twin_hides():
    inputs = [
        torch.randn(2, *size) for size in ((150, 2, 24), (300, 2, 16), (300, 8), (300, 2, 16))
    ]
    firsts = attention._documents(2, 300, 4)[:, 150:]
    blocks = attention_peers.block_mask(firsts, 300)
    found = flex_attention(*attention_peers.by_head(*inputs), block_mask=blocks, scale=0.3)
    torch.testing.assert_close(found.transpose(1, 2), twins.attention(*inputs, 0.3, firsts))


@pytest.mark.parametrize(
    ("flags", "lengths"), [([], (4096, 8192, 16384, 32768)), (["--seq-len", "100"], (100,))]
)
def test_a_gpu_runs_four_lengths_unless_one_is_named(monkeypatch, flags, lengths):
    settings = []
    monkeypatch.setattr("dsv3.parallel.launch.local_device", lambda _: CPU)
    monkeypatch.setattr(report, "machine", lambda _: {})
    monkeypatch.setattr(bench, "_run_suite", lambda *call: settings.append(call[2]))
    assert (
        main(["bench", "attention", "--model", "tiny", "--device", "cuda", "--json", *flags]) == 0
    )
    assert [setting.attention_lengths for setting in settings] == [lengths]
