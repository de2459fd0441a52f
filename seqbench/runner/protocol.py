"""Running a suite, in stages: every rate on one seed, the best on validation with the other seeds, then timing."""

import logging
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from seqbench.core.errors import BadInput, Forbidden
from seqbench.core.files import write_json
from seqbench.core.names import choose, counted, fold, validate
from seqbench.core.settings import Settings, section
from seqbench.core.sources import text_hash
from seqbench.layers.classes import ModelArgument, locate_parts
from seqbench.layers.resolve import has_whole_model, model_keys, require_length, resolve
from seqbench.records.result import Result, read_stored, require_all_finished
from seqbench.records.spec import LENGTH_KEYS, MEASUREMENTS, ModelSpec, RunSpec, TrainConfig
from seqbench.records.verdict import VERDICT_PATTERN, Verdict, judge
from seqbench.runner.machines import Machines, running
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

    def validation(self, results: Mapping[str, Result]) -> dict[float, float | None]:
        return {rate: results[spec.id].validation for rate, spec in self.grid.items()}

    def widened(self, suite: Suite, results: Mapping[str, Result]) -> "Trial":
        rates = suite.rates_tried(self.entry, self.validation(results))
        return self._replace(grid={rate: self.base.at_rate(rate) for rate in rates})

    def chosen(self, suite: Suite, results: Mapping[str, Result]) -> list[RunSpec]:
        """Every seed's run at the best rate."""
        rate = suite.chosen_rate(self.entry, self.validation(results))
        return [self.grid[rate].model_copy(update={"seed": seed}) for seed in suite.seeds]


class Finished(NamedTuple):
    verdict: Verdict
    results: dict[str, Result]
    """By their ids."""
    path: Path
    """Of the verdict's file."""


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
        task = what.top if isinstance(what, Ladder) else what
        if whole and task.bottleneck and len(suite.tasks) > 1:
            log.warning("warning: %s is left out, as %s", entry.label, _BOTTLENECK)
            continue
        if whole and entry.variant and (fixed := set(entry.model) - set(model_keys(locate_parts(model)))):
            raise BadInput(f"{suite.name} varies {fixed.pop()}, so a whole model needs an argument of that name")
        base = resolve(model, what, suite.settings(entry) | options, suite.seeds[0], machines.training_device())
        lengths = {key: tuple(n for n in getattr(asked, key) if _has_length(task, n)) for key in LENGTH_KEYS}
        base = base.model_copy(update={"train": base.train.with_lengths_of(asked.model_copy(update=lengths))})
        trials.append(Trial(entry, base, {rate: base.at_rate(rate) for rate in suite.rates_of(entry)}))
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


def _earlier_file(out: Path, verdict: Verdict) -> Path | None:
    """An existing file of the same verdict. It has another name if its runs began with other ids."""
    for path in out.glob(f"{verdict.suite}-{VERDICT_PATTERN}"):
        with suppress(BadInput):
            earlier = read_stored(Verdict, path).tasks
            if [task.task for task in earlier] == [task.task for task in verdict.tasks]:
                pairs = zip(earlier, verdict.tasks, strict=True)
                if all(set(old.runs) & set(new.runs) for old, new in pairs):
                    return path
    return None


def _without_state(specs: Iterable[RunSpec]) -> list[RunSpec]:
    """Skip measuring a ladder's state, which would add a tenth to the time of each run."""
    return [spec.with_train(state_budget=0) if spec.ladder else spec for spec in specs]


def _trainable(trials: list[Trial], machines: Machines) -> tuple[list[Trial], dict[str, str]]:
    """The trials that the model can train on, and why not the others. With none, all stay, so that the first fails."""
    reasons = {t.entry.label: reason for t in trials if (reason := why_no_rung(t.base, machines.local_device()))}
    kept = [trial for trial in trials if trial.entry.label not in reasons]
    for label, reason in reasons.items() if kept else ():
        log.warning("warning: %s is left out, as %s", label, reason)
    return (kept, reasons) if kept else (trials, {})


def _is_as_deep_as_the_baselines(suite: Suite, trial: Trial) -> bool:
    """A hybrid has a layer for each of its mixers, if the suite's layers are not a multiple of them."""
    if not (backbone := trial.base.model.backbone):
        return False
    usual = resolve("none", trial.entry.load(), suite.settings(trial.entry), 0, torch.device("cpu")).model.params
    if backbone.layers != usual["layers"]:
        depths = f"{counted(backbone.layers, 'layer')}, and the baselines of {suite.name} have {usual['layers']}"
        log.warning("warning: %s has %s, so it cannot be ranked or compared with them", trial.base.model.name, depths)
    return bool(backbone.layers == usual["layers"])


def run_suite(suite: Suite, trials: list[Trial], options: Settings, out: Path, machines: Machines) -> Finished:
    """The verdict's file is named by a hash of its runs' ids, so one folder can hold many models."""
    machines.require_ready(out)
    left_out = {entry.label: _BOTTLENECK for entry in suite.tasks if entry not in [trial.entry for trial in trials]}
    trials, refused = _trainable(trials, machines)
    first, model = [spec for trial in trials for spec in trial.grid.values()], trials[0].base.model
    as_deep = _is_as_deep_as_the_baselines(suite, trials[0])
    stored = RunFolders(out / "runs", machines.local_device())
    for trial in trials:
        if not all(stored.of(spec).result for spec in trial.grid.values()):
            preflight(trial.base, machines.local_device(), here=not machines.slurm)
    with running(out, machines, first, stored) as runner:
        results = runner.results

        def train(specs: Iterable[RunSpec], label: str) -> None:
            runner.train(_without_state(specs), label)
            require_all_finished(results.values())

        train(first, "rates")
        trials = [trial.widened(suite, results) for trial in trials]
        train((spec for trial in trials for spec in trial.grid.values()), "further rates")
        chosen = [trial.chosen(suite, results) for trial in trials]
        train((spec for specs in chosen for spec in specs[1:]), "seeds")
        # Neither the rate nor the seed changes the speed or the size of the state, so one run a task will do.
        scored = [[spec for spec in specs if results[spec.id].status == "ok"][:1] for specs in chosen]
        runner.measure([spec for specs in scored for spec in specs if spec.ladder])
        runner.time([spec for specs in scored for spec in specs])

        tasks = []
        for trial, specs in zip(trials, chosen, strict=True):
            folders = [stored.of(spec).folder.name for spec in (*trial.grid.values(), *specs[1:])]
            seeds = [results[spec.id] for spec in specs]
            tasks.append(judge(trial.entry.label, trial.entry.group, trial.validation(results), seeds, folders))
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
        content = text_hash(stored.of(spec).spec.id.encode() for spec in first)[:10]
        path = _earlier_file(out, verdict) or out / f"{suite.name}-{model.file_name}-{content}.verdict.json"
        write_json(path, verdict.stored())
    return Finished(verdict, {result.id: result for result in results.values()}, path)
