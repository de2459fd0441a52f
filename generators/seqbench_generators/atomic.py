"""What the atomic tasks of the DLR paper (Gupta, Mehta and Berant, 2022) share."""

from abc import abstractmethod
from functools import lru_cache
from typing import Any

import numpy as np
from pydantic import Field

from seqbench_generators.exact import cos_sin
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, normals
from seqbench_generators.scoring import R2
from seqbench_generators.task import MAX_LENGTH, Column, Preset, Rows, Task


def atomic_presets(mini: dict[str, Any], paper_settings: dict[str, Any] | None = None) -> dict[str, Preset]:
    """`mini` with these parameters, and the two published lengths."""
    return {
        "mini": Preset(mini, recipe="mini-small"),
        "512": Preset({"seq_len": 512}, Rows(10_000, 1000, 1000), "atomic-512"),
        "paper": Preset({"seq_len": 4096}, Rows(10_000, 1000, 1000), "atomic", paper_settings or {}),
    }


class AtomicTask(Task):
    """float32 in and out, trained by MSE. The last two input channels are cos and sin of 2πi/T."""

    scoring = R2

    seq_len: int = Field(ge=2, le=MAX_LENGTH)

    @property
    def signal_shape(self) -> tuple[int, int]:
        """An input's steps, and its channels before the two for position."""
        return self.seq_len, 1

    @property
    def target_shape(self) -> tuple[int, int]:
        return self.seq_len, 1

    @abstractmethod
    def fill_signal(self, rngs: Array, inputs: Array, targets: Array) -> None:
        """Like `fill`, but for the position channels."""

    def floor(self) -> float:
        """0 unless overridden: where -y is as likely as y, every position's mean is 0."""
        return 0.0

    @property
    def input_column(self) -> Column:
        steps, channels = self.signal_shape
        return Column((steps, channels + 2), np.dtype(np.float32))

    @property
    def target_column(self) -> Column:
        return Column(self.target_shape, np.dtype(np.float32))

    @property
    def outputs(self) -> int:
        return self.target_shape[1]

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        positions = circle(self.length)
        step = max(1, 2**18 // self.row_bytes)  # Both passes over a row find it in the cache.
        for start in range(0, len(rngs), step):
            rows = slice(start, start + step)
            self.fill_signal(rngs[rows], inputs[rows], targets[rows])
            _write_positions(positions, inputs[rows])


@kernel
def noise(rng: Array, length: int) -> Array:
    """`length` draws from N(0, 1) over their largest absolute value, as float32."""
    draws = np.empty(length)
    normals(rng, draws)
    # Magnitudes order like their bit patterns, and an integer maximum is one that vectorizes.
    peak = np.zeros(1, np.int64)
    patterns, largest = draws.view(np.int64), 0
    for i in range(length):
        largest = max(largest, patterns[i] & 0x7FFFFFFFFFFFFFFF)
    peak[0] = largest
    scale = peak.view(np.float64)[0]
    values = np.empty(length, np.float32)
    for i in range(length):
        values[i] = draws[i] / scale
    return values


@kernel
def unit_vectors(rng: Array, count: int, dim: int) -> Array:
    """`count` uniformly random unit vectors, as float32."""
    draws = np.empty(count * dim)
    normals(rng, draws)
    vectors = np.empty((count, dim), np.float32)
    for i in range(count):
        square = 0.0
        for d in range(dim):
            square += draws[i * dim + d] * draws[i * dim + d]
        for d in range(dim):
            vectors[i, d] = draws[i * dim + d] / np.sqrt(square)
    return vectors  # [count, dim]


@lru_cache(maxsize=4)
def circle(steps: int) -> Array:
    return _circle(steps)


@kernel
def _circle(steps: int) -> Array:
    points = np.empty((steps, 2), np.float32)
    for i in range(steps):
        points[i, 0], points[i, 1] = cos_sin(i / steps)
    return points


@kernel
def _write_positions(positions: Array, inputs: Array) -> None:
    first = np.uint64(inputs.shape[2] - 2)  # Unsigned indices skip the test for a negative one.
    for b in range(len(inputs)):
        for i in range(len(positions)):
            inputs[b, i, first] = positions[i, 0]
            inputs[b, i, first + np.uint64(1)] = positions[i, 1]
