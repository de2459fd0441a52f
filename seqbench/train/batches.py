"""From rows to tensors. What step s trains on depends on s alone, so a run resumes exactly."""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, TypeVar

import numpy as np
import torch
from torch import Tensor

from seqbench.core.errors import BadInput
from seqbench.data.manifest import read_manifest
from seqbench.records.spec import RunSpec
from seqbench.tasks.imported import PRESET
from seqbench_generators.rng import Array, shuffled
from seqbench_generators.scoring import IGNORE
from seqbench_generators.task import Task

Source = Callable[[str, Array], tuple[Array, Array]]
"""(split, row indices) to (inputs, targets)."""

Item = TypeVar("Item")
_MEASURED_TOKENS, _MEDIAN_ROWS = 2**16, 64


class Batch(NamedTuple):
    inputs: Tensor
    scored: Tensor
    """Flat indices into [rows · length] of the positions that have a target."""
    targets: Tensor
    """[scored] labels or [scored, outputs] numbers."""
    weights: Tensor
    """[scored]. Over all the pieces of one step they sum to 1."""
    share: float = 1.0
    """Of the step's rows."""

    @property
    def tensors(self) -> list[Tensor]:
        return [self.inputs, self.scored, self.targets, self.weights]

    def to(self, device: torch.device) -> "Batch":
        def moved(tensor: Tensor) -> Tensor:
            return tensor.pin_memory().to(device, non_blocking=True) if device.type == "cuda" else tensor.to(device)

        return Batch(moved(self.inputs), moved(self.scored), moved(self.targets), moved(self.weights), self.share)


def open_source(spec: RunSpec, task: Task) -> Source:
    """A folder's rows, or a stream whose validation and test rows are the official ones at every seed."""
    if spec.data is None:
        return lambda split, rows: task.take(split, rows, spec.seed if split == "train" else 0)
    from seqbench.data.folder import Folder

    if (folder := Folder(spec.data.path)).content_hash != spec.data.content_hash:
        raise BadInput(f"{folder.path} holds other rows than it did when this run began")
    return folder.take


def with_its_rows(spec: RunSpec) -> RunSpec:
    """The spec, changed to draw its rows from the stream if its dataset folder no longer has them."""
    with suppress(BadInput):
        if not spec.data or read_manifest(Path(spec.data.path)).content_hash == spec.data.content_hash:
            return spec
    return spec.model_copy(update={"data": None})


def any_rows(spec: RunSpec, task: Task) -> Source:
    """Rows for a timing, which may need more of them than a folder has, or another length."""
    if task.can_draw or spec.data is None:
        return task.take
    source = open_source(spec, task)
    return lambda split, rows: source(split, rows % (spec.train.rows or 1))


def training_rows(spec: RunSpec, step: int) -> Array:
    """Fresh rows for ever; or a set of `train.rows`, first in order and then reshuffled for every epoch.

    Imported rows may be sorted by their label, so their first epoch is shuffled too.
    """
    size, count = spec.train.batch_size, spec.train.rows
    places = np.arange(step * size, (step + 1) * size)
    if count is None:
        return places
    epochs, rows = np.divmod(places, count)
    for epoch in np.unique(epochs if spec.task.preset == PRESET else epochs[epochs > 0]):
        rows[epochs == epoch] = shuffled([spec.seed, int(epoch)], rows[epochs == epoch], count)
    return rows


def model_inputs(task: Task, inputs: Array) -> Tensor:
    """int64 [rows, length] for tokens; float32 [rows, length, channels] otherwise, with pixels in 0..1."""
    if task.tokens:
        return torch.from_numpy(inputs.astype(np.int64))
    return torch.from_numpy(inputs if inputs.ndim == 3 else inputs[..., None] / np.float32(255))


def make_batches(task: Task, inputs: Array, targets: Array, pieces: int = 1) -> list[Batch]:
    """The rows in `pieces` parts, weighted so that the sum of their losses is the loss of the whole."""
    scoring = task.scoring(task)
    mask, flat = scoring.scored(targets)
    weights = scoring.weights(flat)
    batches, done = [], 0
    for piece in range(pieces):
        rows = slice(piece * len(inputs) // pieces, (piece + 1) * len(inputs) // pieces)
        scored = np.flatnonzero(mask[rows])
        x, own = model_inputs(task, inputs[rows]), slice(done, done + len(scored))
        places, wanted, weighed = map(torch.from_numpy, (scored, flat[own], weights[own]))
        batches.append(Batch(x, places, wanted, weighed, len(x) / len(inputs)))
        done += len(scored)
    return batches


def training_batches(task: Task, inputs: Array, targets: Array, pieces: int = 1) -> list[Batch]:
    if task.next_token:
        targets = np.pad(inputs[:, 1:].astype(np.int64), ((0, 0), (0, 1)), constant_values=IGNORE)
    return make_batches(task, inputs, targets, pieces)


def real_lengths(task: Task, inputs: Array) -> Array:
    """Each row's steps, without its padding."""
    if not task.padded:
        return np.full(len(inputs), task.length)
    return np.asarray((inputs != task.tokens - 1 if task.tokens else inputs[..., -1] != 0).sum(1).clip(1))


def ess_inputs(spec: RunSpec, task: Task, source: Source, samples: int, padded: bool = False) -> Tensor:
    """The first validation rows, and fewer of them if they are long.

    Unless they may be `padded`, they are the first that reach the median length, and are cut there.
    """
    count = min(samples, spec.train.validation_rows or samples, max(1, _MEASURED_TOKENS // task.length))
    if padded or not task.padded:
        return model_inputs(task, source("validation", np.arange(count))[0])
    rows = source("validation", np.arange(min(spec.train.validation_rows or 1, _MEDIAN_ROWS)))[0]
    steps = int(np.median(lengths := real_lengths(task, rows)))
    return model_inputs(task, rows[lengths >= steps][:count])[:, :steps]


def prefetched(make: Callable[[int], Item], steps: Iterable[int]) -> Iterator[Item]:
    """make(step) for each step, with the next one made on a thread while this one is in use."""
    with ThreadPoolExecutor(1) as pool:
        coming: deque[Future[Item]] = deque()
        for step in steps:
            coming.append(pool.submit(make, step))
            if len(coming) > 1:
                yield coming.popleft().result()
        yield from (last.result() for last in coming)
