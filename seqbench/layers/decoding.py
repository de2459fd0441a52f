"""A model one position at a time: how each mixer can take a step, and what it carries to the next."""

import copy
from collections import deque
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqbench.ess.reading import has_method
from seqbench.ess.running import mixer_inputs
from seqbench_baselines.backbones import Backbone
from seqbench_baselines.mixers.base import Mixer
from seqbench_baselines.operators.base import listening
from seqbench_baselines.outputs import output_of
from seqbench_baselines.stepping import Carried, NoSteps, Step, by_operators, checked_state

_TRIED, _MOST_STEPS = 12, 4096
_MOST_NUMBERS = 2**24


class WrongStep(NoSteps):
    """A layer's own step runs, and gives other outputs than its forward."""


class Stepper(NamedTuple):
    step: Step
    method: str

    def state_at(self, x: Tensor, position: int) -> Any:
        """The state after so many steps of x, or one that has its sizes.

        A layer's own state is opaque, and may grow only now and then, so it takes real steps.
        """
        state, half = None, 0
        for done in range(1, min(position, _MOST_STEPS) + 1):
            state = self.step(x[:, done - 1].clone(), state)[1]
            if isinstance(state, Carried) and done >= state.window:
                return state.skipped_to(position)
            half = numbers_in(state) if done == _MOST_STEPS // 2 else half
        if position > _MOST_STEPS and numbers_in(state) != half:
            raise NoSteps(f"its own state still grows after {_MOST_STEPS:,} steps, and no more are taken")
        return state


def _tensors(state: Any, seen: set[int]) -> Iterator[Tensor]:
    if id(state) in seen or isinstance(state, nn.Module | type):
        return
    seen.add(id(state))
    if isinstance(state, Tensor):
        yield state
        return
    named = state if isinstance(state, dict) else getattr(state, "__dict__", {})
    for part in state if isinstance(state, tuple | list | deque) else named.values():
        yield from _tensors(part, seen)


def numbers_in(state: Any) -> int:
    """Real numbers, in all rows. Counters are left out."""
    return sum(t.numel() * (2 if t.is_complex() else t.is_floating_point()) for t in _tensors(state, set()))


def bytes_in(state: Any) -> int:
    return sum(t.nbytes for t in _tensors(state, set()) if t.is_complex() or t.is_floating_point())


def _with_state(layer: nn.Module, x: Tensor, state: Any) -> tuple[Tensor, Any]:
    y, state = layer(x[:, None]) if state is None else layer(x[:, None], state)
    return y[:, 0], state


def _own_ways(layer: Any, returned: Any) -> Iterator[Stepper]:
    """Those that its author wrote. The step of seqbench's own mixers does not count."""
    methods = [getattr(type(layer), name) for name in ("step", "advance")] if isinstance(layer, Mixer) else []
    written = not methods or any(not method.__module__.startswith("seqbench_baselines.") for method in methods)
    if written and has_method(layer, "step", 2):
        yield Stepper(layer.step, "its step")
    returns_state = isinstance(returned, tuple) and len(returned) == 2 and returned[1] is not None
    if returns_state and has_method(layer, "forward", 2):
        yield Stepper(partial(_with_state, layer), "the state that it returns")


@torch.no_grad()
def find_stepper(layer: Any, inputs: Tensor) -> Stepper:
    """The first way that reproduces the layer, which is in evaluation mode, on the start of `inputs`."""
    applied: list[int] = []
    with listening(lambda op, values: applied.append((op.order or 0) * values[0, :, 0].numel())):
        returned = layer(inputs[:2].clone())
    if sum(applied) > _MOST_NUMBERS:
        raise NoSteps(f"a row's state has {sum(applied):,} numbers, and the limit is {_MOST_NUMBERS:,}")
    x, wanted = inputs[:2, :_TRIED], output_of(returned)[:, :_TRIED]
    ways, faults = list(_own_ways(layer, returned)), []
    for way in ways:
        try:
            checked_state(way.step, x, wanted)
        except NoSteps as difference:
            if way.step == getattr(layer, "step", None):  # The layer's author should hear that its step is wrong.
                raise WrongStep(f"its step {difference}") from None
        except Exception as error:
            faults.append(f"decoding by {way.method} raised {error!r:.120}")
        else:
            return way
    try:
        step = by_operators(layer, inputs[:2], _TRIED)
    except NoSteps as reason:
        if isinstance(layer, Mixer) and type(layer).advance is not Mixer.advance and not ways:
            with suppress(NoSteps):
                checked_state(layer.step, x, wanted)
                return Stepper(layer.step, "its step")
        raise NoSteps(f"{faults[0] if faults else 'it has no step(x, state)'}, and {reason}") from None
    return Stepper(step, "its operators" + (f", from its last {step.window} inputs" if step.window > 1 else ""))


class Decoder:
    """A whole causal model, for rows as long as `inputs`. Its state holds each block's last inputs and its mixer's."""

    def __init__(self, model: nn.Module, inputs: Tensor) -> None:
        if isinstance(model, Backbone) and (model.bottleneck or model.pooled):
            raise NoSteps("the task's answers come from the whole row, not position by position")
        self.model, self.mixers = model.eval(), []
        for index, _, mixer, x in mixer_inputs(model, inputs):
            try:
                self.mixers.append((find_stepper(mixer, x), x))
            except NoSteps as reason:
                raise NoSteps(f"{type(mixer).__name__} in layer {index}: {reason}") from None
        self.method = "; ".join(dict.fromkeys(stepper.method for stepper, _ in self.mixers))

    def __call__(self, inputs: Tensor, state: Any) -> tuple[Tensor, Any]:
        if not isinstance(self.model, Backbone):
            return self.mixers[0][0].step(inputs, state)
        x, after = self.model.encoder(inputs), []
        for index, (block, (stepper, _)) in enumerate(zip(self.model.blocks, self.mixers, strict=True)):
            earlier, own = state[index] if state else (x[:, None][:, :0], None)
            x, earlier, own = block.step(x, earlier, stepper.step, own)  # type: ignore[operator]
            after.append((earlier, own))
        return self.model.predict(self.model.norm(x)), after

    def state_at(self, position: int, rows: int) -> Any:
        """A state with the sizes that the model's has after `position` steps."""
        states = [stepper.state_at(x[:1].expand(rows, *x.shape[1:]), position) for stepper, x in self.mixers]
        if not isinstance(self.model, Backbone):
            return states[0]
        kept = min(position, self.model.blocks[0].looks_back)  # type: ignore[type-var]
        return [(x[:1, :kept].repeat(rows, 1, 1), own) for (_, x), own in zip(self.mixers, states, strict=True)]

    def copied(self, state: Any) -> Any:
        """A deep copy of the state, as a layer's own step may change it in place."""
        return copy.deepcopy(state, {id(module): module for module in self.model.modules()})
