"""What a suite demands of an entry's runs. Each check yields (field, what is wrong)."""

from collections import Counter
from collections.abc import Iterator
from functools import cached_property
from typing import Any, get_args

import torch

from seqbench.core.names import fold
from seqbench.layers.build import build_model
from seqbench.layers.resolve import resolve, told_options
from seqbench.records.entry import MixerSource, ModelSource, RunRecord, Submission, TaskRuns, TaskSummary
from seqbench.records.ladder import area
from seqbench.records.spec import Part, RunSpec, TrainConfig
from seqbench.records.stored import entry_ids, may_have_lacked_memory
from seqbench.report.table import Model, Score, Seed, Task
from seqbench.runner.suites import Suite, SuiteTask
from seqbench.tasks.ladders import Ladder
from seqbench_baselines.backbones import parameter_budget
from seqbench_baselines.backends import Backend
from seqbench_baselines.registry import MIXERS

Faults = Iterator[tuple[str, str]]

SLACK = 2e-4  # An estimated floor is rounded to four places, and may round the other way on another machine.


def recorded_settings(spec: RunSpec) -> dict[str, Any]:
    """The fields of a task's file that its suite fixes."""
    return {
        "task": spec.label,
        "fingerprint": spec.fingerprint,
        "backbone": spec.model.backbone and spec.model.backbone.model_dump(exclude_defaults=True),
        "train": spec.train.model_dump(mode="json", exclude_defaults=True, exclude={"lr"}),
    }


def _flat(fields: dict[str, Any]) -> dict[str, Any]:
    nested = {f"{name}.{key}": value for name in ("backbone", "train") for key, value in fields[name].items()}
    return {"task": fields["task"], "fingerprint": fields["fingerprint"]} | nested


class TaskRules:
    """Checks the files of one task of a suite."""

    def __init__(self, suite: Suite, task: SuiteTask) -> None:
        self.suite, self.task, self.settings = suite, task, suite.settings(task)
        self._specs: dict[str, RunSpec] = {}

    @cached_property
    def ladder(self) -> Ladder:
        return Ladder.of(self.task.load())

    @cached_property
    def _rung_floors(self) -> list[float]:
        rungs = [] if self.ladder.single else self.ladder.tested
        return [rung.task.floor() for rung in rungs if rung.longer == self.task.longer]

    @cached_property
    def _budget(self) -> int | None:
        model = self.spec(MixerSource(name="none", file=None)).model
        is_held = model.backbone and model.backbone.equal_parameters
        return parameter_budget(build_model(model, self.ladder.top)) if is_held else None

    def spec(self, mixer: MixerSource) -> RunSpec:
        """What `eval` would train for this mixer alone. Submitted code is never loaded: `none` stands in for it."""
        name = mixer.name if not mixer.file and mixer.name in MIXERS else "none"
        if name not in self._specs:
            self._specs[name] = resolve(name, self.ladder, self.settings, 0, torch.device("cpu"), any_direction=True)
        return self._specs[name]

    def faults(self, submission: Submission, record: TaskRuns) -> Faults:
        spec = self.spec(submission.model.mixers[0]).with_train(**self._free_choices(record))
        wrong_settings = list(self._setting_faults(submission.model, record, spec))
        yield from wrong_settings or self._id_faults(submission, record, spec)
        yield from self._protocol_faults(record.runs)
        for index, run in enumerate(record.runs):
            yield from ((f"runs.{index}.{key}", text) for key, text in self._value_faults(run, spec.train))
            if run.status == "out-of-memory" and not may_have_lacked_memory(submission):
                yield f"runs.{index}.status", "is out-of-memory, and such a run is not finished"

    def _free_choices(self, record: TaskRuns) -> dict[str, Any]:
        """A run may take any back end. On a GPU it takes bfloat16, unless the suite names a precision."""
        free = {"backend": get_args(Backend)}
        if "train.precision" not in self.settings:
            free["precision"] = ("bf16",)
        return {key: value for key, value in record.train.items() if value in free.get(key, ())}

    def _setting_faults(self, model: ModelSource, record: TaskRuns, spec: RunSpec) -> Faults:
        found, wanted = _flat(dict(record)), _flat(recorded_settings(spec))
        for key in wanted | found:
            if key not in found or key not in wanted or found[key] != wanted[key]:
                was, must = (f"{side[key]!r:.60}" if key in side else "the default" for side in (found, wanted))
                yield key, f"is {was}, and {self.suite.name} fixes it at {must}"
        if record.parameters and record.parameter_budget != self._budget:
            yield "parameter_budget", f"is {record.parameter_budget}, and {self.suite.name} fixes it at {self._budget}"
        if len(record.options) != len(model.mixers):
            yield "options", f"has {len(record.options)} items for {len(model.mixers)} mixers"

    def _id_faults(self, submission: Submission, record: TaskRuns, spec: RunSpec) -> Faults:
        model, task = submission.model, self.ladder.top
        pairs = zip(model.mixers, record.options, strict=True)
        parts = tuple(Part(name=m.name, options=o, version=m.version, libraries=m.libraries) for m, o in pairs)
        spec = spec.with_model(name=",".join(part.name for part in parts), parts=parts, source_hash=model.source_hash)
        for index, run in enumerate(record.runs):
            own = {"train": spec.train.model_copy(update={"lr": run.lr}), "seed": run.seed, "trainer": model.trainer}
            if run.id not in entry_ids(submission, spec.model_copy(update=own), task):
                yield f"runs.{index}.id", "is not the id of a run with this source, these settings, rate and seed"

    def _rates(self, runs: list[RunRecord]) -> tuple[tuple[float, ...], float | None]:
        """The rates that the first seed must have run at, and the chosen rate, which is None if a run is missing."""
        search = self.suite.search(self.task)
        first = {run.lr: run.validation for run in runs if run.seed == search.seeds[0]}
        rates = search.tried(first) if first.keys() >= set(search.rates) else search.rates
        return rates, search.chosen(first) if first.keys() >= set(rates) else None

    def _protocol_faults(self, runs: list[RunRecord]) -> Faults:
        (first, *others), (rates, rate) = self.suite.seeds, self._rates(runs)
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

    def _value_faults(self, run: RunRecord, train: TrainConfig) -> Faults:
        is_ok = run.status == "ok"
        for key in ("validation", "score", "best_step"):
            if (getattr(run, key) is None) == is_ok:
                yield key, f"must {'not be' if is_ok else 'be'} null in a run whose status is {run.status}"
        lengths = sorted(map(str, set(train.eval_lengths))) if is_ok else []
        if sorted(run.score_at_length) != lengths:
            yield "score_at_length", f"has the lengths {sorted(run.score_at_length)}, and must have {lengths}"
        floors = self._rung_floors if is_ok else []
        if len(run.rungs) != len(floors):
            yield "rungs", f"has {len(run.rungs)} scores, and must have {len(floors)}"
        elif floors and abs(area(run.rungs, floors) - (run.score or 0)) > SLACK:
            yield "score", f"is {run.score}, and its rungs give an area of {area(run.rungs, floors)}"

        task, scores = self.ladder.rungs[0].task, {"validation": run.validation, "score": run.score}
        scores |= {f"score_at_length.{length}": score for length, score in run.score_at_length.items()}
        scores |= {f"rungs.{index}": score for index, score in enumerate(run.rungs)}
        for key, score in scores.items():
            if (score or 0) < task.scoring.lowest:
                yield key, f"is {score}, and {task.metric} is at least {task.scoring.lowest:g}"
        if (run.best_step or 0) > train.steps:
            yield "best_step", f"is {run.best_step}, past the budget of {train.steps} steps"
        if run.ess is not None and (run.tss is None or run.ess > run.tss * (1 + 1e-9)):
            yield "ess", f"is {run.ess}, above the TSS of {run.tss}"
        if (run.tss or 0) > (run.total_tss or 0) * (1 + 1e-9):
            yield "total_tss", f"is {run.total_tss}, below one channel's TSS of {run.tss}"

    def option_faults(self, model: ModelSource, record: TaskRuns, seen: dict[tuple[int, str], Any]) -> Faults:
        """An option is as the entry declares it, or else as `eval` fills it in, or else as `seen` on earlier tasks."""
        declared = {fold(key): value for key, value in model.options.items()} | model.options
        first = self.spec(model.mixers[0])
        for index, (mixer, options) in enumerate(zip(model.mixers, record.options, strict=True)):
            usual = self.spec(mixer).model.parts[0].options
            if mixer.file or len(model.mixers) > 1:
                told = told_options(self.ladder, first.train, first.model.backbone, not mixer.file)
                # A stored run may have left any of these but seq_len at the layer's own default.
                usual = usual | {key: n for key, n in told.items() if key == "seq_len" or options.get(key) == n}
            for key, value in options.items():
                names = [f"{mixer.name}.{key}", key]
                given = [declared[name] for name in (*names, *map(fold, names)) if name in declared]
                if given:
                    wanted = given[0]
                elif key in usual:
                    wanted = usual[key]
                else:
                    wanted = seen.setdefault((index, key), value)
                if value != wanted:
                    text = f"is {value!r:.60}, and the entry's command would give {wanted!r:.60}"
                    yield f"options.{index}.{key}", text

    def score(self, seeds: list[float | None]) -> Score:
        task = Task(self.task.label, "", floor=self.ladder.floor, group=self.task.group)
        return Score(Model(""), task, [Seed(score) for score in seeds])

    def summary(self, runs: list[RunRecord]) -> TaskSummary:
        """For runs that follow the protocol."""
        _, rate = self._rates(runs)
        assert rate is not None
        score = self.score([run.score for run in runs if run.lr == rate])
        return TaskSummary(lr=rate, mean=score.mean, spread=score.spread)
