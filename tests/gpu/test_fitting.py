"""The cut that a run chooses, against the memory that its steps then take on a card."""

import pytest
import torch

from seqbench import get_task
from seqbench.core import devices
from seqbench.layers.build import build_model
from seqbench.layers.resolve import resolve
from seqbench.train.batches import training_batches, training_rows
from seqbench.train.fitting import SHARE, fit
from seqbench.train.learner import Learner

BUDGET_GB = 0.5


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["attention", "dlr", "gla", "s6"])
def test_on_a_card_the_pieces_stay_within_the_budget(model):
    task, device = get_task("shift/paper"), devices.pick_device("cuda")
    spec = resolve(model, task, {"train.batch_size": 64, "train.memory_gb": BUDGET_GB}, 0, device)
    cut = fit(spec, task, task.take, device)
    assert cut.pieces > 1
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    learner = Learner(build_model(spec.model, task), task, spec.train, device, cut=cut)
    for step in range(2):
        pieces = training_batches(task, *task.take("train", training_rows(spec, step)), cut.pieces)
        assert learner.train_step([piece.to(device) for piece in pieces], 1e-4).isfinite()
    assert torch.cuda.max_memory_allocated() - before <= 1e9 * BUDGET_GB / SHARE
