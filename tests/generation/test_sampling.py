"""Sampling and speculation. The statistical tests are seeded, so they pass or fail for good."""

import pytest
import torch

import dsv3
from dsv3.errors import UsageError
from dsv3.generation.batch import Batch, chunks
from dsv3.generation.loop import Options, complete
from dsv3.generation.sampling import Sampling, gumbel, keys_for
from dsv3.model.rope import rotary_at
from tests.generation.models import PROMPTS, lists, small_model, uncached


def surprise(counts, chances):
    """Pearson's statistic, in standard deviations above its mean. Rare outcomes are pooled."""
    assert not counts[chances == 0].any()
    due = chances * counts.sum()
    common = due >= 5
    counts, due = (torch.cat([t[common], t[~common].sum()[None]]) for t in (counts, due))
    freedom = int((due > 0).sum()) - 1
    return (((counts - due) ** 2 / due)[due > 0].sum() - freedom) / (2 * freedom) ** 0.5


def warped(logits, sampling):
    import transformers as hf

    logits = hf.TemperatureLogitsWarper(sampling.temperature)(None, logits.double())
    logits = hf.TopKLogitsWarper(sampling.top_k or logits.shape[-1])(None, logits)
    return hf.TopPLogitsWarper(sampling.top_p)(None, logits).softmax(-1)


@pytest.mark.parametrize(
    "sampling", [Sampling(0.7), Sampling(2.0, 6), Sampling(1.0, 0, 0.8), Sampling(1.5, 9, 0.7)]
)
def test_draws_follow_transformers_distribution(sampling):
    logits = torch.randn(1, 20)
    chances = warped(logits, sampling)[0]
    torch.testing.assert_close(sampling.shape(logits).softmax(-1)[0], chances)
    keys, positions = torch.tensor(keys_for([[1]] * 100, 0)), torch.arange(200).expand(100, -1)
    tokens = sampling.pick(logits.expand(100, 200, -1), keys, positions)
    assert surprise(tokens.flatten().bincount(minlength=20), chances) < 4


def test_noise_is_splitmix64():
    """The stream of seed 0 starts with these, in its reference implementation."""
    numbers = torch.tensor([0xE220A8397B1DCDAF / 2**64, 0x6E789E6AA1B965F4 / 2**64], dtype=float)
    noise = gumbel(torch.tensor([0]), torch.tensor([[0]]), 3)[0, 0, 1:]
    torch.testing.assert_close((-(-noise).exp()).exp(), numbers)


@pytest.mark.parametrize(
    "sampling", [Sampling(1e-320), Sampling(9.0, 1), Sampling(9.0, 999, 1e-9), Sampling()]
)
def test_the_limits_of_sampling_are_greedy(sampling):
    logits, zero = torch.randn(1, 50, 30), torch.tensor([0])
    assert sampling.pick(logits, zero, torch.arange(50)[None]).equal(logits.argmax(-1))


def test_seeds_repeat_and_copies_of_a_prompt_differ():
    model = small_model()

    def sample(**seed):
        return lists(dsv3.generate(model, [[1, 2]] * 2, 8, 1.5, **seed))

    first = sample(seed=1)
    assert first == sample(seed=1) != sample(seed=2) and first[0] != first[1]
    torch.manual_seed(5)
    first, second = sample(), sample()
    torch.manual_seed(5)
    assert first == sample() != second


@pytest.mark.parametrize("sampling", [Sampling(), Sampling(3.0), Sampling(2.0, 4, 0.9)])
def test_speculation_changes_no_token_whether_drafts_are_right_or_wrong(sampling):
    model, prompts = small_model(vocab_size=5), [[t % 5 for t in p] for p in PROMPTS]
    keys = keys_for(prompts, 0)
    plain = complete(model, prompts, Options(25, sampling), keys)
    fast = complete(model, prompts, Options(25, sampling, speculate=True, chunk=4), keys)
    assert [r.tokens for r in fast] == [r.tokens for r in plain]
    assert 0 < sum(r.accepted for r in fast) < sum(r.drafted for r in fast)
    assert all(1 + r.drafted + r.accepted in (25, 26) for r in fast)


def test_speculation_stops_at_an_end_token_in_either_place():
    model = small_model()
    free = dsv3.generate(model, PROMPTS[:1], 8, 20.0, seed=0)[0].tolist()
    for end in free[9:]:
        out = dsv3.generate(model, PROMPTS[:1], 8, 20.0, seed=0, speculate=True, end_tokens=[end])
        assert out[0].tolist() == free[: free.index(end, 9) + 1]


def test_speculation_on_the_kernels():
    model = small_model("triton", vocab_size=5).to("cuda" if torch.cuda.is_available() else "cpu")
    out = dsv3.generate(model, [[1, 2, 3]], 5, speculate=True)
    assert lists(out) == [uncached(small_model(vocab_size=5), [1, 2, 3], 5)]


@torch.no_grad()
def test_speculative_samples_follow_the_models_own_joint_distribution():
    model, sampling = small_model(vocab_size=4), Sampling(2.0, 0, 0.95)
    paths = torch.cartesian_prod(*[torch.arange(4)] * 3)
    logits = model(torch.cat([torch.tensor([[2, 1]]).expand(64, -1), paths], 1))[:, 1:-1]
    steps = warped(logits.flatten(0, 1), sampling).view(64, 3, 4)
    chances = steps.gather(-1, paths[..., None]).prod(1)[:, 0]
    prompts = [[2, 1]] * 6000
    results = complete(model, prompts, Options(3, sampling, speculate=True), keys_for(prompts, 0))
    drawn = torch.tensor([r.tokens for r in results]) @ torch.tensor([16, 4, 1])
    assert surprise(drawn.bincount(minlength=64), chances) < 4
    assert 0.2 < sum(r.accepted for r in results) / sum(r.drafted for r in results) < 0.9


@torch.no_grad()
def test_drafts_are_what_the_prediction_module_was_trained_to_give():
    """A wrong draft changes no output, only the speed, so no other test would notice."""
    model, seen, accepted = small_model("eager", vocab_size=5).double(), [], set()
    prompts = [[1, 4, 2, 0, 3, 3, 1], [2, 2], [4]]
    batch = Batch(model, prompts, 30, Sampling(3.0), keys_for(prompts, 0), speculate=True)
    for chunk in chunks([7, 2, 1], 4):
        batch.prefill(chunk)
    rows = [p + new for p, new in zip(prompts, batch.pending[:, :1].tolist(), strict=True)]
    model.model.norm.register_forward_hook(lambda *call: seen.append(call[2]))
    for _ in range(8):
        for number, row in enumerate(rows):
            tokens, positions = torch.tensor([row]), torch.arange(len(row) - 1)[None]
            model(tokens[:, :-1])
            following = model.model.embed_tokens(tokens[:, 1:])
            h, _ = model.model.layers["2"](seen[-1], following, rotary_at(positions, model.config))
            key, last = batch.keys[number, None], positions[:, -1:] + 1
            assert batch.pending[number, 1] == batch.sampling.pick(
                model.lm_head(h[:, -1:]), key, last
            )
        for row, (first, second, right) in zip(rows, batch.step().tolist(), strict=True):
            row += [first, second][: 1 + right]
            accepted.add(right)
    assert accepted == {0, 1}


def test_speculation_without_a_prediction_module_is_refused():
    with pytest.raises(UsageError, match="num_nextn_predict_layers is 0"):
        dsv3.generate(small_model(num_nextn_predict_layers=0), PROMPTS, speculate=True)
