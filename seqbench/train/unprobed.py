"""Whether a run from before there were probes is of the model at hand. It is scored, and if need be trained, again."""

import math
from pathlib import Path

import torch

from seqbench.core.devices import same_random_numbers_after
from seqbench.layers.check import require_whole
from seqbench.layers.probing import steady_model
from seqbench.records.folder import final_result
from seqbench.records.spec import RunSpec
from seqbench.train.batches import with_its_rows
from seqbench.train.checkpoint import Training, model_with, new_model, stored_training
from seqbench.train.conditions import conditions
from seqbench.train.course import Course
from seqbench.train.logs import Logs
from seqbench.train.loop import train
from seqbench.train.ranks import ALONE

_ON_CPUS, _ON_GPUS = 5e-4, 1e-2  # How far rounding may move a score.


def ignored_its_marks(stored: RunSpec, spec: RunSpec, device: torch.device) -> bool:
    """Format 2 was trained without regard to `_optim`, and format 1 also to `_no_weight_decay`.

    Raises CheckFailed for a layer with weights that were not trained or saved at all.
    """
    require_whole(spec, device)
    with same_random_numbers_after():
        weights, decayed = list(steady_model(spec).parameters()), stored.format == 1 and spec.train.weight_decay > 0
    return any(hasattr(p, "_optim") or (decayed and p.ndim > 1 and hasattr(p, "_no_weight_decay")) for p in weights)


def behaves_as_it_did(folder: Path, spec: RunSpec, device: torch.device, has_source: bool) -> bool:
    """Scores cannot show an edit that acts only in training, so without the run's source, some is done again."""
    training = stored_training(folder)
    if not training.curves and (final_result(folder) or not has_source):
        return False
    return scores_as_it_did(training, spec, device) and _begins_as_it_did(training, spec, device, not has_source)


def scores_as_it_did(training: Training, spec: RunSpec, device: torch.device) -> bool:
    """Whether its weights still give their validation score."""
    if not training.weights:
        return True
    with conditions(spec, device):
        if not (model := model_with(spec, training.weights)):
            return False
        course = Course(with_its_rows(spec).with_train(compile=False), device)
        return _is_near(course.validate(course.learner(model)), training.validation, spec, device)


def _begins_as_it_did(training: Training, spec: RunSpec, device: torch.device, trains: bool) -> bool:
    """Whether new weights give the first point of its curve and, if it `trains` as far as that, the second."""
    quiet = spec.with_train(ess_budget=0, compile=False, graph=False, tensorboard=False, wandb=False)
    any_score = math.inf if spec.metric == "perplexity" else -math.inf
    quiet = quiet.with_train(stop_at=any_score) if trains else quiet.with_train(steps=0)
    with conditions(quiet, device):
        course = Course(quiet, device)
        cut = course.cut() if trains else None
        curves = train(course, course.learner(new_model(spec), cut), None, ALONE, Logs(quiet), show=False).curves
    return all(
        _is_near(new.validation, old.validation, spec, device) and _is_near(new.loss or 0, old.loss or 0, spec, device)
        for new, old in zip(curves, training.curves, strict=False)
    )


def _is_near(new: float | None, old: float | None, spec: RunSpec, device: torch.device) -> bool:
    tolerance = _ON_CPUS if device.type == spec.device == "cpu" else _ON_GPUS
    return new is not None and old is not None and math.isclose(new, old, rel_tol=tolerance, abs_tol=tolerance)
