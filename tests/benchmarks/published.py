"""A training step of each published layer beside GLA's, in the model of the ladders and on one CPU thread."""

import sys
import time

import numpy as np
import torch

from seqbench.core.devices import keep_freed_memory
from seqbench.layers.recipes import recipe_settings
from seqbench.tasks.ladders import load_ladder
from seqbench_baselines.registry import MIXERS
from tests.benchmarks.layers import training_step
from tests.benchmarks.timing import once, show

PUBLISHED = list(MIXERS)[list(MIXERS).index("mamba-block") : -1]


def step_of(name):
    settings = recipe_settings(load_ladder("reverse"), name) | {"train.batch_size": 16}
    step, learner, batch = training_step(name, "reverse/mini", settings, "cpu", seq_len=32)
    assert batch.inputs.shape[:2] == (16, 64)
    step()
    return step, sum(p.numel() for p in learner.model.blocks[0].mixer.parameters())


if __name__ == "__main__":
    torch.set_num_threads(1)
    keep_freed_memory()
    names = ["gla", *(sys.argv[1:] or PUBLISHED)]
    steps, parameters = zip(*map(step_of, names), strict=True)
    taken = [
        [once(lambda step=step: [step() for _ in range(5)], time.thread_time) for step in steps] for _ in range(15)
    ]
    ms = 200 * np.min(taken, 0)
    speeds = ms[0] / ms
    rows = zip(names, parameters, ms, speeds, speeds * parameters / parameters[0], strict=True)
    show("Published layers", ["Layer", "Its parameters", "A step, ms", "Speed over GLA's", "For each parameter"], rows)
