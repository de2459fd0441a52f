"""ListOps with a tag at every closing bracket (Nangia and Bowman, 2018; Gupta et al., 2022).

Few random trees have the wanted length, so none is drawn and thrown away. A table holds the
probability of every length at every depth, and a row is drawn from the top down, each choice weighted
by the chance that the rest comes to the right length. That is the conditional distribution itself.
"""

import math
from functools import lru_cache
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from seqbench_generators.facts import Facts
from seqbench_generators.floors import accuracy_floor
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below, uniform
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import Column, Preset, Presets, Rows, Task, integers

MIN, MAX, MED, SM, CLOSE, PAD = range(10, 16)
WORDS = (*"0123456789", "[MIN", "[MAX", "[MED", "[SM", "]", "·")

_BRANCH = 0.25  # The chance that a node above the deepest level is an operator.
_NEGLIGIBLE = 1e-150  # Smaller probabilities count as 0, so that no product of two underflows.
_MAX_TABLE_WORK = 2**39  # depth · arguments · length²; about a minute.


def _published(recipe: str) -> Preset:
    return Preset({"min_len": 7000, "max_len": 8192, "max_depth": 15, "max_args": 9}, Rows(96_000, 2000, 2000), recipe)


class ListOps(Task):
    """Evaluate every sub-expression of a nested list operation."""

    name = "listops"
    facts_in_metrics = True
    presets: ClassVar[Presets] = {
        "mini": Preset({"min_len": 24, "max_len": 32, "max_depth": 4, "max_args": 4}, recipe="mini-small"),
        "paper": _published("listops"),
        "paper-v2": _published("listops-v2"),
    }

    min_len: int = Field(ge=1)
    max_len: int = Field(ge=4, le=2**16)
    max_depth: int = Field(ge=2, le=64)
    max_args: int = Field(ge=2, le=32)
    digits: int = Field(default=10, ge=2, le=10)
    operators: int = Field(default=4, ge=1, le=4)
    """How many of MIN, MAX, MED and SM are used."""
    scored: Literal["all", "root"] = "all"
    """`root` trains on every bracket, and scores only the whole expression."""

    @model_validator(mode="after")
    def _reachable(self) -> Self:
        if self.min_len > self.max_len:
            raise ValueError(f"min_len={self.min_len} must be at most max_len={self.max_len}")
        longest = math.isqrt(_MAX_TABLE_WORK // (self.max_depth * self.max_args))
        if self.max_len > longest:
            raise ValueError(f"max_len={self.max_len} must be at most {longest} at this max_depth and max_args")
        lengths = _possible_lengths(self.max_len, self.max_depth, self.max_args)
        if lengths[-1] < self.min_len:
            raise ValueError(
                f"no expression with max_depth={self.max_depth} and max_args={self.max_args} has "
                f"{self.min_len}..{self.max_len} tokens: the nearest length below is {lengths[-1]}"
            )
        if self.min_len > 100 and self._length_chances().sum() < 1e-100:
            raise ValueError(
                f"expressions of {self.min_len}..{self.max_len} tokens have a probability below 1e-100: "
                "lower min_len, or raise max_depth or max_args"
            )
        return self

    @property
    def input_column(self) -> Column:
        return integers(self.max_len, 0, PAD)

    @property
    def target_column(self) -> Column:
        return integers(self.max_len, IGNORE, 9)

    @property
    def tokens(self) -> int:
        return len(WORDS)

    @property
    def outputs(self) -> int:
        return 10

    @property
    def log_distinct_rows(self) -> float:
        """A lower bound from the shortest rows, at least half of whose tokens are free digits."""
        shortest = self.min_len + int(np.flatnonzero(self._length_chances())[0])
        return (shortest + 2) // 2 * math.log(self.digits) if shortest < 64 else math.inf

    def floor(self) -> float:
        return accuracy_floor(self)

    def word(self, token: int) -> str:
        return WORDS[token]

    def at_length(self, length: int) -> Self:
        return self._with(min_len=max(1, self.min_len * length // self.max_len), max_len=length)

    def facts(self, inputs: Array, targets: Array) -> Facts:
        (operators,), (heights,) = _describe_brackets(inputs[None], self.max_depth)
        return {"operator": np.array([word[1:] for word in WORDS[MIN:CLOSE]])[operators], "height": heights}

    def _table(self) -> Array:
        return _cached_length_table(self.max_len, self.max_depth, self.max_args)

    def _length_chances(self) -> Array:
        return self._table()[0, 1, self.min_len :]

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        inputs.fill(PAD)
        targets.fill(IGNORE)
        _fill(rngs, inputs, targets, self._table(), self.min_len, self.digits, self.operators)

    def fill_held_out(self, rngs: Array, inputs: Array, targets: Array) -> None:
        self.fill(rngs, inputs, targets)
        if self.scored == "root":
            targets[:, :-1][inputs[:, 1:] != PAD] = IGNORE


def _possible_lengths(max_len: int, max_depth: int, max_args: int) -> Array:
    """Every length up to max_len that some expression has, found by FFT in milliseconds."""
    size = 1 << (2 * max_len + 1).bit_length()
    digit = np.arange(max_len + 1) == 1
    node = digit
    for _ in range(max_depth - 1):
        spectrum, children, deeper = np.fft.rfft(node, size), node, node
        node = digit.copy()
        for _ in range(max_args - 1):
            children = np.fft.irfft(np.fft.rfft(children, size) * spectrum)[: max_len + 1] > 0.5
            node[2:] |= children[:-2]
        if (node == deeper).all():
            break
    return np.flatnonzero(node)


@kernel
def _length_table(max_len: int, max_depth: int, max_args: int) -> Array:
    """table[d, a, n] is the chance that `a` independent nodes of depth d+1 have n tokens in all."""
    table = np.zeros((max_depth, max_args + 1, max_len + 1))
    for d in range(max_depth - 1, -1, -1):
        table[d, 0, 0] = 1.0
        one = table[d, 1]
        if d == max_depth - 1:
            one[1] = 1.0
        else:
            one[1] = 1.0 - _BRANCH
            for args in range(2, max_args + 1):
                for n in range(2, max_len + 1):
                    one[n] += _BRANCH / (max_args - 1) * table[d + 1, args, n - 2]
        for args in range(2, max_args + 1 if d > 0 else 0):
            fewer, total = table[d, args - 1], table[d, args]
            for first in range(max_len + 1):
                chance, tail = one[first], total[first:]
                if chance > 0.0:
                    for rest in range(len(tail)):
                        tail[rest] += chance * fewer[rest]
            for n in range(max_len + 1):
                total[n] *= total[n] >= _NEGLIGIBLE
    return table


_cached_length_table = lru_cache(maxsize=4)(_length_table)


@kernel
def _pick(rng: Array, weights: Array) -> int:
    total = 0.0
    for weight in weights:
        total += weight
    point, last = uniform(rng) * total, 0
    for i, weight in enumerate(weights):
        if weight > 0.0:
            point, last = point - weight, i
            if point < 0.0:
                break
    return last


@kernel
def _first_length(rng: Array, table: Array, depth: int, nodes: int, total: int) -> int:
    """The length of the first of `nodes` siblings that have `total` tokens in all."""
    if nodes == 1 or nodes == total:
        return total - nodes + 1
    point, last = uniform(rng) * table[depth, nodes, total], 1
    for length in range(1, total):
        weight = table[depth, 1, length] * table[depth, nodes - 1, total - length]
        if weight > 0.0:
            point, last = point - weight, length
            if point < 0.0:
                break
    return last


@kernel
def _evaluate(operator: int, counts: Array, digits: int) -> int:
    """An operator's value, from how many of its arguments are 0, 1, …, 9."""
    args = total = 0
    for digit in range(10):
        args += counts[digit]
        total += counts[digit] * digit
    if operator == SM:
        return total % digits
    low_rank = 0 if operator == MIN else args - 1 if operator == MAX else (args - 1) // 2
    high_rank = args // 2 if operator == MED else low_rank
    seen = low = high = 0
    for digit in range(10):
        seen += counts[digit]
        low += seen <= low_rank
        high += seen <= high_rank
    return (low + high) // 2


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, table: Array, min_len: int, digits: int, kinds: int) -> None:
    max_depth = len(table)
    # By depth: the open operator, its arguments' values so far, and the nodes and tokens still to come.
    operators, counts = np.zeros(max_depth, np.int64), np.zeros((max_depth, 10), np.int64)
    nodes, tokens = np.zeros(max_depth, np.int64), np.zeros(max_depth, np.int64)
    for b in range(len(rngs)):
        rng, depth = rngs[b], 0
        nodes[0], tokens[0] = 1, min_len + _pick(rng, table[0, 1, min_len:])
        for i in range(tokens[0]):
            if nodes[depth] == 0:
                value = _evaluate(operators[depth], counts[depth], digits)
                inputs[b, i], targets[b, i] = CLOSE, value
                depth -= 1
                counts[depth, value] += 1
                continue
            length = _first_length(rng, table, depth, nodes[depth], tokens[depth])
            nodes[depth] -= 1
            tokens[depth] -= length
            if length == 1:
                digit = below(rng, digits)
                inputs[b, i] = digit
                counts[depth, digit] += 1
            else:
                depth += 1
                inputs[b, i] = operators[depth] = MIN + below(rng, kinds)
                nodes[depth], tokens[depth] = 2 + _pick(rng, table[depth, 2:, length - 2]), length - 2
                counts[depth] = 0


@kernel
def _describe_brackets(inputs: Array, max_depth: int) -> tuple[Array, Array]:
    """At each closing bracket, its operator (0..3) and its subtree's height (1 if all are digits)."""
    operators, heights = np.zeros(inputs.shape, np.int64), np.zeros(inputs.shape, np.int64)
    open_operator, open_height = np.zeros(max_depth, np.int64), np.zeros(max_depth, np.int64)
    for b in range(len(inputs)):
        depth = 0
        for i, token in enumerate(inputs[b]):
            if MIN <= token <= SM and depth < max_depth - 1:
                depth += 1
                open_operator[depth], open_height[depth] = token - MIN, 1
            elif token == CLOSE and depth > 0:
                operators[b, i], heights[b, i] = open_operator[depth], open_height[depth]
                depth -= 1
                open_height[depth] = max(open_height[depth], heights[b, i] + 1)
    return operators, heights
