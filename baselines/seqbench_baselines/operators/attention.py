"""Causal softmax attention, over everything or within a window."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqbench_baselines.operators.base import Operator, common_shape, cut, lags, one_head, widened


class Attention(Operator):
    """T[i,j] = softmax over j ≤ i of q[i]·k[j] / sqrt(n), with q and k [batch, heads, length, n].

    With a `window`, a position sees itself and that many before it.
    """

    path = "sdpa"

    def __init__(self, q: Tensor, k: Tensor, window: int | None = None) -> None:
        if window is not None and window < 1:
            raise ValueError(f"window={window} must be at least 1")
        self.q, self.k, self.reach = q, k, window
        self.batch, self.heads, self.length = common_shape(q=q, k=k)[:3]

    def _step(self, value: Tensor, state: tuple[Tensor, Tensor] | None) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """The state is the keys and the values within reach."""
        q, k = (tensor[:, :, -1:].to(value.dtype) for tensor in (self.q, self.k))
        if state is not None:
            k, value = torch.cat([state[0], k], -2), torch.cat([state[1], value], -2)
        shared = (*value.shape[:2], -1, -1)
        y = F.scaled_dot_product_attention(q.expand(shared), k.expand(shared), value)
        kept = slice(-self.reach if self.reach else 0, None)
        return y, (k[..., kept, :], value[..., kept, :])

    def head(self, sample: int, head: int) -> "Attention":
        return Attention(one_head(self.q, sample, head), one_head(self.k, sample, head), self.reach)

    def _visible(self, rows: range, columns: range) -> Tensor:
        lag = lags(rows, columns, self.q.device)
        return (lag >= 0) & (lag <= (self.reach or self.length))

    def _apply(self, values: Tensor) -> Tensor:
        q, k = (tensor.to(values.dtype).expand(*values.shape[:3], -1) for tensor in (self.q, self.k))
        if self.reach is None or self.reach >= self.length - 1:
            return F.scaled_dot_product_attention(q, k, values, is_causal=True)
        # A block of queries needs only its own keys and the block before, so the cost is linear in length.
        size = max(self.reach, 32)
        first = range(min(size, self.length))
        y = F.scaled_dot_product_attention(
            cut(q, first), cut(k, first), cut(values, first), self._visible(first, first)
        )
        if self.length <= size:
            return y
        padding = (0, 0, 0, -self.length % size)
        q, k, v = (F.pad(tensor, padding).flatten(0, 1).unflatten(1, (-1, size)) for tensor in (q, k, values))
        k, v = (torch.cat([tensor[:, :-1], tensor[:, 1:]], -2) for tensor in (k, v))
        rest = F.scaled_dot_product_attention(q[:, 1:], k, v, self._visible(range(size, 2 * size), range(2 * size)))
        return torch.cat([y, rest.flatten(1, 2).unflatten(0, y.shape[:2])], -2)[..., : self.length, :]

    def _entries(self, rows: range, columns: range) -> Tensor:
        # The softmax runs over all that the rows see, wanted or not.
        first = min(columns.start, max(0, rows.start - (self.reach or self.length)))
        seen = range(first, max(rows.stop, columns.stop))
        scores = widened(cut(self.q, rows)) @ widened(cut(self.k, seen)).mT * self.q.shape[-1] ** -0.5
        weights: Tensor = scores.masked_fill(~self._visible(rows, seen), -torch.inf).softmax(-1)
        return weights[..., columns.start - first : columns.stop - first]
