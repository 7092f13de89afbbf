"""Lets `torch.export.load` find our ops after `import dsv3`, which itself imports no torch."""

import sys
from importlib import import_module

# torch imports this only to save or load an exported program.
ARCHIVES = "torch.export.pt2_archive._package"


class _Finder:
    """Python asks it for each new module. It finds none, and only waits for that one."""

    def find_spec(self, name: str, *_: object) -> None:
        if name == ARCHIVES:
            import_module("dsv3.exporting")


def install() -> None:
    if ARCHIVES in sys.modules:
        import_module("dsv3.exporting")
    else:
        sys.meta_path.insert(0, _Finder())
