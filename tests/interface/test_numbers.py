"""Numbers that the last release computed. Users' seeds, checkpoints and plans rely on them."""

import io
import json
import zlib
from contextlib import redirect_stdout
from pathlib import Path

import pytest
import torch

import dsv3
from dsv3.data.batches import load_data
from dsv3.data.tokenizer import ByteTokenizer
from dsv3_tools.__main__ import main

RELEASED = json.loads(Path(__file__).with_name("numbers.json").read_text())
LOSSES = "loss", "mtp_loss", "grad_norm"


def command(line):
    with redirect_stdout(io.StringIO()) as out:
        assert main([*line.split(), "--json"]) == 0
    return json.loads(out.getvalue())


def first_weights(settings):
    """For each tensor, a weighted sum that depends on every element and on their order."""
    model = dsv3.DeepseekV3(dsv3.Config().override(settings.split()), seed=7)
    return {
        name: float(tensor.double().flatten() @ torch.arange(tensor.numel()).double().cos())
        for name, tensor in model.state_dict().items()
    }


def write_corpus(folder):
    """Plain text and prompts. The default text would differ between versions of Python."""
    records = [{"text": f"{n} squared is {n * n}, café. " * (1 + n % 5)} for n in range(60)]
    records += [{"prompt": f"{n} cubed?", "completion": f" {n**3}." * n} for n in range(40)]
    (folder / "corpus.jsonl").write_text("\n".join(map(json.dumps, records)))
    return folder / "corpus.jsonl"


def data_order(corpus, seed):
    """Sums of the tokens and of the scored tokens, in rows that span the end of an epoch."""
    data, _ = load_data(corpus, None, ByteTokenizer(), seq_len=32, vocab_size=256)
    tokens, scored = data.batch(len(data) - 6, 12, seed)[:2]
    return [tokens.sum(1).tolist(), (tokens * scored).sum(1).tolist()]


def first_steps(corpus):
    out = corpus.with_name("run")
    command(f"train --steps 3 --batch-size 4 --seq-len 32 --device cpu --data {corpus} --out {out}")
    steps = [json.loads(line) for line in (out / "metrics.jsonl").read_text().splitlines()]
    (state,) = (json.loads(path.read_text()) for path in out.glob("checkpoints/*/state.json"))
    return {name: [step[name] for step in steps] for name in LOSSES}, state["settings"]


def layouts_totals(layout):
    return command(f"layouts --seq-len 16 --backend torch --layers 1 {layout}")["totals"]


def memory_figures(layout):
    report = command(f"memory --seq-len 16 --backend torch --set num_hidden_layers=2 {layout}")
    sizes = "static_bytes", "activation_bytes", "peak_bytes"
    return {size: [stage[size] for stage in report["stages"]] for size in sizes}


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("XDG_CACHE_HOME", str(tmp_path_factory.mktemp("cache")))
        yield write_corpus(tmp_path_factory.mktemp("numbers"))


@pytest.fixture(scope="module")
def run(corpus):
    return first_steps(corpus)


@pytest.mark.parametrize("settings", RELEASED["first_weights"])
def test_a_seed_gives_the_released_first_weights(settings):
    assert first_weights(settings) == pytest.approx(RELEASED["first_weights"][settings], abs=1e-4)


@pytest.mark.parametrize("seed", [None, 0, 7])
def test_a_seed_gives_the_released_order_of_data(corpus, seed):
    assert data_order(corpus, seed) == RELEASED["data_order"][str(seed)]


@pytest.mark.parametrize("name", ["data", "tokenizer"])
def test_a_checkpoint_has_the_released_fingerprint(run, name):
    assert run[1][name] == RELEASED["fingerprints"][name]


@pytest.mark.parametrize("name", LOSSES)
def test_a_run_starts_with_the_released_losses(run, name):
    """Another CPU rounds differently, which may send a token to another expert."""
    assert run[0][name] == pytest.approx(RELEASED["losses"][name], rel=1e-3)


@pytest.mark.parametrize("layout", RELEASED["layouts"])
def test_layouts_counts_the_released_flops_and_traffic(layout):
    totals, released = layouts_totals(layout), RELEASED["layouts"][layout]
    assert {name: totals[name] for name in released} == released


@pytest.mark.parametrize("layout", RELEASED["memory"])
def test_memory_estimates_the_released_sizes(layout):
    """Beyond the release are a few counts and scalars. A pipeline has two buffers fewer."""
    found = memory_figures(layout)
    for size, released in RELEASED["memory"][layout].items():
        more = {now - then for now, then in zip(found[size], released, strict=True)}
        fewer = 2 * 8192 * ("--pp" in layout and size == "peak_bytes")
        assert all(0 <= n + fewer <= 64 * (size != "static_bytes") for n in more)


def optimizer_order():
    """`optimizer.state_dict()` numbers the parameters, so a saved one relies on their order."""
    model = dsv3.DeepseekV3(dsv3.Config.load("tiny"))
    names = {p: name for name, p in model.named_parameters()}
    groups = dsv3.Trainer(model).optimizer.param_groups
    return zlib.crc32(" ".join(names[p] for group in groups for p in group["params"]).encode())


def test_the_default_optimizer_numbers_its_parameters_as_before():
    assert optimizer_order() == 2199929671
