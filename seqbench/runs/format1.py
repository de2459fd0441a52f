"""Runs of format 1, whose ids hashed the baselines' source and every setting. They still resume and validate."""

import json
import zipfile
from functools import cache
from pathlib import Path

from seqbench.core.files import json_hash
from seqbench.runs.spec import RunSpec


@cache
def baseline_texts(name: str, version: int) -> dict[Path, bytes]:
    """What stands for a baseline in a model's source hash, and never changes within a version.

    Format 1 hashed a hybrid's files as one stream. Only the baselines' files of that release can tell whether a user's
    part of it has been edited since, so format1.zip keeps them. They are hashed and never run.
    """
    with zipfile.ZipFile(Path(__file__).with_suffix(".zip")) as archive:
        files = json.loads(archive.read("index.json")).get(name) if version == 1 else None
        return {Path(f): archive.read(f) for f in files} if files else {Path(name): f"{name} {version}".encode()}


def format1_id(spec: RunSpec) -> str:
    """`spec.task.params` must be without the parameters that the task has gained since."""
    model = {"name": True, "parts": {"__all__": {"location", "version", "libraries"}}}
    unknown = {"format": True, "device": True, "trainer": True, "data": {"path"}, "model": model}
    return json_hash(spec.model_dump(mode="json", exclude=unknown, exclude_defaults=True))[:16]  # type: ignore[arg-type]


def is_same_run(stored: RunSpec, spec: RunSpec) -> bool:
    """A run of format 1 recorded no libraries, and recorded its device only in its result."""
    if stored.format > 1:
        return stored.id == spec.id
    parts = tuple(part.model_copy(update={"libraries": {}}) for part in spec.model.parts)
    model, device = spec.model.model_copy(update={"parts": parts}), spec.device if stored.device else None
    return stored.id == spec.model_copy(update={"model": model, "device": device}).id
