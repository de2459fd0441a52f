"""GELU, SiLU, softplus and the log of the sigmoid."""

from functools import partial
from typing import Any

from torch import Tensor

from seqbench_baselines.kernels.fused import Passes, like
from seqbench_baselines.kernels.lanes import LANES, if_less, magnitude
from seqbench_baselines.kernels.launch import launch
from seqbench_baselines.kernels.memory import Array, load, store
from seqbench_baselines.kernels.special import exp, log1p

_GELU, _SILU, _SOFTPLUS, _LOG_SIGMOID = range(4)
_BLOCK = 4096


def _activate(first: int, last: int, kind: int, scale: float, inputs: Array, dy: Array, out: Array) -> None:
    """`scale` times the function; or, given dy, its gradient."""
    for c in range(first * _BLOCK, min(len(inputs), last * _BLOCK), LANES):
        x = load(inputs, (c,))
        if kind == _GELU:  # The normal tail is Abramowitz and Stegun's 26.2.17, which is off by at most 7.5e-8.
            density, t = 0.3989422804014327 * exp(-0.5 * x * x), 1.0 / (1.0 + 0.2316419 * magnitude(x))
            tail = (
                density
                * t
                * (0.31938153 + t * (-0.356563782 + t * (1.781477937 + t * (-1.821255978 + t * 1.330274429))))
            )
            below = if_less(x, 0.0, tail, 1.0 - tail)
            y, slope = x * below, below + x * density
        else:
            x = 0.0 - x if kind == _LOG_SIGMOID else x
            small = exp(0.0 - magnitude(x))
            slope = if_less(x, 0.0, small, 1.0) / (1.0 + small)  # The sigmoid, which is softplus's slope.
            if kind == _SILU:
                y, slope = x * slope, slope * (1.0 + x * (1.0 - slope))
            else:
                y = (if_less(x, 0.0, 0.0, x) + log1p(small)) * (-1.0 if kind == _LOG_SIGMOID else 1.0)
        store(out, (c,), (y if dy is None else slope * load(dy, (c,))) * scale)


def _run(kind: int, dy: Any, x: Tensor, *, scale: float = 1.0) -> tuple[Tensor]:
    out, size = like(x), x.numel()

    def flat(tensor: Tensor) -> tuple[Tensor, tuple[int]]:
        """In the order of out's memory."""
        return tensor if tensor.stride() == out.stride() else like(out).copy_(tensor), (size,)

    launch(
        _activate,
        -(-size // _BLOCK),
        32 * size,
        kind,
        float(scale),
        flat(x),
        None if dy is None else flat(dy),
        (out, (size,)),
    )
    return (out,)


GELU, SILU, SOFTPLUS, LOG_SIGMOID = (Passes(partial(_run, kind, None), partial(_run, kind)) for kind in range(4))
