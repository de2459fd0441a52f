"""Steps at the published sizes, on the meta device, in float32 and without FLA.

`python -m tests.gpu.published` fits every baseline to an 80 GB card on every published preset.
"""

import functools
import sys

import numpy as np
import torch

from benchmarks.timing import show
from seqbench import get_task
from seqbench.core.errors import Forbidden
from seqbench.layers.build import build_model
from seqbench.layers.resolve import resolve
from seqbench.train.batches import Batch, training_batches
from seqbench.train.fitting import SHARE, choose_cut
from seqbench.train.learner import Cut, Learner
from seqbench_baselines.registry import MIXERS
from seqbench_generators.registry import TASKS
from tests.gpu.stand_ins import META, shapes_only

BUDGET = SHARE * 79e9  # CUDA's own context takes some of the 80.
COUNTED = [
    name for name in MIXERS if name != "lstm"
]  # On a card that is one call of cuDNN, and here a loop over steps.


@functools.cache
def one_row(label):
    task = get_task(label)
    return training_batches(task, *task.take("train", np.arange(1)))[0]


def spec_of(model, task, settings=None, device="cpu"):
    return resolve(model, get_task(task) if isinstance(task, str) else task, settings or {}, 0, torch.device(device))


def step(spec, rows, recompute=False):
    """What a whole training step on so many rows asks of a card."""
    task = spec.task.load()
    with shapes_only() as shapes:
        with META:
            model = build_model(spec.model, task)
        learner = Learner(model, task, spec.train, META, cut=Cut(1, recompute))
        batch = Batch(
            *(x.new_empty(rows * len(x), *x.shape[1:], device=META) for x in one_row(spec.task.label).tensors)
        )
        shapes.launches, shapes.on_host = 0, []
        learner.train_step([batch], torch.empty((), device=META))
    return shapes


def fitted(spec):
    """The cut that a run would choose, and what one of its pieces then asks."""
    measure, rows = functools.cache(functools.partial(step, spec)), spec.train.batch_size
    cut = choose_cut(lambda *size: measure(*size).peak, rows, 1, BUDGET)
    return cut, measure(-(-rows // cut.pieces), cut.recompute)


def presets():
    return [f"{name}/{preset}" for name in TASKS for preset in get_task(name).presets if preset != "mini"]


def row_of(label):
    found = {}
    for model in COUNTED:
        try:
            found[model] = fitted(spec_of(model, label))
        except Forbidden:  # LARA on a causal task.
            continue
    assert not any(shapes.on_host for _, shapes in found.values()), label
    peak, pieces = max(shapes.peak for _, shapes in found.values()), max(cut.pieces for cut, _ in found.values())
    print(label, file=sys.stderr, flush=True)
    return [label, peak / 1e9, pieces, ", ".join(model for model, (cut, _) in found.items() if cut.recompute)]


if __name__ == "__main__":
    table = [row_of(label) for label in sys.argv[1:] or presets()]
    show("On an 80 GB card", ["Preset", "Largest piece, GB", "Most pieces", "Recomputed"], table)
    sys.exit(any(row[1] * 1e9 > BUDGET for row in table))
