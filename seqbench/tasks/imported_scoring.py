"""The ways of scoring that only imported rows need."""

import math
from typing import TYPE_CHECKING

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE, R2, Accuracy, Metrics, Tensor

if TYPE_CHECKING:
    from seqbench_generators.task import Task

_LARGEST_LOSS = 700.0  # Its exponential is still finite.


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

    def __init__(self, task: "Task") -> None:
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

    def metrics(self) -> Metrics:
        def perplexity(loss: float, count: int) -> float | None:
            return math.exp(min(_LARGEST_LOSS, loss / count)) if count else None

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
