from copy import deepcopy

import pytest
import torch
import transformers

import dsv3
from tests.model.test_against_transformers import MODELS, SIZES

TOKENS = torch.randint(101, (2, 48), generator=torch.Generator().manual_seed(0))


def pair_of(name, folder, seed=1, **changes):
    """The reference, and transformers' model with the same weights."""
    version, fields = MODELS[name]
    torch.manual_seed(seed)
    config = getattr(transformers, f"Deepseek{version}Config")(**SIZES | fields | changes)
    theirs = getattr(transformers, f"Deepseek{version}ForCausalLM")(config)
    with torch.no_grad():
        for key, tensor in theirs.state_dict().items():
            if tensor.ndim == 1:
                tensor.normal_(0 if "bias" in key else 1, 0.1)
    theirs.save_pretrained(folder)
    return dsv3.load_pretrained(folder, backend="eager"), theirs


@pytest.fixture(scope="session")
def _pair(tmp_path_factory):
    return pair_of("v3", tmp_path_factory.mktemp("v3"))


@pytest.fixture
def reference(_pair):
    return deepcopy(_pair[0])


@pytest.fixture
def theirs(_pair):
    return deepcopy(_pair[1])
