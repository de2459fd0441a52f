"""A verdict file: what a suite found, task by task."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

from pydantic import Field

from seqbench.records.result import Record, Result
from seqbench.records.spec import LadderSpec

VERDICT_PATTERN = "*.verdict.json"
_LEEWAY = 0.02


class Size(Record):
    """Of a whole model, on a ladder's longest trained rung."""

    parameters: int | None = None
    state: int | None = None
    """The numbers that it carries at the end of a row."""
    lower_bound: bool = False
    budget: int | None = None
    """The parameters that it was held to."""

    @property
    def is_over_budget(self) -> bool:
        return bool(self.budget and self.parameters and self.parameters > (1 + _LEEWAY) * self.budget)

    @classmethod
    def of(cls, runs: Sequence[Result]) -> "Size":
        states = (run.memory.model_state for run in runs)
        state = next((state for state in states if state and state.numbers is not None), None)
        parameters = next(filter(None, (run.model.parameter_count for run in runs)), None)
        budget = next(filter(None, (run.model.parameter_budget for run in runs)), None)
        is_bound = bool(state and state.lower_bound)
        return cls(parameters=parameters, state=state and state.numbers, lower_bound=is_bound, budget=budget)


class LadderVerdict(Record):
    unit: str
    levels: list[int | float]
    trained: list[bool]
    scores: list[list[float | None] | None]
    """Each seed's test score on each rung. None is for a failed run, or for a rung that the model cannot take."""
    size: Size
    longer: bool = False
    """Whether these are the rungs that measure length generalization."""
    unprimed: list[int] = []
    """The places of the seeds that never solved a primer."""

    @classmethod
    def of(cls, ladder: LadderSpec, seeds: Sequence[Result], longer: bool) -> "LadderVerdict":
        rungs = [rung for rung in ladder.tested if rung.longer == longer]
        return cls(
            unit=ladder.unit,
            levels=[rung.level for rung in rungs],
            trained=[rung.trained for rung in rungs],
            scores=[[rung.score for rung in run.rungs] or None for run in seeds],
            size=Size.of(seeds),
            longer=longer,
            unprimed=[place for place, run in enumerate(seeds) if not run.primed],
        )


class TaskVerdict(Record):
    task: str
    group: str
    metric: str
    floor: float
    lr: float
    validation: dict[float, float | None]
    """The first seed's validation score at each rate; None where it failed."""
    at_edge: bool
    """Whether the chosen rate is the grid's lowest or highest."""
    scores: list[float | None]
    """The test score of each seed; None where it failed."""
    mean: float
    """A failed seed counts as the floor."""
    spread: float | None
    """The sample standard deviation over seeds."""
    chosen: list[str]
    """The ids of the runs behind `scores`."""
    runs: list[str]
    """The folders of all the task's runs, within runs/."""
    ladder: LadderVerdict | None = None


class Verdict(Record):
    format: Literal[1] = 1
    suite: str
    ranked: bool
    model: str
    options: dict[str, object]
    source_hash: str
    tasks: list[TaskVerdict] = Field(min_length=1)
    left_out: dict[str, str] = {}
    """The suite's tasks that the model may not run, and why."""
    alone: list["Verdict | str"] = []
    """Of a hybrid, each recurrence by itself: its verdict, or the name of its entry among the baselines."""

    def stored(self) -> dict[str, Any]:
        """The file's content. Unused fields are left out, so that a released suite's file stays as it was."""
        unused: dict[str, Any] = {"tasks": {i: {"ladder"} for i, task in enumerate(self.tasks) if not task.ladder}}
        unused |= {key: True for key in ("left_out", "alone") if not getattr(self, key)}
        return self.model_dump(mode="json", exclude=unused)


class Finished(NamedTuple):
    """A verdict with its runs."""

    verdict: Verdict
    results: dict[str, Result]
    """By their ids."""
    path: Path
    """Of the verdict's file."""


def best_rate(validation: Mapping[float, float | None], margin: float = 0.0) -> float:
    """Of the rates that score within `margin` of the best, the one nearest the grid's middle. None is a failed run.

    A tie goes to the better score, and then to the lower rate.
    """
    rates, scores = sorted(validation), {r: -math.inf if score is None else score for r, score in validation.items()}
    near = [rate for rate in rates if scores[rate] >= max(scores.values()) - margin]
    return min(near, key=lambda rate: (abs(2 * rates.index(rate) - len(rates) + 1), -scores[rate]))


def mean_and_spread(scores: Sequence[float | None], floor: float) -> tuple[float, float | None]:
    counted = [floor if score is None else score for score in scores]
    centre = statistics.fmean(counted)
    return centre, math.dist(counted, [centre] * len(counted)) / math.sqrt(len(counted) - 1) if counted[1:] else None


def mean(values: Iterable[float | None]) -> float | None:
    """None if any value is None, as a mean of the rest would be mistaken for the mean of all."""
    found = list(values)
    return None if None in found or not found else statistics.fmean(value or 0.0 for value in found)


def judge(
    label: str,
    group: str,
    validation: Mapping[float, float | None],
    seeds: Sequence[Result],
    folders: list[str],
    longer: bool = False,
) -> TaskVerdict:
    """`validation` is the first seed's by rate, and `seeds` are the runs at the rate that was chosen."""
    seeds = [run.part(longer) for run in seeds]
    rates, rate, floor = sorted(validation), seeds[0].train["lr"], seeds[0].metrics["floor"]
    centre, spread = mean_and_spread([result.score for result in seeds], floor)
    return TaskVerdict(
        task=label,
        group=group,
        metric=seeds[0].metric,
        floor=floor,
        lr=rate,
        validation={each: validation[each] for each in rates},
        at_edge=len(rates) > 1 and rate in (rates[0], rates[-1]),
        scores=[result.score for result in seeds],
        mean=centre,
        spread=spread,
        chosen=[result.id for result in seeds],
        runs=folders,
        ladder=seeds[0].ladder and LadderVerdict.of(seeds[0].ladder, seeds, longer),
    )
