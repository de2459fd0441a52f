"""Multi-query associative recall, from Zoology (Arora et al., 2023)."""

import math
from functools import lru_cache
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from seqbench_generators import exact
from seqbench_generators.facts import Facts, last_places, of_sources, other_token
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below, distinct, uniform
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_LENGTH, MAX_VOCAB, Preset, Presets, Rows, TokenTask

_FILLERS = {"zero": -1, "random": 0, "noise": 1}
"""The block of `vocab_size` tokens that each is drawn from."""


def _published(seq_len: int, kv_pairs: int) -> Preset:
    params = {"seq_len": seq_len, "vocab_size": 8192, "kv_pairs": kv_pairs}
    return Preset(params, Rows(100_000, 3000, 3000), "zoology")


class MQAR(TokenTask):
    """Recall the value that came with each key."""

    name = "mqar"
    first_defaults = ("power", "filler")
    presets: ClassVar[Presets] = {
        "mini": Preset({"seq_len": 64, "vocab_size": 256, "kv_pairs": 8}),
        "64": _published(64, 4),
        "128": _published(128, 8),
        "256": _published(256, 16),
        "512": _published(512, 64),
        "paper": _published(512, 64),
        "2048": _published(2048, 128),
    }

    seq_len: int = Field(ge=4, le=MAX_LENGTH, multiple_of=2)
    vocab_size: int = Field(ge=4, le=MAX_VOCAB)
    kv_pairs: int = Field(ge=1)
    power: float = Field(default=0.01, ge=0, le=2)
    filler: Literal["zero", "random", "noise"] = "zero"
    """`random` is drawn from the keys and values, and `noise` from as many tokens again that are neither."""
    gap: int = Field(default=0, ge=0, multiple_of=2)
    """Steps of filler between the last pair and the first place for a query."""
    pool: int | None = Field(default=None, ge=1)
    """Rows use at most the first so many keys, and as many values, which makes recall quicker to learn."""

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if 4 * self.kv_pairs > self.seq_len:
            raise ValueError(
                f"kv_pairs={self.kv_pairs} needs 4·kv_pairs ≤ seq_len={self.seq_len}: "
                f"use kv_pairs={self.seq_len // 4} or seq_len={4 * self.kv_pairs}"
            )
        if self._slots < self.kv_pairs:
            raise ValueError(
                f"gap={self.gap} leaves no room for the queries: use seq_len={4 * self.kv_pairs + self.gap}"
            )
        if self.kv_pairs >= self.vocab_size // 2:
            raise ValueError(
                f"kv_pairs={self.kv_pairs} distinct keys do not fit in half of vocab_size={self.vocab_size}: "
                f"use kv_pairs={self.vocab_size // 2 - 1} or vocab_size={2 * self.kv_pairs + 2}"
            )
        if self.kv_pairs > self._keys:
            raise ValueError(f"kv_pairs={self.kv_pairs} distinct keys do not fit in pool={self.pool}: raise it")
        return self

    @property
    def _slots(self) -> int:
        return (self.seq_len - self.gap) // 2 - self.kv_pairs

    @property
    def _keys(self) -> int:
        return min(self.pool or MAX_VOCAB, self.vocab_size // 2 - 1)

    @property
    def _values(self) -> int:
        return min(self.pool or MAX_VOCAB, self.vocab_size - self.vocab_size // 2)

    @property
    def tokens(self) -> int:
        return self.vocab_size * (2 if self.filler == "noise" else 1)

    @property
    def demand(self) -> int:
        return self.kv_pairs

    @property
    def log_distinct_rows(self) -> float:
        pools = (self._keys, self._values, self._slots)
        fillers = self.seq_len - 3 * self.kv_pairs if self.filler != "zero" else 0
        draws = sum(math.lgamma(n + 1) - math.lgamma(n - self.kv_pairs + 1) for n in pools)
        return draws + fillers * math.log(self.vocab_size - self.kv_pairs)

    def word(self, token: int) -> str:
        return "·" if token == 0 and self.filler == "zero" else str(token)

    def floor(self) -> float:
        return 1 / self._values

    def facts(self, inputs: Array, targets: Array) -> Facts:
        return of_sources(last_places(inputs, range(0, 2 * self.kv_pairs, 2)) + 1)

    def mistake(self, inputs: Array, targets: Array, position: int, given: int) -> str:
        return "another key's value" if given in inputs[1 : 2 * self.kv_pairs : 2] else other_token(inputs, given)

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        targets.fill(IGNORE)
        tree = _cached_slot_tree(self._slots, self.power)
        sizes = self.vocab_size, self._keys, self._values, self.kv_pairs, self.gap
        _fill(rngs, inputs, targets, sizes, tree, _FILLERS[self.filler])


@kernel
def _slot_tree(slots: int, power: float) -> Array:
    """A binary tree of sums whose leaves are the weights (s+1)^(power-1).

    They are scaled to integers that sum to 2^52, so taking one out leaves no rounding error behind.
    """
    weights, total, leaves = np.empty(slots), 0.0, 1
    for s in range(slots):
        weights[s] = exact.exp((power - 1.0) * exact.log(s + 1.0))
        total += weights[s]
    while leaves < slots:
        leaves *= 2
    tree = np.zeros(2 * leaves, np.int64)
    for s in range(slots):
        tree[leaves + s] = math.floor(weights[s] / total * 2.0**52)
    for node in range(leaves - 1, 0, -1):
        tree[node] = tree[2 * node] + tree[2 * node + 1]
    return tree


_cached_slot_tree = lru_cache(maxsize=4)(_slot_tree)


@kernel
def _take_slot(rng: Array, tree: Array) -> int:
    """Draw a leaf by weight and take its weight out of the tree."""
    leaves, one = np.uint64(len(tree) // 2), np.uint64(1)
    point, node = np.int64(uniform(rng) * tree[1]), one
    while node < leaves:
        left = tree[node << one]
        right = np.int64(point >= left)
        point -= left & -right
        node = (node << one) | np.uint64(right)
    slot, weight = node - leaves, tree[node]
    while node:
        tree[node] -= weight
        node >>= one
    return int(slot)


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, sizes: tuple[int, ...], tree: Array, block: int) -> None:
    vocab, key_pool, value_pool, pairs, gap = sizes
    taken, free = np.zeros(vocab, np.bool_), np.empty_like(tree)
    keys, values = np.empty(pairs, np.int64), np.empty(pairs, np.int64)
    for b in range(len(rngs)):
        rng, x, y = rngs[b], inputs[b], targets[b]
        distinct(rng, 1, 1 + key_pool, taken, keys)
        distinct(rng, vocab // 2, vocab // 2 + value_pool, taken, values)
        for node in range(len(tree)):
            free[node] = tree[node]
        for i in range(pairs):
            query = 2 * pairs + gap + 2 * np.int64(_take_slot(rng, free))
            x[2 * i], x[2 * i + 1] = keys[i], values[i]
            x[query], y[query] = keys[i], values[i]
            taken[values[i]] = False
        if block >= 0:
            for i in range(2 * pairs, len(x)):
                if y[i] == IGNORE:
                    token = below(rng, vocab)
                    while block == 0 and taken[token]:
                        token = below(rng, vocab)
                    x[i] = block * vocab + token
        for key in keys:
            taken[key] = False
