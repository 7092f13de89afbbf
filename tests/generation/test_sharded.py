import pytest
import torch
import torch.distributed as dist

import dsv3
from dsv3.errors import UsageError
from tests.generation.models import PROMPTS, by_transformers, lists, small_model
from tests.ranks import on_ranks

LAYOUTS = {
    2: [{"tp": 2}, {"ep": 2}, {"tp": 2, "ep": 2, "recompute": "full"}, {"zero": 1}],
    4: [{"tp": 2, "ep": 4}, {"tp": 2, "ep": 2}, {"ep": 2, "etp": 2}, {"tp": 4}, {"etp": 2}],
}
UNUSABLE = {
    "pp=2": {"pp": 2},
    "cp=2": {"cp": 2},
    "sp": {"tp": 2, "sp": True},
    "zero=3": {"zero": 3},
}
SAMPLED = {"temperature": 2.0, "top_k": 20, "seed": 1, "speculate": True}


def generate_under(folder, layouts, end):
    """Rank 0's prompt takes more chunks, and ends first. Any fourth rank has no prompt."""
    results = []
    for sizes in layouts:
        layout = dsv3.Layout(**sizes)
        model = dsv3.load_pretrained(folder, layout=layout, backend="torch")
        own = PROMPTS[dist.get_rank() // layout.tp :][:1]
        greedy = dsv3.generate(model, own, 8, end_tokens=[end], prefill_chunk=4)
        sampled = dsv3.generate(model, own, 8, prefill_chunk=4, **SAMPLED)
        alone = dsv3.generate(model, own if own == PROMPTS[:1] else [], 8, end_tokens=[end])
        torch.manual_seed(dist.get_rank())
        unseeded = dsv3.generate(model, own, 8, 2.0)
        results.append([lists(rows) for rows in (greedy, sampled, alone, unseeded)])
    for name, sizes in UNUSABLE.items():
        model = dsv3.load_pretrained(folder, layout=dsv3.Layout(**sizes))
        with pytest.raises(UsageError, match=f"can't use {name}"):
            dsv3.generate(model, PROMPTS)
    return results


@pytest.mark.parametrize("ranks", [2, pytest.param(4, marks=pytest.mark.slow)])
def test_sharded_tokens_are_transformers_though_one_rank_ends_first(ranks, tmp_path):
    model = small_model()
    dsv3.save_pretrained(model, tmp_path)
    greedy = by_transformers(tmp_path, PROMPTS, 8)
    end = next(token for token in greedy[0][9:13] if token not in greedy[1] + greedy[2])
    greedy[0] = greedy[0][: greedy[0].index(end, 9) + 1]
    sampled = lists(dsv3.generate(model, PROMPTS, 8, **SAMPLED))
    results = on_ranks(ranks, generate_under, str(tmp_path), LAYOUTS[ranks], end)
    for number, sizes in enumerate(LAYOUTS[ranks]):
        for rank in range(ranks):
            own, tp = rank // sizes.get("tp", 1), sizes.get("tp", 1)
            expected = [greedy[own:][:1], sampled[own:][:1], [] if own else greedy[:1]]
            assert results[rank][number] == [*expected, results[own * tp][number][3]], (sizes, rank)
