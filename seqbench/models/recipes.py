"""The settings that a task's preset gives a model, read from recipes.toml."""

import tomllib
from functools import cache
from pathlib import Path
from typing import Any

from seqbench.core.settings import Settings, flatten
from seqbench_generators.task import Task


@cache
def _recipes() -> dict[str, dict[str, Any]]:
    return tomllib.loads(Path(__file__).with_suffix(".toml").read_text(encoding="utf-8"))


def _lineage(task: Task) -> list[dict[str, Any]]:
    """The preset's recipe and those that it builds on, the most general first."""
    tables = [_recipes()[task.presets[task.preset].recipe]]
    while "base" in tables[0]:
        tables.insert(0, _recipes()[tables[0]["base"]])
    return tables


def recipe_settings(task: Task, mixer: str | None) -> Settings:
    """The general settings, then those for this baseline, then the preset's own."""
    tables = _lineage(task)
    specific = [t for table in tables for names, t in table.get("mixers", {}).items() if mixer in names.split()]
    settings: Settings = {}
    for table in tables + specific:
        settings |= flatten({name: table.get(name, {}) for name in ("model", "train")})
    return settings | dict(task.presets[task.preset].settings)


def recipe_epochs(task: Task) -> int | None:
    return next((table["epochs"] for table in reversed(_lineage(task)) if "epochs" in table), None)
