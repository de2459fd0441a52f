"""Gated DeltaNet's whole layer (Yang et al., 2025)."""

from pydantic import PositiveInt
from torch import Tensor, nn

from seqbench_baselines.mixers.mamba2 import HeadGate
from seqbench_baselines.mixers.parts import Convolved, GatedOutput, WholeMixer, at_once
from seqbench_baselines.operators.base import widened
from seqbench_baselines.operators.factored import Factored


class GatedDeltaNetBlock(WholeMixer):
    """The transition is α(I - β k kᵀ). q, k and v are convolved, and a SiLU gates the normed output.

    With `negative`, β is doubled. TSS is `state`, or else d/h.
    """

    def __init__(
        self, width: int, heads: PositiveInt = 2, state: PositiveInt | None = None, negative: bool = False
    ) -> None:
        super().__init__(width, heads)
        keys, self.negative = heads * state if state else width, negative
        self.to_queries, self.to_keys, self.to_values = (Convolved(width, size) for size in (keys, keys, width))
        self.to_beta, self.decay = nn.Linear(width, heads, bias=False), HeadGate(width, heads, least_rate=0)
        self.to_gate, self.to_output = nn.Linear(width, width, bias=False), GatedOutput(heads, width // heads, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = map(self.split, at_once(x, self.to_queries, self.to_keys, self.to_values))
        beta, log_decay = self.split(widened(self.to_beta(x)).sigmoid()), self.decay.log_decay(x)
        rule = Factored(q, k, 2 * beta if self.negative else beta, log_decay, erases=True, scale=q.shape[-1] ** -0.5)
        out: Tensor = self.to_output(rule.apply(v), self.to_gate(x))
        return out
