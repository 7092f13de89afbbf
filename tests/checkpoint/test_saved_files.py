"""What every way of saving must keep: the files that a folder needs, and float32 routers."""

import json

import pytest
import torch

from dsv3 import Config, load_pretrained, save_pretrained
from dsv3.data.tokenizer import ByteTokenizer, load_tokenizer
from dsv3.errors import UsageError
from dsv3_tools.__main__ import main
from tests.checkpoint.folders import edit_json, our_folder, random_model, rewrite, tensors_in
from tests.checkpoint.runs import contents, write_tokens
from tests.checkpoint.test_end_tokens import write_tokenizer

NEVER_RUN = "\nraise SystemExit('This was run.')\n"
OF_THE_MODEL = {
    "net.py": "from .layers import Block\nfrom . import (\n    shared,  # why\n)" + NEVER_RUN,
    "layers.py": "import os, kernel\nfrom .ops.rope import turn" + NEVER_RUN,
    "kernel.py": "",
    "ops/rope.py": "from ..net import Net",
    "shared.py": "",
}
OF_THE_TOKENIZER = {
    "words.py": "from .shared import x\nFILES = {'vocab_file': 'ranks.txt'}" + NEVER_RUN,
    "ranks.txt": "a 1",
    "qwen.tiktoken": "a 1",
    "additional_chat_templates/tools.jinja": "{{ tools }}",
}
NEEDED = OF_THE_MODEL | OF_THE_TOKENIZER
AUTO_MAP = {"AutoModel": "net.Net", "AutoTokenizer": ["words.Words", None]}


def with_code(folder):
    write_tokenizer(folder, auto_map={"AutoTokenizer": AUTO_MAP["AutoTokenizer"]})
    definition = folder / "tokenizer.json"
    definition.write_bytes(definition.read_bytes().replace(b"\n", b"\r\n"))
    edit_json(folder / "config.json", auto_map=AUTO_MAP)
    for name, text in (NEEDED | {"inference/model.py": "", "unused.py": ""}).items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text)
    return folder


def train(model, out, *more):
    write_tokens(out.parent)
    run = ["--model", model, "--data", out.parent / "tokens.npy", "--out", out, *more]
    assert main(["train", "--steps=1", "--batch-size=2", "--device=cpu", *map(str, run)]) == 0


def convert(source, target, dtype="bfloat16"):
    assert main(["checkpoint", "convert", str(source), str(target), "--dtype", dtype]) == 0
    return target


def test_every_way_of_saving_keeps_the_code_and_what_it_needs(tmp_path):
    source, run = with_code(our_folder(tmp_path / "a")), tmp_path / "run"
    for _ in range(2):  # The second time, over folders that are there.
        save_pretrained(load_pretrained(source), tmp_path / "saved")
    train(source, run)
    train(source, run, "--resume", "--steps=2")
    converted = convert(source, tmp_path / "b"), convert(run, tmp_path / "c")
    for folder in tmp_path / "saved", run / "model", run / "checkpoints/step-2", *converted:
        found = contents(folder)
        assert {name: found[name].decode() for name in NEEDED} == NEEDED
        assert json.loads(found["config.json"])["auto_map"] == AUTO_MAP
        assert "unused.py" not in found


def test_another_tokenizer_displaces_only_the_old_ones_files(tmp_path):
    model = load_pretrained(with_code(our_folder(tmp_path / "a")))
    save_pretrained(model, tmp_path / "b", tokenizer=ByteTokenizer())
    assert contents(tmp_path / "b").keys() & NEEDED.keys() == OF_THE_MODEL.keys()
    assert Config.load(tmp_path / "b").extra["auto_map"] == {"AutoModel": "net.Net"}


def test_a_tokenizer_from_another_folder_brings_its_code(tmp_path):
    tokenizer = load_tokenizer(with_code(our_folder(tmp_path / "a")))
    save_pretrained(random_model(), tmp_path / "b", tokenizer=tokenizer)
    assert contents(tmp_path / "b").keys() & NEEDED.keys() == {*OF_THE_TOKENIZER, "shared.py"}


def test_a_tokenizer_whose_code_is_absent_does_not_ask_for_it(tmp_path):
    source = write_tokenizer(tmp_path / "a", auto_map={"AutoTokenizer": ["words.Words", None]})
    save_pretrained(random_model(), tmp_path / "b", tokenizer=load_tokenizer(source))
    assert "auto_map" not in (tmp_path / "b/tokenizer_config.json").read_text()


def test_the_byte_tokenizer_keeps_its_folders_chat_template(tmp_path):
    save_pretrained(random_model(), tmp_path / "a", tokenizer=ByteTokenizer())
    edit_json(tmp_path / "a/tokenizer_config.json", chat_template="{{ messages }}")
    model = load_pretrained(tmp_path / "a")
    save_pretrained(model, tmp_path / "b", tokenizer=load_tokenizer(tmp_path / "a"))
    assert "chat_template" in (tmp_path / "b/tokenizer_config.json").read_text()


def routers(folder):
    return {name: t for name, t in tensors_in(folder).items() if name.endswith("mlp.gate.weight")}


@pytest.fixture(params=[["mlp.gate."], ["mlp.gate.", "embed_tokens"]], ids=["routers", "embedding"])
def mixed(tmp_path, request):
    """A bfloat16 folder in which some tensors are float32."""
    tensors = tensors_in(our_folder(tmp_path / "mixed")).items()
    kept = {k: v if any(part in k for part in request.param) else v.bfloat16() for k, v in tensors}
    rewrite(tmp_path / "mixed", kept)
    return tmp_path / "mixed"


def test_converting_keeps_float32_routers(mixed, tmp_path):
    fp8 = convert(mixed, tmp_path / "fp8", "fp8")
    for folder in convert(mixed, tmp_path / "b"), fp8, convert(fp8, tmp_path / "back"):
        torch.testing.assert_close(routers(folder), routers(mixed), rtol=0, atol=0)


@pytest.mark.parametrize("options", [{}, {"dtype": torch.bfloat16}, {"fp8": True}], ids=str)
def test_saving_in_bfloat16_keeps_float32_routers(mixed, tmp_path, options):
    save_pretrained(load_pretrained(mixed, **options), tmp_path / "b", dtype=torch.bfloat16)
    torch.testing.assert_close(routers(tmp_path / "b"), routers(mixed), rtol=0, atol=0)


@pytest.mark.parametrize("tied", [False, True])
def test_a_copy_that_differs_a_little_in_its_last_row_is_noticed(tmp_path, tied):
    tensors = tensors_in(our_folder(tmp_path, vocab_size=20_000, tie_word_embeddings=tied))
    name = "lm_head.weight" if tied else "model.layers.2.embed_tokens.weight"
    tensors[name] = tensors["model.embed_tokens.weight"].clone()
    tensors[name][-1, -1] *= 1.001
    rewrite(tmp_path, tensors)
    expected = pytest.raises if tied else pytest.warns
    with expected(UsageError if tied else UserWarning, match=f"{name} differs"):
        load_pretrained(tmp_path)
