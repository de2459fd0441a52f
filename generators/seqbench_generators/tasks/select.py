"""Select and SelectFixed: copying marked values, from places that do or do not change."""

from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from seqbench_generators.atomic import AtomicTask, atomic_presets, noise
from seqbench_generators.facts import Facts, of_sources
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, distinct
from seqbench_generators.task import MAX_LENGTH, Presets


class Select(AtomicTask):
    """Read the input, then write its marked values in order."""

    name = "select"
    first_defaults = ("selected",)
    presets: ClassVar[Presets] = atomic_presets({"seq_len": 24, "selected": 4})

    selected: int = Field(default=32, ge=1, le=MAX_LENGTH)

    @property
    def signal_shape(self) -> tuple[int, int]:
        return self.seq_len + 2 * self.selected, 2

    @property
    def target_shape(self) -> tuple[int, int]:
        return self.selected, 1

    @property
    def demand(self) -> int:
        return self.selected

    def mark_rngs(self, rngs: Array) -> Array:
        """Where each row's marks are drawn from."""
        return rngs

    def facts(self, inputs: Array, targets: Array) -> Facts:
        return of_sources(np.pad(np.flatnonzero(inputs[:, 1]), (self.length - self.selected, 0)))

    def fill_signal(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, self.mark_rngs(rngs), inputs, targets)


class SelectFixed(Select):
    """Select, with the marks at the same positions in every row."""

    name = "select-fixed"
    presets: ClassVar[Presets] = atomic_presets({"seq_len": 24, "selected": 8})

    def at_length(self, length: int) -> Self:
        raise ValueError("select-fixed has other marks at every length")

    def mark_rngs(self, rngs: Array) -> Array:
        return np.tile(self.fixed_rng(), (len(rngs), 1))


@kernel
def _fill(rngs: Array, mark_rngs: Array, inputs: Array, targets: Array) -> None:
    rows, selected, _ = targets.shape
    length = inputs.shape[1] - selected
    taken, marks = np.zeros(length, np.bool_), np.empty(selected, np.int64)
    for b in range(rows):
        x = noise(rngs[b], length)
        for i in range(length):
            inputs[b, i, 0] = x[i]
        distinct(mark_rngs[b], 0, length, taken, marks)
        marks.sort()
        for m, mark in enumerate(marks):
            inputs[b, mark, 1] = 1.0
            targets[b, m, 0] = x[mark]
            taken[mark] = False
