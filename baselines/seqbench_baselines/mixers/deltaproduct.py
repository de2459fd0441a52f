"""Gated DeltaProduct (Siems et al., 2025)."""

from pydantic import PositiveInt
from torch import Tensor, nn

from seqbench_baselines.functional import unit_length
from seqbench_baselines.mixers.mamba2 import HeadGate
from seqbench_baselines.mixers.parts import Convolved, GatedOutput, WholeMixer
from seqbench_baselines.operators.base import widened
from seqbench_baselines.operators.delta_steps import DeltaSteps


class DeltaProduct(WholeMixer):
    """Gated DeltaNet's layer, where a token decays the state once and then takes `reflections` delta steps.

    Each has its own key, value and β in 0..2. A head's state has d/h rows, which the steps' values share.
    """

    def __init__(self, width: int, heads: PositiveInt = 2, reflections: PositiveInt = 2) -> None:
        super().__init__(width, heads)
        self.reflections, self.to_queries = reflections, Convolved(width, width)
        self.to_keys, self.to_values = (Convolved(width, reflections * width) for _ in range(2))
        self.to_beta = nn.Linear(width, reflections * heads, bias=False)
        self.decay = HeadGate(width, heads, least_rate=0)
        self.to_gate, self.to_output = nn.Linear(width, width, bias=False), GatedOutput(heads, width // heads, width)

    def forward(self, x: Tensor) -> Tensor:
        def by_step(features: Tensor) -> Tensor:
            return self.split(features.reshape(len(x), x.shape[1] * self.reflections, -1))

        q, k = (unit_length(each, eps=1e-6) for each in (self.split(self.to_queries(x)), by_step(self.to_keys(x))))
        beta = by_step(2 * widened(self.to_beta(x)).sigmoid())
        steps = DeltaSteps.of(q * q.shape[-1] ** -0.5, k, beta, self.decay(x)[1])
        y = steps.apply(self.split(self.to_values(x)))[..., -q.shape[-1] :]
        out: Tensor = self.to_output(y, self.to_gate(x))
        return out
