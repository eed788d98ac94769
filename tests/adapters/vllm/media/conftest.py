import pytest


@pytest.fixture(scope="session")
def tiny(tiny_vision):
    return tiny_vision
