"""Reading runs, verdicts and board entries into the table of scores."""

import json
import math
import os
import statistics
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from seqbench.core.errors import BadInput
from seqbench.records.entry import SOURCE, Entry
from seqbench.records.folder import read_spec
from seqbench.records.ladder import LONGER
from seqbench.records.result import Result
from seqbench.records.spec import MEASUREMENTS, LadderSpec, TaskSpec, TrainConfig
from seqbench.records.verdict import Finished, Size, TaskVerdict, best_rate
from seqbench.report.collect import Found, is_unfinished, model_label, settings_of
from seqbench.report.table import Model, Score, Seed, Task, differing, grouped
from seqbench.runner.suites import SuiteTask, load_suite
from seqbench.tasks.ladders import Ladder
from seqbench_baselines.config import BackboneConfig
from seqbench_generators.scoring import merit

_NO_BUDGET = {*MEASUREMENTS, "lr", "threads", "precision", "backend", "compile", "accumulation"}
_USUAL_TRAINING = TrainConfig().model_dump(mode="json", exclude=_NO_BUDGET)
_USUAL_BACKBONE = BackboneConfig().model_dump()
_suite_tasks: dict[str, Task] = {}  # Loading a task and finding its floor take longer than all the rest.


def _budget(backbone: Mapping[str, Any], train: Mapping[str, Any]) -> dict[str, Any]:
    budget = {f"model.{key}": backbone[key] for key in _USUAL_BACKBONE if key in backbone}
    budget |= {f"train.{key}": train.get(key, value) for key, value in _USUAL_TRAINING.items()}
    return budget | {"train.decay_penalty_layers": tuple(budget["train.decay_penalty_layers"])}


def seed_of(run: Result) -> Seed:
    rungs, memory = [rung.score for rung in run.rungs], run.memory
    return Seed(run.score, rungs, run.score_at_length, memory.ess, memory.tss, memory.total_tss, run, run.primed)


def _fingerprint(run: Result) -> str:
    return run.fingerprint + (run.data or "")


def _with_rungs(task: Task, ladder: Ladder | LadderSpec) -> Task:
    rungs = [rung for rung in ladder.tested if rung.longer == task.longer]
    levels, trained = [rung.level for rung in rungs], [rung.trained for rung in rungs]
    return task._replace(levels=levels, trained=trained, unit=ladder.unit)


def _score_of(runs: Sequence[Result], longer: bool = False) -> Score:
    """Of runs that differ only in their seeds."""
    first, runs = runs[0], [run.part(longer) for run in runs]
    task = Task(first.label, _fingerprint(first), "", first.metric, first.floor, first.task)
    if first.ladder:
        variant = f"{first.ladder.name}-{LONGER}" if longer else ""
        task = _with_rungs(task._replace(name=variant or first.ladder.name, variant=variant), first.ladder)
    model = Model(first.model.name, budget=_budget(first.model.params, first.train))
    return Score(model, task, [seed_of(run) for run in runs], first.train["lr"], Size.of(runs))


def _chosen_rate(by_rate: Mapping[float, Sequence[Result]]) -> float:
    """The one with the best mean validation score, over the seeds that all rates share, if there are any."""
    shared = set.intersection(*({run.seed for run in runs} for runs in by_rate.values()))

    def validation(runs: Sequence[Result]) -> float:
        counted = (run for run in runs if run.seed in shared or not shared)
        return statistics.fmean(-math.inf if r.validation is None else merit(r.metric, r.validation) for r in counted)

    return best_rate({rate: validation(runs) for rate, runs in by_rate.items()})


def _varying(runs: Sequence[Result]) -> list[str]:
    """The settings that make one model's runs those of several: what differs on a task, and its code."""
    keys = [key for same in grouped(runs, _fingerprint).values() for key in differing(map(settings_of, same))]
    keys += [key for key in differing(map(settings_of, runs)) if key == "source" or key.endswith(" version")]
    return [key for key in dict.fromkeys(keys) if key.removeprefix("train.") not in ("lr", *MEASUREMENTS)]


def of_runs(runs: Iterable[Result]) -> Iterator[Score]:
    """Runs that are part of no suite, at every rate. An unfinished run has no score."""
    for own in grouped(runs, lambda run: run.model.name).values():
        keys = _varying(own)
        finished = ((run, settings_of(run)) for run in own if not is_unfinished(run))
        runs_with_options = [(run, {key: settings.get(key) for key in keys}) for run, settings in finished]
        for same in grouped(runs_with_options, lambda pair: (_fingerprint(pair[0]), str(pair[1]))).values():
            by_rate = grouped((run for run, _ in same), lambda run: float(run.train["lr"]))
            chosen = _chosen_rate(by_rate)
            for rate, seeds in by_rate.items():
                for longer in dict.fromkeys([False, seeds[0].has_longer]):
                    score = _score_of(sorted(seeds, key=lambda run: run.seed), longer)
                    model = score.model._replace(options=same[0][1])
                    yield score._replace(model=model, chosen=rate == chosen, one_rate=len(by_rate) == 1)


def _arguments(model: str, options: Mapping[str, Any], backend: object) -> list[str]:
    settings = [word for key, value in options.items() for word in ("--set", f"model.{key}={json.dumps(value)}")]
    return ["--model", model, *settings, *([] if backend == "auto" else ["--set", f"train.backend={backend}"])]


def _verdict_arguments(finished: Finished) -> list[str]:
    """Empty if the runs are gone, or if the model came from a notebook or a script."""
    verdict, _, path = finished
    with suppress(BadInput, ValueError):  # On Windows, no relative path leads to another drive.
        spec = read_spec(path.parent / "runs" / verdict.tasks[0].runs[0])
        names = [part.location or part.name for part in spec.model.parts]
        if not any(name.startswith("__main__:") for name in names):
            names = [os.path.relpath(name) if os.path.isabs(name) else name for name in names]
            return _arguments(",".join(names), verdict.options, spec.train.backend)
    return []


def _of_task(task: TaskVerdict, results: Mapping[str, Result], model: Model, suite: str) -> Score:
    """The scores are the verdict's own. Its runs, where they are found, add what was measured."""
    runs, ladder = [results.get(key) for key in task.chosen], task.ladder
    seeds = []
    for place, (score, run) in enumerate(zip(task.scores, runs, strict=True)):
        seed = seed_of(run) if run else Seed(score)
        rungs, primed = (ladder.scores[place] or (), place not in ladder.unprimed) if ladder else ((), True)
        seeds.append(seed._replace(score=score, rungs=rungs, primed=primed))
    about, size = Task(task.task, task.task, "", task.metric, task.floor), Size()
    if found := [run for run in runs if run]:
        known = _score_of(found)
        about = known.task._replace(name=task.task, variant="" if task.task == known.task.name else task.task)
        model, size = model._replace(budget=known.model.budget), known.size
    if ladder:
        about, size = about._replace(levels=ladder.levels, trained=ladder.trained, unit=ladder.unit), ladder.size
    about = about._replace(suite=suite, group=task.group)
    return Score(model, about, seeds, task.lr, size, one_rate=len(task.validation) == 1)


def of_verdict(finished: Finished, name: str) -> list[Score]:
    """Each task at its chosen rate."""
    verdict, results, path = finished
    model = Model(name, arguments=_verdict_arguments(finished), folder=path.parent.as_posix())
    return [_of_task(task, results, model, verdict.suite) for task in verdict.tasks]


def of_found(found: Found) -> list[Score]:
    """Every score, at every rate of the runs outside suites. A suite's gives way to one with more seeds of the same."""
    suites = sorted(found.suites, key=lambda suite: -len(suite.verdict.tasks))
    judged = [score for each in suites for score in of_verdict(each, model_label(each.verdict, found.verdicts))]
    order = list(dict.fromkeys(score.task.column for score in judged))
    kept: list[Score] = []
    for score in sorted(judged, key=lambda score: (order.index(score.task.column), -len(score.seeds))):
        same = [s for s in kept if (s.model.name, s.task.column) == (score.model.name, score.task.column)]
        if not any(_covers(other, score) for other in same):
            kept.append(score.named(f"{score.model.name} ({score.task.suite})") if same else score)
    return joined(kept, list(of_runs(found.loose)), "runs")


def _covers(fuller: Score, score: Score) -> bool:
    same_runs = fuller.task.suite != score.task.suite or fuller.scores[: len(score.seeds)] == score.scores
    return fuller.model.budget == score.model.budget and same_runs


def joined(scores: list[Score], more: Sequence[Score], origin: str) -> list[Score]:
    """A model of `more` becomes NAME (origin) if one of its cells is taken, or for the board if its name is."""
    cells = {(score.model.label, score.task.column) for score in scores}
    twice = {score.model.name for score in more if (score.model.label, score.task.column) in cells}
    if origin == "board":
        twice |= {score.model.name for score in scores}
    return scores + [s.named(f"{s.model.name} ({origin})") if s.model.name in twice else s for s in more]


def suite_task(suite: str, entry: SuiteTask) -> Task:
    """Without its fingerprint."""
    key = suite + entry.model_dump_json()
    if key not in _suite_tasks:
        ladder = Ladder.of(entry.load())
        variant, top = entry.key if entry.variant else "", TaskSpec.of(ladder.top)
        task = Task(entry.label, "", variant, ladder.metric, ladder.floor, top, suite=suite, group=entry.group)
        _suite_tasks[key] = task if ladder.single else _with_rungs(task, ladder)
    return _suite_tasks[key]


def entry_arguments(entry: Entry, folder: Path) -> list[str]:
    """What `seqbench eval` needs to run it, if it is in that folder."""
    backend = next(iter(entry.tasks.values())).train.get("backend", "auto")
    return _arguments(entry.model_name(folder / SOURCE), entry.submission.model.options, backend)


def of_entry(entry: Entry, rates: Mapping[str, float] = {}, only: Container[str] | None = None) -> dict[str, Score]:
    """By task, at its rate in `rates` or else at the chosen one. `only` has the fingerprints of the tasks to read.

    A task with a run that ran out of memory has no score.
    """
    submission, found = entry.submission, {}
    model = Model(submission.name, arguments=entry_arguments(entry, entry.folder), entry=entry.folder)
    for listed in load_suite(submission.suite).tasks:
        record, rate = entry.tasks.get(listed.key), rates.get(listed.key)
        if not record or (only is not None and record.fingerprint not in only):
            continue
        if any(run.status == "out-of-memory" for run in record.runs):
            continue
        runs = entry.chosen(listed.key, rate)
        found[listed.key] = Score(
            model._replace(budget=_budget(_USUAL_BACKBONE | record.backbone, record.train)),
            suite_task(submission.suite, listed)._replace(fingerprint=record.fingerprint),
            [Seed(r.score, r.rungs, r.score_at_length, r.ess, r.tss, r.total_tss, primed=r.primed) for r in runs],
            runs[0].lr,
            Size(parameters=record.parameters, budget=record.parameter_budget, **dict(record.state or {})),
            one_rate=rate is not None,
        )
    return found
