"""Which windows of a layer's Jacobian to measure within a budget.

Costs are estimates in seconds of one core, from sizes alone, as for ESS.
"""

import copy
import math
from contextlib import suppress

import torch
from torch import Tensor, nn

from seqbench.core.errors import BadInput
from seqbench.ess.jacobian import Window
from seqbench.ess.running import in_float64
from seqbench.ess.signs import Signs
from seqbench_baselines.backends import use_backend
from seqbench_baselines.operators.base import doubled

RISING, _LEVELLING = 0.8, 0.25  # Of a window's `growth`.
_FIRST_STEPS, _FIRST_SECONDS, _WIDER = 24, 0.6, 1.6
_LARGEST = 4096  # The side of a block: 134 MB in float64, and a few copies.
_ALL_STEPS = 60  # A wider window is tried only for an operator that is known to need it.
_JITTER = 0.01  # Runs of equal inputs, as in a blank image, would otherwise hide most of the state.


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
