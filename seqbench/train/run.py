"""One run from its spec to its result: train, pick on validation, look for a leak, score the test split, measure."""

import logging
import time
import warnings
from contextlib import ExitStack, nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import torch

from seqbench.core import devices
from seqbench.core.errors import BadInput, Leak, optional
from seqbench.core.files import locked, write_json
from seqbench.ess.model import fast_paths
from seqbench.layers.advice import NeedsGPU
from seqbench.layers.build import build_model, require_fit
from seqbench.layers.check import require_sound
from seqbench.layers.weights import snapshot
from seqbench.records.folder import (
    RESULT_NAME,
    SPEC_NAME,
    WEIGHTS_NAME,
    clear,
    final_result,
    remove_checkpoint,
    take_over,
    write_spec,
)
from seqbench.records.probe import same_model
from seqbench.records.provenance import versions
from seqbench.records.result import Memory, ModelRecord, Result, Status
from seqbench.records.spec import RunSpec
from seqbench.tasks.lookup import warn_of_overlap
from seqbench.train.checkpoint import Progress, save_weights
from seqbench.train.compiling import compiled_path
from seqbench.train.conditions import conditions
from seqbench.train.course import Stage, open_course
from seqbench.train.identity import RunFolders, identified, probed, require_same_run, warn_of_idle_options
from seqbench.train.learner import Cut, Learner
from seqbench.train.logs import Callback, Logs, open_logs
from seqbench.train.loop import train
from seqbench.train.measure import measure
from seqbench.train.memory import ess_inputs
from seqbench.train.penalty import require_decays
from seqbench.train.ranks import ALONE, Ranks, joined
from seqbench.train.stored import require_saved, trained_model, with_its_rows

_LESS_MEMORY = "Repeating the command resumes it, in smaller pieces if you lower train.memory_gb"

log = logging.getLogger("seqbench")


def preflight(spec: RunSpec, device: torch.device, ranks: Ranks = ALONE, here: bool = True) -> None:
    """Refuse, before anything is written, a run that cannot fit, cannot be built or sees the future.

    Unless it is to train `here`, this machine's memory says nothing.
    """
    task, config = spec.task.load(), spec.train
    if config.batch_size < (pieces := config.accumulation * ranks.size):
        raise BadInput(f"train.batch_size={config.batch_size} must be at least ranks × train.accumulation = {pieces}")
    if here:
        require_fit(spec, task, device)
    with conditions(spec, device):
        try:
            course = open_course(spec, device)
            task = course.main.task
            require_sound(spec, task, device, [stage.task.length for stage in course.rungs if stage])
            if config.decay_penalty:
                inputs = ess_inputs(*course.main, 1).to(device)
                require_decays(build_model(spec.model, task).to(device), config, inputs)
        except NeedsGPU:
            if here or spec.device != "cuda":
                raise
            warnings.warn(f"{spec.model.name} needs a GPU, so it is first checked on the cluster", stacklevel=2)
    devices.release_memory(device)  # The run may be another process's.
    warn_of_overlap(task, min(config.steps * config.batch_size, config.rows or 2**62))


def check_and_run(
    spec: RunSpec,
    out: Path | RunFolders | None,
    device: torch.device,
    overwrite: bool,
    callback: Callback | None = None,
) -> tuple[Result, Path | None]:
    """In this process, or with the others that torchrun started. It returns the result and its folder."""

    def find() -> tuple[RunSpec, Path | None]:
        warn_of_idle_options([spec], device)
        if isinstance(out, RunFolders):
            return out.of(spec)[:2]
        return identified(spec, device), out

    with joined(device) as ranks:
        found, folder = ranks.from_leader(find)
        found = found.with_model(parts=spec.model.parts)  # Each rank has its own copy of the code.
        if overwrite or not (found.probe and folder and final_result(folder)):
            preflight(found, device, ranks)
        return run(
            found if ranks.leader else as_it_was_sent(found, device),
            folder,
            device,
            ranks,
            overwrite=overwrite,
            callback=callback,
        ), folder


def _claim(folder: Path, spec: RunSpec, device: torch.device, overwrite: bool) -> tuple[RunSpec, Result | None]:
    """Make the folder this run's, and return its result if it has one."""
    if overwrite or not (folder / SPEC_NAME).exists():
        clear(folder, overwrite)
        write_spec(folder, spec)
        return spec, None
    spec = require_same_run(folder, spec, device)
    if result := take_over(folder, spec, final_result(folder)):
        remove_checkpoint(folder)
    else:
        (folder / RESULT_NAME).unlink(missing_ok=True)
    return spec, result


def run(
    spec: RunSpec,
    folder: Path | None,
    device: torch.device,
    ranks: Ranks = ALONE,
    *,
    overwrite: bool = False,
    alone: bool = True,
    callback: Callback | None = None,
) -> Result:
    """Finish the run in `folder`, from wherever it stands. Unless `alone`, it shows no progress and is not timed.

    `spec` must have been probed in this process.
    """
    with ExitStack() as stack:
        stack.enter_context(locked(folder) if folder and ranks.leader else nullcontext())
        stack.enter_context(conditions(spec, device))
        kept, earlier = ranks.from_leader(partial(_claim, folder, spec, device, overwrite)) if folder else (spec, None)
        spec = kept if ranks.leader else spec
        logs = stack.enter_context(open_logs(spec, folder, callback if ranks.leader else None))
        if folder and earlier:
            log.info("%s already holds this run", folder)
            if ranks.leader and earlier.status == "ok":
                logs.begin(earlier.curves, earlier.lacking_logs(spec.train))
                logs.end(earlier)
            return ranks.from_leader(partial(_measure_again, earlier, spec, folder, device, alone))
        try:
            result = _train_and_score(spec, folder, device, ranks, alone, logs)
        except (MemoryError, RuntimeError) as error:
            if not devices.is_out_of_memory(error) or ranks.size > 1:
                raise
            cause = str(error).partition("\n")[0][:200] or "MemoryError"
            result = _unscored(spec, device, "out-of-memory", f"{cause}. {_LESS_MEMORY}")
        if folder and ranks.leader:
            _save(result, folder)
        logs.end(result)
        return result


def as_it_was_sent(spec: RunSpec, device: torch.device) -> RunSpec:
    """In a worker, which builds the model anew: refuse it unless it is the one that the command built."""
    own = probed(spec, device)
    if not (own.probe and spec.probe):
        preflight(own, device)
    if spec.probe and not same_model(spec.probe, own.probe):
        raise BadInput(
            f"{spec.model.name} gives other outputs in a worker than where the command began. A worker imports its "
            "code anew, so it does not see a value that a script has set in a module, nor a module from before an "
            "edit, and on a cluster it may have other files or variables. Make such a value an option of the layer"
        )
    return own.model_copy(update={"probe": spec.probe or own.probe})


def _train_and_score(
    spec: RunSpec, folder: Path | None, device: torch.device, ranks: Ranks, alone: bool, logs: Logs
) -> Result:
    started, course = time.perf_counter(), open_course(spec, device)
    task, config = course.main.task, course.main.spec.train
    cut = ranks.from_leader(partial(course.cut, device, ranks.size))
    fit_seconds = time.perf_counter() - started
    devices.seed_all(spec.seed)
    model = build_model(spec.model, task)
    learner = Learner(model, task, config, device, ranks.size, cut)
    progress = train(course, learner, folder, ranks, logs, show=alone)
    count = sum(parameter.numel() for parameter in model.parameters())
    if ranks.size > 1:  # Rank 0 goes on by itself, in pieces of the same size.
        learner = Learner(model, task, config, device, cut=cut._replace(pieces=cut.pieces * ranks.size))

    def conclude() -> Result:
        if progress.diverged or (scores := course.test(learner)) is None:
            reason = f"the loss or the outputs were not finite by step {progress.step}: lower train.lr"
            return _unscored(spec, device, "diverged", reason, count, curves=progress.curves)
        if spec.model.is_users:
            require_saved(model, spec, device, task.length)
        if folder:
            save_weights(folder / WEIGHTS_NAME, snapshot(model))
        result = _result(
            spec,
            device,
            count,
            status="ok",
            **scores,
            validation=progress.best_score,
            best_step=progress.best_step,
            curves=progress.curves,
            tested_for_leaks=True,
            memory=Memory(),
            paths=_paths(course.main, learner, progress),
            pieces=cut.pieces,
            seconds={"train": progress.train_seconds, "first_step": fit_seconds + progress.first_step_seconds},
        )
        result = measure(result, course, learner, alone)
        result.seconds["total"] = max(progress.train_seconds, time.perf_counter() - started)
        return result

    def unless_it_leaks() -> Result:
        try:
            return conclude()
        except Leak as leak:
            return _unscored(spec, device, "leaked", str(leak), count)

    return ranks.from_leader(unless_it_leaks)


def _paths(stage: Stage, learner: Learner, progress: Progress) -> list[str]:
    spec, task, source = stage
    with learner.autocast():
        paths = fast_paths(learner.model, ess_inputs(spec, task, source, 1).to(learner.device), spec.train.compile)
    paths += ["recomputed"] if learner.cut.recompute else []
    paths += ["cuda-graph"] if progress.captured else []
    return [*paths, compiled_path()] if spec.train.compile else paths


def _measure_again(result: Result, spec: RunSpec, folder: Path, device: torch.device, alone: bool) -> Result:
    """Add what `spec` asks for and the finished run lacks."""
    if not result.lacks(spec.train) and not (alone and result.needs_timing(spec.train)):
        return result
    if not (folder / WEIGHTS_NAME).exists():
        log.warning("warning: %s is gone, so nothing more can be measured", folder / WEIGHTS_NAME)
    else:
        course, cut = open_course(with_its_rows(spec), device), Cut(spec.train.accumulation)
        model = trained_model(folder, spec)
        with optional(f"{spec.model.name} could not be fitted to {device}"):
            cut = course.cut(device)
        try:
            learner = Learner(model, course.main.task, course.main.spec.train, device, cut=cut)
            result = measure(result, course, learner, alone)
        except Leak as leak:
            failure = _unscored(spec, device, "leaked", str(leak), result.model.parameter_count)
            result = failure.model_copy(update={"id": result.id})
    _save(result, folder)
    return result


def _save(result: Result, folder: Path) -> None:
    write_json(folder / RESULT_NAME, result.model_dump(mode="json"))
    if result.status != "out-of-memory":
        remove_checkpoint(folder)


def _unscored(
    spec: RunSpec, device: torch.device, status: Status, reason: str, count: int | None = None, **fields: Any
) -> Result:
    metrics: dict[str, Any] = {"area": None, "reach": None} if spec.ladder else {spec.metric: None}
    metrics |= {"floor": 0.0 if spec.ladder else spec.task.load().floor()}
    memory = Memory(reason=f"the run ended as {status}")
    return _result(spec, device, count, status=status, reason=reason, metrics=metrics, memory=memory, **fields)


def _result(spec: RunSpec, device: torch.device, count: int | None, **fields: Any) -> Result:
    return Result(
        id=spec.id,
        task=spec.task,
        ladder=spec.ladder,
        model=ModelRecord.of(spec, count),
        seed=spec.seed,
        data=spec.data.content_hash if spec.data else None,
        train=spec.train.model_dump(mode="json"),
        metric=spec.metric,
        hardware=devices.describe_hardware(device),
        versions=versions(),
        **fields,
    )
