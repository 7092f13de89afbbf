"""The indexer's kernels and sparse attention's, beside their twins."""

from contextlib import nullcontext

import pytest
import torch

import dsv3_kernels
from dsv3_kernels import chunks, ops, twins
from dsv3_kernels.sparse import forward
from dsv3_kernels.target import Target, pinned
from tests.kernels.helpers import (
    DEVICE,
    Calls,
    assert_conforms,
    assert_matches_twin,
    assert_near,
    assert_repeats_its_bits,
    case_of,
    every_case,
    every_dtype,
    outcome,
    poisoned,
    randn,
    tiles_of,
)

BF16 = torch.bfloat16
both = pytest.mark.parametrize("module", [ops, twins], ids=["triton", "twin"])


def whole(*size, dtype=torch.float32):
    """Small integers: their scores are exact in any order of summing, and often tie."""
    return torch.randint(-2, 3, size, device=DEVICE).to(dtype)


def indexer(batch, queries, length, heads, width, dtype=torch.float32):
    q, k = (
        whole(batch, queries, heads, width, dtype=dtype),
        whole(batch, length, width, dtype=dtype),
    )
    return q, k, whole(batch, queries, heads)


def picks(batch, queries, length, slots):
    """In no order, with unused slots anywhere, and no key at all for the first query."""
    indices = torch.rand(batch, queries, length, device=DEVICE).argsort(-1)[..., :slots].int()
    indices = indices.where(torch.rand(indices.shape, device=DEVICE) > 0.2, -1)
    indices[:1, :1] = -1
    return indices


def check_all(batch, queries, length, slots, heads, value, rotary, dtype):
    indices, width = picks(batch, queries, length, slots), value + rotary
    q, k = (
        randn(batch, queries, heads, width, dtype=dtype),
        randn(batch, length, width, dtype=dtype),
    )
    index = indexer(batch, queries, length, heads, min(width, 128), dtype)
    with poisoned():
        assert_matches_twin(lambda m, q, k: m.sparse_attention(q, k, indices, value), q, k)
        assert_matches_twin(lambda m, *index: m.index_scores(*index, indices), *index)
        mass, best = ops.attention_mass(q, k, indices), ops.index_topk(*index, slots)
    assert_near(mass, twins.attention_mass(q.double(), k.double(), indices), torch.float32)
    assert best.equal(twins.index_topk(*index, slots))


@every_dtype
def test_all_four_match_their_twins(dtype):
    check_all(2, 7, 19, 6, 3, 24, 8, dtype)


@pytest.mark.parametrize(("arch", "dtype"), [(90, BF16), (89, BF16), (90, torch.float32)])
def test_a_gpus_tiles_with_several_blocks_of_keys_and_heads(arch, dtype):
    with tiles_of(arch):
        check_all(1, 2, 150, 135 if dtype == BF16 else 40, 72 if arch == 89 else 20, 32, 16, dtype)


@pytest.mark.parametrize(("heads", "value", "rotary"), [(1, 1, 0), (5, 7, 70), (2, 530, 3)])
def test_any_widths(heads, value, rotary):
    check_all(1, 2, 5, 3, heads, value, rotary, torch.float32)


def test_a_few_queries_are_split_along_their_keys(monkeypatch):
    monkeypatch.setattr(forward, "LEAST_PART", 2)
    indices, q, k = picks(2, 2, 30, 16), randn(2, 2, 3, 24), randn(2, 30, 24)
    indices[1, :, 4:] = -1
    with pinned(Target(processors=32)) if DEVICE == "cpu" else nullcontext(), poisoned():
        assert_matches_twin(lambda m, q, k: m.sparse_attention(q, k, indices, 16), q, k)


def test_chunks_that_cross_sequences_and_end_short(monkeypatch):
    monkeypatch.setattr(chunks, "LEAST", 1)
    assert chunks.queries_to_score(2, 17, 17) == 2
    assert chunks.queries_to_differentiate((2, 17, 4, 32), 17, 13) == 10
    check_all(2, 17, 17, 13, 4, 16, 16, torch.float32)


@every_case("index_topk", "sparse_attention")
def test_it_conforms(operation, case):
    assert_conforms(operation, case)


@pytest.mark.gpu
@every_case("index_topk", "sparse_attention", real=True)
def test_it_conforms_at_real_sizes(operation, case):
    assert_conforms(operation, case)


def test_a_range_may_reach_past_the_keys():
    q, k, weights = indexer(2, 40, 70, 2, 4)
    first, last = torch.randint(-5, 80, (2, 2, 40), device=DEVICE, dtype=torch.int32)
    with poisoned():
        got = dsv3_kernels.index_topk(q, k, weights, 9, first, last)
    assert got.equal(twins.index_topk(q, k, weights, 9, first, last))


def test_ties_across_a_gpus_blocks_of_scores():
    case = case_of("index_topk", "ties across tiles").but(heads=16, top_k=2070)
    with tiles_of(90):
        assert_conforms("index_topk", case)


def test_views_of_a_cache_whose_other_rows_hold_nan():
    cache = torch.full((2, 12, 40), torch.nan, device=DEVICE)
    cache[:, 1:9] = whole(2, 8, 40)
    k, q = cache[..., 8:32], whole(2, 1, 24, 3).mT
    weights = whole(1, 1, 3).expand(2, -1, -1)
    first, last = (torch.tensor([[n]], device=DEVICE).int().expand(2, 1) for n in (1, 8))
    indices = ops.index_topk(q, k, weights, 10, first, last)
    assert indices.tolist() == [[[*range(1, 9), -1, -1]]] * 2
    for keys in k, k.mT.contiguous().mT, k[:1].expand(2, -1, -1):
        assert_matches_twin(lambda m, q, k: m.sparse_attention(q, k, indices, 16, -0.1), q, keys)
        assert_matches_twin(lambda m, *index: m.index_scores(*index, indices), q, keys, weights)


@pytest.mark.parametrize("strides", [(2**31, 16, 1), (16, 2**30, 1)])
def test_offsets_past_32_bits(strides):
    k = torch.empty(2**31 + 64, dtype=BF16, device=DEVICE).as_strided((2, 3, 16), strides)
    q, values, weights = indexer(2, 3, 3, 2, 16, BF16)
    indices = ops.index_topk(q, k.copy_(values), weights, 2)
    assert indices.equal(twins.index_topk(q, values, weights, 2))
    assert_matches_twin(lambda m, q, k: m.sparse_attention(q, k, indices, 8), q, k)
    assert_matches_twin(lambda m, *index: m.index_scores(*index, indices), q, k, weights)


@both
@pytest.mark.parametrize("shape", [(0, 3, 4, 2), (2, 0, 4, 2), (2, 3, 4, 0), (2, 0, 0, 0)], ids=str)
def test_nothing_to_do(module, shape):
    (batch, queries, length, slots), indices = shape, picks(*shape)
    q, k, weights = indexer(batch, queries, length, 2, 8)
    with poisoned():
        found, _ = outcome(lambda m, q, k: m.sparse_attention(q, k, indices, 4), module, [q, k])
        found += outcome(lambda m, *x: m.index_scores(*x, indices), module, [q, k, weights])[0]
    assert found[0].shape == (batch, queries, 2, 4) and not any(x.any() for x in found)
    assert module.attention_mass(q, k, indices).shape == (batch, queries, slots)
    assert module.index_topk(q, k, weights, 2).shape == (batch, queries, min(2, length))


@both
def test_mistakes_are_named(module):
    (q, k, weights), indices = indexer(1, 3, 4, 2, 8), picks(1, 3, 4, 2)
    for words, function, *arguments in [
        ("top_k=0", module.index_topk, q, k, weights, 0),
        ("top_k must be an int", module.index_topk, q, k, weights, 2.0),
        ("only 2 keys", module.index_topk, q, k[:, :2], weights, 2),
        ("last_keys must be int32", module.index_topk, q, k, weights, 2, None, indices),
        (r"weights \[B, S, H\]", module.index_scores, q, k, weights[0], indices),
        ("indices must be int32", module.sparse_attention, q, k, indices.long(), 4),
        ("one dtype", module.sparse_attention, q, k.half(), indices, 4),
        ("value_width=9", module.sparse_attention, q, k, indices, 9),
        ("scale must be a number", module.attention_mass, q, k, indices, "1"),
    ]:
        with pytest.raises((TypeError, ValueError), match=words):
            function(*arguments)


def layer(m, q, k, weights):
    indices = m.index_topk(q, k, weights, 3)
    loss = (m.index_scores(q, k, weights, indices) * m.attention_mass(q, k, indices)).sum(-1)
    return m.sparse_attention(q, k, indices, 4) + loss[..., None, None]


def test_the_ops_have_true_schemas_and_fakes():
    with Calls() as seen:
        outcome(layer, ops, indexer(1, 4, 5, 2, 8))
    calls = {op: args for op, args in seen.calls if op.namespace == "dsv3"}
    assert len(calls) == 6
    for op, args in calls.items():
        args = [x.detach() if isinstance(x, torch.Tensor) else x for x in args]
        args[0].requires_grad_(op.name().endswith(("scores", "attention")))
        assert set(torch.library.opcheck(op, tuple(args)).values()) == {"SUCCESS"}


def test_they_compile_without_a_graph_break_for_any_length():
    compiled = torch.compile(layer, fullgraph=True, dynamic=True, backend="aot_eager")
    for length, stance in (7, "default"), (11, "fail_on_recompile"):
        inputs = indexer(1, length, length, 2, 8)
        want, upstream = outcome(layer, twins, inputs)
        with torch.compiler.set_stance(stance):
            got, _ = outcome(compiled, ops, inputs, upstream)
        for ours, theirs in zip(got, want, strict=True):
            assert_near(ours, theirs, torch.float32)


def test_an_exported_graph_takes_any_length():
    class Layer(torch.nn.Module):
        def forward(self, *inputs):
            return layer(ops, *inputs)

    shapes = (({1: torch.export.Dim("length", min=4)},) * 3,)
    graph = torch.export.export(Layer(), indexer(1, 7, 7, 2, 8), dynamic_shapes=shapes, strict=True)
    inputs = indexer(1, 11, 11, 2, 8)
    assert_near(graph.module()(*inputs), layer(twins, *inputs), torch.float32)


@both
@pytest.mark.parametrize("device", [DEVICE, "meta"])
def test_no_default_device_is_assumed_and_no_value_is_read(module, device):
    inputs = [x.to(device).requires_grad_() for x in indexer(1, 4, 5, 2, 8)]
    with torch.device("meta") if device != "meta" else nullcontext():
        layer(module, *inputs).sum().backward()
    assert [(x.grad.shape, x.grad.device) for x in inputs] == [(x.shape, x.device) for x in inputs]


@pytest.mark.gpu
@pytest.mark.parametrize("heads", [128, 64, 32, 16, 8])
def test_real_sizes(heads):
    check_all(2, 300, 5000, 2048, heads, 512, 64, BF16)


@pytest.mark.gpu
def test_real_sizes_repeat_their_bits():
    inputs = randn(1, 64, 128, 576, dtype=BF16), randn(1, 4096, 576, dtype=BF16)
    index = randn(1, 64, 64, 128, dtype=BF16), randn(1, 4096, 128, dtype=BF16), randn(1, 64, 64)
    upstream = randn(1, 64, 128, 512, dtype=BF16)

    def run():
        chosen = ops.index_topk(*index, 2048)
        mass = ops.attention_mass(*inputs, chosen)
        attended, _ = outcome(
            lambda m, *x: m.sparse_attention(*x, chosen, 512), ops, inputs, upstream
        )
        scored, _ = outcome(lambda m, *x: m.index_scores(*x, chosen), ops, index, mass)
        return chosen, mass, *attended, *scored

    assert_repeats_its_bits(run)


@pytest.mark.gpu
def test_decoding_replays_from_a_cuda_graph():
    index, last = indexer(2, 1, 8192, 64, 128, BF16), torch.zeros(2, 1, device=DEVICE).int()
    q, cache = randn(2, 1, 128, 576, dtype=BF16), randn(2, 8192, 576, dtype=BF16)

    def step(m):
        return m.sparse_attention(q, cache, m.index_topk(*index, 2048, None, last), 512)

    step(ops)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        out = step(ops)
    for position in 5, 8000:
        last.fill_(position)
        graph.replay()
        assert_near(out, step(twins), BF16)
