"""The tensors that the sweeps of a recurrence need.

The arguments are (q, k, u, log_decay, a, b, beta), as in sweeps.py. All have the values' batch, heads and length.
"""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor

from seqbench_baselines.kernels import sweeps
from seqbench_baselines.kernels.fused import Gradients, Passes, like
from seqbench_baselines.kernels.lanes import LANES, ROWS
from seqbench_baselines.kernels.launch import Shape, launch, padded
from seqbench_baselines.kernels.sweeps import SEGMENT


class Form(NamedTuple):
    erases: bool = True
    """Whether beta makes it a delta rule. Otherwise beta only scales what is written."""
    scale: float = 0.0
    """Unless this is 0, q and k are first brought to unit length, and q is then multiplied by it."""
    dense: bool = True
    """Whether the output is contiguous. Otherwise it is laid out as u is."""


_PLAIN = Form()


def _prepared(form: Form, q: Tensor, k: Tensor, u: Tensor, log_decay: Any, a: Any, b: Any, beta: Any) -> Any:
    """The sweeps' first arguments, with keys in whole tiles, and the room for a head's unit q, unit k and decays."""
    if padding := -q.shape[3] % ROWS:
        q, k, a, b = (x if x is None else F.pad(x, (0, padding)) for x in (q, k, a, b))  # type: ignore[assignment]
    batch, heads, length, n = q.shape
    log_decay = q.new_zeros(()).expand(batch, heads, length, 1) if log_decay is None else log_decay
    unit: Shape = 1, 1, padded(length) if form.scale else 0, n
    return (q, k, u, log_decay, a, b, beta, form.scale), (unit, unit, (length, padded(n)))


def _forward(*tensors: Any, form: Form = _PLAIN) -> tuple[Tensor, Tensor | None]:
    arguments, room = _prepared(form, *tensors)
    q, _, u, _, a, _, beta, _ = arguments
    (batch, heads, _, n), shape = q.shape, u.shape
    y = u.new_empty(shape) if form.dense else like(u)
    reads = u.new_empty(shape) if a is not None or (form.erases and beta is not None) else None
    scratch = *room, (n, LANES), (SEGMENT, LANES)
    launch(sweeps.forward, batch * heads, 3 * n * u.numel(), *arguments, y, reads, scratch=scratch)
    return y, reads


def _backward(dy: Tensor, *saved: Any, form: Form = _PLAIN) -> Gradients:
    *tensors, reads = saved
    arguments, room = _prepared(form, *tensors)
    q, _, u, log_decay, _, b, _, _ = arguments
    (batch, heads, length, n), channels = q.shape, padded(u.shape[3], ROWS)
    gradients = [None if x is None else like(x) for x in tensors]
    dq, dk, du, d_log_decay, *rest = gradients
    filled = dq, dk, du, like(log_decay) if d_log_decay is None else d_log_decay, *rest
    scratch = (
        *room,
        (max(n, channels), LANES),
        (3 if b is None else 5, SEGMENT, LANES),
        (length, 2 + (reads is not None) + (b is not None), padded(channels)),
        (-(-length // SEGMENT), channels, LANES),
        (SEGMENT, ROWS, LANES),
    )
    launch(sweeps.backward, batch * heads, 12 * n * u.numel(), *arguments, reads, dy, *filled, scratch=scratch)
    return gradients


SCAN = Passes(_forward, _backward)
