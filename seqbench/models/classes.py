"""From what MODEL names to a class, and the options that its constructor takes."""

import inspect
import os
from collections.abc import Sequence
from pathlib import Path
from pkgutil import resolve_name
from typing import Any, get_type_hints

from pydantic import ConfigDict, create_model
from torch import nn

from seqbench.core.errors import BadInput
from seqbench.core.names import choose, validate
from seqbench.core.sources import Code, class_code, source_hash
from seqbench.core.user_code import find_class, names_code
from seqbench.runs.format1 import baseline_texts
from seqbench.runs.spec import Part, RunSpec
from seqbench_baselines.config import BackboneConfig
from seqbench_baselines.registry import MIXERS

Kind = type[nn.Module]
ModelArgument = str | Kind | Sequence[str | Kind]

_loaded: dict[str, tuple[Kind, Code]] = {}
"""By location: each user's class as it was last located. An edit during a run does not reach it."""


def split_models(text: str, folder: Path = Path()) -> list[str]:
    """The items between the commas, other than the commas in a path. A file that is in `folder` is named there."""
    pieces, items = text.split(","), []
    while pieces:
        item, count = pieces[0].strip(), 1
        for end in range(1, len(pieces) + 1):
            file, _, name = ",".join(pieces[:end]).strip().rpartition(":")
            if file.lower().endswith(".py") and os.path.isfile(path := folder / os.path.expanduser(file)):
                item, count = f"{path}:{name}", end
                break
        items.append(item)
        del pieces[:count]
    return items


def locate_parts(model: ModelArgument) -> list[Part]:
    items = split_models(model) if isinstance(model, str) else model if isinstance(model, Sequence) else [model]
    if not items:
        raise BadInput("the list of mixers is empty")
    return [locate(item) for item in items]


def locate(model: str | Kind) -> Part:
    """The part that `model` names, as yet without options."""
    if isinstance(model, str) and not names_code(model):
        name = choose(model, MIXERS, "model")
        return Part(name=name, options={}, version=MIXERS[name].version)
    if isinstance(model, str):
        location, kind, code = find_class(model, nn.Module)
        name = location.rpartition(":")[2]
    elif isinstance(model, type) and issubclass(model, nn.Module):
        location, kind, code = f"{model.__module__}:{model.__qualname__}@{id(model):x}", model, class_code(model)
        name = model.__name__
    else:
        raise BadInput(f"a model is a name or an nn.Module class (not an instance), and {model!r:.60} is neither")
    _loaded[location] = kind, code
    return Part(name=name, location=location, options={}, libraries=code.libraries)


def load(part: Part) -> Kind:
    if part.location:
        return _loaded[part.location][0]
    kind: Kind = resolve_name(f"seqbench_baselines.mixers.{MIXERS[choose(part.name, MIXERS, 'model')].location}")
    return kind


def loaded_hash(parts: Sequence[Part]) -> str:
    return source_hash(_loaded[p.location][1].texts if p.location else baseline_texts(p.name, p.version) for p in parts)


def relocated(spec: RunSpec, model: ModelArgument | None) -> RunSpec:
    """Load a stored run's code from where `model` says, and never from where its folder does: that may be anyone's."""
    if model is None:
        if any(part.location for part in spec.model.parts):
            raise BadInput(f"this runs your own code, which you must name: pass --model FILE.py:{spec.model.name}")
        return spec
    named = locate_parts(model)
    if [part.name for part in named] != [part.name for part in spec.model.parts]:
        raise BadInput(f"--model names {','.join(part.name for part in named)}, and the run is of {spec.model.name}")
    pairs = list(zip(spec.model.parts, named, strict=True))
    other_libraries = spec.format > 1 and any(old.libraries != new.libraries for old, new in pairs)
    if other_libraries or loaded_hash(named) != spec.model.source_hash:
        raise BadInput(f"the source of {spec.model.name}, or a library that it uses, has changed since the run began")
    parts = tuple(old.model_copy(update={"location": new.location}) for old, new in pairs)
    return spec.model_copy(update={"model": spec.model.model_copy(update={"parts": parts})})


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
