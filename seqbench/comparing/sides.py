"""From the models that were named, and what is set and varied, to the sides of a comparison. Nothing is trained."""

import itertools
import logging
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch

from seqbench.core.errors import BadInput
from seqbench.core.names import choose, counted, fold
from seqbench.core.settings import Settings, section
from seqbench.layers.classes import ModelArgument, locate_parts, plain_name
from seqbench.layers.probing import steady_model, take_probe
from seqbench.layers.resolve import is_backbone_key, model_keys, takes
from seqbench.records.probe import Probe, same_model
from seqbench.records.spec import Part, RunSpec
from seqbench.report.table import Model
from seqbench.runner.machines import Machines
from seqbench.runner.protocol import Trial, plan_suite
from seqbench.runner.suites import Suite, SuiteTask, load_suite
from seqbench.tasks.ladders import is_ladder_file, ladder_names
from seqbench.train.identity import probed
from seqbench_baselines.config import BackboneConfig

SUITE = "ladder-v2"
_MOST_SIDES = 32

log = logging.getLogger("seqbench")


class Side(NamedTuple):
    """A model with its options, at one value of each setting that it shares with its rivals."""

    name: str
    parts: list[Part]
    settings: Settings
    options: Settings
    """The varied settings that tell it from its rivals."""
    at: Settings
    """The varied settings that it shares with them."""
    matched: Settings = {}
    """The option that makes its state equal to theirs."""
    trials: Sequence[Trial] = ()
    suite: Suite | None = None

    @property
    def rival(self) -> str:
        return Model(self.name, self.options).label

    @property
    def label(self) -> str:
        return Model(self.name, self.options | self.matched | self.at).label

    def planned(self, ladders: Suite, machines: Machines) -> "Side":
        """With the suite's protocol, under its own settings."""
        given = self.settings | self.options | self.matched | self.at
        given = {key: value for key, value in given.items() if has_option(self.parts, key)}
        shared = {key: value for key, value in given.items() if is_shared(key)}
        changes = {name: getattr(ladders, name) | section(shared, name) for name in ("model", "train")}
        changes["tasks"] = tuple(each.model_copy(update={"task": section(shared, "task")}) for each in ladders.tasks)
        suite = ladders.model_copy(update=changes)
        trials = plan_suite(suite, self.parts, {key: given[key] for key in given if key not in shared}, machines)
        if "train.lr" in shared:
            suite = suite.model_copy(update={"rates": (trials[0].base.train.lr,), "widen": False})
        return self._replace(trials=trials, suite=suite)


def is_shared(key: str) -> bool:
    """Whether it is a setting of the backbone, the training or the task, and no option of a mixer."""
    return not key.startswith("model.") or is_backbone_key(key.removeprefix("model."))


def has_option(parts: list[Part], key: str) -> bool:
    return not key.startswith("model.") or takes(parts, key.removeprefix("model."))


def chosen_ladders(only: Sequence[str]) -> Suite:
    """An ability stands for its ladders. A ladder from outside the suite counts as an ability of its own."""
    suite, tasks = load_suite(SUITE), []
    known = [name for task in suite.tasks for name in (task.stem, task.key, task.group)]
    for name in only:
        if is_ladder_file(name):
            tasks += [SuiteTask(name=str(Path(name).absolute()), ladder=True, version=2, group=Path(name).stem)]
            continue
        name = choose(name, dict.fromkeys([*known, *ladder_names()]), "ladder")
        found = [task for task in suite.tasks if name in (task.stem, task.key, task.group)]
        tasks += found or [SuiteTask(name=name, ladder=True, version=2, group=name)]
    return suite.model_copy(update={"tasks": tuple({task.label: task for task in tasks}.values()) or suite.tasks})


def _names(models: Sequence[list[Part]]) -> list[str]:
    """Namesakes are called by their files, or else numbered."""
    names = [",".join(part.name for part in parts) for parts in models]
    places = [",".join(map(plain_name, parts)).replace(os.path.join(os.getcwd(), ""), "") for parts in models]
    is_told = [names.count(name) > 1 and places.count(place) == 1 for name, place in zip(names, places, strict=True)]
    names = [place if told else name for name, place, told in zip(names, places, is_told, strict=True)]
    return [f"{name} #{place}" if names.count(name) > 1 else name for place, name in enumerate(names, 1)]


def _combinations(vary: Mapping[str, Sequence[Any]]) -> list[Settings]:
    return [dict(zip(vary, values, strict=True)) for values in itertools.product(*vary.values())]


def _depth(models: Sequence[list[Part]], keys: Sequence[str]) -> Settings:
    """A hybrid of more mixers than the suite has layers makes every model as deep."""
    layers = math.lcm(*map(len, models))
    if BackboneConfig().layers % layers == 0 or "model.layers" in map(fold, keys):
        return {}
    log.warning("every model gets %s, for the hybrid to be compared fairly", counted(layers, "layer"))
    return {"model.layers": layers}


def sides_of(models: Sequence[ModelArgument], settings: Settings, vary: Mapping[str, Sequence[Any]]) -> list[Side]:
    """Rivals meet at each value of a shared setting. A model that has no rival meets itself at the other values."""
    located = list(map(locate_parts, models))
    for key in (*settings, *vary):
        if not any(has_option(parts, key) for parts in located):
            choose(key.removeprefix("model."), [each for parts in located for each in model_keys(parts)], "model key")
    for key, values in vary.items():
        if key in settings or len(values) < 2:
            raise BadInput(f"--vary {key} needs two values or more, as in {key}=A,B, and no --set of the same key")
    if len(models) * math.prod(map(len, vary.values())) > _MOST_SIDES:
        raise BadInput(f"that is over {_MOST_SIDES} models and settings: compare fewer, or use `seqbench sweep`")
    settings, rivals = settings | _depth(located, [*settings, *vary]), []
    for name, parts in zip(_names(located), located, strict=True):
        own = {key: value for key, value in settings.items() if has_option(parts, key)}
        options = {key: values for key, values in vary.items() if has_option(parts, key) and not is_shared(key)}
        rivals += [Side(name, parts, own, each, {}) for each in _combinations(options)]
    shared = _combinations({key: values for key, values in vary.items() if is_shared(key)})
    if len(rivals) > 1:
        return [side._replace(at=at) for at in shared for side in rivals]
    if not rivals or len(shared) < 2:
        raise BadInput("name two models or more, or one and a setting to vary, as in --vary model.state=8,16")
    return [rivals[0]._replace(options=each) for each in shared]


def _behaviour(spec: RunSpec, device: torch.device) -> Probe:
    """An option such as a window may act only on the longest rung."""
    if not (probe := probed(spec, device).probe):
        return probe
    longest = max(rung.task.load().length for rung in spec.rungs)
    return probe | take_probe(steady_model(spec), torch.device("cpu"), [f"evaluation {longest}"], seeds=(0, 0))


def _are_alike(first: RunSpec, second: RunSpec, device: torch.device) -> bool:
    def without_options(spec: RunSpec) -> str:
        parts = tuple(part.model_copy(update={"options": {}}) for part in spec.model.parts)
        return spec.with_model(parts=parts).id

    if without_options(first) != without_options(second):
        return False
    probe = _behaviour(first, device)
    return same_model(probe, _behaviour(second, device)) if probe else first.id == second.id


def require_all_differ(sides: Sequence[Side], device: torch.device) -> None:
    for first, second in itertools.combinations(sides, 2):
        pairs = zip(first.trials, second.trials, strict=False)
        if all(_are_alike(one.base, other.base, device) for one, other in pairs):
            raise BadInput(
                f"{first.label} and {second.label} are the same model on these ladders, with the same outputs and "
                "gradients: vary something that changes it"
            )
