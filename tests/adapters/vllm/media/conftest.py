import functools

import pytest

from tests.helpers import vision_models


@pytest.fixture(scope="session")
def tiny(tmp_path_factory):
    @functools.cache
    def folder(name, seed=0):
        return vision_models.write(name, tmp_path_factory.mktemp("vision"), seed)

    return folder
