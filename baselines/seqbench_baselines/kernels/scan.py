"""The tensors that the sweeps of a recurrence need.

The arguments are (q, k, u, log_decay, a, b, beta), as in sweeps.py. All have the values' batch, heads and length.
"""

from typing import Any

import torch.nn.functional as F
from torch import Tensor

from seqbench_baselines.kernels import sweeps
from seqbench_baselines.kernels.fused import Gradients, Passes, like
from seqbench_baselines.kernels.lanes import LANES, ROWS
from seqbench_baselines.kernels.launch import launch, padded
from seqbench_baselines.kernels.sweeps import SEGMENT


def _whole_tiles(x: Any) -> Any:
    return x if x is None or x.shape[3] % ROWS == 0 else F.pad(x, (0, -x.shape[3] % ROWS))


def _prepared(q: Tensor, k: Tensor, u: Tensor, log_decay: Any, a: Any, b: Any, beta: Any) -> tuple[Any, ...]:
    q, k, a, b = map(_whole_tiles, (q, k, a, b))
    log_decay = q.new_zeros(()).expand(*q.shape[:3], 1) if log_decay is None else log_decay
    return q, k, u, log_decay, a if beta is None else k, b, beta


def _forward(*arguments: Any) -> tuple[Tensor, Tensor | None]:
    q, _, u, _, a, _, _ = prepared = _prepared(*arguments)
    batch, heads, length, n = q.shape
    y, reads = u.new_empty(u.shape), None if a is None else u.new_empty(u.shape)
    scratch = (length, padded(n)), (n, LANES), (SEGMENT, LANES)
    launch(sweeps.forward, batch * heads, 3 * n * u.numel(), *prepared, y, reads, scratch=scratch)
    return y, reads


def _backward(dy: Tensor, *saved: Any) -> Gradients:
    *arguments, reads = saved
    q, _, u, log_decay, a, b, _ = prepared = _prepared(*arguments)
    (batch, heads, length, n), channels = q.shape, padded(u.shape[3], ROWS)
    dq, dk, du, _, da, db, d_beta = (None if x is None else like(x) for x in arguments)
    d_log_decay = like(log_decay).zero_() if log_decay.shape[3] == 1 else like(log_decay)
    gradients = dq, dk, du, d_log_decay, da, db, None if d_beta is None else d_beta.zero_()
    scratch = (
        (length, padded(n)),
        (max(n, channels), LANES),
        (3 if b is None else 5, SEGMENT, LANES),
        (length, 2 + (a is not None) + (b is not None), padded(channels)),
        (-(-length // SEGMENT), channels, LANES),
        (SEGMENT, ROWS, LANES),
    )
    launch(sweeps.backward, batch * heads, 12 * n * u.numel(), *prepared, reads, dy, *gradients, scratch=scratch)
    return dq, dk, du, None if arguments[3] is None else d_log_decay, da, db, d_beta


SCAN = Passes(_forward, _backward)
