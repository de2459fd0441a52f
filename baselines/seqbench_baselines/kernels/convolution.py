"""A causal depthwise convolution by its sums, with 16 channels in a vector and 8 steps in a tile.

x is [batch, length, channels], and `taps` is [taps, channels] with the current step's last.
"""

from torch import Tensor

from seqbench_baselines.kernels.compiler import inlined
from seqbench_baselines.kernels.fused import Gradients, Passes
from seqbench_baselines.kernels.lanes import LANES, ROWS, dot, fma, full
from seqbench_baselines.kernels.launch import Shape, launch, padded
from seqbench_baselines.kernels.memory import Array, load, store, tiles, vectors


@inlined
def _gather(x: Array, i: int, c: int, backwards: int, offset: int, signal: Array) -> None:
    """One sample's 16 channels, with `offset` zeros before them and more zeros after."""
    length = x.shape[1]
    for row in range(len(signal)):
        t = length - 1 - (row - offset) if backwards else row - offset
        vectors(signal, (row,))[0] = load(x, (i, t, c)) if 0 <= t < length else full(0)


def _convolve(
    first: int, last: int, x: Array, taps: Array, backwards: int, y: Array, signal: Array, tile: Array
) -> None:
    """Run `backwards` on the gradient of y, it gives that of x."""
    length, blocks, reach = x.shape[1], -(-x.shape[2] // LANES), len(taps) - 1
    for job in range(first, last):
        i, c = job // blocks, job % blocks * LANES
        _gather(x, i, c, backwards, reach, signal)
        for start in range(0, length, ROWS):
            sums = tiles(signal, (start + reach,))[0] * load(taps, (reach, c))
            for j in range(max(0, reach - start - ROWS), reach):
                sums = fma(tiles(signal, (start + j,))[0], load(taps, (j, c)), sums)
            tiles(tile, (0,))[0] = sums
            for t in range(start, min(length, start + ROWS)):
                store(y, (i, length - 1 - t if backwards else t, c), vectors(tile, (t - start,))[0])


def _tap_gradients(first: int, last: int, x: Array, dy: Array, d_taps: Array, signal: Array, given: Array) -> None:
    """For each sample apart."""
    length, blocks, reach = x.shape[1], -(-x.shape[2] // LANES), d_taps.shape[1] - 1
    for job in range(first, last):
        i, c = job // blocks, job % blocks * LANES
        _gather(x, i, c, 0, reach, signal)
        _gather(dy, i, c, 0, 0, given)
        for j in range(reach + 1):
            sums = full(0)
            for start in range((reach - j) // ROWS * ROWS, length, ROWS):
                sums += dot(tiles(signal, (start + j,))[0], tiles(given, (start,))[0])
            store(d_taps, (i, j, c), sums)


def _sizes(x: Tensor, taps: Tensor) -> tuple[int, int, Shape]:
    """The jobs, their work, and room for a padded signal."""
    batch, length, channels = x.shape
    count = taps.shape[0]
    return batch * padded(channels) // LANES, (2 + count) * x.numel(), (padded(length, ROWS) + count, LANES)


def _forward(x: Tensor, taps: Tensor, backwards: int = 0) -> tuple[Tensor]:
    jobs, work, signal = _sizes(x, taps)
    launch(_convolve, jobs, work, x, taps, backwards, y := x.new_empty(x.shape), scratch=(signal, (ROWS, LANES)))
    return (y,)


def _backward(dy: Tensor, x: Tensor, taps: Tensor) -> Gradients:
    jobs, work, signal = _sizes(x, taps)
    launch(_tap_gradients, jobs, work, x, dy, d_taps := x.new_empty(x.shape[0], *taps.shape), scratch=(signal, signal))
    return *_forward(dy, taps, backwards=1), d_taps


CONVOLUTION = Passes(_forward, _backward)
