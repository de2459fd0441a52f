"""What every mixer is: values, an operator that mixes them, and a way back to the model's width."""

from abc import ABC, abstractmethod
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from seqbench_baselines.functional import rotary
from seqbench_baselines.kernels.fused import is_stock
from seqbench_baselines.operators.base import Operator
from seqbench_baselines.operators.recurrence import Recurrence
from seqbench_baselines.stepping import WIDEST, ByOperators, by_operators


class State(NamedTuple):
    """What a mixer carries from one step to the next."""

    position: int = 0
    memory: Tensor | None = None
    """[batch, heads, size, channels]. This is the state that TSS counts."""
    extra: Tensor | None = None
    """What is needed to make T's next row, if anything: attention's keys, or a denominator's sum."""


class Mixer(nn.Module, ABC):
    """A layer from [batch, length, width] to the same: output(operator(x) · values(x)).

    Only `operator` must be written. By default the values are x, split among the operator's `heads`.
    """

    causal = True

    def __init__(self, width: int, heads: int = 1) -> None:
        super().__init__()
        if heads < 1 or width % heads:
            nearest = min((h for h in range(1, width + 1) if width % h == 0), key=lambda h: abs(h - heads))
            raise ValueError(f"heads={heads} must divide width={width}: use heads={nearest}")
        self.width, self.heads = width, heads

    @abstractmethod
    def operator(self, x: Tensor) -> Operator: ...

    def values(self, x: Tensor) -> Tensor:
        return self.split(x)

    def output(self, y: Tensor, x: Tensor) -> Tensor:
        return self.merge(y)

    def forward(self, x: Tensor) -> Tensor:
        return self.output(self.operator(x).apply(self.values(x)), x)

    def step(self, x: Tensor, state: Any = None) -> tuple[Tensor, Any]:
        """`forward`, one position at a time: x is [batch, width], and the first state is None.

        Without an `advance`, its operator takes the step, once a trial has shown that its features allow that.
        """
        if type(self).advance is Mixer.advance:
            if state is not None:
                return ByOperators(self, state.window)(x, state)
            trial = torch.randn(2, 2 * WIDEST, x.shape[1], generator=torch.Generator().manual_seed(0))
            return by_operators(self, trial.to(x))(x, None)
        x, state = x[:, None], state or State()
        y, state = self.advance(x, self.values(x), state)
        return self.output(y, x)[:, 0], state._replace(position=state.position + 1)

    def advance(self, x: Tensor, value: Tensor, state: State) -> tuple[Tensor, State]:
        """The mixing of one step, where x and value have length 1."""
        raise NotImplementedError(f"{type(self).__name__} has no step-by-step form")

    def split(self, x: Tensor) -> Tensor:
        return torch.unflatten(x, -1, (self.heads, -1)).transpose(1, 2)  # [batch, heads, length, features]

    def merge(self, y: Tensor) -> Tensor:
        return y.transpose(1, 2).flatten(2)  # [batch, length, features]


class ProjectedMixer(Mixer):
    """A mixer whose values, and whose output, go through a linear map.

    The second starts as the transpose of the first, so a new layer roughly copies what it attends to.
    """

    def __init__(self, width: int, heads: int = 1) -> None:
        super().__init__(width, heads)
        self.to_values = nn.Linear(width, width, bias=False)
        self.to_output = nn.Linear(width, width, bias=False)
        self.to_output.weight = nn.Parameter(self.to_values.weight.detach().T.clone().contiguous())

    def values(self, x: Tensor) -> Tensor:
        return self.split(self.to_values(x))

    def output(self, y: Tensor, x: Tensor) -> Tensor:
        out: Tensor = self.to_output(self.merge(y))
        return out


class KeyedMixer(ProjectedMixer):
    """A projected mixer with queries and keys of `key_size` numbers a head, and optionally RoPE."""

    def __init__(self, width: int, heads: int, rope: bool, key_size: int | None = None) -> None:
        super().__init__(width, heads)
        self.rope, self.key_size = rope, key_size or width // heads
        self.to_queries = nn.Linear(width, heads * self.key_size, bias=False)
        self.to_keys = nn.Linear(width, heads * self.key_size, bias=False)

    def features(self, x: Tensor, start: int) -> Tensor:
        """What becomes of projected queries and keys alike, the first of which is at position `start`."""
        return rotary(x, start) if self.rope else x

    def queries_keys(self, x: Tensor, start: int = 0, scale: float = 1.0) -> tuple[Tensor, Tensor]:
        """They are made together, as twice the heads, which halves the operations. `scale` is for the queries' map."""
        queries, keys = self.to_queries, self.to_keys
        if is_stock(queries, nn.Linear) and is_stock(keys, nn.Linear) and queries.bias is keys.bias is None:
            both = F.linear(x, torch.cat([queries.weight if scale == 1 else queries.weight * scale, keys.weight]))
        else:
            both = torch.cat([queries(x) * scale, keys(x)], -1)
        q, k = self.features(torch.unflatten(both, -1, (2 * self.heads, -1)).transpose(1, 2), start).chunk(2, 1)
        return q, k


class RecurrentMixer(KeyedMixer):
    """A keyed mixer over a Recurrence whose features at a step depend on that step alone."""

    @abstractmethod
    def recurrence(self, x: Tensor, start: int) -> Recurrence:
        """The operator of the steps in x, the first of which is at position `start`."""

    def operator(self, x: Tensor) -> Recurrence:
        return self.recurrence(x, 0)

    def advance(self, x: Tensor, value: Tensor, state: State) -> tuple[Tensor, State]:
        y, memory = self.recurrence(x, state.position).step(value, state.memory)
        return y, state._replace(memory=memory)
