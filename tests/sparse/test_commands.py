"""From a dense model's folder through both stages of V3.2's training, and what that takes."""

import json

import pytest
import torch

import dsv3
from dsv3.data.batches import load_data
from dsv3.data.tokenizer import ByteTokenizer
from dsv3.model.attention import Attention
from dsv3_tools.__main__ import main
from tests.sparse.report import chosen_mask, index_scores, probabilities

SMALL = "--set index_topk=8 --set index_n_heads=4 --set index_head_dim=32"
STEPS = "--steps 2 --batch-size 2 --seq-len 24 --device cpu"


def command(text, capsys):
    assert main([*text.split(), "--json"]) == 0, capsys.readouterr().err
    return json.loads(capsys.readouterr().out)


def changed(before, after):
    was, now = (dsv3.load_pretrained(run / "model").state_dict() for run in (before, after))
    return {name for name in now if name not in was or not now[name].equal(was[name])}, set(now)


def test_a_dense_folder_is_warmed_up_and_then_trains_sparsely(short_run, tmp_path, capsys):
    warm, sparse = tmp_path / "warm", tmp_path / "sparse"
    warming = f"train --model {short_run}/model --indexer-warmup {SMALL} {STEPS} --out {warm}"
    report = command(warming, capsys)
    assert report["indexer_loss"] > 0 and report["lr"] == 1e-3
    new, names = changed(short_run, warm)
    assert new == {name for name in names if ".indexer." in name}
    assert json.loads((warm / "model/config.json").read_text())["model_type"] == "deepseek_v32"
    assert command(f"{warming} --resume --steps 3", capsys)["step"] == 3

    command(f"train --model {warm}/model {STEPS} --lr 1e-3 --out {sparse}", capsys)
    assert changed(warm, sparse)[0] == names
    lines = (sparse / "metrics.jsonl").read_text().splitlines()
    assert all(json.loads(line)["indexer_loss"] > 0 for line in lines)
    command(f"generate --model {sparse} --prompt abcdefghijkl --max-new-tokens 2 --fp8", capsys)
    adapting = f"train --model {sparse} {STEPS} --lora-rank 2 --lora-targets kv_b_proj,wq_b --fp8"
    command(f"{adapting} --out {tmp_path}/adapted", capsys)


def test_a_fresh_indexer_is_given_only_for_a_warm_up(short_run, capsys):
    assert main(f"generate --model {short_run} {SMALL} --prompt a".split()) == 2
    assert "it has no indexer" in capsys.readouterr().err


def test_the_cache_holds_each_indexers_keys(capsys):
    sizes = [
        command(f"memory --batch-size 2 --seq-len 16 {flags}", capsys)["generation_cache_bytes"]
        for flags in ("", SMALL)
    ]
    assert sizes[1] - sizes[0] == 4 * 2 * 16 * 32 * torch.bfloat16.itemsize


@pytest.mark.sweep
def test_a_v32_layers_memory_grows_with_the_length_and_not_its_square(capsys):
    one = "--set num_hidden_layers=1 --set first_k_dense_replace=0 --set num_nextn_predict_layers=0"
    sizes = []
    for length in 16_384, 131_072:
        flags = (
            f"--model deepseek-v3.2 {one} --set vocab_size=256 --batch-size 1 --seq-len {length}"
        )
        stage = command(f"memory {flags}", capsys)["stages"][0]
        sizes.append(stage["peak_bytes"] - stage["static_bytes"])
    print(f"Beside the static memory: {sizes[0] / 2**30:.1f} and {sizes[1] / 2**30:.1f} GiB")
    assert sizes[1] <= 9 * sizes[0]


@torch.no_grad()
def held_shares(model, tokens):
    """The mean share of dense attention on the indexer's keys, and on the latest as many."""
    top_k, shares = model.config.index_topk, []
    causal = torch.ones(1, *[tokens.shape[1]] * 2, dtype=torch.bool).tril()

    def note(attention, inputs):
        mass = probabilities(attention, *inputs[:2], causal)[0].mean(1)
        masks = chosen_mask(index_scores(attention, *inputs[:2]), top_k), causal.triu(1 - top_k)
        shares.append([(mass * mask).sum(-1)[:, top_k:].mean() for mask in masks])
        inputs[2].dense = True

    for module in model.modules():
        if isinstance(module, Attention):
            module.register_forward_pre_hook(note)
    model(tokens)
    return torch.tensor(shares).mean(0).tolist()


@pytest.mark.slow
def test_after_the_warm_up_the_chosen_keys_hold_more_attention_than_a_window(tmp_path, capsys):
    command(f"train --device cpu --out {tmp_path}/dense", capsys)
    warming = f"train --model {tmp_path}/dense --indexer-warmup {SMALL} --device cpu"
    command(f"{warming} --out {tmp_path}/warm", capsys)
    _, held_out = load_data(None, None, ByteTokenizer(), seq_len=128, vocab_size=256)
    tokens = held_out.batch(0, 32, None)[0][:, :-1]
    chosen, window = held_shares(dsv3.load_pretrained(tmp_path / "warm"), tokens)
    print(f"Of the attention, the chosen keys hold {chosen:.1%} and a window {window:.1%}")
    assert chosen > window + 0.05
