"""A counter-based random generator, and the draws that tasks make from it.

Draw c of a row is mix(mix(a + c·γ) ^ b), where mix is SplitMix64's finalizer and (a, b) is the row's
128-bit key. That key comes from the row's index and the SHA-256 of the rest of its identity, so any
row can be made alone and no two rows, splits or seeds walk the same sequence.

An `rng` is the array (counter, b), with the counter starting at a. Each draw advances it in place.
"""

import hashlib
import json
import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from seqbench_generators import exact
from seqbench_generators.jit import kernel, wide_vectors

Array = NDArray[Any]

_GAMMA = np.uint64(0x9E3779B97F4A7C15)
_INVERSE_GAMMA = np.uint64(pow(int(_GAMMA), -1, 2**64))
_BLOCK = 512
_LOW_HALF = np.uint64(0xFFFFFFFF)


def _key(identity: object) -> Array:
    digest = hashlib.sha256(json.dumps(identity, sort_keys=True).encode()).digest()
    return np.frombuffer(digest, "<u8").astype(np.uint64)


def seed_of(identity: object) -> int:
    """64 bits for seeding another library's generator."""
    return int(_key(identity)[0])


def streams(identity: object, rows: Array) -> Array:
    """One rng for each of `rows` under `identity`, which is any JSON value."""
    return _streams(_key(identity), rows.astype(np.uint64))  # [rows, 2]


def shuffled(identity: object, places: Array, size: int) -> Array:
    """What stands at `places` in the permutation of 0..size-1 that `identity` fixes. Needs no table."""
    half_bits = max(1, ((size - 1).bit_length() + 1) // 2)
    return _feistel(_key(identity), places.astype(np.uint64), np.uint64(size), np.uint64(half_bits))


@kernel
def _mix(z: np.uint64) -> np.uint64:
    z = (z ^ (z >> np.uint64(30))) * np.uint64(0xBF58476D1CE4E5B9)
    z = (z ^ (z >> np.uint64(27))) * np.uint64(0x94D049BB133111EB)
    return z ^ (z >> np.uint64(31))


@kernel
def _streams(key: Array, rows: Array) -> Array:
    rngs = np.empty((len(rows), 2), np.uint64)
    for i, row in enumerate(rows):
        rngs[i, 0] = _mix(_mix(key[0] + row * _GAMMA) ^ key[1])
        rngs[i, 1] = _mix(_mix(key[2] + row * _GAMMA) ^ key[3])
    return rngs


@kernel
def _feistel(key: Array, places: Array, size: np.uint64, half_bits: np.uint64) -> Array:
    mask = (np.uint64(1) << half_bits) - np.uint64(1)
    values = np.empty(len(places), np.int64)
    for i, x in enumerate(places):
        while True:  # The network permutes a power of 4: walk on until back inside the range.
            for word in key:
                x = ((x & mask) << half_bits) | ((x >> half_bits) ^ (_mix(word + (x & mask)) & mask))
            if x < size:
                break
        values[i] = x
    return values


@kernel
def bits(rng: Array) -> np.uint64:
    """64 random bits."""
    rng[0] += _GAMMA
    return _mix(_mix(rng[0]) ^ rng[1])


@kernel
def below(rng: Array, n: int) -> int:
    """Uniform in 0..n-1 for n < 2^32: the top of a 96-bit product, off by at most n/2^64."""
    x, size, half = bits(rng), np.uint64(n), np.uint64(32)
    return np.int64(((x >> half) * size + (((x & _LOW_HALF) * size) >> half)) >> half)  # type: ignore[return-value]


@kernel
def uniform(rng: Array) -> float:
    """Uniform in [0, 1), with 53 bits."""
    return float(np.int64(bits(rng) >> np.uint64(11))) * 2.0**-53


@kernel
def distinct(rng: Array, low: int, high: int, taken: Array, out: Array) -> None:
    """Fill `out` with distinct draws from low..high-1, marking them in `taken`, which the caller clears."""
    for i in range(len(out)):
        value = low + below(rng, high - low)
        while taken[value]:
            value = low + below(rng, high - low)
        taken[value] = True
        out[i] = value


@kernel
def shuffle(rng: Array, values: Array) -> None:
    """In place, by Fisher and Yates."""
    for i in range(len(values) - 1, 0, -1):
        j = below(rng, i + 1)
        values[i], values[j] = values[j], values[i]


def _ziggurat() -> tuple[Array, Array]:
    """Edges and heights of 256 layers of equal area under exp(-x²/2) (Marsaglia and Tsang, 2000)."""
    exp, log = (getattr(f, "py_func", f) for f in (exact.exp, exact.log))  # Importing compiles nothing.
    tail, area = 3.6541528853610088, 0.004928673233974658
    heights = [0.0, exp(-0.5 * tail * tail)]
    edges = [area / heights[1], tail]
    for _ in range(254):
        heights.append(heights[-1] + area / edges[-1])
        edges.append(math.sqrt(-2.0 * log(heights[-1])))
    return np.array([*edges, 0.0]), np.array([*heights, 1.0])


_EDGES, _HEIGHTS = _ziggurat()


@kernel
def _normal_outside_core(rng: Array, layer: int, x: float) -> float:
    """The one draw in 70 that falls in a layer's wedge or the tail. NaN means that it was rejected."""
    if layer > 0:
        height = _HEIGHTS[layer] + uniform(rng) * (_HEIGHTS[layer + 1] - _HEIGHTS[layer])
        # The curve stands at top · e^-d, and 1 - d ≤ e^-d ≤ 1 - d + d²/2 nearly always decides without exp.
        top, d = _HEIGHTS[layer + 1], 0.5 * (x * x - _EDGES[layer + 1] * _EDGES[layer + 1])
        if height < top * (1.0 - d):
            return x
        return x if height < top * (1.0 - d + 0.5 * d * d) and height < exact.exp(-0.5 * x * x) else math.nan
    while True:
        excess = -exact.log(1.0 - uniform(rng)) / _EDGES[1]
        if -2.0 * exact.log(1.0 - uniform(rng)) > excess * excess:
            return math.copysign(_EDGES[1] + excess, x)


@kernel
def _look_ahead(counter: np.uint64, key: np.uint64, shares: Array, layers: Array) -> None:
    """The next draws, each as a layer and a signed share of its width.

    These loops vectorize. As one, each turn would be too long a chain of multiplications to overlap with the next.
    """
    wide_vectors()
    for j in range(len(shares)):
        counter += _GAMMA
        layers[j] = _mix(counter) ^ key
    for j in range(len(shares)):
        layers[j] = _mix(layers[j])
    for j in range(len(shares)):
        shares[j] = (float(np.int64(layers[j]) >> 11) + 0.5) * 2.0**-52
        layers[j] &= np.uint64(255)


@kernel
def normals(rng: Array, out: Array) -> None:
    """Fill the one-dimensional float64 array `out` from N(0, 1).

    Draws are made a block ahead. One that lies outside its layer's core uses up the next few, which are then skipped.
    """
    i, size = np.uint64(0), np.uint64(len(out))  # Unsigned indices skip the test for a negative one.
    shares, layers = np.empty(_BLOCK), np.empty(_BLOCK, np.uint64)
    while i < size:
        start, count, j = rng[0], min(np.uint64(_BLOCK), size - i), np.uint64(0)
        _look_ahead(start, rng[1], shares[:count], layers)
        while j < count:
            shift = i - j
            while j < count:  # With no call in it, this loop keeps all that it needs in registers.
                layer = layers[j]
                out[j + shift] = x = shares[j] * _EDGES[layer]
                if abs(x) >= _EDGES[layer + np.uint64(1)]:
                    break
                j += np.uint64(1)
            i, rng[0] = j + shift, start + j * _GAMMA
            if j < count:
                rng[0] += _GAMMA
                out[i] = _normal_outside_core(rng, int(layer), x)
                i, j = i + np.uint64(not math.isnan(out[i])), (rng[0] - start) * _INVERSE_GAMMA
