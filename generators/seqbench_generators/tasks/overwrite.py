"""Overwriting, after the ESS paper's point (Parnichkun et al., 2025) that linear attention cannot forget."""

import math
from typing import ClassVar, Self

import numpy as np
from pydantic import Field, model_validator

from seqbench_generators.facts import Facts, last_places, of_sources, other_token
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below, distinct, shuffle
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_LENGTH, Column, Preset, Presets, Rows, Task, integers


class Overwrite(Task):
    """Give the value that each key was given last."""

    name = "overwrite"
    presets: ClassVar[Presets] = {
        "mini": Preset({"writes": 16, "keys": 4, "values": 32}, recipe="mini-small"),
        "paper": Preset({"writes": 512, "keys": 32, "values": 1024}, Rows(100_000, 1000, 2000), "large"),
    }

    writes: int = Field(ge=1, le=MAX_LENGTH // 3)
    keys: int = Field(ge=1, le=2**20)
    values: int = Field(ge=2, le=2**20)
    names: int | None = Field(default=None, ge=1, le=2**20)
    """With this, each row draws its keys from so many, so one model serves any number of them."""
    retire: bool = False
    """Whether the keys stop being written one by one, so that forgetting whatever is old loses some of them."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.writes < self.keys:
            raise ValueError(f"writes={self.writes} cannot write each of keys={self.keys}: use writes={self.keys}")
        if self._names < self.keys:
            raise ValueError(f"keys={self.keys} need as many names: use names={self.keys}")
        return self

    @property
    def _names(self) -> int:
        return self.names or self.keys

    @property
    def input_column(self) -> Column:
        return integers(2 * self.writes + self.keys, 0, self.tokens - 1)

    @property
    def target_column(self) -> Column:
        return integers(self.length, IGNORE, self.tokens - 1)

    @property
    def tokens(self) -> int:
        return self._names + self.values

    @property
    def outputs(self) -> int:
        return self.tokens

    @property
    def demand(self) -> int:
        return self.keys

    @property
    def log_distinct_rows(self) -> float:
        """A lower bound, from the values and two orders of the keys."""
        return self.writes * math.log(self.values) + 2 * math.lgamma(self.keys + 1)

    def word(self, token: int) -> str:
        return f"k{token}" if token < self._names else str(token)

    def floor(self) -> float:
        return 1 / self.values

    def at_length(self, length: int) -> Self:
        return self._with(writes=(length - self.keys) // 2)

    def facts(self, inputs: Array, targets: Array) -> Facts:
        writes = np.bincount(inputs[: 2 * self.writes : 2], minlength=self.tokens)
        return of_sources(last_places(inputs, range(0, 2 * self.writes, 2)) + 1) | {"overwritten": writes[inputs] - 1}

    def mistake(self, inputs: Array, targets: Array, position: int, given: int) -> str:
        keys, values = inputs[: 2 * self.writes].reshape(-1, 2).T
        if given in values[keys == inputs[position]]:
            return "a stale value"
        return "another key's value" if given in values else other_token(inputs, given)

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        targets.fill(IGNORE)
        _fill(rngs, inputs, targets, self.keys, self._names, self.values, self.retire)


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, keys: int, names: int, values: int, retire: bool) -> None:
    writes = (inputs.shape[1] - keys) // 2
    written, asked, latest = np.empty(writes, np.int64), np.empty(keys, np.int64), np.empty(keys, np.int64)
    named = np.arange(keys)
    for b in range(len(rngs)):
        rng = rngs[b]
        if names > keys or retire:
            distinct(rng, 0, names, np.zeros(names, np.bool_), named)
        for i in range(writes):
            written[i] = i if i < keys else below(rng, keys - retire * (i - keys) * keys // (writes - keys))
        shuffle(rng, written[:keys] if retire else written)
        for i, key in enumerate(written):
            latest[key] = names + below(rng, values)
            inputs[b, 2 * i], inputs[b, 2 * i + 1] = named[key], latest[key]
        for key in range(keys):
            asked[key] = key
        shuffle(rng, asked)
        for i, key in enumerate(asked):
            inputs[b, 2 * writes + i], targets[b, 2 * writes + i] = named[key], latest[key]
