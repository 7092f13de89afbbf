"""From `train --lora-rank` to a merged model, with a stop on the way."""

import io
import json
import shutil
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch

from dsv3 import load_pretrained
from dsv3.errors import UsageError
from dsv3_tools.__main__ import main
from tests.checkpoint.folders import our_folder, tensors_in
from tests.checkpoint.runs import contents, metrics, saved_tensors
from tests.lora.models import gap
from tests.ranks import on_ranks

LORA = "--lora-rank", 3, "--lora-alpha", 6, "--lora-targets", "kv_b_proj,o_proj,experts"


def dsv3(*words):
    with redirect_stdout(io.StringIO()) as printed:
        assert main([*map(str, words), "--json"]) == 0
    return json.loads(printed.getvalue() or "{}")


def training(base, out, *more):
    data = "--data", f"{base}/../tokens.npy", "--tokenizer=bytes", "--device=cpu"
    recipe = "--steps=4", "--save-every=2", "--batch-size=4", "--lr=0.02"
    return [str(word) for word in ("train", "--model", base, *data, *recipe, "--out", out, *more)]


def at_step_2(run, target):
    return shutil.copytree(run, target, ignore=shutil.ignore_patterns("step-4", "adapter"))


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    folder = tmp_path_factory.mktemp("commands")
    np.save(folder / "tokens.npy", np.arange(40 * 9).reshape(40, 9) ** 3 // 7 % 29)
    torch.manual_seed(0)
    return our_folder(folder / "base", vocab_size=256)


@pytest.fixture(scope="module")
def run(base):
    dsv3(*training(base, base.parent / "run", *LORA))
    return base.parent / "run"


def test_a_run_keeps_only_what_trains_and_names_its_base(base, run):
    assert not (run / "model").exists()
    assert all(".lora_" in name or name.startswith("random.") for name in saved_tensors(run))
    state = json.loads((run / "checkpoints/step-4/state.json").read_text())
    settings = json.loads((run / "adapter/adapter_config.json").read_text())
    assert state["format"] == 2 and (settings["r"], settings["lora_alpha"]) == (3, 6)
    assert state["base"]["name"] == settings["base_model_name_or_path"] == str(base)
    assert dsv3("checkpoint", "audit", run)["ok"]


@pytest.mark.parametrize("more", [[], ["--fp8", "--dtype=bfloat16", "--optimizer=muon"]])
def test_it_resumes_to_the_same_bits(base, run, tmp_path, more):
    if more:
        dsv3(*training(base, run := tmp_path / "whole", *LORA, *more))
    dsv3(*training(base, again := at_step_2(run, tmp_path / "again"), *LORA, *more, "--resume"))
    assert metrics(again) == metrics(run)
    assert contents(again / "adapter") == contents(run / "adapter")
    torch.testing.assert_close(saved_tensors(again), saved_tensors(run), rtol=0, atol=0)


def resume_each(commands):
    from dsv3.cli import train
    from dsv3.cli.main import parse

    return [train.run(parse("dsv3", {"train": train.__name__}, words)) for words in commands]


@pytest.mark.sweep
def test_it_resumes_under_other_layouts(base, run, tmp_path, monkeypatch):
    layouts = ["--tp=2"], ["--ep=2", "--zero=3"], ["--pp=2", "--micro-batch-size=1"]
    outs = [at_step_2(run, tmp_path / str(n)) for n in range(len(layouts))]
    pairs = zip(outs, layouts, strict=True)
    monkeypatch.setenv("WORLD_SIZE", "2")
    commands = [training(base, out, *LORA, "--resume", *layout) for out, layout in pairs]
    assert on_ranks(2, resume_each, commands) == [[0] * len(layouts)] * 2
    for out in outs:
        ours, theirs = tensors_in(out / "adapter"), tensors_in(run / "adapter")
        torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-4)


def test_another_base_or_other_flags_do_not_resume(base, run, tmp_path, capsys):
    out, other = at_step_2(run, tmp_path / "run"), base.parent / "other"
    torch.manual_seed(1)
    our_folder(other, vocab_size=256)
    before = contents(out)
    for model, flags, cause in (
        (other, LORA, f"trained on the base {base}, and {other} holds other weights"),
        (base, (*LORA, "--lora-rank=2"), "with --lora-rank 3 .* has --lora-rank 2"),
        (base, (*LORA, "--lora-targets=o_proj"), "has .*--lora-targets o_proj"),
        (base, (), "this command has no LoRA"),
    ):
        with pytest.raises(UsageError, match=cause):
            resume_each([training(model, out, *flags, "--resume")])
    assert contents(out) == before
    assert main(["generate", "--model", str(run), "--prompt=a"]) == 2
    assert f"--model {base} --adapter {run}" in " ".join(capsys.readouterr().err.split())


def test_a_run_or_its_checkpoint_serves_as_the_adapter(base, run, tmp_path):
    final = load_pretrained(base, adapter=run / "adapter")
    assert gap(final, load_pretrained(base)) > 1e-2
    for source in run, run / "checkpoints/step-4":
        assert gap(final, load_pretrained(base, adapter=source)) == 0
    with pytest.warns(UserWarning, match="adapter of step 2"):
        earlier = load_pretrained(base, adapter=at_step_2(run, tmp_path / "stopped"))
    assert gap(final, earlier) > 1e-3
    wider = our_folder(tmp_path / "wider", vocab_size=256, kv_lora_rank=12)
    with pytest.raises(UsageError, match=r"step-4: .*kv_b_proj.lora_A has the shape \[3, 10\]"):
        load_pretrained(wider, adapter=run / "checkpoints/step-4")


def test_merged_model_evaluates_and_answers_as_the_adapter_does(base, run, tmp_path):
    assert dsv3("checkpoint", "merge", base, run / "adapter", tmp_path)["dtype"] == "float32"
    models = ["--model", base, "--adapter", run], ["--model", tmp_path], ["--model", base]
    data = "--data", base.parent / "tokens.npy"
    adapted, merged, plain = (dsv3("eval", *model, *data)["loss"] for model in models)
    assert adapted == pytest.approx(merged, abs=1e-4) and adapted < plain - 0.05
    asked = "--prompt=The", "--max-new-tokens=6", "--speculate"
    adapted, merged = (dsv3("generate", *model, *asked)["results"] for model in models[:2])
    assert adapted == merged


def test_training_goes_on_from_an_adapter(base, run, tmp_path):
    dsv3(*training(base, tmp_path / "still", "--adapter", run, "--lr=0"))
    torch.testing.assert_close(tensors_in(tmp_path / "still/adapter"), tensors_in(run / "adapter"))
    dsv3(*training(base, tmp_path / "more", "--adapter", run, *LORA))
    assert metrics(tmp_path / "more")[0]["loss"] < metrics(run)[0]["loss"]
    with pytest.raises(UsageError, match="Leave the LoRA flags out"):
        resume_each([training(base, tmp_path / "other", "--adapter", run, "--lora-rank=2")])


def test_the_adapters_chat_template_goes_before_the_bases(base, run, tmp_path):
    adapter = shutil.copytree(run / "adapter", tmp_path / "adapter")
    (adapter / "chat_template.jinja").write_text("Q: {{ messages[0].content }} A:")
    dsv3("checkpoint", "merge", base, adapter, tmp_path / "merged")
    answers = [
        dsv3("generate", *words, "--max-new-tokens=6")["results"][0]["token_ids"]
        for words in (
            ["--model", base, "--adapter", adapter, "--chat", "--prompt=Hi"],
            ["--model", tmp_path / "merged", "--chat", "--prompt=Hi"],
            ["--model", base, "--adapter", adapter, "--prompt=Q: Hi A:"],
        )
    ]
    assert answers[0] == answers[1] == answers[2]


def test_settings_that_an_adapter_was_trained_under_reach_the_merged_model(base, tmp_path, capsys):
    run, merged = tmp_path / "run", tmp_path / "merged"
    dsv3(*training(base, run, *LORA, "--set=rope_theta=7.0", "--set=rope_scaling.factor=4"))
    dsv3("checkpoint", "merge", base, run, merged, "--dtype=float32")
    assert "so the merged config has that too" in capsys.readouterr().err
    with pytest.warns(UserWarning, match="another config.*--set rope_theta=7.0"):
        load_pretrained(base, adapter=run)
    whole = load_pretrained(merged)
    assert whole.config.rope_theta == 7 and whole.config.rope_scaling.factor == 4
    tokens, adapted = torch.arange(9)[None], load_pretrained(base, adapter=run, config=whole.config)
    torch.testing.assert_close(whole(tokens), adapted(tokens), atol=1e-4, rtol=0)


def test_a_damaged_chat_template_stops_only_conversations(base, tmp_path, capsys):
    shutil.copytree(base, model := tmp_path / "model")
    (model / "chat_template.json").write_text("")
    for record, status in (
        ({"text": "abc"}, 0),
        ({"messages": [{"role": "user", "content": "?"}]}, 2),
    ):
        (data := tmp_path / "data.jsonl").write_text(json.dumps(record))
        assert main(f"eval --model {model} --data {data} --tokenizer bytes".split()) == status
    assert "chat_template.json" in capsys.readouterr().err
