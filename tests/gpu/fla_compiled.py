"""FLA's real kernels, compiled for an H100 without one, at the head sizes of the suites and the published recipes.

`make fla` compiles the smallest head that FLA gets, and `make fla-all` every one.
"""

import functools

import pytest
import torch

from tests.gpu.triton_without_a_card import compile_for_h100

LAUNCHES = compile_for_h100()

from triton import CompilationError  # noqa: E402

from seqbench import get_mixer  # noqa: E402
from seqbench.layers.resolve import resolve  # noqa: E402
from seqbench.runner.suites import load_suite, suite_names  # noqa: E402
from seqbench_baselines.operators import fla  # noqa: E402
from seqbench_baselines.operators.recurrence import Recurrence  # noqa: E402
from seqbench_baselines.registry import MIXERS  # noqa: E402
from tests.gpu.recurrences import FORMS, features  # noqa: E402

SHARED_MEMORY, GRID = 232_448, (2**31 - 1, 65_535, 65_535)
SMALLEST = 16, 16
OTHERS = {
    **dict.fromkeys([(32, 32), (64, 64)], tuple(FORMS)),
    **dict.fromkeys([(32, 16), (64, 32), (128, 64)], ("plain",)),  # The feature maps.
    **dict.fromkeys([(16, 32), (32, 64), (64, 128)], ("head decay", "key decay")),  # RetNet and GLA's block.
}


@pytest.fixture(autouse=True)
def _on_a_card(monkeypatch):
    """A trial needs values, so this one only asks what the real one would learn on an H100 with Triton 3.6."""
    monkeypatch.setattr(fla, "_on_card", lambda _: True)
    monkeypatch.setattr(fla, "_SMALL", 0)
    monkeypatch.setattr(fla, "works", lambda kernel, *_: kernel != fla.SIMPLE_GLA)
    LAUNCHES.found.clear()


def both_passes(form, given):
    *rest, u = (x.requires_grad_() for x in given)
    op = FORMS[form].operator(*rest)
    op.apply(u.bfloat16()).sum().backward()
    return op.path


def assert_compiles(form, n, channels):
    assert both_passes(form, features(128, n, channels)).startswith("fla.")
    assert len(LAUNCHES.found) > 5
    for launch in LAUNCHES.found:
        assert "sm_90" in launch.binary.asm["ptx"]
        assert launch.binary.asm["cubin"]
        assert launch.binary.metadata.shared <= SHARED_MEMORY


@pytest.mark.parametrize("form", FORMS)
def test_the_smallest_head_compiles(form):
    assert_compiles(form, *SMALLEST)


@pytest.mark.parametrize(("form", "n", "channels"), [(form, *size) for size in OTHERS for form in OTHERS[size]])
def test_each_larger_head_compiles(form, n, channels):
    assert_compiles(form, n, channels)


def test_those_are_the_heads_of_every_suite():
    @functools.cache
    def head_at(name, width):
        mixer, x = get_mixer(name, width), torch.zeros(1, 2, width)
        op = mixer.operator(x)
        return (op.order, mixer.values(x).shape[3]) if isinstance(op, Recurrence) else None

    suites = [load_suite(name) for name in suite_names()]
    specs = [resolve("gla", t.load(), s.settings(t), 0, torch.device("cpu")) for s in suites for t in s.tasks]
    heads = {head_at(name, spec.model.width) for spec in specs for name in MIXERS if name != "lstm"} - {None}
    assert {head for head in heads if min(head) >= 16 and head[0] % 2 == 0} == {SMALLEST, *OTHERS}


def test_a_narrower_head_does_not_compile():
    """Which is why it gets our own scan."""
    y = fla.call(fla.GLA, *fla.example(fla.GLA, 1, (2, 128, 8, 8), torch.bfloat16, "cpu"))
    with pytest.raises(CompilationError):
        y.sum().backward()


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("batch", "length"), [(1, 2**22), (2**15 - 1, 64), (2**15, 64)])
def test_no_grid_passes_cuda_s_limits(form, batch, length, monkeypatch):
    monkeypatch.setattr(LAUNCHES, "compile", False)
    given = [torch.empty(batch, 2, length, x.shape[3], device="meta") for x in features(1)]
    assert both_passes(form, given).startswith("fla.") == (batch < 2**15)
    assert all(size <= limit for launch in LAUNCHES.found for size, limit in zip(launch.grid, GRID, strict=False))
