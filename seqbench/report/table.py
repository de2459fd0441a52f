"""The table of scores. It has a `Score` for each model, task and learning rate, which holds each seed on each rung.

Runs, verdicts and board entries are all read into it, and every verdict, table, figure and claim is a view of it.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from seqbench.records.ladder import LONGER, Reach, reach
from seqbench.records.result import Result
from seqbench.records.spec import TaskSpec
from seqbench.records.verdict import Size, mean, mean_and_spread
from seqbench.report.stats import Interval, Mean, Noise, total
from seqbench.report.tables import setting_text
from seqbench_generators.scoring import merit, normalized

Item = TypeVar("Item")
Key = TypeVar("Key", bound=Hashable)
Column = tuple[str, str]

OVERALL = "overall"


class Model(NamedTuple):
    name: str
    options: Mapping[str, Any] = {}
    """What tells it from the model's other scores on a task."""
    budget: Mapping[str, Any] = {}
    """The backbone and the training, which a fair comparison holds equal."""
    arguments: Sequence[str] = ()
    """What `seqbench eval` needs to run it, if that is known."""
    folder: str | None = None
    """The --out of its suite, if its runs are at hand."""
    entry: Path | None = None
    """Its folder on a board, if it is an entry."""

    @property
    def label(self) -> str:
        return self.label_with(self.options)

    def label_with(self, keys: Iterable[str]) -> str:
        shown = [key for key in keys if self.options[key] is not None]
        return " ".join([self.name, *(f"{k.removeprefix('model.')}={setting_text(self.options[k])}" for k in shown)])


class Task(NamedTuple):
    """A task, a ladder or an ability. Only a ladder has levels."""

    name: str
    fingerprint: str
    """Of its rows of data."""
    variant: str = ""
    """Its name in a suite that has it several times."""
    metric: str = "score"
    floor: float = 0.0
    spec: TaskSpec | None = None
    levels: Sequence[float] = ()
    trained: Sequence[bool] = ()
    unit: str = ""
    suite: str | None = None
    group: str | None = None

    @property
    def key(self) -> str:
        """Its name within its suite."""
        return self.name.partition("/")[0]

    @property
    def longer(self) -> bool:
        """Whether it is the part of a ladder that measures length generalization."""
        return self.variant.endswith(f"-{LONGER}")

    @property
    def column(self) -> Column:
        """Scores can be compared if this is the same."""
        return self.fingerprint, self.variant


class Seed(NamedTuple):
    """One run, on the test split. None is for a run, a rung or a length where the layer failed."""

    score: float | None
    rungs: Sequence[float | None] = ()
    lengths: Mapping[str, float | None] = {}
    ess: float | None = None
    tss: float | None = None
    total_tss: float | None = None
    run: Result | None = None
    primed: bool = True
    """False if it never solved one of the ladder's primers."""


class Rung(NamedTuple):
    level: float
    trained: bool
    seeds: list[float | None]

    @property
    def counted(self) -> list[float]:
        return [score or 0.0 for score in self.seeds]

    @property
    def mean(self) -> float | None:
        """A seed that failed counts as 0, unless they all did."""
        return None if set(self.seeds) == {None} else statistics.fmean(self.counted)


class Score(NamedTuple):
    model: Model
    task: Task
    seeds: Sequence[Seed]
    lr: float = 0.0
    size: Size = Size()
    chosen: bool = True
    """Whether validation chose this rate."""
    one_rate: bool = False
    """Whether no other rate was tried."""
    usual_noise: Noise | None = None
    """Between the seeds of the board's layers on this task. It stands in for the noise that one seed cannot show."""
    parts: Sequence["Score"] = ()
    """Of an ability, its tasks."""

    @property
    def scores(self) -> list[float | None]:
        return [seed.score for seed in self.seeds]

    @property
    def counted(self) -> list[float]:
        """A failed run counts as the floor."""
        return [self.task.floor if seed.score is None else seed.score for seed in self.seeds]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.counted)

    @property
    def spread(self) -> float | None:
        return mean_and_spread(self.scores, self.task.floor)[1]

    @property
    def estimate(self) -> Mean:
        """Higher is better, whatever the metric."""
        return Mean.of([merit(self.task.metric, score) for score in self.counted], self.usual_noise)

    @property
    def runs(self) -> list[Result]:
        return [seed.run for seed in self.seeds if seed.run]

    @property
    def tasks(self) -> list["Score"]:
        """The scores on single tasks that it is the mean of."""
        return [task for part in self.parts for task in part.tasks] or [self]

    @property
    def rungs(self) -> list[Rung]:
        return [
            Rung(level, trained, [seed.rungs[place] if seed.rungs else None for seed in self.seeds])
            for place, (level, trained) in enumerate(zip(self.task.levels, self.task.trained, strict=True))
        ]

    @property
    def reach(self) -> Reach:
        """The middle one of the seeds' reaches, so that one stalled seed does not decide it."""
        failed = [None] * len(self.task.levels)
        return statistics.median_high(reach(self.task.levels, seed.rungs or failed) for seed in self.seeds)

    @property
    def lengths(self) -> dict[int, list[float] | None]:
        """The seeds' scores at each further test length. None where a finished run has no score."""
        found: dict[int, list[float] | None] = {}
        for length in dict.fromkeys(length for seed in self.seeds for length in seed.lengths):
            scores = [self.task.floor if seed.score is None else seed.lengths.get(length) for seed in self.seeds]
            found[int(length)] = None if None in scores else [score or 0.0 for score in scores]
        return found

    @property
    def failure(self) -> str | None:
        """The layer's own failures, in words: whole seeds, and then single rungs."""
        if self.parts:
            return "; ".join(f"{task.task.key}: {task.failure}" for task in self.tasks if task.failure) or None
        failed = self.scores.count(None)
        found = [f"{failed} failed"] if failed else []
        if levels := [f"{rung.level:g}" for rung in self.rungs if rung.seeds.count(None) > failed]:
            found.append(f"failed with no score at {', '.join(levels)} {self.task.unit}")
        return ", ".join(found) or None

    @property
    def remarks(self) -> list[str]:
        """What is no failure, and yet bears on the score."""
        count, size = sum(not seed.primed for seed in self.seeds), self.size
        who = f" on {count} of {len(self.seeds)} seeds" if len(self.seeds) > 1 else ""
        found = [f"never solved its primer{who}"] if count else []
        return found + ([f"over the budget of {size.budget:,} parameters"] if size.is_over_budget else [])

    def measured(self, figure: str) -> float | None:
        """The mean of "ess", "tss" or "total_tss" over the runs that finished."""
        return mean(getattr(seed, figure) for seed in self.seeds if seed.score is not None)

    def with_scores(self, scores: Iterable[float | None]) -> "Score":
        return self._replace(seeds=[Seed(score) for score in scores], parts=())

    def named(self, name: str) -> "Score":
        return self._replace(model=self.model._replace(name=name))


def grouped(items: Iterable[Item], key: Callable[[Item], Key]) -> dict[Key, list[Item]]:
    groups = defaultdict(list)
    for item in items:
        groups[key(item)].append(item)
    return dict(groups)


def differing(settings: Iterable[Mapping[str, Any]]) -> list[str]:
    every = list(settings)
    keys = dict.fromkeys(key for each in every for key in each)
    return [key for key in keys if len({repr(each.get(key)) for each in every}) > 1]


def task_names(scores: Sequence[Score]) -> dict[Column, str]:
    """Tasks of one name are told apart by their parameters, or else by their hashes."""
    tasks = [same[0].task for same in grouped(scores, lambda score: score.task.column).values()]
    names: dict[Column, str] = {}
    for name, same in grouped(tasks, lambda task: task.name).items():
        params = [task.spec.params if task.spec else {} for task in same]
        keys = differing(params)
        texts = [" ".join(f"{key}={setting_text(own[key])}" for key in keys if key in own) for own in params]
        if len(set(texts)) < len(texts) or max(map(len, texts)) > 60:
            texts = [f"#{task.fingerprint[-6:]}" for task in same]
        names |= {task.column: f"{name} {text}".strip() for task, text in zip(same, texts, strict=True)}
    return {task.column: names[task.column] for task in tasks}


def average(name: str, parts: Sequence[Score]) -> Score:
    """One model's mean over some tasks, seed by seed, with each task scaled from its floor at 0 to 1."""
    scaled = [[normalized(score, part.task.floor) for score in part.counted] for part in parts]
    shared = [statistics.fmean(scores) for scores in zip(*scaled, strict=False)]
    # Where some tasks have more seeds, all count in the mean, and the spread is that of the seeds that they share.
    rest = statistics.fmean(statistics.fmean(own) - statistics.fmean(own[: len(shared)]) for own in scaled)
    seeds = [Seed(score + rest) for score in shared]
    noises = [part.usual_noise.scaled(1 / (1 - part.task.floor)) for part in parts if part.usual_noise]
    usual = total(noises).scaled(1 / len(parts)) if len(noises) == len(parts) else None
    return Score(parts[0].model, Task(name, name, suite=parts[0].task.suite), seeds, usual_noise=usual, parts=parts)


def abilities(scores: Iterable[Score]) -> dict[str, Score]:
    """One model's score on each of a suite's groups of tasks."""
    return {name: average(name, own) for name, own in grouped(scores, lambda score: str(score.task.group)).items()}


def overall(scores: Iterable[Score]) -> Score:
    """One model's score on a suite, in which every ability has the same weight."""
    return average(OVERALL, list(abilities(scores).values()))


def fullest(score: Score, at_hand: Iterable[Score]) -> Score:
    """The score, with the further seeds of any of these that is the same model on the same task of its suite."""

    def is_same(other: Score) -> bool:
        alike = (other.task.suite, other.task.column) == (score.task.suite, score.task.column)
        named_alike = not score.one_rate if score.model.entry else other.model.name == score.model.name
        return alike and named_alike and other.model.arguments == score.model.arguments

    fuller = (other for other in at_hand if len(other.seeds) > len(score.seeds) and is_same(other))
    most = max(fuller, key=lambda each: len(each.seeds), default=score)
    return score._replace(model=most.model._replace(name=score.model.name), seeds=most.seeds)


def are_unlike(first: Score, second: Score) -> bool:
    """A suite fixes the number of layers, so its scores are not compared with those of a model that has another."""
    depths = {score.model.budget.get("model.layers") for score in (first, second)}
    return bool(first.task.suite or second.task.suite) and len(depths - {None}) > 1


def gap(first: Score, second: Score) -> Interval:
    """By how much the first is better. Its `outcome()` is the one answer to whether it is ahead."""
    return (first.estimate - second.estimate).interval
