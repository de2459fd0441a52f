"""Mamba-3's whole block, in its single-input form (Lahoti et al., 2026)."""

import math
from typing import Literal

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from seqbench_baselines.functional import head_norm, silu, softplus
from seqbench_baselines.mixers.parts import WholeMixer, delta_bias, per_channel
from seqbench_baselines.operators.base import widened
from seqbench_baselines.operators.trapezoid import Trapezoid


class Mamba3(WholeMixer):
    """S ← α R (S + (1-λ)Δ k₋₁u₋₁ᵀ) + λΔ k uᵀ, with α = exp(-AΔ), and then (y + D·u) · SiLU(z).

    The input sets Δ, A and λ for each head. R turns half of the keys, in pairs, by Δ·π·tanh(W x). The heads share q and
    k, which are normed, and each adds its own bias. There is no convolution. A is `activation` of W x: 1 + W x above 0
    and 1 / (1 - W x) below it, or the softplus of the authors' first release.
    TSS is `state`, or else d/4, for each of expand·d channels.
    """

    def __init__(
        self,
        width: int,
        heads: PositiveInt = 8,
        state: PositiveInt | None = None,
        expand: PositiveInt = 2,
        activation: Literal["heavy-tail", "softplus"] = "heavy-tail",
    ) -> None:
        super().__init__(width, heads, expand)
        inner, size = expand * width, state or max(4, width // 4)
        if size < 4:
            raise ValueError(f"state={size} leaves no pair of keys to turn: use state=4 or more")
        self.activation = activation
        self.to_values, self.to_gate = (nn.Linear(width, inner, bias=False) for _ in range(2))
        self.to_queries, self.to_keys = (_Normed(width, size, heads) for _ in range(2))
        self.to_steps, self.to_angles = nn.Linear(width, 3 * heads, bias=False), nn.Linear(width, size // 4, bias=False)
        self.delta_bias, self.skip = nn.Parameter(delta_bias(heads)), nn.Parameter(torch.ones(heads))
        self.to_output = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        u = self.to_values(x)
        delta, rate, share = widened(self.to_steps(x)).mT.contiguous()[..., None].chunk(3, 1)
        delta = softplus(delta + self.delta_bias[:, None, None])
        rate = softplus(rate) if self.activation == "softplus" else _heavy_tail(rate)
        log_decay, now = -rate.clamp_min(1e-4) * delta, share.sigmoid() * delta
        angles = math.pi * widened(self.to_angles(x)).tanh()[:, None] * delta
        scan = Trapezoid(self.to_queries(x), self.to_keys(x), log_decay, angles, now, before=delta - now)
        y = torch.addcmul(self.merge(scan.apply(self.split(u))), per_channel(self.skip, u), u)
        out: Tensor = self.to_output(y * silu(self.to_gate(x)))
        return out


def _heavy_tail(x: Tensor) -> Tensor:
    return torch.where(x < 0, 1 / (1 + x.abs()), 1 + x)


class _Normed(nn.Module):
    no_weight_decay = ("bias",)

    def __init__(self, width: int, size: int, heads: int) -> None:
        super().__init__()
        self.linear = nn.Linear(width, size, bias=False)
        self.gain, self.bias = nn.Parameter(torch.ones(size)), nn.Parameter(torch.ones(heads, 1, size))

    def forward(self, x: Tensor) -> Tensor:
        return (head_norm(self.linear(x)) * self.gain)[:, None] + self.bias
