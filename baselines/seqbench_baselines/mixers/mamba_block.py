"""Mamba's whole block (Gu and Dao, 2023)."""

import math

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from seqbench_baselines.functional import silu, softplus
from seqbench_baselines.mixers.parts import Convolved, WholeMixer, delta_bias
from seqbench_baselines.operators.base import widened
from seqbench_baselines.operators.selective import Selective


class MambaBlock(WholeMixer):
    """u is the input, widened and convolved. S6 scans it with a Δ, B and C made from u; then (y + D·u) · SiLU(z).

    TSS is `state`, for each of expand·d channels.
    """

    no_weight_decay = ("log_rates",)

    def __init__(self, width: int, state: PositiveInt = 16, expand: PositiveInt = 2) -> None:
        inner, rank = expand * width, math.ceil(width / 16)
        super().__init__(width, inner, expand)
        self.to_values: nn.Module = Convolved(width, inner, bias=True)
        self.to_gate = nn.Linear(width, inner, bias=False)
        self.sizes = [rank, state, state]
        self.to_features, self.to_delta = nn.Linear(inner, sum(self.sizes), bias=False), nn.Linear(rank, inner)
        self.to_delta.bias = nn.Parameter(delta_bias(inner))
        self.log_rates = nn.Parameter(torch.arange(1.0, state + 1).log().repeat(inner, 1))
        self.skip = nn.Parameter(torch.ones(inner))
        self.to_output = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        u = self.to_values(x)
        low_rank, b, c = self.to_features(u).split(self.sizes, -1)
        scan = Selective(softplus(widened(self.to_delta(low_rank))), self.log_rates.exp(), b, c)
        y = torch.addcmul(self.merge(scan.apply(self.split(u))), self.skip, u)
        out: Tensor = self.to_output(y * silu(self.to_gate(x)))
        return out


class MambaNoConv(MambaBlock):
    """The block as the ESS paper (Parnichkun et al., 2025) runs it: u is the input, widened but not convolved."""

    def __init__(self, width: int, state: PositiveInt = 16, expand: PositiveInt = 2) -> None:
        super().__init__(width, state, expand)
        self.to_values = nn.Sequential(nn.Linear(width, expand * width, bias=False), nn.SiLU())
