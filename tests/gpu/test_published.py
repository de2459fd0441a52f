"""Every mixer at the published sizes, on the meta device: devices, host reads, launches and memory."""

import pytest
import torch

from seqbench import get_mixer
from seqbench.core.errors import Forbidden
from seqbench.layers import build
from seqbench.runner.machines import Machines
from seqbench.runner.protocol import plan_suite
from seqbench.runner.suites import load_suite
from seqbench.train.learner import Cut
from tests.gpu.published import BUDGET, COUNTED, fitted, spec_of, step
from tests.gpu.stand_ins import META, shapes_only

LAUNCHES = {"s6": 2600, "mamba-block": 5200, "mamba-no-conv": 5200} | dict.fromkeys(("kda", "rwkv7", "mlstm"), 1800)
"""For a step with one bidirectional block. The others get 1,500, and a loop over chunks would take over 40,000."""


@pytest.mark.parametrize("name", COUNTED)
def test_one_row_of_the_largest_preset_fits_a_card_without_a_loop_over_chunks(name):
    """That is 262,144 steps. One block of the twelve runs here, as the others then keep only their inputs."""
    spec = spec_of(name, "pathfinder/512", {"model.layers": 1})
    shapes, others = step(spec, 1), 11 * 4 * 512**2 * spec.model.width
    assert shapes.on_host == []
    assert others < shapes.peak + others < BUDGET
    assert 20 < shapes.launches < LAUNCHES.get(name, 1500)


def test_a_batch_that_does_not_fit_is_cut_into_pieces_that_do():
    spec = spec_of("gla", "pathfinder/paper", {"model.layers": 2})
    cut, piece = fitted(spec)
    assert step(spec, spec.train.batch_size).peak > BUDGET
    assert (cut, BUDGET / 2 < piece.peak < BUDGET) == (Cut(2), True)


def test_recomputing_leaves_about_one_block_s_activations():
    spec = spec_of("la", "listops/paper")
    assert step(spec, 4, recompute=True).peak < step(spec, 4).peak / 3


@pytest.mark.parametrize("model", ["none", "gla"])
def test_paper_v1_is_not_refused_on_an_80_gb_card(model, monkeypatch):
    monkeypatch.setattr(build, "total_memory", lambda _: 80 * 10**9)
    for trial in plan_suite(load_suite("paper-v1"), model, {}, Machines("cpu")):
        build.require_fit(trial.base, trial.entry.load(), torch.device("cpu"))
    wide = spec_of(model, "shift/1m", {"model.width": 4096})
    with pytest.raises(Forbidden, match="one row at a time"):
        build.require_fit(wide, wide.task.load(), torch.device("cpu"))


def test_s6_never_holds_the_states_of_all_its_channels():
    (batch, length, channels), n = (16, 8192, 256), 16
    states = 4 * batch * length * channels * n
    with shapes_only() as shapes, META:
        y = get_mixer("s6", channels)(torch.empty(batch, length, channels))
        assert shapes.held < states / 2
        y.sum().backward()
    assert shapes.largest == states / 4


def test_the_stand_in_notices_a_stray_tensor_and_a_copy_from_the_host():
    with shapes_only() as shapes:
        x = torch.ones(3).to(META)
        with pytest.raises(AssertionError, match="two devices"):
            x @ torch.ones(3)
    assert (shapes.on_host, shapes.peak) == (["aten._to_copy.default"], 12)
