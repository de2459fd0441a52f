"""The task of a folder that `seqbench import` made. It describes the rows, and only the folder has them."""

import re
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
from pydantic import Field

from seqbench.core.errors import BadInput
from seqbench.core.names import validate
from seqbench.tasks.imported_scoring import Perplexity, RowAccuracy, RowR2, StepR2
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE, Accuracy, Scoring
from seqbench_generators.task import MAX_LENGTH, MAX_VOCAB, Column, Preset, Presets, Task, integers

PRESET = "imported"

Goal = Literal["row-label", "step-labels", "row-numbers", "step-numbers", "next"]
GOALS: tuple[Goal, ...] = get_args(Goal)
_SCORINGS: dict[str, type[Scoring]] = dict(zip(GOALS, (RowAccuracy, Accuracy, RowR2, StepR2, Perplexity), strict=True))


class Imported(Task):
    """Rows that seqbench did not generate."""

    presets: ClassVar[Presets] = {PRESET: Preset({})}

    preset: str = PRESET
    goal: Goal
    bidirectional: bool
    steps: int = Field(ge=1, le=MAX_LENGTH)
    ragged: bool
    vocab_size: int | None = Field(ge=1, le=MAX_VOCAB)
    input_size: int = Field(ge=1, le=MAX_LENGTH)
    output_size: int = Field(ge=1, le=MAX_VOCAB)
    ngram: int | None = Field(ge=1, le=64)
    stated_floor: float = Field(ge=0)
    source_hash: str
    """A hash of the rows as they were read."""
    vocabulary_hash: str

    def __reduce__(self) -> tuple[Any, ...]:
        return imported, (self.name, self.params)

    @property
    def input_column(self) -> Column:
        if self.vocab_size:
            return integers(self.steps, 0, self.vocab_size - 1)
        return Column((self.steps, self.input_size), np.dtype(np.float32))

    @property
    def target_column(self) -> Column:
        steps = 1 if self.pooled else self.steps
        if self.goal.endswith("numbers"):
            return Column((steps, self.output_size), np.dtype(np.float32))
        return integers(steps, IGNORE, self.output_size - 1)

    @property
    def tokens(self) -> int | None:
        return self.vocab_size

    @property
    def outputs(self) -> int:
        return self.output_size

    @property
    def padded(self) -> bool:
        return self.ragged

    def floor(self) -> float:
        return self.stated_floor

    @property
    def settable(self) -> dict[str, Any]:
        return {}

    @property
    def can_draw(self) -> bool:
        return False

    def at_length(self, length: int) -> Self:
        raise ValueError("imported rows have one length: import them again with --length")

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        raise BadInput(f"the folder of {self.label} has moved or changed, and only it has the rows: put it back")


@cache
def _kind(name: str, goal: str, causal: bool) -> type[Imported]:
    attributes = {"name": name, "scoring": _SCORINGS.get(goal), "causal": causal, "pooled": goal.startswith("row")}
    return type("Imported", (Imported,), attributes | {"__doc__": Imported.__doc__, "__module__": __name__})


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,79}", name):
        raise BadInput(f"{name!r} cannot name a dataset: give --name up to 80 letters, digits, dots and dashes")


def imported(name: str, params: Mapping[str, Any]) -> Imported:
    check_name(name)
    return validate(_kind(name, str(params.get("goal")), not params.get("bidirectional")), params, "task")
