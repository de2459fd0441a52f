"""A step is measured, and cut to fit."""

import json
import math
from pathlib import Path

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

from seqbench import get_task
from seqbench.core import devices, limits
from seqbench.layers.resolve import resolve
from seqbench.train import fitting
from seqbench.train.fitting import choose_cut
from seqbench.train.learner import Cut
from tests.seqbench.conftest import ONCE, TINY, sets

CPU = torch.device("cpu")

GREEDY = """
def forward(self, x):
    return x + (x.sum((1, 2))[:, None] * torch.ones(len(x), 10**7)).sin_().mean() * 0  # 120 MB a row, at the least.
"""


@given(
    rows=st.integers(1, 300),
    fixed=st.integers(0, 40),
    each=st.integers(1, 60),
    peak=st.integers(0, 90),
    least=st.integers(1, 3),
)
def test_the_pieces_fit_and_no_measurement_after_the_first_passes_the_budget(rows, fixed, each, peak, least):
    """`peak` is a passing need that does not depend on the rows, such as a long kernel's tables."""
    least, asked = min(least, rows), []

    def need(size):
        return max(peak, fixed + each * size)

    cut = choose_cut(lambda size, _: asked.append(size) or need(size), rows, least, 100)
    assert (cut.recompute, least <= cut.pieces <= rows) == (False, True)
    assert all(need(size) <= 100 for size in [*asked, math.ceil(rows / cut.pieces)])
    if not fixed and not peak:
        assert cut.pieces == max(least, math.ceil(rows / (100 // each)))


@pytest.mark.parametrize(
    ("kept", "recomputed", "cut"),
    [(1, 1, Cut(1)), (101, 25, Cut(2, True)), (math.inf, 101, Cut(8, True)), (math.inf, math.inf, None)],
)
def test_activations_are_recomputed_only_if_one_row_is_too_much(kept, recomputed, cut):
    assert choose_cut(lambda rows, again: rows * (recomputed if again else kept), 8, 1, 100) == cut


@pytest.mark.parametrize("six_rows", [210, math.inf])
def test_a_piece_that_turns_out_too_large_gives_way_to_a_smaller_one(six_rows):
    """One row alone spares some copies."""
    needs = {1: 15, 6: six_rows}
    assert choose_cut(lambda rows, _: needs.get(rows, 35 * rows), 18, 1, 100) == Cut(9)


def test_a_user_s_own_layer_is_what_is_measured(layer_file):
    task = get_task("cumsum")
    spec = resolve(layer_file(GREEDY), task, {"model.layers": 1, "train.batch_size": 8, "train.memory_gb": 0.6}, 0, CPU)
    assert 2 <= fitting.fit(spec, task, task.take, CPU).pieces <= 4
    assert fitting.step_bytes(spec, task, task.take, CPU, 3e7, 2, False) == math.inf


@pytest.mark.parametrize(
    ("model", "task", "setting"),
    [("gla", "listops", "train.decay_penalty=0.1"), ("s6", "shift", "train.backend=chunked")],
)
def test_a_cut_changes_neither_the_id_nor_the_weights(tiny_eval, model, task, setting):
    settings = [setting, ONCE, "train.ess_budget=0", "train.speed_lengths=32"]
    whole, cut = (
        tiny_eval(model, task, *settings, out="a"),
        tiny_eval(model, task, *settings, "train.memory_gb=1e-9", out="b"),
    )
    assert (whole["pieces"], cut["pieces"], cut["paths"]) == (1, 4, [*whole["paths"], "recomputed"])
    assert (cut["id"], len(cut["throughput"]["by_length"])) == (whole["id"], 1)
    torch.testing.assert_close(load_file("b/model.safetensors"), load_file("a/model.safetensors"), atol=2e-4, rtol=0)


def test_a_row_that_cannot_fit_is_recorded_with_the_memory_that_there_was(cli, layer_file, monkeypatch):
    monkeypatch.setattr(devices, "free_memory", lambda _: 10**7)
    model = layer_file(GREEDY.replace("return", "return x if len(x) > 1 or not x.requires_grad else"))
    assert cli("eval", "--model", model, "--task", "cumsum", "--out", "run", *sets(*TINY)).code == 1
    assert (
        "one row of cumsum/mini needs more than the 10 MB" in json.loads(Path("run/result.json").read_text())["reason"]
    )


@pytest.mark.parametrize(
    ("environment", "megabytes"),
    [
        ({"SLURM_MEM_PER_NODE": "100"}, 100),
        ({"SLURM_MEM_PER_CPU": "50", "SLURM_CPUS_ON_NODE": "3"}, 150),
        ({"SLURM_MEM_PER_NODE": "0"}, None),
    ],
)
def test_a_slurm_job_has_only_the_memory_that_it_asked_for(environment, megabytes, monkeypatch):
    whole = limits.machine_memory()
    for key, value in environment.items():
        monkeypatch.setenv(key, value)
    assert limits.machine_memory() == (megabytes * 2**20 if megabytes else whole)
