"""The small functions that layers are built from. Each is defined in torch, and has a kernel for the CPU."""

from functools import lru_cache, partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqbench_baselines.kernels import activations
from seqbench_baselines.kernels.convolution import CONVOLUTION
from seqbench_baselines.kernels.decay import DECAY
from seqbench_baselines.kernels.fused import fused, serves
from seqbench_baselines.kernels.gated_norm import GATED_NORM
from seqbench_baselines.kernels.norms import LAYER_NORM, NORMALIZE
from seqbench_baselines.kernels.rotation import TURN
from seqbench_baselines.operators.base import first_position, float64_device, widened


@fused(activations.GELU)
def gelu(x: Tensor) -> Tensor:
    return F.gelu(x)


@fused(activations.SILU)
def silu(x: Tensor) -> Tensor:
    return F.silu(x)


@fused(activations.SOFTPLUS)
def softplus(x: Tensor) -> Tensor:
    return F.softplus(x)


@fused(activations.LOG_SIGMOID)
def log_sigmoid(x: Tensor, *, scale: float = 1.0) -> Tensor:
    return F.logsigmoid(x) * scale


@fused(DECAY)
def softplus_decay(x: Tensor, bias: Tensor | None, log_rates: Tensor) -> Tensor:
    """-A·softplus(x + b) for [batch, length, channels], with a b and a log A for each channel."""
    return -log_rates.exp() * F.softplus(x if bias is None else x + bias)


@fused(LAYER_NORM)
def layer_norm(x: Tensor, weight: Tensor, bias: Tensor, *, eps: float) -> Tensor:
    return F.layer_norm(x, weight.shape, weight, bias, eps)


def head_norm(x: Tensor, eps: float = 1e-5) -> Tensor:
    """Each vector of [batch, heads, length, features], scaled to a root mean square of 1."""
    if x.ndim != 4:
        return head_norm(x.reshape(1, 1, -1, x.shape[-1]), eps).view(x.shape)
    return _normalize(widened(x), share=1 / x.shape[-1], eps=eps, least=0.0).to(x.dtype)


def head_layer_norm(x: Tensor, eps: float) -> Tensor:
    """Each vector along the last axis, with a mean of 0 and a variance of 1."""
    wide = widened(x)
    return layer_norm(wide, wide.new_ones(x.shape[-1]), wide.new_zeros(x.shape[-1]), eps=eps).to(x.dtype)


def unit_length(x: Tensor, eps: float = 0.0) -> Tensor:
    """Each vector of [batch, heads, length, features] over sqrt(|x|² + eps), which counts as at least 1e-12."""
    return _normalize(widened(x), share=1.0, eps=eps, least=1e-24)


@fused(NORMALIZE)
def _normalize(x: Tensor, *, share: float, eps: float, least: float) -> Tensor:
    squares = share * x.square().sum(-1, keepdim=True) + eps
    return x / squares.clamp_min(least).sqrt() if least else x * squares.rsqrt()


@fused(GATED_NORM)
def gated_norm(
    x: Tensor, gate: Tensor, gain: Tensor, u: Any = None, skip: Any = None, *, eps: float, silu: bool, before: bool
) -> Tensor:
    """An RMS norm with a gain, times the gate's SiLU or else its sigmoid, which may come `before` the norm.

    x, the gate and u have one shape, and each stretch of it that is as long as `gain` is normed apart. If u is given,
    skip·u is first added to x.
    """
    wide, opened = widened(x).reshape(-1, len(gain)), (F.silu if silu else F.sigmoid)(gate).reshape(-1, len(gain))
    wide = wide if u is None else wide + skip * u.reshape(wide.shape)
    squares = (wide * opened if before else wide).square().mean(-1, keepdim=True)
    return (wide * opened * gain * (squares + eps).rsqrt()).to(x.dtype).view(x.shape)


def causal_convolution(x: Tensor, taps: Tensor, bias: Tensor | None = None, silu: bool = False) -> Tensor:
    """Of each channel of [batch, length, channels] with its own column of `taps`, whose last row is for the present."""
    return _convolve(x, taps, bias, silu=silu)


@fused(CONVOLUTION)
def _convolve(x: Tensor, taps: Tensor, bias: Tensor | None, *, silu: bool) -> Tensor:
    *earlier, current = taps.unbind()
    padded, y = F.pad(x, (0, 0, len(earlier), 0)), current * x if bias is None else torch.addcmul(bias, current, x)
    for start, tap in enumerate(earlier):
        y = torch.addcmul(y, tap, padded[:, start : start + x.shape[1]])
    return F.silu(y) if silu else y


def rotary(x: Tensor, start: int = 0) -> Tensor:
    """RoPE on [batch, heads, length, features]: turn the pair (m, m + half) by position · 10000^(-m/half).

    Positions count from `start`, and on from there while a layer is decoded. An odd last feature stays.
    """
    if x.ndim != 4:
        raise ValueError(f"x must be [batch, heads, length, features], not {list(x.shape)}")
    _, _, length, size = x.shape
    if size % 2:
        return torch.cat([rotary(x[..., :-1], start), x[..., -1:]], -1) if size > 1 else x
    cos, sin = (_kept_angles if serves(x) else _angles)(start + first_position(), length, size // 2, x.dtype, x.device)
    return _turn(x, cos=cos, sin=sin)


@fused(TURN)
def _turn(x: Tensor, *, cos: Tensor, sin: Tensor) -> Tensor:
    return torch.addcmul(x * cos.repeat(1, 2), x.roll(cos.shape[1], -1), torch.cat([-sin, sin], 1))


def _angles(start: int, length: int, half: int, dtype: torch.dtype, device: torch.device) -> tuple[Tensor, Tensor]:
    arange = partial(torch.arange, dtype=torch.float64, device=float64_device(device))
    angles = arange(start, start + length)[:, None] * 10_000.0 ** (-arange(half) / half)
    return angles.cos().to(dtype).to(device), angles.sin().to(dtype).to(device)


_kept_angles = lru_cache(maxsize=8)(torch.inference_mode(False)(_angles))
