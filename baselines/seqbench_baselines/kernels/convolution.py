"""A causal depthwise convolution by its sums, with its bias and SiLU. 16 channels fill a vector, and 8 steps a tile.

x is [batch, length, channels], and `taps` is [taps, channels] with the current step's last.
"""

from typing import Any

from torch import Tensor

from seqbench_baselines.kernels.compiler import inlined
from seqbench_baselines.kernels.fused import Gradients, Passes, require_channels
from seqbench_baselines.kernels.lanes import LANES, ROWS, dot, fma, full
from seqbench_baselines.kernels.launch import Shape, groups, launch, padded, sums_of
from seqbench_baselines.kernels.memory import Array, load, prefetch, store, tiles, vectors
from seqbench_baselines.kernels.special import sigmoid


@inlined
def _gather(x: Array, i: int, c: int, offset: int, signal: Array) -> None:
    """One sample's 16 channels, with `offset` zeros before them and more zeros after."""
    for row in range(len(signal)):
        vectors(signal, (row,))[0] = load(x, (i, row - offset, c)) if 0 <= row - offset < x.shape[1] else full(0)
        prefetch(x, (i + 1, row, c))


@inlined
def _sum(signal: Array, taps: Array, bias: Array, c: int, length: int, sums: Array) -> None:
    reach, shift = len(taps) - 1, full(0) if bias is None else load(bias, (c,))
    for start in range(0, length, ROWS):
        tile = fma(tiles(signal, (start + reach,))[0], load(taps, (reach, c)), shift)
        for j in range(max(0, reach - start - ROWS), reach):
            tile = fma(tiles(signal, (start + j,))[0], load(taps, (j, c)), tile)
        tiles(sums, (start,))[0] = tile


def _convolve(
    first: int, last: int, x: Array, taps: Array, bias: Array, silu: int, y: Array, signal: Array, sums: Array
) -> None:
    length, blocks = x.shape[1], -(-x.shape[2] // LANES)
    for job in range(first, last):
        i, c = job // blocks, job % blocks * LANES
        _gather(x, i, c, len(taps) - 1, signal)
        _sum(signal, taps, bias, c, length, sums)
        for t in range(length):
            z = vectors(sums, (t,))[0]
            store(y, (i, t, c), z * sigmoid(z) if silu else z)


def _gradients(
    first: int, last: int, samples: int, x: Array, taps: Array, bias: Array, silu: int, dy: Array,
    dx: Array, d_taps: Array, d_bias: Array, signal: Array, sums: Array, given: Array,
) -> None:  # fmt: skip
    """A job takes 16 channels of so many `samples`."""
    length, blocks, reach = x.shape[1], -(-x.shape[2] // LANES), len(taps) - 1
    for job in range(first, last):
        group, c, to_bias = job // blocks, job % blocks * LANES, full(0)
        for i in range(group * samples, min(len(x), (group + 1) * samples)):
            _gather(x, i, c, reach, signal)
            _gather(dy, i, c, 0, given)
            if silu:
                _sum(signal, taps, bias, c, length, sums)
                for t in range(length):
                    z = vectors(sums, (t,))[0]
                    gate = sigmoid(z)
                    vectors(given, (t,))[0] *= gate * (1.0 + z * (1.0 - gate))
            for j in range(reach + 1):
                to_tap = load(d_taps, (group, j, c)) if i % samples else full(0)
                for start in range((reach - j) // ROWS * ROWS, length, ROWS):
                    to_tap += dot(tiles(signal, (start + j,))[0], tiles(given, (start,))[0])
                store(d_taps, (group, j, c), to_tap)
            for start in range(0, length, ROWS):
                tile = tiles(given, (start,))[0] * load(taps, (reach, c))
                for lag in range(1, min(reach + 1, length - start)):
                    tile = fma(tiles(given, (start + lag,))[0], load(taps, (reach - lag, c)), tile)
                tiles(sums, (start,))[0] = tile
            for t in range(length):
                store(dx, (i, t, c), vectors(sums, (t,))[0])
                to_bias += vectors(given, (t,))[0]
        if d_bias is not None:
            store(d_bias, (group, c), to_bias)


def _sizes(x: Tensor, taps: Tensor) -> tuple[int, int, Shape]:
    """The vectors that a step fills, the work, and room for a padded signal."""
    (_, length, channels), count = x.shape, taps.shape[0]
    return -(-channels // LANES), (2 + count) * x.numel(), (padded(length, ROWS) + count, LANES)


def _forward(x: Tensor, taps: Tensor, bias: Any = None, *, silu: bool = False) -> tuple[Tensor]:
    require_channels(x.shape[2], convolution=taps, bias=bias)
    (blocks, work, room), y = _sizes(x, taps), x.new_empty(x.shape)
    launch(_convolve, x.shape[0] * blocks, work, x, taps, bias, int(silu), y, scratch=(room, room))
    return (y,)


def _backward(dy: Tensor, x: Tensor, taps: Tensor, bias: Any = None, *, silu: bool = False) -> Gradients:
    (blocks, work, room), (samples, jobs) = _sizes(x, taps), groups(*x.shape[:2])
    dx, d_taps = x.new_empty(x.shape), sums_of(jobs, *taps.shape)
    d_bias = None if bias is None else sums_of(jobs, *bias.shape)
    arguments = samples, x, taps, bias, int(silu), dy, dx, d_taps, d_bias
    launch(_gradients, jobs * blocks, 2 * work, *arguments, scratch=(room, room, room))
    return dx, d_taps[0], d_bias and d_bias[0]


CONVOLUTION = Passes(_forward, _backward)
