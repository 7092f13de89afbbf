import pytest
import torch

from tests.checkpoint.folders import our_folder


@pytest.fixture(scope="session")
def base(tmp_path_factory):
    """A model's folder, with a dense layer, a layer of experts and an MTP module."""
    torch.manual_seed(0)
    return our_folder(tmp_path_factory.mktemp("base"))
