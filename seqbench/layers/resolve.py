"""From a model, a task and the user's settings to a RunSpec. Bad input stops here, before any work."""

import difflib
import importlib.util
import math
import warnings
from collections.abc import Mapping
from typing import Any

import torch
from pydantic import ValidationError

from seqbench.core.errors import BadInput, Forbidden
from seqbench.core.names import choose, explain, fold, validate
from seqbench.core.settings import Settings, section
from seqbench.layers.arguments import arguments_of, checked_options, unwrapped
from seqbench.layers.classes import ModelArgument, load, loaded_hash, locate_parts
from seqbench.layers.recipes import recipe_epochs, recipe_settings
from seqbench.records.spec import (
    LOGS,
    TRAINER_VERSION,
    DataSpec,
    LadderSpec,
    ModelSpec,
    Part,
    RunSpec,
    TaskSpec,
    TrainConfig,
    told_lengths,
)
from seqbench.tasks.ladders import Ladder
from seqbench_baselines.config import BackboneConfig
from seqbench_generators.task import Rows, Task


def resolve(
    model: ModelArgument,
    what: Task | Ladder,
    settings: Settings,
    seed: int,
    device: torch.device,
    data: tuple[DataSpec, Rows] | None = None,
    any_direction: bool = False,
) -> RunSpec:
    """`settings` are laid over the recipe, and a ladder's own. Their `task.*` keys are already in `what`.

    `any_direction` admits a mixer that says it sees the future, for checking it.
    """
    parts, ladder = locate_parts(model), what if isinstance(what, Ladder) else None
    task = what.top if isinstance(what, Ladder) else what
    settings = _with_ladder_settings(ladder, parts, settings) if ladder else settings
    for part in parts:
        if task.causal and not any_direction and not getattr(unwrapped(load(part)), "causal", True):
            raise Forbidden(f"{part.name} sees the whole sequence and {task.name} is causal: try pathfinder")
    recipes = [recipe_settings(what, None if part.location else part.name) for part in parts]
    train = train_config(task, section(recipes[0], "train"), section(settings, "train"), device, data and data[1])
    lengths = lengths_for(what, train.eval_lengths)
    spec = _model_spec(
        parts, task, lengths, [section(recipe, "model") for recipe in recipes], section(settings, "model")
    )
    fields = {"task": TaskSpec.of(task), "model": spec, "train": train, "seed": seed, "data": data and data[0]}
    fields |= {"ladder": ladder and LadderSpec.of(ladder), "device": device.type, "trainer": TRAINER_VERSION}
    return validate(RunSpec, fields, "run")


def _with_ladder_settings(ladder: Ladder, parts: list[Part], settings: Settings) -> Settings:
    """The ladder's settings, overridden by `settings`. Its backbone keys are dropped for a whole model."""
    backbone = [f"model.{key}" for key in BackboneConfig.model_fields] if has_whole_model(parts) else []
    return {key: value for key, value in ladder.settings.items() if key not in backbone} | settings


def lengths_for(task: Task | Ladder, eval_lengths: tuple[int, ...]) -> dict[str, int]:
    if isinstance(task, Ladder):
        longest = max(*(rung.task.length for rung in task.rungs), *lengths_for(task.top, eval_lengths).values())
        return told_lengths(task.top.length, longest)
    return told_lengths(task.length, max([task.length, *(task.at_length(n).length for n in eval_lengths)]))


def told_depth(is_baseline: bool, layers: int) -> dict[str, int]:
    """In a user's layer, `depth` often means something else."""
    return {"depth" if is_baseline else "model_layers": layers}


def has_whole_model(parts: list[Part]) -> bool:
    return any(arguments_of(load(part)).whole_model for part in parts)


def model_keys(parts: list[Part]) -> list[str]:
    """The `model.*` keys. In a hybrid, `state` goes to every mixer that takes it, and `gla.state` to one."""
    options = [(part.name, key) for part in parts for key in arguments_of(load(part)).options]
    backbone = [] if has_whole_model(parts) else list(BackboneConfig.model_fields)
    return backbone + [key for _, key in options] + [f"{name}.{key}" for name, key in options]


def takes(parts: list[Part], key: str) -> bool:
    """Whether the model has that `model.*` key, by name or through **kwargs."""
    return fold(key) in map(fold, model_keys(parts)) or bool(_takers(parts, key))


def chosen_options(part: Part) -> list[str]:
    """The options that the part could do without, and that are neither at their defaults nor filled in."""
    declared = arguments_of(load(part)).options
    filled = told_lengths(0, 0) | told_depth(False, 0)
    defaults = {key: declared.get(key, (Any, object()))[1] for key in part.options if key not in filled}
    return [key for key, default in defaults.items() if default is not ... and default != part.options[key]]


def train_config(
    task: Task, recipe: Settings, given: Settings, device: torch.device, stored: Rows | None
) -> TrainConfig:
    train = validate(TrainConfig, recipe | given, "train")
    rows, epochs = stored or task.rows, recipe_epochs(task)
    wanted = Rows(train.rows or rows.train, train.validation_rows or rows.validation, train.test_rows or rows.test)
    for split, have, want in zip(Rows._fields, rows, wanted, strict=True):
        if stored and have < max(1, want):
            raise BadInput(f"the dataset has {have:,} {split} rows and this run needs {max(1, want):,}")
    filled: dict[str, Any] = {"validation_rows": wanted.validation, "test_rows": wanted.test}
    if stored or (epochs and "rows" not in given):
        filled["rows"] = wanted.train
    if epochs and "steps" not in given:
        filled["steps"] = math.ceil(epochs * wanted.train / train.batch_size)
    if train.precision == "auto":
        filled["precision"] = "bf16" if _has_bf16(device) else "fp32"
    for length in (*train.eval_lengths, *train.speed_lengths):
        require_length(task, length)
    if train.stop_at is not None and (train.stop_at > 1) != (task.metric == "perplexity"):
        bound = "above" if task.metric == "perplexity" else "at most"
        raise BadInput(f"train.stop_at={train.stop_at:g} must be {bound} 1, as the metric is {task.metric}")
    if train.decay_penalty_layers and "decay_penalty" not in given:
        raise BadInput("train.decay_penalty_layers does nothing alone: give the weight, as in train.decay_penalty=0.1")
    for name in (name for name in LOGS if getattr(train, name) and not importlib.util.find_spec(name)):
        raise BadInput(f"train.{name}=true needs the `{name}` extra: pip install {name}")
    return train.model_copy(update=filled)


def require_length(task: Task, length: int) -> None:
    try:
        task.at_length(length)
    except ValueError as error:
        reason = explain(error, "task") if isinstance(error, ValidationError) else error
        raise Forbidden(f"{task.name} cannot run at length {length}: {reason}") from None


def _has_bf16(device: torch.device) -> bool:
    """A cluster's card cannot be asked from its login node, and is taken to have it."""
    return device.type == "cuda" and (not torch.cuda.is_available() or torch.cuda.is_bf16_supported(False))


def _takers(parts: list[Part], key: str) -> list[str]:
    """The parts whose **kwargs a key may go to."""
    owner = fold(key.rpartition(".")[0])
    return [part.name for part in parts if arguments_of(load(part)).open and owner in ("", fold(part.name))]


def _by_part(parts: list[Part], given: Settings, backbone_keys: list[str]) -> tuple[Settings, dict[str, Settings]]:
    """The backbone's settings, and each part's by its name. One that names its part wins over one for all of them."""
    known, shared, own = model_keys(parts), {}, {part.name: dict[str, Any]() for part in parts}
    for key, value in sorted(given.items(), key=lambda item: "." in item[0]):
        owner, _, name = key.rpartition(".")
        addressed = [part for part in parts if fold(owner) in ("", fold(part.name))]
        declaring = [part.name for part in addressed if fold(name) in map(fold, arguments_of(load(part)).options)]
        if fold(key) in map(fold, backbone_keys):
            shared[key := choose(key, backbone_keys, "model key")] = value
            for part in declaring:
                warnings.warn(f"model.{key} goes to the backbone: {part}'s own is model.{part}.{key}", stacklevel=2)
            continue
        takers = _takers(parts, key)
        if not declaring and not takers and name not in [arguments_of(load(part)).first.name for part in addressed]:
            choose(key, known if owner else [each for each in known if "." not in each], "model key")
        for part in dict.fromkeys(declaring + takers or [part.name for part in addressed]):
            own[part][name] = value
        near = [] if key in known or not takers else difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.8)
        if near and not any(each.endswith(f".{name}") for each in known):
            warnings.warn(f"model.{key} goes to {takers[0]}'s **kwargs. Did you mean model.{near[0]}?", stacklevel=2)
    return shared, own


def _model_spec(
    parts: list[Part], task: Task, lengths: Settings, recipes: list[Settings], given: Settings
) -> ModelSpec:
    whole = has_whole_model(parts)
    if whole and len(parts) > 1:
        raise BadInput("a whole model cannot be one of a list of mixers")
    if whole and task.bottleneck:
        raise Forbidden(
            f"{task.name} decodes every target from the last position's vector, and a whole model cannot be held to "
            "that: run its mixer instead"
        )
    backbone_keys = [] if whole else list(BackboneConfig.model_fields)
    shared, own = _by_part(parts, given, backbone_keys)

    backbone = None if whole else backbone_config(task, len(parts), recipes[0], shared)

    resolved = []
    for part, recipe in zip(parts, recipes, strict=True):
        arguments = arguments_of(load(part))
        free = arguments.options.keys() - arguments.filled.keys() - set(backbone_keys)
        offered = lengths | (recipe | told_depth(not part.location, backbone.layers) if backbone else {})
        usual = {key: value for key, value in offered.items() if key in free}
        options = checked_options(load(part), usual | own[part.name])
        kept = {key for key in options if key not in backbone_keys or fold(key) in map(fold, own[part.name])}
        resolved.append(part.model_copy(update={"options": {key: options[key] for key in options if key in kept}}))
    name = ",".join(part.name for part in parts)
    return ModelSpec(name=name, parts=tuple(resolved), backbone=backbone, source_hash=loaded_hash(parts))


def backbone_config(task: Task, mixers: int, recipe: Mapping[str, Any], given: Mapping[str, Any]) -> BackboneConfig:
    offered = {"bidirectional": not task.causal, **recipe, **given}
    backbone = validate(BackboneConfig, {k: v for k, v in offered.items() if k in BackboneConfig.model_fields}, "model")
    if backbone.bidirectional and task.causal:
        raise Forbidden(f"model.bidirectional=true would let the model see the future, and {task.name} is causal")
    for key in given.keys() & (("mlp_ratio",) if backbone.backbone == "dlr" else ("glu", "prenorm")):
        warnings.warn(f"model.{key} changes nothing in the backbone {backbone.backbone!r}", stacklevel=2)
    if backbone.layers % mixers and "layers" in map(fold, given):
        raise Forbidden(f"model.layers={backbone.layers} must be a multiple of the {mixers} mixers: change one of them")
    return backbone.model_copy(update={"layers": mixers}) if backbone.layers % mixers else backbone
