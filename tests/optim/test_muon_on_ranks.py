"""Muon and QK-Clip under each kind of layout, against one rank."""

import os
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist

import dsv3
from dsv3 import Config, DeepseekV3, Layout, Trainer, parallelize
from dsv3.lora.attach import add_lora, excite
from dsv3.optim import assignment, muon
from dsv3.parallel.shards import local_shards
from tests.checkpoint import runs
from tests.optim.cases import error
from tests.parallel.layouts import AWKWARD
from tests.ranks import on_ranks

FIELDS = AWKWARD | {"num_hidden_layers": 2, "first_k_dense_replace": 1}
FIELDS |= {"num_nextn_predict_layers": 1, "num_attention_heads": 4}
EVEN = {"vocab_size": 52, "intermediate_size": 44}
TOKENS = torch.randint(52, (8, 9), generator=torch.Generator().manual_seed(0))
TARGETS = "q_b_proj", "o_proj", "kv_a_proj_with_mqa", "experts"
# A layout, and perhaps: fields of the model, LoRA's targets, and the elements of a round.
TWO = [
    {"zero": 0},
    {"zero": 1, "model": EVEN, "round": 1000},
    {"zero": 3},
    {"tp": 2, "model": {"q_lora_rank": 0}},
    {"ep": 2, "zero": 1, "lora": TARGETS},
    {"pp": 2},
]
FOUR = [
    {"tp": 2, "zero": 0, "round": 1000},
    {"tp": 2, "zero": 1},
    {"tp": 2, "zero": 3, "round": 1000},
    {"tp": 2, "zero": 1, "lora": TARGETS},
]
MORE = [
    {"tp": 2, "zero": 1, "model": EVEN},
    {"tp": 2, "sp": True, "ep": 2, "zero": 1},
    {"tp": 2, "sp": True, "ep": 4, "zero": 3},
    {"tp": 4, "model": {"intermediate_size": 5}},  # One rank's shard is empty.
    {"ep": 2, "etp": 2, "cp": 2, "zero": 1},
    {"zero": 3, "model": {"n_routed_experts": 6, "n_group": 3}},  # Cuts each expert's rows.
    {"zero": 3, "model": {"n_routed_experts": 6, "n_group": 3, "moe_intermediate_size": 7}},
    {"pp": 2, "zero": 1, "schedule": "dualpipev", "model": {"num_hidden_layers": 4}},
    {"tp": 2, "sp": True, "zero": 3, "lora": TARGETS},
    {"pp": 2, "zero": 1, "lora": ["experts"], "split": [1, 1]},  # A stage trains nothing.
]


def run(layout, fields, targets):
    """A trainer after two steps, and the shapes that this rank orthogonalised in the second."""
    model, seen = DeepseekV3(Config(**FIELDS | fields), "torch", seed=7), Counter()
    if targets:
        excite(add_lora(model, 3, targets=targets))
    model = parallelize(model, Layout(**layout)) if layout else model

    def counting(x, orthogonalize=muon.orthogonalize):
        seen[str(list(x.shape[1:]))] += len(x)
        return orthogonalize(x)

    with patch.object(muon, "orthogonalize", counting):
        trainer = Trainer(model, "muon", lr=0.01, qk_clip=None if targets else 0.3)
    for _ in range(2):
        seen.clear()
        trainer.forward_backward(TOKENS.chunk(trainer.data_ranks)[trainer.data_rank])
        with dsv3.record(model) as report:
            trainer._masters.publish()
            publishing = len(report.collectives)
            trainer.step()
    return trainer, seen, len(report.collectives) - 2 * publishing


def check(case):
    layout = {key: tuple(x) if key == "split" else x for key, x in case.items()}
    options = layout.pop("model", {}), layout.pop("lora", None)
    with patch.object(assignment, "ROUND_ELEMENTS", layout.pop("round", 2**26)):
        trainer, seen, collectives = run(layout, *options)
    alone, expected, _ = run(None, *options)
    shards = local_shards(trainer.model)
    return {
        "error": error(trainer, alone),
        "seen": seen,
        "expected": expected,
        "collectives": collectives,
        "sums": {f"{s.name} {s.offset}": s.tensor.double().sum().item() for s in shards},
        "sliced": all(m.sliced for m in trainer._masters.all if "self_attn" in m.name),
    }


def checks(cases):
    return [check(case) for case in cases]


def assert_as_one_rank(case, ranks):
    assert max(found["error"] for found in ranks) < 2e-5, case
    seen = [Counter(found["seen"]) for found in ranks]
    assert sum(seen, Counter()) == ranks[0]["expected"] != {}, case  # Each on one rank only.
    if "pp" not in case:
        assert min(own.total() for own in seen) > 0.4 * max(own.total() for own in seen), case
    for found in ranks:
        assert all(ranks[0]["sums"].get(key, x) == x for key, x in found["sums"].items()), case
        assert found["sliced"] or case.get("zero") != 1, case
        # For dozens of matrices: a few for each way that they lie, and the step's own.
        assert "round" in case or found["collectives"] <= 14, case


@pytest.mark.parametrize(
    ("count", "cases"),
    [
        pytest.param(2, TWO, id="two"),
        pytest.param(4, FOUR, id="four", marks=pytest.mark.sweep),
        pytest.param(4, MORE, id="more", marks=pytest.mark.slow),
    ],
)
def test_one_ranks_run_with_each_matrix_orthogonalised_once(count, cases):
    for case, *ranks in zip(cases, *on_ranks(count, checks, cases), strict=True):
        assert_as_one_rank(case, ranks)


def resume(folder, flags):
    """A whole run; its second half again under the same layout; and that under another."""
    folder, rank = Path(folder), dist.get_rank()
    os.environ.update(RANK=str(rank), WORLD_SIZE="2")
    runs.train(folder / "whole", *flags, "--zero=1")
    for name, layout in ("same", "--zero=1"), ("other", "--tp=2"):
        if rank == 0:
            runs.copy_at_step_2(folder / "whole", folder / name)
        dist.barrier()
        runs.train(folder / name, *flags, layout, "--resume")


@pytest.mark.sweep
def test_it_resumes_to_the_same_bits_and_under_another_layout(tmp_path):
    runs.write_tokens(tmp_path)
    on_ranks(2, resume, str(tmp_path), ["--optimizer=muon", "--qk-clip=0.05"])
    runs.assert_same_run(tmp_path / "same", tmp_path / "whole")
    other, whole = (runs.saved_tensors(tmp_path / name) for name in ("other", "whole"))
    trained = [name for name in whole if not name.startswith("random")]
    torch.testing.assert_close(
        *([x[n] for n in trained] for x in (other, whole)), rtol=0, atol=2e-5
    )
