from functools import cache

import pytest

from tests.families.oracles import random_model


@pytest.fixture(scope="session")
def saved(tmp_path_factory):
    """For a family, the model of transformers and the folder that it wrote."""

    @cache
    def make(family):
        model, folder = random_model(family), tmp_path_factory.mktemp(family)
        model.save_pretrained(folder)
        return model, folder

    return make
