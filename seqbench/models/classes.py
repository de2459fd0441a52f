"""From what MODEL names to a class, and the options that its constructor takes."""

import inspect
from collections.abc import Sequence
from functools import cache
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_type_hints

from pydantic import ConfigDict, create_model
from torch import nn

from seqbench.core.errors import BadInput
from seqbench.core.names import choose, validate
from seqbench.core.sources import class_file, hash_or_unique
from seqbench.core.user_code import find_class, named_file, names_code
from seqbench.runs.spec import Part
from seqbench_baselines.config import BackboneConfig
from seqbench_baselines.registry import MIXERS

Kind = type[nn.Module]

_given: dict[str, Kind] = {}
"""Classes that were passed in from Python, which may have no importable name."""


def locate(model: str | Kind) -> Part:
    """The part that `model` names, as yet without options."""
    if not isinstance(model, str):
        if not (isinstance(model, type) and issubclass(model, nn.Module)):
            raise BadInput(f"a model is a name or an nn.Module class (not an instance), and {model!r:.60} is neither")
        location = f"{model.__module__}:{model.__qualname__}@{id(model):x}"
        _given[location] = model
        return Part(name=model.__name__, location=location, options={})
    if not names_code(model):
        return Part(name=choose(model, MIXERS, "model"), options={})
    location = find_class(model, nn.Module)[0]
    return Part(name=location.rpartition(":")[2], location=location, options={})


def load(part: Part) -> Kind:
    kind: Kind
    if part.location is None:
        kind = resolve_name(f"seqbench_baselines.mixers.{MIXERS[choose(part.name, MIXERS, 'model')].location}")
    elif part.location in _given:
        kind = _given[part.location]
    else:
        kind = find_class(part.location, nn.Module)[1]
    return kind


def source_of(part: Part) -> Path | None:
    return class_file(load(part)) if part.location is None or part.location in _given else named_file(part.location)


def parts_hash(parts: Sequence[Part]) -> str:
    files = tuple(source_of(part) for part in parts)
    return hash_or_unique(files) if any(part.location for part in parts) else _baselines_hash(files)


_baselines_hash = cache(hash_or_unique)  # A process imports them once, so later edits do not reach it.


def is_whole_model(kind: Kind) -> bool:
    """A mixer is built as Class(width, ...), and a whole model as Class(task, ...)."""
    return list(inspect.signature(kind.__init__).parameters)[1:2] == ["task"]


def option_fields(kind: Kind) -> dict[str, Any]:
    """(annotation, default) for each option, following **options up to the parent classes."""
    fields: dict[str, Any] = {}
    constructors = [vars(c)["__init__"] for c in kind.__mro__ if "__init__" in vars(c) and c not in (nn.Module, object)]
    for constructor in constructors:
        parameters = list(inspect.signature(constructor).parameters.values())
        if len(parameters) < 2:
            break
        try:
            hints = get_type_hints(constructor, include_extras=True)
        except NameError:
            hints = {}
        for p in parameters[2:]:
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY):
                fields.setdefault(p.name, (hints.get(p.name, Any), ... if p.default is p.empty else p.default))
        if parameters[-1].kind != inspect.Parameter.VAR_KEYWORD:
            return fields
    if not constructors or len(inspect.signature(constructors[0]).parameters) < 2:
        raise BadInput(f"{kind.__name__} must take the width first: write def __init__(self, width)")
    return fields


def checked_options(kind: Kind, given: dict[str, Any]) -> dict[str, Any]:
    """`given`, checked against the constructor's annotations, plus the defaults that are plain values."""
    fields, options = option_fields(kind), {}
    given = {choose(key, fields, f"{kind.__name__} option"): value for key, value in given.items()}
    config = ConfigDict(arbitrary_types_allowed=True, allow_inf_nan=False)
    for key, (annotation, default) in fields.items():
        if key in given:
            schema = create_model("Option", __config__=config, value=(annotation, ...))
            try:
                options[key] = dict(validate(schema, {"value": given[key]}, "model"))["value"]
            except BadInput as error:
                raise BadInput(str(error).replace("model.value", f"model.{key}")) from None
        elif default is ... and key in BackboneConfig.model_fields:
            raise BadInput(f"{kind.__name__} needs a value for {key}, and model.{key} is the backbone's: rename it")
        elif default is ...:
            raise BadInput(f"{kind.__name__} needs a value for {key}: pass --set model.{key}=VALUE")
        elif default is None or type(default) in (bool, int, str) or (type(default) is float and abs(default) < 1e300):
            options[key] = default
    return options
