"""CumSum: the atomic task that a state of one number solves."""

from functools import lru_cache
from typing import ClassVar

import numpy as np

from seqbench_generators.atomic import AtomicTask, atomic_presets, circle, noise
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array
from seqbench_generators.task import Presets


class CumSum(AtomicTask):
    """Sum the input so far, scaled by 1/sqrt(steps)."""

    name = "cumsum"
    presets: ClassVar[Presets] = atomic_presets({"seq_len": 32})
    fills_everything: ClassVar[bool] = True

    def fill_signal(self, rngs: Array, inputs: Array, targets: Array) -> None:
        """With the positions, which cost nothing while the running sum waits for itself."""
        _fill(rngs, inputs, targets, _roots(self.seq_len), circle(self.seq_len))

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        self.fill_signal(rngs, inputs, targets)


@lru_cache(maxsize=4)
def _roots(length: int) -> Array:
    roots: Array = np.sqrt(np.arange(1.0, length + 1))
    return roots


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, roots: Array, positions: Array) -> None:
    rows, length, _ = targets.shape
    turns = positions.reshape(2 * length)
    for b in range(rows):
        x, total, row, y = noise(rngs[b], length), 0.0, inputs[b].reshape(3 * length), targets[b].reshape(length)
        for i in range(length):
            total += x[i]
            row[3 * i], row[3 * i + 1], row[3 * i + 2] = x[i], turns[2 * i], turns[2 * i + 1]
            y[i] = total / roots[i]
