"""Any causal mixer, both ways."""

from torch import Tensor, nn

from seqbench_baselines.outputs import output_of


class Bidirectional(nn.Module):
    """The sum of two independent mixers, the second of which reads the sequence backwards."""

    causal = False

    def __init__(self, forwards: nn.Module, backwards: nn.Module) -> None:
        super().__init__()
        self.forwards, self.backwards = forwards, backwards

    def forward(self, x: Tensor) -> Tensor:
        return output_of(self.forwards(x)) + output_of(self.backwards(x.flip(1))).flip(1)
