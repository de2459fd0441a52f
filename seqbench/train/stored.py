"""A stored run, read back from its folder, and whether the code at hand is still its model.

Its probe tells. A run from before there were probes is scored, and if need be trained, again.
"""

import math
import warnings
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from seqbench.core.devices import pick_device, same_random_numbers_after, using
from seqbench.core.errors import BadInput, optional
from seqbench.layers.check import require_whole
from seqbench.layers.probing import QUICK_LENGTH, Model, steady_model, take_probe, trained_probe
from seqbench.layers.weights import snapshot
from seqbench.layers.whole import not_saved
from seqbench.records.folder import RESULT_NAME, SPEC_NAME, WEIGHTS_NAME, final_result, read_spec
from seqbench.records.probe import agree
from seqbench.records.result import Result
from seqbench.records.spec import RunSpec
from seqbench.records.stored import read_stored
from seqbench.train.batches import Source, open_source, with_its_rows
from seqbench.train.checkpoint import Training, load_weights, model_with, new_model, stored_training
from seqbench.train.conditions import ALONE, conditions
from seqbench.train.course import Course
from seqbench.train.logs import Logs
from seqbench.train.loop import train

_ON_CPUS, _ON_GPUS = 5e-4, 1e-2  # How far rounding may move a score.


def stored_run(folder: Path) -> tuple[RunSpec, Result]:
    """The spec and the result, as those of a run on its longest trained rung that has a score."""
    if not (folder / RESULT_NAME).is_file():
        hint = "repeat its eval command to finish it" if (folder / SPEC_NAME).is_file() else "name one run's folder"
        raise BadInput(f"{folder} holds no {RESULT_NAME}: {hint}")
    result = read_stored(Result, folder / RESULT_NAME)
    if result.status != "ok":
        raise BadInput(f"the run in {folder} ended as {result.status}, so it has no model")
    found = max(result.by_rung, key=lambda rung: (rung.score is not None, rung.trained, rung.length, rung.level))
    spec = read_spec(folder)
    spec = spec.at_rung(next(rung for rung in spec.rungs if rung.tested and rung.level == found.level))
    result.task, result.ladder, result.rungs, result.metric = spec.task, None, [], spec.metric
    result.metrics, result.validation = found.metrics | {"floor": found.floor}, found.validation
    return spec, result


def stored_model(folder: Path, spec: RunSpec) -> tuple[Model, Source]:
    """The trained model, and its rows."""
    return checked_model(folder, spec), open_source(with_its_rows(spec), spec.task.load())


def checked_model(folder: Path, spec: RunSpec) -> Model:
    """The finished run's model, if the code of `spec` still computes it."""
    model, whole = trained_model(folder, spec), read_spec(folder).model_copy(update={"model": spec.model})
    training, device = stored_training(folder), torch.device("cpu")
    same = gives_its_outputs(training, whole, device)
    with suppress(BadInput):
        device = pick_device(whole.device or "cpu")
    if same is None and device.type != "cpu":
        same = gives_its_outputs(training, whole, device)
    if not training.probe and spec.model.is_users:
        with optional(f"{folder} could not be scored again"):
            same = _scores_as_it_did(training, whole, device)
    if same is False:
        changed = "its code, or something that it reads, such as a file or an environment variable, has changed"
        raise BadInput(f"{spec.model.name} does not give the outputs that it gave in {folder}: {changed}")
    if same is None and spec.model.is_users:
        warnings.warn(f"{spec.model.name} could not be checked here against the run in {folder}", stacklevel=3)
    return model


def trained_model(folder: Path, spec: RunSpec) -> Model:
    if not (model := model_with(spec, load_weights(folder / WEIGHTS_NAME))):
        raise BadInput(f"{folder / WEIGHTS_NAME} does not hold the weights of {spec.model.name}")
    return model


def gives_its_outputs(training: Training, spec: RunSpec, device: torch.device) -> bool | None:
    """By the run's probe. None if there is none, or if the model runs only on its own kind of device."""
    if not (training.weights and training.probe):
        return None
    at_home = device.type == spec.device
    portable = [key for key in training.probe if int(key.split()[-1]) <= QUICK_LENGTH and "training" not in key]
    keys = list(training.probe) if at_home else portable  # Each kind of device draws its own random numbers.
    with using(device, 1):
        if not (model := model_with(spec, training.weights)):
            return False
        probe = take_probe(model.to(device), device, keys)
    if not probe and not at_home:
        return None
    return len(probe) == len(keys) and agree(probe, training.probe)


def require_saved(model: nn.Module, spec: RunSpec, device: torch.device, length: int) -> None:
    """Of a model that has just been trained. The check before a run cannot see what acts only later."""
    weights = snapshot(model)
    if gives_its_outputs(Training(weights=weights, probe=trained_probe(model, device, length)), spec, device) is False:
        raise not_saved(model, model_with(spec, weights) or new_model(spec))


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
    return _scores_as_it_did(training, spec, device) and _begins_as_it_did(training, spec, device, not has_source)


def _scores_as_it_did(training: Training, spec: RunSpec, device: torch.device) -> bool:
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
