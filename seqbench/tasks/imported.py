"""The task of a folder that `seqbench import` made, and the ways of scoring that only such rows need."""

import math
import re
from collections.abc import Mapping
from functools import cache
from typing import Any, ClassVar, Literal, Self, get_args

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view
from pydantic import Field

from seqbench.core.errors import BadInput
from seqbench.core.names import validate
from seqbench_generators.facts import Facts
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE, R2, Accuracy, Metrics, Scoring, Tensor
from seqbench_generators.task import MAX_LENGTH, MAX_VOCAB, Column, Preset, Presets, Task, integers

PRESET = "imported"

Goal = Literal["row-label", "step-labels", "row-numbers", "step-numbers", "next"]
GOALS: tuple[Goal, ...] = get_args(Goal)
_FEW_LABELS = 32
_LARGEST_LOSS = 700.0  # Its exponential is still finite.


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

    def facts(self, inputs: Array, targets: Array) -> Facts:
        is_few = "label" in self.goal and self.outputs <= _FEW_LABELS
        return {"label": np.broadcast_to(targets.astype(str), self.steps)} if is_few else {}

    def at_length(self, length: int) -> Self:
        raise ValueError("imported rows have one length: import them again with --length")

    def fill(self, rngs: Array, inputs: Array, targets: Array) -> None:
        raise BadInput(f"the folder of {self.label} has moved or changed, and only it has the rows: put it back")


@cache
def _kind(name: str, goal: str, causal: bool) -> type[Imported]:
    scorings = dict[str, type[Scoring]](zip(GOALS, (RowAccuracy, Accuracy, RowR2, StepR2, Perplexity), strict=True))
    attributes = {"name": name, "scoring": scorings.get(goal), "causal": causal, "pooled": goal.startswith("row")}
    return type("Imported", (Imported,), attributes | {"__doc__": Imported.__doc__, "__module__": __name__})


def check_name(name: str) -> None:
    if not re.fullmatch(r"\w[\w.-]{0,79}", name):
        raise BadInput(f"{name!r} cannot name a dataset: give --name up to 80 letters, digits, dots and dashes")


def imported(name: str, params: Mapping[str, Any]) -> Imported:
    check_name(name)
    return validate(_kind(name, str(params.get("goal")), not params.get("bidirectional")), params, "task")


class RowAccuracy(Accuracy):
    layout = "A row has one label."

    def scored(self, targets: Array) -> tuple[Array, Array]:
        last = np.arange(self.task.length) == self.task.length - 1
        return np.broadcast_to(last, (len(targets), len(last))), targets[:, 0].astype(np.int64)

    def forms(self) -> dict[tuple[int, ...], str]:
        return {(): "labels", (1,): "like the targets", (self.task.outputs,): "logits"}

    def from_file(self, given: Array, targets: Array) -> tuple[Array, Array, str]:
        are_logits = given[0].size > 1
        return super().from_file(given[:, None] if are_logits else given.reshape(-1, 1), targets)

    def metrics(self) -> Metrics:
        return {key: value for key, value in super().metrics().items() if key != "exact_accuracy"}


class RowR2(R2):
    layout = "A row has one vector of targets."

    def forms(self) -> dict[tuple[int, ...], str]:
        one: dict[tuple[int, ...], str] = {(): "one number"} if self.size == 1 else {}
        return one | {(self.size,): "the row's numbers", (1, self.size): "like the targets"}


class StepR2(R2):
    layout = "A step whose targets are NaN is not scored."

    def scored(self, targets: Array) -> tuple[Array, Array]:
        mask = ~np.isnan(targets[..., 0])
        return mask, targets[mask]

    def from_outputs(self, outputs: Tensor, targets: Array) -> Array:
        predictions = np.zeros_like(targets)
        predictions[self.scored(targets)[0]] = outputs.cpu().numpy()
        return predictions

    def from_file(self, given: Array, targets: Array) -> tuple[Array, Array, str]:
        guesses, valid, rule = super().from_file(given, targets)
        return guesses, valid | np.isnan(targets), rule

    def add(self, inputs: Array, targets: Array, predictions: Array) -> None:
        scored = ~np.isnan(targets)
        super().add(inputs, np.where(scored, targets, 0), np.where(scored, predictions, 0))
        self.values += int(scored.sum()) - targets.size


class Perplexity(Accuracy):
    """A prediction is the natural log of the probability that was given to the target."""

    metric, layout = "perplexity", f"A target is the next token, or {IGNORE} on padding."
    each_target = "perplexity"

    def __init__(self, task: Task) -> None:
        super().__init__(task)
        self.losses, self.counts = np.zeros(2), np.zeros(2, np.int64)
        """Index 1 is for the tokens that complete a repeated n-gram, and index 0 for the rest."""

    def from_outputs(self, outputs: Tensor, targets: Array) -> Array:
        mask, labels = self.scored(targets)
        predictions = np.zeros(targets.shape)
        predictions[mask] = outputs.log_softmax(-1)[np.arange(len(labels)), labels].cpu().numpy()
        return predictions

    def forms(self) -> dict[tuple[int, ...], str]:
        length, outputs = self.task.length, self.task.outputs
        return {
            (length,): "the natural log of each target's probability",
            (length, outputs): "logits",
            (length, outputs - 1): "logits without the padding's",
        }

    def from_file(self, given: Array, targets: Array) -> tuple[Array, Array, str]:
        from scipy.special import log_softmax

        if given.ndim > targets.ndim:
            with np.errstate(invalid="ignore"):
                logs = log_softmax(given.astype(np.float64), -1)
            given = np.take_along_axis(logs, np.maximum(targets, 0)[..., None], -1)[..., 0]
        valid = np.isfinite(given) & (given <= 0)
        return given, valid | (targets == IGNORE), "must give the target a finite log-probability, which is at most 0"

    def add(self, inputs: Array, targets: Array, predictions: Array) -> None:
        scored = targets != IGNORE
        kinds = repeats(inputs, targets, self.task.params["ngram"])[scored]
        self.losses -= np.bincount(kinds, predictions[scored].astype(np.float64), 2)
        self.counts += np.bincount(kinds, minlength=2)

    def errors(self, targets: Array, predictions: Array) -> Array:
        return -np.asarray(predictions[targets != IGNORE], np.float64)

    @staticmethod
    def from_error(mean: float) -> float:
        return math.exp(min(_LARGEST_LOSS, mean))

    def metrics(self) -> Metrics:
        def perplexity(loss: float, count: int) -> float | None:
            return self.from_error(loss / count) if count else None

        loss, count = float(self.losses.sum()), int(self.counts.sum())
        return {
            "perplexity": perplexity(loss, count),
            "bits_per_token": loss / count / math.log(2),
            "repeat_perplexity": perplexity(self.losses[1], self.counts[1]),
            "other_perplexity": perplexity(self.losses[0], self.counts[0]),
            "repeat_share": int(self.counts[1]) / count,
        }


def repeats(inputs: Array, targets: Array, n: int) -> Array:
    """Whether each target ends n tokens that stand together earlier in its row."""
    found = np.zeros(targets.shape, bool)
    tokens = np.concatenate([inputs[:, :1], targets], 1, dtype=np.int32)
    if tokens.shape[1] > n:
        for row, marks in zip(tokens, found, strict=True):
            grams = np.ascontiguousarray(sliding_window_view(row, n)).view(f"V{4 * n}")[:, 0]
            seen = np.ones(len(grams), bool)
            seen[np.unique(grams, return_index=True)[1]] = False
            marks[n - 1 :] = seen[1:]
    return found
