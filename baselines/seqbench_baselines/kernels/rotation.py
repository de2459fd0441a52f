"""RoPE's turn of each pair of features."""

from torch import Tensor

from seqbench_baselines.kernels.fused import Gradients, Passes, like
from seqbench_baselines.kernels.lanes import LANES
from seqbench_baselines.kernels.launch import launch
from seqbench_baselines.kernels.memory import Array, load, store


def _turn(first: int, last: int, x: Array, cos: Array, sin: Array, direction: float, y: Array) -> None:
    _, heads, length, size = x.shape
    half = size // 2
    x_low, y_low = x[:, :, :, :half], y[:, :, :, :half]
    for job in range(first, last):
        i, h = job // heads, job % heads
        for t in range(length):
            for c in range(0, half, LANES):
                low, high = load(x_low, (i, h, t, c)), load(x, (i, h, t, half + c))
                along, across = load(cos, (t, c)), load(sin, (t, c)) * direction
                store(y_low, (i, h, t, c), low * along - high * across)
                store(y, (i, h, t, half + c), high * along + low * across)


def _forward(x: Tensor, *, cos: Tensor, sin: Tensor) -> tuple[Tensor]:
    launch(_turn, x.shape[0] * x.shape[1], 8 * x.numel(), x, cos, sin, 1.0, y := like(x))
    return (y,)


def _backward(dy: Tensor, x: Tensor, *, cos: Tensor, sin: Tensor) -> Gradients:
    launch(_turn, x.shape[0] * x.shape[1], 8 * x.numel(), dy, cos, sin, -1.0, dx := like(x))
    return (dx,)


TURN = Passes(_forward, _backward)
