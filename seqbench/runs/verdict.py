"""A verdict file: what a suite found, task by task."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import Literal

from pydantic import Field

from seqbench.runs.result import Record, Result

VERDICT_PATTERN = "*.verdict.json"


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


def best_rate(validation: Mapping[float, float | None]) -> float:
    """None is a failed run. Ties go to the rate nearest the middle of the grid, and then to the lower one."""
    rates = sorted(validation)
    by_preference = sorted(rates, key=lambda rate: abs(2 * rates.index(rate) - len(rates) + 1))
    return max(by_preference, key=lambda rate: -math.inf if (score := validation[rate]) is None else score)


def mean_and_spread(scores: Sequence[float | None], floor: float) -> tuple[float, float | None]:
    counted = [floor if score is None else score for score in scores]
    centre = statistics.fmean(counted)
    return centre, math.dist(counted, [centre] * len(counted)) / math.sqrt(len(counted) - 1) if counted[1:] else None


def mean(values: Iterable[float | None]) -> float | None:
    """None if any is: a mean over the others would pass for that of all."""
    found = list(values)
    return None if None in found or not found else statistics.fmean(value or 0.0 for value in found)


def judge(group: str, trials: Mapping[float, Result], repeats: Sequence[Result], folders: list[str]) -> TaskVerdict:
    """`trials` are the first seed's runs by rate, and `repeats` the other seeds' at the best of them."""
    rates = sorted(trials)
    validation = {each: trials[each].validation for each in rates}
    rate = best_rate(validation)
    seeds = [trials[rate], *repeats]
    floor = seeds[0].metrics["floor"]
    centre, spread = mean_and_spread([result.score for result in seeds], floor)
    return TaskVerdict(
        task=seeds[0].task.label,
        group=group,
        metric=seeds[0].metric,
        floor=floor,
        lr=rate,
        validation=validation,
        at_edge=len(rates) > 1 and rate in (rates[0], rates[-1]),
        scores=[result.score for result in seeds],
        mean=centre,
        spread=spread,
        chosen=[result.id for result in seeds],
        runs=folders,
    )
