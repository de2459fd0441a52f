"""What the published layers share."""

import math
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqbench_baselines.functional import causal_convolution, gated_norm
from seqbench_baselines.kernels.fused import is_stock
from seqbench_baselines.mixers.base import Mixer
from seqbench_baselines.operators.base import Operator, first_position, standing_in


class WholeMixer(Mixer):
    """A mixer that is written as one `forward`, around one operator, because its features share their work.

    The heads divide `expand` times the width.
    """

    def __init__(self, width: int, heads: int = 1, expand: int = 1) -> None:
        super().__init__(width, 1 if expand > 1 else heads)
        if expand * width % heads:
            raise ValueError(f"heads={heads} must divide expand × width = {expand * width}")
        self.heads = heads

    def operator(self, x: Tensor) -> Operator:
        return self._applied(x)[0]

    def values(self, x: Tensor) -> Tensor:
        return self._applied(x)[1]

    def output(self, y: Tensor, x: Tensor) -> Tensor:
        with standing_in(lambda *_: y, first_position()):
            return self.forward(x)

    def _applied(self, x: Tensor) -> tuple[Operator, Tensor]:
        applied = []

        def note(op: Operator, values: Tensor) -> Tensor:
            applied.append((op, values))
            return values

        with standing_in(note, first_position()):
            self.forward(x)
        return applied[0]


class Convolved(nn.Module):
    """A linear map, a causal depthwise convolution of 4 taps, and SiLU."""

    def __init__(self, inputs: int, outputs: int, bias: bool = False) -> None:
        super().__init__()
        self.linear = nn.Linear(inputs, outputs, bias=False)
        self.taps = nn.Parameter(torch.empty(4, outputs).uniform_(-0.5, 0.5))
        self.bias = nn.Parameter(torch.empty(outputs).uniform_(-0.5, 0.5)) if bias else None

    def forward(self, x: Tensor) -> Tensor:
        return causal_convolution(self.linear(x), self.taps, self.bias, silu=True)


def at_once(x: Tensor, *parts: Convolved) -> Sequence[Tensor]:
    """What each part makes of x, by one matrix product and one convolution. All have a bias, or none."""
    if not all(is_stock(part, Convolved) and is_stock(part.linear, nn.Linear) for part in parts):
        return [part(x) for part in parts]
    weights, taps, biases = zip(*[(part.linear.weight, part.taps, part.bias) for part in parts], strict=True)
    bias = None if biases[0] is None else torch.cat(biases)
    y = causal_convolution(F.linear(x, torch.cat(weights)), torch.cat(taps, 1), bias, silu=True)
    return y.split_with_sizes([each.shape[1] for each in taps], -1)


class GatedOutput(nn.Module):
    """Each head's RMS norm, with a gain that the heads share; then the gate's SiLU or sigmoid, and a linear map."""

    def __init__(self, heads: int, head_size: int, width: int, silu: bool = True) -> None:
        super().__init__()
        self.gain, self.silu = nn.Parameter(torch.ones(head_size)), silu
        self.linear = nn.Linear(heads * head_size, width, bias=False)

    def forward(self, y: Tensor, gate: Tensor) -> Tensor:
        y = y.transpose(1, 2).flatten(2)
        out: Tensor = self.linear(gated_norm(y, gate, self.gain, eps=1e-5, silu=self.silu, before=False))
        return out


def per_channel(per_head: Tensor, like: Tensor) -> Tensor:
    """Each head's number, once for each of its channels in `like`."""
    return per_head[:, None].expand(-1, like.shape[-1] // len(per_head)).flatten()


def delta_bias(size: int) -> Tensor:
    """Mamba's start for the b in Δ = softplus(w·x + b): it makes Δ log-uniform in [0.001, 0.1]."""
    return torch.empty(size).uniform_(math.log(0.001), math.log(0.1)).exp().expm1().log()
