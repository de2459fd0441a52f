"""Elementary functions of vectors, to float32's precision."""

from seqbench_baselines.kernels.compiler import inlined
from seqbench_baselines.kernels.lanes import Lanes, as_exponent, if_less, magnitude

_ROUNDER = 1.5 * 2**23 + 127  # Adding this leaves an integer in the lowest bits, with the bias of an exponent.


@inlined
def exp_parts(x: Lanes) -> tuple[Lanes, Lanes]:
    """(p, m) with e^x = p·(1 + m), where p is a power of two. For |x| < 0.34, p is 1. Below -87.7, it is 0."""
    x = if_less(x, -88.0, -88.0, if_less(89.0, x, 89.0, x))
    shifted = x * 1.4426950408889634 + _ROUNDER
    doublings = shifted - _ROUNDER
    r = x - doublings * 0.693359375 + doublings * 2.12194440e-4  # ln 2 in two parts, the first of few bits
    series = 1 / 2 + r * (1 / 6 + r * (1 / 24 + r * (1 / 120 + r * (1 / 720 + r * (1 / 5040)))))
    return as_exponent(shifted), r + r * r * series


@inlined
def exp(x: Lanes) -> Lanes:
    power, rest = exp_parts(x)
    return power * (1.0 + rest)


@inlined
def sigmoid(x: Lanes) -> Lanes:
    small = exp(0.0 - magnitude(x))
    return if_less(x, 0.0, small, 1.0) / (1.0 + small)


@inlined
def log1p(x: Lanes) -> Lanes:
    """For x in 0..1, as 2·atanh(x / (2 + x))."""
    s = x / (2.0 + x)
    z = s * s
    return s * (2.0 + z * (2 / 3 + z * (2 / 5 + z * (2 / 7 + z * (2 / 9 + z * (2 / 11 + z * (2 / 13)))))))
