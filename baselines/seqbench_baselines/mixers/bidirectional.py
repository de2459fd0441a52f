"""Any causal mixer, both ways."""

import torch
from torch import Tensor, nn

from seqbench_baselines.outputs import output_of


class Bidirectional(nn.Module):
    """The sum of two independent mixers, the second of which reads the sequence backwards."""

    causal = False

    def __init__(self, forwards: nn.Module, backwards: nn.Module) -> None:
        super().__init__()
        self.forwards, self.backwards = forwards, backwards

    def forward(self, x: Tensor, lengths: Tensor | None = None) -> Tensor:
        return output_of(self.forwards(x)) + reversed_rows(
            output_of(self.backwards(reversed_rows(x, lengths))), lengths
        )


def reversed_rows(x: Tensor, lengths: Tensor | None) -> Tensor:
    """Reverse each row's real steps. Its padding stays at the end."""
    if lengths is None:
        return x.flip(1)
    places = (lengths[:, None] - 1 - torch.arange(x.shape[1], device=x.device)) % x.shape[1]
    return x.take_along_dim(places[..., None], 1)
