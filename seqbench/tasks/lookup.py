"""From a task's name to the task."""

import math
import warnings
from collections.abc import Mapping
from typing import Any

from seqbench.core.errors import BadInput
from seqbench.core.names import choose, validate
from seqbench.core.user_code import names_code
from seqbench.tasks.imported import PRESET, imported
from seqbench.tasks.own import PREFIX, Described, OwnTask, describe, described
from seqbench_generators.registry import TASKS, VERSIONS
from seqbench_generators.task import Task


def get_task(name: str | type[OwnTask], version: int | None = None, /, **params: Any) -> Task:
    """The task `name/preset`, with any parameters replaced. A bare name means its `mini` preset.

    Without a `version` it is the first that has the preset, so a name never changes its rows.
    Your own task is `file.py:Class`, or the class itself.
    """
    if not isinstance(name, str) or names_code(name):
        return describe(name, params)
    task_name, slash, preset = name.partition("/")
    kind = _kind(choose(task_name, TASKS, "task"), version)
    preset = choose(preset if slash else "mini", kind.presets, f"{kind.name} preset")
    if version is None:
        kind = next(each for each in VERSIONS if each.name == kind.name and preset in each.presets)
    keys = [key for key in kind.model_fields if key != "preset"]
    params = {choose(key, keys, f"{kind.name} parameter"): value for key, value in params.items()}
    return validate(kind, {**kind.presets[preset].params, **params, "preset": preset}, "task")


def with_params(task: Task, changes: Mapping[str, Any]) -> Task:
    source = task.own_class if isinstance(task, Described) else task.label
    return get_task(source, task.version, **task.settable | dict(changes))


def stored_task(name: str, version: int, preset: str, params: Mapping[str, Any]) -> Task:
    """The exact task that a dataset or a result names, at that version."""
    if preset == PRESET:
        return imported(name, params)
    if name.startswith(PREFIX):
        return described(name, params)
    kind = _kind(name, version)
    return validate(kind, {**params, "preset": choose(preset, kind.presets, f"{name} preset")}, "task")


def _kind(name: str, version: int | None) -> type[Task]:
    for kind in reversed(VERSIONS):
        if kind.name == name and version in (None, kind.version):
            return kind
    raise BadInput(f"this seqbench does not have version {version} of task {name!r}: upgrade it")


def warn_of_overlap(task: Task, train_rows: int) -> None:
    """Warn when at least one test row in a hundred is expected among the training rows."""
    if train_rows and math.log(100 * train_rows) >= task.log_distinct_rows:
        advice = ". If they come from a file, use seqbench import" if isinstance(task, Described) else ""
        warnings.warn(
            f"{task.label} has only about {math.exp(task.log_distinct_rows):,.0f} different rows at these "
            f"parameters, so its {train_rows:,} training rows will overlap the validation and test rows{advice}",
            stacklevel=2,
        )


def superseded_presets(name: str) -> list[str]:
    """Kept only for earlier results: those of an older version of the task, and those whose rows a `-v2` has."""
    presets = TASKS[name].presets
    older = {key for kind in VERSIONS if kind.name == name and kind is not TASKS[name] for key in kind.presets}
    renewed = [preset.params for key, preset in presets.items() if key.endswith("-v2")]
    replaced = {key for key, preset in presets.items() if preset.params in renewed and not key.endswith("-v2")}
    return [key for key in presets if key in older | replaced]
