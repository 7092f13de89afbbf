import json
import shutil

import pytest
import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM

from dsv3 import Config, generate, load_pretrained, save_pretrained
from dsv3.data.tokenizer import ByteTokenizer, load_tokenizer
from dsv3_tools.__main__ import main
from tests.checkpoint.folders import edit_json, our_folder, random_model
from tests.checkpoint.runs import SMALL, contents, copy_at_step_2
from tests.checkpoint.test_runs_as_models import reseal

WORDS = ["<unk>", "<s>", "</s>", "<pad>", "<turn>", "ask", "yes"]


def write_tokenizer(folder, words=WORDS, **settings):
    engine = Tokenizer(models.WordLevel({w: i for i, w in enumerate(words)}, "<unk>"))
    engine.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    engine.add_special_tokens([word for word in words if word.startswith("<")])
    folder.mkdir(exist_ok=True)
    engine.save(str(folder / "tokenizer.json"))
    settings = {"bos_token": "<s>", "eos_token": "</s>"} | settings
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    return folder


def train(out, *more):
    data = out.parent / "data.jsonl"
    data.write_text('{"prompt": "ask", "completion": " yes"}\n' * 8)
    recipe = "--steps=4 --save-every=2 --batch-size=2 --seq-len=4 --lr=0.03 --device=cpu"
    return main(["train", *recipe.split(), f"--data={data}", f"--out={out}", *map(str, more)])


def preset(tmp_path):
    fields = (f"--set={k}={v}" for k, v in (SMALL | {"eos_token_id": 1}).items())
    return *fields, "--tokenizer", write_tokenizer(tmp_path / "tokenizer")


def ids(folder, file="config.json"):
    stated = json.loads((folder / file).read_text())
    return [stated.get(f"{role}_token_id") for role in ("bos", "eos", "pad")]


def test_both_generates_stop_at_the_token_that_was_taught(tmp_path):
    source, run = write_tokenizer(our_folder(tmp_path / "a", eos_token_id=1)), tmp_path / "run"
    (source / "generation_config.json").write_text('{"eos_token_id": 1}')
    assert train(run, "--model", source, "--steps=12", "--save-every=0") == 0
    prompt, theirs = torch.tensor([[5]]), AutoModelForCausalLM.from_pretrained(run / "model")
    assert theirs.generate(prompt, max_new_tokens=6).tolist() == [[5, 6, 2]]
    for folder in run / "model", run / "checkpoints/step-12":
        assert generate(load_pretrained(folder), prompt).tolist() == [[5, 6, 2]]
        assert ids(folder)[1] == ids(folder, "generation_config.json")[1] == 2


def test_a_preset_takes_its_tokenizers_ids_and_resumes_to_the_same_files(tmp_path):
    assert train(tmp_path / "run", *preset(tmp_path)) == 0
    assert ids(tmp_path / "run/model") == [1, 2, None]
    again = copy_at_step_2(tmp_path / "run", tmp_path / "again")
    assert train(again, *preset(tmp_path), "--resume") == 0
    assert contents(again / "model") == contents(tmp_path / "run/model")
    assert train(again, *preset(tmp_path), "--resume", "--set=eos_token_id=4") == 2


def test_a_checkpoint_with_the_untaught_id_is_mended_and_resumes(tmp_path):
    train(tmp_path / "first", *preset(tmp_path))
    step = copy_at_step_2(tmp_path / "first", tmp_path / "run") / "checkpoints/step-2"
    edit_json(step / "config.json", bos_token_id=None, eos_token_id=1)  # As 0.1.0 wrote it.
    state = json.loads((step / "state.json").read_text())
    state.pop("token_ids", None)
    (step / "state.json").write_text(json.dumps(state))
    reseal(step)
    assert load_pretrained(step).config.eos_token_id == 2
    assert train(tmp_path / "run", *preset(tmp_path), "--resume") == 0
    assert ids(tmp_path / "run/model")[1] == 2


@pytest.mark.parametrize(
    ("config", "generation", "expected"),
    [
        ([1, 4], [1, 4], ([2, 1, 4], [2, 1, 4])),
        ([4, 2], [4, 2], ([4, 2], [4, 2])),
        (2, 4, (2, [2, 4])),  # A chat model's end of turn.
        ([4, 2], None, ([4, 2], [4, 2])),  # transformers would then stop at nothing.
    ],
)
def test_further_end_tokens_stay_beside_the_tokenizers(tmp_path, config, generation, expected):
    source = write_tokenizer(our_folder(tmp_path / "a", eos_token_id=config))
    (source / "generation_config.json").write_text(json.dumps({"eos_token_id": generation}))
    save_pretrained(load_pretrained(source), tmp_path / "b", tokenizer=load_tokenizer(source))
    files = "config.json", "generation_config.json"
    assert tuple(ids(tmp_path / "b", file)[1] for file in files) == expected


def test_ids_of_a_replaced_tokenizer_neither_stop_nor_freeze_a_word(tmp_path):
    source = write_tokenizer(our_folder(tmp_path / "a", eos_token_id=[2, 4]))
    edit_json(source / "config.json", pad_token_id=3)
    other = write_tokenizer(tmp_path / "other", ["<unk>", "</s>", "yes", "ask", "no", "<s>"])
    flags = "--model", source, "--tokenizer", other, "--weight-decay=0"
    assert train(tmp_path / "run", *flags) == 0
    assert ids(tmp_path / "run/model") == [5, 1, None]
    before, after = (
        load_pretrained(f).model.embed_tokens for f in (source, tmp_path / "run/model")
    )
    assert not torch.equal(before.weight[3], after.weight[3])
    again = copy_at_step_2(tmp_path / "run", tmp_path / "again")
    assert train(again, *flags, "--resume") == 0
    assert contents(again / "model") == contents(tmp_path / "run/model")


def test_the_tokenizers_padding_token_freezes_no_row(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path / "a", pad_token="</s>"))
    save_pretrained(random_model(), tmp_path / "b", tokenizer=tokenizer)
    assert Config.load(tmp_path / "b").padding_row is None
    assert ids(tmp_path / "b", "generation_config.json") == [1, 2, 2]


def test_a_generation_config_that_lies_in_the_target_is_mended_too(tmp_path):
    tokenizer = load_tokenizer(write_tokenizer(tmp_path / "a"))
    shutil.rmtree(tmp_path / "a")
    (our_folder(tmp_path) / "generation_config.json").write_text('{"eos_token_id": 1}')
    save_pretrained(random_model(eos_token_id=1), tmp_path, tokenizer=tokenizer)
    assert ids(tmp_path, "generation_config.json")[1] == 2


def test_without_an_end_token_only_a_presets_id_is_dropped(tmp_path):
    words = load_tokenizer(write_tokenizer(tmp_path / "a", ["a", "b", "<unk>"]))
    save_pretrained(random_model(bos_token_id=0, eos_token_id=1), tmp_path / "b", tokenizer=words)
    save_pretrained(random_model(eos_token_id=10), tmp_path / "c", tokenizer=ByteTokenizer())
    assert (ids(tmp_path / "b"), ids(tmp_path / "c")) == ([None] * 3, [None, 10, None])
