"""How a task is trained and scored: which positions count, their loss, and the metrics of a whole split."""

import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from seqbench_generators.facts import Facts
from seqbench_generators.rng import Array

if TYPE_CHECKING:
    from seqbench_generators.task import Task

IGNORE = -100
"""A target that is not scored."""

Metrics = dict[str, Any]
Tensor = Any
"""A torch tensor. Only its methods are used, so making data never loads torch."""


def normalized(score: float, floor: float) -> float:
    """The share of the way from the floor to a perfect score, within 0..1."""
    return min(1.0, max(0.0, (score - floor) / (1 - floor))) if floor < 1 else float(score >= 1)


def merit(metric: str, score: float) -> float:
    """Higher is better, whatever the metric."""
    return -math.log(score) if metric == "perplexity" else score


class Scoring(ABC):
    """An instance pools the batches that it is given, so its metrics do not depend on how a split was cut."""

    metric: ClassVar[str]
    lowest: ClassVar[float]
    each_target: ClassVar[str]
    """The metric that `errors` come to, which any group of targets has."""
    layout: ClassVar[str]
    """How targets are stored, for a dataset's card."""

    def __init__(self, task: "Task") -> None:
        self.task = task

    @abstractmethod
    def scored(self, targets: Array) -> tuple[Array, Array]:
        """A mask [rows, length] of the positions that have a target, and those targets in order."""

    def weights(self, targets: Array) -> Array:
        """What each scored position of a batch counts for in its loss. They sum to 1."""
        return np.full(len(targets), 1 / max(1, len(targets)), np.float32)

    @staticmethod
    @abstractmethod
    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        """At each scored position, from the model's [scored, outputs]."""

    @abstractmethod
    def from_outputs(self, outputs: Tensor, targets: Array) -> Array:
        """The model's [scored, outputs] as predictions, which are shaped like the targets."""

    @abstractmethod
    def forms(self) -> dict[tuple[int, ...], str]:
        """The shapes that one row of a user's file of predictions may have, and what each means."""

    @abstractmethod
    def from_file(self, given: Array, targets: Array) -> tuple[Array, Array, str]:
        """Rows of such a file as predictions, which of them are valid, and what is wrong with the others."""

    @abstractmethod
    def add(self, inputs: Array, targets: Array, predictions: Array) -> None: ...

    @abstractmethod
    def metrics(self) -> Metrics: ...

    @abstractmethod
    def errors(self, targets: Array, predictions: Array) -> Array:
        """One for each scored position, in order."""

    @property
    def error_scale(self) -> float:
        """What errors are divided by, given the batches so far."""
        return 1.0

    @staticmethod
    def from_error(mean: float) -> float:
        return 1 - mean

    def facts(self, inputs: Array, targets: Array) -> Facts:
        """The task's, at each scored position in order."""
        rows, mask = list(map(self.task.facts, inputs, targets)), self.scored(targets)[0]
        return {name: np.stack([row[name] for row in rows])[mask] for name in rows[0]}


class R2(Scoring):
    """Trained by MSE. R² = 1 - MSE(prediction, y) / MSE(mean(y), y), with one scalar mean."""

    metric, lowest, layout = "r2", -math.inf, "Targets align with the last steps."
    each_target = "r2"

    def __init__(self, task: "Task") -> None:
        super().__init__(task)
        self.steps, self.size = task.target_column.shape
        self.row_sums: list[Array] = []
        self.values = 0

    def scored(self, targets: Array) -> tuple[Array, Array]:
        last = np.arange(self.task.length) >= self.task.length - self.steps
        return np.broadcast_to(last, (len(targets), len(last))), targets.reshape(-1, self.size)

    @staticmethod
    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        return (outputs - targets).square().mean(-1)

    def from_outputs(self, outputs: Tensor, targets: Array) -> Array:
        return np.reshape(outputs.cpu().numpy(), targets.shape)

    def forms(self) -> dict[tuple[int, ...], str]:
        return {
            (self.task.length, self.size): "an output at every step",
            (self.steps, self.size): "like the targets",
            (self.steps * self.size,): "flat, as stored",
        }

    def from_file(self, given: Array, targets: Array) -> tuple[Array, Array, str]:
        guesses = given.reshape(len(given), -1, self.size)[:, -self.steps :]
        return guesses, np.abs(guesses.astype(np.float64)) < 1e100, "is not a finite number of a sane size"

    def add(self, inputs: Array, targets: Array, predictions: Array) -> None:
        y, guess = (array.reshape(len(targets), -1).astype(np.float64) for array in (targets, predictions))
        self.row_sums.append(np.stack([y.sum(1), np.square(y).sum(1), np.square(guess - y).sum(1)]))
        self.values += targets.size

    def _variance_and_mse(self) -> tuple[float, float]:
        mean, mean_square, mse = (math.fsum(row) / self.values for row in np.concatenate(self.row_sums, 1))
        return mean_square - mean**2, mse

    def metrics(self) -> Metrics:
        variance, mse = self._variance_and_mse()
        return {"r2": 1 - mse / variance if variance > 0 else float(mse == 0), "mse": mse}

    def errors(self, targets: Array, predictions: Array) -> Array:
        return np.asarray(np.square(predictions - targets.astype(np.float64)).mean(-1)[~np.isnan(targets[..., 0])])

    @property
    def error_scale(self) -> float:
        return max(0.0, self._variance_and_mse()[0]) or 1.0


class Accuracy(Scoring):
    """Trained by cross-entropy. Averages are over the classes that occur."""

    metric, lowest, layout = "accuracy", 0.0, f"A target of {IGNORE} is not scored."
    each_target = "accuracy"

    def __init__(self, task: "Task") -> None:
        super().__init__(task)
        self.hits, self.truths, self.guesses = np.zeros((3, task.outputs), np.int64)
        self.rows = self.exact_rows = 0
        self.groups: dict[str, Counter[tuple[Any, bool]]] = defaultdict(Counter)

    def scored(self, targets: Array) -> tuple[Array, Array]:
        mask = targets != IGNORE
        return mask, targets[mask].astype(np.int64)

    @staticmethod
    def loss(outputs: Tensor, targets: Tensor) -> Tensor:
        return -outputs.log_softmax(-1).gather(-1, targets[:, None])[:, 0]

    def from_outputs(self, outputs: Tensor, targets: Array) -> Array:
        predictions = np.zeros(targets.shape, np.int64)
        predictions[targets != IGNORE] = outputs.argmax(-1).cpu().numpy()
        return predictions

    def forms(self) -> dict[tuple[int, ...], str]:
        return {(self.task.length,): "labels", (self.task.length, self.task.outputs): "logits"}

    def from_file(self, given: Array, targets: Array) -> tuple[Array, Array, str]:
        unscored, classes = targets == IGNORE, self.task.outputs
        if given.ndim > targets.ndim:  # A logit of -inf is a fair way to rule a class out.
            return given.argmax(-1), np.isfinite(given.max(-1)) | unscored, "has logits that are not finite"
        valid = (given >= 0) & (given < classes) & (given == np.round(given))
        return given, valid | unscored, f"must be a whole number from 0 to {classes - 1}"

    def add(self, inputs: Array, targets: Array, predictions: Array) -> None:
        scored, right = targets != IGNORE, predictions == targets
        for counts, labels in (
            (self.hits, targets[scored & right]),
            (self.truths, targets[scored]),
            (self.guesses, predictions[scored]),
        ):
            found = np.bincount(labels.astype(np.int64))
            counts[: len(found)] += found
        self.rows += int(scored.any(1).sum())
        self.exact_rows += int((scored.any(1) & (right | ~scored).all(1)).sum())
        for name, values in self.facts(inputs, targets).items() if self.task.facts_in_metrics else ():
            self.groups[name].update(zip(values.tolist(), right[scored].tolist(), strict=True))

    def errors(self, targets: Array, predictions: Array) -> Array:
        return np.asarray((predictions != targets)[targets != IGNORE], np.float64)

    def mean_recall(self) -> float:
        present = self.truths > 0
        return float(np.mean(self.hits[present] / self.truths[present])) if present.any() else 0.0

    def metrics(self) -> Metrics:
        metrics = {
            "accuracy": int(self.hits.sum()) / max(1, int(self.truths.sum())),
            "exact_accuracy": self.exact_rows / max(1, self.rows),
            "class_accuracy": self.mean_recall(),
        }
        return metrics | {
            f"accuracy_by_{name}": {str(v): own[v, True] / (own[v, True] + own[v, False]) for v, _ in sorted(own)}
            for name, own in self.groups.items()
        }


class MacroF1(Accuracy):
    """Trained by cross-entropy in which every class of the batch weighs the same."""

    metric = "macro_f1"

    def weights(self, targets: Array) -> Array:
        counts = np.bincount(targets)
        return np.asarray(1 / (counts[targets] * np.count_nonzero(counts)), np.float32)

    def metrics(self) -> Metrics:
        seen = np.flatnonzero(self.truths + self.guesses)
        f1 = {str(c): float(2 * self.hits[c] / (self.truths[c] + self.guesses[c])) for c in seen}
        return {"macro_f1": sum(f1.values()) / len(f1), "balanced_accuracy": self.mean_recall(), "f1_by_class": f1}
