"""The scans that are none of our operators, by FLA's own forms in plain torch. These loop, or are quadratic."""

from typing import Any

import torch
from torch import Tensor

from seqbench.fla.answers import ANSWERS, answers
from seqbench.fla.parts import unit_length
from seqbench_baselines.operators.base import is_stepping

_SAME_ARGUMENTS = {
    "ops.forgetting_attn:parallel_forgetting_attn": "ops.forgetting_attn.naive:naive_forgetting_attn",
    "ops.parallax:parallel_parallax": "ops.parallax.naive:naive_parallax",
}
ANSWERS |= {name: (answer, "plain") for name, answer in _SAME_ARGUMENTS.items()}


@answers("plain", "ops.path_attn:parallel_path_attn")
def path(q: Tensor, k: Tensor, v: Tensor, w: Tensor, beta: Tensor, g: Any, scale: float) -> Any:
    from fla.ops.path_attn.naive import naive_path_attn

    g = torch.zeros_like(q[..., 0]) if g is None else g
    chunk = 16 if q.shape[1] <= 128 else 64  # It loops over the steps of a chunk, and over all pairs of chunks.
    return naive_path_attn(q, k, v, w, beta, g, scale, chunk), None


@answers("plain", "ops.iso_kdn.gain:iso_kdn_gain")
def kalman_gain(g: Tensor, omega: Tensor, r: Tensor, initial_state: Any, info_scale: Any) -> Any:
    """The β of a delta rule with keys of unit length, which is then one of our operators."""
    from fla.ops.iso_kdn.naive import naive_iso_kdn_gain

    if is_stepping():
        raise NotImplementedError("its Kalman gain has no step-by-step form here")
    return naive_iso_kdn_gain(torch.full_like(g, g.shape[3] ** -0.5), g, omega, r, initial_state, info_scale=info_scale)


@answers("plain", *(f"ops.momentum_delta_rule:{form}_momentum_delta_rule" for form in ("chunk", "fused_recurrent")))
def momentum(
    q: Tensor, k: Tensor, v: Tensor, log_alpha: Tensor, log_mu: Tensor, p: Any, beta: Any, eta: Any,
    scale: float, use_qk_l2norm_in_kernel: bool, use_p_times_alpha: bool,
) -> Any:  # fmt: skip
    from fla.ops.momentum_delta_rule.naive import recurrent_momentum_delta_rule_ref

    beta, eta = (torch.ones_like(log_mu) if x is None else x for x in (beta, eta))
    p = k if p is None else p
    q, k, p = map(unit_length, (q, k, p)) if use_qk_l2norm_in_kernel else (q, k, p)
    p = p * log_alpha.exp()[..., None] if use_p_times_alpha else p
    return recurrent_momentum_delta_rule_ref(q, k, v, log_alpha, log_mu, p, beta, eta, scale)
