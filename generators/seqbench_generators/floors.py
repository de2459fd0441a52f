"""Floors that have no closed form, estimated on a stream of their own that no split shares.

A predictor that ignores the input still knows the position. Each estimate fits one such predictor.
"""

from collections.abc import Iterator
from functools import cache

import numpy as np

from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import Task

_MOST_CELLS = 2**22


def _targets(task: Task, stream: str) -> Iterator[Array]:
    """Targets of about 2^24 positions, but of 32 to `floor_rows` rows, a few MB at a time."""
    rows = min(max(2**24 // task.length, 32), task.floor_rows)
    step = max(1, 2**22 // task.row_bytes)
    for start in range(0, rows, step):
        yield task.draw(["floor", stream], np.arange(start, min(start + step, rows)))[1]


def _label_counts(task: Task, stream: str, by_position: bool = True) -> Array:
    places = task.length if by_position else 1
    counts = np.zeros(places * task.outputs, np.int64)
    for targets in _targets(task, stream):
        cells = np.arange(places) * task.outputs + targets
        counts += np.bincount(cells[targets != IGNORE], minlength=counts.size)
    return counts.reshape(places, task.outputs)  # [position, label]


@cache
def r2_floor(task: Task) -> float:
    """R² of each position's mean: 1 - (mean variance at a position) / (variance of all targets)."""
    sums = np.zeros(task.target_column.shape)
    squares, rows = np.zeros_like(sums), 0
    for targets in _targets(task, "fit"):
        sums += targets.sum(0, dtype=np.float64)
        squares += np.square(targets, dtype=np.float64).sum(0)
        rows += len(targets)
    within = (squares - sums**2 / rows).mean() / (rows - 1)
    overall = squares.mean() / rows - (sums.mean() / rows) ** 2
    return round(max(0.0, float(1 - within / overall)), 4)


@cache
def accuracy_floor(task: Task) -> float:
    """Held-out accuracy of the commonest label: at each position or overall, whichever does better.

    Where a count for each position and label would be too large, it is the commonest overall.
    """
    by_position = task.length * task.outputs <= _MOST_CELLS
    fit, held_out = (_label_counts(task, stream, by_position) for stream in ("fit", "score"))
    hits = max(held_out[np.arange(len(fit)), fit.argmax(1)].sum(), held_out[:, fit.sum(0).argmax()].sum())
    return round(float(hits / max(1, held_out.sum())), 4)


@cache
def macro_f1_floor(task: Task) -> float:
    """Held-out macro-F1 of the best fixed label map that a search finds, with class 0 as background.

    F1 rewards guessing a rare class where it is least rare. So positions are ranked by how often they
    are not background, and each other class in turn takes as many of the next ones as suits it best.
    """
    fit, held_out = _label_counts(task, "fit"), _label_counts(task, "score")
    order = np.argsort(fit[:, 0], kind="stable")
    fit, held_out = fit[order], held_out[order]

    def score(shares: Array, counts: Array) -> float:
        guess = np.repeat(np.roll(np.arange(task.outputs), -1), [*shares, task.length - shares.sum()])
        confusion = np.stack([counts[guess == label].sum(0) for label in range(task.outputs)])
        return float(np.mean(2 * confusion.diagonal() / np.maximum(1, confusion.sum(0) + confusion.sum(1))))

    shares = np.zeros(task.outputs - 1, np.int64)
    sizes = np.unique(np.geomspace(1, task.length / task.outputs, 24).astype(np.int64))
    for label in 2 * list(range(len(shares))):
        trials = [np.where(np.arange(len(shares)) == label, size, shares) for size in (0, *sizes)]
        shares = max(trials, key=lambda trial: score(trial, fit))
    return round(score(shares, held_out), 4)
