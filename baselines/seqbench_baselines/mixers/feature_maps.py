"""Linear attention through a feature map φ, in its published variants. TSS is the number of features."""

import math
from abc import abstractmethod

import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from torch import Tensor, nn

from seqbench_baselines.mixers.base import RecurrentMixer, State
from seqbench_baselines.operators.base import widened
from seqbench_baselines.operators.recurrence import Recurrence


def _elu_plus_one(x: Tensor) -> Tensor:
    return F.elu(x.contiguous()) + 1  # Otherwise torch.compile's trace has the wrong strides for the gradient.


class FeatureAttention(RecurrentMixer):
    """T[i,j] = φ(q[i])·φ(k[j]) / Σ_j φ(q[i])·φ(k[j]). The denominator scales a row, so it folds into q."""

    least_denominator = 1e-6

    def __init__(self, width: int, heads: PositiveInt = 2) -> None:
        super().__init__(width, heads, rope=False)

    @abstractmethod
    def features(self, x: Tensor, start: int) -> Tensor:
        """φ, in float32 or better."""

    def recurrence(self, x: Tensor, start: int) -> Recurrence:
        return Recurrence(*self.queries_keys(x, start))

    def operator(self, x: Tensor) -> Recurrence:
        plain = self.recurrence(x, 0)
        return self._normalized(plain, plain.k.cumsum(-2))

    def advance(self, x: Tensor, value: Tensor, state: State) -> tuple[Tensor, State]:
        plain = self.recurrence(x, state.position)
        key_sum = plain.k if state.extra is None else state.extra + plain.k
        y, memory = self._normalized(plain, key_sum).step(value, state.memory)
        return y, state._replace(memory=memory, extra=key_sum)

    def _normalized(self, plain: Recurrence, key_sums: Tensor) -> Recurrence:
        denominator = (plain.q * key_sums).sum(-1, keepdim=True).abs().clamp_min(self.least_denominator)
        return Recurrence(plain.q / denominator, plain.k)


class LinearELU(FeatureAttention):
    """φ(x) = elu(x) + 1 (Katharopoulos et al., 2020)."""

    def features(self, x: Tensor, start: int) -> Tensor:
        return _elu_plus_one(widened(x))


class RFA(FeatureAttention):
    """φ(x) = [sin Ωx̂, cos Ωx̂]/sqrt(m), with x̂ = x/|x| and Ω Gaussian times a learnt scale (Peng et al., 2021).

    These features have signs, so the denominator can come near 0. Its size is kept above 0.01.
    """

    least_denominator = 1e-2

    def __init__(self, width: int, heads: PositiveInt = 2, state: PositiveInt | None = None) -> None:
        super().__init__(width, heads)
        if state is not None and state % 2:
            raise ValueError(f"state={state} must be even, a sine and a cosine each: use state={state + 1}")
        self.directions = nn.Buffer(torch.randn(heads, self.key_size, state // 2 if state else self.key_size))
        self.scale = nn.Parameter(torch.ones(self.key_size))

    def features(self, x: Tensor, start: int) -> Tensor:
        directions = widened(self.directions).repeat(2, 1, 1)  # For the queries' heads, and then the keys'.
        angles = widened(F.normalize(widened(x), dim=-1) * self.scale @ directions)
        return torch.cat([angles.sin(), angles.cos()], -1) / math.sqrt(angles.shape[-1])


class Performer(FeatureAttention):
    """φ(x) = exp(Ωx - |x|²/2)/sqrt(m) for x scaled by (d/h)^(-1/4) (Choromanski et al., 2021).

    Ω is fixed, with Gaussian rows made orthogonal. The usual shift by the largest key would see the future,
    so there is none; exponents are kept within ±30 instead.
    """

    least_denominator = 1e-15

    def __init__(self, width: int, heads: PositiveInt = 2, state: PositiveInt | None = None) -> None:
        super().__init__(width, heads)
        size, count = self.key_size, state or 2 * self.key_size
        blocks = [nn.init.orthogonal_(torch.empty(size, size)) for _ in range(-(-count // size))]
        self.directions = nn.Buffer(torch.cat(blocks, 1)[:, :count] * torch.randn(size, count).norm(dim=0))

    def features(self, x: Tensor, start: int) -> Tensor:
        x = widened(x) * self.key_size**-0.25
        exponents = widened(x @ widened(self.directions)) - x.square().sum(-1, keepdim=True) / 2
        return torch.exp(exponents.clamp(-30, 30)) / math.sqrt(exponents.shape[-1])


class CosFormer(FeatureAttention):
    """T[i,j] ∝ relu(q[i])·relu(k[j]) · cos(π(i-j)/2M), with M the task's length (Qin et al., 2022).

    The cosine of a difference splits into a cosine and a sine feature. Positions past M count as M.
    """

    def __init__(self, width: int, heads: PositiveInt = 2, seq_len: PositiveInt = 1024) -> None:
        super().__init__(width, heads)
        self.seq_len = seq_len

    def features(self, x: Tensor, start: int) -> Tensor:
        x = widened(x)
        positions = torch.arange(start, start + x.shape[-2], dtype=x.dtype, device=x.device)[:, None]
        angles, x = math.pi / 2 * (positions / self.seq_len).clamp_max(1), x.relu()
        return torch.cat([x * angles.cos(), x * angles.sin()], -1)


class TransNormer(RecurrentMixer):
    """T[i,j] = φ(q[i])·φ(k[j]) with φ = elu + 1, and an RMS norm in place of the denominator (Qin et al., 2022)."""

    def __init__(self, width: int, heads: PositiveInt = 2) -> None:
        super().__init__(width, heads, rope=False)
        self.norm = nn.RMSNorm(width, eps=1e-6)

    def recurrence(self, x: Tensor, start: int) -> Recurrence:
        q, k = self.queries_keys(x)
        return Recurrence(_elu_plus_one(q), _elu_plus_one(k))

    def output(self, y: Tensor, x: Tensor) -> Tensor:
        out: Tensor = self.to_output(self.norm(self.merge(y).to(self.norm.weight.dtype)))
        return out
