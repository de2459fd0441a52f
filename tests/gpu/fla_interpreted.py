"""FLA's real kernels, under Triton's interpreter, against our references. `make fla` runs this in a process of its own.

The interpreter has no bfloat16, so float16 stands in for it.
"""

import pytest
import torch

from tests.gpu.triton_without_a_card import interpret

interpret()

from seqbench import use_backend  # noqa: E402
from seqbench_baselines.operators import fla  # noqa: E402
from tests.gpu.recurrences import FORMS, assert_matches  # noqa: E402

pytestmark = pytest.mark.filterwarnings("ignore:Triton is not supported", "ignore::RuntimeWarning")


@pytest.fixture(autouse=True)
def _on_a_card(monkeypatch, tmp_path):
    monkeypatch.setattr(fla, "_on_card", lambda _: True)
    monkeypatch.setattr(fla, "_SMALL", 0)
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(fla, "works", lambda *_: True)


@pytest.mark.parametrize("form", FORMS)
def test_in_half_precision(form, untried):
    assert assert_matches(form, torch.float16, "cpu", 5e-3) == f"fla.{FORMS[form].kernel}"


@pytest.mark.parametrize(
    ("form", "kernel"),
    [("key decay", "chunk_gla"), ("head decay", "chunk_simple_gla"), ("delta", "chunk_gated_delta_rule")],
)
def test_in_float32_when_asked_for_and_with_a_gate_that_wipes(form, kernel, untried):
    with use_backend("fused"):
        assert assert_matches(form, torch.float32, "cpu", 1e-4, gate="wiping") == f"fla.{kernel}"


def test_a_kernel_that_raises_gives_way_to_the_next_which_passes_its_trial(monkeypatch, caplog):
    monkeypatch.setattr("fla.ops.common.chunk_o.IS_NVIDIA_HOPPER", True)
    assert assert_matches("head decay", torch.float16, "cpu", 5e-3, length=20) == "fla.chunk_gla"
    assert "not using FLA's chunk_simple_gla" in caplog.text
    assert "upgrade Triton" in caplog.text


@pytest.mark.parametrize("form", ["plain", "delta", "gated delta", "low rank"])
def test_the_other_kernels_pass_their_trials(form):
    assert assert_matches(form, torch.float16, "cpu", 5e-3, length=10) == f"fla.{FORMS[form].kernel}"
