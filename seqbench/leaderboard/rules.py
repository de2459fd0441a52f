"""What a suite demands of an entry's runs. Each check yields (field, what is wrong)."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property
from typing import Any, NamedTuple, get_args

import torch

from seqbench.core.files import json_hash
from seqbench.core.names import fold
from seqbench.core.settings import Settings, section
from seqbench.layers.arguments import arguments_of
from seqbench.layers.classes import load
from seqbench.layers.recipes import recipe_settings
from seqbench.layers.resolve import backbone_config, lengths_for, told_depth, train_config
from seqbench.leaderboard.scoring import TaskScores
from seqbench.records.entry import Entry, ModelSource, RunRecord, Submission, TaskRuns, TaskSummary
from seqbench.records.ladder import area
from seqbench.records.spec import LadderSpec, ModelSpec, Part, RunSpec, TaskSpec, TrainConfig
from seqbench.records.verdict import mean_and_spread
from seqbench.runner.suites import Suite, SuiteTask
from seqbench.tasks.ladders import Ladder
from seqbench_baselines.backends import Backend
from seqbench_baselines.config import BackboneConfig
from seqbench_baselines.registry import MIXERS
from seqbench_generators.task import Task

Faults = Iterator[tuple[str, str]]

SLACK = 2e-4  # An estimated floor is rounded to four places, and may round the other way on another machine.


class Fixed(NamedTuple):
    backbone: BackboneConfig
    train: TrainConfig


class TaskRules:
    def __init__(self, suite: Suite, entry: SuiteTask) -> None:
        self.suite, self.entry, self.group = suite, entry, entry.group
        self._usual: dict[str, dict[str, Any]] = {}
        self._fixed: dict[tuple[str | None, bool], Fixed] = {}

    @cached_property
    def what(self) -> Task | Ladder:
        return self.entry.load()

    @property
    def task(self) -> Task:
        return self.what.top if isinstance(self.what, Ladder) else self.what

    @cached_property
    def ladder(self) -> LadderSpec | None:
        return LadderSpec.of(self.what) if isinstance(self.what, Ladder) else None

    @cached_property
    def rung_tasks(self) -> list[Task]:
        return [rung.task for rung in self.what.tested] if isinstance(self.what, Ladder) else []

    @cached_property
    def settings(self) -> Settings:
        return (self.what.settings if isinstance(self.what, Ladder) else {}) | self.suite.settings(self.entry)

    @cached_property
    def spec(self) -> TaskSpec:
        return TaskSpec.of(self.task).model_copy(update={"params": self.task.keyed_params})

    @cached_property
    def floor(self) -> float:
        return 0.0 if self.ladder else self.task.floor()

    @cached_property
    def told_lengths(self) -> dict[str, int]:
        tested = TrainConfig(**section(self.settings, "train")).eval_lengths
        return lengths_for(self.what, tested)

    def scores(self, seeds: list[float | None]) -> TaskScores:
        return TaskScores(self.group, self.floor, seeds)

    def usual_options(self, baseline: str) -> dict[str, Any]:
        if baseline not in self._usual:
            fields = arguments_of(load(Part(name=baseline, options={}))).options
            defaults = {key: default for key, (_, default) in fields.items()}
            self._usual[baseline] = defaults | section(recipe_settings(self.what, baseline), "model")
        return self._usual[baseline]

    def fixed(self, model: ModelSource, on_gpu: bool = False) -> Fixed:
        key = (None if model.mixers[0].file else model.mixers[0].name, on_gpu)
        if key not in self._fixed:
            recipe, given = recipe_settings(self.what, key[0]), self.settings
            train = train_config(
                self.task, section(recipe, "train"), section(given, "train"), torch.device("cpu"), None
            )
            if on_gpu and (recipe | given).get("train.precision", "auto") == "auto":
                train = train.model_copy(update={"precision": "bf16"})
            backbone = backbone_config(self.task, 1, section(recipe, "model"), section(given, "model"))
            self._fixed[key] = Fixed(backbone, train)
        return self._fixed[key]


def recorded_train(train: TrainConfig) -> dict[str, Any]:
    return train.model_dump(mode="json", exclude_defaults=True, exclude={"lr"})


def task_faults(rules: TaskRules, submission: Submission, record: TaskRuns) -> Faults:
    model = submission.model
    fixed = rules.fixed(model, record.train.get("precision") == "bf16")
    if (backend := record.train.get("backend")) in get_args(Backend):
        fixed = fixed._replace(train=fixed.train.model_copy(update={"backend": backend}))
    settings = [
        *_differences("task", {"": record.task}, {"": (rules.ladder or rules.task).label}, rules),
        *_differences("fingerprint", {"": record.fingerprint}, {"": (rules.ladder or rules.spec).fingerprint}, rules),
        *_differences("backbone.", record.backbone, fixed.backbone.model_dump(exclude_defaults=True), rules),
        *_differences("train.", record.train, recorded_train(fixed.train), rules),
    ]
    if len(record.options) != len(model.mixers):
        settings.append(("options", f"has {len(record.options)} items for {len(model.mixers)} mixers"))
    yield from settings
    yield from _protocol_faults(rules, record.runs)
    for index, run in enumerate(record.runs):
        faults = (*_value_faults(run, rules.task, fixed.train), *_rung_faults(run, rules.rung_tasks))
        yield from ((f"runs.{index}.{key}", text) for key, text in faults)
        if run.status == "out-of-memory" and submission.format > 2:
            yield f"runs.{index}.status", "is out-of-memory, and such a run is not finished"
    if not settings:
        yield from _id_faults(rules, submission, record, fixed)


def format1_id(spec: RunSpec) -> str:
    """`spec.task.params` must be without the parameters that the task has gained since."""
    model = {"name": True, "parts": {"__all__": {"location", "version", "libraries"}}}
    unknown = {"format": True, "device": True, "trainer": True, "data": {"path"}, "model": model}
    return json_hash(spec.model_dump(mode="json", exclude=unknown, exclude_defaults=True))[:16]  # type: ignore[arg-type]


def _id_faults(rules: TaskRules, submission: Submission, record: TaskRuns, fixed: Fixed) -> Faults:
    """A suite that was begun in format 1 has ids of both kinds."""
    model, pairs = submission.model, zip(submission.model.mixers, record.options, strict=True)
    parts = tuple(Part(name=m.name, options=o, version=m.version, libraries=m.libraries) for m, o in pairs)
    name = ",".join(part.name for part in parts)
    built = ModelSpec(name=name, parts=parts, backbone=fixed.backbone, source_hash=model.source_hash)
    base = RunSpec(task=rules.spec, ladder=rules.ladder, model=built, train=fixed.train, seed=0, trainer=model.trainer)
    devices = {hardware.device for hardware in submission.hardware} if submission.format > 1 else ()
    for index, run in enumerate(record.runs):
        spec = base.at_rate(run.lr).model_copy(update={"seed": run.seed})
        ids = (spec.model_copy(update={"device": device}).id for device in devices)
        if run.id not in ids and run.id != format1_id(spec):
            yield f"runs.{index}.id", "is not the id of a run with this source, these settings, its rate and its seed"


def _differences(prefix: str, found: Mapping[str, Any], wanted: Mapping[str, Any], rules: TaskRules) -> Faults:
    for key in {**wanted, **found}:
        if key not in found or key not in wanted or found[key] != wanted[key]:
            was, must = (f"{side[key]!r:.60}" if key in side else "the default" for side in (found, wanted))
            yield prefix + key, f"is {was}, and {rules.suite.name} fixes it at {must}"


def _rates(rules: TaskRules, runs: list[RunRecord]) -> tuple[tuple[float, ...], float | None]:
    """The rates that the first seed must have run at, and the chosen rate, which is None if a run is missing."""
    first = {run.lr: run.validation for run in runs if run.seed == rules.suite.seeds[0]}
    rates = rules.suite.rates_of(rules.entry)
    if first.keys() >= set(rates):
        rates = rules.suite.rates_tried(rules.entry, first)
    return rates, rules.suite.chosen_rate(rules.entry, first) if first.keys() >= set(rates) else None


def _protocol_faults(rules: TaskRules, runs: list[RunRecord]) -> Faults:
    (first, *others), (rates, rate) = rules.suite.seeds, _rates(rules, runs)
    wanted = Counter((each, first) for each in rates)
    wanted.update((rate, seed) for seed in others if rate)
    for index, run in enumerate(runs):
        if wanted[run.lr, run.seed]:
            wanted[run.lr, run.seed] -= 1
        elif run.seed not in others or run.lr == rate:
            yield f"runs.{index}", f"is an extra run: lr={run.lr:g}, seed {run.seed}"
        elif rate:
            yield f"runs.{index}.lr", f"is {run.lr:g}, and the rate that validation chooses is {rate:g}"
    for lr, seed in +wanted:
        yield "runs", f"lacks the run with lr={lr:g} and seed {seed}"


def _value_faults(run: RunRecord, task: Task, train: TrainConfig) -> Faults:
    for key in ("validation", "score", "best_step"):
        if (getattr(run, key) is None) == (run.status == "ok"):
            yield key, f"must {'not be' if run.status == 'ok' else 'be'} null in a run whose status is {run.status}"
    lengths = sorted(map(str, set(train.eval_lengths))) if run.status == "ok" else []
    if sorted(run.score_at_length) != lengths:
        yield "score_at_length", f"has the lengths {sorted(run.score_at_length)}, and must have {lengths}"
    at_length = {f"score_at_length.{length}": score for length, score in run.score_at_length.items()}
    for key, value in {"validation": run.validation, "score": run.score, **at_length}.items():
        if (value or 0) < task.scoring.lowest:
            yield key, f"is {value}, and {task.metric} is at least {task.scoring.lowest:g}"
    if (run.best_step or 0) > train.steps:
        yield "best_step", f"is {run.best_step}, past the budget of {train.steps} steps"
    if run.ess is not None and (run.tss is None or run.ess > run.tss * (1 + 1e-9)):
        yield "ess", f"is {run.ess}, above the TSS of {run.tss}"
    if (run.tss or 0) > (run.total_tss or 0) * (1 + 1e-9):
        yield "total_tss", f"is {run.total_tss}, below one channel's TSS of {run.tss}"


def _rung_faults(run: RunRecord, tasks: list[Task]) -> Faults:
    if len(run.rungs) != (wanted := len(tasks) if run.status == "ok" else 0):
        yield "rungs", f"has {len(run.rungs)} scores, and must have {wanted}"
    elif run.rungs:
        for index, (score, task) in enumerate(zip(run.rungs, tasks, strict=True)):
            if (score or 0) < task.scoring.lowest:
                yield f"rungs.{index}", f"is {score}, and {task.metric} is at least {task.scoring.lowest:g}"
        if abs((found := area(run.rungs, [task.floor() for task in tasks])) - (run.score or 0)) > SLACK:
            yield "score", f"is {run.score}, and its rungs give an area of {found}"


def summary_of(rules: TaskRules, runs: list[RunRecord]) -> TaskSummary:
    """For runs that follow the protocol."""
    _, rate = _rates(rules, runs)
    assert rate is not None
    mean, spread = mean_and_spread([run.score for run in runs if run.lr == rate], rules.floor)
    return TaskSummary(lr=rate, mean=mean, spread=spread)


def option_faults(rules: Mapping[str, TaskRules], entry: Entry) -> Iterator[tuple[str, str, str]]:
    """(task, field, fault). An option must be as declared, or else a baseline's usual, or else equal on all tasks."""
    model = entry.submission.model
    seen: dict[tuple[int, str], Any] = {}
    declared = {fold(key): value for key, value in model.options.items()} | model.options
    for task, record in entry.tasks.items():
        for index, (mixer, options) in enumerate(zip(model.mixers, record.options, strict=True)):
            usual = rules[task].usual_options(mixer.name) if not mixer.file and mixer.name in MIXERS else {}
            told = rules[task].told_lengths | told_depth(not mixer.file, rules[task].fixed(model).backbone.layers)
            # The first release told a layer the length only as seq_len, and left its other names at their defaults.
            usual = usual | {key: n for key, n in told.items() if key == "seq_len" or options.get(key) == n}
            for key, value in options.items():
                names = [f"{mixer.name}.{key}", key]
                given = [declared[name] for name in (*names, *map(fold, names)) if name in declared]
                wanted = given[0] if given else usual[key] if key in usual else seen.setdefault((index, key), value)
                if value != wanted:
                    text = f"is {value!r:.60}, and the entry's command would give {wanted!r:.60}"
                    yield task, f"options.{index}.{key}", text
