"""The spectra of a recurrence, exactly and in time linear in its length.

H_i = O_i C_i. C_i's columns are the keys before i, decayed up to i-1; O_i's rows are the queries from i on,
decayed back through i. Only the n×n triangular factors of O_i and C_iᵀ matter to the singular values,
and each step changes a factor by one column scaling and one new row; some transitions add an update of rank one.
"""

from collections.abc import Iterator

import numpy as np
import torch
from torch import Tensor

from seqbench.core.errors import BadInput
from seqbench_baselines.operators.base import StateSpace
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array

_BLOCK_ENTRIES = 2**21  # Factors held at once.
_NEGLIGIBLE = 1e-140  # Entries that have decayed below this are zeroed, so that their squares do not underflow.


@kernel
def _rotate(factor: Array, i: int, a: float, b: float) -> float:
    """Turn rows i and i+1 as takes (a, b) to (their norm, 0), and return that norm."""
    norm = np.sqrt(a * a + b * b)
    if norm < _NEGLIGIBLE:
        return a
    c, s = a / norm, b / norm
    for column in range(np.uint64(i), np.uint64(len(factor))):
        upper, lower = factor[i, column], factor[i + 1, column]
        factor[i, column], factor[i + 1, column] = c * upper + s * lower, c * lower - s * upper
    return float(norm)


@kernel
def _transition(factor: Array, decay: Array, left: Array, right: Array) -> None:
    """R ← the triangular factor of R(diag(decay) + left·rightᵀ), by the rank-one update of a QR factorization."""
    n, image = len(factor), np.zeros(len(factor))
    for i in range(n):
        for j in range(i, n):
            image[i] += factor[i, j] * left[j]
            factor[i, j] *= decay[j]
    for i in range(n - 2, -1, -1):  # Gather the update into the first row, at the cost of one subdiagonal.
        image[i] = _rotate(factor, i, image[i], image[i + 1])
    for j in range(n):
        factor[0, j] += image[0] * right[j]
    for i in range(n - 1):
        _rotate(factor, i, factor[i, i], factor[i + 1, i])
        factor[i + 1, i] = 0


@kernel
def _sweep(factor: Array, decay: Array, rows: Array, pairs: Array, stops: Array) -> Array:
    """R ← the triangular factor of [R·A_t; rows[t]], in place. Returns R after each count in `stops`.

    `pairs` is [steps, 2, n] for the rank-one parts of A, or [steps, 0, n]. Where it has them, `decay` is used up.
    """
    n = len(factor)
    kept, row, t = np.empty((len(stops), n, n), factor.dtype), np.empty(n, factor.dtype), 0
    for index, stop in enumerate(stops):
        while t < stop:
            if pairs.shape[1]:
                _transition(factor.real, decay.real[t], pairs[t, 0], pairs[t, 1])
                for j in range(n):
                    decay[t, j] = 1
            for j in range(n):
                row[j] = rows[t, j]
            for i in range(n):  # One Givens rotation clears row[i].
                a, b = factor[i, i] * decay[t, i], row[i]
                norm = np.sqrt(a.real * a.real + a.imag * a.imag + b.real * b.real + b.imag * b.imag)
                if norm < _NEGLIGIBLE:
                    a, b, norm = a * 0 + 1, b * 0, 1.0
                elif norm == np.inf:  # Dividing by it would hide the overflow behind zeros.
                    norm = np.nan
                c, s = a * (1 / norm), b * (1 / norm)
                for column in range(np.uint64(i), np.uint64(n)):
                    old = factor[i, column] * decay[t, column]
                    old *= abs(old.real) + abs(old.imag) > _NEGLIGIBLE
                    factor[i, column] = np.conj(c) * old + np.conj(s) * row[column]
                    row[column] = c * row[column] - s * old
            t += 1
        for i in range(n):
            for j in range(n):
                kept[index, i, j] = factor[i, j]
    return kept


class _Sweep:
    """A factor that moves along a sequence in one direction."""

    def __init__(self, decay: Tensor, rows: Tensor, pairs: Tensor, backwards: bool) -> None:
        self.steps = [t.resolve_conj().numpy()[:: -1 if backwards else 1] for t in (decay, rows, pairs)]
        self.done, self.factor = 0, np.zeros((rows.shape[1],) * 2, self.steps[1].dtype)

    def advance(self, counts: Array) -> Tensor:
        """The factors after these ascending numbers of steps."""
        decay, rows, pairs = (np.array(array[self.done : counts[-1]], order="C") for array in self.steps)
        factors = _sweep(self.factor, decay, rows, pairs, counts - self.done)
        self.done = counts[-1]
        return torch.from_numpy(factors)


def singular_values(matrices: Tensor) -> Tensor:
    if not matrices.sum().isfinite():
        raise BadInput("the operator is not finite: its entries overflow")
    tall = matrices if matrices.shape[-2] >= matrices.shape[-1] else matrices.mT  # LAPACK is faster this way up.
    values: Tensor = torch.linalg.svdvals(tall)
    return values


def recurrence_spectra(form: StateSpace, positions: list[int], causal: bool) -> Iterator[Tensor]:
    """Singular values of H_i, or of C_i if `causal`, as blocks of [positions, n] in the order of `positions`."""
    length, n = form.q.shape
    size = max(16, _BLOCK_ENTRIES // n**2)
    blocks = [np.array(positions[start : start + size]) for start in range(0, len(positions), size)]
    pairs = torch.zeros(length, 0, n).double() if form.rank_one is None else torch.stack(form.rank_one, 1)
    keys = _Sweep(form.decay, form.k, pairs.flip(1), backwards=False)  # C_iᵀ moves by A_iᵀ.
    if causal:
        yield from (singular_values(keys.advance(block)) for block in blocks)
        return
    # O_i = [q_i; O_(i+1)] · A_i. That last product is the first thing that the next step does.
    queries = _Sweep(form.decay.roll(-1, 0), form.q, pairs.roll(-1, 0), backwards=True)
    # One pass backwards leaves a restart point for each block, so that all the factors are never held at once.
    restarts = [(length - block[-1], queries.advance(length - block[-1:])[0].numpy()) for block in reversed(blocks)]
    for block in blocks:
        queries.done, queries.factor = restarts.pop()
        factors = queries.advance(length - block[::-1]).flip(0)
        future = factors * form.decay[block, None]
        if form.rank_one is not None:
            future = future + factors @ pairs[block, 0, :, None] * pairs[block, 1, None]
        yield singular_values(future @ keys.advance(block).mT)
