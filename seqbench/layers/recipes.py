"""The settings that a task's preset gives a model, read from recipes.toml."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from seqbench.core.settings import Settings, flatten
from seqbench.tasks.ladders import Ladder
from seqbench_generators.task import Task

_LADDER_TOKENS = 1024


@cache
def _recipes() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def _lineage(recipe: str) -> list[dict[str, Any]]:
    """The recipe and those that it builds on, the most general first."""
    tables = [_recipes()[recipe]]
    while "base" in tables[0]:
        tables.insert(0, _recipes()[tables[0]["base"]])
    return tables


def recipe_settings(task: Task | Ladder, mixer: str | None) -> Settings:
    """A ladder of `mini` rungs has a recipe of its own, and any other that of its rungs' preset."""
    if isinstance(task, Task):
        return _settings(task.presets[task.preset].recipe, mixer) | dict(task.presets[task.preset].settings)
    if not task.top.preset.endswith("mini"):
        return recipe_settings(task.top, mixer)
    rows = max(2, round(_LADDER_TOKENS / task.top.length))
    counts = {"train.batch_size": rows, "train.validation_rows": 8 * rows, "train.test_rows": 32 * rows}
    return _settings("ladder", mixer) | counts


def _settings(recipe: str, mixer: str | None) -> Settings:
    """The recipe's general settings, overridden by those for this baseline."""
    tables = _lineage(recipe)
    specific = [t for table in tables for names, t in table.get("mixers", {}).items() if mixer in names.split()]
    settings: Settings = {}
    for table in tables + specific:
        settings |= flatten({name: table.get(name, {}) for name in ("model", "train")})
    return settings


def recipe_epochs(task: Task) -> int | None:
    tables = _lineage(task.presets[task.preset].recipe)
    return next((table["epochs"] for table in reversed(tables) if "epochs" in table), None)
