"""The recurrence whose transition is diagonal plus rank one, as in KDA and RWKV-7."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqbench_baselines.operators.base import StateSpace, common_shape, cut, full_precision, one_head, widened
from seqbench_baselines.operators.recurrence import Recurrence
from seqbench_baselines.operators.scan import chunk_factors, chunks, power_of_two, states_through

_CHUNK = 32


class LowRankRecurrence(Recurrence):
    """S_i = diag(exp(log_decay_i)) S_(i-1) + b_i (a_iᵀ S_(i-1)) + k_i u_iᵀ and y_i = S_iᵀ q_i.

    q, k, a and b are [batch, heads, length, n], and `log_decay` is as for a Recurrence. Nothing keeps the transition
    stable: that is up to the features.
    """

    kind = "low-rank"

    def __init__(self, q: Tensor, k: Tensor, log_decay: Tensor | None, a: Tensor, b: Tensor) -> None:
        super().__init__(q, k, log_decay)
        common_shape(q=q, a=a, b=b)
        self.a, self.b = a, b

    def head(self, sample: int, head: int) -> "LowRankRecurrence":
        plain, a, b = super().head(sample, head), one_head(self.a, sample, head), one_head(self.b, sample, head)
        return LowRankRecurrence(plain.q, plain.k, plain.log_decay, a, b)

    def state_space(self) -> StateSpace:
        return super().state_space()._replace(rank_one=(self.b[0, 0], self.a[0, 0]))

    def eigenvalues(self) -> Tensor:
        transitions = super().eigenvalues().diag_embed() + self.b[..., :, None] * self.a[..., None, :]
        values: Tensor = torch.linalg.eigvals(widened(transitions))
        return values

    def distance_from_identity(self) -> Tensor:
        """‖D - I + b aᵀ‖², multiplied out, needs no n×n matrix."""
        diagonal, a, b = (widened(tensor) for tensor in (super().eigenvalues() - 1, self.a, self.b))
        squares = (diagonal * (diagonal + 2 * a * b)).sum(-1) + a.square().sum(-1) * b.square().sum(-1)
        return squares.clamp_min(1e-24).sqrt()

    def _terms(self) -> tuple[Tensor, Tensor, None]:
        return self.a, self.b, None

    @staticmethod
    def _chunked(q: Tensor, k: Tensor, u: Tensor, log_decay: Tensor | None, *terms: Tensor | None) -> Tensor:
        a, b, _ = terms
        assert a is not None
        assert b is not None
        size = min(_CHUNK, power_of_two(q.shape[2]))
        log_decay = torch.zeros_like(q[..., :1]) if log_decay is None else log_decay
        with full_precision(q.device):
            y = _scan(*(chunks(tensor, size) for tensor in (q, k, u, log_decay, a, b)))
        return y.flatten(-3, -2)[..., : q.shape[2], :]

    def _entries(self, rows: range, columns: range) -> Tensor:
        """The answers to impulses."""
        steps = range(max(rows.stop, columns.stop))
        q, k, log_decay, a, b, _ = self._features(widened(self.q).dtype)
        q, k, a, b = (cut(x, steps) for x in (q, k, a, b))
        log_decay = None if log_decay is None else cut(log_decay, steps)
        impulses = torch.eye(len(steps), dtype=q.dtype, device=q.device)[:, columns.start : columns.stop]
        return cut(self._chunked(q, k, impulses, log_decay, a, b, None), rows)


def _scan(q: Tensor, k: Tensor, u: Tensor, log_decay: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """All are [..., chunks, chunk, features].

    With w_i = S_(i-1)ᵀ a_i this is a plain recurrence that writes k uᵀ + b wᵀ, and w is its output for the query a, a
    step early. So a chunk's w solves a triangular system, given the state before the chunk.
    """
    scores, queries, keys, totals = chunk_factors(
        torch.stack([q, a.roll(-1, -2)])[:, None], torch.stack([k, b]), log_decay
    )
    (q_on_k, q_on_b), (a_on_k, a_on_b) = scores[0], F.pad(scores[1], (0, 0, 1, -1))
    a_from_start = torch.cat([a[..., :1, :], queries[1, 0][..., :-1, :]], -2)
    identity = torch.eye(q.shape[-2], dtype=q.dtype, device=q.device)
    inverse = torch.linalg.solve_triangular(-a_on_b, identity, upper=False, unitriangular=True)
    from_values, from_state, (k_to_end, b_to_end) = inverse @ (a_on_k @ u), inverse @ a_from_start, keys.mT
    transitions = totals.exp() * torch.eye(q.shape[-1], dtype=q.dtype, device=q.device) + b_to_end @ from_state
    states = states_through(transitions, k_to_end @ u + b_to_end @ from_values)
    y: Tensor = q_on_k @ u + q_on_b @ (from_values + from_state @ states) + queries[0, 0] @ states
    return y
