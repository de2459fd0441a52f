"""The scan of Mamba-2 (Dao and Gu, 2024), without its block."""

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from seqbench_baselines.functional import softplus_decay
from seqbench_baselines.kernels.fused import is_stock
from seqbench_baselines.mixers.gla import LA
from seqbench_baselines.mixers.parts import delta_bias
from seqbench_baselines.operators.base import widened
from seqbench_baselines.operators.recurrence import Recurrence


class HeadGate(nn.Module):
    """For each head, Δ = softplus(w·x + b) and the log-decay -AΔ. A starts below 16, and Δ in [0.001, 0.1]."""

    def __init__(self, width: int, heads: int, least_rate: float = 1) -> None:
        super().__init__()
        self.to_delta = nn.Linear(width, heads)
        self.log_rates = nn.Parameter(torch.empty(heads).uniform_(least_rate, 16).log())
        self.to_delta.bias = nn.Parameter(delta_bias(heads))

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor]:
        delta = F.softplus(widened(self.to_delta(x)).mT.contiguous()).unsqueeze(3)  # [batch, heads, length, 1]
        return delta, -self.log_rates.exp().view(-1, 1, 1) * delta

    def log_decay(self, x: Tensor) -> Tensor:
        """Without Δ, it takes one kernel."""
        linear = self.to_delta
        if not (is_stock(self, HeadGate) and is_stock(linear, nn.Linear)):
            log_decay: Tensor = self(x)[1]
            return log_decay
        return softplus_decay(widened(F.linear(x, linear.weight)), linear.bias, self.log_rates).mT[..., None]


class Mamba2(LA):
    """T[i,j] = C[i]·B[j] · Δ[j] · exp(-A(Δ[j+1] + … + Δ[i])), with one A and one Δ for each head.

    The heads share B and C. TSS is their size n: `state` if that is given, and otherwise d/h.
    """

    def __init__(self, width: int, heads: PositiveInt = 2, state: PositiveInt | None = None, norm: bool = True) -> None:
        super().__init__(width, heads, rope=False, state=state, norm=norm)
        self.to_queries, self.to_keys = (nn.Linear(width, self.key_size, bias=False) for _ in range(2))
        self.gate = HeadGate(width, heads)

    def recurrence(self, x: Tensor, start: int) -> Recurrence:
        delta, log_decay = self.gate(x)
        k = delta * self.to_keys(x)[:, None]
        return Recurrence(self.to_queries(x)[:, None].expand_as(k), k, log_decay)
