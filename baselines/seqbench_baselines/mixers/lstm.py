"""The LSTM (Hochreiter and Schmidhuber, 1997), as torch has it."""

from typing import Self

from torch import Tensor, nn

from seqbench_baselines.operators.base import full_precision

Cells = tuple[Tensor, Tensor]


class LSTM(nn.Module):
    """It is not linear in any values, so it has no operator, TSS or ESS. Its state is 2d numbers."""

    causal = True

    def __init__(self, width: int) -> None:
        super().__init__()
        self.lstm = nn.LSTM(width, width, batch_first=True)

    def train(self, mode: bool = True) -> Self:
        """torch's LSTM stays in training mode, as cuDNN's has no backward pass in the other. It has no dropout."""
        self.training = mode
        return self

    def forward(self, x: Tensor) -> Tensor:
        return self._run(x, None)[0]

    def step(self, x: Tensor, state: Cells | None = None) -> tuple[Tensor, Cells]:
        y, after = self._run(x[:, None], state)
        return y[:, 0], after

    def _run(self, x: Tensor, state: Cells | None) -> tuple[Tensor, Cells]:
        with full_precision(x.device):  # Under autocast, torch's kernel fails on a CPU that lacks the narrow type.
            y, after = self.lstm(x.to(next(self.parameters()).dtype), state)
        return y, after
