"""FLA's scans by our operators. FLA's tensors are [batch, length, heads, n]."""

import math
from collections.abc import Callable
from functools import partial, wraps
from itertools import product
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from seqbench.fla.answers import Answer, answers, calls
from seqbench.fla.parts import log_decay
from seqbench_baselines.functional import unit_length
from seqbench_baselines.operators.attention import Attention
from seqbench_baselines.operators.base import Operator, doubled, is_stepping, unheard, widened
from seqbench_baselines.operators.delta import DeltaRule
from seqbench_baselines.operators.delta_steps import DeltaSteps
from seqbench_baselines.operators.factored import Factored
from seqbench_baselines.operators.low_rank import LowRankRecurrence
from seqbench_baselines.operators.recurrence import Recurrence
from seqbench_baselines.operators.selective import Selective

Output = tuple[Tensor, None]
"""With the place of the final state."""


_DECAY_BY_KEY = ("gla", "gsa", "kda", "gdn2", "precond_kda")
_WITH_GROUPS = ("attn.parallel", "comba", "gated_delta_rule", "gsa", "kda", "precond_gated_delta_rule")


def _scans(*places: str, forms: tuple[str, ...] = ("chunk", "fused_recurrent")) -> Callable[[Answer], Answer]:
    """A place is a folder of fla.ops, or `folder:name` if its functions have another name."""

    def add(answer: Answer) -> Answer:
        for place, form in product(places, forms):
            folder, name = place.partition(":")[0], f"{form}_{place.rpartition(':')[2]}"
            answers("operators", f"ops.{folder}:{name}")(wraps(answer)(partial(_checked, answer, folder, name)))
        return answer

    return add


def _checked(answer: Callable[..., Any], folder: str, name: str, /, **given: Any) -> Any:
    """An answer serves several kernels. Given the shapes of another, a kernel would compute something else."""
    for key, axes in {"beta": 3, "gk": 4, "g": 4 if folder in _DECAY_BY_KEY else 3}.items():
        if given.get(key) is not None and given[key].ndim != axes:
            wanted = "[batch, length, heads, keys]" if axes == 4 else "[batch, length, heads]"
            raise ValueError(f"the {key} of FLA's {name} must be {wanted} here, not {list(given[key].shape)}")
    if folder not in _WITH_GROUPS and len({given[key].shape[2] for key in "qrkv" if key in given}) > 1:
        raise ValueError(f"FLA's {name} needs as many heads for its queries and keys as for its values")
    return answer(**given)


def by_head(*tensors: Any) -> list[Any]:
    """As [batch, heads, length, n]. Where several heads share a feature, each gets it."""
    heads = max(x.shape[2] for x in tensors if x is not None)

    def laid_out(x: Tensor) -> Tensor:
        x = x if x.shape[2] == heads else x.repeat_interleave(heads // x.shape[2], 2)
        return (x if x.ndim == 4 else x.unsqueeze(3)).transpose(1, 2)

    return [None if x is None else laid_out(x) for x in tensors]


def _mix(op: Operator, v: Tensor) -> Output:
    return op.apply(v).transpose(1, 2).contiguous(), None


def _units(wanted: bool, *tensors: Tensor) -> list[Tensor]:
    return [unit_length(x, 1e-6) if wanted else x for x in tensors]


def _running_sum(x: Tensor, g: Tensor | None = None) -> Tensor:
    """A statistic of the past, with a log-decay. Decoding carries it, but it mixes no values and so has no ESS."""
    ones = torch.ones_like(x[..., :1])
    with unheard():
        return Recurrence(ones, ones, g).apply(x)


@_scans("gla")
@_scans("simple_gla", forms=("chunk", "fused_chunk", "fused_recurrent", "parallel"))
def gla(q: Tensor, k: Tensor, v: Tensor, scale: float, g: Any = None, gk: Any = None, g_gamma: Any = None) -> Output:
    q, k, v, g = by_head(q, k, v, g if gk is None else gk)
    if g_gamma is not None:
        g = g_gamma.detach()[:, None, None] + (0 if g is None else g)  # The kernel gives it no gradient.
    return _mix(Recurrence(q * scale, k, g), v)


@_scans("linear_attn", forms=("chunk", "fused_chunk", "fused_recurrent"))
def linear_attention(q: Tensor, k: Tensor, v: Tensor, scale: float, normalize: bool, eps: float = 1e-10) -> Output:
    """The denominator scales a row, so it folds into q."""
    q, k, v = by_head(widened(q) * scale, widened(k), v)
    return _mix(Recurrence(q / ((q * _running_sum(k)).sum(-1, keepdim=True) + eps) if normalize else q, k), v)


def _squares(x: Tensor) -> Tensor:
    """Features whose product is (q·k)²."""
    i, j = torch.triu_indices(x.shape[-1], x.shape[-1], device=x.device)
    return torch.sqrt(1 + (i != j).to(x.dtype)) * x[..., i] * x[..., j]


@_scans("based", forms=("parallel", "fused_chunk"))
def based(q: Tensor, k: Tensor, v: Tensor, scale: float, use_norm: bool) -> Tensor:
    q, k = (F.pad(torch.cat([x, _squares(x) / 2**0.5], -1), (1, 0), value=1.0) for x in (q * scale, k))
    return linear_attention(q, k, v, 1.0, use_norm, eps=1e-6)[0]


@_scans("rebased", forms=("parallel",))
def rebased(q: Tensor, k: Tensor, v: Tensor, eps: float, use_scale: bool, use_normalize: bool) -> Tensor:
    return linear_attention(_squares(q), _squares(k), v, 1 / q.shape[-1] if use_scale else 1.0, use_normalize, eps)[0]


@_scans("attn.parallel:attn", forms=("parallel",))
def attention(q: Tensor, k: Tensor, v: Tensor, scale: float, window_size: Any) -> Tensor:
    q, k, v = by_head(q * (scale * q.shape[-1] ** 0.5), k, v)
    return _mix(Attention(q, k, window_size and window_size - 1), v)[0]


@_scans("hgrn")
def hgrn(x: Tensor, g: Tensor) -> Output:
    ones = torch.ones_like(g)
    scan = Selective(-g, ones[0, 0, :, None], ones[..., :1], ones[..., :1], gain=ones)
    return scan.apply(x.mT[..., None])[..., 0].mT.contiguous(), None


@_scans("rwkv6")
def rwkv6(r: Tensor, k: Tensor, v: Tensor, w: Tensor, u: Tensor, scale: float) -> Output:
    """A step reads the state from before its own write, and its own value through the bonus u."""
    r = r * scale
    last_k, last_v, last_w = (F.pad(x, (0, 0, 0, 0, 1, -1)) for x in (k, v, w))
    past = gla(r, last_k, last_v, 1.0, last_w)[0]
    return (past + (r * u * k).sum(-1, keepdim=True) * v).to(v.dtype), None


@answers("operators", "ops.gsa.gate:fused_additive_gate")
def softmax_over_time(x: Tensor) -> tuple[Tensor, Tensor, None]:
    """The keys and the log-decays with which a recurrence weighs the steps so far by their softmax."""
    if is_stepping():
        weights = doubled(x).exp().transpose(1, 2)
        share = (weights / _running_sum(weights)).transpose(1, 2)
        return share.to(x), (-share).log1p().to(x), None
    sums = widened(x).logcumsumexp(1)
    return (x - sums).exp().to(x.dtype), -sums.diff(dim=1, prepend=sums[:, :1]), None


@_scans("gsa")
def slot_attention(q: Tensor, k: Tensor, v: Tensor, s: Tensor, g: Any, scale: float) -> Output:
    """The first recurrence scores the slots. Each has its own decay, and so is a head with one channel."""
    s, g = softmax_over_time(s)[:2] if g is None else (s, g)
    queries, keys, v, s, g = by_head(q * scale, k, v, s, g)
    queries, keys = (x.repeat_interleave(s.shape[3], 1) for x in (queries, keys))
    scores = Recurrence(queries, keys, g.mT.flatten(1, 2)[..., None]).apply(s.mT.flatten(1, 2)[..., None])
    return _mix(Recurrence(scores.view(s.mT.shape).softmax(2).mT, s, g), v)


@_scans("abc", forms=("chunk",))
def abc(q: Tensor, k: Tensor, v: Tensor, s: Tensor) -> Output:
    return slot_attention(q, k, v, s, None, q.shape[-1] ** -0.5)


@_scans("mesa_net", forms=("chunk",))
def mesa_net(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, lamb: Tensor, max_CG_iteration: int,
    use_qk_l2norm_in_kernel: bool,
) -> tuple[Tensor, None, None]:  # fmt: skip
    """Linear attention whose query solves (Σ β k kᵀ + Λ) x = q. FLA's conjugate gradients converge to that."""
    if max_CG_iteration < min(30, n := q.shape[3]):
        raise ValueError(f"without a GPU, MesaNet solves exactly, which max_CG_iteration={max_CG_iteration} does not")
    q, k, v, g, beta = by_head(widened(q), widened(k), v, g, beta)
    q, k = _units(use_qk_l2norm_in_kernel, q, k)
    written = beta * k
    moments = _running_sum((written[..., None] * k[..., None, :]).flatten(3), g).unflatten(3, (n, n))
    q = torch.linalg.solve(moments + lamb.diag_embed()[:, None], q[..., None])[..., 0]
    return *_mix(Recurrence(q, written, g), v), None


@_scans("delta_rule", "gated_delta_rule", "kda")
def delta_rule(
    q: Tensor, k: Tensor, v: Tensor, beta: Any, scale: float, use_qk_l2norm_in_kernel: bool, g: Any = None,
    use_gate_in_kernel: bool = False, A_log: Any = None, dt_bias: Any = None, lower_bound: Any = None,
    use_beta_sigmoid_in_kernel: bool = False, allow_neg_eigval: bool = False,
) -> Output:  # fmt: skip
    """Several steps for each position, with a query at their last alone, are DeltaProduct's operator."""
    if allow_neg_eigval and not use_beta_sigmoid_in_kernel:
        raise ValueError("FLA's allow_neg_eigval needs use_beta_sigmoid_in_kernel")
    g = log_decay(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g
    beta = torch.ones_like(v[..., 0]) if beta is None else beta
    beta = widened(beta).sigmoid() if use_beta_sigmoid_in_kernel else beta
    q, k, v, beta, g = by_head(q, k, v, 2 * beta if allow_neg_eigval else beta, g)
    g = beta.new_zeros(()).expand_as(beta) if g is None else g
    in_kernel = use_qk_l2norm_in_kernel and scale > 0
    q, k = _units(use_qk_l2norm_in_kernel and not in_kernel, q, k)
    rule = Factored(q if in_kernel else q * scale, k, beta, g, erases=True, scale=in_kernel * scale)
    steps, rest = divmod(rule.length, length := calls[-1].length)
    only_last_ask = steps > 1 and not rest and not q.unflatten(2, (length, steps))[:, :, :, :-1].any()
    if only_last_ask and isinstance(each := rule.expanded(), DeltaRule):
        y = DeltaSteps(each, steps).apply(v.reshape(*v.shape[:2], length, -1))
        return y.reshape(v.shape).transpose(1, 2).contiguous(), None
    return _mix(rule, v)


@_scans("gated_delta_product", forms=("chunk",))
def delta_product(
    q: Tensor, k: Tensor, v: Tensor, g: Any, beta: Tensor, num_householder: int, scale: float,
    use_qk_l2norm_in_kernel: bool,
) -> Output:  # fmt: skip
    """A position's decay comes with its first step, and its query with its last."""
    others = num_householder - 1
    q = F.pad(q[:, :, None], (0, 0, 0, 0, others, 0)).flatten(1, 2)
    g = None if g is None else F.pad(g[:, :, None], (0, 0, 0, others)).flatten(1, 2)
    y = delta_rule(q, k, v, beta, scale, use_qk_l2norm_in_kernel, g)[0]
    return y[:, others::num_householder].contiguous(), None


@_scans("generalized_delta_rule:dplr_delta_rule", "generalized_delta_rule:iplr_delta_rule")
def low_rank(
    q: Tensor, k: Tensor, v: Tensor, a: Tensor, b: Tensor, scale: float, gk: Any = None, lower_bound: Any = None
) -> Output:
    """`lower_bound` only says where gk lies."""
    q, k, v, a, b, gk = by_head(q * scale, k, v, a, b, gk)
    return _mix(LowRankRecurrence(q, k, gk, a, b), v)


@_scans("rwkv7.fused_recurrent:rwkv7", forms=("fused_mul_recurrent",))
def rwkv7(r: Tensor, w: Tensor, k: Tensor, v: Tensor, kk: Tensor, a: Tensor, scale: float) -> Output:
    return low_rank(r, k, v, -kk, kk * a, scale, w)


@_scans("comba")
def comba(
    q: Tensor, k: Tensor, v: Tensor, p: Any, g: Tensor, beta: Tensor, scale: float, use_qk_l2norm_in_kernel: bool
) -> Output:
    q, k, v, p, g, beta = by_head(q, k, v, k if p is None else p, g, torch.ones_like(g) if beta is None else beta)
    q, k, p = _units(use_qk_l2norm_in_kernel, q, k, p)
    return _mix(LowRankRecurrence(q * scale, written := beta * k, g, p, -written), v)


@_scans("gdn2")
def gated_deltanet_2(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, b: Tensor, w: Tensor, scale: float, use_qk_l2norm_in_kernel: bool,
    use_gate_in_kernel: bool, lower_bound: Any, A_log: Any = None, dt_bias: Any = None,
) -> Output:  # fmt: skip
    """b gates what each key erases, and w what each channel writes."""
    q, k, v, g, b = by_head(q, k, w * v, log_decay(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g, b)
    q, k = _units(use_qk_l2norm_in_kernel, q, k)
    return _mix(LowRankRecurrence(q * scale, k, g, g.exp() * b * k, -k), v)


@_scans("precond_gated_delta_rule", "precond_kda")
def preconditioned(
    q: Tensor, k: Tensor, v: Tensor, g: Tensor, beta: Tensor, g_atk: Tensor, beta_atk: Tensor, scale: float, x: float,
    eps: float, log_atk_scale: float, use_qk_l2norm_in_kernel: bool = True, use_gate_in_kernel: bool = False,
    A_log: Any = None, dt_bias: Any = None, lower_bound: Any = None,
) -> tuple[Tensor, None, None]:  # fmt: skip
    """A delta rule that writes along the key times a factor in 1/x..x, which falls as that key's past squares rise."""
    keys, g_atk, beta_atk = by_head(k, g_atk, beta_atk)
    squares = _running_sum(beta_atk * _units(use_qk_l2norm_in_kernel, keys)[0].square(), g_atk)
    centre = torch.as_tensor(-0.2 if log_atk_scale is None else log_atk_scale).to(squares).view(-1, 1, 1)
    factors = (-math.log(x) * F.softsign((squares + eps).log() - centre)).exp().transpose(1, 2)
    g = log_decay(g, A_log, dt_bias, lower_bound) if use_gate_in_kernel else g
    q, k, v, g, beta, factors = by_head(q, k, v, g, beta, factors)
    q, k = _units(use_qk_l2norm_in_kernel, q, k)
    written = beta * factors * k
    return *_mix(LowRankRecurrence(q * scale, written, g, g.exp() * k, -written), v), None
