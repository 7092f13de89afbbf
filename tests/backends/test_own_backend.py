"""An overridden operation is what the model computes with on every path, or is refused."""

import json
from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F

import dsv3
from dsv3.backends.eager import OPERATIONS
from dsv3.errors import UsageError
from dsv3_kernels import twins
from dsv3_tools.__main__ import main
from tests.backends import own_backends
from tests.backends.own_backends import Mine
from tests.checkpoint.folders import SMALL
from tests.ranks import run, torchrun

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
CONFIG = replace(SMALL, num_hidden_layers=2, first_k_dense_replace=1, initializer_range=0.15)
SPARSE = replace(CONFIG, index_topk=3, index_n_heads=4, index_head_dim=16)
TOKENS = torch.randint(
    12, CONFIG.vocab_size, (2, 8), generator=torch.Generator().manual_seed(0)
).to(DEVICE)
BASES = ["Backend", "TorchBackend", "TritonBackend"]
HOME = "tests.backends.own_backends"
SHORT = "--set num_hidden_layers=2 --batch-size 2 --seq-len 8"


def base_of(name):
    if name == "TritonBackend":
        pytest.importorskip("triton")
    return getattr(dsv3, name)


def altered(base, operation):
    """Its operation gives other results than ours, so a path that passes over it shows."""

    def function(*args, **kwargs):
        if operation == "index_topk":
            return twins.index_topk(-args[0], *args[1:])
        out = (F.linear if operation == "linear" else getattr(twins, operation))(
            *args[:6], **kwargs
        )
        return (1.3 * out[0], out[1]) if operation == "route" else 1.3 * out

    return type("Altered", (base_of(base),), {operation: staticmethod(function)})


def model_with(backend, config=CONFIG):
    return dsv3.DeepseekV3(config, backend, seed=0).to(DEVICE)


def close(a, b):
    return (a - b).abs().max() <= 1e-4 * b.abs().max()


def step(model):
    loss = dsv3.Trainer(model).forward_backward(TOKENS)["loss"]
    return [loss, *(p.grad for p in model.parameters())]


def cases():
    for base in BASES[1:]:
        for operation in OPERATIONS:
            quick = base == "TorchBackend"
            yield pytest.param(base, operation, marks=() if quick else pytest.mark.sweep)


@pytest.mark.parametrize(("base", "operation"), list(cases()))
def test_training_evaluation_and_decoding_all_use_the_override(base, operation):
    config = SPARSE if operation in ("index_topk", "sparse_attention") else CONFIG
    model, reference = (model_with(altered(b, operation), config) for b in (base, "Backend"))
    with torch.no_grad():
        logits = reference(TOKENS)
        assert not close(model_with("eager", config)(TOKENS), logits)
        assert close(model(TOKENS), logits)
        assert close(model(TOKENS[:1, :4]), logits[:1, :4])  # So few pairs have a shortcut.

    seen = []
    with model.lm_head.register_forward_hook(lambda _, __, out: seen.append(out[:, -1])):
        prompts = [TOKENS[0, :7].tolist(), TOKENS[1, :4].tolist()]
        dsv3.generate(model, prompts, 2)
    with torch.no_grad():
        for row, prompt in enumerate(prompts):
            tokens = torch.tensor([prompt], device=DEVICE)
            tokens = torch.cat([tokens, reference(tokens)[:, -1:].argmax(-1)], 1)
            assert close(seen[-1][row], reference(tokens)[0, -1])

    assert all(map(close, step(model), step(reference)))


@pytest.mark.parametrize("operation", ["attention", "linear"])
def test_speculation_keeps_its_tokens_under_an_override(operation):
    model = model_with(altered("TorchBackend", operation))
    prompts = [TOKENS[0].tolist(), TOKENS[1, :3].tolist()]
    plain, drafted = (dsv3.generate(model, prompts, 6, speculate=s) for s in (False, True))
    assert all(map(torch.equal, plain, drafted))


@pytest.mark.parametrize("base", [*BASES[:2], pytest.param(BASES[2], marks=pytest.mark.sweep)])
def test_an_override_can_hand_a_case_back(base):
    class Passing(base_of(base)):
        def grouped_mm(self, x, w, offsets):
            return super().grouped_mm(x, w, offsets)

        def attention(self, q, k, k_rope, v, scale=None, first_keys=None):
            assert k_rope.shape[-1] == CONFIG.qk_rope_head_dim
            return super().attention(q, k, k_rope, v, scale, first_keys)

    assert all(map(close, step(model_with(Passing)), step(model_with("eager"))))
    x, w = torch.randn(6, 8, device=DEVICE), torch.randn(2, 4, 8, device=DEVICE)
    offsets = torch.tensor([1, 4], dtype=torch.int32, device=DEVICE)
    assert close(Passing().grouped_mm(x, w, offsets), twins.grouped_mm(x, w, offsets))


def test_assigning_a_backend_takes_effect_or_is_refused(tmp_path):
    model, kind = model_with("auto"), altered("TorchBackend", "grouped_mm")
    plain, wanted = model(TOKENS), model_with(kind)(TOKENS)
    on_instance = dsv3.TorchBackend()
    on_instance.grouped_mm = kind.grouped_mm
    for choice in kind, kind(), on_instance:
        model.backend = choice
        assert close(model(TOKENS), wanted)
        model.backend = "eager"
        assert close(model(TOKENS), plain)
    dsv3.save_pretrained(model, tmp_path)
    assert close(dsv3.load_pretrained(tmp_path, backend=kind, device=DEVICE)(TOKENS), wanted)
    dsv3.parallelize(model, dsv3.Layout())
    with pytest.raises(UsageError, match="before parallelize"):
        model.backend = kind


def test_adapted_experts_use_the_grouped_gemm_and_refuse_a_whole_layer():
    def adapted(backend):
        dsv3.add_lora(model := model_with(backend), 2, targets=("experts",))
        return model

    kind = altered("TorchBackend", "grouped_mm")
    assert close(adapted(kind)(TOKENS), model_with(kind)(TOKENS))
    with pytest.raises(UsageError, match=r"adapter .* would not call Altered\.experts"):
        adapted(altered("TorchBackend", "experts"))(TOKENS)


@pytest.mark.parametrize("operation", ["linear", "grouped_mm", "experts", "swiglu"])
def test_fp8_refuses_what_it_would_pass_over(operation):
    kind = altered("TorchBackend", operation)
    with pytest.raises(UsageError, match=rf"FP8 .* would not call Altered\.{operation}"):
        dsv3.Trainer(model_with(kind), fp8=True)
    dsv3.Trainer(model := model_with("torch"), fp8=True)
    with pytest.raises(UsageError, match="FP8"):
        model.backend = kind
    assert not any(type(getattr(m, "backend", None)) is kind for m in model.modules())


@pytest.mark.parametrize("base", BASES[1:])
def test_fp8_calls_an_overridden_norm(base):
    model = model_with(altered(base, "rms_norm"))
    norm, x = (
        model.model.layers[0].input_layernorm,
        torch.randn(1, 2, CONFIG.hidden_size).to(DEVICE),
    )
    wanted = norm(x)
    dsv3.Trainer(model, fp8=True)
    assert close(norm(x), wanted)


@pytest.mark.sweep
def test_compiled_blocks_use_the_override():
    def larger(x, w, offsets):
        return 1.3 * dsv3.TorchBackend().grouped_mm(x, w, offsets)

    kind = type("Larger", (dsv3.TorchBackend,), {"grouped_mm": staticmethod(larger)})
    model = dsv3.parallelize(model_with(kind), dsv3.Layout(compile=True))
    assert all(map(close, step(model), step(model_with(altered("Backend", "grouped_mm")))))


@pytest.mark.sweep
def test_compile_names_an_override_that_it_cannot_trace():
    model = dsv3.parallelize(model_with(Mine), dsv3.Layout(compile=True))
    with pytest.raises(UsageError, match=r"can't trace Mine \(torch, with its own grouped_mm"):
        step(model)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({"grouped_mm": twins.grouped_mm}, "staticmethod"),
        ({"grouped_gemm": staticmethod(twins.grouped_mm)}, "Did you mean grouped_mm"),
        ({"sort": staticmethod(twins.sort)}, "sort is not an operation"),
        ({"grouped_mm_fp8": staticmethod(twins.grouped_mm_fp8)}, "fp8 is not an operation"),
    ],
)
def test_an_override_that_would_not_be_called_is_refused(body, message):
    with pytest.raises(UsageError, match=message):
        model_with(type("Mine", (dsv3.TorchBackend,), body))


@pytest.mark.parametrize(
    "command",
    [
        f"train {SHORT} --steps 1 --out TMP/run",
        f"verify {SHORT}",
        f"eval {SHORT} --data {__file__} --seq-len 128 --batch-size 64",
        "generate --set num_hidden_layers=2 --prompt a --max-new-tokens 2",
        f"layouts {SHORT} --ep 2",
        f"memory {SHORT}",
        "bench experts --model tiny --batch-size 1 --seq-len 8 --repeats 0",
    ],
    ids=lambda command: command.split()[0],
)
def test_each_command_takes_a_class_from_its_option_file(command, tmp_path, capsys):
    (tmp_path / "options.toml").write_text(f'backend = "{HOME}:Mine"')
    words = command.replace("TMP", str(tmp_path)).split()
    own_backends.calls.clear()
    assert main([*words, "--config", str(tmp_path / "options.toml"), "--json"]) == 0
    assert own_backends.calls["grouped_mm"] and json.loads(capsys.readouterr().out)


@pytest.mark.parametrize(
    ("command", "status", "message"),
    [
        (f"verify {SHORT} --backend {HOME}:Wrong", 1, "mlp.experts"),
        (f"verify --backend {HOME}:grouped_mm", 2, "is not a backend"),
        (f"train --fp8 --backend {HOME}:Mine", 2, "would not call Mine.grouped_mm"),
        (f"layouts {SHORT} --backend {HOME}:NeedsData", 2, "layouts --live"),
        ("verify --backend tritn", 2, "Did you mean triton"),
    ],
)
def test_a_bad_backend_is_named(command, status, message, capsys):
    assert main(command.split()) == status
    assert message in "".join(capsys.readouterr())


def test_layouts_lists_the_products_of_a_users_kernel():
    model = model_with(Mine)
    with dsv3.record(model) as report:
        model(TOKENS)
    assert any("mlp.experts" in row["name"] for row in report.linears)


@pytest.mark.sweep
@pytest.mark.parametrize(
    ("backend", "layout", "status"),
    [
        ("Several", "--ep 2 --cp 2 --zero 1 --recompute selective", 0),
        ("Several", "--ep 2 --tp 2 --sp --lora-rank 2 --lora-targets experts", 0),
        ("Several", "--pp 2 --schedule zero-bubble --batch-size 4", 0),
        ("Wrong", "--ep 2 --zero 3", 1),
    ],
)
def test_under_torchrun(backend, layout, status):
    words = f"verify --batch-size 2 --seq-len 8 {layout} --device cpu --backend {HOME}:{backend}"
    done = run(torchrun(2, *words.split()))
    assert ("The first fault" if status else "OK: all") in done.stdout, done.stderr[-3000:]
