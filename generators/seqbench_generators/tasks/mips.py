"""MIPS: maximum inner product search, which is attention with a hard maximum."""

from dataclasses import replace
from typing import ClassVar

import numpy as np
from pydantic import Field

from seqbench_generators.atomic import AtomicTask, atomic_presets, unit_vectors
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array
from seqbench_generators.task import Presets

_PRESETS = atomic_presets({"seq_len": 32}, {"train.batch_size": 4})


class MIPS(AtomicTask):
    """Give the value whose key best matches the query, among those so far."""

    name = "mips"
    first_defaults = ("dim",)
    presets: ClassVar[Presets] = _PRESETS | {"paper-v2": replace(_PRESETS["paper"], recipe="mips-v2")}

    seq_len: int = Field(ge=2, le=2**17)  # A row costs seq_len² products: seconds, at this limit.
    dim: int = Field(default=4, ge=1, le=256)

    @property
    def signal_shape(self) -> tuple[int, int]:
        return self.seq_len, 3 * self.dim

    @property
    def target_shape(self) -> tuple[int, int]:
        return self.seq_len, self.dim

    def fill_signal(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets, (0,) * self.dim)


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, axes: tuple[int, ...]) -> None:
    rows, length, _ = targets.shape
    dim = len(axes)
    for b in range(rows):
        vectors = unit_vectors(rngs[b], 3 * length, dim).reshape(length, 3 * dim)  # query, key, value
        for i in range(length):
            for d in range(3 * dim):
                inputs[b, i, d] = vectors[i, d]
        queries = np.ascontiguousarray(vectors[:, :dim].T.astype(np.float64))  # [dim, length]
        best, winners = np.full(length, -np.inf), np.zeros(length)
        for j in range(length):
            _meet(vectors[j, dim : 2 * dim].astype(np.float64), j, queries, best, winners, axes)
            for d in range(dim):
                targets[b, j, d] = vectors[int(winners[j]), 2 * dim + d]


@kernel
def _meet(key: Array, j: int, queries: Array, best: Array, winners: Array, axes: tuple[int, ...]) -> None:
    """Key j meets all later queries at once. A tuple's length is part of its type, so this unrolls and vectorizes."""
    for query in range(np.uint64(j), np.uint64(len(best))):
        score = queries[0, query] * key[0]
        for d in range(1, len(axes)):
            score += queries[d, query] * key[d]
        old, winner = best[query], winners[query]
        winners[query] = float(j) if score > old else winner
        best[query] = score if score > old else old
