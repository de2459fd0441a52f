"""Variable tracking, after RULER's task of that name (Hsieh et al., 2024)."""

import math
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from seqbench_generators.facts import Facts, other_token
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, distinct, shuffle
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import Column, Preset, Presets, Rows, Task, integers


class Variables(Task):
    """Resolve each variable to the constant at the start of its chain of assignments."""

    name = "variables"
    facts_in_metrics = True
    presets: ClassVar[Presets] = {
        "mini": Preset({"depth": 2, "chains": 3, "names": 32, "constants": 16}, recipe="mini-small"),
        "paper": Preset({"depth": 16, "chains": 8, "names": 512, "constants": 128}, Rows(100_000, 1000, 2000), "large"),
    }

    depth: int = Field(ge=1, le=2**10)
    """The statements in a chain."""
    chains: int = Field(ge=1, le=2**10)
    names: int = Field(ge=1, le=2**20)
    constants: int = Field(ge=2, le=2**20)
    scored: Literal["all", "deepest"] = "all"
    """With `deepest`, validation and test rows have targets only at the last level."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if (needed := self.depth * self.chains) > self.names:
            raise ValueError(f"depth={self.depth} × chains={self.chains} need as many names: use names={needed}")
        if self.chains > self.constants:
            raise ValueError(f"chains={self.chains} need as many constants: use constants={self.chains}")
        return self

    @property
    def input_column(self) -> Column:
        """Statements `name source ;`, level by level. The constants are the first tokens, and `;` is the last."""
        return integers(3 * self.depth * self.chains, 0, self.tokens - 1)

    @property
    def target_column(self) -> Column:
        return integers(self.length, IGNORE, self.constants - 1)

    @property
    def tokens(self) -> int:
        return self.constants + self.names + 1

    @property
    def outputs(self) -> int:
        return self.tokens

    @property
    def demand(self) -> int:
        return self.chains

    @property
    def log_distinct_rows(self) -> float:
        draws = ((self.names, self.depth * self.chains), (self.constants, self.chains))
        orders = (self.depth - 1) * math.lgamma(self.chains + 1)
        return orders + sum(math.lgamma(pool + 1) - math.lgamma(pool - count + 1) for pool, count in draws)

    def word(self, token: int) -> str:
        return str(token) if token < self.constants else ";" if token == self.tokens - 1 else f"v{token}"

    def floor(self) -> float:
        return 1 / self.constants

    def at_length(self, length: int) -> Self:
        return self._with(depth=length // (3 * self.chains))

    def facts(self, inputs: Array, targets: Array) -> Facts:
        return {"depth": np.arange(self.length) // (3 * self.chains) + 1}

    def mistake(self, inputs: Array, targets: Array, position: int, given: int) -> str:
        return "another chain's constant" if given in inputs[1 : 3 * self.chains : 3] else other_token(inputs, given)

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        targets.fill(IGNORE)
        _fill(rngs, inputs, targets, self.chains, self.names, self.constants)

    def fill_held_out(self, rngs: Array, inputs: Array, targets: Array) -> None:
        self.fill(rngs, inputs, targets)
        if self.scored == "deepest":
            targets[:, : -3 * self.chains] = IGNORE


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, chains: int, names: int, constants: int) -> None:
    statements, end = inputs.shape[1] // 3, constants + names
    named, values, order = np.empty(statements, np.int64), np.empty(chains, np.int64), np.empty(chains, np.int64)
    for b in range(len(rngs)):
        rng, taken = rngs[b], np.zeros(end, np.bool_)
        distinct(rng, 0, constants, taken, values)
        distinct(rng, constants, end, taken, named)
        sources = values.copy()
        for first in range(0, statements, chains):
            order[:] = np.arange(chains)
            shuffle(rng, order)
            for statement, chain in enumerate(order, first):
                at = 3 * statement
                inputs[b, at], inputs[b, at + 1], inputs[b, at + 2] = named[statement], sources[chain], end
                targets[b, at + 1], sources[chain] = values[chain], named[statement]
