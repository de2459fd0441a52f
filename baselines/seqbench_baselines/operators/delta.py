"""The delta rule: a recurrence that erases what its state held for a key before it writes the new value."""

import torch
from torch import Tensor

from seqbench_baselines.operators.base import StateSpace, by_step, cut, full_precision, one_head, widened
from seqbench_baselines.operators.recurrence import Recurrence
from seqbench_baselines.operators.scan import chunks, head_decays, states_through

_CHUNK = 32


class DeltaRule(Recurrence):
    """S_i = α_i (I - β_i k_i k_iᵀ) S_(i-1) + β_i k_i u_iᵀ and y_i = S_iᵀ q_i, with α = exp(log_decay).

    q and k are [batch, heads, length, n]; `beta` and `log_decay` broadcast to [batch, heads, length, 1]. For keys of
    unit length the transition has the eigenvalue α(1 - β), which is stable for β in 0..2, and negative past 1.
    """

    kind = "delta-rule"

    def __init__(self, q: Tensor, k: Tensor, beta: Tensor, log_decay: Tensor | None = None) -> None:
        super().__init__(q, k)
        self.beta = by_step("beta", beta, shape := (*q.shape[:3], 1))
        self.log_decay = None if log_decay is None else by_step("log_decay", log_decay, shape)

    def head(self, sample: int, head: int) -> "DeltaRule":
        plain = super().head(sample, head)
        return DeltaRule(plain.q, plain.k, one_head(self.beta, sample, head), plain.log_decay)

    def state_space(self) -> StateSpace:
        q, k, decay, _ = super().state_space()
        written = self.beta[0, 0] * k
        return StateSpace(q, written, decay, rank_one=(-decay * written, k))

    def eigenvalues(self) -> Tensor:
        decays = super().eigenvalues()
        along_key = decays[..., :1] * (1 - self.beta * self.k.square().sum(-1, keepdim=True))
        return torch.cat([along_key, decays[..., 1:]], -1)

    def _terms(self) -> tuple[None, None, Tensor]:
        return None, None, self.beta

    @staticmethod
    def _chunked(q: Tensor, k: Tensor, u: Tensor, log_decay: Tensor | None, *terms: Tensor | None) -> Tensor:
        length, factors = q.shape[2], (u, q, k, terms[2], log_decay)
        with full_precision(u.device):
            y = _scan(*(chunks(x, min(_CHUNK, length)) for x in factors if x is not None))
        return y.flatten(-3, -2)[..., :length, :]

    def _entries(self, rows: range, columns: range) -> Tensor:
        steps = range(max(rows.stop, columns.stop))
        q, k, log_decay, _, _, beta = self._features(widened(self.q).dtype)
        scores, writes = _chunk_matrices(*(cut(x, steps) for x in (q, k, beta, log_decay) if x is not None))[:2]
        return cut(scores, rows) @ writes[..., columns.start : columns.stop]


def _chunk_matrices(q: Tensor, k: Tensor, beta: Tensor, log_decay: Tensor | None = None) -> tuple[Tensor, ...]:
    """With D the decays between steps: the scores QKᵀ ⊙ D, the matrix W that turns values into what is really
    written, (I + β·KKᵀ ⊙ D below the diagonal)⁻¹ β, and D itself. The chunk's T is scores · W.
    """
    identity = torch.eye(q.shape[-2], dtype=q.dtype, device=q.device)
    decays = torch.ones_like(identity).tril() if log_decay is None else head_decays(log_decay)
    overlaps = (beta * k) @ k.mT * decays
    writes = torch.linalg.solve_triangular(overlaps, identity * beta, upper=False, unitriangular=True)
    return q @ k.mT * decays, writes, decays


def _scan(values: Tensor, q: Tensor, k: Tensor, beta: Tensor, log_decay: Tensor | None = None) -> Tensor:
    """All are [..., chunks, chunk, features]. Only the state passes from one chunk to the next."""
    scores, writes, decays = _chunk_matrices(q, k, beta, log_decay)
    written = writes @ values
    if values.shape[-3] == 1:
        return scores @ written
    from_start = torch.ones_like(beta) if log_decay is None else log_decay.cumsum(-2).exp()
    erased, to_end = writes @ (from_start * k), k.mT * decays[..., -1:, :]
    identity = torch.eye(k.shape[-1], dtype=k.dtype, device=k.device)
    states = states_through(from_start[..., -1:, :] * identity - to_end @ erased, to_end @ written)
    return scores @ (written - erased @ states) + (from_start * q) @ states
