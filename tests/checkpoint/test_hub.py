import shutil
from dataclasses import replace

import pytest
import torch
from huggingface_hub import constants

from dsv3 import Config, DeepseekV3, Layout, load_pretrained, load_weights, save_pretrained
from dsv3.checkpoint.hf import writing
from dsv3.errors import UsageError
from dsv3_tools.__main__ import main
from tests.checkpoint.folders import (
    SMALL,
    differing,
    edit_json,
    our_folder,
    rewrite,
    tensors_in,
)
from tests.checkpoint.mock_hub import TOKEN, serving
from tests.checkpoint.runs import contents, write_tokens
from tests.checkpoint.test_saved_files import NEEDED, with_code

NAME = "owner/model"
MODEL = f"--model {NAME} --device cpu --backend eager"
TRAIN = f"train {MODEL} --data tokens.npy --batch-size 2 --steps 1 --out run"
GENERATE = f"generate {MODEL} --prompt-ids 1,2 --max-new-tokens 2"
VERIFY = f"verify {MODEL} --seq-len 8 --batch-size 2"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_tokens(tmp_path)
    with serving(tmp_path, monkeypatch) as hub:
        hub.repositories[NAME] = hub.folder = our_folder(tmp_path / "served")
        yield hub


def without_prediction(folder):
    """As transformers saves a model: the config counts an MTP module that the file lacks."""
    rewrite(folder, {k: v for k, v in tensors_in(folder).items() if "layers.2." not in k})


@pytest.mark.parametrize(
    ("command", "cause"),
    [
        (f"{TRAIN} --tp 3", "tp"),
        (f"{TRAIN} --micro-batch-size 3", "micro"),
        (f"{TRAIN} --data absent.txt", "absent.txt"),
        (f"{TRAIN} --out tokens.npy", "this is a file"),
        (f"{TRAIN} --out tokens.npy/run", "tokens.npy/run"),
        (f"{TRAIN} --set hidden_size=40", "Its weights are for hidden_size=36"),
        (f"{VERIFY} --micro-batch-size 3", "micro"),
        (f"{VERIFY} --seq-len 1000000 --batch-size 100000", "a step of"),
        (f"{GENERATE} --max-new-tokens {10**12}", "its cache"),
        (f"{GENERATE} --prompt-ids 99", "token 99"),
        (f"checkpoint convert {NAME} served", "exists already"),
        (f"checkpoint convert {NAME} tokens.npy/new", "folder"),
    ],
)
def test_a_mistake_in_the_flags_fetches_no_weights(hub, capsys, command, cause):
    assert main(command.split()) == 2
    assert cause in capsys.readouterr().err
    assert hub.fetched[0] == "config.json" and not hub.weights_fetched


@pytest.mark.parametrize("command", [TRAIN, VERIFY, GENERATE, f"{GENERATE} --fp8"])
def test_a_model_that_is_too_large_fetches_no_weights(hub, capsys, command):
    edit_json(hub.folder / "config.json", vocab_size=2**30, hidden_size=2**12)
    assert main(command.split()) == 2
    assert "too large" in capsys.readouterr().err
    assert not hub.weights_fetched


def test_the_functions_refuse_before_they_fetch_weights(hub):
    with pytest.raises(UsageError, match="tp"):
        load_pretrained(NAME, layout=Layout(tp=3))
    with pytest.raises(UsageError, match="n_routed_experts=8"):
        load_weights(DeepseekV3(replace(SMALL, n_routed_experts=4)), NAME)
    with pytest.raises(UsageError, match="too large"):
        edit_json(hub.folder / "config.json", vocab_size=2**30, hidden_size=2**12)
        shutil.rmtree("cache")
        load_pretrained(NAME)
    assert not hub.weights_fetched


def test_planning_fetches_only_the_config(hub):
    with_code(hub.folder)
    assert main(f"memory --model {NAME} --seq-len 8 --backend eager".split()) == 0
    assert hub.fetched == ["config.json"]


@pytest.mark.parametrize("limit", [20_000, 10**9])
def test_a_hub_name_loads_and_saves_all_that_it_needs(hub, monkeypatch, tmp_path, limit):
    monkeypatch.setattr(writing, "MAX_FILE_BYTES", limit)
    with_code(our_folder(hub.folder))
    save_pretrained(load_pretrained(NAME), "copy")
    assert not differing(tensors_in(tmp_path / "copy"), tensors_in(hub.folder))
    assert NEEDED.keys() <= contents(tmp_path / "copy").keys()
    assert "inference/model.py" not in hub.fetched


@pytest.mark.parametrize(
    "command", [VERIFY, GENERATE, f"{GENERATE} --fp8", f"checkpoint audit {NAME}"]
)
def test_an_absent_prediction_module_is_dropped_once_the_weights_show_it(hub, capsys, command):
    without_prediction(hub.folder)
    assert main(command.split()) == 0
    assert "hold 0 multi-token" in "".join(capsys.readouterr())


def test_speculation_is_refused_once_the_weights_show_no_module(hub, capsys):
    without_prediction(hub.folder)
    assert main(f"{GENERATE} --speculate".split()) == 2
    assert "num_nextn_predict_layers" in capsys.readouterr().err.partition("error:")[2]


def test_a_run_resumes_without_fetching_weights(hub):
    without_prediction(hub.folder)
    assert main(TRAIN.split()) == 0
    shutil.rmtree("cache")
    hub.fetched.clear()
    assert main(f"{TRAIN} --steps 2 --resume".split()) == 0
    assert not hub.weights_fetched


@pytest.mark.parametrize("command", [GENERATE, f"generate --tokenizer {NAME} --prompt a"])
def test_a_gate_is_named_with_the_way_through_it(hub, capsys, command):
    hub.gated.add(NAME)
    (hub.folder / "tokenizer.json").write_text("{}")
    assert main(command.split()) == 2
    message = capsys.readouterr().err
    for part in "gated", f"{hub.url}/{NAME}", "hf auth login", "HF_TOKEN":
        assert part in message


@pytest.mark.parametrize(("kind", "cause"), [("gated", "gated"), ("private", "is private")])
def test_a_wrong_token_is_blamed_but_not_shown(hub, monkeypatch, kind, cause):
    getattr(hub, kind).add(NAME)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    with pytest.raises(UsageError, match=f"{cause}.*refused the token in HF_TOKEN") as error:
        Config.load(NAME)
    assert "hf_wrong" not in str(error.value)
    monkeypatch.setenv("HF_TOKEN", TOKEN)
    assert load_pretrained(NAME).config == SMALL


def test_a_missing_repository_may_be_misspelt_or_private(hub):
    with pytest.raises(UsageError, match=r"does not exist or is private\. Check the spelling"):
        load_pretrained("owner/modle")


def test_offline_mode_is_named_until_the_weights_are_cached(hub, monkeypatch):
    Config.load(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(UsageError, match="Unset HF_HUB_OFFLINE"):
        load_pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", False)
    online = load_pretrained(NAME)
    monkeypatch.setattr(constants, "HF_HUB_OFFLINE", True)
    torch.testing.assert_close(load_pretrained(NAME).state_dict(), online.state_dict())


def test_a_hub_that_fails_is_not_taken_for_a_missing_model(hub, monkeypatch):
    monkeypatch.setattr(hub.RequestHandlerClass, "do_GET", lambda self: None)
    with pytest.raises(UsageError, match=r"cannot be reached.*Check the connection"):
        Config.load(NAME)
