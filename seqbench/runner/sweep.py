"""A sweep: every combination of some models, tasks or ladders, seeds and settings."""

import itertools
import math
import os
import timeit
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import Any, NamedTuple

import torch

from seqbench.core.errors import BadInput, Forbidden
from seqbench.core.names import choose
from seqbench.core.settings import SECTIONS, Settings, flatten, read_toml, section
from seqbench.layers.build import build_model
from seqbench.layers.classes import ModelArgument, locate_parts, split_models
from seqbench.layers.resolve import resolve, takes
from seqbench.records.spec import LIST_KEYS, RunSpec
from seqbench.runner.machines import Machines
from seqbench.runner.subjects import Subject
from seqbench.tasks.ladders import is_ladder_file
from seqbench.train.conditions import conditions
from seqbench.train.course import Course
from seqbench.train.identity import RunFolders
from seqbench.train.run import preflight

MAX_RUNS = 10_000
_EXAMPLES = {"models": "gla", "tasks": "mqar", "ladders": "recall", "data": "data/digits"}
_AXES = (*_EXAMPLES, "seeds")

Grid = dict[str, list[Any]]
"""The values of each axis: models, tasks (each a Subject), any settings, and seeds."""


class Sweep(NamedTuple):
    runs: list[tuple[Settings, RunSpec]]
    """Each run, with the values of the axes that vary."""
    skipped: list[str]
    """The combinations that were left out."""


def read_grid(
    sweep: str | os.PathLike[str] | Mapping[str, Any], overrides: Settings, model: ModelArgument | None = None
) -> Grid:
    """`model` goes before the other models. Files are found relative to the sweep's own."""
    if isinstance(sweep, Mapping):
        given, where, folder = sweep, "the sweep", Path()
    else:
        given, where, folder = read_toml(Path(sweep)), str(sweep), Path(sweep).parent
    table, axes = {}, dict[str, Any](seeds=[0])
    for key, value in given.items():
        name = choose(key.partition(".")[0], _AXES + SECTIONS, f"key in {where}:")
        if name in _AXES:
            axes[name] = list(value) if isinstance(value, tuple | range) else value
        elif key.lower() == name and not isinstance(value, Mapping):
            raise BadInput(f"{where}: [{name}] is a table of settings. To name what to run, write {name}s = [...]")
        else:
            table[key] = value
    grid = {key: _as_axis(key, value) for key, value in (axes | flatten(table) | overrides).items()}
    if model is not None:
        grid["models"] = [tuple(model) if isinstance(model, list) else model, *grid.get("models", [])]
    for key, example in _EXAMPLES.items():
        needed = key == "models" or (key == "tasks" and not {"ladders", "data"} & set(grid))
        if (needed and key not in grid) or not all(_is_name(key, name) for name in grid.get(key, [])):
            raise BadInput(f'{where} needs {key} as a list of names, such as {key} = ["{example}"]')
    if empty := [key for key, values in grid.items() if not values]:
        raise BadInput(f"{where}: {empty[0]} is an empty list, so there would be no runs")

    def located(name: Any) -> Any:
        return ",".join(split_models(name, folder)) if isinstance(name, str) else name

    subjects = [Subject("task", located(name)) for name in grid.pop("tasks", [])]
    subjects += [Subject("ladder", str(folder / n) if is_ladder_file(str(n)) else n) for n in grid.pop("ladders", [])]
    subjects += [Subject("data", folder / name) for name in grid.pop("data", [])]
    models, seeds = list(map(located, grid.pop("models"))), grid.pop("seeds")
    grid = {"models": models, "tasks": subjects, **grid, "seeds": seeds}
    if (count := math.prod(map(len, grid.values()))) > MAX_RUNS:
        raise BadInput(f"{where} has {count:,} combinations, and the limit is {MAX_RUNS:,}: split it")
    return grid


def _is_name(axis: str, value: Any) -> bool:
    """From Python, a model or a task may be a class, and a hybrid a tuple."""
    if axis in ("ladders", "data"):
        return isinstance(value, str | Path)
    return isinstance(value, str) or callable(value) or (axis == "models" and isinstance(value, tuple))


def _as_axis(key: str, value: Any) -> list[Any]:
    """A list is an axis, except for a key whose one value is a list. That takes a list of lists."""
    if isinstance(value, list) and (key not in LIST_KEYS or any(isinstance(item, list) for item in value)):
        return value
    return [value]


def _keys_to_pass_over(grid: Grid) -> dict[object, set[str]]:
    """For each model and each subject, the grid's keys that it lacks and another has."""
    of_subjects = {subject: subject.settable() & grid.keys() for subject in grid["tasks"]}
    of_models = {}
    for model in grid["models"]:
        parts = locate_parts(model)
        of_models[model] = {f"model.{key}" for key in section(grid, "model") if takes(parts, key)}
    return {name: set().union(*keys.values()) - keys[name] for keys in (of_subjects, of_models) for name in keys}


def plan_sweep(grid: Grid, machines: Machines) -> Sweep:
    """A combination that is forbidden is skipped with a warning. Any other fault, such as a misspelt key, raises."""
    runs: dict[str, tuple[Settings, RunSpec]] = {}
    skipped: dict[str, str] = {}
    loaded, checked, passed_over = {}, set(), _keys_to_pass_over(grid)
    for values in itertools.product(*grid.values()):
        point = dict(zip(grid, values, strict=True))
        model, subject, seed = point.pop("models"), point.pop("tasks"), point.pop("seeds")
        used = {key: value for key, value in point.items() if key not in passed_over[model] | passed_over[subject]}
        varied = {key: used.get(key) for key in point if len(grid[key]) > 1}
        shown = {"model": model, "task": subject, **varied, "seed": seed}
        try:
            if (key := (subject, repr(section(used, "task")))) not in loaded:  # A folder's bytes are checked once.
                loaded[key] = subject.open(used)
            what, stored = loaded[key]
            spec = resolve(model, what, {"train.threads": 1} | used, seed, machines.training_device(), stored)
            if (shape := (_shape(spec), spec.train.eval_lengths)) not in checked:
                preflight(spec, machines.local_device(), here=not machines.slurm)
                checked.add(shape)
        except Forbidden as error:
            skipped[" ".join(f"{key}={value}" for key, value in shown.items() if value is not None)] = str(error)
            continue
        if spec.id in runs:  # It differs only in what is measured.
            shown, first = runs[spec.id]
            spec = spec.model_copy(update={"train": spec.train.with_lengths_of(first.train)})
        runs[spec.id] = shown | {"model": spec.model.name}, spec
    if not runs:
        raise BadInput(f"every combination is forbidden. The first: {next(iter(skipped.values()))}")
    for combination, reason in skipped.items():
        warnings.warn(f"skipped {combination}: {reason}", stacklevel=4)
    return Sweep(list(runs.values()), list(skipped))


def _shape(spec: RunSpec) -> str:
    """A key that is equal for runs that differ only in seed, rate and weight decay, and so cost the same."""
    return spec.with_train(lr=1.0, weight_decay=0.0).model_copy(update={"seed": 0}).id


def _seconds_a_row(spec: RunSpec, device: torch.device) -> float:
    """From three steps on a few rows of the longest rung."""
    main, tokens = Course(spec, device).main, 2**13 if device.type == "cpu" else 2**20
    rows = max(1, min(spec.train.batch_size // spec.train.accumulation, tokens // main.task.length))
    course = Course(main.spec.with_train(compile=False, batch_size=rows, accumulation=1), device)
    with conditions(spec, device):
        learner = course.learner(build_model(spec.model, main.task), course.cut())
        pieces = [piece.to(device) for piece in course.batches(0, learner.cut.pieces, 1)]
        return min(timeit.repeat(lambda: float(learner.train_step(pieces, 0.0)), number=1, repeat=3)) / rows


def estimate_seconds(specs: list[RunSpec], out: Path | None, machines: Machines) -> dict[str, float]:
    """By id, the time on this machine of each run that `out` lacks. Scoring a row costs a third of training on it."""
    device, per_row, seconds = machines.local_device(), {}, {}
    folders = out and RunFolders(out / "runs", device)
    for spec in specs:
        if folders and folders.of(spec).result:
            continue
        if (shape := _shape(spec)) not in per_row:
            per_row[shape] = _seconds_a_row(spec, device)
        train = spec.train
        scored = (train.evaluations + 1) * (train.validation_rows or 0) + (train.test_rows or 0)
        steps = train.steps * (1 + train.primer_share / 4 * bool(spec.primers))
        seconds[spec.id] = per_row[shape] * (steps * train.batch_size + scored * len(spec.rungs) / 3)
    return seconds
