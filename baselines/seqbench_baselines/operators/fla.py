"""flash-linear-attention's kernels for the three recurrences, where they are installed and really work.

A kernel may be missing, fail to compile for a size, or refuse a card and a version of Triton. So each is first tried at
the sizes and the type that it is wanted for, which is also when Triton tunes it.
"""

import logging
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from filelock import FileLock
from torch import Tensor

from seqbench_baselines.backends import chosen
from seqbench_baselines.operators.base import full_precision
from seqbench_baselines.operators.scan import power_of_two

Scan = Callable[..., Tensor]
"""Takes q, k, u, log_decay, a, b and beta, each [batch, heads, length, features]. The last four may be None."""

_INSTALLED = find_spec("fla") is not None
_NARROWEST, _WIDEST = 16, 256  # Some backward passes do not compile for less, and assert that there is no more.
_LARGEST_GRID = 2**16 - 1  # CUDA's limit, on the axis along which FLA lays out samples and heads.
_WIPE = -20.0  # FLA subtracts running sums, which -inf would turn into NaN. e^-20 is 2e-9.
_TOLERANCE = 0.05
_SMALL = 2**18  # A run on so few numbers would end before Triton had tuned a kernel.

log = logging.getLogger("seqbench")


class Kernel(NamedTuple):
    name: str
    """In fla.ops."""
    takes: tuple[str, ...]
    """Its arguments after q, k and the values."""
    float32: bool = True


SIMPLE_GLA = Kernel("chunk_simple_gla", ("head decay",))
GLA = Kernel("chunk_gla", ("key decay",))
LINEAR = Kernel("chunk_simple_gla", ())
DELTA = Kernel("chunk_delta_rule", ("beta",), float32=False)
GATED_DELTA = Kernel("chunk_gated_delta_rule", ("head decay", "beta"))
LOW_RANK = Kernel("chunk_dplr_delta_rule", ("a", "b", "key decay"), float32=False)


def candidates(log_decay: Tensor | None, a: Tensor | None, beta: Tensor | None) -> list[Kernel]:
    """The fastest first. On Hopper, Triton 3.4 to 3.7.0 cannot run SIMPLE_GLA's backward pass."""
    if a is not None:
        return [LOW_RANK]
    if beta is not None:
        return [DELTA, GATED_DELTA] if log_decay is None else [GATED_DELTA]
    if log_decay is None:
        return [LINEAR]
    return [SIMPLE_GLA, GLA] if log_decay.shape[3] == 1 else [GLA]


def wanted(u: Tensor) -> bool:
    """Whether to try FLA. `auto` avoids it in float32, where it rounds to TF32 and would be tuned a second time."""
    narrow = u.dtype in (torch.bfloat16, torch.float16)
    is_worth_it = chosen() == "auto" and narrow and u.numel() > _SMALL
    allowed = is_worth_it or (chosen() == "fused" and (narrow or u.dtype is torch.float32))
    return _INSTALLED and allowed and _on_card(u)


def _on_card(u: Tensor) -> bool:
    return u.is_cuda


@torch.compiler.disable  # type: ignore[untyped-decorator]
def scan(ours: Scan, *features: Any) -> tuple[str, Tensor] | None:
    """The name of the first kernel that takes these features and agrees with `ours`, and its output."""
    q, _, u, log_decay, a, _, beta = features
    batch, heads, length, channels = u.shape
    if not all(_NARROWEST <= size <= _WIDEST and size % 2 == 0 for size in (q.shape[3], channels)):
        return None
    if batch * heads > _LARGEST_GRID:
        return None
    shape = heads, min(128, power_of_two(max(16, length))), q.shape[3], channels  # Short ones have other chunks.
    for kernel in candidates(log_decay, a, beta):
        if (kernel.float32 or u.dtype is not torch.float32) and works(kernel, ours, shape, u.dtype, u.device):
            return kernel.name, call(kernel, *features)
    return None


def call(kernel: Kernel, *features: Any) -> Tensor:
    """The kernel as a `Scan`."""
    y: Tensor = getattr(import_module("fla.ops"), kernel.name)(*arguments(kernel, *features), scale=1.0)[0]
    return y.transpose(1, 2)


def arguments(kernel: Kernel, *features: Any) -> list[Tensor]:
    """FLA puts the length before the heads, and keeps decays in float32."""
    q, k, u, log_decay, a, b, beta = features
    tensors: dict[str, Tensor] = {"q": q, "k": k, "u": u, "a": a, "b": b, "beta": beta}

    def laid_out(name: str) -> Tensor:
        if name in tensors:
            x = tensors[name].to(u.dtype)
        else:
            x = u.new_zeros(1, dtype=torch.float32) if log_decay is None else log_decay.float().clamp_min(_WIPE)
        x = x.expand(*u.shape[:3], q.shape[3] if name == "key decay" else -1).transpose(1, 2).contiguous()
        return x.squeeze(3) if name in ("head decay", "beta") else x

    return [laid_out(name) for name in ("q", "k", "u", *kernel.takes)]


@cache
def works(kernel: Kernel, ours: Scan, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> bool:
    """`shape` is the heads, the length, n and the channels."""
    what = f"FLA's {kernel.name} for {shape[0]} heads of {shape[2]}×{shape[3]}"
    try:
        with _tuning_lock(kernel, shape):
            log.warning("preparing %s: the first time on a machine, Triton tunes it for some minutes", what)
            if _error(kernel, ours, shape, dtype, device) <= _TOLERANCE:
                return True
        reason = "it differs from our scan"
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"[:400]
    log.warning("warning: not using %s (%s)", what, reason)
    return False


def _tuning_lock(kernel: Kernel, shape: tuple[int, ...]) -> FileLock:
    """Of the workers that want the same kernel, one tunes it, and the others read Triton's cache."""
    return FileLock(
        Path(import_module("triton").knobs.cache.dir, f"seqbench-{kernel.name}-{'-'.join(map(str, shape))}.lock")
    )


def example(kernel: Kernel, batch: int, shape: tuple[int, ...], dtype: torch.dtype, device: Any) -> list[Any]:
    """Features of a stable recurrence of the kernel's kind, which require gradients."""
    heads, length, n, channels = shape
    random = torch.Generator().manual_seed(0)
    q, k, gate, rate = torch.randn(4, batch, heads, length, n, generator=random)
    u = torch.randn(batch, heads, length, channels, generator=random)
    k, gate, rate = F.normalize(k, dim=-1), -gate.abs() / 16, rate[..., :1].sigmoid()
    log_decay = gate[..., :1] if "head decay" in kernel.takes else gate
    features = [x.to(device, dtype) for x in (q, k, u)]
    features += [log_decay.to(device) if any("decay" in name for name in kernel.takes) else None]
    features += [
        x.to(device, dtype) if name in kernel.takes else None
        for name, x in (("a", -k), ("b", rate * k), ("beta", rate))
    ]
    return [None if x is None else x.clone().requires_grad_() for x in features]


def _error(kernel: Kernel, ours: Scan, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> float:
    """The kernel's largest relative error against `ours`, over the output and each gradient."""
    # The caller may be inside activation checkpointing, which must not count what the trial saves.
    own_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda x: x)
    with torch.inference_mode(False), torch.enable_grad(), full_precision(device), own_hooks:
        features = example(kernel, 2, shape, dtype, device)
        leaves = [x for x in features if x is not None]
        outputs = call(kernel, *features), ours(*(None if x is None else x.float() for x in features))
        found, right = ((y.detach(), *torch.autograd.grad(y, leaves, leaves[2].detach().to(y.dtype))) for y in outputs)
        errors = [(x.float() - y.float()).norm() / y.float().norm() for x, y in zip(found, right, strict=True)]
    return float(torch.stack(errors).max())
