"""The training loop: stretches of steps, each ended by a validation and a checkpoint."""

import math
import time
from functools import partial
from pathlib import Path

import torch

from seqbench.core.devices import seed_all, synchronize
from seqbench.core.progress import progress as progress_bar
from seqbench.layers.probing import trained_probe
from seqbench.layers.weights import restore, snapshot
from seqbench.layers.whole import require_all_trained
from seqbench.records.result import Point
from seqbench.train.batches import Batch, prefetched
from seqbench.train.capture import CapturedSteps
from seqbench.train.checkpoint import Progress, restore_checkpoint, save_checkpoint
from seqbench.train.conditions import Ranks
from seqbench.train.course import Course
from seqbench.train.learner import Learner
from seqbench.train.logs import Logs
from seqbench.train.memory import curve_memory
from seqbench.train.optimizer import learning_rate
from seqbench_generators.rng import seed_of
from seqbench_generators.scoring import merit


def train(course: Course, learner: Learner, folder: Path | None, ranks: Ranks, logs: Logs, show: bool) -> Progress:
    """Train from the folder's checkpoint, if any, and leave the weights that did best on validation in the model."""
    spec, config, metric = course.spec, course.spec.train, course.spec.metric
    progress, best = restore_checkpoint(folder, learner)
    if ranks.leader:
        logs.begin(progress.curves)
    captured = CapturedSteps(learner) if config.graph else None
    train_step = captured or learner.train_step

    def load(step: int) -> list[Batch]:
        # Every rank makes the whole batch, which is cheap, so that the loss is weighted as in one process.
        pieces = course.batches(step, learner.cut.pieces, ranks.size)
        return [piece.to(learner.device) for piece in pieces[ranks.rank :: ranks.size]]

    def stretch(steps: range) -> float | None:
        """Take these steps, and return their mean loss."""
        started, total = time.perf_counter(), torch.zeros((), device=learner.device)
        logged_step, logged_total = steps.start, 0.0
        seed_all(seed_of([spec.seed, steps.start, ranks.rank]))  # A resumed run draws the same dropout.
        learner.model.train()
        batches = prefetched(load, steps) if learner.device.type == "cuda" else map(load, steps)
        for done, pieces in enumerate(batches, steps.start + 1):
            total += train_step(pieces, learning_rate(config, done - 1))
            if done == 1:
                synchronize(learner.device)
                progress.first_step_seconds = time.perf_counter() - started
            bar.update()
            if config.log_every and done % config.log_every == 0 and done < steps.stop:
                so_far = ranks.mean(total.clone())
                logs.add(done, loss=(so_far - logged_total) / (done - logged_step))
                logged_step, logged_total = done, so_far
        loss = ranks.mean(total) / len(steps) if steps else None
        progress.step, progress.captured = steps.stop, progress.captured or bool(captured and captured.replayed)
        progress.train_seconds += time.perf_counter() - started
        return loss

    stops = sorted({math.ceil(config.steps * k / config.evaluations) for k in range(config.evaluations + 1)})
    label = f"{spec.model.name} on {spec.label}"
    with progress_bar(config.steps, label, "step", show=show and ranks.leader, initial=progress.step) as bar:
        for stop in stops[len(progress.curves) :]:
            if progress.step and _no_worse(metric, progress.best_score, config.stop_at):
                break
            loss = stretch(range(progress.step, stop))
            require_all_trained(learner.model, {p for group in learner.optimizer.param_groups for p in group["params"]})
            point = ranks.from_leader(partial(_validate, course, learner, progress, loss))
            if point is None:
                progress.diverged = True
                break
            progress.curves.append(point)
            # The untrained model is on the curve, but any trained one replaces it as the best.
            if not progress.best_step or _no_worse(metric, point.validation, progress.best_score):
                progress.best_step, progress.best_score, best = stop, point.validation, snapshot(learner.model)
            bar.set_postfix({metric: f"{point.validation:.3f}"})
            logs.add(**point.model_dump())
            if folder and ranks.leader and stop:
                progress.probe = trained_probe(learner.model, learner.device, course.main.task.length)
                save_checkpoint(folder, learner, progress, best)
    restore(learner.model, best)
    return progress


def _no_worse(metric: str, score: float | None, other: float | None) -> bool:
    return score is not None and other is not None and merit(metric, score) >= merit(metric, other)


def _validate(course: Course, learner: Learner, progress: Progress, loss: float | None) -> Point | None:
    """None if the run has diverged."""
    if not math.isfinite(loss or 0.0) or (score := course.validate(learner)) is None:
        return None
    memory = curve_memory(course.main, learner, len(progress.curves))
    state = memory.model_dump(include={"ess", "tolerance_ess", "utilization"})
    return Point(step=progress.step, loss=loss, validation=score, **state)
