from types import SimpleNamespace

import pytest

from dsv3_tools.__main__ import main
from tests.cli.short import TEXT


@pytest.fixture
def dsv3(tmp_path, monkeypatch, capsys):
    """Runs a command in a folder that holds only `my text.txt`."""
    (here := tmp_path / "here").mkdir()
    monkeypatch.chdir(here)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    (here / "my text.txt").write_text(TEXT)

    def call(*words):
        status = main(list(map(str, words)))
        out, err = capsys.readouterr()
        return SimpleNamespace(status=status, out=out, err=err)

    return call
