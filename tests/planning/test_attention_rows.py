import json

import pytest

from dsv3_tools.__main__ import main

V3 = "layouts --model deepseek-v3 --layers 0 --batch-size 1 --seq-len 512 --tp 2 --backend triton"
TINY = "layouts --filter layers.1. --batch-size 1 --seq-len 16 --backend torch --device cpu"


def rows_of(command, capsys):
    assert main([*command.split(), "--json"]) == 0
    return json.loads(capsys.readouterr().out)["attention"]


def test_keys_and_values_are_halves_of_one_tensor_on_this_ranks_heads(capsys):
    pytest.importorskip("triton")
    forward, backward = rows_of(V3, capsys)
    assert (forward["name"], forward["op"]) == ("model.layers.0.self_attn", "attention")
    half = {"size": [1, 512, 64, 128], "stride": [512 * 64 * 256, 64 * 256, 256, 1]}
    assert forward["operands"]["k"] == forward["operands"]["v"] == half | {"dtype": "bfloat16"}
    assert forward["operands"]["k_rope"]["size"] == [1, 512, 64]
    assert backward["operands"].keys() == {f"grad_{role}" for role in forward["operands"]}


def test_a_dry_run_has_the_rows_of_a_live_one(capsys):
    flags = f"{TINY} --recompute full"
    rows = rows_of(flags, capsys)
    assert rows == rows_of(f"{flags} --live", capsys)
    assert sorted(row.get("recomputed", False) for row in rows) == [False, False, True]


@pytest.mark.parametrize(
    ("flags", "ops"),
    [
        ("--phase inference", ["attention", "attend_latent"]),
        ("--phase forward --cp 2", ["attention", "attention"]),
        ("--phase forward --set index_topk=4", ["index_topk", "sparse_attention"]),
    ],
)
def test_each_kind_of_attention_has_rows(flags, ops, capsys):
    assert [row["op"] for row in rows_of(f"{TINY} {flags}", capsys)] == ops
    assert main(f"{TINY} {flags}".split()) == 0
    assert ops[-1] in capsys.readouterr().out.partition("attention of")[2]
