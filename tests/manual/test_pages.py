"""The manual's commands run, and what it points at exists."""

import io
import os
import re
import shutil
import subprocess
import sys
from contextlib import redirect_stdout
from importlib import import_module
from operator import attrgetter
from pathlib import Path
from types import SimpleNamespace

import pytest

from dsv3.cli.main import parse
from dsv3_tools.__main__ import COMMANDS, main
from tests.manual.pages import PAGES, blocks, our_arguments
from tests.ranks import ROOT, environment, free_port

# What takes more than a few seconds is left to the slow suite.
COSTLY = re.compile(r"^(?!dsv3 )|deepseek-v|kimi-k2|\b(bench|compile|plan)\b")
every_page = pytest.mark.parametrize("page", PAGES, ids=attrgetter("name"))


def shell(command):
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    meet = {"PET_MASTER_ADDR": "127.0.0.1", "PET_MASTER_PORT": str(free_port())}
    env = environment(PATH=path, PET_LOCAL_ADDR="127.0.0.1", **meet)
    env.pop("TRITON_INTERPRET", None)
    done = subprocess.run(["bash", "-c", command], env=env, capture_output=True, text=True)
    assert done.returncode == 0, f"{command}\n{done.stdout[-2000:]}{done.stderr[-4000:]}"


def in_this_process(command):
    words, target = our_arguments(command)
    with redirect_stdout(io.StringIO()) as printed:
        assert main(words) == 0, command
    if target:
        Path(target).write_text(printed.getvalue())


@every_page
@pytest.mark.parametrize("whole", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_its_blocks_run_in_order(page, whole, short_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copytree(ROOT / "examples", "examples")
    shutil.copy(ROOT / "README.md", ".")
    if not (whole and any("--out runs/short" in c for b in blocks(page) for c in b.commands)):
        shutil.copytree(short_run, "runs/short")
    names = {}
    if page.name == "README.md":  # Its folder and conversations are the guide's stand-ins.
        shutil.copytree(short_run / "model", "stand-in")
        guide = next(b for b in blocks(ROOT / "docs/fine-tuning.md") if b.language == "python")
        exec(guide.text.replace("runs/short/model", "stand-in"), {})
    for block in blocks(page):
        if block.note.startswith("not run"):
            continue
        if block.note.startswith("ranks") and whole:
            Path("script.py").write_text(block.text)
            shell(f"torchrun --nproc-per-node {block.note.split()[-1]} script.py")
        elif named := re.match(r"# (\w+\.py)\n", block.text):
            Path(named[1]).write_text(block.text)
        elif block.language == "python" and not block.note:
            exec(compile(block.text, page.name, "exec"), names)
        elif block.language == "toml":
            Path(block.text.split()[1]).write_text(block.text)  # Its first line names it.
        for command in block.commands:
            if whole:
                shell(command)
            elif not COSTLY.search(command):
                in_this_process(command)


def test_every_command_parses_even_those_that_cannot_run_here():
    commands = [command for page in PAGES for block in blocks(page) for command in block.commands]
    ours = [found[0] for found in map(our_arguments, commands) if found]
    assert len(ours) > 25
    for words in ours:
        if "--config" not in words:
            assert parse("dsv3", COMMANDS, words, "train").command


@every_page
def test_its_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            titles = re.findall(r"^#+ (.*)", target.read_text("utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", t.lower()).replace(" ", "-") for t in titles]


def test_each_equation_names_a_function_that_exists():
    table = (ROOT / "docs/model.md").read_text("utf-8").split("## Equations")[1].split("\n\n")[1]
    places = " ".join(row.split("|")[-2] for row in table.splitlines())
    names = re.findall(r"`(\w+\.\w+)`", places)
    known = {name: import_module(f"dsv3.model.{name}") for name in ("rope", "router")}
    for module in "model.attention", "model.block", "backends", "training.micro_batch":
        known |= vars(import_module(f"dsv3.{module}"))
    known |= vars(known["router"])
    assert len(names) > 10 and all(attrgetter(*names)(SimpleNamespace(**known)))
