import json

import pytest
import torch

from dsv3_tools.__main__ import main
from tests.data.chats import chat_model
from tests.data.conftest import cache  # noqa: F401


@pytest.fixture(scope="session")
def folder(tmp_path_factory):
    torch.manual_seed(0)
    return chat_model(tmp_path_factory.mktemp("chat") / "model", num_attention_heads=4)


@pytest.fixture
def dsv3(capsys):
    """Runs a command on the CPU, and returns its JSON if it asks for that, or else its output."""

    def call(*words, status=0):
        capsys.readouterr()
        assert main([*map(str, words), "--device=cpu"]) == status
        printed = capsys.readouterr()
        return json.loads(printed.out) if "--json" in words else printed

    return call


@pytest.fixture(scope="session")
def adapter(folder):
    """As PEFT saves one, far enough from zero to change every result."""
    import peft
    import transformers

    base = transformers.AutoModelForCausalLM.from_pretrained(folder)
    torch.manual_seed(0)
    config = peft.LoraConfig(r=2, target_modules=["o_proj"], init_lora_weights=False)
    peft.get_peft_model(base, config).save_pretrained(folder.with_name("adapter"))
    return folder.with_name("adapter")
