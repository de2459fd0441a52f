"""One run from its spec to its result: train, pick on validation, score test once, measure."""

import logging
import time
from pathlib import Path
from typing import Any

import torch

from seqbench.core import devices
from seqbench.core.errors import BadInput, user_traceback
from seqbench.ess.model import fast_paths
from seqbench.harness.batches import Source, model_inputs, open_source
from seqbench.harness.checkpoint import load_weights, remove_checkpoint, save_weights, snapshot
from seqbench.harness.learner import Learner
from seqbench.harness.memory import ess_inputs, final_memory
from seqbench.harness.penalty import require_decays
from seqbench.harness.ranks import ALONE, Ranks
from seqbench.harness.speed import measure_throughput
from seqbench.harness.train import train
from seqbench.models.build import build_model, require_fit
from seqbench.models.check import require_sound
from seqbench.models.classes import parts_hash
from seqbench.runs.folder import claim, holding, write_tensorboard
from seqbench.runs.result import WEIGHTS_NAME, Memory, ModelRecord, Result, Status
from seqbench.runs.spec import RunSpec
from seqbench.tasks.lookup import warn_of_overlap
from seqbench_generators.task import Task

log = logging.getLogger("seqbench")


def preflight(spec: RunSpec, device: torch.device, ranks: Ranks = ALONE, fit: bool = True) -> None:
    """Refuse, before anything is written, a run that cannot fit, cannot be built or sees the future."""
    task, config = spec.task.load(), spec.train
    if config.batch_size < (pieces := config.accumulation * ranks.size):
        raise BadInput(f"train.batch_size={config.batch_size} must be at least ranks × train.accumulation = {pieces}")
    if fit:
        require_fit(spec, task, device, ranks.size)
    with devices.using(device, config.threads):
        require_sound(spec, task, device)
        if config.decay_penalty:
            require_decays(build_model(spec.model, task), config, model_inputs(task, task.batch("train")[0]))
    warn_of_overlap(task, min(config.steps * config.batch_size, config.rows or 2**62))


def run(
    spec: RunSpec,
    folder: Path | None,
    device: torch.device,
    ranks: Ranks = ALONE,
    *,
    overwrite: bool = False,
    alone: bool = True,
) -> Result:
    """Finish the run in `folder`, from wherever it stands. Unless `alone`, timing is left to `time_run`."""
    with holding(folder if ranks.leader else None), devices.using(device, spec.train.threads):
        if folder and (finished := ranks.from_leader(lambda: claim(folder, spec, overwrite))):
            log.info("%s already holds this run", folder)
            return finished
        task = spec.task.load()
        try:
            result = _train_and_score(spec, task, folder, device, ranks, alone)
        except (MemoryError, RuntimeError) as error:
            if not devices.is_out_of_memory(error) or ranks.size > 1:
                raise
            result = _failure(spec, device, "out-of-memory", str(error).partition("\n")[0][:200] or "MemoryError")
        if folder and ranks.leader:
            if spec.train.tensorboard:
                write_tensorboard(folder, result)
            result.write(folder)
            remove_checkpoint(folder)
        return result


def _train_and_score(
    spec: RunSpec, task: Task, folder: Path | None, device: torch.device, ranks: Ranks, alone: bool
) -> Result:
    started = time.perf_counter()
    devices.seed_all(spec.seed)
    source, learner = open_source(spec, task), Learner(build_model(spec.model, task), spec.train, device, ranks.size)
    progress = train(spec, task, source, learner, folder, ranks, show=alone)
    count = sum(parameter.numel() for parameter in learner.model.parameters())
    if ranks.size > 1:
        learner = Learner(
            learner.model, spec.train.model_copy(update={"accumulation": spec.train.accumulation * ranks.size}), device
        )

    def conclude() -> Result:
        devices.seed_all(spec.seed)
        metrics = None if progress.diverged else _test(spec, task, source, learner)
        if metrics is None or progress.best_score is None:
            reason = f"the loss or the outputs were not finite by step {progress.step}: lower train.lr"
            return _failure(spec, device, "diverged", reason, count, curves=progress.curves)
        if folder:
            save_weights(folder / WEIGHTS_NAME, snapshot(learner.model))
        result = _result(
            spec,
            device,
            "ok",
            count,
            metrics=metrics,
            validation=progress.best_score,
            best_step=progress.best_step,
            curves=progress.curves,
            lengths={length: _test_at(spec, task.at_length(length), learner) for length in spec.train.eval_lengths},
            memory=final_memory(spec, task, source, learner, progress.best_score),
            paths=fast_paths(learner.model, ess_inputs(spec, task, source, 1).to(device), spec.train.compile),
        )
        if alone:
            result.throughput = measure_throughput(spec, task, learner, progress.first_step_seconds)
        seconds = {"train": progress.train_seconds, "first_step": progress.first_step_seconds}
        result.seconds = seconds | {"total": max(progress.train_seconds, time.perf_counter() - started)}
        return result

    return ranks.from_leader(conclude)


def _test(spec: RunSpec, task: Task, source: Source, learner: Learner) -> dict[str, Any] | None:
    metrics = learner.score(task, source, "test", spec.train.test_rows or task.rows.test)
    return metrics and metrics | {"floor": task.floor()}


def _test_at(spec: RunSpec, task: Task, learner: Learner) -> dict[str, Any] | None:
    """A model that cannot run at another length, for its memory or its design, keeps its other results."""
    try:
        return _test(spec, task, task.take, learner)
    except Exception as error:
        if not devices.is_out_of_memory(error) and not user_traceback(error):
            raise
        log.warning("warning: %s has no score at length %d: %.200s", spec.model.name, task.length, repr(error))
        return None


def time_run(spec: RunSpec, folder: Path, device: torch.device) -> Result:
    """Add throughput to a finished run that needs it."""
    with holding(folder), devices.using(device, spec.train.threads):
        result = claim(folder, spec, overwrite=False)
        assert result is not None
        if result.needs_timing:
            task = spec.task.load()
            model = build_model(spec.model, task)
            model.load_state_dict(load_weights(folder / WEIGHTS_NAME))
            result.throughput = measure_throughput(
                spec, task, Learner(model, spec.train, device), result.seconds["first_step"]
            )
            result.write(folder)
        return result


def require_same_source(spec: RunSpec) -> None:
    """A worker loads the model's files anew, and must not file an edited mixer's result under the old id."""
    if parts_hash(spec.model.parts) != spec.model.source_hash:
        raise BadInput(f"the source of {spec.model.name} has changed since this run was set up")


def record_out_of_memory(spec: RunSpec, folder: Path, device: torch.device, reason: str) -> Result:
    """For a run whose process did not live to say so."""
    with holding(folder):
        result = claim(folder, spec, overwrite=False) or _failure(spec, device, "out-of-memory", reason)
        result.write(folder)
        remove_checkpoint(folder)
        return result


def _failure(
    spec: RunSpec, device: torch.device, status: Status, reason: str, count: int | None = None, **fields: Any
) -> Result:
    task = spec.task.load()
    metrics, memory = {task.metric: None, "floor": task.floor()}, Memory(reason=f"the run ended as {status}")
    return _result(spec, device, status, count, reason=reason, metrics=metrics, memory=memory, **fields)


def _result(spec: RunSpec, device: torch.device, status: Status, count: int | None, **fields: Any) -> Result:
    model = spec.model
    return Result(
        id=spec.id,
        status=status,
        task=spec.task,
        model=ModelRecord(name=model.name, params=model.params, parameter_count=count, source_hash=model.source_hash),
        seed=spec.seed,
        data=spec.data.content_hash if spec.data else None,
        train=spec.train.model_dump(mode="json"),
        metric=spec.task.load().metric,
        hardware=devices.describe_hardware(device),
        versions=devices.library_versions(),
        **fields,
    )
