"""flash-linear-attention's chunk kernel, where it is installed and really works."""

import logging
from functools import cache

import torch
from torch import Tensor

from seqbench_baselines.backends import chosen
from seqbench_baselines.operators.base import full_precision
from seqbench_baselines.operators.scan import chunked_scan

_MAX_STATE = 256
_WIPE = -20.0  # FLA subtracts running sums, which -inf would turn into NaN. e^-20 is 2e-9.


def fla_scan(q: Tensor, k: Tensor, log_decay: Tensor | None, values: Tensor) -> Tensor:
    from fla.ops.gla import chunk_gla

    gate = torch.zeros_like(k, dtype=torch.float32) if log_decay is None else log_decay.float().clamp_min(_WIPE)
    tensors = (q.to(values.dtype), k.to(values.dtype), values, gate)
    shaped = (t.expand(*values.shape[:3], -1 if t is values else q.shape[-1]).transpose(1, 2) for t in tensors)
    y: Tensor = chunk_gla(*(tensor.contiguous() for tensor in shaped), scale=1.0)[0]
    return y.transpose(1, 2)


def fla_applies(q: Tensor) -> bool:
    fits = q.is_cuda and q.dtype != torch.float64 and q.shape[-1] <= _MAX_STATE
    return fits and chosen() == "auto" and _constant_fla_works(q.device)


@cache
def fla_works(device: torch.device) -> bool:
    """`import fla` succeeds without Triton or a driver, so run the kernel once and compare it with ours."""
    try:
        with torch.inference_mode(False), torch.enable_grad(), full_precision(device):
            draws = torch.randn(4, 1, 2, 80, 32, generator=torch.Generator().manual_seed(0))
            draws = draws.to(device).requires_grad_()
            results = []
            for scan in (fla_scan, chunked_scan):
                y = scan(draws[0], draws[1], -draws[2].abs() / 16, draws[3])
                results.append(torch.cat([y.flatten(), torch.autograd.grad(y.sum(), draws)[0].flatten()]))
            if (results[0] - results[1]).norm() <= 0.02 * results[1].norm():
                return True
        reason = "its output differs from the reference"
    except Exception as error:
        if isinstance(error, ModuleNotFoundError) and error.name == "fla":
            return False
        reason = f"{type(error).__name__}: {error}"
    logging.getLogger("seqbench").warning("not using FLA's kernels on %s (%s)", device, reason)
    return False


@torch.compiler.assume_constant_result  # type: ignore[untyped-decorator]
def _constant_fla_works(device: torch.device) -> bool:
    return fla_works(device)
