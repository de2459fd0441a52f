"""A sweep: every combination of some models, tasks or ladders, seeds and settings."""

import itertools
import math
import time
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from seqbench.core.errors import BadInput, Forbidden
from seqbench.core.names import choose
from seqbench.core.settings import SECTIONS, Settings, flatten, read_toml, section
from seqbench.layers.build import build_model
from seqbench.layers.classes import ModelArgument, locate_parts, split_models
from seqbench.layers.resolve import resolve, takes
from seqbench.records.result import Result
from seqbench.records.spec import LIST_KEYS, DataSpec, RunSpec, open_data
from seqbench.runner.machines import Machines, running
from seqbench.tasks.ladders import Ladder, is_ladder_file, load_ladder
from seqbench.tasks.lookup import get_task
from seqbench.train.batches import any_rows, training_batches
from seqbench.train.conditions import conditions
from seqbench.train.course import open_course
from seqbench.train.fitting import fit
from seqbench.train.learner import Learner
from seqbench.train.run import preflight
from seqbench_generators.task import Rows, Task

MAX_RUNS = 10_000
_NAMES = ("models", "tasks", "ladders", "data")
_AXES = (*_NAMES, "seeds")


class LadderName(str):
    """A ladder among a grid's tasks."""


class FolderName(str):
    """A dataset folder among a grid's tasks."""

    @cached_property
    def opened(self) -> tuple[Task, tuple[DataSpec, Rows]]:
        return open_data(Path(self), {})


def _load(name: str, params: Settings) -> tuple[Task | Ladder, tuple[DataSpec, Rows] | None]:
    if isinstance(name, FolderName):
        return open_data(Path(name), flatten({"task": params})) if params else name.opened
    return load_ladder(name, params) if isinstance(name, LadderName) else get_task(name, **params), None


def _axis(name: str) -> str:
    """The grid's axis that `name` came from, as a task and a ladder may have the same name."""
    return "ladders" if isinstance(name, LadderName) else "data" if isinstance(name, FolderName) else "tasks"


def _settable(name: str) -> dict[str, Any]:
    if isinstance(name, FolderName):
        return {}
    return (load_ladder(name).top if isinstance(name, LadderName) else get_task(name)).settable


class Sweep(NamedTuple):
    runs: list[tuple[Settings, RunSpec]]
    """Each run, with the values of the axes that vary."""
    skipped: list[tuple[Settings, str]]

    def skipped_lines(self) -> list[str]:
        lines = (
            f"skipped {' '.join(f'{k}={v}' for k, v in point.items() if v is not None)}: {reason}"
            for point, reason in self.skipped
        )
        return list(dict.fromkeys(lines))


def read_grid(path: Path, overrides: Settings) -> dict[str, list[Any]]:
    return grid_of(read_toml(path), overrides, str(path), path.parent)


def grid_of(
    given: Mapping[str, Any], overrides: Settings, where: str, folder: Path, model: ModelArgument | None = None
) -> dict[str, list[Any]]:
    """The values of each axis, with `model` before the others. Files are found relative to `folder`."""
    table, axes = dict(given), dict[str, Any](seeds=[0])
    for key in list(table):
        name = choose(key.partition(".")[0], _AXES + SECTIONS, f"key in {where}:")
        if name in _AXES:
            axes[name] = list(value) if isinstance(value := table.pop(key), tuple | range) else value
        elif key.lower() == name and not isinstance(table[key], Mapping):
            raise BadInput(f"{where}: [{name}] is a table of settings. To name what to run, write {name}s = [...]")
    grid = as_grid(axes | flatten(table) | overrides)
    if model is not None:
        grid["models"] = [tuple(model) if isinstance(model, list) else model, *grid.get("models", [])]
    for key, example in zip(_NAMES, ("gla", "mqar", "recall", "data/digits"), strict=True):
        needed = key == "models" or (key == "tasks" and not {"ladders", "data"} & set(grid))
        if not all(_is_name(key, name) for name in grid.get(key, [None] if needed else [])):
            raise BadInput(f'{where} needs {key} as a list of names, such as {key} = ["{example}"]')
    if empty := [key for key, values in grid.items() if not values]:
        raise BadInput(f"{where}: {empty[0]} is an empty list, so there would be no runs")
    ladders = [LadderName(folder / n if is_ladder_file(str(n)) else n) for n in grid.pop("ladders", [])]
    for key in ("models", "tasks"):
        grid[key] = [",".join(split_models(n, folder)) if isinstance(n, str) else n for n in grid.get(key, [])]
    grid["tasks"] += [*ladders, *(FolderName(folder / name) for name in grid.pop("data", []))]
    if (count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise BadInput(f"{where} has {count:,} combinations, and the limit is {MAX_RUNS:,}: split it")
    return {key: grid[key] for key in ("models", "tasks", *grid) if key != "seeds"} | {"seeds": grid["seeds"]}


def _is_name(axis: str, value: Any) -> bool:
    """From Python, a model or a task may be a class, and a hybrid a tuple."""
    if axis in ("ladders", "data"):
        return isinstance(value, str | Path)
    return isinstance(value, str) or callable(value) or (axis == "models" and isinstance(value, tuple))


def as_grid(axes: Settings) -> dict[str, list[Any]]:
    """A list is an axis, except for a key whose one value is a list. That takes a list of lists."""

    def is_axis(key: str, value: Any) -> bool:
        return isinstance(value, list) and (key not in LIST_KEYS or any(isinstance(item, list) for item in value))

    return {key: value if is_axis(key, value) else [value] for key, value in axes.items()}


def plan_sweep(grid: Mapping[str, list[Any]], machines: Machines) -> Sweep:
    """A combination that is forbidden is skipped. Any other fault, such as a misspelt key, stops the sweep.

    A key that only some of the tasks or models have is passed over for the others.
    """
    runs: dict[str, tuple[Settings, RunSpec]] = {}
    skipped: list[tuple[Settings, str]] = []
    keys = _keys_by_name(grid)
    checked: set[object] = set()
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        model, name = point["models"], point["tasks"]
        unused = keys["models", model] | keys[_axis(name), name]
        settings = {"train.threads": 1} | {k: v for k, v in point.items() if k not in _AXES and k not in unused}
        shown = {
            key.removesuffix("s") if key in _AXES else key: None if key in unused else value
            for key, value in point.items()
            if len(grid[key]) > 1 or key in _AXES
        }
        try:
            what, stored = _load(name, section(settings, "task"))
            spec = resolve(model, what, settings, point["seeds"], machines.training_device(), stored)
            if (shape := (_shape(spec), spec.train.eval_lengths)) not in checked:
                preflight(spec, machines.local_device(), here=not machines.slurm)
                checked.add(shape)
            if spec.id in runs:  # It differs only in what is measured.
                shown, first = runs[spec.id]
                spec = spec.model_copy(update={"train": spec.train.with_lengths_of(first.train)})
            runs[spec.id] = shown | {"model": spec.model.name} | ({"task": spec.label} if spec.ladder else {}), spec
        except Forbidden as error:
            skipped.append((shown, str(error)))
    if not runs:
        raise BadInput(f"every combination is forbidden. The first: {skipped[0][1]}")
    return Sweep(list(runs.values()), skipped)


def run_sweep(plan: Sweep, out: Path, machines: Machines) -> list[Result]:
    specs = [spec for _, spec in plan.runs]
    with running(out, machines, specs) as runner:
        runner.train(specs)
        runner.time(specs)
    return [runner.results[spec.id] for spec in specs]


def _keys_by_name(grid: Mapping[str, list[Any]]) -> dict[tuple[str, str], set[str]]:
    """For each model and task, the grid's keys that it lacks and another has."""
    known = {(_axis(name), name): {f"task.{key}" for key in _settable(name)} for name in grid["tasks"]}
    for name in grid["models"]:
        parts = locate_parts(name)
        known["models", name] = {f"model.{key}" for key in section(grid, "model") if takes(parts, key)}
    anywhere = set(grid) & set().union(*known.values())
    return {
        (axis, name): {k for k in anywhere - own if k.startswith("model." if axis == "models" else "task.")}
        for (axis, name), own in known.items()
    }


def _shape(spec: RunSpec) -> str:
    """A key that is equal for runs that differ only in seed, rate and weight decay, and so cost the same."""
    return spec.with_train(lr=1.0, weight_decay=0.0).model_copy(update={"seed": 0}).id


def estimate_seconds(specs: list[RunSpec], machines: Machines) -> list[float]:
    """Each run's time on this machine, from a few timed steps on a few rows of each different shape."""
    device, per_row = machines.local_device(), {}
    for shape, spec in {_shape(spec): spec for spec in specs}.items():
        task, tokens = open_course(spec, device).main.task, 2**13 if device.type == "cpu" else 2**20
        rows = max(1, min(spec.train.batch_size // spec.train.accumulation, tokens // task.length))
        config = spec.train.model_copy(update={"compile": False, "batch_size": rows, "accumulation": 1})
        source = any_rows(spec, task)
        with conditions(spec, device):
            cut = fit(spec.model_copy(update={"train": config}), task, source, device)
            pieces = [p.to(device) for p in training_batches(task, *source("train", np.arange(rows)), cut.pieces)]
            learner = Learner(build_model(spec.model, task), task, config, device, cut=cut)
            taken: list[float] = []
            while len(taken) < 2 or (len(taken) < 4 and sum(taken) < 1):
                started = time.perf_counter()
                float(learner.train_step(pieces, 0.0))
                taken.append(time.perf_counter() - started)
        per_row[shape] = min(taken) / rows

    def rows_seen(spec: RunSpec) -> float:
        train = spec.train  # Scoring a row costs about a third of training on it.
        scored = (train.evaluations + 1) * (train.validation_rows or 0) + (train.test_rows or 0)
        return train.steps * train.batch_size + scored * (len(spec.ladder.rungs) if spec.ladder else 1) / 3

    return [per_row[_shape(spec)] * rows_seen(spec) for spec in specs]
