"""One model's score on one task, whether it comes from a suite, from loose runs or from the board."""

import math
import statistics
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from seqbench.records.result import Result
from seqbench.records.spec import MEASUREMENTS, TaskSpec, TrainConfig
from seqbench.records.verdict import LadderVerdict, Size, TaskVerdict, Verdict, best_rate, mean, mean_and_spread
from seqbench.report.collect import Found, chosen_runs, differing, grouped, is_unfinished, settings_of
from seqbench.report.comparison import Climbs, failure
from seqbench.report.results import model_label, setting_text
from seqbench_baselines.config import BackboneConfig
from seqbench_generators.scoring import merit

BOARD = "board"
_NO_BUDGET = (*MEASUREMENTS, "lr", "threads", "precision", "backend", "compile", "accumulation")


class Column(NamedTuple):
    fingerprint: str
    """Of the task, the ladder or the folder."""
    variant: str = ""
    """Its name in a suite that has it several times."""


class Score(NamedTuple):
    name: str
    options: Mapping[str, Any]
    """What tells it from the model's other scores on this task."""
    column: Column
    task: str
    task_params: Mapping[str, Any]
    metric: str
    floor: float
    seeds: Sequence[float | None]
    """None for a failed run, which counts as the floor."""
    lr: float
    size: Size
    budget: Mapping[str, Any]
    """The backbone and the training, which a fair comparison holds equal."""
    ess: float | None = None
    tss: float | None = None
    ladder: LadderVerdict | None = None
    by_length: Mapping[int, Sequence[float | None]] = {}
    """The training length comes last. None is a failed run, or a length at which a run has no score."""
    suite: str | None = None
    group: str | None = None
    runs: Sequence[Result] = ()
    one_rate: bool = False
    """Whether only one learning rate was tried."""
    spec: TaskSpec | None = None
    parts: Sequence["Score"] = ()
    """Of a group, its tasks."""

    @property
    def model(self) -> str:
        return self.label(self.options)

    def label(self, keys: Iterable[str]) -> str:
        shown = (
            f"{key.removeprefix('model.')}={setting_text(self.options[key])}"
            for key in keys
            if self.options[key] is not None
        )
        return " ".join([self.name, *shown])

    @property
    def counted(self) -> list[float]:
        return [self.floor if score is None else score for score in self.seeds]

    @property
    def mean(self) -> float:
        return mean_and_spread(self.seeds, self.floor)[0]

    @property
    def spread(self) -> float | None:
        return mean_and_spread(self.seeds, self.floor)[1]

    @property
    def failure(self) -> str | None:
        of_parts = "; ".join(f"{part.task}: {part.failure}" for part in self.parts if part.failure)
        return (of_parts or None) if self.parts else failure(self.seeds, self.ladder)

    def rungs(self) -> list[tuple[float, bool, list[float], int]]:
        """Each rung's level, whether it was trained on, the seeds' scores, and how many are 0 because they failed."""
        if not (ladder := self.ladder):
            return []
        climbs, count = Climbs(areas=[*self.seeds], scores=ladder.scores, size=self.size), len(ladder.levels)
        return list(zip(ladder.levels, ladder.trained, climbs.by_rung(count), climbs.failed(count), strict=True))


def budget_of(backbone: Mapping[str, Any], train: Mapping[str, Any]) -> dict[str, Any]:
    usual = TrainConfig().model_dump(mode="json", exclude=set(_NO_BUDGET))
    budget = {f"train.{key}": train.get(key, value) for key, value in usual.items()}
    budget["train.decay_penalty_layers"] = tuple(budget["train.decay_penalty_layers"])
    return {f"model.{key}": backbone[key] for key in BackboneConfig.model_fields if key in backbone} | budget


def _column(run: Result) -> Column:
    return Column((run.ladder or run.task).fingerprint + (run.data or ""))


def _of_runs(runs: Sequence[Result], options: Mapping[str, Any]) -> Score:
    first, scored = runs[0], [run for run in runs if run.status == "ok"]
    lengths = {length for run in runs for length in run.lengths}
    by_length = {length: [run.score_at_length.get(str(length)) for run in runs] for length in lengths}
    seeds = [run.score for run in runs]
    return Score(
        name=first.model.name,
        options=options,
        column=_column(first),
        task=first.ladder.name if first.ladder else first.label,
        task_params=first.task.params,
        metric=first.metric,
        floor=first.metrics["floor"],
        seeds=seeds,
        lr=first.train["lr"],
        size=Size.of(runs),
        budget=budget_of(first.model.params, first.train),
        ess=mean(run.memory.ess for run in scored),
        tss=mean(run.memory.tss for run in scored),
        ladder=LadderVerdict.of(first.ladder, runs) if first.ladder else None,
        by_length=by_length | {first.task.load().length: seeds} if lengths and not first.ladder else {},
        runs=runs,
        spec=first.task,
    )


def _at_best_rate(runs: Sequence[Result]) -> list[Result]:
    """The runs at the rate with the best mean validation score, over the seeds that all rates share, if any."""
    by_rate = grouped(sorted(runs, key=lambda run: run.seed), lambda run: float(run.train["lr"]))
    shared = set.intersection(*({run.seed for run in each} for each in by_rate.values()))

    def validation(each: list[Result]) -> float:
        found = (run for run in each if run.seed in shared or not shared)
        return statistics.fmean(-math.inf if r.validation is None else merit(r.metric, r.validation) for r in found)

    return by_rate[best_rate({rate: validation(each) for rate, each in by_rate.items()})]


def _loose(runs: Sequence[Result]) -> Iterator[Score]:
    for own in grouped(runs, lambda run: run.model.name).values():
        tasks = grouped(own, _column).values()
        varying = [key for same in tasks for key in differing(map(settings_of, same))]
        varying += [key for key in differing(map(settings_of, own)) if key == "source" or key.endswith(" version")]
        keys = [key for key in varying if key.removeprefix("train.") not in ("lr", *MEASUREMENTS)]
        pairs = [({key: settings_of(run).get(key) for key in keys}, run) for run in own if not is_unfinished(run)]
        for same in grouped(pairs, lambda pair: (str(pair[0]), _column(pair[1]))).values():
            chosen = _at_best_rate([run for _, run in same])
            yield _of_runs(chosen, same[0][0])._replace(one_rate=len(chosen) == len(same))


def _of_task(name: str, verdict: Verdict, task: TaskVerdict, runs: Sequence[Result]) -> Score:
    fields: dict[str, Any] = {"name": name, "task": task.task, "seeds": task.scores}
    fields |= {
        "ladder": task.ladder,
        "suite": verdict.suite,
        "group": task.group,
        "one_rate": len(task.validation) == 1,
    }
    if not runs:
        fields |= {"metric": task.metric, "floor": task.floor, "lr": task.lr, "column": Column(task.task)}
        return Score(options={}, task_params={}, budget={}, size=task.ladder.size if task.ladder else Size(), **fields)
    score = _of_runs(runs, {})
    return score._replace(column=score.column._replace(variant="" if task.task == score.task else task.task), **fields)


def scores_of(found: Found) -> list[Score]:
    """Every score. A quick suite's is dropped where the full suite has the same model, task and budget."""
    of_suites = [
        _of_task(model_label(verdict, found.verdicts), verdict, task, chosen_runs(task, runs))
        for verdict, runs in found.suites
        for task in verdict.tasks
    ]
    kept: list[Score] = []
    for score in sorted(of_suites, key=lambda score: -len(score.seeds)):
        same = [other for other in kept if (other.model, other.column) == (score.model, score.column)]
        if not any(s.budget == score.budget and (s.suite != score.suite or s.seeds == score.seeds) for s in same):
            kept.append(score._replace(name=f"{score.name} ({score.suite})") if same else score)
    return joined(kept, list(_loose(found.loose)), "runs")


def joined(scores: list[Score], more: Sequence[Score], origin: str) -> list[Score]:
    """`scores` and `more`. A model of `more` is renamed NAME (origin) if its cell is taken.

    One from the board is also renamed if only its name is taken.
    """
    taken = {(score.model, score.column) for score in scores}
    taken_names = {score.name for score in scores}
    twice = {s.name for s in more if (s.model, s.column) in taken or (origin == BOARD and s.name in taken_names)}
    return scores + [s._replace(name=f"{s.name} ({origin})") if s.name in twice else s for s in more]


def task_names(scores: Sequence[Score]) -> dict[Column, str]:
    """Tasks of one name are told apart by their parameters, or else by their hashes."""
    names: dict[Column, str] = {}
    firsts = [same[0] for same in grouped(scores, lambda score: score.column).values()]
    for name, same in grouped(firsts, lambda score: score.task).items():
        keys = differing(score.task_params for score in same)
        texts = [
            " ".join(f"{key}={setting_text(s.task_params[key])}" for key in keys if key in s.task_params) for s in same
        ]
        if len(set(texts)) < len(texts) or max(map(len, texts)) > 60:
            texts = [f"#{score.column.fingerprint[-6:]}" for score in same]
        names |= {score.column: f"{name} {text}".strip() for score, text in zip(same, texts, strict=True)}
    return {score.column: names[score.column] for score in firsts}
