"""Long convolutions, plain and between two gates."""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqbench_baselines.backends import chosen
from seqbench_baselines.functional import causal_convolution
from seqbench_baselines.kernels.fused import serves
from seqbench_baselines.kernels.launch import padded
from seqbench_baselines.operators.base import (
    Operator,
    common_shape,
    cut,
    exact,
    full_precision,
    lags,
    one_head,
    widened,
)

_MOST_TAPS = 512  # On a CPU, the FFT is faster than the sums past this many, or sooner if channels leave lanes empty.


class Convolution(Operator):
    """T[i,j] = kernel[i-j]. `kernel` is [channels, taps], and every channel is a head.

    `length` is that of the sequence, by default the kernel's. A shorter kernel is zero past its end.
    """

    path = compiled_path = "fft"

    def __init__(self, kernel: Tensor, length: int | None = None) -> None:
        if kernel.ndim != 2 or not kernel.numel() or kernel.is_complex():
            raise ValueError(f"kernel must be real and [channels, length], not {kernel.dtype} {list(kernel.shape)}")
        if length is not None and length < 1:
            raise ValueError(f"length={length} must be at least 1")
        self._kernel = widened(kernel)
        self.batch, self.heads, self.length = 1, kernel.shape[0], length or kernel.shape[1]
        self.reach = kernel.shape[1] - 1

    @property
    def kernel(self) -> Tensor:
        return self._kernel

    def _step(self, value: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        """The output at the last step, and the state after it: the inputs within reach, newest first."""
        recent = value if state is None else torch.cat([value, state], -2)
        with full_precision(value.device):
            y = self.kernel[:, None, : recent.shape[-2]] @ widened(recent)
        return y.to(value.dtype), recent[..., : self.reach, :]

    def head(self, sample: int, head: int) -> "Convolution":
        return Convolution(exact(self.kernel[head % self.heads, None]), self.length)

    def _apply(self, values: Tensor) -> Tensor:
        kernel, u = self.kernel[:, : self.length], widened(values)
        pays = kernel.shape[1] * padded(self.heads) <= _MOST_TAPS * self.heads or chosen() == "fused"
        if pays and u.shape[1::2] == (self.heads, 1) and serves(u, kernel):
            self.path = "fused-convolution"
            return causal_convolution(u.squeeze(3).mT, kernel.flip(1).T).mT[..., None]
        self.path = "fft"
        size = _fast_size(self.length + kernel.shape[-1] - 1)  # Long enough that nothing wraps around.
        spectrum = torch.fft.rfft(u.mT, size) * torch.fft.rfft(kernel[:, None], size)
        y: Tensor = torch.fft.irfft(spectrum, size)
        return y[..., : self.length].mT

    def _entries(self, rows: range, columns: range) -> Tensor:
        kernel = F.pad(self.kernel, (1, 1))  # Lags outside the kernel land on these zeros.
        return kernel[None, :, (lags(rows, columns, kernel.device) + 1).clamp_(0, kernel.shape[1] - 1)]


class Gated(Operator):
    """T[i,j] = after[i] · inner[i,j] · before[j], with both gates [batch, heads, length, 1]."""

    def __init__(self, after: Tensor, inner: Operator, before: Tensor) -> None:
        self.after, self.inner, self.before = after, inner, before
        self.batch, self.heads, self.length = common_shape(after=after, before=before)[:3]
        self.path, self.compiled_path, self.reach = inner.path, inner.compiled_path, inner.reach

    def _step(self, value: Tensor, state: Tensor | None) -> tuple[Tensor, Tensor]:
        y, state = self.inner.step(self.before[:, :, -1:] * value, state)
        return self.after[:, :, -1:] * y, state

    def head(self, sample: int, head: int) -> "Gated":
        after, before = one_head(self.after, sample, head), one_head(self.before, sample, head)
        return Gated(after, self.inner.head(sample, head), before)

    def _apply(self, values: Tensor) -> Tensor:
        y = self.after * self.inner._apply(self.before * values)
        self.path = self.inner.path
        return y

    def _entries(self, rows: range, columns: range) -> Tensor:
        return cut(self.after, rows) * self.inner._entries(rows, columns) * cut(self.before, columns).mT


def _fast_size(least: int) -> int:
    """The smallest 2^k, 3·2^k or 5·2^k that is at least `least`."""
    return min(odd << ((int(least) - 1) // odd).bit_length() for odd in (1, 3, 5))
