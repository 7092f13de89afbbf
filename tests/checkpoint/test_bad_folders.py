"""Folders as downloads and editors leave them, through each command that reads one."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from dsv3.checkpoint.hf import writing
from dsv3.checkpoint.hf.folder import INDEX
from dsv3_tools.__main__ import main
from tests.checkpoint.folders import edit_json, our_folder
from tests.checkpoint.runs import contents, write_tokens

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:4d7a\nsize 12345\n"
WEB_PAGE = b"<!DOCTYPE html>\n<title>401 Unauthorized</title>\n"
ESCAPE = "\x1b]0;title\x07\x9b2J"


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(writing, "MAX_FILE_BYTES", 60_000)
        torch.manual_seed(0)
        folder = our_folder(tmp_path_factory.mktemp("whole") / "model")
    write_tokens(folder.parent)
    return folder


def commands(folder, whole):
    """Those that write do so beside `folder`."""
    model = ["--model", folder, "--device=cpu", "--backend=torch"]
    data = ["--data", whole.parent / "tokens.npy", "--steps=1", "--batch-size=2", "--save-every=0"]
    lines = {
        "generate": ["generate", *model, "--prompt-ids=1,2", "--max-new-tokens=4"],
        "train": ["train", *model, *data, "--out", folder.parent / "run"],
        "convert": ["checkpoint", "convert", folder, folder.parent / "converted"],
        "audit": ["checkpoint", "audit", folder],
    }
    return {name: list(map(str, words)) for name, words in lines.items()}


def shard(folder):
    return sorted(folder.glob("*.safetensors"))[1]


def change(path, edit):
    path.write_bytes(edit(path.read_bytes()))


def point_out(folder, name):
    """Moves a shard out of the folder, and has the index call it `name`."""
    index, moved = json.loads((folder / INDEX).read_text())["weight_map"], shard(folder)
    moved.rename(folder.parent / "outside.safetensors")
    index |= {tensor: name for tensor, file in index.items() if file == moved.name}
    edit_json(folder / INDEX, weight_map=index)


def add_tensor(folder, name):
    tensors = {k: v.clone() for k, v in load_file(shard(folder)).items()}
    save_file(tensors | {name: torch.ones(1)}, shard(folder))


def remove(*paths):
    for path in paths:
        path.unlink()


def break_link(path):
    path.unlink()
    path.symlink_to("../../blobs/4d7a")


# What is done to the folder, what the message must say, and the exit status of `audit`.
REFUSED = {
    "shard missing": (lambda f: remove(shard(f)), "missing file: ", 1),
    "shard and index missing": (lambda f: remove(shard(f), f / INDEX), "missing file: ", 1),
    "all shards missing": (lambda f: remove(*f.glob("*.safetensors")), "missing file: ", 1),
    "shard a broken link": (lambda f: break_link(shard(f)), "missing file: ", 1),
    "shard empty": (lambda f: os.truncate(shard(f), 0), "cut off", 1),
    "shard cut in its header": (lambda f: os.truncate(shard(f), 100), "cut off", 1),
    "shard cut in its data": (lambda f: change(shard(f), lambda b: b[:-999]), "cut off", 1),
    "shard begun twice": (lambda f: change(shard(f), lambda b: b[:-999] + b), "damaged file", 1),
    "shard allocated only": (lambda f: change(shard(f), lambda b: bytes(len(b))), "damaged", 1),
    "shard a pointer": (lambda f: shard(f).write_bytes(POINTER), "git lfs pull", 1),
    "shard a web page": (lambda f: shard(f).write_bytes(WEB_PAGE), "not a safetensors file", 1),
    "config missing": (lambda f: remove(f / "config.json"), "config.json", 2),
    "index a pointer": (lambda f: (f / INDEX).write_bytes(POINTER), "git lfs pull", 2),
    "index a web page": (lambda f: (f / INDEX).write_bytes(WEB_PAGE), "not valid JSON", 2),
    "index cut off": (lambda f: os.truncate(f / INDEX, 999), "cut off", 2),
    "index leads up": (lambda f: point_out(f, "../outside.safetensors"), "in this folder", 2),
    "index absolute": (
        lambda f: point_out(f, str(f.parent / "outside.safetensors")),
        "in this folder",
        2,
    ),
    "escape in a file name": (lambda f: point_out(f, ESCAPE), r"\x1b]0;title\x07\x9b2J", 2),
    "escape in a tensor name": (lambda f: add_tensor(f, ESCAPE), r"\x1b]0;title\x07\x9b2J", 1),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_folder_gets_one_message_and_nothing_is_written(whole, tmp_path, capsys, case):
    spoil, cause, audit_status = REFUSED[case]
    spoil(folder := shutil.copytree(whole, tmp_path / "model"))
    before = contents(tmp_path), set(tmp_path.rglob("*"))
    for name, words in commands(folder, whole).items():
        status, (out, err) = main(words), capsys.readouterr()
        assert status == (audit_status if name == "audit" else 2), (name, err)
        assert cause in out + err and (out + err).replace("\n", "").isprintable(), name
        if status == 2:
            assert not out and err.startswith("error: ") and err.count("error: ") == 1, name
        assert (contents(tmp_path), set(tmp_path.rglob("*"))) == before, name


def outcome(folder, whole, capsys):
    """What each command makes of a folder, less times and paths."""
    documents = {}
    for name, words in commands(folder, whole).items():
        status, (out, err) = main([*words, "--json"]), capsys.readouterr()
        assert status == 0, (name, err)
        documents[name] = json.loads(out)
    written = contents(folder.parent / "converted"), contents(folder.parent / "run" / "model")
    return documents["generate"]["results"], documents["audit"], written


def test_an_odd_path_and_an_index_from_any_editor_read_the_same(whole, tmp_path, capsys):
    expected = outcome(shutil.copytree(whole, tmp_path / "plain" / "model"), whole, capsys)
    for place, encoding, newline in (
        ("my models/模型 é [v3]", "utf-8-sig", "\r\n"),
        ("a*b/it's 100%", "utf-16", "\r\n"),
        ("🤗/ x ", "utf-16-be", "\r"),
        (os.fsdecode(b"latin-1/mod\xe8le"), "utf-8", "\n"),
    ):
        folder = shutil.copytree(whole, tmp_path / place)
        (folder / INDEX).write_text((whole / INDEX).read_text(), encoding, newline=newline)
        assert outcome(folder, whole, capsys) == expected, place
