"""Running a suite, in stages: every rate on one seed, the best on validation with the other seeds, then timing."""

import logging
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from seqbench.core.errors import BadInput, Forbidden
from seqbench.core.files import json_hash, write_json
from seqbench.core.names import choose, counted, fold, validate
from seqbench.core.settings import Settings, section
from seqbench.layers.classes import ModelArgument, locate_parts
from seqbench.layers.resolve import has_whole_model, model_keys, require_length, resolve
from seqbench.records.spec import LENGTH_KEYS, MEASUREMENTS, ModelSpec, RunSpec, TrainConfig
from seqbench.records.stored import read_stored
from seqbench.records.verdict import VERDICT_PATTERN, Finished, TaskVerdict, Verdict, judge
from seqbench.runner.machines import Machines, Runner, running, search_rates
from seqbench.runner.suites import Suite, SuiteTask
from seqbench.tasks.ladders import Ladder
from seqbench.train.course import why_no_rung
from seqbench.train.identity import RunFolders
from seqbench.train.run import preflight
from seqbench_baselines.config import BackboneConfig
from seqbench_generators.task import Task

_BOTTLENECK = "a whole model cannot be held to its bottleneck"

log = logging.getLogger("seqbench")


class Trial(NamedTuple):
    """One task of a suite, for one model."""

    entry: SuiteTask
    base: RunSpec
    grid: dict[float, RunSpec]
    """The first seed's runs, by rate."""


def plan_suite(suite: Suite, model: ModelArgument, options: Settings, machines: Machines) -> list[Trial]:
    for key in options:
        head, _, name = key.partition(".")
        is_option = head == "model" and fold(name) not in map(fold, BackboneConfig.model_fields)
        if not is_option and not (head == "train" and name in (*MEASUREMENTS, "backend")):
            raise BadInput(
                f"{key} is frozen in {suite.name}, where only a mixer's own options, the back end, the use of "
                "the device and what is measured can be set: use `seqbench sweep`"
            )
    asked, trials = validate(TrainConfig, section(options, "train"), "train"), []
    options = {key: value for key, value in options.items() if key.removeprefix("train.") not in LENGTH_KEYS}
    whole = has_whole_model(locate_parts(model))
    for entry in suite.tasks:
        what = entry.load()
        task = Ladder.of(what).top
        if whole and task.bottleneck and len(suite.tasks) > 1:
            log.warning("warning: %s is left out, as %s", entry.label, _BOTTLENECK)
            continue
        if whole and entry.variant and (fixed := set(entry.model) - set(model_keys(locate_parts(model)))):
            raise BadInput(f"{suite.name} varies {fixed.pop()}, so a whole model needs an argument of that name")
        base = resolve(model, what, suite.settings(entry) | options, suite.seeds[0], machines.training_device())
        lengths = {key: tuple(n for n in getattr(asked, key) if _has_length(task, n)) for key in LENGTH_KEYS}
        base = base.model_copy(update={"train": base.train.with_lengths_of(asked.model_copy(update=lengths))})
        trials.append(Trial(entry, base, {rate: base.with_train(lr=rate) for rate in suite.rates_of(entry)}))
    return trials


def _has_length(task: Task, length: int) -> bool:
    try:
        require_length(task, length)
    except Forbidden as reason:
        log.warning("warning: %s", reason)
        return False
    return True


def _resolved(model: ModelSpec, key: str) -> tuple[str, object]:
    """The option's own name, and the value that it took: false, say, where the user wrote off."""
    values = {
        name: value
        for part in reversed(model.parts)
        for option, value in part.model_dump(mode="json")["options"].items()
        for name in (option, f"{part.name}.{option}")
    }
    return (key := choose(key, values, "model key")), values[key]


def _trainable(trials: list[Trial], machines: Machines) -> tuple[list[Trial], dict[str, str]]:
    """The trials that the model can train on, and why not the others. With none, all stay, so that the first fails."""
    reasons = {t.entry.label: reason for t in trials if (reason := why_no_rung(t.base, machines.local_device()))}
    if len(reasons) == len(trials):
        return trials, {}
    for label, reason in reasons.items():
        log.warning("warning: %s is left out, as %s", label, reason)
    return [trial for trial in trials if trial.entry.label not in reasons], reasons


def _is_as_deep_as_the_baselines(suite: Suite, trial: Trial) -> bool:
    """A hybrid has a layer for each of its mixers, if the suite's layers are not a multiple of them."""
    if not (backbone := trial.base.model.backbone):
        return False
    usual = resolve("none", trial.entry.load(), suite.settings(trial.entry), 0, torch.device("cpu")).model.params
    if backbone.layers != usual["layers"]:
        depths = f"{counted(backbone.layers, 'layer')}, and the baselines of {suite.name} have {usual['layers']}"
        log.warning("warning: %s has %s, so it cannot be ranked or compared with them", trial.base.model.name, depths)
    return bool(backbone.layers == usual["layers"])


def _run_trials(runner: Runner, suite: Suite, trials: list[Trial]) -> list[TaskVerdict]:
    """Neither the rate nor the seed changes the speed or the size of the state, so one run a task is measured."""
    searches, results = [], runner.results
    for trial in trials:
        # A ladder's state would add a tenth to the time of each run. Where there are several, it waits for the timing.
        waits = trial.base.ladder and len(trial.grid) * len(suite.seeds) > 1
        searches.append((trial.base.with_train(state_budget=0) if waits else trial.base, suite.search(trial.entry)))
    found = search_rates(runner, searches)

    measured = []
    for trial, (_, chosen) in zip(trials, found, strict=True):
        scored = [spec for spec in chosen if results[spec.id].status == "ok"]
        measured += [spec.with_train(state_budget=trial.base.train.state_budget) for spec in scored[:1]]
    runner.time(measured)

    tasks = []
    for trial, (grid, chosen) in zip(trials, found, strict=True):
        validation = {spec.train.lr: results[spec.id].validation for spec in grid}
        seeds = [results[spec.id] for spec in chosen]
        folders = [runner.folders.of(spec).folder.name for spec in (*grid, *chosen[1:])]
        tasks.append(judge(trial.entry.label, trial.entry.group, validation, seeds, folders, trial.entry.longer))
    return tasks


def _verdict_file(out: Path, verdict: Verdict, model: ModelSpec) -> Path:
    """The file that an earlier command wrote for the same runs, or else a new one. A folder can hold many."""

    def shape(tasks: list[TaskVerdict]) -> list[tuple[str, int]]:
        return [(task.task, len(task.scores)) for task in tasks]

    for path in out.glob(f"{verdict.suite}-{VERDICT_PATTERN}"):
        with suppress(BadInput):
            earlier = read_stored(Verdict, path).tasks
            shares_runs = all(set(old.runs) & set(new.runs) for old, new in zip(earlier, verdict.tasks, strict=False))
            if shares_runs and shape(earlier) == shape(verdict.tasks):
                return path
    content = json_hash([task.runs for task in verdict.tasks])[:10]
    return out / f"{verdict.suite}-{model.file_name}-{content}.verdict.json"


def run_suite(suite: Suite, trials: list[Trial], options: Settings, out: Path, machines: Machines) -> Finished:
    machines.require_ready(out)
    if suite.superseded_by:
        log.warning("warning: %s is superseded by %s, which new work should use", suite.name, suite.superseded_by)
    left_out = {entry.label: _BOTTLENECK for entry in suite.tasks if entry not in [trial.entry for trial in trials]}
    trials, refused = _trainable(trials, machines)
    model, as_deep = trials[0].base.model, _is_as_deep_as_the_baselines(suite, trials[0])
    folders = RunFolders(out / "runs", machines.local_device())
    for trial in trials:
        if not all(folders.of(spec).result for spec in trial.grid.values()):
            preflight(trial.base, machines.local_device(), here=not machines.slurm)

    with running(out, machines, [trial.base for trial in trials], folders) as runner:
        tasks = _run_trials(runner, suite, trials)
        results = {result.id: result for result in runner.results.values()}
        leaked = any(result.status == "leaked" for result in results.values())
        verdict = Verdict(
            suite=suite.name,
            ranked=suite.ranked and as_deep and not leaked and not refused,
            model=model.name,
            options=dict(_resolved(model, key) for key in section(options, "model")),
            source_hash=model.source_hash,
            tasks=tasks,
            left_out=left_out | refused,
        )
        path = _verdict_file(out, verdict, model)
        write_json(path, verdict.stored())
    return Finished(verdict, results, path)
