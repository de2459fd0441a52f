"""Runs from Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from seqbench.core.devices import pick_device
from seqbench.core.errors import BadInput
from seqbench.core.settings import flatten, section
from seqbench.harness.run import check_and_run
from seqbench.models.classes import ModelArgument
from seqbench.models.resolve import resolve
from seqbench.runs.result import Result
from seqbench.tasks.ladders import Ladder, load_ladder
from seqbench.tasks.lookup import get_task, with_params
from seqbench.tasks.own import OwnTask
from seqbench_generators.task import Task


def evaluate(
    model: ModelArgument,
    task: str | Task | type[OwnTask] | None = None,
    settings: Mapping[str, Any] | None = None,
    *,
    ladder: str | Path | None = None,
    seed: int = 0,
    device: str = "auto",
    out: str | Path | None = None,
    overwrite: bool = False,
) -> Result:
    """Train `model` on `task`, or on a `ladder`, and return what result.json holds. With `out`, it can resume.

    `model` is a baseline's name, a class or function that builds a layer from a width, or a list for a hybrid.
    `settings` has the keys of `--set`, such as {"train.lr": 1e-3}.
    """
    flat, chosen_device = flatten(settings or {}), pick_device(str(device))
    changes = section(flat, "task")
    chosen: Task | Ladder
    if task is None and ladder is not None:
        chosen = load_ladder(ladder, changes)
    elif task is not None and ladder is None:
        chosen = with_params(task, changes) if isinstance(task, Task) else get_task(task, **changes)
    else:
        raise BadInput('give either a task, such as "mqar", or a ladder, as in ladder="recall"')
    spec = resolve(model, chosen, flat, seed, chosen_device)
    return check_and_run(spec, None if out is None else Path(out), chosen_device, overwrite)
