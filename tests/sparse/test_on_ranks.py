"""Sparse attention and the indexer's loss under each kind of layout, against one eager rank."""

import pytest
import torch

from dsv3 import Layout, Trainer
from dsv3.training import indexer_loss
from dsv3.verification.compare import compare
from dsv3.verification.reference import LR, record
from tests.parallel.layouts import awkward_model
from tests.ranks import on_ranks
from tests.sparse.report import SHARED, SPARSE
from tests.training.records import error, gradient_error, packed, share

QUICK = [
    {"tp": 2, "sp": True, "recompute": "selective"},
    {"cp": 2, "ep": 2, "recompute": "full"},
    {"pp": 2, "warmup": True},
    {"zero": 3, "warmup": True},
]
TWO = [
    {"tp": 2},
    {"tp": 2, "sp": True, "warmup": True},
    {"cp": 2, "warmup": True},
    {"ep": 2, "zero": 3, "recompute": "full"},
    {"pp": 2, "schedule": "dualpipev", "model": SPARSE},
    {"zero": 1, "dtype": "bfloat16"},
    {"tp": 2, "fp8": True},
]
FOUR = [
    {"cp": 2, "tp": 2, "sp": True, "ep": 4},
    {"pp": 2, "zero": 3, "schedule": "zero-bubble", "model": SPARSE},
    {"pp": 2, "zero": 3, "warmup": True},
    {"cp": 2, "tp": 2, "sp": True, "zero": 1, "warmup": True, "recompute": "full"},
]
SLOW = [
    {"tp": 2, "sp": True, "backend": "triton"},
    {"cp": 2, "backend": "triton", "recompute": "full"},
    {"cp": 2, "compile": True, "recompute": "selective"},
]


def faults(case):
    """`verify`'s failed checks, and in float32 the errors of packed rows."""
    case = dict(case)
    fields, backend = case.pop("model", SHARED), case.pop("backend", "torch")
    dtype, fp8 = getattr(torch, case.pop("dtype", "float32")), case.pop("fp8", False)
    options = {"fp8": fp8, "indexer_warmup": case.pop("warmup", False)}

    def sharded():
        model = awkward_model(backend, Layout(**case), **fields)
        return Trainer(model, lr=LR, micro_batch_size=1, dtype=dtype, **options)

    batches = torch.randint(
        53, (2, 4 if dtype == torch.float32 else 16, 17), generator=torch.Generator().manual_seed(1)
    )
    reference = record(awkward_model("eager", **fields), list(batches), **options)
    checks = compare(sharded(), reference)
    assert any(check.name.startswith("indexer_loss") for check in checks)
    if dtype == torch.bfloat16:  # Rounding flips ReLUs, on one rank too, and these have few terms.
        checks = [c for c in checks if c.kind != "gradient" or ".indexer." not in c.name]
    found = [f"{c.kind} {c.name} {c.error:.1e}" for c in checks if not c.ok]
    if dtype == torch.float32 and not fp8:
        one, trainer = Trainer(awkward_model("eager", **fields), **options), sharded()
        (tokens, scored, positions), own = packed(), share(trainer, *packed())
        expected = one.forward_backward(tokens, scored, position_ids=positions)
        losses = trainer.forward_backward(*own[:2], position_ids=own[2])
        errors = {name: error(losses[name], expected[name]) for name in expected}
        gradients = {name: p.grad for name, p in one.model.named_parameters()}
        errors["gradients"] = gradient_error(trainer, gradients)
        found += [f"packed {name} {x:.1e}" for name, x in errors.items() if not x < 1e-4]
    return found


def all_faults(cases):
    indexer_loss.FEW_QUERIES = 3
    return [f"{case}: {fault}" for case in cases for fault in faults(case)]


@pytest.mark.parametrize(
    ("ranks", "cases"),
    [
        pytest.param(2, QUICK, id="quick"),
        pytest.param(2, TWO, id="two", marks=pytest.mark.sweep),
        pytest.param(4, FOUR, id="four", marks=pytest.mark.slow),
        pytest.param(2, SLOW, id="backends", marks=pytest.mark.slow),
    ],
)
def test_every_layout_gives_one_ranks_losses_and_gradients(ranks, cases):
    assert on_ranks(ranks, all_faults, cases, timeout=3000) == [[]] * ranks
