import json

import pytest

from dsv3_tools.__main__ import main

HOME, TWINS = "tests.backends.own_backends", "dsv3_kernels.twins"
SMALL = "--model tiny --device cpu --batch-size 1 --seq-len 8 --routing skewed --json --repeats"


def rows_of(command, capsys, status=0, repeats=0):
    assert main(f"bench {command} {SMALL} {repeats}".split()) == status
    return json.loads(capsys.readouterr().out)["results"]


def statuses(rows, contender):
    return [row["status"] for row in rows if row["contender"] == contender]


def test_a_grouped_gemm_is_checked_and_timed_in_all_three_passes(capsys):
    peer = f"{HOME}:grouped_mm"
    rows = [r for r in rows_of(f"--peer {peer}", capsys, repeats=1) if r["contender"] == peer]
    assert [row["case"].split()[1] for row in rows] == ["forward,", "dgrad,", "wgrad,"] * 2
    assert all(row["status"] == "ok" and row["ratio"] > 0 for row in rows)


def test_a_wrong_peer_fails_the_run_and_one_that_declines_does_not(capsys):
    wrong, forward, declines = (f"{HOME}:{n}" for n in ("too_large", "forward_only", "declines"))
    assert statuses(rows_of(f"gemm --peer {wrong}", capsys, 1), wrong) == ["wrong"] * 6
    rows = rows_of(f"gemm --peer {forward} --peer {declines}", capsys)
    assert statuses(rows, forward) == ["ok", "declined", "declined"] * 2
    assert statuses(rows, declines) == ["declined"] * 6


@pytest.mark.parametrize(
    "name",
    [
        *("route", "experts", "attention", "sparse_attention", "index_topk"),
        *("grouped_mm_fp8", "quantize_fp8"),
    ],
)
def test_each_twin_is_a_right_peer(name, capsys):
    rows = rows_of(f"--peer {name}={TWINS}:{name}", capsys)
    assert set(statuses(rows, f"{TWINS}:{name}")) == {"ok"}


def test_a_users_backend_is_ours_and_runs_beside_its_base(capsys):
    rows = rows_of(f"gemm block --backend {HOME}:Wrong", capsys, 1)
    assert statuses(rows, "ours") == ["wrong"] * 7
    assert statuses(rows, "torch backend") == ["ok"] * 7


@pytest.mark.parametrize(
    ("command", "message"),
    [
        (f"--peer {HOME}:too_large", "Say what"),
        (f"block --peer {HOME}:grouped_mm", "would not call"),
        (f"gemm --fp8 --peer {HOME}:grouped_mm", "would not call"),
        (f"--peer groupedmm={HOME}:too_large", "Did you mean grouped_mm"),
        (f"gemm --peer {HOME}:Mine", "A class is a --backend"),
    ],
)
def test_a_peer_that_would_not_be_timed_is_refused(command, message, capsys):
    assert main(f"bench {command}".split()) == 2
    assert message in capsys.readouterr().err
