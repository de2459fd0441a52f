"""Suites: frozen lists of tasks or ladders, with their budgets and protocol. They are the files in suite_files/."""

import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from statistics import median_high
from typing import Any, NamedTuple

from pydantic import PositiveFloat

from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.core.settings import Settings, flatten, read_toml
from seqbench.records.ladder import LONGER
from seqbench.records.spec import Frozen
from seqbench.records.verdict import best_rate
from seqbench.tasks.ladders import Ladder, load_ladder
from seqbench.tasks.lookup import get_task
from seqbench_generators.task import Task

_FOLDER = Path(__file__).with_name("suite_files")
_WIDER = 3
_MOST_SEEDS = 64

Validation = Mapping[float, float | None]
"""The first seed's validation score at each rate. Higher is better, and None is a failed run."""


class Search(NamedTuple):
    """Every rate runs on the first seed. The best on validation then runs on the other seeds."""

    rates: tuple[float, ...]
    seeds: Sequence[int]
    margin: float = 0.0
    """By how much a rate must do better on validation to be chosen over one nearer the middle."""
    widen: bool = False
    """Whether a choice at the grid's edge adds one rate beyond it."""

    def tried(self, validation: Validation) -> tuple[float, ...]:
        """The grid, and the rate beyond it if the scores on the grid call for one."""
        rate = self._best_of_grid(validation)
        if not self.widen or min(self.rates) < rate < max(self.rates):
            return self.rates
        beyond = rate * _WIDER if rate == max(self.rates) else rate / _WIDER
        return (*self.rates, float(f"{beyond:.3g}"))

    def chosen(self, validation: Validation) -> float:
        scores = {rate: -math.inf if score is None else score for rate, score in validation.items()}
        best, last = self._best_of_grid(validation), self.tried(validation)[-1]
        return last if last not in self.rates and scores[last] > scores[best] + self.margin else best

    def _best_of_grid(self, validation: Validation) -> float:
        return best_rate({rate: validation[rate] for rate in self.rates}, self.margin)


class SuiteTask(Frozen):
    name: str
    """name/preset, or in a suite of ladders a ladder's name."""
    ladder: bool = False
    version: int = 1
    """Of the task, or of the ladder's protocol."""
    recipe: str | None = None
    """In place of the ladder's own."""
    variant: str | None = None
    """What tells it from the suite's other entries of the same name."""
    group: str
    rates: tuple[PositiveFloat, ...] | None = None
    """In place of the suite's."""
    task: dict[str, Any] = {}
    model: dict[str, Any] = {}
    train: dict[str, Any] = {}

    @property
    def stem(self) -> str:
        return self.name.partition("/")[0]

    @property
    def key(self) -> str:
        """The entry's name without its preset, and with any variant. It is unique within a suite."""
        return f"{self.stem}-{self.variant}" if self.variant else self.stem

    @property
    def label(self) -> str:
        return self.key if self.variant else self.name

    @property
    def longer(self) -> bool:
        return self.variant == LONGER

    def load(self) -> Task | Ladder:
        if not self.ladder:
            return get_task(self.name, self.version, **self.task)
        ladder = load_ladder(f"v1/{self.name}" if self.version == 1 else self.name, self.task)
        return ladder._replace(recipe=self.recipe or ladder.recipe)


class Suite(Frozen):
    name: str
    summary: str
    note: str = ""
    """What a reader of its board must know. Of a superseded suite, what was wrong with it."""
    ranked: bool
    superseded_by: str | None = None
    look_at: str | None = None
    """Of a quick look, the full suite. It has that suite's middle rate on its first seed, and so shares its runs."""
    frontier: bool = False
    """Whether it is one ladder at several sizes, and so is drawn against state."""
    published: str | None = None
    """A metric whose mean in each group is the score that the suite's paper gives."""
    rates: tuple[PositiveFloat, ...]
    seeds: tuple[int, ...]
    margin: float = 0.0
    widen: bool = False
    model: dict[str, Any] = {}
    train: dict[str, Any] = {}
    tasks: tuple[SuiteTask, ...]

    @property
    def description(self) -> str:
        superseded = self.superseded_by and f"It is superseded by {self.superseded_by}."
        return " ".join(filter(None, [f"{self.summary}.", superseded, self.note]))

    @property
    def has_ladders(self) -> bool:
        return self.tasks[0].ladder

    def settings(self, entry: SuiteTask) -> Settings:
        return flatten({"task": entry.task, "model": self.model | entry.model, "train": self.train | entry.train})

    def rates_of(self, entry: SuiteTask) -> tuple[float, ...]:
        return entry.rates or self.rates

    def search(self, entry: SuiteTask) -> Search:
        return Search(self.rates_of(entry), self.seeds, self.margin, self.widen)

    def only(self, names: Sequence[str], owner: str = "") -> "Suite":
        """The suite with only these tasks and their variants, or all if none is named. A partial suite is unranked."""
        known = dict.fromkeys(name for task in self.tasks for name in (task.stem, task.key))
        chosen = {choose(name.partition("/")[0], known, f"task of {owner or self.name}") for name in names}
        tasks = tuple(task for task in self.tasks if chosen & {task.stem, task.key} or not names)
        return self.model_copy(update={"tasks": tasks, "ranked": self.ranked and tasks == self.tasks})

    def with_seeds(self, count: int) -> "Suite":
        """With more seeds than its own, a suite is unranked."""
        if self.look_at:
            raise BadInput(f"{self.name} has one seed: for more, run {self.look_at}, which reuses its runs")
        if not (isinstance(count, int) and len(self.seeds) <= count <= _MOST_SEEDS):
            raise BadInput(f"{self.name} takes from {len(self.seeds)} to {_MOST_SEEDS} seeds, not {count!r}")
        seeds = tuple(range(count))
        return self.model_copy(update={"seeds": seeds, "ranked": self.ranked and seeds == self.seeds})


def suite_names() -> list[str]:
    return sorted(path.stem for path in _FOLDER.glob("*.toml"))


@cache
def full_suite(name: str) -> str:
    """The suite whose baselines `name` is compared with: a quick look's full suite, or else itself."""
    return (name in suite_names() and load_suite(name).look_at) or name


@cache
def is_frontier(name: str) -> bool:
    return name in suite_names() and load_suite(name).frontier


def load_suite(name: str) -> Suite:
    name = choose(name, suite_names(), "suite")
    table = read_toml(_FOLDER / f"{name}.toml")
    if "look_at" in table:
        full = load_suite(table["look_at"])
        tasks = [task.model_copy(update={"rates": (median_high(full.rates_of(task)),)}) for task in full.tasks]
        changes = {"name": name, "ranked": False, "widen": False, "seeds": full.seeds[:1], "tasks": tuple(tasks)}
        return full.model_copy(update=table | changes)
    if "ladders" in table:
        shared = {"ladder": True, "version": int(name.rpartition("-v")[2])} | table.pop("each", {})
        table["tasks"] = [entry | shared for entry in table.pop("ladders")]
    return Suite.model_validate(table | {"name": name})
