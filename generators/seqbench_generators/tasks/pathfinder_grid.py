"""Pathfinder's question on a grid of cells, which is small enough for a CPU to learn."""

from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import Column, Preset, Presets, Rows, Task, integers

EMPTY, PATH, FIRST_MARK = range(3)
WORDS = ("·", "#", "A", "B")

_STEPS = np.array([[0, 1], [1, 0], [0, -1], [-1, 0]])


class PathfinderGrid(Task):
    """Tell which of two marks each cell of two winding paths is joined to."""

    name = "pathfinder-grid"
    causal = False
    presets: ClassVar[Presets] = {
        "mini": Preset({"size": 8, "cells": 8}, recipe="mini-small"),
        "paper": Preset({"size": 32, "cells": 48}, Rows(100_000, 1000, 2000), "large"),
    }

    size: int = Field(ge=4, le=256)
    cells: int = Field(ge=2, le=64)
    """Of each path. A walk that meets a dead end starts again, which longer ones would do too often."""
    scored: Literal["all", "ends"] = "all"
    """`ends` trains on every cell, and scores only the far end of each path."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if 4 * self.cells > self.size**2:
            raise ValueError(f"two paths of cells={self.cells} crowd size={self.size}: use cells={self.size**2 // 4}")
        return self

    @property
    def input_column(self) -> Column:
        return integers(self.size**2, 0, len(WORDS) - 1)

    @property
    def target_column(self) -> Column:
        return integers(self.size**2, IGNORE, 1)

    @property
    def tokens(self) -> int:
        return len(WORDS)

    @property
    def outputs(self) -> int:
        return 2

    def word(self, token: int) -> str:
        return WORDS[token]

    def floor(self) -> float:
        return 0.5

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets, self.size, self.cells, 1)

    def fill_held_out(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets, self.size, self.cells, self.cells - 1 if self.scored == "ends" else 1)


@kernel
def _walk(rng: Array, grid: Array, path: Array) -> bool:
    """Ink a path whose every cell touches only those before and after it. `grid` has an empty border."""
    size, free = len(grid) - 2, np.empty((4, 2), np.int64)
    for i in range(len(path)):
        count = 0
        for step in range(4 if i else 1):
            y = path[i - 1, 0] + _STEPS[step, 0] if i else 1 + below(rng, size)
            x = path[i - 1, 1] + _STEPS[step, 1] if i else 1 + below(rng, size)
            if 1 <= y <= size and 1 <= x <= size and not grid[y, x]:
                free[count, 0], free[count, 1] = y, x
                count += grid[y - 1, x] + grid[y + 1, x] + grid[y, x - 1] + grid[y, x + 1] == min(i, 1)
        if not count:
            return False
        chosen = below(rng, count)
        path[i, 0], path[i, 1] = free[chosen, 0], free[chosen, 1]
        grid[path[i, 0], path[i, 1]] = 1
    return True


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, size: int, cells: int, first_scored: int) -> None:
    grid, paths = np.zeros((size + 2, size + 2), np.int64), np.empty((2, cells, 2), np.int64)
    targets[:] = IGNORE
    for b in range(len(rngs)):
        rng, placed = rngs[b], False
        swapped = below(rng, 2)  # The second path has less room, which must not tell its mark.
        while not placed:
            grid[:] = 0
            placed = _walk(rng, grid, paths[0]) and _walk(rng, grid, paths[1])
        for mark in range(2):
            for i in range(cells):
                y, x = paths[mark ^ swapped, i]
                at = (y - 1) * size + x - 1
                inputs[b, at] = PATH if i else FIRST_MARK + mark
                if i >= first_scored:
                    targets[b, at] = mark
