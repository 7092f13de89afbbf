"""The flags of short runs, and reading what they leave."""

import json
import re
import shlex

import pytest

from tests.checkpoint.runs import SMALL

MODEL = [f"--set={name}={value}" for name, value in (SMALL | {"vocab_size": 256}).items()]
TRAIN = ["train", *MODEL, "--device=cpu", "--backend=torch"]
SHORT = [*TRAIN, "--batch-size=2", "--seq-len=8"]
TEXT = "".join(f"Line {number} of my own text.\n" for number in range(300))


def offered_command(message):
    (command,) = re.findall(r"To go on unchanged, run:\n(.*)", message)
    return shlex.split(command)


def strict_json(folder):
    """Every JSON document under `folder`, read by a parser that knows no NaN."""
    texts = [path.read_text() for path in folder.rglob("*.json")]
    texts += [line for path in folder.rglob("*.jsonl") for line in path.read_text().splitlines()]
    return [json.loads(text, parse_constant=pytest.fail) for text in texts]
