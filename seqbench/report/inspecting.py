"""Running a stored model on its held-out rows, to break its score down."""

from collections.abc import Iterator
from pathlib import Path

import torch

from seqbench.core.devices import seed_all
from seqbench.core.errors import BadInput, CheckFailed, optional
from seqbench.core.names import choose
from seqbench.data.breakdown import Breakdown, Predicted
from seqbench.ess.model import measure_model
from seqbench.layers.classes import ModelArgument, relocated
from seqbench.layers.probing import rows_probe
from seqbench.records.folder import RESULT_NAME, SPEC_NAME, WEIGHTS_NAME, read_spec
from seqbench.records.probe import agree
from seqbench.records.result import Result, ladder_metrics
from seqbench.records.spec import RunSpec, TaskSpec
from seqbench.records.stored import read_stored
from seqbench.records.verdict import VERDICT_PATTERN, Verdict
from seqbench.report.collect import model_label
from seqbench.report.inspection import Inspection
from seqbench.tasks.own import Described, OwnTask, named_again
from seqbench.train.batches import with_its_rows
from seqbench.train.conditions import conditions
from seqbench.train.course import Course, Stage
from seqbench.train.learner import Learner
from seqbench.train.stored import checked_model, stored_run

_MOST_TOKENS, _ESS_SECONDS = 2**20, 2.0


def run_in(folder: Path, only: str | None) -> Path:
    """Of a suite's folder or a verdict in it, the first seed's run on that task, by the newest verdict that has it."""
    paths = (
        [folder] if folder.is_file() else sorted(folder.glob(VERDICT_PATTERN), key=lambda path: path.stat().st_mtime)
    )
    if (folder / SPEC_NAME).exists() or not paths:
        if only and folder.exists():
            raise BadInput(f"{folder} has no verdict for --only to pick from: name one run, as `compare` lists them")
        return folder
    verdicts, folder = [read_stored(Verdict, path) for path in paths], paths[0].parent
    if len(set(labels := list(map(model_label, verdicts)))) > 1:
        found = "".join(f"\n  {path}  ({label})" for path, label in zip(paths, labels, strict=True))
        raise BadInput(f"{folder} holds several models. Name one verdict in its place:{found}")
    tasks = {task.task.partition("/")[0]: task for verdict in verdicts for task in verdict.tasks}
    if not only:
        raise BadInput(f"{folder} holds a suite: add --only and one of {', '.join(tasks)}")
    task = tasks[choose(only, tasks, f"task of {folder}:")]
    runs = [folder / "runs" / name for name in task.runs]
    return next(run for run in runs if read_spec(run).train.lr == task.lr)


def _with_task(spec: RunSpec, source: str | type[OwnTask]) -> RunSpec:
    """With the user's task as it is now, which may have gained its facts since, so long as it makes the same rows."""

    def again(stored: TaskSpec) -> TaskSpec:
        return TaskSpec.of(named_again(stored.load(), source))

    def rungs(key: str) -> tuple[object, ...]:
        return tuple(rung.model_copy(update={"task": again(rung.task)}) for rung in getattr(spec.ladder, key))

    ladder = spec.ladder and spec.ladder.model_copy(update={key: rungs(key) for key in ("rungs", "primers")})
    found = spec.model_copy(update={"task": again(spec.task), "ladder": ladder})
    if agree(rows_probe(found), spec.probe) is False:
        raise BadInput(f"{found.task.name} no longer makes the rows that this run was trained on")
    return found


def _predictions(learner: Learner, stage: Stage, split: str, rows: int, size: int) -> Iterator[Predicted]:
    for inputs, targets, predictions in learner.predictions(stage.task, stage.source, split, rows, size):
        if predictions is None:
            raise CheckFailed(f"the outputs of {stage.spec.model.name} are not finite at length {stage.task.length}")
        yield inputs, targets, predictions


def _ess(learner: Learner, stage: Stage) -> dict[str, dict[int, float]]:
    found = {}
    with optional(f"{stage.spec.model.name} has no ESS"):
        for record, ess, op in measure_model(learner.model, stage.inputs(4, learner.device), [1e-3], _ESS_SECONDS):
            if ess and op:
                name = f"layer {record.layer}" + (", backward" if record.direction == "backward" else "")
                found[name] = dict(zip(ess.positions, (ess.entropy.mean((0, 1)) / op.stride).tolist(), strict=True))
    return found


def inspect_run(
    folder: Path,
    model: ModelArgument | None,
    task: str | type[OwnTask] | None,
    level: float | None,
    split: str,
    device: torch.device,
) -> Inspection:
    stored_run(folder)
    if not (folder / WEIGHTS_NAME).is_file():
        raise BadInput(f"{folder} has no {WEIGHTS_NAME}: repeat its eval command with another --out")
    stored = relocated(read_spec(folder), model)
    spec = with_its_rows(_with_task(stored, task) if task else stored)
    if isinstance(own := spec.task.load(), Described) and not (own.can_draw or spec.data):
        raise BadInput(f"this runs your own task's code, which you must name: pass --task {own.argument}")
    spec = spec.with_train(compile=False, precision=spec.train.precision if device.type == "cuda" else "fp32")
    with conditions(spec, device):
        course = Course(spec, device)
        return _inspect(course, course.learner(checked_model(folder, stored)), folder, level, split)


def _inspect(course: Course, learner: Learner, folder: Path, level: float | None, split: str) -> Inspection:
    spec, levels = course.spec, [stage.rung.level for stage in course.tested]
    if level is not None and (not spec.ladder or level not in levels):
        rungs = f"its rungs are {', '.join(f'{each:g}' for each in levels)}" if spec.ladder else "it is on no ladder"
        raise BadInput(f"this run has no rung {level:g}: {rungs}")
    failed = {rung.level: rung.reason for rung in read_stored(Result, folder / RESULT_NAME).rungs if rung.reason}
    stages = [stage for stage in course.tested if level in (None, stage.rung.level)]
    notes = [f"Rung {s.rung.level:g} has no score: {failed[s.rung.level]}." for s in stages if s.rung.level in failed]
    if not (stages := [stage for stage in stages if stage.rung.level not in failed]):
        raise BadInput(notes[0])
    found, results = Breakdown(course.main.task.scoring), []
    for stage in stages:
        every = stage.rows(split if spec.data else "test")
        if (rows := min(every, max(1, _MOST_TOKENS // len(stages) // stage.task.length))) < every:
            notes.append(f"At length {stage.task.length:,}, this is from the first {rows:,} of {every:,} rows.")
        seed_all(spec.seed)
        batches = _predictions(learner, stage, split, rows, course.rows_at_once(stage, learner))
        metrics = found.add(stage.task, batches, stage.rung.level if spec.ladder else None)
        results.append(stage.result(score=metrics[stage.task.metric]))
    results += [stage.result() for stage in course.tested if stage.rung.level in failed]
    if spec.ladder and level is None:
        metrics = ladder_metrics(sorted(results, key=lambda rung: rung.level))
    measured = course.main if course.main in stages else stages[-1]
    if not (ess := _ess(learner, measured)):
        notes.append("It has no ESS, which needs a layer that applies an operator.")
    elif len(stages) > 1:
        notes.append(f"ESS is on rung {measured.rung.level:g}, and the scores are over all rungs: --rung picks one.")
    where = spec.label + ("" if level is None else f", rung {level:g}")
    return Inspection(
        f"{spec.model.name} on {where}, seed {spec.seed}, {split} rows, from {folder.name}", metrics, found, ess, notes
    )
