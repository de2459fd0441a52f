"""Suites: frozen lists of tasks or ladders, with their budgets and protocol. They are the files in suite_files/."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from pydantic import PositiveFloat

from seqbench.core.names import choose
from seqbench.core.settings import Settings, flatten, read_toml
from seqbench.records.spec import Frozen
from seqbench.records.verdict import best_rate
from seqbench.tasks.ladders import Ladder, load_ladder
from seqbench.tasks.lookup import get_task
from seqbench_generators.task import Task

_FOLDER = Path(__file__).with_name("suite_files")
_QUICK = {"quick": "mini-v1", "ladder-quick": "ladder-v1"}
"""Each quick look, and the suite that it is a part of."""

_WIDER = 3


class SuiteTask(Frozen):
    name: str
    """name/preset, or in a suite of ladders a ladder's name."""
    ladder: bool = False
    version: int = 1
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

    def load(self) -> Task | Ladder:
        return load_ladder(self.name, self.task) if self.ladder else get_task(self.name, self.version, **self.task)


class Suite(Frozen):
    """Every rate runs on the first seed. The best on validation then runs on the other seeds."""

    name: str
    summary: str
    ranked: bool
    rates: tuple[PositiveFloat, ...]
    margin: float = 0.0
    """By how much a rate must do better on validation to be chosen over one nearer the middle."""
    widen: bool = False
    """Whether a choice at the grid's edge adds one rate beyond it."""
    seeds: tuple[int, ...]
    published: str | None = None
    """A metric whose mean in each group is the score that the suite's paper gives."""
    model: dict[str, Any] = {}
    train: dict[str, Any] = {}
    tasks: tuple[SuiteTask, ...]

    @property
    def has_ladders(self) -> bool:
        return self.tasks[0].ladder

    def settings(self, entry: SuiteTask) -> Settings:
        return flatten({"task": entry.task, "model": self.model | entry.model, "train": self.train | entry.train})

    def rates_of(self, entry: SuiteTask) -> tuple[float, ...]:
        return entry.rates or self.rates

    def middle_rate(self, entry: SuiteTask) -> float:
        return self.rates_of(entry)[len(self.rates_of(entry)) // 2]

    def rates_tried(self, entry: SuiteTask, validation: Mapping[float, float | None]) -> tuple[float, ...]:
        """The grid, and the rate beyond it if the first seed's scores on the grid call for one."""
        grid = self.rates_of(entry)
        rate = best_rate({rate: validation[rate] for rate in grid}, self.margin)
        if not self.widen or min(grid) < rate < max(grid):
            return grid
        return (*grid, float(f"{rate * _WIDER if rate == max(grid) else rate / _WIDER:.3g}"))

    def chosen_rate(self, entry: SuiteTask, validation: Mapping[float, float | None]) -> float:
        grid, tried = self.rates_of(entry), self.rates_tried(entry, validation)
        rate = best_rate({rate: validation[rate] for rate in grid}, self.margin)
        edge, beyond = (-math.inf if (score := validation[each]) is None else score for each in (rate, tried[-1]))
        return tried[-1] if tried != grid and beyond > edge + self.margin else rate

    def only(self, names: Sequence[str], owner: str = "") -> "Suite":
        """The suite with only these tasks and their variants, or all if none is named. A partial suite is unranked."""
        known = dict.fromkeys(name for task in self.tasks for name in (task.stem, task.key))
        chosen = {choose(name.partition("/")[0], known, f"task of {owner or self.name}") for name in names}
        tasks = tuple(task for task in self.tasks if chosen & {task.stem, task.key} or not names)
        return self.model_copy(update={"tasks": tasks, "ranked": self.ranked and tasks == self.tasks})

    def quick(self, name: str) -> "Suite":
        """One run a task: the middle rate on the first seed. The full suite can reuse each of them."""
        tasks = tuple(task.model_copy(update={"rates": (self.middle_rate(task),)}) for task in self.tasks)
        summary = f"A look at {self.name} with one run a {'ladder' if self.has_ladders else 'task'}; unranked"
        changes = {"name": name, "summary": summary, "ranked": False, "widen": False, "seeds": self.seeds[:1]}
        return self.model_copy(update=changes | {"tasks": tasks})


def suite_names() -> list[str]:
    return [*_QUICK, *sorted(path.stem for path in _FOLDER.glob("*.toml"))]


def full_suite(name: str) -> str:
    """The suite whose baselines `name` is compared with: a quick suite's full one, or else itself."""
    return _QUICK.get(name, name)


def is_frontier(name: str) -> bool:
    """Whether it is one ladder at several sizes, and so is drawn against state."""
    return name.startswith("frontier")


def load_suite(name: str) -> Suite:
    name = choose(name, suite_names(), "suite")
    if name in _QUICK:
        return load_suite(_QUICK[name]).quick(name)
    table = read_toml(_FOLDER / f"{name}.toml")
    ladders = [entry | {"ladder": True} for entry in table.pop("ladders", [])]
    return Suite(name=name, **{"tasks": ladders} | table)
