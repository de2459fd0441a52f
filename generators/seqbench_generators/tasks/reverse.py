"""Reverse: the atomic task that needs a different delay at every output."""

from typing import ClassVar

import numpy as np

from seqbench_generators.atomic import AtomicTask, atomic_presets, noise
from seqbench_generators.facts import Facts, of_sources
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array
from seqbench_generators.task import Presets


class Reverse(AtomicTask):
    """Read the input, then write it backwards."""

    name = "reverse"
    presets: ClassVar[Presets] = atomic_presets({"seq_len": 16})

    @property
    def signal_shape(self) -> tuple[int, int]:
        return 2 * self.seq_len, 1

    def facts(self, inputs: Array, targets: Array) -> Facts:
        return of_sources(np.arange(self.length)[::-1])

    def fill_signal(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets)


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array) -> None:
    rows, length, _ = targets.shape
    for b in range(rows):
        x = noise(rngs[b], length)
        for i in range(length):
            inputs[b, i, 0] = x[i]
            targets[b, i, 0] = x[length - 1 - i]
