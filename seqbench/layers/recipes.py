"""The settings that a task's preset gives a model, read from recipes.toml."""

import tomllib
from pathlib import Path
from typing import Any

from seqbench.core.settings import Settings, flatten
from seqbench.tasks.ladders import Ladder
from seqbench_generators.task import Task

_RECIPES = tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))
_LADDER_TOKENS = 1024


def recipe_settings(ladder: Ladder, mixer: str | None) -> Settings:
    """A ladder may name a recipe, and one of `mini` rungs has its own. Any other, and a task, has its preset's."""
    task = ladder.top
    if not ladder.recipe and (ladder.single or not task.preset.endswith("mini")):
        preset = task.presets[task.preset]
        return _settings(preset.recipe, mixer) | dict(preset.settings)
    rows = max(2, round(_LADDER_TOKENS / task.length))
    counts = {"train.batch_size": rows, "train.validation_rows": 8 * rows, "train.test_rows": 32 * rows}
    return _settings(ladder.recipe or "ladder", mixer) | counts


def recipe_epochs(task: Task) -> int | None:
    tables = _lineage(task.presets[task.preset].recipe)
    return next((table["epochs"] for table in reversed(tables) if "epochs" in table), None)


def _settings(recipe: str, mixer: str | None) -> Settings:
    """The recipe's general settings, overridden by those for this baseline."""
    tables = _lineage(recipe)
    specific = [t for table in tables for names, t in table.get("mixers", {}).items() if mixer in names.split()]
    settings: Settings = {}
    for table in tables + specific:
        settings |= flatten({name: table.get(name, {}) for name in ("model", "train")})
    return settings


def _lineage(recipe: str) -> list[dict[str, Any]]:
    """The recipe and those that it builds on, the most general first."""
    table = _RECIPES[recipe]
    return [*_lineage(table["base"]), table] if "base" in table else [table]
