"""From what MODEL names to what builds it: a class, a function or a partial."""

import os
import re
import warnings
from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import nn

from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.core.sources import Code, builder_code, is_importable, source_hash
from seqbench.core.user_code import find_class, is_named_file, names_code
from seqbench.models.advice import saying_if_it_needs_a_gpu
from seqbench.models.arguments import Builder, name_of, unwrapped
from seqbench.runs.format1 import baseline_texts
from seqbench.runs.spec import Part, RunSpec
from seqbench_baselines.registry import MIXERS

ModelArgument = str | Builder | Sequence[str | Builder | Part]

_loaded: dict[str, tuple[Builder, Code]] = {}
"""By location: each user's builder as it was last located. An edit during a run does not reach it."""
_known_code: ContextVar[dict[Builder, Code] | None] = ContextVar("now", default=None)


@contextmanager
def as_they_are_now() -> Iterator[None]:
    """Inside, a builder's code is read once, so all the runs of a suite agree on it even if building changes it."""
    token = _known_code.set({})
    try:
        yield
    finally:
        _known_code.reset(token)


def _code_of(builder: Builder) -> Code:
    if (known := _known_code.get()) is None or not isinstance(builder, Hashable):
        return builder_code(builder)
    if builder not in known:
        known[builder] = builder_code(builder)
    return known[builder]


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


def locate(model: str | Builder | Part) -> Part:
    """The part that `model` names, as yet without options."""
    if isinstance(model, Part):
        return model
    if isinstance(model, str) and not names_code(model):
        name = choose(model, MIXERS, "model")
        return Part(name=name, options={}, version=MIXERS[name].version)
    if isinstance(model, str):
        with saying_if_it_needs_a_gpu(model, torch.cuda.is_available()):
            location, builder, code = find_class(model, nn.Module, or_function=True)
        name = location.rpartition(":")[2]
    elif issubclass(model, nn.Module) if isinstance(model, type) else _is_function(model):
        name, builder, code = name_of(model), model, _code_of(model)
        location = f"{unwrapped(model).__module__}:{name}@{id(model):x}"
    else:
        raise BadInput(
            f"a model is a name, an nn.Module class or a function that builds one (not an instance), and {model!r:.60} "
            "is none of them"
        )
    _loaded[location] = builder, code
    return Part(name=name, location=location, options={}, libraries=code.libraries)


def _is_function(model: object) -> bool:
    return callable(model) and not isinstance(model, nn.Module)


def load(part: Part) -> Builder:
    if part.location:
        return _loaded[part.location][0]
    kind: Builder = resolve_name(f"seqbench_baselines.mixers.{MIXERS[choose(part.name, MIXERS, 'model')].location}")
    return kind


def plain_name(part: Part) -> str:
    """The part's location or name, without the @address that tells one object from another in this process."""
    return re.sub(r"@[0-9a-f]+$", "", part.location or part.name)


def must_be_sent(part: Part) -> bool:
    """Whether it is an object that another process cannot find by its name."""
    if part.location in (None, plain_name(part)):
        return False
    return not is_importable(load(part)) or is_named_file(load(part).__module__)


def held(part: Part) -> tuple[Builder, Code]:
    return _loaded[str(part.location)]


def adopt(builders: Mapping[str, tuple[Builder, Code]]) -> None:
    _loaded.update(builders)


def loaded_hash(parts: Sequence[Part]) -> str:
    return source_hash(_loaded[p.location][1].texts if p.location else baseline_texts(p.name, p.version) for p in parts)


def relocated(spec: RunSpec, model: ModelArgument | None, strict: bool = True) -> RunSpec:
    """Load a stored run's code from where `model` says, never from the path in run.json, which may be untrusted."""
    if model is None:
        if any(part.location for part in spec.model.parts):
            way = f"--model FILE.py:{spec.model.name}" if strict else f"model={spec.model.name}"
            raise BadInput(f"this runs your own code, which you must name: pass {way}")
        return spec
    named = locate_parts(model)
    if [part.name for part in named] != [part.name for part in spec.model.parts]:
        raise BadInput(f"--model names {','.join(part.name for part in named)}, and the run is of {spec.model.name}")
    pairs = list(zip(spec.model.parts, named, strict=True))
    other_libraries = spec.format > 1 and any(old.libraries != new.libraries for old, new in pairs)
    if other_libraries or loaded_hash(named) != spec.model.source_hash:
        changed = f"the source of {spec.model.name}, or a library that it uses, has changed since the run began"
        if strict:
            raise BadInput(changed)
        warnings.warn(f"{changed}, so the model may compute something else", stacklevel=3)
    parts = tuple(old.model_copy(update={"location": new.location}) for old, new in pairs)
    return spec.model_copy(update={"model": spec.model.model_copy(update={"parts": parts})})
