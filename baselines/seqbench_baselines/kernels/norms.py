"""Layer norm, and the scaling of each head's vector by its length."""

import math
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqbench_baselines.kernels.compiler import inlined
from seqbench_baselines.kernels.fused import Gradients, Passes, like, require_channels
from seqbench_baselines.kernels.lanes import LANES, full, total
from seqbench_baselines.kernels.launch import STEPS_TO_A_JOB as _BLOCK
from seqbench_baselines.kernels.launch import launch, sums_of
from seqbench_baselines.kernels.memory import Array, load, load_over, numbers, store


def _layer_norm(
    first: int, last: int, x: Array, weight: Array, bias: Array, eps: float, y: Array, moments: Array
) -> None:
    rows, width = x.shape
    share = np.float32(1 / width)
    for row in range(first * _BLOCK, min(rows, last * _BLOCK)):
        sums = squares = full(0)
        for c in range(0, width, LANES):
            sums += load(x, (row, c))
        mean = total(sums) * share
        for c in range(0, width, LANES):
            centred = load_over(x, (row, c), full(mean)) - mean
            squares += centred * centred
        scale = np.float32(1) / math.sqrt(total(squares) * share + np.float32(eps))
        numbers(moments, (row,))[0], numbers(moments, (row,))[1] = mean, scale
        for c in range(0, width, LANES):
            store(y, (row, c), (load(x, (row, c)) - mean) * scale * load(weight, (c,)) + load(bias, (c,)))


def _layer_norm_gradients(
    first: int, last: int, x: Array, weight: Array, moments: Array, dy: Array, dx: Array, d_weight: Array, d_bias: Array
) -> None:
    """Each job has its own row of d_weight and d_bias."""
    rows, width = x.shape
    share = np.float32(1 / width)
    for job in range(first, last):
        for c in range(0, width, LANES):
            store(d_weight, (job, c), full(0))
            store(d_bias, (job, c), full(0))
    for row in range(first * _BLOCK, min(rows, last * _BLOCK)):
        job, mean, scale = row // _BLOCK, numbers(moments, (row,))[0], numbers(moments, (row,))[1]
        along_ones = along_x = full(0)
        for c in range(0, width, LANES):
            normed, given = (load(x, (row, c)) - mean) * scale, load(dy, (row, c))
            store(d_weight, (job, c), load(d_weight, (job, c)) + given * normed)
            store(d_bias, (job, c), load(d_bias, (job, c)) + given)
            along_ones += given * load(weight, (c,))
            along_x += given * load(weight, (c,)) * normed
        shift, slope = total(along_ones) * share, total(along_x) * share * scale
        for c in range(0, width, LANES):
            weighted = load(dy, (row, c)) * load(weight, (c,))
            store(dx, (row, c), (weighted - shift - (load(x, (row, c)) - mean) * slope) * scale)


def _layer_norm_forward(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> tuple[Tensor, Tensor]:
    x, (width,) = x.contiguous(), weight.shape
    require_channels(x.shape[-1], gain=weight, bias=bias)
    rows, _ = shape = x.numel() // width, width
    y, moments = torch.empty_like(x), x.new_empty(rows, 2)
    launch(_layer_norm, -(-rows // _BLOCK), 16 * rows * width, (x, shape), weight, bias, eps, (y, shape), moments)
    return y, moments


def _layer_norm_backward(
    dy: Tensor, x: Tensor, weight: Tensor, bias: Tensor, moments: Tensor, *, eps: float
) -> Gradients:
    x, dy, (width,) = x.contiguous(), dy.contiguous(), weight.shape
    rows, _ = shape = x.numel() // width, width
    jobs = -(-rows // _BLOCK)
    dx, d_weight, d_bias = torch.empty_like(x), sums_of(jobs, width), sums_of(jobs, width)
    arguments = (x, shape), weight, moments, (dy, shape), (dx, shape), d_weight, d_bias
    launch(_layer_norm_gradients, jobs, 24 * rows * width, *arguments)
    return dx, d_weight[0], d_bias[0]


LAYER_NORM = Passes(_layer_norm_forward, _layer_norm_backward)


@inlined
def normalize_head(i: int, h: int, x: Array, share: Any, eps: Any, least: Any, dy: Array, out: Array) -> None:
    """x / sqrt(max(share·|x|² + eps, least)); or, given dy, its gradient. `out` may be dy."""
    _, _, length, size = x.shape
    share, eps, least = np.float32(share), np.float32(eps), np.float32(least)
    for t in range(length):
        squares = along_x = full(0)
        for c in range(0, size, LANES):
            part = load(x, (i, h, t, c))
            squares += part * part
            if dy is not None:
                along_x += part * load(dy, (i, h, t, c))
        square = share * total(squares) + eps
        scale = np.float32(1) / math.sqrt(least if square < least else square)
        slope = np.float32(0) if square < least else share * total(along_x) * scale * scale
        for c in range(0, size, LANES):
            part = load(x, (i, h, t, c))
            store(out, (i, h, t, c), (part if dy is None else load(dy, (i, h, t, c)) - part * slope) * scale)


def _normalize(first: int, last: int, x: Array, share: float, eps: float, least: float, dy: Array, out: Array) -> None:
    for job in range(first, last):
        normalize_head(job // x.shape[1], job % x.shape[1], x, share, eps, least, dy, out)


def _normalize_forward(x: Tensor, *, share: float, eps: float, least: float) -> tuple[Tensor]:
    """The heads of a step lie side by side in the output, so that merging them copies nothing."""
    y = torch.empty_permuted(x.shape, (0, 2, 1, 3), dtype=x.dtype, device=x.device)
    launch(_normalize, x.shape[0] * x.shape[1], 4 * x.numel(), x, share, eps, least, None, y)
    return (y,)


def _normalize_backward(dy: Tensor, x: Tensor, *, share: float, eps: float, least: float) -> Gradients:
    launch(_normalize, x.shape[0] * x.shape[1], 8 * x.numel(), x, share, eps, least, dy, dx := like(x))
    return (dx,)


NORMALIZE = Passes(_normalize_forward, _normalize_backward)
