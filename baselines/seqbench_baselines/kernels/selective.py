"""S6's scan: h ← exp(-rates·Δ) ⊙ h + b·u and y = c·h, with 16 channels in a vector.

`delta` and u are [batch, length, channels], `rates` is [n, channels], and b and c are [batch, length, n].
The forward pass saves the state once a segment, and the backward pass makes one segment at a time again from there.
"""

from torch import Tensor

from seqbench_baselines.kernels.fused import Gradients, Passes
from seqbench_baselines.kernels.lanes import LANES, fma, full, total
from seqbench_baselines.kernels.launch import launch, padded
from seqbench_baselines.kernels.memory import Array, load, numbers, store, swap_subnormal_mode, vectors
from seqbench_baselines.kernels.special import exp

_SEGMENT = 16


def _scan(
    first: int,
    last: int,
    delta: Array,
    rates: Array,
    b: Array,
    c: Array,
    u: Array,
    y: Array,
    saved: Array,
    state: Array,
) -> None:
    (_, length, channels), order, h = u.shape, len(rates), vectors(state, (0,))
    mode = swap_subnormal_mode(-1)
    for i in range(first, last):
        for d in range(0, channels, LANES):
            for n in range(order):
                h[n] = full(0)
            for t in range(length):
                if t % _SEGMENT == 0:
                    for n in range(order):
                        store(saved, (i, t // _SEGMENT, n, d), h[n])
                step, u_t, out = 0.0 - load(delta, (i, t, d)), load(u, (i, t, d)), full(0)
                for n in range(order):
                    new = fma(exp(step * load(rates, (n, d))), h[n], numbers(b, (i, t))[n] * u_t)
                    h[n] = new
                    out += numbers(c, (i, t))[n] * new
                store(y, (i, t, d), out)
    swap_subnormal_mode(mode)


def _gradients(
    first: int, last: int, delta: Array, rates: Array, b: Array, c: Array, u: Array, saved: Array, dy: Array,
    d_delta: Array, d_rates: Array, d_b: Array, d_c: Array, d_u: Array, state: Array, history: Array,
) -> None:  # fmt: skip
    """d_b and d_c start at 0. Each sample has its own d_rates."""
    (_, length, channels), order = u.shape, len(rates)
    h, dh, to_rates = vectors(state, (0,)), vectors(state, (1,)), vectors(state, (2,))
    mode = swap_subnormal_mode(-1)
    for i in range(first, last):
        for d in range(0, channels, LANES):
            for n in range(order):
                dh[n] = to_rates[n] = full(0)
            for segment in range(saved.shape[1] - 1, -1, -1):
                start, stop = segment * _SEGMENT, min(length, (segment + 1) * _SEGMENT)
                for n in range(order):
                    h[n] = load(saved, (i, segment, n, d))
                for t in range(start, stop):
                    step, u_t, dy_t = 0.0 - load(delta, (i, t, d)), load(u, (i, t, d)), load(dy, (i, t, d))
                    decays, kept = vectors(history, (t - start, 0)), vectors(history, (t - start, 1))
                    for n in range(order):
                        decay = exp(step * load(rates, (n, d)))
                        old = decay * h[n]
                        new = old + numbers(b, (i, t))[n] * u_t
                        decays[n], kept[n], h[n] = decay, old, new
                        numbers(d_c, (i, t))[n] += total(dy_t * new)
                for t in range(stop - 1, start - 1, -1):
                    step, u_t, dy_t = load(delta, (i, t, d)), load(u, (i, t, d)), load(dy, (i, t, d))
                    decays, kept = vectors(history, (t - start, 0)), vectors(history, (t - start, 1))
                    to_u = to_delta = full(0)
                    for n in range(order):
                        grad = dh[n] + numbers(c, (i, t))[n] * dy_t
                        through_decay = grad * kept[n]
                        to_u += grad * numbers(b, (i, t))[n]
                        to_delta -= through_decay * load(rates, (n, d))
                        to_rates[n] -= through_decay * step
                        dh[n] = grad * decays[n]
                        numbers(d_b, (i, t))[n] += total(grad * u_t)
                    store(d_u, (i, t, d), to_u)
                    store(d_delta, (i, t, d), to_delta)
            for n in range(order):
                store(d_rates, (i, n, d), to_rates[n])
    swap_subnormal_mode(mode)


def _forward(delta: Tensor, rates: Tensor, b: Tensor, c: Tensor, u: Tensor) -> tuple[Tensor, Tensor]:
    (batch, length, _), order = u.shape, rates.shape[0]
    y, saved = u.new_empty(u.shape), u.new_empty(batch, padded(length, _SEGMENT) // _SEGMENT, *rates.shape)
    launch(_scan, batch, 16 * order * u.numel(), delta, rates, b, c, u, y, saved, scratch=((order, LANES),))
    return y, saved


def _backward(dy: Tensor, delta: Tensor, rates: Tensor, b: Tensor, c: Tensor, u: Tensor, saved: Tensor) -> Gradients:
    batch, order = u.shape[0], rates.shape[0]
    d_delta, d_u, d_rates = u.new_empty(u.shape), u.new_empty(u.shape), u.new_empty(batch, *rates.shape)
    d_b, d_c = b.new_zeros(b.shape), c.new_zeros(c.shape)
    arguments, gradients = (delta, rates, b, c, u, saved, dy), (d_delta, d_rates, d_b, d_c, d_u)
    scratch = (3, order, LANES), (_SEGMENT, 2, order, LANES)
    launch(_gradients, batch, 40 * order * u.numel(), *arguments, *gradients, scratch=scratch)
    return d_delta, d_rates, d_b, d_c, d_u


SELECTIVE_SCAN = Passes(_forward, _backward)
