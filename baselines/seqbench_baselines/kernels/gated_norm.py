"""An RMS norm with its gain and its gate. Inside the kernel, each row is one vector to be normed."""

import math
from functools import partial
from typing import Any

import numpy as np
from torch import Tensor

from seqbench_baselines.kernels.fused import Gradients, Passes, require_channels
from seqbench_baselines.kernels.lanes import LANES, full, total
from seqbench_baselines.kernels.launch import launch, padded, sums_of
from seqbench_baselines.kernels.memory import Array, load, store, vectors
from seqbench_baselines.kernels.special import sigmoid

_ROWS = 4096  # To a job.
_X, _GATE, _SLOPE, _TO_GAIN, _TO_SKIP = range(5)


def _gated_norm(
    first: int, last: int, x: Array, gate: Array, gain: Array, u: Array, skip: Array, eps: Any, silu: int, before: int,
    dy: Array, out: Array, d_gate: Array, d_gain: Array, du: Array, d_skip: Array, kept: Array,
) -> None:  # fmt: skip
    """Fills `out` with the output; or, given dy, with x's gradient."""
    rows, size = x.shape
    share, eps = np.float32(1 / size), np.float32(eps)
    for job in range(first, last):
        for c in range(0, size, LANES):
            vectors(kept, (_TO_GAIN, c))[0] = vectors(kept, (_TO_SKIP, c))[0] = full(0)
        for row in range(job * _ROWS, min(rows, (job + 1) * _ROWS)):
            squares = along = full(0)
            for c in range(0, size, LANES):
                part = load(x, (row, c)) if u is None else load(x, (row, c)) + load(skip, (c,)) * load(u, (row, c))
                g = load(gate, (row, c))
                s = sigmoid(g)
                opened = g * s if silu else s
                vectors(kept, (_X, c))[0], vectors(kept, (_GATE, c))[0], gated = part, opened, part * opened
                squares += gated * gated if before else part * part
                if dy is not None:
                    vectors(kept, (_SLOPE, c))[0] = s * (1.0 + g * (1.0 - s)) if silu else s * (1.0 - s)
                    along += gated * load(gain, (c,)) * load(dy, (row, c))
            scale = np.float32(1) / math.sqrt(share * total(squares) + eps)
            slope = share * total(along) * scale * scale
            for c in range(0, size, LANES):
                part, opened = vectors(kept, (_X, c))[0], vectors(kept, (_GATE, c))[0]
                if dy is None:
                    store(out, (row, c), part * opened * load(gain, (c,)) * scale)
                    continue
                given = load(dy, (row, c))
                d_gated = (given * load(gain, (c,)) - (part * opened * slope if before else full(0))) * scale
                dx = d_gated * opened - (full(0) if before else part * (slope * scale))
                store(out, (row, c), dx)
                store(d_gate, (row, c), d_gated * part * vectors(kept, (_SLOPE, c))[0])
                vectors(kept, (_TO_GAIN, c))[0] += given * part * opened * scale
                if du is not None:
                    store(du, (row, c), dx * load(skip, (c,)))
                    vectors(kept, (_TO_SKIP, c))[0] += dx * load(u, (row, c))
        for c in range(0, size, LANES):
            if d_gain is not None:
                store(d_gain, (job, c), vectors(kept, (_TO_GAIN, c))[0])
            if d_skip is not None:
                store(d_skip, (job, c), vectors(kept, (_TO_SKIP, c))[0])


def _run(
    dy: Any, x: Tensor, gate: Tensor, gain: Tensor, u: Any = None, skip: Any = None, *,
    eps: float, silu: bool, before: bool,
) -> Gradients:  # fmt: skip
    def given(tensor: Any) -> Any:
        return None if tensor is None else (tensor, shape) if tensor.is_contiguous() else tensor.reshape(shape)

    (size,), whole = gain.shape, x.shape
    if whole[-1] % size or gate.shape != whole or (u is not None and u.shape != whole):
        raise ValueError(f"x is {list(whole)}, its gate {list(gate.shape)} and its gain {size}: these do not fit")
    require_channels(size, skip=skip)
    shape = x.numel() // size, size
    jobs = -(-shape[0] // _ROWS)
    filled: list[Any] = [(x.new_empty(whole), shape), None, None, None, None]
    if dy is not None:
        filled[1:3] = (x.new_empty(whole), shape), sums_of(jobs, size)
        if u is not None:
            filled[3:] = (x.new_empty(whole), shape), sums_of(jobs, size)
    arguments = given(x), given(gate), gain, given(u), skip, float(eps), int(silu), int(before), given(dy), *filled
    launch(_gated_norm, jobs, 32 * x.numel(), *arguments, scratch=((5, padded(size)),))
    return [each[0] for each in filled if each]


GATED_NORM = Passes(partial(_run, None), _run)
