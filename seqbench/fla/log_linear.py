"""Log-linear attention (Guo et al., 2025), whose state grows as the logarithm of the length."""

from typing import Any

import torch
from torch import Tensor

from seqbench.fla.answers import DECLARED, answers
from seqbench.fla.scans import Output, by_head
from seqbench_baselines.operators.recurrence import Recurrence


class LogLinear(Recurrence):
    """Its keys hold a memory of `size` numbers for each level. Step i reads one for each bit that is set in i."""

    grows, size = True, 0

    def state_size(self, i: int) -> int:
        return self.size * i.bit_count()

    def _step(self, value: Tensor, state: Any) -> Any:
        raise NotImplementedError("log-linear attention gains levels as it goes, and has no step-by-step form here")


def _levels(length: int) -> int:
    return max(1, (length - 1).bit_length())


@answers("operators", "ops.log_linear_attn:chunk_log_linear_attn")
def log_linear(q: Tensor, k: Tensor, v: Tensor, g: Tensor, level_scales: Tensor, scale: float) -> Output:
    """Level l cuts the row into blocks of 2^l steps. Its memory takes a block's first half, which the second reads."""
    q, k, v, g, weights = by_head(q * scale, k, v, g, level_scales)
    (_, _, length, size), levels = q.shape, _levels(q.shape[2])
    halves = 2 ** torch.arange(levels, device=q.device)[:, None]
    place = torch.arange(length, device=q.device)[:, None, None] % (2 * halves)  # [length, levels, 1]
    queries = q[..., None, :] * (weights[..., 1 : levels + 1, None] * (place >= halves))
    log_decay = torch.where(place == 0, -torch.inf, g[..., None]).expand_as(queries)
    op = LogLinear(queries.flatten(3), (k[..., None, :] * (place < halves)).flatten(3), log_decay.flatten(3))
    op.size = size
    y = op.apply(v) + weights[..., :1] * (q * k).sum(-1, keepdim=True) * v
    return y.to(v.dtype).transpose(1, 2).contiguous(), None


@answers("parts", "layers.log_linear_mamba2:LogLinearMamba2.forward")
def forward(self: Any, hidden_states: Tensor) -> Any:
    """FLA's layer refuses any device but a GPU, though only its kernels need one."""
    return self.cuda_kernels_forward(hidden_states)[0], None, None


def _state_size(self: Any, length: int) -> Any:
    """A memory for each level, and the inputs that its convolution still needs."""
    level = self.ssm_state_size * self.intermediate_size
    return _levels(length) * level + (self.conv_kernel_size - 1) * self.hidden_size


DECLARED["fla.layers.log_linear_mamba2"] = _state_size
