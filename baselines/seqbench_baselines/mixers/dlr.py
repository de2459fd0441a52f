"""Diagonal linear RNNs and DSS (Gupta, Mehta and Berant, 2022; Gupta, Gu and Berant, 2022)."""

import math
from abc import abstractmethod

import torch
from pydantic import PositiveFloat, PositiveInt
from torch import Tensor, nn

from seqbench_baselines.mixers.conv import ConvolutionMixer
from seqbench_baselines.operators.base import doubled, widened
from seqbench_baselines.operators.convolution import Convolution
from seqbench_baselines.operators.modal import Modal, ModalProduct


class ModalMixer(ConvolutionMixer):
    """A kernel of damped exponentials, plus a learnt skip D·u.

    `kernel_length` cuts the kernel. It is then no longer a small recurrence: TSS is min(i, kernel_length - 1).
    """

    def __init__(self, width: int, kernel_length: int | None) -> None:
        super().__init__(width)
        self.kernel_length = kernel_length
        self.skip = nn.Parameter(torch.randn(width))

    @abstractmethod
    def modal(self, length: int) -> Modal: ...

    def convolution(self, length: int) -> Convolution:
        if self.kernel_length is None:
            return self.modal(length)
        return Convolution(self.modal(min(length, self.kernel_length)).kernel, length)

    def output(self, y: Tensor, x: Tensor) -> Tensor:
        return self.skip * x + self.merge(y)


class DLR(ModalMixer):
    """kernel[k] = Re Σ_n W[c,n] λ_n^k, with λ_n = exp(-a_n² + iθ_n) shared by channels. TSS is 2N.

    N is `state`. θ_n starts at 2πn/N, and a_n at sqrt(Δ_n/2) with Δ_n log-uniform in [dt_min, dt_max].
    """

    no_weight_decay = ("damping", "angles", "weights")
    kind = Modal

    def __init__(
        self,
        width: int,
        state: PositiveInt = 64,
        dt_min: PositiveFloat = 0.0005,
        dt_max: PositiveFloat = 0.5,
        kernel_length: PositiveInt | None = None,
    ) -> None:
        super().__init__(width, kernel_length)
        self.damping = nn.Parameter((_log_uniform(state, dt_min, dt_max).exp() / 2).sqrt())
        self.angles = nn.Parameter(2 * math.pi * torch.arange(state) / state)
        self.weights = nn.Parameter(torch.randn(width, state, 2) / state)

    def modal(self, length: int) -> Modal:
        log_poles = torch.complex(-doubled(self.damping).square(), doubled(self.angles))
        return self.kind(torch.view_as_complex(widened(self.weights)), log_poles[None], length)


class DLRProd(DLR):
    """kernel = Re(K) · Im(K), where K is DLR's complex sum. TSS is N(N+1)."""

    kind = ModalProduct


class DSS(ModalMixer):
    """kernel[k] = Re Σ_n W[c,n] · (exp(Δ_c Λ_n) - 1)/Λ_n · exp(Δ_c Λ_n k). TSS is 2N.

    Λ_n = -exp(r_n) + iθ_n starts at -1/2 + iπn, and Δ_c log-uniform in [dt_min, dt_max].
    """

    no_weight_decay = ("log_damping", "angles", "log_dt", "weights")

    def __init__(
        self,
        width: int,
        state: PositiveInt = 64,
        dt_min: PositiveFloat = 0.001,
        dt_max: PositiveFloat = 0.1,
        kernel_length: PositiveInt | None = None,
    ) -> None:
        super().__init__(width, kernel_length)
        self.log_damping = nn.Parameter(torch.full((state,), math.log(0.5)))
        self.angles = nn.Parameter(math.pi * torch.arange(state))
        self.log_dt = nn.Parameter(_log_uniform(width, dt_min, dt_max))
        self.weights = nn.Parameter(torch.randn(width, state, 2))

    def modal(self, length: int) -> Modal:
        poles = torch.complex(-doubled(self.log_damping).exp(), doubled(self.angles))
        log_poles = doubled(self.log_dt).exp()[:, None] * poles
        weights = torch.view_as_complex(widened(self.weights))
        return Modal(weights * (log_poles.expm1() / poles).to(weights.dtype).to(weights.device), log_poles, length)


def _log_uniform(count: int, low: float, high: float) -> Tensor:
    """The logarithms of `count` log-uniform draws."""
    if low > high:
        raise ValueError(f"dt_min={low} must be at most dt_max={high}")
    return math.log(low) + math.log(high / low) * torch.rand(count)
