"""The score that imported rows allow without a look at the inputs."""

import warnings
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from seqbench.core.errors import BadInput
from seqbench.data.stream import Batch
from seqbench.tasks.imported import Imported
from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE

_MOST_CELLS = 2**22


def floor_of(task: Imported, batches: Callable[[str], Iterable[Batch]], labels: Sequence[str]) -> float:
    """The unigram perplexity, with one added to each count; or the best of chance and of constants.

    These are fitted to the training rows and scored on the test rows.
    """

    def score(predict: Callable[[Array], Array]) -> float:
        scoring = task.scoring(task)
        for inputs, targets in batches("test"):
            scoring.add(inputs, targets, np.broadcast_to(predict(targets), targets.shape))
        return round(float(scoring.metrics()[task.metric]), 4)

    def counted(split: str, places: int) -> Array:
        """How often each label is the target, at each place or, with 1, anywhere."""
        offsets = np.arange(places) * task.outputs
        cells = ((offsets + targets)[targets != IGNORE] for _, targets in batches(split))
        return np.reshape(sum(np.bincount(each, minlength=places * task.outputs) for each in cells), (places, -1))

    minus_one = labels.index("-1") if "-1" in labels else -1
    are_blank = (((y == minus_one) | (y == IGNORE) | np.isnan(y)).all() for _, y in batches("test"))
    if len(labels) != 2 and all(are_blank):
        raise BadInput("every test target is -1, which stands for no label: move the test files out of the source")
    if task.goal.endswith("numbers"):
        sums, seen = np.zeros((2, *task.target_column.shape))
        for _, targets in batches("train"):
            sums += np.nansum(targets, 0, np.float64)
            seen += (~np.isnan(targets)).sum(0)
        overall = sums.sum(0) / seen.sum(0)
        return max(0.0, score(lambda _: overall), score(lambda _: np.where(seen, sums / np.maximum(seen, 1), overall)))
    steps = task.target_column.shape[0]
    counts = counted("train", steps if task.goal != "next" and steps * task.outputs <= _MOST_CELLS else 1)
    if task.goal == "next":
        known = counts[0, :-1] + 1  # The last token is the padding.
        return score(lambda targets: np.log(known[np.maximum(targets, 0)] / known.sum()))
    tested, known = counted("test", 1)[0], counts.sum(0)
    unseen = np.where(known, 0, tested)
    if unseen.any():
        text = f"{unseen.sum():,} of {tested.sum():,} test labels are in no training row"
        warnings.warn(f"{text}, such as {labels[int(unseen.argmax())]!r}", stacklevel=2)
    chance = round(float(1 - unseen.sum() / tested.sum()) / int(np.count_nonzero(known)), 4)
    return max(chance, score(lambda _: counts.argmax(1)), score(lambda _: known.argmax()))
