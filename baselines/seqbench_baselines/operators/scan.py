"""The chunked scan: matrix products inside each chunk, and a state carried between chunks.

The usual shortcut writes exp(g[j+1] + … + g[i]) as exp(G[i]) · exp(-G[j]), with G the running sum, and
overflows under a strong gate. So it is used only in leaves, blocks too short to overflow. Leaves are
then merged in pairs: a query of the right block meets a key of the left one at the border between
them, each decayed up to that border, so that no factor exceeds 1 and no sum is ever subtracted.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from seqbench_baselines.kernels.fused import is_transformed
from seqbench_baselines.operators.base import without_float16

CHUNK = 64
_SAFE_EXPONENT = 40.0  # float32 reaches e^88.


def chunked_scan(q: Tensor, k: Tensor, log_decay: Tensor | None, values: Tensor) -> Tensor:
    """The recurrence's output. All are [..., length, features]; a `log_decay` of None means no decay."""
    with without_float16(q.device):
        return _scan(q, k, log_decay, values)


def _scan(q: Tensor, k: Tensor, log_decay: Tensor | None, values: Tensor) -> Tensor:
    length, longest_leaf = q.shape[-2], _longest_leaf(log_decay)
    if length <= min(2 * CHUNK, longest_leaf):
        return _leaves(q, k, log_decay)[0] @ values
    chunk = min(CHUNK, power_of_two(length))
    q, k, values = (chunks(tensor, chunk) for tensor in (q, k, values))  # [..., chunks, chunk, features]
    if log_decay is None:
        scores, total = _leaves(q, k, None)[0], torch.zeros_like(k[..., :1, :])
    elif log_decay.shape[-1] == 1:
        scores, q, k, total = _by_head(q, k, chunks(log_decay, chunk))
    else:
        scores, q, k, total = _merged(q, k, chunks(log_decay, chunk), longest_leaf)
    y = scores @ values
    if length > chunk:
        y = y + q @ states_before(total.mT, (k.mT @ values).to(total.dtype))
    return y.flatten(-3, -2)[..., :length, :]


def decayed_scores(q: Tensor, k: Tensor, log_decay: Tensor | None) -> Tensor:
    """T itself, as one chunk."""
    if log_decay is None:
        return _leaves(q, k, None)[0]
    length = q.shape[-2]
    q, k, log_decay = (chunks(tensor, power_of_two(length)) for tensor in (q, k, log_decay))
    return _merged(q, k, log_decay, 0)[0][..., 0, :length, :length]


def chunk_factors(q: Tensor, k: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Each chunk's scores, its q decayed from its start, its k decayed to its end, and its total log-decay."""
    return _merged(q, k, log_decay, _longest_leaf(log_decay))


def states_before(log_decay: Tensor, updates: Tensor) -> Tensor:
    """The state before each step of s ← exp(log_decay) ⊙ s + update, along axis -3.

    Merging neighbours halves the problem, so the work is linear and the depth logarithmic.
    """
    steps = updates.shape[-3]
    if steps == 1:
        return torch.zeros_like(updates)
    if steps % 2:
        log_decay, updates = (F.pad(tensor, (0, 0, 0, 0, 0, 1)) for tensor in (log_decay, updates))
    (g0, g1), (u0, u1) = _pairs(log_decay), _pairs(updates)
    even = states_before(g0 + g1, torch.addcmul(u1, g1.exp(), u0))
    odd = torch.addcmul(u0, g0.exp(), even)
    return torch.stack([even, odd], -3).flatten(-4, -3)[..., :steps, :, :]


def states_through(transitions: Tensor, updates: Tensor) -> Tensor:
    """Like `states_before`, for s ← transition @ s + update."""
    steps = updates.shape[-3]
    if steps == 1:
        return torch.zeros_like(updates)
    if steps % 2:
        transitions, updates = (F.pad(tensor, (0, 0, 0, 0, 0, 1)) for tensor in (transitions, updates))
    (a0, a1), (u0, u1) = _pairs(transitions), _pairs(updates)
    even = states_through(a1 @ a0, a1 @ u0 + u1)
    return torch.stack([even, a0 @ even + u0], -3).flatten(-4, -3)[..., :steps, :, :]


def head_decays(log_decay: Tensor) -> Tensor:
    """For one decay a head, [..., steps, 1]: exp(g[j+1] + … + g[i]) as [..., steps, steps], and 0 for j > i.

    These are few enough to give each j a running sum of its own. What is near the type's least number counts as
    wiped, since subnormal numbers are slow.
    """
    wiped = -700.0 if log_decay.dtype is torch.float64 else -60.0
    ones = log_decay.new_ones(log_decay.shape[-2], log_decay.shape[-2])
    exponents = (log_decay.clamp_min(2 * wiped).mT * ones.triu(1)).cumsum(-1).mT
    kept = (exponents > wiped) * ones.tril()
    return exponents.masked_fill(kept == 0, 0).exp() * kept


def _by_head(q: Tensor, k: Tensor, log_decay: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """What `chunk_factors` gives, where the decay factors out of the scores."""
    decays, sums = head_decays(log_decay), log_decay.cumsum(-2)
    return q @ k.mT * decays, q * sums.exp(), k * decays[..., -1, :, None], sums[..., -1:, :]


def _longest_leaf(log_decay: Tensor | None) -> int:
    """How many steps the shortcut is safe for. Looking would stall a GPU, and `vmap` forbids it: assume none."""
    if log_decay is None:
        return 2 * CHUNK
    if log_decay.device.type != "cpu" or is_transformed():
        return 0
    steps = _SAFE_EXPONENT / (float(log_decay.detach().abs().max()) + 1e-9)
    return int(steps) if steps >= 1 else 0  # A NaN gives 0 too.


def _leaves(q: Tensor, k: Tensor, log_decay: Tensor | None) -> tuple[Tensor, Tensor, Tensor]:
    """By the shortcut: each block's scores, q · exp(G) and k · exp(-G)."""
    if log_decay is not None:
        decay = log_decay.cumsum(-2).exp()
        q, k = q * decay, k * decay.reciprocal()
    scores = q @ k.mT
    return scores * scores.new_ones(scores.shape[-2:]).tril(), q, k  # On the CPU, tril itself is several times slower.


def _merged(q: Tensor, k: Tensor, log_decay: Tensor, longest_leaf: int) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    leaf = min(q.shape[-2], 1 << (max(1, longest_leaf).bit_length() - 1))
    q, k, log_decay = (tensor.unflatten(-2, (-1, leaf)) for tensor in (q, k, log_decay))
    if leaf == 1:
        scores, q, total = (q * k).sum(-1, keepdim=True), q * log_decay.exp(), log_decay
    else:
        scores, q, k = _leaves(q, k, log_decay)
        total = log_decay.sum(-2, keepdim=True)
        k = k * total.exp()
    while q.shape[-3] > 1:
        (s0, s1), (q0, q1), (k0, k1), (t0, t1) = map(_pairs, (scores, q, k, total))
        across = (q1 @ k0.mT).to(s1.dtype)
        scores = torch.cat([F.pad(s0, (0, s0.shape[-1])), torch.cat([across, s1], -1)], -2)
        q, k, total = torch.cat([q0, q1 * t0.exp()], -2), torch.cat([k0 * t1.exp(), k1], -2), t0 + t1
    return scores.squeeze(-3), q.squeeze(-3), k.squeeze(-3), total.squeeze(-3)


def _pairs(tensor: Tensor) -> tuple[Tensor, ...]:
    return torch.unflatten(tensor, -3, (-1, 2)).unbind(-3)


def chunks(tensor: Tensor, size: int) -> Tensor:
    padding = -tensor.shape[-2] % size
    return torch.unflatten(F.pad(tensor, (0, 0, 0, padding)) if padding else tensor, -2, (-1, size))


def power_of_two(length: int) -> int:
    return 1 << (int(length) - 1).bit_length()
