"""Modular arithmetic without brackets (Delétang et al., 2023)."""

import math
from typing import ClassVar, Literal, Self

from pydantic import Field

from seqbench_generators.floors import accuracy_floor
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_LENGTH, Column, Preset, Presets, Rows, Task, integers

PLUS, MINUS, TIMES, EQUALS = range(4)
"""Counted on from the last digit."""


class ModularArithmetic(Task):
    """Evaluate sums, differences and products of digits, modulo a small number."""

    name = "modular-arithmetic"
    presets: ClassVar[Presets] = {
        "mini": Preset({"digits": 8}, recipe="mini-small"),
        "paper": Preset({"digits": 20, "scored": "answer"}, Rows(100_000, 1000, 2000), "state-tracking"),
    }

    digits: int = Field(ge=1, le=MAX_LENGTH // 2)
    modulus: int = Field(default=5, ge=2, le=100)
    scored: Literal["all", "later-half", "answer"] = "all"
    """`all` is the value so far at each digit. `later-half` trains on all, and scores the later half of a row."""

    @property
    def input_column(self) -> Column:
        return integers(2 * self.digits, 0, self.tokens - 1)

    @property
    def target_column(self) -> Column:
        return integers(self.length, IGNORE, self.modulus - 1)

    @property
    def tokens(self) -> int:
        return self.modulus + EQUALS + 1

    @property
    def outputs(self) -> int:
        return self.modulus

    @property
    def log_distinct_rows(self) -> float:
        return self.digits * math.log(3 * self.modulus) - math.log(3)

    def word(self, token: int) -> str:
        return str(token) if token < self.modulus else "+-×="[token - self.modulus]

    def floor(self) -> float:
        return accuracy_floor(self)

    def at_length(self, length: int) -> Self:
        return self._with(digits=length // 2)

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        targets.fill(IGNORE)
        _fill(rngs, inputs, targets, self.modulus)
        if self.scored == "answer":
            targets[:, -1], targets[:, :-1] = targets[:, -2], IGNORE

    def fill_held_out(self, rngs: Array, inputs: Array, targets: Array) -> None:
        self.fill(rngs, inputs, targets)
        if self.scored == "later-half":
            targets[:, : self.digits // 2 * 2] = IGNORE


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, modulus: int) -> None:
    for b in range(len(rngs)):
        rng, operator, closed, term = rngs[b], PLUS, 0, 0  # The value is the closed terms' sum, and the open term.
        for i in range(0, inputs.shape[1], 2):
            digit = below(rng, modulus)
            if operator == TIMES:
                term = term * digit % modulus
            else:
                closed, term = (closed + term) % modulus, digit if operator == PLUS else modulus - digit
            operator = below(rng, EQUALS)
            inputs[b, i], inputs[b, i + 1], targets[b, i] = digit, modulus + operator, (closed + term) % modulus
        inputs[b, -1] = modulus + EQUALS
