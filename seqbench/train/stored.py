"""A stored run, read back from its folder, and whether the code at hand is still its model."""

import math
import warnings
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import torch

from seqbench.core.devices import pick_device, same_random_numbers_after, seed_all, using
from seqbench.core.errors import BadInput, optional
from seqbench.core.settings import section
from seqbench.data.manifest import read_manifest
from seqbench.layers.build import build_model
from seqbench.layers.probing import QUICK_LENGTH, Model, take_probe, trained_probe
from seqbench.layers.weights import Weights, restore, snapshot
from seqbench.layers.whole import not_saved
from seqbench.records.folder import CHECKPOINT_NAME, RESULT_NAME, SPEC_NAME, WEIGHTS_NAME, final_result, read_spec
from seqbench.records.probe import Probe, agree
from seqbench.records.result import Point, Result, read_stored
from seqbench.records.spec import RunSpec
from seqbench.train.batches import Source, open_source
from seqbench.train.checkpoint import load_weights, read_checkpoint
from seqbench.train.conditions import conditions
from seqbench.train.course import open_course
from seqbench.train.learner import Learner
from seqbench.train.logs import open_logs
from seqbench.train.loop import train
from seqbench.train.ranks import ALONE

_ON_CPUS, _ON_GPUS = 5e-4, 1e-2  # How far rounding may move a score.


class Damaged(BadInput):
    """A result, a checkpoint or weights that cannot be read."""


class Training(NamedTuple):
    """What a run's training has left so far."""

    curves: Sequence[Point] = ()
    weights: Weights | None = None
    validation: float | None = None
    probe: Probe = {}
    """Both of those weights."""


def stored_training(folder: Path) -> Training:
    try:
        if result := final_result(folder):
            kept = result.status == "ok" and (folder / WEIGHTS_NAME).exists()
            weights = load_weights(folder / WEIGHTS_NAME) if kept else None
            return Training(result.curves, weights, result.validation, result.probe)
        if not (folder / CHECKPOINT_NAME).exists():
            return Training()
        progress, tensors = read_checkpoint(folder)
    except BadInput as fault:
        raise Damaged(str(fault)) from None
    return Training(progress.curves, section(tensors, "model"), progress.curves[-1].validation, progress.probe)


def stored_run(folder: Path) -> tuple[RunSpec, Result]:
    """The spec and the result. A ladder's run is returned as a run on its longest trained rung that has a score."""
    if not (folder / RESULT_NAME).is_file():
        hint = "repeat its eval command to finish it" if (folder / SPEC_NAME).is_file() else "name one run's folder"
        raise BadInput(f"{folder} holds no {RESULT_NAME}: {hint}")
    result = read_stored(Result, folder / RESULT_NAME)
    if result.status != "ok":
        raise BadInput(f"the run in {folder} ended as {result.status}, so it has no model")
    spec = read_spec(folder)
    if not spec.ladder:
        return spec, result
    pairs = zip(spec.ladder.tested, result.rungs, strict=True)
    rung, found = max(
        pairs, key=lambda pair: (pair[1].score is not None, pair[1].trained, pair[1].length, pair[1].level)
    )
    spec = spec.at_rung(rung)
    fields = {"metric": spec.metric, "metrics": found.metrics | {"floor": found.floor}, "validation": found.validation}
    return spec, result.model_copy(update=fields | {"task": rung.task, "ladder": None, "rungs": []})


def stored_model(folder: Path, spec: RunSpec) -> tuple[Model, Source]:
    """The trained model, and its rows."""
    return checked_model(folder, spec), open_source(with_its_rows(spec), spec.task.load())


def checked_model(folder: Path, spec: RunSpec) -> Model:
    """The finished run's model, if the code of `spec` still computes it."""
    model, whole = trained_model(folder, spec), read_spec(folder).model_copy(update={"model": spec.model})
    training, devices = stored_training(folder), [torch.device("cpu")]
    with suppress(BadInput):
        devices.append(pick_device(whole.device or "cpu"))
    same = gives_its_outputs(training, whole, devices)
    if not training.probe and spec.model.is_users:
        with optional(f"{folder} could not be scored again"):
            same = scores_as_it_did(training, whole, devices[-1])
    if same is False:
        changed = "its code, or something that it reads, such as a file or an environment variable, has changed"
        raise BadInput(f"{spec.model.name} does not give the outputs that it gave in {folder}: {changed}")
    if same is None and spec.model.is_users:
        warnings.warn(f"{spec.model.name} could not be checked here against the run in {folder}", stacklevel=3)
    return model


def trained_model(folder: Path, spec: RunSpec) -> Model:
    if not (model := _with_weights(spec, load_weights(folder / WEIGHTS_NAME))):
        raise BadInput(f"{folder / WEIGHTS_NAME} does not hold the weights of {spec.model.name}")
    return model


def _new_model(spec: RunSpec) -> Model:
    seed_all(spec.seed)  # What a layer draws and does not save comes out as it did in training.
    return build_model(spec.model, spec.task.load())


def _with_weights(spec: RunSpec, weights: Weights) -> Model | None:
    """None if they are another model's."""
    model = _new_model(spec)
    with suppress(RuntimeError, AttributeError):
        restore(model, weights)
        return model
    return None


def gives_its_outputs(training: Training, spec: RunSpec, devices: Sequence[torch.device]) -> bool | None:
    """By the run's probe, on the first of `devices` that the model runs on. None if that cannot be told."""
    for device in devices:
        if not (training.weights and training.probe):
            break
        at_home = device.type == spec.device
        portable = [key for key in training.probe if int(key.split()[-1]) <= QUICK_LENGTH and "training" not in key]
        keys = list(training.probe) if at_home else portable  # Each kind of device draws its own random numbers.
        with same_random_numbers_after(), using(device, 1):
            if not (model := _with_weights(spec, training.weights)):
                return False
            probe = take_probe(model.to(device), device, keys)
        if probe or at_home:
            return len(probe) == len(keys) and agree(probe, training.probe)
    return None


def require_saved(model: Model, spec: RunSpec, device: torch.device, length: int) -> None:
    """Of a model that has just been trained. The check before a run cannot see what acts only later."""
    training = Training(weights=snapshot(model), probe=trained_probe(model, device, length))
    if training.weights and gives_its_outputs(training, spec, [device]) is False:
        raise not_saved(model, _with_weights(spec, training.weights) or _new_model(spec))


def scores_as_it_did(training: Training, spec: RunSpec, device: torch.device) -> bool:
    """For a run without a probe: whether its weights still give their validation score."""
    if not training.weights:
        return True
    with same_random_numbers_after(), conditions(spec, device):
        if not (model := _with_weights(spec, training.weights)):
            return False
        course = open_course(with_its_rows(spec).with_train(compile=False), device)
        score = course.validate(Learner(model, course.main.task, course.main.spec.train, device))
    return _is_near(score, training.validation, spec, device)


def begins_as_it_did(training: Training, spec: RunSpec, device: torch.device, trains: bool) -> bool:
    """Whether new weights give the first point of its curve and, if it `trains` as far as that, the second."""
    quiet = spec.with_train(ess_budget=0, compile=False, graph=False, tensorboard=False, wandb=False)
    any_score = math.inf if spec.metric == "perplexity" else -math.inf
    quiet = quiet.with_train(stop_at=any_score) if trains else quiet.with_train(steps=0)
    with same_random_numbers_after(), conditions(quiet, device), open_logs(quiet, None, None) as logs:
        course = open_course(quiet, device)
        cut = course.cut(device) if trains else None
        learner = Learner(_new_model(spec), course.main.task, course.main.spec.train, device, cut=cut)
        pairs = zip(train(course, learner, None, ALONE, logs, show=False).curves, training.curves, strict=False)
    figures = (
        each for new, old in pairs for each in ((new.validation, old.validation), (new.loss or 0, old.loss or 0))
    )
    return all(_is_near(new, old, spec, device) for new, old in figures)


def _is_near(new: float | None, old: float | None, spec: RunSpec, device: torch.device) -> bool:
    tolerance = _ON_CPUS if device.type == spec.device == "cpu" else _ON_GPUS
    return new is not None and old is not None and math.isclose(new, old, rel_tol=tolerance, abs_tol=tolerance)


def with_its_rows(spec: RunSpec) -> RunSpec:
    """The spec, changed to draw its rows from the stream if its dataset folder no longer has them."""
    with suppress(BadInput):
        if not spec.data or read_manifest(Path(spec.data.path)).content_hash == spec.data.content_hash:
            return spec
    return spec.model_copy(update={"data": None})
