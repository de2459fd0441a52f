"""One run from its spec to its result: train, pick on validation, look for a leak, score the test split, measure."""

import logging
import time
import warnings
from contextlib import nullcontext
from functools import partial
from pathlib import Path

import torch

from seqbench.core import devices
from seqbench.core.errors import BadInput, Leak, optional
from seqbench.core.files import locked
from seqbench.ess.model import fast_paths
from seqbench.fla.layers import noting_paths
from seqbench.layers.advice import NeedsGPU
from seqbench.layers.build import require_fit
from seqbench.layers.check import require_sound
from seqbench.layers.weights import snapshot
from seqbench.records import folder as files
from seqbench.records.probe import same_model
from seqbench.records.result import Result
from seqbench.records.spec import RunSpec
from seqbench.tasks.lookup import warn_of_overlap
from seqbench.train.batches import with_its_rows
from seqbench.train.checkpoint import Progress, new_model, save_weights
from seqbench.train.conditions import ALONE, Ranks, compiled_path, conditions, joined
from seqbench.train.course import Course
from seqbench.train.identity import RunFolders, identified, probed, require_same_run, warn_of_idle_options
from seqbench.train.learner import Learner
from seqbench.train.logs import Callback, Logs, unwritten_logs
from seqbench.train.loop import train
from seqbench.train.measure import lacks, measure
from seqbench.train.penalty import require_decays
from seqbench.train.stored import require_saved, trained_model
from seqbench_baselines.backbones import parameter_budget, parameter_count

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
            course = Course(spec, device)
            if here:
                course.require_time()
            lengths = [stage.task.length for stage in course.tested if stage is not course.main and not stage.refusal]
            require_sound(spec, course.main.task, device, lengths)
            if config.decay_penalty:
                require_decays(new_model(spec).to(device), config, course.main.inputs(1, device))
        except NeedsGPU:
            if here or spec.device != "cuda":
                raise
            warnings.warn(f"{spec.model.name} needs a GPU, so it is first checked on the cluster", stacklevel=2)
    devices.release_memory(device)  # The run may be another process's.
    warn_of_overlap(task, min(config.steps * config.batch_size, config.rows or 2**62))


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
        return out.of(spec)[:2] if isinstance(out, RunFolders) else (identified(spec, device), out)

    with joined(device) as ranks:
        found, folder = ranks.from_leader(find)
        found = found.with_model(parts=spec.model.parts)  # Each rank has its own copy of the code.
        if overwrite or not (found.probe and folder and files.final_result(folder)):
            preflight(found, device, ranks)
        if not ranks.leader:
            found, callback = as_it_was_sent(found, device), None
        return run(found, folder, device, ranks, overwrite=overwrite, callback=callback), folder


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
    with locked(folder) if folder and ranks.leader else nullcontext(), conditions(spec, device):
        if folder:
            kept, earlier = ranks.from_leader(partial(_claim, folder, spec, device, overwrite))
            if earlier:
                log.info("%s already holds this run", folder)
                return ranks.from_leader(partial(_measure_again, earlier, kept, folder, device, alone))
            spec = kept if ranks.leader else spec
        with Logs(spec, folder, callback) as logs:
            try:
                result = _train_and_score(spec, folder, device, ranks, alone, logs)
            except (MemoryError, RuntimeError) as error:
                if not devices.is_out_of_memory(error) or ranks.size > 1:
                    raise
                cause = str(error).partition("\n")[0][:200] or "MemoryError"
                hardware = devices.describe_hardware(device)
                result = Result.of(spec, hardware, status="out-of-memory", reason=f"{cause}. {_LESS_MEMORY}")
            if folder and ranks.leader:
                files.write_result(folder, result)
            logs.end(result)
        return result


def _claim(folder: Path, spec: RunSpec, device: torch.device, overwrite: bool) -> tuple[RunSpec, Result | None]:
    """Make the folder this run's, and return its result if it has one."""
    if overwrite or not (folder / files.SPEC_NAME).exists():
        files.clear(folder, overwrite)
        files.write_spec(folder, spec)
        return spec, None
    spec = require_same_run(folder, spec, device)
    if result := files.take_over(folder, spec):
        files.remove_checkpoint(folder)
    else:
        (folder / files.RESULT_NAME).unlink(missing_ok=True)
    return spec, result


def _train_and_score(
    spec: RunSpec, folder: Path | None, device: torch.device, ranks: Ranks, alone: bool, logs: Logs
) -> Result:
    started, course = time.perf_counter(), Course(spec, device)
    cut = ranks.from_leader(partial(course.cut, ranks.size))
    fit_seconds = time.perf_counter() - started
    learner = course.learner(new_model(spec), cut, ranks.size)
    progress = train(course, learner, folder, ranks, logs, show=alone)
    if ranks.size > 1:  # Rank 0 goes on by itself, in pieces of the same size.
        learner = course.learner(learner.model, cut._replace(pieces=cut.pieces * ranks.size))

    def conclude() -> Result:
        result_of = partial(Result.of, spec, devices.describe_hardware(device), parameter_count(learner.model))
        try:
            if progress.diverged or not (rungs := course.test(learner)):
                reason = f"the loss or the outputs were not finite by step {progress.step}: lower train.lr"
                return result_of(status="diverged", reason=reason).model_copy(update={"curves": progress.curves})
            if spec.model.is_users:
                require_saved(learner.model, spec, device, course.main.task.length)
            if folder:
                save_weights(folder / files.WEIGHTS_NAME, snapshot(learner.model))
            result = result_of(rungs)
            result.validation, result.best_step = progress.best_score, progress.best_step
            result.curves, result.primers, result.tested_for_leaks = progress.curves, progress.primers, True
            result.model.parameter_budget = parameter_budget(learner.model)
            result.paths, result.pieces = _paths(course, learner, progress), cut.pieces
            result.seconds = {"train": progress.train_seconds, "first_step": fit_seconds + progress.first_step_seconds}
            result = measure(result, course, learner, alone)
        except Leak as leak:
            return result_of(status="leaked", reason=str(leak))
        result.seconds["total"] = max(progress.train_seconds, time.perf_counter() - started)
        return result

    return ranks.from_leader(conclude)


def _paths(course: Course, learner: Learner, progress: Progress) -> list[str]:
    paths: list[str] = []
    with learner.autocast(), noting_paths(paths):
        paths += fast_paths(learner.model, course.main.inputs(1, learner.device, True), learner.config.compile)
    paths += ["recomputed"] if learner.cut.recompute else []
    paths += ["cuda-graph"] if progress.captured else []
    return [*paths, compiled_path()] if learner.config.compile else paths


def _measure_again(result: Result, spec: RunSpec, folder: Path, device: torch.device, timed: bool) -> Result:
    """Add what `spec` asks for and the finished run lacks."""
    if not lacks(result, spec.train, timed):
        return result
    with Logs(spec, folder) as logs:
        logs.begin(result.curves, unwritten_logs(result, spec.train))
        logs.end(result)
    if not (folder / files.WEIGHTS_NAME).exists():
        log.warning("warning: %s is gone, so nothing more can be measured", folder / files.WEIGHTS_NAME)
        return result
    course, cut = Course(with_its_rows(spec), device), None
    with optional(f"{spec.model.name} could not be fitted to {device}"):
        cut = course.cut()
    try:
        result = measure(result, course, course.learner(trained_model(folder, spec), cut), timed)
    except Leak as leak:
        leaked = Result.of(spec, result.hardware, result.model.parameter_count, status="leaked", reason=str(leak))
        result = leaked.model_copy(update={"id": result.id})
    files.write_result(folder, result)
    return result
