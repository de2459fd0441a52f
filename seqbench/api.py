"""The harness from Python."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import nn

from seqbench.core.devices import pick_device
from seqbench.core.errors import BadInput
from seqbench.core.settings import flatten, section
from seqbench.harness.ranks import joined
from seqbench.harness.run import preflight, run
from seqbench.models.build import build_mixer
from seqbench.models.classes import checked_options, load, locate
from seqbench.models.resolve import Model, resolve
from seqbench.runs.result import Result
from seqbench.tasks.lookup import get_task, with_params
from seqbench.tasks.own import OwnTask
from seqbench_generators.task import Task


def get_mixer(name: str, /, width: int, bidirectional: bool = False, **options: Any) -> nn.Module:
    """A baseline mixer, from [batch, length, width] to the same."""
    if not isinstance(width, int) or width < 1:
        raise BadInput(f"width={width!r} must be a whole number, at least 1")
    part = locate(name)
    return build_mixer(part.model_copy(update={"options": checked_options(load(part), options)}), width, bidirectional)


def evaluate(
    model: Model,
    task: str | Task | type[OwnTask],
    settings: Mapping[str, Any] | None = None,
    *,
    seed: int = 0,
    device: str = "auto",
    out: str | Path | None = None,
    overwrite: bool = False,
) -> Result:
    """Train `model` on `task` and return what result.json holds. With `out`, the run is saved and can resume.

    `model` is a baseline's name, a class built as `Class(width, **options)`, or a list of them for a hybrid.
    `settings` has the keys of `--set`, such as {"train.lr": 1e-3}.
    """
    flat, where = flatten(settings or {}), pick_device(str(device))
    changes = section(flat, "task")
    chosen = with_params(task, changes) if isinstance(task, Task) else get_task(task, **changes)
    spec = resolve(model, chosen, flat, seed, where)
    with joined(where) as ranks:
        preflight(spec, where, ranks)
        return run(spec, None if out is None else Path(out), where, ranks, overwrite=overwrite)
