"""Operators given as matrices: whole, in two low-rank factors, or the identity."""

import torch
from torch import Tensor

from seqbench_baselines.operators.base import Operator, common_shape, cut, lags, one_head


class Dense(Operator):
    """T as given: [length, length], [heads, length, length] or [batch, heads, length, length].

    With `channels=d`, T also mixes channels. It is then (d·length)×(d·length), time-major.
    `state_size` is the TSS of the layer that T came from; by default that of storing every input.
    """

    def __init__(self, matrix: Tensor, channels: int = 1, state_size: int | None = None) -> None:
        matrix = torch.as_tensor(matrix)
        if not 2 <= matrix.ndim <= 4 or matrix.shape[-1] != matrix.shape[-2] or not matrix.numel():
            raise ValueError(f"T must be square, with at most two axes before it, not {list(matrix.shape)}")
        if channels < 1 or matrix.shape[-1] % channels:
            raise ValueError(f"channels={channels} must divide the size of T, {matrix.shape[-1]}")
        if matrix.is_complex():
            raise ValueError("T must be real")
        self.entries, self.stride = matrix[(None,) * (4 - matrix.ndim)], channels
        self.batch, self.heads = self.entries.shape[:2]
        self.length, self.stated_size = matrix.shape[-1] // channels, state_size

    def state_size(self, i: int) -> int:
        return super().state_size(i) if self.stated_size is None else self.stated_size * self.stride

    def head(self, sample: int, head: int) -> "Dense":
        return Dense(one_head(self.entries, sample, head), self.stride, self.stated_size)

    def _apply(self, values: Tensor) -> Tensor:
        if self.stride == 1:
            return self.entries.to(values.dtype) @ values
        if values.shape[3] != self.stride:
            raise ValueError(f"T mixes {self.stride} channels, and the values have {values.shape[3]}")
        return (self.entries.to(values.dtype) @ values.flatten(2)[..., None]).view(values.shape)

    _reference = _apply

    def _entries(self, rows: range, columns: range) -> Tensor:
        d = self.stride
        return self.entries[..., d * rows.start : d * rows.stop, d * columns.start : d * columns.stop]


class LowRank(Operator):
    """T = left · rightᵀ, with both [batch, heads, length, rank]. It sees the whole sequence."""

    causal = False

    def __init__(self, left: Tensor, right: Tensor) -> None:
        self.left, self.right = left, right
        self.batch, self.heads, self.length = common_shape(left=left, right=right)[:3]

    def head(self, sample: int, head: int) -> "LowRank":
        return LowRank(one_head(self.left, sample, head), one_head(self.right, sample, head))

    def _apply(self, values: Tensor) -> Tensor:
        return self.left.to(values.dtype) @ (self.right.to(values.dtype).mT @ values)

    def _entries(self, rows: range, columns: range) -> Tensor:
        return cut(self.left, rows) @ cut(self.right, columns).mT


class Identity(Operator):
    """T = I: nothing is mixed and nothing is remembered."""

    path = "identity"
    reach = 0

    def __init__(self, length: int, dtype: torch.dtype, device: torch.device) -> None:
        self.batch, self.heads, self.length = 1, 1, length
        self.dtype, self.device = dtype, device

    def _step(self, value: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        return value, value[..., :0, :]

    def head(self, sample: int, head: int) -> "Identity":
        return Identity(self.length, torch.float64, torch.device("cpu"))

    def _apply(self, values: Tensor) -> Tensor:
        return values

    def _entries(self, rows: range, columns: range) -> Tensor:
        return (lags(rows, columns, self.device) == 0).to(self.dtype)[None, None]
