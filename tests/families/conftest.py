"""Folders of the models in helpers/sparse_models.py."""

import functools

import pytest

from tests.helpers import models
from tests.helpers.family_rows import ROWS
from tests.helpers.sparse_models import FIELDS


@pytest.fixture(scope="module")
def folder_of(tmp_path_factory):
    @functools.cache
    def write(name):
        return models.random_model(tmp_path_factory.mktemp(name), name, **ROWS[name] | FIELDS[name])

    return write


@pytest.fixture
def folder(name, folder_of):
    return folder_of(name)
