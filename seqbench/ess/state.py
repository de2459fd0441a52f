"""The state of any differentiable layer, from outside.

If the past reaches the future only through a state, the Jacobian from one to the other has no higher rank than that
state has numbers. The layer's signs and its trace tell whether that rank is all of the state, and whether it grows.
"""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from typing import Self

import torch
from torch import Tensor, nn

from seqbench.core.devices import seed_all
from seqbench.core.errors import BadInput
from seqbench.ess.jacobian import RISING, NotCausal, Rows, Search, Window
from seqbench.ess.reading import declared_size, mixed_channels
from seqbench.ess.running import FromEmbedding, undisturbed
from seqbench.ess.signs import Signs
from seqbench.ess.trace import Carried, find_carried
from seqbench.records.result import StateSize
from seqbench_baselines.stepping import WIDEST

_RANDOM_LENGTHS = (256, 128, 64, 32, 16, 8)
_SHORTEST_TRACE, _LONGEST_TRACE = 64, 2048


def token_seconds(layer: nn.Module) -> float:
    """Estimated seconds a token for a backward pass to the input, with kernels as fast as the baselines'."""
    return 1e-6 + 1.2e-10 * sum(p.numel() for p in layer.parameters())


@contextmanager
def observing(layer: nn.Module, device: torch.device) -> Iterator[None]:
    """In evaluation mode and with gradients, repeatably, and leaving the layer and the random state as they were."""
    with undisturbed(layer, device), torch.enable_grad():
        seed_all(0)
        layer.eval()
        yield


class Measurement(Rows):
    """Measures one layer's state. Use it only inside `observing`."""

    least = 0
    """The rank that `state` found for a past no longer than the inputs."""

    @classmethod
    def of(cls, layer: nn.Module, inputs: Tensor) -> Self:
        """The inputs may be tokens."""
        if not getattr(layer, "causal", True):
            raise NotCausal
        if inputs.is_floating_point():
            return cls(layer, inputs)
        embedded = FromEmbedding(layer, inputs)
        return cls(embedded, embedded.embedding(inputs))

    def state(self, budget: float) -> StateSize:
        windows = Search(self, self.signs, token_seconds(self.layer)).windows(budget)
        best = max(reversed(windows), key=lambda window: (window.rank, window.is_clear))
        widest = max(windows, key=lambda window: window.steps)
        self.least = best.rank_from(self.length)
        doubt = self._doubt(best, widest)
        grows = self._grows(best, widest, doubt)
        if grows:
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

    def declared(self, length: int) -> int | None:
        return declared_size(self.layer, mixed_channels(self.layer, self.inputs[:1]), length)

    @cached_property
    def signs(self) -> Signs:
        odd = self.length - 1 + self.length % 2  # A softmax over positions is then not mistaken for one over features.
        return Signs(self.layer, self.row(odd if odd > 1 and self.takes(odd) else self.length))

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
        roomy = max(window.rank / RISING, self.signs.operator_numbers(0)) < len(window.values)
        if roomy and not window.is_clear:
            return "the rest fades into rounding"
        limit = "the budget allows" if self.length_for(window.steps + 1) else "the layer takes"
        return f"it still rose at {window.steps} steps, which is all that {limit}"

    def _grows(self, best: Window, widest: Window, doubt: str | None) -> bool | None:
        """A rank that rises tells nothing by itself, as a large fixed state does the same until it is full."""
        signs, carried = self.signs, self.carried
        if signs.caches_all and signs.attends:  # It may attend within chunks that are longer than the inputs.
            longer = _LONGEST_TRACE + 1
            if self.takes(longer) and Signs(self.layer, self.row(longer)).caches_all:
                return True
        elif signs.caches_all or (signs.has_long_kernel and best.growth >= RISING):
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
            inputs = inputs[:, : next(filter(Rows(layer, inputs).takes, _RANDOM_LENGTHS), None)]
        try:
            return Measurement.of(layer, inputs).state(budget)
        except NotCausal as fault:
            raise BadInput(f"{fault}{batch_first_hint(layer)}") from None
