"""The test score of a predictor that ignores the input, and is fitted to the training rows."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from seqbench.core.errors import BadInput
from seqbench.data.stream import Batch
from seqbench.tasks.imported import Imported
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE

_MOST_CELLS = 2**22

Batches = Callable[[str], Iterable[Batch]]


def fit_floor(task: Imported, batches: Batches, labels: Sequence[str]) -> float:
    """The unigram perplexity, with one added to each count; or the best of chance and of constants."""
    if task.goal.endswith("numbers"):
        return max(0.0, *(_score(task, batches, guess) for guess in _means(task, batches)))
    steps = task.target_column.shape[0]
    places = steps if task.goal != "next" and steps * task.outputs <= _MOST_CELLS else 1
    counts = _counts(task, batches("train"), places)
    if task.goal == "next":
        known = counts[0, :-1] + 1  # The last token is the padding.
        return _score(task, batches, lambda targets: np.log(known[np.maximum(targets, 0)] / known.sum()))
    tested = _counts(task, batches("test"), 1)[0]
    if (unseen := tested * (counts.sum(0) == 0)).any():
        commonest = labels[unseen.argmax()]
        text = f"{unseen.sum():,} of {tested.sum():,} test labels are in no training row, such as {commonest!r}"
        if unseen.sum() == tested.sum() and commonest == "-1":
            raise BadInput(f"{text}, which stands for no label: move the test files out of the source")
        warnings.warn(text, stacklevel=2)
    chance = round(float(1 - unseen.sum() / tested.sum()) / int(np.count_nonzero(counts.sum(0))), 4)
    return max(chance, *(_score(task, batches, _always(guess)) for guess in (counts.argmax(1), counts.sum(0).argmax())))


def _always(guess: Array) -> Callable[[Array], Array]:
    return lambda targets: np.broadcast_to(guess, targets.shape)


def _counts(task: Imported, batches: Iterable[Batch], places: int) -> Array:
    """How often each label occurs, as [position, label]."""
    counts = np.zeros(places * task.outputs, np.int64)
    for _, targets in batches:
        np.add.at(counts, (np.arange(places) * task.outputs + targets)[targets != IGNORE], 1)
    return counts.reshape(places, task.outputs)


def _means(task: Imported, batches: Batches) -> list[Callable[[Array], Array]]:
    sums, counts = np.zeros((2, *task.target_column.shape))
    for _, targets in batches("train"):
        sums += np.nansum(targets, 0, np.float64)
        counts += (~np.isnan(targets)).sum(0)
    overall = sums.sum(0) / counts.sum(0)
    return [_always(overall), _always(np.where(counts > 0, sums / np.maximum(counts, 1), overall))]


def _score(task: Imported, batches: Batches, predict: Callable[[Array], Array]) -> float:
    scoring = task.scoring(task)
    for inputs, targets in batches("test"):
        scoring.add(inputs, targets, predict(targets))
    return round(float(scoring.metrics()[task.metric]), 4)
