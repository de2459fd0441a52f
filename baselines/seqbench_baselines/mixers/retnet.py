"""RetNet's multi-scale retention (Sun et al., 2023)."""

import torch
from pydantic import PositiveInt
from torch import Tensor, nn

from seqbench_baselines.functional import rotary
from seqbench_baselines.mixers.parts import GatedOutput, WholeMixer
from seqbench_baselines.operators.base import widened
from seqbench_baselines.operators.recurrence import Recurrence


class RetNet(WholeMixer):
    """Linear attention with RoPE, where head h has the fixed decay 1 - 2^(-5-h). A SiLU gates the normed output.

    TSS is d/h, for each of 2d channels. The weights start as in the authors' torchscale.
    """

    def __init__(self, width: int, heads: PositiveInt = 4) -> None:
        super().__init__(width, heads)
        self.to_queries, self.to_keys = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.to_values, self.to_gate = (nn.Linear(width, 2 * width, bias=False) for _ in range(2))
        self.to_output = GatedOutput(heads, 2 * width // heads, width)
        for linear in (self.to_queries, self.to_keys, self.to_values, self.to_gate):
            nn.init.xavier_uniform_(linear.weight, gain=2**-2.5)
        nn.init.xavier_uniform_(self.to_output.linear.weight, gain=2**-1)

    def forward(self, x: Tensor) -> Tensor:
        q, k = (rotary(self.split(to(x))) for to in (self.to_queries, self.to_keys))
        heads = torch.arange(self.heads, dtype=widened(x).dtype, device=x.device)[:, None, None]
        scan = Recurrence(q * q.shape[-1] ** -0.5, k, torch.log1p(-(2 ** (-5 - heads))))
        out: Tensor = self.to_output(scan.apply(self.split(self.to_values(x))), self.to_gate(x))
        return out
