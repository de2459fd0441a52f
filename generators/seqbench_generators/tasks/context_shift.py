"""ContextShift: Shift with a delay that changes from row to row."""

from typing import ClassVar

import numpy as np
from pydantic import Field

from seqbench_generators.atomic import AtomicTask, atomic_presets, noise
from seqbench_generators.exact import cos_sin
from seqbench_generators.facts import Facts
from seqbench_generators.floors import r2_floor
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below
from seqbench_generators.task import MAX_LENGTH, Presets


class ContextShift(AtomicTask):
    """Delay the input by the amount that its first two values encode."""

    name = "context-shift"
    presets: ClassVar[Presets] = atomic_presets({"seq_len": 16})

    seq_len: int = Field(ge=3, le=MAX_LENGTH)

    def floor(self) -> float:
        return r2_floor(self)

    def facts(self, inputs: Array, targets: Array) -> Facts:
        turns = np.arctan2(inputs[1, 0], inputs[0, 0]) / (2 * np.pi)
        return {"distance": np.full(self.length, round(turns * self.length) % self.length)}

    def fill_signal(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets)


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array) -> None:
    rows, length, _ = targets.shape
    x = np.empty(length, np.float32)
    for b in range(rows):
        delay = below(rngs[b], length - 1)
        x[0], x[1] = cos_sin(delay / length)
        for i, value in enumerate(noise(rngs[b], length - 2)):
            x[i + 2] = value
        for i in range(length):
            inputs[b, i, 0] = x[i]
        for i in range(length - delay):
            targets[b, delay + i, 0] = x[i]
