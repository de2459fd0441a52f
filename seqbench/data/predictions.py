"""The metrics of predictions that were made outside the harness."""

from pathlib import Path

import numpy as np

from seqbench.core.arrays import read_array
from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.data.folder import Folder
from seqbench.tasks.metrics import Metrics, scorer
from seqbench_generators.rng import Array
from seqbench_generators.task import IGNORE, SPLITS, Task


def score_predictions(folder: Folder, split: str, path: Path) -> Metrics:
    """`path` holds one prediction for each row of the split, in order."""
    task, split = folder.task, choose(split, SPLITS, "split")
    rows, predictions = getattr(folder.rows, split), read_array(path)
    if not rows:
        raise BadInput(f"{folder.path} has no {split} rows")
    forms = _forms(task, rows)
    if predictions.shape not in forms:
        wanted = ", or ".join(f"{list(shape)} ({meaning})" for shape, meaning in forms.items())
        raise BadInput(
            f"{path} has shape {list(predictions.shape)}, and the {split} split of {task.label} needs {wanted}"
        )
    tally, step = scorer(task), max(1, 2**22 // predictions[0].size)
    for start in range(0, rows, step):
        inputs, targets = folder.take(split, np.arange(start, min(start + step, rows)))
        guesses, valid, rule = _as_targets(task, predictions[start : start + step], targets)
        if not valid.all():
            row, position = np.argwhere(~valid)[0][:2]
            raise BadInput(f"{path}: the prediction for row {start + row}, target {position} {rule}")
        tally.add(
            inputs,
            targets,
            guesses if task.metric == "r2" else np.where(targets == IGNORE, 0, guesses).astype(np.int64),
        )
    return tally.metrics() | {"floor": task.floor()}


def _forms(task: Task, rows: int) -> dict[tuple[int, ...], str]:
    shape = task.target_column.shape
    if task.metric != "r2":
        return {(rows, *shape): "labels", (rows, *shape, task.outputs): "logits"}
    every_step = {(rows, task.length, task.outputs): "an output at every step"} if task.length > shape[0] else {}
    return {(rows, *shape): "like the targets", (rows, shape[0] * shape[1]): "flat, as stored"} | every_step


def _as_targets(task: Task, given: Array, targets: Array) -> tuple[Array, Array, str]:
    """The predictions in the targets' shape, which of them are valid, and the rule."""
    if task.metric == "r2":
        guesses = given.reshape(len(given), -1, task.outputs)[:, -targets.shape[1] :]
        return guesses, np.abs(guesses.astype(np.float64)) < 1e100, "is not a finite number of a sane size"
    if given.ndim > targets.ndim:  # A logit of -inf is a fair way to rule a class out.
        return given.argmax(-1), np.isfinite(given.max(-1)) | (targets == IGNORE), "has logits that are not finite"
    valid = (given >= 0) & (given < task.outputs) & (given == np.round(given))
    return given, valid | (targets == IGNORE), f"must be a whole number from 0 to {task.outputs - 1}"
