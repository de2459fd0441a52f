"""From a model, a task and the user's settings to a RunSpec. Bad input stops here, before any work."""

import difflib
import importlib.util
import logging
import math
import warnings
from functools import cache
from typing import Any

import torch
from pydantic import ValidationError

from seqbench.core.errors import BadInput, Forbidden
from seqbench.core.names import choose, explain, fold, validate
from seqbench.core.settings import Settings, section
from seqbench.fla.sizes import small_sizes
from seqbench.layers.arguments import arguments_of, checked_options, checked_values, unwrapped
from seqbench.layers.classes import ModelArgument, load, loaded_hash, locate_parts
from seqbench.layers.recipes import recipe_epochs, recipe_settings
from seqbench.records.spec import (
    LOGS,
    TRAINER_VERSION,
    DataSpec,
    ModelSpec,
    Part,
    RunSpec,
    TrainConfig,
    ladder_fields,
    told_lengths,
)
from seqbench.tasks.ladders import Ladder
from seqbench_baselines.config import BackboneConfig
from seqbench_generators.task import Rows, Task

_BACKBONE_KEYS = tuple(BackboneConfig.model_fields)


def resolve(
    model: ModelArgument,
    what: Task | Ladder,
    settings: Settings,
    seed: int,
    device: torch.device,
    data: tuple[DataSpec, Rows] | None = None,
    any_direction: bool = False,
) -> RunSpec:
    """`settings` are laid over a ladder's own, and those over the recipe. Their `task.*` keys are already in `what`.

    `any_direction` admits a mixer that says it sees the future, for checking it.
    """
    parts, ladder = locate_parts(model), Ladder.of(what)
    task = ladder.top
    for part in parts:
        if task.causal and not any_direction and not getattr(unwrapped(load(part)), "causal", True):
            raise Forbidden(f"{part.name} sees the whole sequence and {task.name} is causal: try pathfinder")
    recipes = [recipe_settings(ladder, None if part.location else part.name) for part in parts]
    given = section(ladder.settings | settings, "train")
    train = _train_config(task, section(recipes[0], "train"), given, device, data and data[1])
    built = _model_spec(parts, ladder, train, [section(each, "model") for each in recipes], section(settings, "model"))
    fields = {"model": built, "train": train, "seed": seed, "data": data and data[0], "device": device.type}
    return validate(RunSpec, ladder_fields(ladder) | fields | {"trainer": TRAINER_VERSION}, "run")


def _train_config(
    task: Task, recipe: Settings, given: Settings, device: torch.device, stored: Rows | None
) -> TrainConfig:
    train = validate(TrainConfig, recipe | given, "train")
    rows, epochs = stored or task.rows, recipe_epochs(task)
    wanted = Rows(train.rows or rows.train, train.validation_rows or rows.validation, train.test_rows or rows.test)
    for split, have, want in zip(Rows._fields, rows, wanted, strict=True):
        if stored and have < max(1, want):
            raise BadInput(f"the dataset has {have:,} {split} rows and this run needs {max(1, want):,}")
    for length in (*train.eval_lengths, *train.speed_lengths):
        require_length(task, length)
    if train.stop_at is not None and (train.stop_at > 1) != (task.metric == "perplexity"):
        bound = "above" if task.metric == "perplexity" else "at most"
        raise BadInput(f"train.stop_at={train.stop_at:g} must be {bound} 1, as the metric is {task.metric}")
    if train.decay_penalty_layers and "decay_penalty" not in given:
        raise BadInput("train.decay_penalty_layers does nothing alone: give the weight, as in train.decay_penalty=0.1")
    for name in LOGS:
        if getattr(train, name) and not importlib.util.find_spec(name):
            raise BadInput(f"train.{name}=true needs the `{name}` extra: pip install {name}")

    filled: dict[str, Any] = {"validation_rows": wanted.validation, "test_rows": wanted.test}
    if stored or (epochs and "rows" not in given):
        filled["rows"] = wanted.train
    if epochs and "steps" not in given:
        filled["steps"] = math.ceil(epochs * wanted.train / train.batch_size)
    if train.precision == "auto":
        # A cluster's card cannot be asked from its login node, and is taken to have bfloat16.
        has_bf16 = device.type == "cuda" and (not torch.cuda.is_available() or torch.cuda.is_bf16_supported(False))
        filled["precision"] = "bf16" if has_bf16 else "fp32"
    return train.model_copy(update=filled)


def require_length(task: Task, length: int) -> None:
    try:
        task.at_length(length)
    except ValueError as error:
        reason = explain(error, "task") if isinstance(error, ValidationError) else error
        raise Forbidden(f"{task.name} cannot run at length {length}: {reason}") from None


def _model_spec(
    parts: list[Part], ladder: Ladder, train: TrainConfig, recipes: list[Settings], given: Settings
) -> ModelSpec:
    task, preset = ladder.top, section(ladder.settings, "model")
    if has_whole_model(parts):
        if len(parts) > 1:
            raise BadInput("a whole model cannot be one of a list of mixers")
        if task.bottleneck:
            raise Forbidden(
                f"{task.name} decodes every target from the last position's vector, and a whole model cannot be held "
                "to that: run its mixer instead"
            )
        backbone, recipes = None, [{}]
        given = {key: value for key, value in preset.items() if key not in _BACKBONE_KEYS} | given
    else:
        given = preset | given
        backbone = _backbone(task, len(parts), recipes[0], given)

    for key in given:
        if not (backbone and is_backbone_key(key)):
            _require_option(parts, key)
    resolved = tuple(
        _with_options(part, recipe | told_options(ladder, train, backbone, not part.location), given, backbone)
        for part, recipe in zip(parts, recipes, strict=True)
    )
    name = ",".join(part.name for part in parts)
    return ModelSpec(name=name, parts=resolved, backbone=backbone, source_hash=loaded_hash(parts))


def _backbone(task: Task, mixers: int, recipe: Settings, given: Settings) -> BackboneConfig:
    usual = {key: value for key, value in recipe.items() if key in _BACKBONE_KEYS}
    given = {choose(key, _BACKBONE_KEYS, "model key"): value for key, value in given.items() if is_backbone_key(key)}
    backbone = validate(BackboneConfig, {"bidirectional": not task.causal, "conv_skip": True} | usual | given, "model")
    if backbone.bidirectional and task.causal:
        raise Forbidden(f"model.bidirectional=true would let the model see the future, and {task.name} is causal")
    is_dlr = backbone.backbone == "dlr"
    for key in given.keys() & (("mlp_ratio", "equal_parameters") if is_dlr else ("glu", "prenorm")):
        warnings.warn(f"model.{key} changes nothing in the backbone {backbone.backbone!r}", stacklevel=2)
    if backbone.layers % mixers and "layers" in given:
        raise Forbidden(f"model.layers={backbone.layers} must be a multiple of the {mixers} mixers: change one of them")
    found = {
        "layers": mixers if backbone.layers % mixers else backbone.layers,
        "conv_skip": backbone.conv_skip and backbone.short_conv > 0,
        "equal_parameters": backbone.equal_parameters and backbone.mlp_ratio > 0 and not is_dlr,
    }
    return backbone.model_copy(update=found)


def told_options(ladder: Ladder, train: TrainConfig, backbone: BackboneConfig | None, is_baseline: bool) -> Settings:
    """The lengths and the depth, by the names under which a layer asks for them."""
    top = ladder.top
    tested = [*(rung.task for rung in ladder.rungs), *map(top.at_length, train.eval_lengths)]
    told = told_lengths(top.length, max(task.length for task in tested))
    if backbone:
        told["depth" if is_baseline else "model_layers"] = backbone.layers  # A user's `depth` may mean anything.
    return told


def _with_options(part: Part, offered: Settings, given: Settings, backbone: BackboneConfig | None) -> Part:
    """The part with all its options: those that are `given` for it, or else `offered`, or else its defaults."""
    arguments = arguments_of(load(part))
    reserved = () if arguments.whole_model else _BACKBONE_KEYS
    own = {}
    for key in sorted(given, key=lambda key: "." in key):  # A key that names its part comes last, and so wins.
        if reserved and is_backbone_key(key):
            if arguments.declares(key):
                text = f"model.{key} goes to the backbone: {part.name}'s own is model.{part.name}.{key}"
                warnings.warn(text, stacklevel=2)
        elif _part_takes(part, key):
            own[key.rpartition(".")[2]] = given[key]
    free = arguments.options.keys() - {*arguments.filled, *reserved}
    if sizes := _fla_sizes(part, own, backbone):
        listed = ", ".join(f"{key}={value}" for key, value in sizes.items())
        _tell(f"{part.name}'s defaults are for a large model, so it gets {listed} (--set changes them)")
    options = checked_options(load(part), {key: value for key, value in offered.items() if key in free} | sizes | own)
    kept = {key: value for key, value in options.items() if key not in reserved or fold(key) in map(fold, own)}
    return part.model_copy(update={"options": kept})


def _fla_sizes(part: Part, own: Settings, backbone: BackboneConfig | None) -> Settings:
    """For one of FLA's layers, or a copy of one, whose defaults are for a wider model."""
    if "fla-core" not in part.libraries or not backbone:
        return {}
    builder, arguments = load(part), arguments_of(load(part))
    defaults = {key: default for key, (_, default) in arguments.options.items()}
    usual_width = defaults.get("hidden_size", arguments.first.default)
    is_theirs = unwrapped(builder).__module__.startswith("fla.")
    if not (usual_width > backbone.width if type(usual_width) is int else is_theirs):
        return {}
    left = {key: defaults[key] for key, role in arguments.filled.items() if role == "left" and key in defaults}
    given = left | getattr(builder, "keywords", {}) | checked_values(builder, own)
    return small_sizes(defaults, given, backbone.width)


_tell = cache(logging.getLogger("seqbench").warning)


def _require_option(parts: list[Part], key: str) -> None:
    """Refuse a key that no part takes, and warn where **kwargs would hide a misspelling."""
    known, name = model_keys(parts), key.rpartition(".")[2]
    takers = [part for part in parts if _part_takes(part, key)]
    if not takers:
        choose(key, [each for each in known if "." in key or "." not in each], "model key")
    with_kwargs = [part.name for part in takers if arguments_of(load(part)).open]
    if with_kwargs and not any(each.endswith(f".{name}") for each in known):
        for near in difflib.get_close_matches(key.lower(), known, n=1, cutoff=0.8):
            warnings.warn(f"model.{key} goes to {with_kwargs[0]}'s **kwargs. Did you mean model.{near}?", stacklevel=2)


def is_backbone_key(key: str) -> bool:
    return fold(key) in map(fold, _BACKBONE_KEYS)


def _part_takes(part: Part, key: str) -> bool:
    """In a hybrid, `state` goes to every mixer that has that option or **kwargs, and `gla.state` to one."""
    owner, _, name = key.rpartition(".")
    arguments = arguments_of(load(part))
    return fold(owner) in ("", fold(part.name)) and (arguments.open or arguments.declares(name))


def takes(parts: list[Part], key: str) -> bool:
    """Whether the model has that `model.*` key."""
    return any(_part_takes(part, key) for part in parts) or (is_backbone_key(key) and not has_whole_model(parts))


def has_whole_model(parts: list[Part]) -> bool:
    return any(arguments_of(load(part)).whole_model for part in parts)


def model_keys(parts: list[Part]) -> list[str]:
    """The `model.*` keys that the model declares."""
    options = [(part.name, key) for part in parts for key in arguments_of(load(part)).options]
    backbone = [] if has_whole_model(parts) else list(_BACKBONE_KEYS)
    return backbone + [key for _, key in options] + [f"{name}.{key}" for name, key in options]


def chosen_options(part: Part, backbone: BackboneConfig | None) -> list[str]:
    """The options that the part could do without, and that are neither at their defaults nor filled in."""
    declared = arguments_of(load(part)).options
    filled = (*told_lengths(0, 0), "model_layers", *_fla_sizes(part, {}, backbone))
    defaults = {key: declared.get(key, (Any, object()))[1] for key in part.options if key not in filled}
    return [key for key, default in defaults.items() if default is not ... and default != part.options[key]]
