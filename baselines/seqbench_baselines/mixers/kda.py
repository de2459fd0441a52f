"""Kimi Delta Attention (Kimi Team, 2025)."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from seqbench_baselines.functional import softplus_decay
from seqbench_baselines.mixers.parts import Convolved, GatedOutput, WholeMixer, at_once, delta_bias, per_channel
from seqbench_baselines.operators.base import widened
from seqbench_baselines.operators.factored import Factored


class KDA(WholeMixer):
    """S ← (I - β k kᵀ) diag(α) S + β k vᵀ, where log α = -A·softplus(W2 W1 x + b) for each key.

    q, k and v are convolved, and a sigmoid of low rank gates the normed output. TSS is d/h.
    """

    def __init__(self, width: int, heads: PositiveInt = 2) -> None:
        super().__init__(width, heads)
        size = width // heads
        self.to_queries, self.to_keys, self.to_values = (Convolved(width, width) for _ in range(3))
        self.to_delta, self.to_gate = (
            nn.Sequential(nn.Linear(width, size, bias=False), nn.Linear(size, width)) for _ in range(2)
        )
        self.to_delta[1].bias = nn.Parameter(delta_bias(width))
        self.log_rates = nn.Parameter(torch.empty(heads).uniform_(1, 16).log())
        self.to_beta = nn.Linear(width, heads, bias=False)
        self.to_output = GatedOutput(heads, size, width, silu=False)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = map(self.split, at_once(x, self.to_queries, self.to_keys, self.to_values))
        log_decay = self.split(softplus_decay(widened(self.to_delta(x)), None, per_channel(self.log_rates, x)))
        beta = self.split(widened(self.to_beta(x)).sigmoid())
        rule = Factored(q, k, beta, log_decay, erases=True, scale=q.shape[-1] ** -0.5)
        out: Tensor = self.to_output(rule.apply(v), self.to_gate(x))
        return out
