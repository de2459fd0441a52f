"""The operator of linear attention, GLA and their kin."""

from typing import Any

import torch
from torch import Tensor

from seqbench_baselines.backends import chosen
from seqbench_baselines.kernels.fused import serves
from seqbench_baselines.kernels.scan import SCAN
from seqbench_baselines.operators import fla
from seqbench_baselines.operators.base import (
    Operator,
    StateSpace,
    by_step,
    common_shape,
    cut,
    full_precision,
    one_head,
    widened,
)
from seqbench_baselines.operators.scan import chunked_scan, decayed_scores


class Recurrence(Operator):
    """T[i,j] = Σ_n q[i,n] · exp(log_decay[j+1,n] + … + log_decay[i,n]) · k[j,n], for j ≤ i.

    q and k are [batch, heads, length, n]. `log_decay` broadcasts to that shape, may be -inf, which
    wipes the state, and may be None for no decay. Nothing is scaled: fold any factor into q.
    """

    kind = "scan"
    """What its paths are named after."""

    def __init__(self, q: Tensor, k: Tensor, log_decay: Tensor | None = None) -> None:
        self.batch, self.heads, self.length, self.order = common_shape(q=q, k=k)
        self.q, self.k = q, k
        self.log_decay = None if log_decay is None else by_step("log_decay", log_decay, q.shape)
        self.path = f"chunked-{self.kind}"

    def _step(self, value: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The state is [batch, heads, n, channels]."""
        u = widened(value)
        q, k, log_decay, *terms = (x if x is None else x[:, :, -1:] for x in self._features(u.dtype))
        with full_precision(u.device):
            y, state = _next(state, q, k, u, log_decay, *terms)
        return y.to(value.dtype), state

    def head(self, sample: int, head: int) -> "Recurrence":
        log_decay = None if self.log_decay is None else one_head(self.log_decay, sample, head)
        return Recurrence(one_head(self.q, sample, head), one_head(self.k, sample, head), log_decay)

    def state_space(self) -> StateSpace:
        return StateSpace(self.q[0, 0], self.k[0, 0], Recurrence.eigenvalues(self)[0, 0])

    def eigenvalues(self) -> Tensor:
        return torch.ones_like(self.q) if self.log_decay is None else self.log_decay.exp().expand_as(self.q)

    def _terms(self) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
        """The a, b and beta that a subclass adds."""
        return None, None, None

    def _features(self, dtype: torch.dtype) -> list[Any]:
        return [
            x if x is None or x.dtype is dtype else x.to(dtype)
            for x in (self.q, self.k, self.log_decay, *self._terms())
        ]

    @staticmethod
    def _chunked(q: Tensor, k: Tensor, u: Tensor, log_decay: Tensor | None, *terms: Tensor | None) -> Tensor:
        return chunked_scan(q, k, log_decay, u)

    def _apply(self, values: Tensor) -> Tensor:
        y: Tensor
        if fla.wanted(values) and (
            found := fla.scan(self._chunked, self.q, self.k, values, self.log_decay, *self._terms())
        ):
            name, y = found
            self.path = self.compiled_path = f"fla.{name}"
            return y
        self.path = self.compiled_path = f"chunked-{self.kind}"
        u = widened(values)
        q, k, *rest = features = self._features(u.dtype)
        if not (kernel_pays(self.kind, q, u, self.log_decay) and serves(u, *features)):
            return self._chunked(q, k, u, *rest)
        self.path, full = f"fused-{self.kind}", u.shape[:3]
        q, k, *rest = [x if x is None or x.shape[:3] == full else x.expand(*full, -1) for x in features]
        return SCAN.apply(self._chunked, q, k, u, *rest)

    def _reference(self, values: Tensor) -> Tensor:
        u, state, outputs = widened(values), None, []
        q, k, *rest = self._features(u.dtype)
        steps = ([None] * self.length if x is None else x.split(1, 2) for x in (q, k, u, *rest))
        with full_precision(u.device):
            for features in zip(*steps, strict=True):
                y, state = _next(state, *features)
                outputs.append(y)
        return torch.cat(outputs, 2)

    def _entries(self, rows: range, columns: range) -> Tensor:
        q, k, log_decay = self._features(torch.promote_types(self.q.dtype, torch.float32))[:3]
        steps = range(max(rows.stop, columns.stop))
        scores = decayed_scores(cut(q, steps), cut(k, steps), None if log_decay is None else cut(log_decay, steps))
        return scores[..., rows.start : rows.stop, columns.start : columns.stop]


def kernel_pays(kind: str, q: Tensor, u: Tensor, log_decay: Tensor | None) -> bool:
    """Whether the CPU's kernel is asked for, or beats the chunked scan, whose matrix products win for large heads."""
    (_, _, length, n), channels = q.shape, u.shape[3]
    by_key = log_decay is not None and log_decay.shape[3] > 1
    largest = 256 if kind != "scan" else (64 if by_key else 32) * (2 if length > 128 else 1)
    return 2 * n * channels / (n + channels) <= largest or chosen() == "fused"  # The harmonic mean of the sides.


def _next(state: Tensor | None, *features: Any) -> tuple[Tensor, Tensor]:
    """The definition of all three recurrences, on features of length 1."""
    q, k, u, log_decay, a, b, beta = features
    new = k.mT * (u if beta is None else beta * u)
    if state is not None:
        decayed = state if log_decay is None else log_decay.mT.exp() * state
        new = new + decayed
        if beta is not None:
            new = new - beta * k.mT * (k @ decayed)
        if a is not None:
            new = new + b.mT * (a @ state)
    return q @ new, new
