"""Convolutions whose kernel is a sum of damped complex exponentials, as in DLR and DSS."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.utils.checkpoint import checkpoint

from seqbench_baselines.kernels.fused import is_transformed
from seqbench_baselines.operators.base import StateSpace, exact, full_precision, widened
from seqbench_baselines.operators.convolution import Convolution

_SMALL_TABLE = 2**13  # One table of up to this many entries takes less time than the operations that would split it.
_SLAB, _GPU_SLAB = 2**21, 2**26  # Table entries made at once: what suits a cache, and what keeps a GPU busy.
_KEPT = 2**25  # With more entries than this in all, the backward pass remakes each slab.


class Modal(Convolution):
    """kernel[c,k] = Re Σ_n weights[c,n] · exp(log_poles[n] · k): a recurrence with N complex states.

    `weights` is complex [channels, N]. `log_poles` is complex128, [1, N] or [channels, N]. It is on the CPU if
    the weights' device has no float64, and the kernel is then made there.
    """

    def __init__(self, weights: Tensor, log_poles: Tensor, length: int) -> None:
        self.weights, self.log_poles = weights, log_poles
        self.batch, self.heads, self.length = 1, len(weights), length
        self.order = 2 * weights.shape[1]
        self._made: Tensor | None = None

    @property
    def kernel(self) -> Tensor:
        if self._made is None:
            self._made = self._make_kernel()
        return self._made

    def modes(self) -> tuple[Tensor, Tensor]:
        """The weights and log-poles of the recurrence that has this kernel."""
        return self.weights, self.log_poles

    def _step(self, value: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output at the last step, and the complex state [batch, channels, modes, 1] after it."""
        weights, log_poles = self.modes()
        poles = log_poles.exp().to(weights.dtype).to(weights.device)[..., None]
        state = widened(value) * torch.ones_like(poles) if state is None else poles * state + widened(value)
        return (weights[:, None] @ state).real.to(value.dtype), state

    def head(self, sample: int, head: int) -> "Modal":
        log_poles = self.log_poles[head % len(self.log_poles), None]
        return type(self)(exact(self.weights[head, None]), exact(log_poles), self.length)

    def state_space(self) -> StateSpace:
        """Re z = (z + z̄)/2, so each mode appears beside its conjugate."""
        q, log_poles = (torch.cat([t[0], t[0].conj()]).expand(self.length, -1) for t in self.modes())
        return StateSpace(q / 2, torch.ones_like(q), log_poles.exp())

    def eigenvalues(self) -> Tensor:
        weights, log_poles = self.modes()
        return log_poles.exp().to(weights.dtype).to(weights.device)

    def _make_kernel(self) -> Tensor:
        return modal_kernel(self.weights, self.log_poles, self.length)


class ModalProduct(Modal):
    """kernel = Re(K) · Im(K), for the complex sum K. That is Im(K²)/2: one mode for each pair of K's."""

    def __init__(self, weights: Tensor, log_poles: Tensor, length: int) -> None:
        super().__init__(weights, log_poles, length)
        self.order = weights.shape[1] * (weights.shape[1] + 1)

    def modes(self) -> tuple[Tensor, Tensor]:
        size = self.weights.shape[1]
        m, n = torch.triu_indices(size, size, device=self.weights.device)
        weights = self.weights[:, m] * self.weights[:, n] * torch.where(m == n, 0.5, 1.0) * -1j
        m, n = (index.to(self.log_poles.device) for index in (m, n))
        return weights, self.log_poles[:, m] + self.log_poles[:, n]

    def _make_kernel(self) -> Tensor:
        log_poles = self.log_poles if len(self.log_poles) == 1 else self.log_poles.repeat(2, 1)
        turned = torch.complex(self.weights.imag, -self.weights.real)  # -i·w. Inductor takes no complex constants.
        real, imaginary = modal_kernel(torch.cat([self.weights, turned]), log_poles, self.length).chunk(2)
        return real * imaginary


def modal_kernel(weights: Tensor, log_poles: Tensor, length: int) -> Tensor:
    """Re Σ_n w_n λ_n^k without a large N×length table.

    With k = a·width + b, λ^k = λ^(a·width) · λ^b: a real matrix product of two small tables.
    """
    if weights.device != log_poles.device:
        return modal_kernel(weights.to(log_poles.device), log_poles, length).to(weights.device)
    channels, tables = len(weights), len(log_poles)
    if tables == 1 and length * weights.shape[1] <= _SMALL_TABLE:
        steps = torch.arange(length, dtype=torch.float64, device=weights.device)
        with full_precision(weights.device):
            return _real_products(weights, _powers(log_poles.conj_physical(), steps, weights.dtype)[0])
    # The coarse table is multiplied out for each channel, at about an eighth of the cost of a new entry.
    width = min(length, max(1, math.isqrt(length * (7 * tables + channels) // (8 * tables))))
    height = -(-length // width)
    entries = channels * height + tables * width  # for each mode
    slab = max(64, (_SLAB if weights.is_cpu else _GPU_SLAB) // entries)
    remake = torch.is_grad_enabled() and entries * weights.shape[1] > _KEPT
    kernel = None
    with full_precision(weights.device):
        for modes in zip(weights.split(slab, 1), log_poles.split(slab, 1), strict=True):
            arguments = (*modes, height, width)
            part = checkpoint(_product, *arguments, use_reentrant=False) if remake else _product(*arguments)
            kernel = part if kernel is None else kernel + part
    assert kernel is not None
    return kernel.flatten(1)[:, :length]


def _product(weights: Tensor, log_poles: Tensor, height: int, width: int) -> Tensor:
    steps = torch.arange(max(height, width), dtype=torch.float64, device=weights.device)
    coarse = _powers(log_poles, steps[:height] * width, weights.dtype) * weights[:, None]
    fine = _powers(log_poles.conj_physical(), steps[:width], weights.dtype)
    return _real_products(coarse, fine[0] if len(fine) == 1 else fine)  # [channels, height, width]


def _real_products(x: Tensor, conjugates: Tensor) -> Tensor:
    """Re(x·y) for each pair of rows, which is the real dot product of x and ȳ."""
    return torch.view_as_real(x).flatten(-2) @ torch.view_as_real(conjugates).flatten(-2).mT


def _powers(log_poles: Tensor, k: Tensor, dtype: torch.dtype) -> Tensor:
    """λ^k as [tables, k, N]."""
    powers: Tensor = (_plain_powers if is_transformed() else _Powers.apply)(log_poles, k, dtype)
    return powers


def _plain_powers(log_poles: Tensor, k: Tensor, dtype: torch.dtype) -> Tensor:
    """The phase is reduced to one turn in float64, where float32 would lose it."""
    real = torch.float32 if dtype == torch.complex64 else torch.float64
    turns = (log_poles.imag[:, None] / (2 * math.pi) * k[:, None]).frac_()
    phase = turns.to(real).mul_(2 * math.pi)
    exponent = log_poles.real[:, None].to(real) * k[:, None].to(real)
    # Far below rounding, but clear of subnormal numbers, which are slow.
    size = exponent.clamp_min_(math.log(torch.finfo(real).tiny) / 3).exp_()
    return torch.complex(phase.cos().mul_(size), phase.sin().mul_(size))


class _Powers(torch.autograd.Function):
    """The same, with a backward pass that keeps only the result."""

    @staticmethod
    def forward(ctx: Any, log_poles: Tensor, k: Tensor, dtype: torch.dtype) -> Tensor:
        powers = _plain_powers(log_poles, k, dtype)
        ctx.save_for_backward(powers, k)
        return powers

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor, None, None]:
        powers, k = ctx.saved_tensors
        return (k.to(powers.dtype) @ (grads[0] * powers.conj())).to(torch.complex128), None, None
