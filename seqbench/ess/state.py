"""The state of any differentiable layer, from outside.

If the past reaches the future only through a state, the Jacobian from one to the other has no higher rank than that
state has numbers. Costs are estimates in seconds of one core, from sizes alone, as for ESS.
"""

import copy
import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from seqbench.core.devices import seed_all, using
from seqbench.core.errors import BadInput
from seqbench.ess.carried import Carried, find_carried
from seqbench.ess.declared import declared_size, mixed_channels
from seqbench.ess.embedded import from_embedding
from seqbench.ess.jacobian import NotCausal, Window
from seqbench.ess.signs import Signs, read_signs
from seqbench.records.result import StateSize
from seqbench_baselines.backends import use_backend
from seqbench_baselines.operators.base import doubled, float64_device, full_precision
from seqbench_baselines.stepping import WIDEST

_FIRST_STEPS, _FIRST_SECONDS, _WIDER = 24, 0.6, 1.6
_LARGEST = 4096  # The side of a block: 134 MB in float64, and a few copies.
_ALL_STEPS = 60  # A wider window is tried only for an operator that is known to need it.
_RISING, _LEVELLING = 0.8, 0.25
_JITTER = 0.01  # Runs of equal inputs, as in a blank image, would otherwise hide most of the state.
_RANDOM_LENGTHS = (256, 128, 64, 32, 16, 8)
_SHORTEST_TRACE, _LONGEST_TRACE = 64, 2048


def token_seconds(layer: nn.Module) -> float:
    """Estimated seconds a token for a backward pass to the input, with kernels as fast as the baselines'."""
    return 1e-6 + 1.2e-10 * sum(p.numel() for p in layer.parameters())


@contextmanager
def observing(layer: nn.Module, device: torch.device) -> Iterator[None]:
    """In evaluation mode and with gradients, repeatably, and leaving the layer and the random state as they were."""
    modes = {module: module.training for module in layer.modules()}
    # cuDNN's RNNs have no backward pass in evaluation mode.
    without_cudnn = torch.backends.cudnn.flags(enabled=False) if device.type == "cuda" else nullcontext()
    try:
        with (
            using(device, None),
            torch.inference_mode(False),
            torch.enable_grad(),
            full_precision(device),
            without_cudnn,
        ):
            seed_all(0)
            layer.eval()
            yield
    finally:
        for module, training in modes.items():
            module.training = training


class Measurement:
    """Measures one layer's state on `inputs` [rows, length, width]. Use it only inside `observing`."""

    def __init__(self, layer: nn.Module, inputs: Tensor) -> None:
        self.layer, self.inputs, (_, self.length, self.width) = layer, inputs.detach().clone(), inputs.shape
        self.least = 0
        """The rank that `state` found for a past no longer than the inputs."""
        self._taken: dict[int, bool] = {}

    @classmethod
    def of(cls, layer: nn.Module, inputs: Tensor) -> Self:
        """The inputs may be tokens."""
        if not getattr(layer, "causal", True):
            raise NotCausal
        return cls(layer, inputs) if inputs.is_floating_point() else cls(*from_embedding(layer, inputs))

    def takes(self, length: int) -> bool:
        if length not in self._taken:
            self._taken[length] = False
            with suppress(Exception), torch.no_grad():
                self.layer(self._row(length))
                self._taken[length] = True
        return self._taken[length]

    def _row(self, length: int, centre: int = 0) -> Tensor:
        """One row of `length` steps, cut from the inputs laid end to end. The first input's middle is at `centre`."""
        flat, start = self.inputs.flatten(0, 1), max(0, self.length // 2 - centre) if centre else 0
        return flat[torch.arange(start, start + length, device=flat.device) % len(flat)][None]

    def declared(self, length: int) -> int | None:
        return declared_size(self.layer, mixed_channels(self.layer, self.inputs[:1]), length)

    @cached_property
    def signs(self) -> Signs:
        odd = self.length - 1 + self.length % 2  # A softmax over positions is then not mistaken for one over features.
        return read_signs(self.layer, self._row(odd if odd > 1 and self.takes(odd) else self.length))

    @cached_property
    def carried(self) -> Carried | None:
        """Longer rows are tried too, as a chunk may be longer than the inputs. An operator hides what it carries."""
        if self.signs.operators:
            return None
        first = self.length * math.ceil(_SHORTEST_TRACE / self.length)
        lengths = [first, *(n for n in (4 * first, 16 * first) if n <= _LONGEST_TRACE)]
        if self.signs.attends or not self.takes(first):
            lengths.insert(0, self.signs.length)
        return find_carried(self.layer, self.inputs, lengths)

    @property
    def looped(self) -> int:
        """What its code passes from chunk to chunk, or 0. The rank inside a chunk can be higher."""
        return self.carried.tensors if self.carried else 0

    @property
    def carried_numbers(self) -> int | None:
        """What its code keeps at the end of the inputs."""
        found, signs = self.carried, self.signs
        if not found or (found.cache and (signs.gaps or signs.reach < 0)):
            return None
        steps = self.length if signs.reach == signs.length - 1 else signs.reach - found.inputs
        return found.tensors + found.inputs * self.width + found.cache * steps

    @cached_property
    def directions(self) -> Tensor:
        """The directions of the output to differentiate: at most `width`, as more could not show a higher rank."""
        outputs = self.signs.outputs
        return torch.eye(outputs) if outputs <= self.width else nn.init.orthogonal_(torch.empty(self.width, outputs))

    @cached_property
    def rough(self) -> torch.dtype:
        """The type of the first window: float32, if the layer runs in it."""
        if self.inputs.dtype is not torch.float32:
            with suppress(Exception), torch.no_grad():
                copy.deepcopy(self.layer).float()(self._row(self.length).float())
                return torch.float32
        return self.inputs.dtype

    def _length_for(self, steps: int) -> int | None:
        """A length that holds the window and that the layer takes: it may need whole chunks, or one fixed length."""
        lengths = sorted({2 * steps, 1 << (2 * steps - 1).bit_length(), max(self.length, 2 * steps)})
        return next(filter(self.takes, lengths), None)

    def _seconds(self, steps: int, precise: bool, length: int = 0) -> float:
        side = steps * len(self.directions)
        passes, algebra = side * (length or 2 * steps) * token_seconds(self.layer), 5e-10 * side**2 * steps * self.width
        return math.inf if steps * self.width > _LARGEST else 3 * passes + 2 * algebra if precise else passes + algebra

    def _widest(self, most: int, seconds: float, precise: bool) -> int:
        """The most steps, up to `most`, that the layer takes and that cost no more. 0 if two do not."""
        for steps in range(most, 1, -1):
            if self._seconds(steps, precise) <= seconds:
                if not (length := self._length_for(steps)):
                    return self._widest(min(steps - 1, self.length // 2), seconds, precise)
                if self._seconds(steps, precise, length) <= seconds:
                    return steps
        return 0

    def _window(self, steps: int, precise: bool) -> Window:
        x = self._row(self._length_for(steps) or 0, centre=steps)
        x = x + _JITTER * self.inputs.square().mean().sqrt() * torch.randn_like(x)
        if precise or self.rough is torch.float64:
            with use_backend("reference"):  # float64 has no kernels, and on short rows this is the next fastest.
                layer = copy.deepcopy(self.layer).to(float64_device(x.device)).double()
                return Window(layer, doubled(x), steps, self.directions)
        layer = self.layer if x.dtype is self.rough else copy.deepcopy(self.layer).float()
        return Window(layer, x.to(self.rough), steps, self.directions)

    def _next(self, last: Window, budget: float) -> tuple[int, bool]:
        """The steps of the window to try next, or 0, and whether in float64."""
        directions = len(self.directions)
        enough = min(last.steps, 2 * last.rank // directions + 6)
        closer = not last.precise and self._widest(enough, budget, True) == enough
        known = self.signs.operator_numbers(0) * 8 // (7 * directions) + 3
        wider = self._widest(max(math.ceil(_WIDER * last.steps), known), budget, last.precise)
        wider = wider if wider >= 1.2 * last.steps and (last.steps < _ALL_STEPS or last.steps < known) else 0
        if not (closer or wider) or self.signs.caches_all:
            return 0, False
        if not last.precise and (last.is_settled or (not last.is_clear and last.growth < _RISING)):
            return enough if closer else 0, True
        return wider if last.growth else 0, last.precise

    def _windows(self, budget: float) -> list[Window]:
        """Ever wider windows while the rank rises, and then ones in float64, which shows weaker parts of the state."""
        precise = self.rough is torch.float64
        first = self._widest(_FIRST_STEPS, min(budget, _FIRST_SECONDS), precise)
        if not (steps := max(first, self._widest(4, budget, precise))):
            need = self._seconds(2, precise)
            raise BadInput(
                f"the least measurement needs about {need:.2g} s, and the budget is {budget:.2g} s"
                if need < math.inf
                else f"it is {self.width:,} wide, and at most {_LARGEST // 2:,} can be measured"
            )
        windows = [self._window(steps, precise)]
        with suppress(RuntimeError, TypeError, AssertionError, ValueError):  # It need not run in float64.
            while len(windows) < 2 or not windows[-2].is_settled:
                budget -= self._seconds(steps, precise)
                steps, precise = self._next(windows[-1], budget)
                if not steps:
                    break
                windows.append(self._window(steps, precise))
        # Constants that were rounded to float32 can make the rank in float64 rise for ever.
        rough = [window for window in windows if window.precise == windows[0].precise]
        later = [window for window in windows[len(rough) :] if window.growth < _LEVELLING]
        return rough + [window for window in later if window.is_settled or not rough[-1].is_settled]

    def _grows(self, best: Window, widest: Window, doubt: str | None) -> bool | None:
        """A rank that rises tells nothing by itself, as a large fixed state does the same until it is full."""
        signs, carried = self.signs, self.carried
        if signs.caches_all and signs.attends:  # It may attend within chunks that are longer than the inputs.
            longer = _LONGEST_TRACE + 1
            if self.takes(longer) and read_signs(self.layer, self._row(longer)).caches_all:
                return True
        elif signs.caches_all or (signs.has_long_kernel and best.growth >= _RISING):
            return True
        explained = best.rank <= signs.operator_numbers(self.length) + WIDEST * self.width
        if signs.operators and explained and not (signs.has_long_kernel or signs.attends):
            return False
        # A memory that ends where the row does may have been built for the row's length.
        kernel = signs.has_long_kernel or signs.convolves
        if signs.reaches_the_start and (widest.is_cut_off or (kernel and 2 * best.steps > self.length and not carried)):
            return None
        if carried and carried.cache:
            return None if signs.reaches_the_start or self.carried_numbers is None else False
        return False if doubt is None or (carried and (carried.tensors or carried.inputs)) else None

    def _doubt(self, window: Window, widest: Window) -> str | None:
        """Why the rank is only a lower bound."""
        recurrent = sum((op.order or 0) * channels for op, channels in self.signs.operators)
        kept = self.carried_numbers if self.carried and not self.carried.cache else recurrent
        if kept and kept > window.rank and (self.carried or window.is_settled):
            return f"its code carries {kept:,}, and gradients show only a part"
        if self.looped and kept and kept < window.rank:
            return f"this is inside a chunk, and from one chunk to the next its code carries {kept:,}"
        if not window.rank and self.signs.remembers:
            return f"it has a memory, but no gradient shows it within {window.steps} steps"
        if not window.rank and self.signs.reach < 0:
            return "its output does not depend on its input, as when a branch starts at zero"
        if widest.is_cut_off and self.signs.reach > widest.steps:
            return f"it reaches back further than the {widest.steps} steps that were measured"
        if window.is_settled:
            unseen = self.signs.detaches and self.carried_numbers != window.rank
            return "a part of it has no gradient" if unseen else None
        roomy = max(window.rank / _RISING, self.signs.operator_numbers(0)) < len(window.values)
        if roomy and not window.is_clear:
            return "the rest fades into rounding"
        limit = "the budget allows" if self._length_for(window.steps + 1) else "the layer takes"
        return f"it still rose at {window.steps} steps, which is all that {limit}"

    def state(self, budget: float) -> StateSize:
        windows = self._windows(budget)
        best, widest = max(reversed(windows), key=lambda w: (w.rank, w.is_clear)), max(windows, key=lambda w: w.steps)
        doubt, self.least = self._doubt(best, widest), best.rank_from(self.length)
        if grows := self._grows(best, widest, doubt):
            doubt = f"it grows with the length, and this is after {best.steps} steps"
        elif grows is None:
            doubt = doubt or "it may keep more on longer rows, or if it is built for them"
        claimed = self.declared(max(self.length, best.steps))
        return StateSize(
            size=best.rank,
            grows=grows,
            used=min(widest.used, best.rank),
            lower_bound=doubt is not None,
            reason=doubt,
            window=best.steps,
            declared=self.declared(self.length),
            above_declared=claimed is not None and (self.looped or best.rank) > claimed,
        )


def batch_first_hint(layer: nn.Module) -> str:
    time_first = any(getattr(part, "batch_first", None) is False for part in layer.modules())
    return ": build it with batch_first=True" if time_first else ""


def measure_state(
    layer: nn.Module, width: int | None = None, *, inputs: Tensor | None = None, budget: float = 20.0
) -> StateSize:
    """How many numbers a layer carries past a step, whether that grows with the length, and how many it uses.

    The layer maps [batch, length, width] to [batch, length, any], and is given `inputs` or else random ones.
    `budget` is an estimate of seconds on one core. Past it, the size is marked as a `lower_bound`.
    """
    if not isinstance(layer, nn.Module):
        raise BadInput(f"measure_state needs a layer that is built, such as MyLayer(32), not {layer!r:.60}")
    if inputs is None and (not isinstance(width, int) or width < 1):
        raise BadInput(f"give width, a whole number of at least 1, or inputs: width={width!r} is not one")
    if inputs is not None and not (
        inputs.ndim == 3 and inputs.is_floating_point() and inputs.numel() and width in (None, inputs.shape[2])
    ):
        raise BadInput(f"inputs must be real and [rows, length, {width or 'width'}], not {list(inputs.shape)}")
    if not budget > 0:
        raise BadInput(f"budget={budget} must be above 0")
    like = next((p for p in (*layer.parameters(), *layer.buffers()) if p.is_floating_point()), torch.empty(0))
    with observing(layer, like.device if inputs is None else inputs.device):
        if inputs is None:
            inputs = torch.randn(1, _RANDOM_LENGTHS[0], width or 0).to(like)
            inputs = inputs[:, : next(filter(Measurement(layer, inputs).takes, _RANDOM_LENGTHS), None)]
        try:
            return Measurement.of(layer, inputs).state(budget)
        except NotCausal as fault:
            raise BadInput(f"{fault}{batch_first_hint(layer)}") from None
