"""DeltaNet (Yang et al., 2024), with negative eigenvalues (Grazzi et al., 2025) and gated (Yang et al., 2025)."""

from typing import Any

from pydantic import PositiveInt
from torch import Tensor, nn

from seqbench_baselines.functional import silu, unit_length
from seqbench_baselines.mixers.gla import LA
from seqbench_baselines.mixers.mamba2 import HeadGate
from seqbench_baselines.operators.base import widened
from seqbench_baselines.operators.delta import DeltaRule


class DeltaNet(LA):
    """The transition is I - β k kᵀ, where q and k are SiLUs scaled to unit length and β = sigmoid(w·x).

    With `negative`, β is doubled, so the eigenvalue 1 - β reaches -1. TSS is `state`, or else d/h.
    """

    def __init__(
        self,
        width: int,
        heads: PositiveInt = 2,
        state: PositiveInt | None = None,
        norm: bool = True,
        negative: bool = False,
    ) -> None:
        super().__init__(width, heads, rope=False, state=state, norm=norm)
        self.negative, self.to_beta = negative, nn.Linear(width, heads, bias=False)

    def features(self, x: Tensor, start: int) -> Tensor:
        return unit_length(silu(widened(x)))

    def recurrence(self, x: Tensor, start: int) -> DeltaRule:
        q, k = self.queries_keys(x)
        beta = self.split(widened(self.to_beta(x)).sigmoid())
        return DeltaRule(q * self.key_size**-0.5, k, 2 * beta if self.negative else beta, self.log_decay(x))


class GatedDeltaNet(DeltaNet):
    """The transition is α(I - β k kᵀ), where α is Mamba-2's decay."""

    def __init__(self, width: int, **options: Any) -> None:
        super().__init__(width, **options)
        self.gate = HeadGate(width, self.heads)

    def log_decay(self, x: Tensor) -> Tensor:
        log_decay: Tensor = self.gate(x)[1]
        return log_decay
