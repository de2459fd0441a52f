import pytest


@pytest.fixture(autouse=True)
def _fewer_cuts(request, monkeypatch):
    """Test for leaks at every cut of 32 steps, and at some of longer rows."""
    if "every_cut" not in request.fixturenames:
        for name in ("_FULL_TOKENS", "_QUICK_TOKENS", "_TRAINED_TOKENS"):
            monkeypatch.setattr(f"seqbench.layers.check.{name}", 2**10)


@pytest.fixture
def every_cut():
    """Test for leaks as thoroughly as users do."""
