"""`eval` beside transformers and under layouts, and `--show-data`."""

import io
import json
import os
from contextlib import redirect_stdout

import numpy as np
import pytest
import torch
import transformers

from dsv3.cli import eval as command
from dsv3.cli.main import RANK_COMMANDS, Parser, parse
from dsv3.cli.setup import Setup
from tests.data.chats import assistant, conversations, user
from tests.data.files import TEXT, write
from tests.ranks import on_ranks

RECORDS = conversations(23)


def their_loss(folder, adapter=None):
    model = transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
    if adapter:
        import peft

        model = peft.PeftModel.from_pretrained(model, adapter)
    tokenizer, total, count = transformers.AutoTokenizer.from_pretrained(folder), 0, 0
    for record in RECORDS:
        options = {"tools": record.get("tools"), "return_assistant_tokens_mask": True}
        chat = tokenizer.apply_chat_template(record["messages"], return_tensors="pt", **options)
        labels = chat["input_ids"].where(chat["assistant_masks"].bool(), -100)
        with torch.no_grad():
            loss = model(input_ids=chat["input_ids"], labels=labels).loss.item()
        scored = int(chat["assistant_masks"].sum())
        total, count = total + loss * scored, count + scored
    return {"loss": pytest.approx(total / count, abs=1e-5), "tokens": count}


@pytest.fixture(scope="module")
def wanted(folder):
    return their_loss(folder)


@pytest.fixture
def chats(tmp_path):
    return write(tmp_path / "chats.jsonl", RECORDS)


@pytest.mark.parametrize(
    "flags", ["", "--pack", "--pack --seq-len 400 --backend eager", "--batch-size 5"]
)
def test_loss_and_tokens_are_those_of_transformers(dsv3, folder, chats, wanted, flags):
    found = dsv3("eval", "--model", folder, "--data", chats, "--json", *flags.split())
    assert {key: found[key] for key in wanted} == wanted
    assert (found["records"], found["cut_records"], found["unscored_records"]) == (23, 0, 0)


def test_an_adapter_and_fp8_take_part(dsv3, folder, adapter, chats, wanted):
    flags = "eval", "--model", folder, "--data", chats, "--pack", "--json"
    found, theirs = dsv3(*flags, "--adapter", adapter), their_loss(folder, adapter)
    assert found["loss"] == theirs["loss"] and found["loss"] != wanted["loss"]
    rounded = dsv3(*flags, "--adapter", adapter, "--fp8")
    assert 1e-5 < abs(rounded["loss"] - found["loss"]) < 0.05


def test_every_token_of_a_text_or_a_stream_counts_but_the_first(dsv3, tmp_path):
    np.save(tmp_path / "a.npy", list(TEXT.encode()))
    text = dsv3("eval", "--data", write(tmp_path / "a.txt", TEXT), "--json")
    ids = dsv3("eval", "--data", tmp_path / "a.npy", "--json")
    assert text["tokens"] == ids["tokens"] == len(TEXT.encode()) - 1
    assert text["loss"] == ids["loss"]
    short = dsv3("eval", "--data", write(tmp_path / "b.txt", "a")).out
    assert short.endswith("over 1 scored tokens\n")


def test_a_record_that_is_cut_still_counts_once(dsv3, folder, chats, wanted):
    found = dsv3("eval", "--model", folder, "--data", chats, "--seq-len=16", "--json")
    assert found["tokens"] == wanted["tokens"] and found["cut_records"] > 10


LAYOUTS = [
    "--dp 4 --ep 2 --batch-size 8",
    "--dp 4 --zero 3 --pack",
    "--tp 2 --sp --cp 2 --pack",
    "--pp 2 --dp 2 --batch-size 2",
    "--pp 2 --ep 2 --pack --seq-len 512",
]


def evaluate_under(layouts, folder, data):
    import torch.distributed as dist

    os.environ.update(WORLD_SIZE=str(dist.get_world_size()), RANK="0")  # So that each rank prints.
    Setup.join, found = lambda self: None, []
    for layout in layouts:
        words = ["eval", "--model", folder, "--data", data, "--json", *layout.split()]
        with redirect_stdout(io.StringIO()) as printed:
            command.run(parse("dsv3", RANK_COMMANDS, [*words, "--device=cpu"]))
        found.append(json.loads(printed.getvalue()))
    return found


@pytest.mark.sweep
def test_each_record_counts_once_under_any_layout(folder, chats, wanted):
    for results in on_ranks(4, evaluate_under, LAYOUTS, str(folder), str(chats)):
        assert [{key: found[key] for key in wanted} for found in results] == [wanted] * len(LAYOUTS)


def test_torchrun_passes_every_flag_on():
    from torch.distributed.run import get_args_parser

    command.add_arguments(parser := Parser())
    for flag in parser.flags:
        parsed = get_args_parser().parse_args(["-m", "dsv3.run", "eval", flag, "1"])
        assert parsed.training_script_args == ["eval", flag, "1"]


def test_without_data_there_is_nothing_to_evaluate(dsv3):
    assert "--data" in dsv3("eval", status=2).err


def test_shown_rows_mark_what_is_scored_and_load_no_weights(dsv3, folder, tmp_path, monkeypatch):
    monkeypatch.delattr(Setup, "model")
    records = [{"messages": [user("[b]é\n\x1b[2J"), assistant("世\n界")]}, {"text": "the fox"}]
    flags = "--data", write(tmp_path / "a.jsonl", records), "--pack", "--show-data=9"
    assert dsv3("eval", "--model", folder, *flags, "--seq-len=32").out.splitlines() == [
        "Row 1 of 1: 24 tokens, 10 scored, and 9 of padding",
        "  Record 1 of 2",
        "    context | the",
        "    scored  >  fox</s>",
        "  Record 2 of 2",
        "    context | <s><user>[b]é\\n",
        "    context | \\x1b[2J<assistant>",
        "    scored  > 世\\n",
        "    scored  > 界</s>",
        "",
    ]


def test_shown_rows_are_those_that_training_takes(dsv3, folder, chats, tmp_path, monkeypatch):
    from dsv3.training.trainer import Trainer

    flags = "train", "--model", folder, "--data", chats, "--pack", "--seed=3", "--json"
    shown = dsv3(*flags, "--show-data=2", "--out", tmp_path / "run")["rows"]
    assert not (tmp_path / "run").exists()
    taken, step = [], Trainer.forward_backward

    def spy(self, tokens, scored, **options):
        taken.append([part.tolist() for part in (tokens, scored, options["position_ids"])])
        return step(self, tokens, scored, **options)

    monkeypatch.setattr(Trainer, "forward_backward", spy)
    dsv3(*flags, "--steps=1", "--batch-size=2", "--out", tmp_path / "run")
    assert taken[0] == [[row[k] for row in shown] for k in ("token_ids", "scored", "position_ids")]
