"""The smallest recurrence that computes an operator."""

from typing import NamedTuple

import torch
from torch import Tensor

from seqbench.core.errors import BadInput
from seqbench.ess.measure import require_measurable
from seqbench_baselines.operators.base import Operator

MAX_SIZE = 2048


class Realization(NamedTuple):
    """y_i = C[i] s_i + D[i] u_i and s_(i+1) = A[i] s_i + B[i] u_i, from an empty s_0."""

    A: list[Tensor]
    B: list[Tensor]
    C: list[Tensor]
    D: list[Tensor]

    @property
    def state_sizes(self) -> list[int]:
        """The size of s_i for i = 1..L-1, which is the tolerance-ESS there."""
        return [matrix.shape[1] for matrix in self.C[1:]]

    def matrix(self) -> Tensor:
        """The T that this recurrence computes."""
        d = len(self.D[0])
        inputs = torch.eye(d * len(self.D), dtype=torch.float64)
        state, rows = inputs[:0], []
        for a, b, c, direct, u in zip(*self, inputs.split(d), strict=True):
            rows.append(c @ state + direct @ u)
            state = a @ state + b @ u
        return torch.cat(rows)


@torch.no_grad()
def minimal_recurrence(op: Operator, tolerance: float = 1e-9, *, sample: int = 0, head: int = 0) -> Realization:
    """One head's recurrence, without the directions whose singular value is at most `tolerance`.

    With H_i = U S Vᵀ, the state is s_i = Vᵀ u[:i]: the part of the past that the future can see.
    """
    require_measurable(op)
    if not tolerance >= 0:
        raise BadInput(f"tolerance={tolerance} must be at least 0")
    if not (0 <= sample < op.batch and 0 <= head < op.heads):
        raise BadInput(f"sample={sample} and head={head} must be below {op.batch} and {op.heads}")
    if op.length * op.stride > MAX_SIZE:
        raise BadInput(
            f"T has {op.length * op.stride:,} rows, and this takes one SVD for each: the limit is {MAX_SIZE:,}"
        )
    matrix, d = op.head(sample, head).matrix()[0, 0], op.stride
    found, basis = Realization([], [], [], []), matrix.new_zeros(0, 0)
    for cut in range(0, len(matrix), d):
        _, values, right = torch.linalg.svd(matrix[cut + d :, : cut + d], full_matrices=False)
        following = right[values > tolerance]
        found.A.append(following[:, :cut] @ basis.T)
        found.B.append(following[:, cut:])
        found.C.append(matrix[cut : cut + d, :cut] @ basis.T)
        found.D.append(matrix[cut : cut + d, cut : cut + d])
        basis = following
    return found
