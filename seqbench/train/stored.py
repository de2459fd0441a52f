"""A stored run, read back from its folder, and whether the code at hand is still its model."""

import warnings
from contextlib import suppress
from pathlib import Path

import torch
from torch import nn

from seqbench.core.devices import pick_device, using
from seqbench.core.errors import BadInput, optional
from seqbench.layers.probing import QUICK_LENGTH, Model, take_probe, trained_probe
from seqbench.layers.weights import snapshot
from seqbench.layers.whole import not_saved
from seqbench.records.folder import RESULT_NAME, SPEC_NAME, WEIGHTS_NAME, read_spec
from seqbench.records.probe import agree
from seqbench.records.result import Result
from seqbench.records.spec import RunSpec
from seqbench.records.stored import read_stored
from seqbench.train.batches import Source, open_source, with_its_rows
from seqbench.train.checkpoint import Training, load_weights, model_with, new_model, stored_training
from seqbench.train.unprobed import scores_as_it_did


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
            same = scores_as_it_did(training, whole, device)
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
