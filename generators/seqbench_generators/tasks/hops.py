"""Following pointers, after Depo (Allen-Zhu, 2025)."""

import math
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from seqbench_generators.facts import Facts
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below, distinct, shuffle
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_LENGTH, Column, Preset, Presets, Rows, Task, integers

MOST_HOPS = 32
"""Every row has tokens for this many, so one model serves all counts."""


class Hops(Task):
    """Follow the edges of a shuffled cycle for a given number of hops."""

    name = "hops"
    facts_in_metrics = True
    presets: ClassVar[Presets] = {
        "mini": Preset({"nodes": 8, "hops": 2, "vocab_size": 12}, recipe="mini-small"),
        "paper": Preset({"nodes": 128, "hops": 8, "vocab_size": 1024}, Rows(100_000, 1000, 2000), "large"),
    }

    nodes: int = Field(ge=2, le=MAX_LENGTH // 5)
    hops: int = Field(ge=1, le=MOST_HOPS)
    vocab_size: int = Field(ge=2, le=2**20)
    """The names that nodes are drawn from."""
    scored: Literal["all", "longest"] = "all"
    """Queries have 1 to `hops` hops. With `longest`, all those of validation and test rows have `hops`."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.hops >= self.nodes:
            raise ValueError(
                f"hops={self.hops} would go round a cycle of nodes={self.nodes}: use nodes={self.hops + 1}"
            )
        if self.nodes > self.vocab_size:
            raise ValueError(f"nodes={self.nodes} need as many names: use vocab_size={self.nodes}")
        return self

    @property
    def input_column(self) -> Column:
        """Each edge is closed by a separator, without which a layer could not tell its two ends from a gap."""
        return integers(5 * self.nodes, 0, self.tokens - 1)

    @property
    def target_column(self) -> Column:
        return integers(self.length, IGNORE, self.vocab_size - 1)

    @property
    def tokens(self) -> int:
        return self.vocab_size + 1 + MOST_HOPS

    @property
    def outputs(self) -> int:
        return self.tokens

    @property
    def demand(self) -> int:
        return self.nodes

    @property
    def log_distinct_rows(self) -> float:
        """A lower bound, from the names and the order of the queries."""
        names = math.lgamma(self.vocab_size + 1) - math.lgamma(self.vocab_size - self.nodes + 1)
        return names + math.lgamma(self.nodes + 1)

    def word(self, token: int) -> str:
        hops = token - self.vocab_size
        return str(token) if hops < 0 else f"+{hops}" if hops else ";"

    def floor(self) -> float:
        return 1 / self.vocab_size

    def at_length(self, length: int) -> Self:
        return self._with(nodes=length // 5)

    def facts(self, inputs: Array, targets: Array) -> Facts:
        return {"hops": np.roll(inputs.astype(np.int64), 1) - self.vocab_size}

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets, self.vocab_size, 1, self.hops)

    def fill_held_out(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets, self.vocab_size, self.hops if self.scored == "longest" else 1, self.hops)


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, vocab: int, fewest: int, most: int) -> None:
    nodes = inputs.shape[1] // 5
    cycle, order, taken = np.empty(nodes, np.int64), np.empty(nodes, np.int64), np.zeros(vocab, np.bool_)
    targets[:] = IGNORE
    for b in range(len(rngs)):
        rng = rngs[b]
        distinct(rng, 0, vocab, taken, cycle)
        for place in range(nodes):
            order[place], taken[cycle[place]] = place, False
        shuffle(rng, order)
        for i, place in enumerate(order):
            inputs[b, 3 * i], inputs[b, 3 * i + 1] = cycle[place], cycle[(place + 1) % nodes]
            inputs[b, 3 * i + 2] = vocab
        shuffle(rng, order)
        for i, place in enumerate(order):
            hops, at = fewest + below(rng, most - fewest + 1), 3 * nodes + 2 * i
            inputs[b, at], inputs[b, at + 1] = vocab + hops, cycle[place]
            targets[b, at + 1] = cycle[(place + hops) % nodes]
