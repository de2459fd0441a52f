"""Mamba-2's whole block (Dao and Gu, 2024)."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from seqbench_baselines.functional import gated_norm
from seqbench_baselines.mixers.mamba2 import HeadGate
from seqbench_baselines.mixers.parts import Convolved, WholeMixer, at_once, per_channel
from seqbench_baselines.operators.factored import Factored


class Mamba2Block(WholeMixer):
    """`mamba2`'s scan of convolved u, B and C, and then RMSNorm((y + D·u) · SiLU(z)) over all the channels.

    TSS is `state`, or else d/4, for each of expand·d channels.
    """

    def __init__(
        self, width: int, heads: PositiveInt = 8, state: PositiveInt | None = None, expand: PositiveInt = 2
    ) -> None:
        super().__init__(width, heads, expand)
        inner = expand * width
        self.to_values, self.to_gate = Convolved(width, inner, bias=True), nn.Linear(width, inner, bias=False)
        self.to_b_c = Convolved(width, 2 * (state or max(1, width // 4)), bias=True)
        self.decay = HeadGate(width, heads)
        self.skip, self.gain = nn.Parameter(torch.ones(heads)), nn.Parameter(torch.ones(inner))
        self.to_output = nn.Linear(inner, width, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        u, b_c = at_once(x, self.to_values, self.to_b_c)
        b, c = (each.expand(-1, self.heads, -1, -1) for each in b_c[:, None].chunk(2, -1))
        delta, log_decay = self.decay(x)
        y = self.merge(Factored(c, b, delta, log_decay, erases=False).apply(self.split(u)))
        y = gated_norm(y, self.to_gate(x), self.gain, u, per_channel(self.skip, u), eps=1e-5, silu=True, before=True)
        out: Tensor = self.to_output(y)
        return out
