"""A layer one position at a time, from its `forward` alone.

Forward runs on the last few inputs, and each operator that it applies takes one step from its state instead. That is
right only if the features look no further back, so it is always compared with the parallel form.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqbench_baselines.operators.base import Operator, listening, standing_in
from seqbench_baselines.operators.convolution import Convolution
from seqbench_baselines.outputs import output_of

Step = Callable[[Tensor, Any], tuple[Tensor, Any]]
"""From one position's inputs and a state, at first None, to its outputs and the next state."""

WIDEST = 8


class NoSteps(NotImplementedError):
    """A layer cannot be run one position at a time. The message says why."""


class Carried(NamedTuple):
    position: int
    window: int
    inputs: Tensor
    """The last window - 1."""
    memories: tuple[Any, ...]
    """One for each operator."""
    reaches: tuple[float | None, ...]
    """How many steps each memory keeps at most, or None for a recurrence."""

    def skipped_to(self, position: int) -> "Carried":
        """A state with the sizes that it would have there, for timing and counting. Its numbers mean nothing."""

        def longer(memory: Any, reach: float | None) -> Any:
            if isinstance(memory, tuple):
                return tuple(longer(part, reach) for part in memory)
            if not reach:
                return memory
            return memory[..., torch.arange(int(min(position, reach)), device=memory.device) % memory.shape[-2], :]

        return self._replace(position=position, memories=tuple(map(longer, self.memories, self.reaches)))


class ByOperators:
    """`kernels` holds, by their order, convolutions that were made for the whole length."""

    def __init__(self, layer: nn.Module, window: int, kernels: dict[int, Operator] | None = None) -> None:
        self.layer, self.window, self.kernels = layer, window, kernels or {}

    def __call__(self, x: Tensor, state: Carried | None) -> tuple[Tensor, Carried]:
        recent = x[:, None] if state is None else torch.cat([state.inputs, x[:, None]], 1)
        position = state.position if state else 0
        memories: list[Any] = []
        reaches: list[float | None] = []

        def step(op: Operator, values: Tensor) -> Tensor:
            op = self.kernels.get(len(memories), op)
            y, memory = op.step(values[:, :, -1:], state.memories[len(memories)] if state else None)
            memories.append(memory)
            reaches.append(None if op.order else torch.inf if op.reach is None else op.reach)
            return y.expand_as(values).contiguous()

        with standing_in(step, first_position=position + 1 - recent.shape[1]):
            y = output_of(self.layer(recent.clone()))
        kept = recent[:, max(0, recent.shape[1] + 1 - self.window) :]
        return y[:, -1], Carried(position + 1, self.window, kept, tuple(memories), tuple(reaches))


def checked_state(step: Step, x: Tensor, wanted: Tensor) -> Any:
    """The state after all of x, if `step` gives what is `wanted` at each position."""
    share = 5e-2 if wanted.dtype.itemsize < 4 else 1e-2 if wanted.is_cuda else 1e-3  # A GPU may use TF32.
    usual, state = wanted.norm() / wanted.shape[1] ** 0.5, None
    for position in range(x.shape[1]):
        y, state = step(x[:, position].clone(), state)
        if y.shape != wanted[:, position].shape:
            raise ValueError(f"a step must return {list(wanted[:, position].shape)}, not {list(y.shape)}")
        if not (error := (y - wanted[:, position]).norm()) <= share * usual.maximum(wanted[:, position].norm()):
            raise NoSteps(f"differs from the parallel form by {float(error / usual):.1%} at position {position}")
    return state


@torch.no_grad()
def by_operators(layer: nn.Module, x: Tensor, steps: int | None = None) -> ByOperators:
    """With the narrowest window that reproduces layer(x). If only its first `steps` are tried, x is as long as any
    input that is to come, and its convolutions are kept.
    """
    applied: list[Operator] = []
    with listening(lambda op, _: applied.append(op)):
        wanted = output_of(layer(x.clone()))
    if not applied:
        raise NoSteps("it applies no seqbench operator")
    kernels: dict[int, Operator] = {i: op for i, op in enumerate(applied) if steps and isinstance(op, Convolution)}
    for window in range(1, WIDEST + 1):
        try:
            checked_state(step := ByOperators(layer, window, kernels), x[:, :steps], wanted[:, :steps])
        except NoSteps as difference:
            reason = f"its features depend on the position, or on more than {WIDEST} inputs: stepping {difference}"
        except NotImplementedError as error:
            raise NoSteps(str(error)) from None
        except Exception as error:
            reason = f"running it on a few inputs raised {error!r:.120}"
        else:
            return step
    raise NoSteps(reason)
