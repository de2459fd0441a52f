"""The block ∂y[i:]/∂x[:i] of a layer's Jacobian, for a window of steps on each side of i, and its rank.

Its small singular values sink into rounding, so the rounding is measured too. Steps are scaled until each has as much
of it, which undoes most of a decay, and a singular value counts only above the norm of all the rounding. By Weyl's
inequality, the count then never passes the true rank.
"""

from functools import cached_property

import torch
from torch import Tensor, nn

from seqbench.core.errors import BadInput
from seqbench.ess.factors import singular_values
from seqbench.ess.measure import entropy_ess
from seqbench_baselines.operators.base import exact
from seqbench_baselines.outputs import output_of

_ROWS = 64
_GAP = 100
_LEAK = 1e-3


class NotCausal(BadInput):
    def __str__(self) -> str:
        return "it sees the whole sequence, so it has no state to measure"


class Window:
    """x is [1, length, width], and the cut comes after `steps` of it. `directions` are those of an output to read."""

    def __init__(self, layer: nn.Module, x: Tensor, steps: int, directions: Tensor) -> None:
        self.steps, self.precise, directions = steps, x.dtype is torch.float64, directions.to(x)
        self.block = torch.cat([_gradients(layer, x, steps, some) for some in directions.split(_ROWS)], 1)
        """[future steps, directions, past steps, width]."""
        if not self.block.isfinite().all():
            raise BadInput("its gradient is not finite")
        self.scaled = self.block / _scales(self._rounding(layer, x, directions))[:, None, :, None]

    def _rounding(self, layer: nn.Module, x: Tensor, directions: Tensor) -> Tensor:
        """The norm of the rounding error for each pair of steps, from a second pass with nudged inputs and weights."""
        steps, eps = self.steps, torch.finfo(x.dtype).eps / 2

        def nudged(tensor: Tensor) -> Tensor:
            return tensor.detach() + tensor.detach() * (eps * torch.randn_like(tensor))

        rows = nudged(x).repeat(steps, 1, 1).requires_grad_()
        weights = {name: nudged(p) for name, p in layer.named_parameters() if p.is_floating_point() or p.is_complex()}
        y = output_of(torch.func.functional_call(layer, weights, rows.clone()))[:, steps : 2 * steps]
        mixture = torch.randn(steps, len(directions)).to(x)  # Row t reads these directions at future step t.
        found = exact(gradient(y.diagonal().T, rows, mixture @ directions))
        if found[0, steps + 1 :].norm() > max(_LEAK, 30 * eps) * found[0].norm():
            raise NotCausal
        error = found[:, :steps] - torch.einsum("td,tdjc->tjc", exact(mixture), self.block)
        noise: Tensor = error.norm(dim=-1) + eps * self.block.square().sum((1, 3)).sqrt()
        return noise

    @cached_property
    def values(self) -> Tensor:
        """The block's singular values, in units of the rounding error."""
        return _spectrum(self.scaled, self.precise)

    @property
    def rank(self) -> int:
        return int((self.values > 1).sum())

    def rank_from(self, steps: int) -> int:
        """The rank of what comes from so many of the last past steps."""
        if steps >= self.steps:
            return self.rank
        return int((_spectrum(self.scaled[:, :, -steps:], self.precise) > 1).sum())

    @property
    def is_cut_off(self) -> bool:
        """Whether nothing at all comes from the oldest step."""
        return not self.block[:, :, 0].any()

    @property
    def is_clear(self) -> bool:
        """Whether a wide gap parts the values that count from the others."""
        rank, values = self.rank, self.values
        return rank < len(values) and bool(not rank or values[rank - 1] > _GAP * values[rank])

    @cached_property
    def growth(self) -> float:
        """What the outermost steps add to the rank, as a share of what the average step does."""
        if self.rank in (0, len(self.values)):
            return float(self.rank > 0)
        inner = self.steps - max(1, self.steps // 8)
        rank = int((_spectrum(self.scaled[:inner, :, -inner:], self.precise) > 1).sum())
        return (1 - rank / self.rank) / (1 - inner / self.steps)

    @property
    def is_settled(self) -> bool:
        return self.is_clear and not self.growth

    @cached_property
    def used(self) -> float:
        """exp of the entropy of the block's own singular values, as for ESS."""
        return float(entropy_ess(_spectrum(self.block, False)[: self.rank])) if self.rank else 0.0


def _spectrum(block: Tensor, precise: bool) -> Tensor:
    """Squares in float64 keep all the digits of float32, and their eigenvalues are found three times sooner."""
    matrix = block.flatten(2).flatten(0, 1)
    if precise:
        return singular_values(matrix)
    squares: Tensor = torch.linalg.eigvalsh(matrix @ matrix.T)
    return squares.flip(0).relu().sqrt()


def _scales(noise: Tensor) -> Tensor:
    """A factor for each future step times one for each past step, which even out the noise and give it a norm of 1."""
    by_past = torch.ones_like(noise[:1])
    for _ in range(10):
        by_future = _norms(noise / by_past, 1)
        by_past = _norms(noise / by_future, 0)
    return by_future * by_past * _norms((noise / by_future / by_past).flatten(), 0)


def _norms(values: Tensor, axis: int) -> Tensor:
    norms: Tensor = values.norm(dim=axis, keepdim=True)
    return norms.masked_fill(norms < 1e-150, 1)


def gradient(y: Tensor, x: Tensor, cotangent: Tensor) -> Tensor:
    """Zero where there is none."""
    if not y.requires_grad:
        return torch.zeros_like(x)
    return torch.autograd.grad(y, x, cotangent, retain_graph=True, materialize_grads=True)[0]


def _gradients(layer: nn.Module, x: Tensor, steps: int, directions: Tensor) -> Tensor:
    """One forward pass with a row for each direction, and one backward pass for each step."""
    rows = x.repeat(len(directions), 1, 1).requires_grad_()
    y = output_of(layer(rows.clone()))
    return torch.stack([exact(gradient(y[:, t], rows, directions)[:, :steps]) for t in range(steps, 2 * steps)])
