import pytest


@pytest.fixture
def checkout(pytestconfig):
    return pytestconfig.rootpath
