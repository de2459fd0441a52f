"""FLA's convolution, norms, activations and rotations, by our kernels and by torch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqbench.fla.answers import ANSWERS, answers
from seqbench_baselines import functional
from seqbench_baselines.kernels.fused import require_channels
from seqbench_baselines.operators.base import first_position, widened
from seqbench_baselines.operators.scan import power_of_two

_ACTIVATIONS: dict[str, Any] = {
    "SigmoidFunction": lambda x: x.sigmoid(),
    "LogSigmoidFunction": lambda x, temperature: functional.log_sigmoid(x, scale=1 / temperature),
    "SwishFunction": lambda x: functional.silu(x),
    "FastGeLUFunction": lambda input: F.gelu(input, approximate="tanh"),
    "SquaredReLUFunction": lambda input: input.relu().square(),
    "SwiGLUFunction": lambda x, y: functional.silu(x) * y,
    "SwiGLULinearFunction": lambda x, y, weight, bias: F.linear(functional.silu(x) * y, weight, bias),
}
_IN_FLA = {
    "modules.token_shift.ops:token_shift": "modules.token_shift.naive:naive_token_shift",
    "ops.rwkv7.fused_addcmul:fused_addcmul_rwkv7": "ops.rwkv7.fused_addcmul:naive_addcmul_rwkv7",
    "ops.rwkv7.fused_k_update:fused_k_rwkv7": "ops.rwkv7.fused_k_update:k_update_ref",
    "ops.rwkv7.gate_output_correction:gate_output_correction": "ops.rwkv7.naive:naive_gate_output_correction",
}
ANSWERS |= {f"modules.activations.ops:{name}": (answer, "parts") for name, answer in _ACTIVATIONS.items()}
ANSWERS |= {name: (answer, "parts") for name, answer in _IN_FLA.items()}


def _is_silu(activation: str | None, *others: str | None) -> bool:
    if activation not in ("silu", "swish", *others):
        raise ValueError(f"FLA has no activation={activation!r} here")
    return activation not in others


@answers("parts", "modules.causal_conv1d.ops:causal_conv1d")
def convolution(x: Tensor, weight: Tensor, bias: Any, residual: Any, activation: Any) -> Any:
    y = functional.causal_convolution(x, weight.T, bias, silu=_is_silu(activation, None)).to(x.dtype)
    return y if residual is None else y + residual, None


@answers("parts", "modules.causal_conv1d.ops:causal_conv1d_update")
def convolution_step(x: Tensor, cache: Tensor, weight: Tensor, bias: Any, residual: Any, activation: Any) -> Any:
    cache.copy_(torch.cat([cache[..., 1:], x.reshape(*cache.shape[:2], 1)], -1))
    y = convolution(cache.mT, weight, bias, None, activation)[0][:, -1].reshape(x.shape)
    return y if residual is None else y + residual, cache


@answers("parts", "modules.norm.layernorm:LayerNormFunction", "modules.norm.fused_norm_gate:LayerNormGatedFunction")
def norm(
    x: Tensor, weight: Any, bias: Any, eps: float, is_rms_norm: bool, residual: Any = None, prenorm: bool = False,
    residual_in_fp32: bool = False, num_groups: int = 1, g: Any = None, activation: str = "silu", before: bool = False,
) -> Any:  # fmt: skip
    """The gate g comes after the norm, or `before` it."""
    require_channels(x.shape[-1], norm=weight)
    summed, silu = x if residual is None else x + residual, _is_silu(activation, "sigmoid")
    if g is not None and is_rms_norm and num_groups == 1 and weight is not None and bias is None:
        y = functional.gated_norm(summed, g.reshape(x.shape), weight, eps=eps, silu=silu, before=before)
    else:
        gate = None if g is None else (F.silu(g) if silu else g.sigmoid()).reshape(x.shape)
        y = (summed * gate if before and gate is not None else summed).reshape(-1, x.shape[-1] // num_groups)
        y = (functional.head_norm if is_rms_norm else functional.head_layer_norm)(y, eps).reshape(x.shape)
        y = y if weight is None else y * weight
        y = y if bias is None else y + bias
        y = y if gate is None or before else y * gate
    return (y.to(x.dtype), widened(summed) if residual_in_fp32 else summed) if prenorm else y.to(x.dtype)


@answers(
    "parts",
    "modules.norm.layernorm:LayerNormLinearFunction",
    "modules.norm.fused_norm_gate:LayerNormGatedLinearFunction",
)
def norm_and_linear(
    x: Tensor, norm_weight: Any, norm_bias: Any, linear_weight: Tensor, linear_bias: Any, eps: float,
    is_rms_norm: bool, num_groups: int = 1, g: Any = None, activation: str = "silu",
) -> Tensor:  # fmt: skip
    y = norm(x, norm_weight, norm_bias, eps, is_rms_norm, num_groups=num_groups, g=g, activation=activation)
    return F.linear(y, linear_weight, linear_bias)


@answers("parts", "modules.norm.layernorm_gated:LayerNormFn")
def mamba_norm(
    x: Tensor, weight: Any, bias: Any, z: Any, eps: float, group_size: Any, norm_before_gate: bool, is_rms_norm: bool
) -> Any:
    groups = x.shape[-1] // (group_size or x.shape[-1])
    return norm(x, weight, bias, eps, is_rms_norm, num_groups=groups, g=z, before=not norm_before_gate)


@answers("parts", "modules.norm.l2norm:L2NormFunction")
def unit_length(x: Tensor, eps: float = 1e-6, output_dtype: Any = None) -> Tensor:
    return functional.unit_length(x.reshape(1, 1, -1, x.shape[-1]), eps).reshape(x.shape).to(output_dtype or x.dtype)


@answers("parts", "modules.rotary.ops:RotaryEmbeddingFunction")
def rotate(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool, seqlen_offsets: int) -> Any:
    from fla.modules.rotary.ops import rotary_embedding_ref

    steps = slice(seqlen_offsets, seqlen_offsets + x.shape[1])
    return rotary_embedding_ref(x, cos[steps].detach(), sin[steps].detach(), interleaved)  # As in the kernel.


@answers("parts", "modules.rotary.ops:RotaryEmbedding.forward")
def rotary(real: Any, self: Any, q: Tensor, k: Tensor, seqlen_offset: int, max_seqlen: int | None) -> Any:
    """While a layer is decoded, its input starts at a later position."""
    if start := first_position():
        max_seqlen = power_of_two(start + (max_seqlen or seqlen_offset + q.shape[1]))
    return real(self, q, k, seqlen_offset + start, max_seqlen=max_seqlen)


def log_decay(g: Tensor, A_log: Any, dt_bias: Any, lower_bound: Any) -> Tensor:
    """-A·softplus(g + b), or lower_bound·sigmoid(A·(g + b)). A is for each head, and b for each number of a step."""
    x, bias = widened(g).flatten(2), None if dt_bias is None else dt_bias.flatten()
    rates = x.new_zeros(g.shape[2]) if A_log is None else A_log.flatten()
    require_channels(g.shape[2], A_log=rates)
    require_channels(x.shape[2], dt_bias=bias)
    rates = rates if g.ndim == 3 else rates[:, None].expand(g.shape[2:]).flatten()
    if lower_bound is None:
        return functional.softplus_decay(x, bias, rates).view(g.shape)
    y: Tensor = lower_bound * (rates.exp() * (x if bias is None else x + bias)).sigmoid()
    return y.view(g.shape)


@answers("parts", "ops.kda.gate:fused_kda_gate")
def kda_gate(g: Tensor, A_log: Any, dt_bias: Any, lower_bound: Any, output_dtype: torch.dtype) -> Tensor:
    y = log_decay(g.reshape(1, -1, *g.shape[-2:]), A_log, dt_bias, lower_bound).view(g.shape)
    return y if output_dtype is torch.float32 else y.to(output_dtype)  # float64 stays, for measuring.
