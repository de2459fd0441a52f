"""The operator of Mamba-3: a recurrence whose state turns, and which writes each value over two steps."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqbench_baselines.operators.base import (
    Operator,
    StateSpace,
    by_step,
    common_shape,
    full_precision,
    lags,
    one_head,
    widened,
)
from seqbench_baselines.operators.recurrence import Recurrence

Carried = tuple[Tensor, Tensor, Tensor]
"""S, and the last key and value."""


class Trapezoid(Operator):
    """S_i = α_i R(-θ_i) (S_(i-1) + before_i k_(i-1) u_(i-1)ᵀ) + now_i k_i u_iᵀ and y_i = S_iᵀ q_i.

    q and k are [batch, heads, length, n]. `log_decay`, `now` and `before` broadcast to one number for each head and
    step, and `angles` to m ≤ n/2 of them, its last size: R turns each pair (j, m + j) of keys.
    """

    def __init__(self, q: Tensor, k: Tensor, log_decay: Tensor, angles: Tensor, now: Tensor, before: Tensor) -> None:
        self.batch, self.heads, self.length, self.order = common_shape(q=q, k=k)
        self.q, self.k = widened(q), widened(k)
        self.log_decay, self.now, self.before = (
            widened(by_step(name, x, (*q.shape[:3], 1)))
            for name, x in (("log_decay", log_decay), ("now", now), ("before", before))
        )
        self.angles = widened(by_step("angles", angles, (*q.shape[:3], min(angles.shape[-1], q.shape[3] // 2))))
        self.path = "chunked-scan"

    def _step(self, value: Tensor, state: Carried | None) -> tuple[Tensor, Carried]:
        return self._step_at(self.length - 1, value, state)

    def head(self, sample: int, head: int) -> "Trapezoid":
        return Trapezoid(*(one_head(tensor, sample, head) for tensor in self._features()))

    def state_space(self) -> StateSpace:
        """This recurrence gives all of T but its diagonal, which no state carries."""
        return self._past().state_space()

    def eigenvalues(self) -> Tensor:
        turns = F.pad(torch.cat([self.angles, -self.angles], -1), (0, self.q.shape[3] - 2 * self.angles.shape[3]))
        return torch.complex(self.log_decay.expand_as(self.q), turns).exp()

    def _features(self) -> tuple[Tensor, ...]:
        return self.q, self.k, self.log_decay, self.angles, self.now, self.before

    def _past(self) -> Recurrence:
        """T below the diagonal, where both writes have happened. Turning q and k by the angles so far turns S."""
        total = self.angles.cumsum(2)
        cos, sin = total.cos(), total.sin()
        weights = self.now + F.pad(self.before, (0, 0, -1, 1))
        return Recurrence(_turned(self.q, cos, sin), _turned(self.k * weights, cos, sin), self.log_decay)

    def _diagonal(self) -> Tensor:
        return (self.q * self.k).sum(-1, keepdim=True) * self.now

    def _apply(self, values: Tensor) -> Tensor:
        """Each query reads the state of the step before. Subtracting the write that is yet to come would leak."""
        past = self._past()
        early = Recurrence(F.pad(past.q * self.log_decay.exp(), (0, 0, -1, 1)), past.k, self.log_decay)
        y = F.pad(early._apply(values), (0, 0, 1, -1))
        self.path, self.compiled_path = early.path, early.compiled_path
        return torch.addcmul(y, self._diagonal(), values)

    def _step_at(self, i: int, value: Tensor, state: Carried | None) -> tuple[Tensor, Carried]:
        q, k, log_decay, angles, now, before = (x[:, :, i : i + 1] for x in self._features())
        u = widened(value)
        memory = now * k.mT * u
        if state is not None:
            old, last_k, last_u = state
            memory = (
                memory + log_decay.exp() * _turned(old.mT + before * last_u.mT * last_k, angles.cos(), -angles.sin()).mT
            )
        with full_precision(u.device):
            return (q.to(memory.dtype) @ memory).to(value.dtype), (memory, k, u)

    def _reference(self, values: Tensor) -> Tensor:
        state, outputs = None, []
        for i, value in enumerate(values.split(1, 2)):
            y, state = self._step_at(i, value, state)
            outputs.append(y)
        return torch.cat(outputs, 2)

    def _entries(self, rows: range, columns: range) -> Tensor:
        diagonal = self._diagonal()[:, :, rows.start : rows.stop]
        return torch.where(lags(rows, columns, diagonal.device) == 0, diagonal, self._past()._entries(rows, columns))


def _turned(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    pairs = cos.shape[-1]
    low, high, rest = x.split([pairs, pairs, x.shape[-1] - 2 * pairs], -1)
    return torch.cat([low * cos - high * sin, high * cos + low * sin, rest], -1)
