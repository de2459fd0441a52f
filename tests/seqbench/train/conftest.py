import pytest


@pytest.fixture(autouse=True)
def _brief(brief):
    pass
