"""Compiles V3's kernels for test_machine_code.py, which can't: its process interprets them."""

import json
from dataclasses import asdict
from functools import partial
from unittest.mock import patch

import torch

from dsv3_kernels import ops, workloads
from dsv3_kernels.gemm import product as grouped
from dsv3_kernels.gemm import tiles
from dsv3_kernels.offline import Compiler

V3 = workloads.Shapes()


class FirstTile(Compiler):
    def choose(self, key, choices, trial):
        return choices[0]


def build(compiler, calls, rows_each=1024):
    for call in calls:
        compiler.compile(partial(call, V3, rows_each))
    return compiler


def reports(compiler):
    return [asdict(report) for report in compiler.reports()]


def product(s, rows_each, width=7168):
    offsets = s.tensor(s.experts, dtype=torch.int32)
    ops.grouped_mm(
        s.tensor(rows_each * s.experts, width), s.tensor(s.experts, 2048, width), offsets
    )


@torch.no_grad()
def pair(s, rows_each):
    x, w = s.tensor(rows_each * s.experts, 2048), s.tensor(s.experts, 7168, 2048)
    grouped.grouped_mm_pair_op(x, w, s.tensor(s.experts, dtype=torch.int32), x, w)


def attention(s, tokens):
    q, kv = s.tensor(1, tokens, s.heads, 192), s.tensor(1, tokens, s.heads, 256)
    first_keys = s.tensor(1, tokens, dtype=torch.int32)
    k, v = kv.chunk(2, -1)
    workloads.backward(ops.attention(q, k, s.tensor(1, tokens, 64), v, None, first_keys))
    ops.max_logits(q, k, s.tensor(1, tokens, 64), None, first_keys)


def no_rows(s, rows_each):
    workloads.grouped(s, 0)


def main():
    moe = workloads.expert_layer, workloads.routing
    hopper = build(Compiler(90), (*moe, workloads.pointwise))
    found = {"good": reports(hopper), "builds": [len(hopper.kernels)]}
    for tokens in (37_450, 4097):
        with patch.object(workloads.Shapes, "tokens_for", return_value=tokens):
            found["builds"].append(len(build(hopper, (*moe, workloads.pointwise)).kernels))
    for arch in (80, 100):
        found["good"] += reports(build(FirstTile(arch), moe))
    found["awkward"] = reports(build(FirstTile(90), (partial(product, width=1025), no_rows)))
    with patch.dict(
        tiles.MANY, {90: [tiles.Tile(128, 256, 128, 8, 4), tiles.Tile(64, 64, 64, 4, 1)]}
    ):
        found["bad"] = reports(build(Compiler(90), [product]))
    with patch.object(grouped, "family_of", return_value=89):  # Both products in one loop.
        found["chained"] = reports(build(FirstTile(90), [pair]))
    found["attention"] = reports(build(build(FirstTile(90), [attention], 4096), [attention], 777))
    print(json.dumps(found))


if __name__ == "__main__":
    main()
