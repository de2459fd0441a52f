"""Suites: frozen lists of tasks, each with its backbone, budget and protocol. They are the files in suite_files/."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, Literal

from pydantic import PositiveFloat

from seqbench.core.names import choose
from seqbench.core.settings import Settings, flatten, read_toml
from seqbench.runs.spec import Frozen
from seqbench.tasks.lookup import get_task
from seqbench_generators.task import Task

_FOLDER = Path(__file__).with_name("suite_files")

Group = Literal["recall and memory", "fixed-kernel", "context-dependent", "long-range reasoning", "state tracking"]


class SuiteTask(Frozen):
    name: str
    """name/preset."""
    version: int = 1
    group: Group
    rates: tuple[PositiveFloat, ...] | None = None
    """In place of the suite's."""
    task: dict[str, Any] = {}
    model: dict[str, Any] = {}
    train: dict[str, Any] = {}

    @property
    def key(self) -> str:
        """The task's name, which a suite has once."""
        return self.name.partition("/")[0]

    def load(self) -> Task:
        return get_task(self.name, self.version, **self.task)


class Suite(Frozen):
    """Every rate runs on the first seed. The best on validation then runs on the other seeds."""

    name: str
    summary: str
    ranked: bool
    rates: tuple[PositiveFloat, ...]
    seeds: tuple[int, ...]
    model: dict[str, Any] = {}
    train: dict[str, Any] = {}
    tasks: tuple[SuiteTask, ...]

    def settings(self, entry: SuiteTask) -> Settings:
        return flatten({"task": entry.task, "model": self.model | entry.model, "train": self.train | entry.train})

    def rates_of(self, entry: SuiteTask) -> tuple[float, ...]:
        return entry.rates or self.rates

    def only(self, names: Sequence[str]) -> "Suite":
        """Those of its tasks, or all if none is named. A part of a suite is unranked."""
        chosen = {choose(name.partition("/")[0], [t.key for t in self.tasks], f"task of {self.name}") for name in names}
        tasks = tuple(task for task in self.tasks if task.key in chosen or not names)
        return self.model_copy(update={"tasks": tasks, "ranked": self.ranked and tasks == self.tasks})

    def quick(self) -> "Suite":
        """One run a task: the middle rate on the first seed. The full suite can reuse each of them."""
        tasks = tuple(
            t.model_copy(update={"rates": (self.rates_of(t)[len(self.rates_of(t)) // 2],)}) for t in self.tasks
        )
        summary = f"A look at {self.name} with one run a task; unranked"
        return self.model_copy(
            update={"name": "quick", "summary": summary, "ranked": False, "seeds": self.seeds[:1], "tasks": tasks}
        )


def suite_names() -> list[str]:
    return ["quick", *sorted(path.stem for path in _FOLDER.glob("*.toml"))]


def load_suite(name: str) -> Suite:
    name = choose(name, suite_names(), "suite")
    if name == "quick":
        return load_suite("mini-v1").quick()
    return Suite(name=name, **read_toml(_FOLDER / f"{name}.toml"))
