import re

import pytest

from tests.seqbench.conftest import ONCE, TINY

_LESS = [ONCE, "train.ess_budget=0"]
SHORT = [*TINY, *_LESS]


@pytest.fixture(autouse=True)
def _fewer_cuts(request, monkeypatch):
    """Test for leaks at every cut of 32 steps, and at some of longer rows."""
    if "every_cut" not in request.fixturenames:
        for name in ("_FULL_TOKENS", "_QUICK_TOKENS", "_TRAINED_TOKENS"):
            monkeypatch.setattr(f"seqbench.layers.check.{name}", 2**10)


@pytest.fixture
def every_cut():
    """Test for leaks as thoroughly as users do."""


@pytest.fixture
def tiny_eval(tiny_eval):
    """With the settings of SHORT."""
    return lambda model, task, *assignments, **options: tiny_eval(model, task, *_LESS, *assignments, **options)


@pytest.fixture
def tiny_suite(tiny_suite):
    """With one rate and two seeds, as nothing here is about the search."""
    for file in (tiny_suite / "tiny-v1.toml", tiny_suite / "rungs-v1.toml"):
        text = re.sub(r"rates = .*", "rates = [1e-2]", file.read_text().replace("widen = true", ""))
        file.write_text(re.sub(r"seeds = .*", "seeds = [0, 1]", text).replace("evaluations = 4", "evaluations = 1"))
    return tiny_suite
