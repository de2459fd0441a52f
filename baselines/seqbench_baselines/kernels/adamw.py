"""Gradient clipping and a step of torch's AdamW in one call. For a small model, torch's own take a tenth of a step."""

import math
from array import array

import torch
from torch import Tensor

from seqbench_baselines.kernels.compiler import compiled
from seqbench_baselines.kernels.fused import serves
from seqbench_baselines.kernels.lanes import LANES, full, root, total
from seqbench_baselines.kernels.memory import floats_at, integer_at, load, store, swap_subnormal_mode

_MOST_WEIGHTS = 2**20  # Past this, torch's threads are worth its overhead.
_FIELDS = 7


def _step(table: int, count: int, clip: float, lr: float, beta1: float, beta2: float, eps: float, decay: float) -> None:
    """`table` has, for each parameter: its size, whether it is decayed, and the addresses of its five tensors."""
    mode, squares = swap_subnormal_mode(-1), 0.0
    for row in range(0, count * _FIELDS, _FIELDS):
        size, sums = integer_at(table, row), full(0)
        grad = floats_at(integer_at(table, row + 3), size)
        for c in range(0, size, LANES):
            sums += load(grad, (c,)) * load(grad, (c,))
        squares += total(sums)
    shrink = clip / (math.sqrt(squares) + 1e-6)
    shrink = 1.0 if shrink > 1 or not clip else shrink

    for row in range(0, count * _FIELDS, _FIELDS):
        size, kept = integer_at(table, row), 1 - lr * decay * integer_at(table, row + 1)
        weight, grad = floats_at(integer_at(table, row + 2), size), floats_at(integer_at(table, row + 3), size)
        mean, square = floats_at(integer_at(table, row + 4), size), floats_at(integer_at(table, row + 5), size)
        steps = floats_at(integer_at(table, row + 6), 1)
        steps[0] += 1
        rate, unbias = lr / (1 - beta1 ** steps[0]), 1 / math.sqrt(1 - beta2 ** steps[0])
        for c in range(0, size, LANES):
            g = load(grad, (c,)) * shrink
            m = load(mean, (c,)) + (1 - beta1) * (g - load(mean, (c,)))
            v = beta2 * load(square, (c,)) + (1 - beta2) * g * g
            store(mean, (c,), m)
            store(square, (c,), v)
            store(weight, (c,), load(weight, (c,)) * kept - rate * m / (root(v) * unbias + eps))
    swap_subnormal_mode(mode)


def fused_step(optimizer: torch.optim.Optimizer, clip: float) -> bool:
    """Clip, step and clear the gradients; or return False and do nothing, if that is for torch to do.

    It serves two groups, of which the first has weight decay, and which are otherwise alike.
    """
    if len(optimizer.param_groups) > 2 or not serves(*optimizer.param_groups[-1]["params"][:1]):  # Quick, for a GPU.
        return False
    table: list[int] = []
    moved: list[Tensor] = []
    for group in optimizer.param_groups:
        decayed = bool(group["weight_decay"])
        for weight in group["params"]:
            if (grad := weight.grad) is None:
                continue
            state = optimizer.state.get(weight)  # torch's first step makes it.
            if not state or grad.is_sparse or weight.shape != (mean := state["exp_avg"]).shape:
                return False
            if not (weight.is_contiguous() and grad.is_contiguous() and mean.is_contiguous()):
                return False
            moved.append(weight)
            table += weight.numel(), decayed, weight.data_ptr(), grad.data_ptr()
            table += mean.data_ptr(), state["exp_avg_sq"].data_ptr(), state["step"].data_ptr()
    if not serves(*moved) or sum(table[::_FIELDS]) > _MOST_WEIGHTS:
        return False
    first, packed = optimizer.param_groups[0], array("q", table)
    settings = clip, first["lr"], *first["betas"], first["eps"], first["weight_decay"]
    compiled(_step, (int, int, *[float] * 6))(packed.buffer_info()[0], len(moved), *settings)
    torch.autograd.graph.increment_version(moved)
    for weight in moved:
        weight.grad = None
    return True
