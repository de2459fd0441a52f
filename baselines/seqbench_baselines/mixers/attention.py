"""Softmax attention."""

from pydantic import PositiveInt
from torch import Tensor

from seqbench_baselines.mixers.base import KeyedMixer, State
from seqbench_baselines.operators.attention import Attention


class SoftmaxAttention(KeyedMixer):
    """T[i,j] = softmax_j(q[i]·k[j] / sqrt(d/h)), with RoPE on q and k. TSS is i."""

    window: int | None = None

    def __init__(self, width: int, heads: PositiveInt = 2, rope: bool = True) -> None:
        super().__init__(width, heads, rope)

    def operator(self, x: Tensor) -> Attention:
        return Attention(*self.queries_keys(x), self.window)

    def advance(self, x: Tensor, value: Tensor, state: State) -> tuple[Tensor, State]:
        cache = None if state.memory is None or state.extra is None else (state.extra, state.memory)
        y, (keys, values) = Attention(*self.queries_keys(x, state.position), self.window).step(value, cache)
        return y, state._replace(memory=values, extra=keys)


class LocalAttention(SoftmaxAttention):
    """Softmax attention over i - window ≤ j ≤ i. TSS is min(i, window)."""

    def __init__(self, width: int, heads: PositiveInt = 2, rope: bool = True, window: PositiveInt = 16) -> None:
        super().__init__(width, heads, rope)
        self.window = window
