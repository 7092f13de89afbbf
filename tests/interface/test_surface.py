import tomllib

import pytest

import dsv3
from dsv3.errors import EXTRAS
from dsv3_tools.__main__ import main
from tests.interface import surface
from tests.ranks import ROOT

PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def test_names_flags_and_json_fields_are_those_that_were_released():
    pytest.importorskip("triton")
    today, released = set(surface.today()), set(surface.released())
    assert not released - today, "Programs that were written against a release rely on these."
    assert not today - released, "To promise these too: python -m tests.interface.surface"


def test_version_is_printed(capsys):
    with pytest.raises(SystemExit, match="0"):
        main(["--version"])
    assert capsys.readouterr().out == f"dsv3 {dsv3.__version__}\n"


def test_messages_name_the_packages_of_each_extra():
    declared = {k: v for k, v in PROJECT["optional-dependencies"].items() if k != "dev"}
    assert {k: " ".join(p.partition(">")[0] for p in v) for k, v in declared.items()} == EXTRAS


def test_the_floor_that_is_tested_is_the_one_that_is_declared():
    pinned = (ROOT / "constraints-floor.txt").read_text()
    for requirement in PROJECT["dependencies"] + PROJECT["optional-dependencies"]["plot"]:
        name, _, least = requirement.partition(";")[0].partition(">=")
        assert not least or f"\n{name}=={least}." in pinned
