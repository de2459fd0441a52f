"""From what MODEL names to what builds it: a class, a function or a partial."""

import json
import os
import re
from collections.abc import Iterable, Sequence
from functools import cache
from pathlib import Path
from pkgutil import resolve_name

import torch
from torch import nn

from seqbench.core.errors import BadInput
from seqbench.core.fingerprint import builder_code, has_file
from seqbench.core.names import choose
from seqbench.core.sources import Code, joint_hash, text_hash
from seqbench.core.user_code import find_class, is_named_file, names_code
from seqbench.fla.importing import importable
from seqbench.layers.advice import saying_if_it_needs_a_gpu
from seqbench.layers.arguments import Builder, name_of, unwrapped
from seqbench.records.spec import Part, RunSpec
from seqbench_baselines.registry import MIXERS

ModelArgument = str | Builder | Sequence[str | Builder | Part]
Loaded = dict[str, tuple[Builder, Code]]

_loaded: Loaded = {}
"""By location: each user's builder as it was located. An edit during a run does not reach it."""
_read: set[str] = set()


def look_again() -> None:
    """Begin a new command. Within one, a builder's code is read once, as building may change what it reads."""
    _read.clear()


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
        with saying_if_it_needs_a_gpu(model, torch.cuda.is_available()), importable():
            location, builder, code = find_class(model, nn.Module, or_function=True)
        name = location.rpartition(":")[2]
    elif issubclass(model, nn.Module) if isinstance(model, type) else _is_function(model):
        name, builder = name_of(model), model
        location = f"{unwrapped(model).__module__}:{name}@{id(model):x}"
        code = _loaded[location][1] if location in _read and not has_file(model) else builder_code(model)
        _read.add(location)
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
    return not has_file(load(part)) or is_named_file(load(part).__module__)


def held(parts: Iterable[Part]) -> Loaded:
    return {part.location: _loaded[part.location] for part in parts if part.location}


def adopt(builders: Loaded) -> None:
    _loaded.update(builders)


@cache
def baseline_hash(name: str, version: int) -> str:
    """What stands for a baseline's code. The first baselines keep the hashes that their source had in the first ids."""
    first = json.loads(Path(__file__).with_name("first_hashes.json").read_bytes())
    return str(first.get(key := f"{name} {version}", text_hash([key.encode()])))


def loaded_hash(parts: Sequence[Part]) -> str:
    return joint_hash(_loaded[p.location][1].digest if p.location else baseline_hash(p.name, p.version) for p in parts)


def relocated(spec: RunSpec, model: ModelArgument | None, option: str = "--model FILE.py:") -> RunSpec:
    """Load a stored run's code from where `model` says, never from the path in run.json, which may be untrusted.

    Whether it is still the run's model is for the probe to say.
    """
    if model is None:
        if spec.model.is_users:
            raise BadInput(f"this runs your own code, which you must name: pass {option}{spec.model.name}")
        return spec
    named = locate_parts(model)
    if [part.name for part in named] != [part.name for part in spec.model.parts]:
        raise BadInput(f"--model names {','.join(part.name for part in named)}, and the run is of {spec.model.name}")
    pairs = zip(spec.model.parts, named, strict=True)
    parts = tuple(old.model_copy(update={"location": new.location, "libraries": new.libraries}) for old, new in pairs)
    return spec.with_model(parts=parts, source_hash=loaded_hash(named))
