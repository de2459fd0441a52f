"""Scoring predictions that were made outside the harness."""

import warnings
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from seqbench.core.arrays import read_array
from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.data.breakdown import Breakdown, Predicted
from seqbench.data.folder import Folder
from seqbench.data.manifest import INDEX, Index
from seqbench.records.result import RungResult, ladder_metrics
from seqbench.records.stored import read_stored
from seqbench.tasks.own import Described, named_again
from seqbench_generators.scoring import Metrics
from seqbench_generators.task import SPLITS


def score_predictions(data: Path, split: str, path: Path, code: str | None = None) -> tuple[Metrics, Breakdown]:
    """`path` holds one prediction for each row of the split, in order. For a ladder, it is a folder of such files."""
    split = choose(split, SPLITS, "split")
    if not (data / INDEX).is_file():
        found = Breakdown((folder := _opened(data, split, code)).task.scoring)
        return found.add(folder.task, _batches(folder, split, path)), found
    index = read_stored(Index, data / INDEX)
    if missing := [f"{name}.npy" for name in index.tested if not (path / f"{name}.npy").is_file()]:
        raise BadInput(f"{data} holds a ladder, so --predictions must be a folder that has {', '.join(missing)}")
    folders = {name: _opened(data / name, split, code) for name in index.tested}
    found, rungs = Breakdown(next(iter(folders.values())).task.scoring), []
    for name, level in index.tested.items():
        folder, task = folders[name], folders[name].task
        metrics = found.add(task, _batches(folder, split, path / f"{name}.npy"), level)
        about = {
            "level": level,
            "length": task.length,
            "trained": folder.rows.train > 0,
            "longer": name in index.longer,
        }
        rungs.append(RungResult(**about, floor=task.floor(), score=metrics[task.metric]))
    return ladder_metrics(rungs) | {"rungs": {f"{rung.level:g}": rung.score for rung in rungs}}, found


def _opened(path: Path, split: str, code: str | None) -> Folder:
    """With the user's task as `code` has it now, for its facts."""
    folder = Folder(path)
    if code:
        folder.task, first = named_again(folder.task, code), np.arange(min(8, getattr(folder.rows, split)))
        if not all(map(np.array_equal, folder.task.take(split, first, folder.seed), Folder(path).take(split, first))):
            raise BadInput(f"{code} does not make the rows of {path}")
    elif isinstance(folder.task, Described) and not folder.task.can_draw:
        warnings.warn(f"for the task's own facts and mistakes, pass --task {folder.task.argument}", stacklevel=2)
    return folder


def _batches(folder: Folder, split: str, path: Path) -> Iterator[Predicted]:
    task, rows, predictions = folder.task, getattr(folder.rows, split), read_array(path)
    if not rows:
        raise BadInput(f"{folder.path} has no {split} rows")
    scoring = task.scoring(task)
    if predictions.shape not in (forms := {(rows, *shape): meaning for shape, meaning in scoring.forms().items()}):
        wanted = ", or ".join(f"{list(shape)} ({meaning})" for shape, meaning in forms.items())
        raise BadInput(
            f"{path} has shape {list(predictions.shape)}, and the {split} split of {task.label} needs {wanted}"
        )
    step = max(1, 2**22 // max(task.length, predictions[:1].size))
    for start in range(0, rows, step):
        inputs, targets = folder.take(split, np.arange(start, min(start + step, rows)))
        guesses, valid, rule = scoring.from_file(predictions[start : start + step], targets)
        if not valid.all():
            row, position = np.argwhere(~valid)[0][:2]
            raise BadInput(f"{path}: the prediction for row {start + row}, target {position} {rule}")
        yield inputs, targets, guesses
