"""GLA's whole layer (Yang et al., 2024)."""

from pydantic import PositiveInt
from torch import Tensor, nn

from seqbench_baselines.functional import log_sigmoid
from seqbench_baselines.mixers.parts import GatedOutput, WholeMixer
from seqbench_baselines.operators.base import widened
from seqbench_baselines.operators.recurrence import Recurrence


class GLABlock(WholeMixer):
    """The decay is sigmoid(W2 W1 x + b)^(1/16), with W1 of rank 16. There is no RoPE, and a SiLU gates the output.

    TSS is the size of a key: `state`, or else d/2h.
    """

    def __init__(self, width: int, heads: PositiveInt = 1, state: PositiveInt | None = None) -> None:
        super().__init__(width, heads)
        keys = heads * (state or max(1, width // heads // 2))
        self.to_queries, self.to_keys = (nn.Linear(width, keys, bias=False) for _ in range(2))
        self.to_values, self.to_gate = (nn.Linear(width, width, bias=False) for _ in range(2))
        self.to_decay = nn.Sequential(nn.Linear(width, 16, bias=False), nn.Linear(16, keys))
        self.to_output = GatedOutput(heads, width // heads, width)

    def forward(self, x: Tensor) -> Tensor:
        q, k, v = (self.split(to(x)) for to in (self.to_queries, self.to_keys, self.to_values))
        log_decay = self.split(log_sigmoid(widened(self.to_decay(x)), scale=1 / 16))
        y = Recurrence(q * q.shape[-1] ** -0.5, k, log_decay).apply(v)
        out: Tensor = self.to_output(y, self.to_gate(x))
        return out
