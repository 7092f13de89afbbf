import json
from dataclasses import replace
from itertools import islice
from unittest.mock import Mock, create_autospec

import pytest
import torch

import dsv3
from dsv3.config import Yarn
from dsv3.errors import NotFiniteError, UsageError
from dsv3.generation import loop
from dsv3.generation.batch import Batch, chunks
from dsv3.generation.cache import cache_shape
from dsv3.generation.sampling import Sampling
from tests.generation.models import PROMPTS, by_transformers, lists, small_model, uncached

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
VARIANTS = {
    "v3": {"rope_scaling": Yarn(8.0, 512, mscale=1.0, mscale_all_dim=1.0)},
    "no query latent, rotary halves, tied": {
        "q_lora_rank": None,
        "rope_interleave": False,
        "tie_word_embeddings": True,
    },
}


@pytest.fixture(scope="module")
def model():
    return small_model()


@pytest.mark.parametrize("variant", VARIANTS)
@pytest.mark.sweep
def test_greedy_tokens_are_transformers_on_every_backend(variant, tmp_path):
    dsv3.save_pretrained(small_model(**VARIANTS[variant]), tmp_path)
    theirs = by_transformers(tmp_path, PROMPTS, 8)
    assert len(set(theirs[0][-8:])) > 3  # A model that repeats itself would prove little.
    for backend in "eager", "torch", "triton":
        ours = dsv3.load_pretrained(tmp_path, backend=backend, device=DEVICE)
        assert lists(dsv3.generate(ours, PROMPTS, 8, prefill_chunk=5)) == theirs, backend


@pytest.mark.parametrize("chunk", [1, 4, 2048])
@torch.no_grad()
def test_cached_logits_are_those_of_the_whole_sequence(chunk):
    model, seen = small_model("eager").double(), []
    hook = model.lm_head.register_forward_hook(lambda *call: seen.append(call[2]))
    out = dsv3.generate(model, torch.tensor(PROMPTS[:1]), 6, prefill_chunk=chunk)
    hook.remove()
    torch.testing.assert_close(torch.cat(seen[-6:], 1), model(out)[:, -7:-1], atol=1e-6, rtol=0)


@pytest.mark.parametrize("sampling", [{}, {"temperature": 1.5, "top_p": 0.95, "seed": 4}])
def test_a_prompt_gives_the_same_tokens_alone_and_in_any_batch(model, sampling):
    alone = [dsv3.generate(model, [prompt], 10, **sampling)[0].tolist() for prompt in PROMPTS]
    assert lists(dsv3.generate(model, PROMPTS, 10, **sampling)) == alone
    assert (
        lists(dsv3.generate(model, PROMPTS[::-1], 10, prefill_chunk=8, **sampling)) == alone[::-1]
    )


def test_sequences_end_apart_and_are_padded_as_transformers_pads(model, tmp_path):
    tokens = torch.tensor([PROMPTS[0][:4], PROMPTS[2]])
    free = dsv3.generate(model, tokens, 12)
    first, second = int(free[0, 5]), int(free[1, 4])
    dsv3.save_pretrained(small_model(eos_token_id=first), tmp_path)
    settings = {"eos_token_id": [first, second], "pad_token_id": 66}
    (tmp_path / "generation_config.json").write_text(json.dumps(settings), encoding="utf-8-sig")
    ours = dsv3.load_pretrained(tmp_path)
    out = dsv3.generate(ours, tokens, 12)
    assert out.tolist() == [free[0, :6].tolist(), [*free[1, :5].tolist(), 66]]
    assert dsv3.generate(ours, tokens, 12, end_tokens=()).equal(free)
    assert dsv3.generate(small_model(eos_token_id=first), tokens[:1], 12).equal(free[:1, :6])


def test_tokens_are_streamed_as_they_are_made(model):
    events = []
    hook = model.lm_head.register_forward_hook(lambda *_: events.append("step"))
    out = dsv3.generate(model, PROMPTS[1:], 3, on_token=lambda *pair: events.append(pair))
    hook.remove()
    assert events == [e for i in (-3, -2, -1) for e in ("step", (0, out[0][i]), (1, out[1][i]))]


def test_it_changes_no_state_and_its_result_can_be_trained_on(model):
    before = {name: tensor.clone() for name, tensor in model.state_dict().items()}
    generator = torch.get_rng_state()
    out = dsv3.generate(model, torch.tensor(PROMPTS[:1], dtype=torch.int32), 3)
    assert torch.get_rng_state().equal(generator)
    assert all(tensor.equal(before[name]) for name, tensor in model.state_dict().items())
    assert torch.autograd.grad(model(out).sum(), model.model.embed_tokens.weight)[0].any()


def test_nothing_to_do_gives_the_prompts_back(model):
    tokens = torch.tensor(PROMPTS[:1])
    assert dsv3.generate(model, tokens, 0).equal(tokens)
    assert dsv3.generate(model, tokens[:0], 4).shape == (0, 9)
    assert dsv3.generate(model, tokens, 1, speculate=True).tolist() == [
        uncached(model, *PROMPTS[:1], 1)
    ]


@pytest.mark.parametrize("backend", ["eager", "torch"])
@torch.no_grad()
def test_bfloat16_picks_tokens_that_float32_rates_about_best(model, backend):
    out = dsv3.generate(small_model(backend).bfloat16(), torch.tensor(PROMPTS[:1]), 8)
    logits = model(out)[:, -9:-1]
    assert (logits.amax(-1) - logits.gather(-1, out[:, -8:, None])[..., 0]).median() < 0.1


def test_v3_caches_576_values_a_token_and_layer():
    assert cache_shape(dsv3.Config.load("deepseek-v3"), 2, 100) == (61, 2, 100, 576)


@pytest.mark.parametrize("backend", ["torch", "triton"])
@torch.no_grad()
def test_full_size_steps_never_wait_on_the_host(backend):
    config = replace(dsv3.Config.load("deepseek-v3"), num_hidden_layers=2, first_k_dense_replace=1)
    with torch.device("meta"):
        model = dsv3.DeepseekV3(config, backend).bfloat16()
    batch = Batch(model, [[0] * 100, [0] * 7], 8, Sampling(1.0, 50, 0.9), speculate=True)
    for chunk in chunks([100, 7], 64):
        batch.prefill(chunk)
    assert batch.step().shape == (2, 3)


@pytest.mark.parametrize("speculate", [False, True])
def test_a_step_depends_on_no_python_state_so_it_can_be_replayed(model, speculate, monkeypatch):
    """A traced step stands in for the CUDA graph: it too keeps only the operators and addresses."""
    from torch.fx.experimental.proxy_tensor import make_fx

    def traced(batch):
        first = []
        graph = make_fx(lambda: first.append(batch.step()) or first[0])()
        yield first[0]
        while True:
            yield graph()

    dense = small_model("eager", first_k_dense_replace=3)
    options = {"temperature": 2.0, "seed": 1, "speculate": speculate}
    plain = dsv3.generate(dense, PROMPTS, 9, **options)
    monkeypatch.setattr(loop, "can_capture", lambda _: True)
    monkeypatch.setattr(loop, "replayed", traced)
    assert lists(dsv3.generate(dense, PROMPTS, 9, **options)) == lists(plain)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_p": 0.9, "speculate": True}])
def test_a_cuda_graph_gives_the_tokens_of_plain_steps(options, dtype, monkeypatch):
    model = dsv3.DeepseekV3(dsv3.Config(initializer_range=0.1), seed=0).to("cuda", dtype)
    step, calls = Batch.step, []
    monkeypatch.setattr(Batch, "step", lambda batch, _=None: calls.append(1) or step(batch))
    captured = dsv3.generate(model, PROMPTS, 40, seed=1, **options)
    assert len(calls) == 2  # One that ran, and one that was recorded.
    monkeypatch.setattr(loop, "can_capture", lambda _: False)
    assert lists(dsv3.generate(model, PROMPTS, 40, seed=1, **options)) == lists(captured)


def test_capture_runs_one_step_records_one_and_then_only_replays(monkeypatch):
    """CUDA's calls are stand-ins here, so that a slip in their order or names shows on a CPU."""
    for name in "CUDAGraph", "current_stream", "device", "graph", "stream":
        monkeypatch.setattr(torch.cuda, name, create_autospec(getattr(torch.cuda, name)))
    monkeypatch.setattr(loop, "_side_stream", Mock())
    torch.cuda.current_stream.return_value = Mock()
    batch = Mock(**{"step.side_effect": ["ran", "recorded"]})
    assert list(islice(loop.replayed(batch), 4)) == ["ran", *["recorded"] * 3]
    assert torch.cuda.CUDAGraph().replay.call_count == 3


def test_blocks_compiled_for_training_are_not_compiled_for_each_length(model):
    compiled = dsv3.parallelize(small_model(), dsv3.Layout(compile=True))
    with torch.compiler.set_stance("fail_on_recompile"):
        out = dsv3.generate(compiled, PROMPTS, 4)
    assert lists(out) == lists(dsv3.generate(model, PROMPTS, 4))


def test_it_runs_under_autocast(model):
    with torch.autocast("cpu", torch.bfloat16):
        out = dsv3.generate(model, PROMPTS[:1], 2, prefill_chunk=4, speculate=True)
    assert lists(out) == [uncached(model, PROMPTS[0], 2)]


def test_no_tensor_is_made_on_the_default_device(model):
    options = {"temperature": 1.0, "top_k": 9, "top_p": 0.9, "seed": 0, "speculate": True}
    with torch.device("meta"):
        out = dsv3.generate(model, PROMPTS, 4, prefill_chunk=4, **options)
    assert lists(out) == lists(dsv3.generate(model, PROMPTS, 4, **options))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"tokens": torch.tensor([1, 2])}, r"tokens\[None\]"),
        ({"tokens": "hello"}, "integer ids"),
        ({"tokens": torch.ones(1, 2)}, "whole token ids"),
        ({"tokens": [[1], []]}, "Prompt 2 is empty"),
        ({"tokens": [[1, 67]]}, "token 67.*0 to 66"),
        ({"tokens": [[-1]]}, "token -1"),
        ({"max_new_tokens": -1}, "max_new_tokens"),
        ({"max_new_tokens": 2.5}, "max_new_tokens"),
        ({"max_new_tokens": 10**13}, "fewer new tokens"),
        ({"temperature": float("nan")}, "temperature"),
        ({"top_k": -1}, "top_k"),
        ({"top_p": 0}, "top_p"),
        ({"prefill_chunk": 0}, "prefill_chunk"),
        ({"end_tokens": "</s>"}, "end_tokens"),
    ],
)
@pytest.mark.filterwarnings("ignore:A prompt of")
def test_bad_arguments_are_refused_by_name(model, changes, message):
    with pytest.raises(UsageError, match=message):
        dsv3.generate(model, **{"tokens": [[1]]} | changes)


def test_going_past_the_context_warns():
    with pytest.warns(UserWarning, match="max_position_embeddings of 10"):
        dsv3.generate(small_model(max_position_embeddings=10), PROMPTS[:1], 2)


@pytest.mark.parametrize("options", [{}, {"temperature": 1.0, "top_k": 5, "top_p": 0.5}])
def test_nan_logits_are_an_error_not_a_token(options):
    model = small_model()
    model.lm_head.weight.data[40, 0] = torch.nan
    with pytest.raises(NotFiniteError, match="token 1 are NaN"):
        dsv3.generate(model, PROMPTS, 2, speculate=True, **options)
