import math
import sys

import pytest

from dsv3.errors import UsageError
from dsv3.importing import imported


@pytest.fixture(autouse=True)
def _folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    (tmp_path / "own_kernels.py").write_text("class Tiles:\n    rows = 64\n")
    (tmp_path / "own_broken.py").write_text("\nimport own_absent\n")
    (tmp_path / "own_script.py").write_text("raise SystemExit(0)\n")
    yield
    sys.modules.pop("own_kernels", None)


def test_it_imports_from_the_current_folder_and_from_the_path():
    assert imported("own_kernels:Tiles.rows") == 64
    assert imported("math:sqrt") is math.sqrt


@pytest.mark.parametrize(
    ("spec", "words"),
    [
        ("own_kernels", "is not module:name"),
        ("./own_kernels.py:Tiles", "is not module:name"),
        ("own_kernels.py:Tiles", "Leave out the .py"),
        ("own_absent.inner:f", "no module own_absent.inner in"),
        ("own_kernels:Tile", r"own_kernels.py has no Tile. Did you mean Tiles\?"),
        ("own_broken:f", "raised ModuleNotFoundError.*own_absent.*own_broken.py, line 2"),
        ("own_script:f", "raised SystemExit"),
    ],
)
def test_a_mistake_is_named(spec, words):
    with pytest.raises(UsageError, match=words):
        imported(spec)
