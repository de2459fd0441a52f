"""The training loop: a ladder's primers, and then stretches of steps, each ended by a validation and a checkpoint."""

import math
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import torch

from seqbench.core.devices import seed_all, synchronize
from seqbench.core.progress import progress as progress_bar
from seqbench.layers.probing import trained_probe
from seqbench.layers.weights import restore, snapshot
from seqbench.layers.whole import require_all_trained
from seqbench.records.result import Point, PrimerResult
from seqbench.train.batches import Batch, prefetched
from seqbench.train.capture import CapturedSteps, say_why_eager
from seqbench.train.checkpoint import Progress, restore_checkpoint, save_checkpoint
from seqbench.train.conditions import Ranks, is_small
from seqbench.train.course import Course, Stage
from seqbench.train.learner import Learner
from seqbench.train.logs import Logs
from seqbench.train.memory import curve_memory
from seqbench.train.optimizer import learning_rate
from seqbench_generators.rng import seed_of
from seqbench_generators.scoring import merit

GRAPH_DEVICES = ("cuda",)
_PRIMER_STEPS = 20  # Between two looks at a primer's score.


def train(course: Course, learner: Learner, folder: Path | None, ranks: Ranks, logs: Logs, show: bool) -> Progress:
    """Train from the folder's checkpoint, if any, and leave the weights that did best on validation in the model."""
    spec, config, metric = course.spec, course.spec.train, course.spec.metric
    progress, best = restore_checkpoint(folder, learner)
    if ranks.leader:
        logs.begin(progress.curves)
    explain = partial(say_why_eager, spec.model.name, is_small(spec))
    captured = CapturedSteps(learner, explain) if config.graph and learner.device.type in GRAPH_DEVICES else None
    train_step = captured or learner.train_step

    def batches(steps: range, primer: Stage | None = None) -> Iterator[list[Batch]]:
        def load(step: int) -> list[Batch]:
            # Every rank makes the whole batch, which is cheap, so that the loss is weighted as in one process.
            pieces = course.batches(step, learner.cut.pieces, ranks.size, primer)
            return [piece.to(learner.device) for piece in pieces[ranks.rank :: ranks.size]]

        seed_all(seed_of([spec.seed, steps.start, ranks.rank, *["primer"] * bool(primer)]))  # For the same dropout.
        learner.model.train()
        if captured:
            captured.refresh()
        return prefetched(load, steps) if learner.device.type == "cuda" else map(load, steps)

    def take_step(pieces: list[Batch], lr: float) -> torch.Tensor:
        started, loss = time.perf_counter(), train_step(pieces, lr)
        if not progress.first_step_seconds:
            synchronize(learner.device)
            progress.first_step_seconds = time.perf_counter() - started
        return loss

    def save() -> None:
        if folder and ranks.leader:
            progress.probe = trained_probe(learner.model, learner.device, course.main.task.length)
            save_checkpoint(folder, learner, progress, best)

    def prime(primer: Stage) -> None:
        """Train on it until it is solved or the primers' steps are spent. The leader judges it for all ranks."""
        steady, saved = config.model_copy(update={"schedule": "constant"}), progress.primer_step
        while True:
            started, step = time.perf_counter(), progress.primer_step
            score = ranks.from_leader(partial(course.primer_score, primer, learner))
            if (solved := score >= config.primer_score) or step == most_primed:
                progress.primers.append(PrimerResult(level=primer.rung.level, step=step, score=score, solved=solved))
                return
            steps = range(step, min(step + _PRIMER_STEPS, most_primed))
            for each, pieces in zip(steps, batches(steps, primer), strict=True):
                take_step(pieces, learning_rate(steady, each))
                bar.update()
            progress.primer_step = steps.stop
            progress.train_seconds += time.perf_counter() - started
            if steps.stop - saved >= config.steps / config.evaluations:
                saved = steps.stop
                save()

    def stretch(steps: range) -> float | None:
        """Take these steps, and return their mean loss."""
        started, total = time.perf_counter(), torch.zeros((), device=learner.device)
        logged_step, logged_total = steps.start, 0.0
        for done, pieces in enumerate(batches(steps), steps.start + 1):
            total += take_step(pieces, learning_rate(config, done - 1))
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
    label, show = f"{spec.model.name} on {spec.label}", show and ranks.leader
    most_primed = round(config.primer_share * config.steps)
    if most_primed and (primers := course.primers[len(progress.primers) :]):
        with progress_bar(most_primed, f"{label}, primers", "step", show=show, initial=progress.primer_step) as bar:
            for primer in primers:
                prime(primer)
    with progress_bar(config.steps, label, "step", show=show, initial=progress.step) as bar:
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
            if stop:
                save()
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
