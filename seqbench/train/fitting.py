"""Making a step fit its device: the batch in pieces, and if one row is too much, activations made twice.

The gradient is the same up to rounding either way, so neither is part of a run's id.
"""

import gc
import logging
import math
from collections.abc import Callable
from functools import partial

import torch

from seqbench.core import devices
from seqbench.core.limits import size_text
from seqbench.layers.build import build_model
from seqbench.records.spec import RunSpec
from seqbench.train.batches import Source, training_batches, training_rows
from seqbench.train.learner import Cut, Learner
from seqbench_generators.task import Task

SHARE, _CPU_SHARE = 0.8, 0.5
"""The share of the free memory that a step may use. The rest is for fragmentation, and for rows with more targets than
those that were measured. A CPU's heap fragments more, and a process that exhausts it is killed."""

log = logging.getLogger("seqbench")


def fit(spec: RunSpec, task: Task, source: Source, device: torch.device, ranks: int = 1) -> Cut:
    """Measure a new model of the spec on `device`. Raises MemoryError if one row cannot be trained on."""
    config, rows = spec.train, spec.train.batch_size // ranks
    devices.release_memory(device)
    free = devices.free_memory(device)
    budget = 1e9 * config.memory_gb if config.memory_gb else free * (_CPU_SHARE if device.type == "cpu" else SHARE)
    with devices.using(device, None):
        cut = choose_cut(partial(step_bytes, spec, task, source, device, free), rows, config.accumulation, budget)
    devices.release_memory(device)
    if cut is None:
        raise MemoryError(f"one row of {task.label} needs more than the {size_text(free)} that is free")
    if cut != Cut(config.accumulation):
        again = ", and makes its activations twice" if cut.recompute else ""
        log.info("to stay within %s, a step takes its batch in %d pieces%s", size_text(budget), cut.pieces, again)
    return cut


def choose_cut(measure: Callable[[int, bool], float], rows: int, least: int, budget: float) -> Cut | None:
    """The fewest pieces, but at least `least`, that `measure(rows, recompute)` shows to be within the budget.

    Memory grows about in proportion to the rows, or less. So each measurement names the next size to try, and none but
    the first can be far past the budget. A small model takes one measurement, of one row.
    """
    recompute = False
    if (used := measure(1, recompute)) > budget:
        recompute = True
        if (used := measure(1, recompute)) > budget:
            return None if used == math.inf else Cut(rows, recompute)
    pieces, size = rows, 1
    while (fewer := max(least, math.ceil(rows / (size * budget // max(1, used))))) < pieces:
        if fewer == least:
            return Cut(least, recompute)
        size = math.ceil(rows / fewer)
        if (used := min(2 * budget, measure(size, recompute))) <= budget:
            pieces = fewer
    return Cut(pieces, recompute)


def step_bytes(
    spec: RunSpec, task: Task, source: Source, device: torch.device, limit: float, rows: int, recompute: bool
) -> float:
    """What training on so many rows adds to the memory in use, or infinity if that passes `limit`."""
    devices.release_memory(device)
    before = devices.memory_in_use(device)

    def work() -> int:
        with devices.watching_memory(device, before + limit) as peak:
            model, config = build_model(spec.model, task), spec.train.model_copy(update={"compile": False})
            (batch,) = training_batches(task, *source("train", training_rows(spec, 0)[:rows]))
            Learner(model, task, config, device, cut=Cut(1, recompute)).backward(batch.to(device))
        # AdamW's two moments, and a second piece's gradients.
        return peak() - before + 3 * sum(p.nbytes for p in model.parameters())

    try:
        return work()
    except (MemoryError, RuntimeError) as error:
        if not devices.is_out_of_memory(error):
            raise
    gc.collect()  # The failed pass's tensors hang on its traceback.
    return math.inf
