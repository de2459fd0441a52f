"""The block ∂y[i:]/∂x[:i] of a layer's Jacobian, for a window of steps on each side of i, and its rank.

Its small singular values sink into rounding, so the rounding is measured too. Steps are scaled until each has as much
of it, which undoes most of a decay, and a singular value counts only above the norm of all the rounding. By Weyl's
inequality, the count then never passes the true rank.

Windows are chosen within a budget. Costs are estimates in seconds of one core, from sizes alone, as for ESS.
"""

import copy
import math
from contextlib import suppress
from functools import cached_property

import torch
from torch import Tensor, nn

from seqbench.core.errors import BadInput
from seqbench.ess.factors import singular_values
from seqbench.ess.measure import entropy_ess
from seqbench.ess.running import gradient, in_float64
from seqbench.ess.signs import Signs
from seqbench_baselines.backends import use_backend
from seqbench_baselines.operators.base import doubled, exact
from seqbench_baselines.outputs import output_of

_ROWS = 64
_GAP = 100
_LEAK = 1e-3
RISING, _LEVELLING = 0.8, 0.25  # Of a window's `growth`.
_FIRST_STEPS, _FIRST_SECONDS, _WIDER = 24, 0.6, 1.6
_LARGEST = 4096  # The side of a block: 134 MB in float64, and a few copies.
_ALL_STEPS = 60  # A wider window is tried only for an operator that is known to need it.
_JITTER = 0.01  # Runs of equal inputs, as in a blank image, would otherwise hide most of the state.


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
            """All of a vector moves: a pole that stayed would round as before in every channel, and hide its error."""
            by = torch.randn_like(tensor)
            return tensor.detach() + tensor.detach() * (eps * (by if tensor.squeeze().ndim > 1 else 2 * by.sgn()))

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


def _gradients(layer: nn.Module, x: Tensor, steps: int, directions: Tensor) -> Tensor:
    """One forward pass with a row for each direction, and one backward pass for each step."""
    rows = x.repeat(len(directions), 1, 1).requires_grad_()
    y = output_of(layer(rows.clone()))
    return torch.stack([exact(gradient(y[:, t], rows, directions)[:, :steps]) for t in range(steps, 2 * steps)])


class Rows:
    """Rows of any length for a layer, cut from `inputs` [rows, length, width] laid end to end."""

    def __init__(self, layer: nn.Module, inputs: Tensor) -> None:
        self.layer, self.inputs = layer, inputs.detach().clone()
        _, self.length, self.width = inputs.shape
        self._taken: dict[int, bool] = {}

    def row(self, length: int, start: int = 0) -> Tensor:
        flat = self.inputs.flatten(0, 1)
        return flat[torch.arange(start, start + length, device=flat.device) % len(flat)][None]

    def takes(self, length: int) -> bool:
        """Whether the layer runs at that length: it may need whole chunks, or one fixed length."""
        if length not in self._taken:
            self._taken[length] = False
            with suppress(Exception), torch.no_grad():
                self.layer(self.row(length))
                self._taken[length] = True
        return self._taken[length]

    def length_for(self, steps: int) -> int:
        """A length that the layer takes and that has so many steps on each side of a cut, or 0."""
        lengths = {2 * steps, 1 << (2 * steps - 1).bit_length(), max(self.length, 2 * steps)}
        return next(filter(self.takes, sorted(lengths)), 0)


class Search:
    """Ever wider windows while the rank rises, and then `precise` ones, in float64, which show weaker state."""

    def __init__(self, rows: Rows, signs: Signs, token_seconds: float) -> None:
        self.rows, self.signs, self.token_seconds = rows, signs, token_seconds
        self.directions = torch.eye(signs.outputs)
        if signs.outputs > rows.width:  # More directions of the output could not show a higher rank.
            self.directions = nn.init.orthogonal_(torch.empty(rows.width, signs.outputs))
        self.layer, self.dtype = rows.layer, rows.inputs.dtype
        if self.dtype is not torch.float32:  # The first window is in float32, if the layer runs in it.
            with suppress(Exception), torch.no_grad():
                single = copy.deepcopy(rows.layer).float()
                single(rows.row(rows.length).float())
                self.layer, self.dtype = single, torch.float32

    def windows(self, budget: float) -> list[Window]:
        windows = [self._first(budget)]
        with suppress(RuntimeError, TypeError, AssertionError, ValueError):  # It need not run in float64.
            while len(windows) < 2 or not windows[-2].is_settled:
                budget -= self._seconds(windows[-1].steps, windows[-1].precise)
                steps, precise = self._next(windows[-1], budget)
                if not steps:
                    break
                windows.append(self._window(steps, precise))
        # Constants that were rounded to float32 can make the rank in float64 rise for ever.
        rough = [window for window in windows if window.precise == windows[0].precise]
        later = [window for window in windows[len(rough) :] if window.growth < _LEVELLING]
        return rough + [window for window in later if window.is_settled or not rough[-1].is_settled]

    def _first(self, budget: float) -> Window:
        precise = self.dtype is torch.float64
        usual = self._widest(_FIRST_STEPS, min(budget, _FIRST_SECONDS), precise)
        if steps := max(usual, self._widest(4, budget, precise)):
            return self._window(steps, precise)
        if (need := self._seconds(2, precise)) == math.inf:
            raise BadInput(f"it is {self.rows.width:,} wide, and at most {_LARGEST // 2:,} can be measured")
        raise BadInput(f"the least measurement needs about {need:.2g} s, and the budget is {budget:.2g} s")

    def _next(self, last: Window, budget: float) -> tuple[int, bool]:
        """The steps of the window to try next, or 0, and whether it is to be precise."""
        if self.signs.caches_all:
            return 0, False
        if not last.precise and (last.is_settled or (not last.is_clear and last.growth < RISING)):
            enough = min(last.steps, 2 * last.rank // len(self.directions) + 6)
            return (enough if self._widest(enough, budget, True) == enough else 0), True
        known = self.signs.operator_numbers(0) * 8 // (7 * len(self.directions)) + 3
        if not last.growth or last.steps >= max(_ALL_STEPS, known):
            return 0, False
        wider = self._widest(max(math.ceil(_WIDER * last.steps), known), budget, last.precise)
        return (wider if wider >= 1.2 * last.steps else 0), last.precise

    def _widest(self, most: int, seconds: float, precise: bool) -> int:
        """The most steps, up to `most`, that the layer takes and that cost no more. 0 if two do not."""
        for steps in range(most, 1, -1):
            if self._seconds(steps, precise) <= seconds:
                if not (length := self.rows.length_for(steps)):
                    return self._widest(min(steps - 1, self.rows.length // 2), seconds, precise)
                if self._seconds(steps, precise, length) <= seconds:
                    return steps
        return 0

    def _seconds(self, steps: int, precise: bool, length: int = 0) -> float:
        if steps * self.rows.width > _LARGEST:
            return math.inf
        side = steps * len(self.directions)
        passes = side * (length or 2 * steps) * self.token_seconds
        algebra = 5e-10 * side**2 * steps * self.rows.width
        return 3 * passes + 2 * algebra if precise else passes + algebra

    def _window(self, steps: int, precise: bool) -> Window:
        """It is cut at the middle of the first input."""
        x = self.rows.row(self.rows.length_for(steps), start=max(0, self.rows.length // 2 - steps))
        x = x + _JITTER * self.rows.inputs.square().mean().sqrt() * torch.randn_like(x)
        if not precise:
            return Window(self.layer, x.to(self.dtype), steps, self.directions)
        with use_backend("reference"):  # float64 has no kernels, and on short rows this is the next fastest.
            return Window(in_float64(self.rows.layer, x.device), doubled(x), steps, self.directions)
