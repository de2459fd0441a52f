"""S6's operator: a recurrence for each channel, kept in factors so that no [channels, length, n] tensor is needed."""

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqbench_baselines.kernels.fused import fused, is_functional, serves
from seqbench_baselines.kernels.selective import SELECTIVE_SCAN
from seqbench_baselines.operators.base import Operator, exact, widened
from seqbench_baselines.operators.recurrence import Recurrence
from seqbench_baselines.operators.scan import states_before

_SLAB = 2**27  # Numbers of state made at once. Each slab costs some hundred launches, and about 6 GB while it lasts.


class Selective(Operator):
    """The Recurrence with q = c, k = Δ·b and log_decay = -rates·Δ, where every channel is a head.

    `delta` is [batch, length, channels], `rates` is [channels, n], and `b` and `c` are [batch, length, n].
    A `gain`, shaped like `delta`, takes Δ's place in k.
    """

    path = compiled_path = "pairwise-scan"

    def __init__(self, delta: Tensor, rates: Tensor, b: Tensor, c: Tensor, gain: Tensor | None = None) -> None:
        self.delta, self.rates, self.b, self.c = (widened(tensor) for tensor in (delta, rates, b, c))
        self.gain = self.delta if gain is None else widened(gain)
        self.batch, self.length, self.heads = delta.shape
        self.order = rates.shape[1]
        keys = self.batch, self.length, self.order
        if len(rates) != self.heads or self.gain.shape != delta.shape or not b.shape == c.shape == keys:
            shapes = [list(x.shape) for x in (delta, rates, b, c, self.gain)]
            raise ValueError(f"delta, rates, b, c and gain do not fit: {shapes}")

    def expanded(self) -> Recurrence:
        delta = self.delta.mT[..., None]  # [batch, channels, length, 1]
        k = self.gain.mT[..., None] * self.b[:, None]
        return Recurrence(self.c[:, None].expand_as(k), k, -self.rates[:, None] * delta)

    def _step(self, value: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return self.expanded().step(value, state)

    def head(self, sample: int, head: int) -> Recurrence:
        factors = (self.delta[sample, :, head, None], self.b[sample], self.c[sample], self.gain[sample, :, head, None])
        delta, b, c, gain = (exact(factor)[None] for factor in factors)
        return Selective(delta, exact(self.rates[head, None]), b, c, gain).expanded()

    def eigenvalues(self) -> Tensor:
        return self.expanded().eigenvalues()

    def _apply(self, values: Tensor) -> Tensor:
        if values.shape != (self.batch, self.heads, self.length, 1):
            return self.expanded()._apply(values)
        driven = self.gain * values[..., 0].mT  # [batch, length, channels]
        self.path = "numba-scan" if serves(driven) else "pairwise-scan"
        return _scan(self.delta, self.rates.T, self.b, self.c, driven).mT[..., None]

    def _reference(self, values: Tensor) -> Tensor:
        return self.expanded()._reference(values)

    def _entries(self, rows: range, columns: range) -> Tensor:
        return self.expanded()._entries(rows, columns)


@fused(SELECTIVE_SCAN)
def _scan(delta: Tensor, rates: Tensor, b: Tensor, c: Tensor, u: Tensor) -> Tensor:
    """`rates` is [n, channels] here. The states are made for a slab of channels at a time, and again backwards."""
    if is_functional():
        return _slab(delta, rates, u, b, c)
    channels = max(1, _SLAB // b.numel())
    slabs = zip(*(tensor.split(channels, -1) for tensor in (delta, rates, u)), strict=True)
    return torch.cat([checkpoint(_slab, *s, b, c, use_reentrant=False, preserve_rng_state=False) for s in slabs], -1)


def _slab(delta: Tensor, rates: Tensor, u: Tensor, b: Tensor, c: Tensor) -> Tensor:
    log_decay, updates = -rates.T * delta[..., None], u[..., None] * b[:, :, None]
    states = torch.addcmul(updates, log_decay.exp(), states_before(log_decay, updates))
    return (states * c[:, :, None]).sum(-1)
