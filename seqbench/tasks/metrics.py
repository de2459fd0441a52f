"""A task's metrics, pooled over a split, so that they do not depend on how it was cut into batches."""

import math
from collections import defaultdict
from typing import Any

import numpy as np

from seqbench_generators.rng import Array
from seqbench_generators.task import IGNORE, Task

Metrics = dict[str, Any]


def normalized(score: float, floor: float) -> float:
    """The share of the way from the floor to a perfect score, within 0..1."""
    return min(1.0, max(0.0, (score - floor) / (1 - floor))) if floor < 1 else float(score >= 1)


class RegressionScorer:
    """R² = 1 - MSE(prediction, y) / MSE(mean(y), y), with one scalar mean."""

    def __init__(self, task: Task) -> None:
        self.row_size = math.prod(task.target_column.shape)
        self.row_sums: list[Array] = []

    def add(self, inputs: Array, targets: Array, predictions: Array) -> None:
        y, guess = (array.reshape(len(targets), -1).astype(np.float64) for array in (targets, predictions))
        self.row_sums.append(np.stack([y.sum(1), np.square(y).sum(1), np.square(guess - y).sum(1)]))

    def metrics(self) -> Metrics:
        sums = np.concatenate(self.row_sums, 1)
        mean, mean_square, mse = (math.fsum(row) / (sums.shape[1] * self.row_size) for row in sums)
        variance = mean_square - mean**2
        return {"r2": 1 - mse / variance if variance > 0 else float(mse == 0), "mse": mse}


class LabelScorer:
    """Accuracies or F1 scores over the scored positions. Averages are over the classes that occur."""

    def __init__(self, task: Task) -> None:
        self.task = task
        self.hits, self.truths, self.guesses = np.zeros((3, task.outputs), np.int64)
        self.rows = self.exact_rows = 0
        self.groups: dict[str, dict[str, Array]] = defaultdict(dict)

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
        for kind, (groups, names) in self.task.breakdowns(inputs).items():
            tallies = np.stack(
                [np.bincount(groups[mask], minlength=len(names)) for mask in (scored & right, scored)], 1
            )
            for name, tally in zip(names, tallies, strict=True):
                self.groups[kind][name] = self.groups[kind].get(name, 0) + tally

    def metrics(self) -> Metrics:
        present = self.truths > 0
        accuracy = int(self.hits.sum()) / max(1, int(self.truths.sum()))
        mean_recall = float(np.mean(self.hits[present] / self.truths[present])) if present.any() else 0.0
        if self.task.metric == "macro_f1":
            seen = np.flatnonzero(self.truths + self.guesses)
            f1 = {str(c): float(2 * self.hits[c] / (self.truths[c] + self.guesses[c])) for c in seen}
            return {"macro_f1": sum(f1.values()) / len(f1), "balanced_accuracy": mean_recall, "f1_by_class": f1}
        metrics = {
            "accuracy": accuracy,
            "exact_accuracy": self.exact_rows / max(1, self.rows),
            "class_accuracy": mean_recall,
        }
        return metrics | {
            f"accuracy_by_{kind}": {name: float(hits / total) for name, (hits, total) in tallies.items() if total}
            for kind, tallies in self.groups.items()
        }


def scorer(task: Task) -> RegressionScorer | LabelScorer:
    """Give it `add(inputs, targets, predictions)` for each batch, with predictions shaped like the targets."""
    return RegressionScorer(task) if task.metric == "r2" else LabelScorer(task)
