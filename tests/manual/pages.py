"""The code blocks of the README and the manual.

`<!-- not run: REASON -->` above a block keeps it from running, and `<!-- ranks: 2 -->` runs Python
under torchrun. A block whose first line is `# NAME.py` is written to that file.
"""

import re
import shlex
from typing import NamedTuple

from tests.ranks import ROOT

PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
_BLOCK = re.compile(r"(?:<!-- ([^\n]*) -->\n+)?^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)


class Block(NamedTuple):
    note: str
    language: str
    text: str

    @property
    def commands(self):
        lines = self.text.replace("\\\n", " ").splitlines() if self.language == "sh" else []
        return [line for line in lines if shlex.split(line, comments=True)]


def blocks(page):
    return [Block(*found) for found in _BLOCK.findall(page.read_text("utf-8"))]


def our_arguments(command):
    """What follows `dsv3` or `-m dsv3.run`, and the file after `>`. None for other commands."""
    words = shlex.split(command, comments=True)
    for at, word in enumerate(words):
        if word in ("dsv3", "dsv3.run", "dsv3_tools") and words[0] not in ("cd", "pip"):
            words, target = words[at + 1 :], None
            if ">" in words:
                words, target = words[: words.index(">")], words[-1]
            return words, target
    return None
