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
from seqbench.records.result import Memory, Point
from seqbench.train.batches import Batch, prefetched
from seqbench.train.capture import CapturedSteps
from seqbench.train.checkpoint import Progress, restore_checkpoint, save_checkpoint
from seqbench.train.course import Course
from seqbench.train.learner import Learner
from seqbench.train.logs import Logs
from seqbench.train.memory import curve_memory, on_curve
from seqbench.train.optimizer import learning_rate
from seqbench.train.ranks import Ranks
from seqbench_generators.rng import seed_of
from seqbench_generators.scoring import merit


def train(course: Course, learner: Learner, folder: Path | None, ranks: Ranks, logs: Logs, show: bool) -> Progress:
    """Train from the folder's checkpoint, if any, and leave the weights that did best on validation in the model."""
    spec, config, device = course.spec, course.spec.train, learner.device
    progress, best = restore_checkpoint(folder, learner)
    if ranks.leader:
        logs.begin(progress.curves)
    captured = CapturedSteps(learner) if config.graph else None
    train_step = captured or learner.train_step

    def load(step: int) -> list[Batch]:
        # Every rank makes the whole batch, which is cheap, so that the loss is weighted as in one process.
        pieces = course.batches(step, learner.cut.pieces, ranks.size)
        return [piece.to(device) for piece in pieces[ranks.rank :: ranks.size]]

    stops = sorted({math.ceil(config.steps * k / config.evaluations) for k in range(config.evaluations + 1)})
    label = f"{spec.model.name} on {spec.label}"
    with progress_bar(config.steps, label, "step", show=show and ranks.leader, initial=progress.step) as bar:
        for stop in stops[len(progress.curves) :]:
            if progress.diverged or (progress.step and _solved(spec.metric, progress, config.stop_at)):
                break
            steps, started = range(progress.step, stop), time.perf_counter()
            total, logged = torch.zeros((), device=device), (progress.step, 0.0)
            seed_all(seed_of([spec.seed, progress.step, ranks.rank]))  # A resumed run draws the same dropout.
            learner.model.train()
            for step, pieces in zip(steps, (prefetched if device.type == "cuda" else map)(load, steps), strict=True):
                total += train_step(pieces, learning_rate(config, step))
                if step == 0:
                    synchronize(device)
                    progress.first_step_seconds = time.perf_counter() - started
                bar.update()
                if config.log_every and (step + 1) % config.log_every == 0 and step + 1 < stop:
                    so_far = ranks.mean(total.clone())
                    logs.add(step + 1, loss=(so_far - logged[1]) / (step + 1 - logged[0]))
                    logged = step + 1, so_far
            loss = ranks.mean(total) / len(steps) if steps else None
            progress.step, progress.captured = stop, progress.captured or bool(captured and captured.replayed)
            progress.train_seconds += time.perf_counter() - started

            require_all_trained(learner.model, {p for group in learner.optimizer.param_groups for p in group["params"]})
            point = ranks.from_leader(partial(_validate, course, learner, progress, loss))
            if point is None:
                progress.diverged = True
                break
            progress.curves.append(point)
            # The untrained model is on the curve, but any trained one replaces it as the best.
            if not progress.best_step or _no_worse(spec.metric, point.validation, progress.best_score):
                progress.best_step, progress.best_score, best = stop, point.validation, snapshot(learner.model)
            bar.set_postfix({spec.metric: f"{point.validation:.3f}"})
            logs.add(**point.model_dump())
            if folder and ranks.leader and stop:
                progress.probe = trained_probe(learner.model, device, course.main.task.length)
                save_checkpoint(folder, learner, progress, best)
    restore(learner.model, best)
    return progress


def _no_worse(metric: str, score: float, other: float | None) -> bool:
    return other is None or merit(metric, score) >= merit(metric, other)


def _solved(metric: str, progress: Progress, goal: float | None) -> bool:
    return goal is not None and progress.best_score is not None and _no_worse(metric, progress.best_score, goal)


def _validate(course: Course, learner: Learner, progress: Progress, loss: float | None) -> Point | None:
    """None if the run has diverged."""
    if loss is not None and not math.isfinite(loss):
        return None
    if (score := course.validate(learner)) is None:
        return None
    spec, task, source = course.main
    memory = curve_memory(spec, task, source, learner) if on_curve(spec, task, len(progress.curves)) else Memory()
    state = {key: getattr(memory, key) for key in ("ess", "tolerance_ess", "utilization")}
    return Point(step=progress.step, loss=loss, validation=score, **state)
