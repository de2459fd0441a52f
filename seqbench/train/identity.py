"""Whether a stored run is the one that is asked for: the same settings, the same code and the same behaviour."""

import warnings
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import NamedTuple

import torch

from seqbench.core import devices
from seqbench.core.errors import BadInput
from seqbench.core.files import is_locked, json_hash
from seqbench.core.sources import OTHER_FILES, text_hash
from seqbench.ess.reading import declared_size
from seqbench.ess.running import mixers_of
from seqbench.layers.build import require_fit
from seqbench.layers.classes import held
from seqbench.layers.probing import built_probe, steady_model
from seqbench.layers.resolve import chosen_options
from seqbench.records.folder import RESULT_NAME, SPEC_NAME, final_result, read_spec, take_over
from seqbench.records.probe import same_model
from seqbench.records.result import Result
from seqbench.records.spec import Part, RunSpec
from seqbench.tasks.own import is_same_task
from seqbench.train.checkpoint import Damaged, stored_training
from seqbench.train.stored import behaves_as_it_did, gives_its_outputs, ignored_its_marks
from seqbench_baselines.mixers.bidirectional import Bidirectional

_BEHAVES = "the model gave other outputs, so something that it reads has changed"
_RUN_FOLDER = f"*-{'[0-9a-f]' * 10}"
_EDITED = "the source has changed"


def probed(spec: RunSpec, device: torch.device) -> RunSpec:
    """With what its model shows of itself. One that cannot be built or run here gets no probe: `preflight` says why."""
    with suppress(Exception, SystemExit), devices.using(torch.device("cpu"), 1):
        require_fit(spec, task := spec.task.load(), device)
        model = steady_model(spec)
        mixers = [m.forwards if isinstance(m, Bidirectional) else m for m in mixers_of(model)]
        declared = [declared_size(m, spec.model.width or 1, task.length) for m in mixers if spec.model.is_users]
        return spec.model_copy(update={"probe": built_probe(spec, model, device), "declared": tuple(declared)})
    return spec.model_copy(update={"probe": {}})


def identified(spec: RunSpec, device: torch.device) -> RunSpec:
    """A baseline's id stays the same on every machine. A user's model can behave in many ways, which its id says."""
    spec = probed(spec, device)
    return spec.with_model(behaviour=json_hash(spec.probe)[:8]) if spec.model.is_users else spec


def _named_settings(spec: RunSpec) -> dict[str, object]:
    named: dict[str, object] = {"task": spec.label, "model": spec.model.name, "seed": spec.seed}
    named["the rungs' hash"] = spec.ladder and spec.fingerprint
    named["the data"] = spec.data and spec.data.content_hash
    sections = {"task": spec.task.params, "model": spec.model.params, "train": spec.train.trained_with()}
    return named | {f"{name}.{key}": value for name, values in sections.items() for key, value in values.items()}


def _setting_that_differs(stored: RunSpec, spec: RunSpec) -> str | None:
    for name, version in stored.versions.items():
        if name != OTHER_FILES and spec.versions.get(name, version) != version:
            return f"the version of {name} was {version}"
    if stored.device not in (None, spec.device):
        return f"the device was {stored.device}"
    if stored.settings_hash == spec.settings_hash:
        return None
    was, now = _named_settings(stored), _named_settings(spec)
    return next((f"{key} was {was[key]!s:.16}" for key in was if str(was[key]) != str(now.get(key))), _EDITED)


def _has_its_source(stored: RunSpec, spec: RunSpec) -> bool:
    """A run without a probe hashed the user's files as text. A hybrid's or a notebook's hash cannot be made again."""
    texts = {file: text for _, code in held(spec.model.parts).values() for file, text in code.texts.items()}
    hashes = [spec.model.source_hash, None if stored.has_probe else text_hash(texts.values())]
    same_code = not spec.model.is_users or (stored.model.source_hash in hashes and stored.versions == spec.versions)
    return same_code and is_same_task(stored.task.load(), spec.task.load())


def difference(folder: Path, spec: RunSpec, device: torch.device) -> str | None:
    """Why the folder's run is not that of `spec`, which must be probed. It may raise where the model cannot run."""
    stored = read_spec(folder)
    if reason := _setting_that_differs(stored, spec):
        return reason
    has_source = _has_its_source(stored, spec)
    if stored.has_probe:
        alike = has_source and same_model(stored.probe or spec.probe, spec.probe)
        same = alike and gives_its_outputs(stored_training(folder), spec, device) is not False
    elif spec.model.is_users and ignored_its_marks(stored, spec, device):
        return "it was trained without regard to the layer's optimizer marks"
    else:
        same = behaves_as_it_did(folder, spec, device, has_source)
    if same:
        return None
    return _BEHAVES if has_source else _EDITED


def _as_stored(stored: RunSpec, spec: RunSpec) -> RunSpec:
    """The same run keeps its first id and probe, which another processor would round otherwise."""
    if not stored.has_probe:
        return spec
    return spec.with_model(behaviour=stored.model.behaviour).model_copy(update={"probe": stored.probe or spec.probe})


def require_same_run(folder: Path, spec: RunSpec, device: torch.device) -> RunSpec:
    if reason := difference(folder, spec, device):
        raise BadInput(f"{folder} holds another run ({reason}): choose another --out, or pass --overwrite")
    return _as_stored(read_spec(folder), spec)


def warn_of_idle_options(specs: Iterable[RunSpec], device: torch.device) -> None:
    """An option that a user's layer was given is idle if the model is the same without it, in every run."""
    uses = defaultdict(list)
    for spec in {_probe_key(each): each for each in specs}.values():
        for part in spec.model.parts:
            for key in chosen_options(part, spec.model.backbone) if part.location else ():
                uses[part.name, key].append((spec, part))
    for (name, key), found in uses.items():
        if all(_is_idle(spec, part, key, device) for spec, part in found):
            text = f"model.{key}={found[0][1].options[key]} changes nothing in {name} as it is built"
            warnings.warn(f"{text}: its outputs and gradients are the same without it", stacklevel=2)


def _is_idle(spec: RunSpec, part: Part, key: str, device: torch.device) -> bool:
    bare = part.model_copy(update={"options": {name: value for name, value in part.options.items() if name != key}})
    without = spec.with_model(parts=tuple(bare if each == part else each for each in spec.model.parts))
    probe = probed(spec, device).probe
    return bool(probe) and same_model(probe, probed(without, device).probe)


def _probe_key(spec: RunSpec) -> str:
    """Runs that differ only in their seed and their training share a probe."""
    return spec.model_dump_json(exclude={"seed", "train"})


class Place(NamedTuple):
    spec: RunSpec
    """Identified."""
    folder: Path
    checked: bool = False
    """Whether the folder was found to hold this run. If that could not be told here, whoever runs it will tell."""

    @property
    def result(self) -> Result | None:
        return final_result(self.folder) if self.checked else None


class RunFolders:
    """The runs side by side in one folder, each named after the id that it began with."""

    def __init__(self, parent: Path, device: torch.device, elsewhere: Iterable[Path] = ()) -> None:
        """A finished run in one of the folders `elsewhere` counts too."""
        self.parent, self.device = parent, device
        self.stored: dict[str, list[Path]] = defaultdict(list)
        self.models: dict[str, RunSpec] = {}
        self.places: dict[str, Place] = {}
        finished = (sorted(folder.glob(f"{_RUN_FOLDER}/{RESULT_NAME}")) for folder in elsewhere)
        for path in chain(sorted(parent.glob(f"{_RUN_FOLDER}/{SPEC_NAME}")), *finished):
            with suppress(BadInput):
                self.stored[read_spec(path.parent).settings_hash].append(path.parent)

    def of(self, spec: RunSpec) -> Place:
        if spec.id not in self.places:
            if (key := _probe_key(spec)) not in self.models:
                self.models[key] = identified(spec, self.device)
            own = self.models[key].model_copy(update={"seed": spec.seed, "train": spec.train})
            self.places[spec.id] = self._find(own)
        place = self.places[spec.id]
        return place._replace(spec=place.spec.model_copy(update={"train": spec.train}))

    def _find(self, spec: RunSpec) -> Place:
        for folder in (listed := self.stored[spec.settings_hash]):
            if place := self._match(folder, spec):
                return place
        stem = f"{spec.model.file_name}-{(spec.ladder or spec.task).name[:80]}"
        while ((folder := self.parent / f"{stem}-{spec.id[:10]}") / SPEC_NAME).exists():
            if folder not in listed and (place := self._match(folder, spec)):  # Another command has just made it.
                return place
            spec = spec.with_model(behaviour=spec.id[:8])
        return Place(spec, folder)

    def _match(self, folder: Path, spec: RunSpec) -> Place | None:
        """A damaged run matches nothing, and so is trained again."""
        try:
            stored = read_spec(folder)
        except BadInput:
            return None
        if spec.probe and (stored.has_probe or spec.device == self.device.type) and not is_locked(folder):
            try:
                if difference(folder, spec, self.device):
                    return None
                if not stored.has_probe or stored.declared != spec.declared:
                    take_over(folder, _as_stored(stored, spec))
                return Place(_as_stored(stored, spec), folder, checked=True)
            except Damaged:
                return None
            except Exception:  # The model cannot run here.
                pass
        alike = not (spec.probe and stored.probe) or same_model(stored.probe, spec.probe)
        if alike and not _setting_that_differs(stored, spec) and _has_its_source(stored, spec):
            return Place(_as_stored(stored, spec), folder)
        return None
