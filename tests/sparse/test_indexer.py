"""The model and the indexer's loss on one rank, beside the report's equations."""

from unittest.mock import patch

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from dsv3 import Config, DeepseekV3, Layout, Trainer, add_lora, generate
from dsv3.errors import UsageError
from dsv3.lora.attach import excite
from dsv3.model.attention import Attention
from dsv3.parallel.pipeline.stages import plan_stages
from dsv3.training import indexer_loss
from dsv3_kernels import twins
from tests.parallel.layouts import AWKWARD, awkward_model
from tests.sparse.report import SHARED, SPARSE, follow_the_report
from tests.training.records import error, packed, records

ROWS = torch.randint(53, (2, 15), generator=torch.Generator().manual_seed(0))
ALONE = {"num_nextn_predict_layers": 0, "aux_loss_alpha": 0.0}
GLM = SHARED | {"indexer_rope_interleave": True}


def gradients(model):
    return {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(found, expected):
    assert found.keys() == expected.keys()
    errors = {name: error(found[name], expected[name]) for name in expected}
    assert not {name: x for name, x in errors.items() if not x < 1e-4}


@pytest.mark.parametrize(
    ("backend", "fields", "warmup"),
    [
        ("eager", SPARSE, False),
        ("torch", GLM, False),
        ("torch", SPARSE | {"index_topk": 14}, False),
        ("torch", GLM, True),
        pytest.param("triton", GLM, False, marks=pytest.mark.slow),
        pytest.param("triton", SPARSE, True, marks=pytest.mark.slow),
    ],
)
def test_losses_and_gradients_are_the_reports(backend, fields, warmup, monkeypatch):
    monkeypatch.setattr(indexer_loss, "FEW_QUERIES", 4)
    plain = awkward_model("eager", **ALONE, **fields)
    divergences = follow_the_report(plain, dense=warmup)
    loss = F.cross_entropy(plain(ROWS[:, :-1]).flatten(0, 1), ROWS[:, 1:].flatten())
    divergence = torch.stack(divergences).mean()
    (0.5 * divergence + (0 if warmup else loss)).backward()

    model = awkward_model(backend, **ALONE, **fields)
    trainer = Trainer(model, micro_batch_size=1, indexer_weight=0.5, indexer_warmup=warmup)
    found = trainer.forward_backward(ROWS)
    assert error(found["loss"], loss) < 1e-5 and error(found["indexer_loss"], divergence) < 1e-5
    assert_same_gradients(gradients(model), gradients(plain))


def test_no_gradient_crosses_between_the_indexer_and_the_model():
    both, without, alone = (awkward_model(**SPARSE) for _ in range(3))
    Trainer(both).forward_backward(ROWS)
    (resting := Trainer(without, indexer_weight=0)).forward_backward(ROWS)
    for name, gradient in gradients(both).items():
        other = without.get_parameter(name).grad
        assert gradient.any() and not other.any() if ".indexer." in name else gradient.equal(other)
    resting.step()
    alone(ROWS).sum().backward()
    for name, p in alone.named_parameters():
        assert ".indexer." not in name or (p.grad is None and p.equal(without.get_parameter(name)))


def test_the_warm_up_changes_every_indexer_and_nothing_else():
    model = awkward_model(**SPARSE)
    before = {name: x.clone() for name, x in model.state_dict().items()}
    (trainer := Trainer(model, indexer_warmup=True)).forward_backward(ROWS)
    trainer.step()
    changed = {name for name, x in model.state_dict().items() if not x.equal(before[name])}
    assert changed == {name for name in before if ".indexer." in name} and len(changed) == 7 * 5
    (trainer := Trainer(model)).forward_backward(ROWS)
    trainer.step()
    assert not any(p.equal(before[name]) for name, p in model.named_parameters())


def test_up_to_top_k_tokens_it_is_the_dense_model():
    sparse, dense = awkward_model(**SPARSE), awkward_model()
    torch.testing.assert_close(sparse(ROWS)[:, :5], dense(ROWS)[:, :5])
    assert not torch.allclose(sparse(ROWS)[:, 5], dense(ROWS)[:, 5], atol=1e-3)


def test_equal_scores_go_to_the_earliest_keys_of_the_document():
    model, seen = awkward_model(**SPARSE), []
    indexer = model.model.layers[0].self_attn.indexer
    nn.init.zeros_(indexer.weights_proj.weight)
    indexer.chosen.register_forward_hook(lambda _, args, keys: seen.append(keys[0].tolist()))
    model(ROWS, position_ids=torch.arange(15)[None] % 8)
    assert seen[0][7] == [0, 1, 2, 3, 4] and seen[0][14] == [8, 9, 10, 11, 12]
    assert seen[0][9] == [8, 9, -1, -1, -1]


@pytest.mark.parametrize("warmup", [False, True])
def test_packed_rows_train_as_each_record_alone(warmup):
    whole, parts = (Trainer(awkward_model(**GLM), indexer_warmup=warmup) for _ in range(2))
    tokens, scored, positions = packed()
    found = whole.forward_backward(tokens, scored, position_ids=positions)
    rows = [(ids[None], own[None]) for *_, ids, own in records() if own[1:].any()]
    counts = {"num_tokens": sum(own[:, 1:].sum() for _, own in rows), "num_sequences": len(rows)}
    calls = [parts.forward_backward(*row, **counts) for row in rows]
    torch.testing.assert_close(found, {name: sum(call[name] for call in calls) for name in found})
    assert_same_gradients(gradients(whole.model), gradients(parts.model))


@pytest.mark.parametrize(("speculate", "adapted"), [(False, False), (True, True)])
def test_generation_from_both_caches_follows_the_plain_call(speculate, adapted):
    model = awkward_model(**GLM)
    if adapted:
        excite(add_lora(model, 2, alpha=20, targets=["kv_b_proj", "wq_b"]))
    prompts = [ROWS[0, :11], ROWS[1, :3]]
    rows = generate(model, prompts, 9, speculate=speculate, prefill_chunk=4)
    for prompt, row in zip(prompts, rows, strict=True):
        assert model(row[None, :-1])[0, len(prompt) - 1 :].argmax(-1).equal(row[len(prompt) :])


class Largest(TorchDispatchMode):
    elements = 0

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        sizes = (
            x.untyped_storage().nbytes() // x.itemsize
            for x in tree_leaves(result)
            if torch.is_tensor(x)
        )
        self.elements = max([self.elements, *sizes])
        return result


@pytest.mark.parametrize("warmup", [False, True])
def test_nothing_of_size_s_by_s_exists(warmup):
    model = awkward_model(**ALONE, **SPARSE, num_hidden_layers=1)
    trainer, tokens = Trainer(model, indexer_warmup=warmup), torch.randint(53, (1, 1537))
    with Largest() as largest:
        trainer.forward_backward(tokens)
    assert 1536 < largest.elements < 1536**2 // 2


def test_pipeline_stages_start_at_an_indexer():
    config = Config(**AWKWARD | SHARED)
    with torch.device("meta"):
        stages = plan_stages(DeepseekV3(config), Layout(pp=3))
    assert all(config.has_indexer(stage.layers.start) for stage in stages)
    with pytest.raises(UsageError, match=r"at layer 1, which shares .* at layer 0, 2 or 3"):
        Layout(pp=2, split=(1, 4)).resolve(2, config)
    with pytest.raises(UsageError, match="5 layers, in 3 groups that share an indexer; use pp=3"):
        Layout(pp=4).resolve(4, config)
    config = config.override(["prediction_indexer=false", "vocab_size=100000"])
    with torch.device("meta"):
        assert plan_stages(DeepseekV3(config), Layout(pp=3))[-1].layers == range(3, 5)
    with pytest.raises(UsageError, match="prediction modules share the last layer's indexer"):
        Layout(pp=2, split=(5, 0)).resolve(2, config)


def test_a_hook_on_the_up_projection_reaches_generation():
    model = awkward_model(**SPARSE)
    for block in model.model.layers.values():
        block.self_attn.kv_b_proj.register_forward_hook(lambda _, args, out: 3 * out)
    (row,) = generate(model, [ROWS[0, :7]], 9)
    assert model(row[None, :-1])[0, 6:].argmax(-1).equal(row[7:])


def test_gradients_have_the_same_bits_on_several_threads():
    q, latents = torch.randn(1, 256, 4, 64), torch.randn(1, 256, 64, requires_grad=True)
    chosen, threads = torch.rand(1, 256, 256).topk(64).indices.int(), torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        outputs = (twins.sparse_attention(q, latents, chosen, 32) for _ in range(12))
        first, *rest = (torch.autograd.grad(out.sum(), latents)[0] for out in outputs)
    finally:
        torch.set_num_threads(threads)
    assert all(map(first.equal, rest))


def test_what_cannot_work_is_refused_by_name():
    with pytest.raises(UsageError, match="no indexer to warm up"):
        Trainer(awkward_model(), indexer_warmup=True)
    with pytest.raises(UsageError, match="Go without LoRA"):
        Trainer(add_lora(awkward_model(**SPARSE), 2), indexer_warmup=True)
    with pytest.raises(UsageError, match="QK-Clip doesn't measure sparse attention"):
        Trainer(awkward_model(**SPARSE), qk_clip=100)
    with pytest.raises(UsageError, match="indexer_weight must be a number from 0 up"):
        Trainer(awkward_model(**SPARSE), indexer_weight=-1)
    with pytest.raises(UsageError, match="Go without loss_fn"):
        Trainer(awkward_model(**SPARSE), indexer_warmup=True).forward_backward(ROWS, loss_fn=max)
    model = awkward_model(**SPARSE)
    attention = model.model.layers[1].self_attn
    with (
        patch.object(attention, "up_project", lambda *args: Attention.up_project(attention, *args)),
        pytest.raises(UsageError, match="or an up_project of your own"),
    ):
        model(ROWS)
    attention.kv_b_proj = nn.Sequential(attention.kv_b_proj, nn.Tanh())
    with pytest.raises(UsageError, match="folds kv_b_proj into the queries"):
        model(ROWS)
