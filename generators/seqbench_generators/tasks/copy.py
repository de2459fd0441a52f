"""Copying a string (Jelassi et al., 2024)."""

import math
from string import ascii_lowercase
from typing import ClassVar, Self

import numpy as np
from pydantic import Field

from seqbench_generators.facts import Facts, neighbour, of_sources
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_LENGTH, Column, Preset, Presets, Rows, Task, integers

START, SEPARATOR = 26, 27
WORDS = (*ascii_lowercase, "^", "→")


class Copy(Task):
    """Repeat a string of random letters, each from the one before it."""

    name = "copy"
    presets: ClassVar[Presets] = {
        "mini": Preset({"letters": 16}, recipe="mini-small"),
        "paper": Preset({"letters": 300}, Rows(100_000, 1000, 2000), "large"),
    }

    letters: int = Field(ge=1, lt=MAX_LENGTH // 2)

    @property
    def input_column(self) -> Column:
        """The last letter of the copy is only a target."""
        return integers(2 * self.letters + 1, 0, SEPARATOR)

    @property
    def target_column(self) -> Column:
        return integers(self.length, IGNORE, START - 1)

    @property
    def tokens(self) -> int:
        return len(WORDS)

    @property
    def outputs(self) -> int:
        return self.tokens

    @property
    def demand(self) -> int:
        return self.letters

    @property
    def log_distinct_rows(self) -> float:
        return self.letters * math.log(START)

    def word(self, token: int) -> str:
        return WORDS[token]

    def floor(self) -> float:
        return 1 / START

    def at_length(self, length: int) -> Self:
        return self._with(letters=(length - 1) // 2)

    def facts(self, inputs: Array, targets: Array) -> Facts:
        return of_sources(np.arange(self.length) - self.letters)

    def mistake(self, inputs: Array, targets: Array, position: int, given: int) -> str:
        return neighbour(inputs, targets, position, given)

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        cue = self.letters + 1
        _draw_letters(rngs, inputs, self.letters)
        inputs[:, 0], inputs[:, cue], inputs[:, cue + 1 :] = START, SEPARATOR, inputs[:, 1 : cue - 1]
        targets[:, :cue], targets[:, cue:] = IGNORE, inputs[:, 1:cue]


@kernel
def _draw_letters(rngs: Array, inputs: Array, letters: int) -> None:
    for b in range(len(rngs)):
        for i in range(letters):
            inputs[b, 1 + i] = below(rngs[b], START)
