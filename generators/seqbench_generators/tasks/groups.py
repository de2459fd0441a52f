"""State tracking: the running product in a group (Merrill, Petty and Sabharwal, 2024; Grazzi et al., 2025)."""

import itertools
import math
from abc import abstractmethod
from functools import cache
from typing import ClassVar, Literal, Self

import numpy as np
from pydantic import Field, model_validator

from seqbench_generators.floors import accuracy_floor
from seqbench_generators.jit import kernel
from seqbench_generators.rng import Array, below
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import MAX_LENGTH, Column, Preset, Presets, Rows, Task, integers


def _published(**params: object) -> Preset:
    return Preset(params, Rows(100_000, 1000, 2000), "state-tracking")


class RunningProduct(Task):
    """A token is a uniformly drawn element, and the target is the product of all so far."""

    seq_len: int = Field(ge=1, le=MAX_LENGTH)
    scored: Literal["all", "later-half"] = "all"
    """`later-half` trains on every step, and gives a shortcut over the first ones nothing in validation and test."""

    @property
    @abstractmethod
    def products(self) -> Array:
        """[a, b] is a followed by b. Element 0 is the identity."""

    @property
    def drawn(self) -> Array:
        """The elements that inputs are drawn from."""
        return np.arange(self.outputs)

    @property
    def input_column(self) -> Column:
        return integers(self.seq_len, 0, self.outputs - 1)

    @property
    def target_column(self) -> Column:
        return integers(self.seq_len, 0 if self.scored == "all" else IGNORE, self.outputs - 1)

    @property
    def tokens(self) -> int:
        return self.outputs

    @property
    def outputs(self) -> int:
        return len(self.products)

    @property
    def log_distinct_rows(self) -> float:
        return self.seq_len * math.log(len(self.drawn))

    def floor(self) -> float:
        return 1 / self.outputs

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        _fill(rngs, inputs, targets, self.products, self.drawn)

    def fill_held_out(self, rngs: Array, inputs: Array, targets: Array) -> None:
        self.fill(rngs, inputs, targets)
        if self.scored == "later-half":
            targets[:, : self.seq_len // 2] = IGNORE


class Parity(RunningProduct):
    """Tell whether an odd number of the bits so far are 1."""

    name = "parity"
    presets: ClassVar[Presets] = {"mini": Preset({"seq_len": 32}, recipe="mini-small"), "paper": _published(seq_len=40)}

    @property
    def products(self) -> Array:
        return _products(2, False)


class Permutations(RunningProduct):
    """Compose the permutations so far, in S3, A5 or S5."""

    name = "permutations"
    presets: ClassVar[Presets] = {
        "mini": Preset({"seq_len": 16, "group": "s3"}, recipe="mini-small"),
        "s3": _published(seq_len=32, group="s3"),
        "a5": _published(seq_len=32, group="a5"),
        "paper": _published(seq_len=32, group="s5"),
        "swaps-mini": Preset({"seq_len": 16, "group": "s5", "swaps": True}, recipe="mini-small"),
        "swaps": _published(seq_len=32, group="s5", swaps=True),
    }

    group: Literal["s3", "a5", "s5"]
    swaps: bool = False
    """Whether each input is the identity or exchanges two places."""

    @model_validator(mode="after")
    def _has_swaps(self) -> Self:
        if self.swaps and self.group == "a5":
            raise ValueError("swaps=true needs group=s3 or group=s5, as a swap is odd and A5 has none")
        return self

    @property
    def drawn(self) -> Array:
        return _swaps(int(self.group[1])) if self.swaps else super().drawn

    def floor(self) -> float:
        """The first few swaps have not yet mixed the group."""
        return accuracy_floor(self) if self.swaps else super().floor()

    @property
    def products(self) -> Array:
        return _products(int(self.group[1]), self.group[0] == "a")


@cache
def _swaps(degree: int) -> Array:
    moved = (np.array(list(itertools.permutations(range(degree)))) != np.arange(degree)).sum(1)
    return np.flatnonzero(moved <= 2)


@cache
def _products(degree: int, even_only: bool) -> Array:
    """Elements are numbered in lexicographic order."""

    def is_even(permutation: tuple[int, ...]) -> bool:
        return sum(a > b for a, b in itertools.combinations(permutation, 2)) % 2 == 0

    elements = [p for p in itertools.permutations(range(degree)) if is_even(p) or not even_only]
    numbers = {element: number for number, element in enumerate(elements)}
    return np.array([[numbers[tuple(b[i] for i in a)] for b in elements] for a in elements])


@kernel
def _fill(rngs: Array, inputs: Array, targets: Array, products: Array, drawn: Array) -> None:
    for b in range(len(rngs)):
        rng, product = rngs[b], 0
        for i in range(inputs.shape[1]):
            element = drawn[below(rng, len(drawn))]
            product = products[product, element]
            inputs[b, i], targets[b, i] = element, product
