"""A finished run, read back from its folder."""

from contextlib import suppress
from pathlib import Path

from seqbench.core.devices import seed_all
from seqbench.core.errors import BadInput
from seqbench.data.manifest import read_manifest
from seqbench.harness.batches import Source, open_source
from seqbench.harness.checkpoint import load_weights, restore
from seqbench.models.build import build_model
from seqbench.runs.folder import RESULT_NAME, SPEC_NAME, WEIGHTS_NAME, read_spec
from seqbench.runs.result import Result, read_stored
from seqbench.runs.spec import RunSpec
from seqbench_baselines.backbones import Backbone, WholeModel


def stored_run(folder: Path) -> tuple[RunSpec, Result]:
    """The spec and the result. A ladder's run is returned as a run on its longest trained rung that has a score."""
    if not (folder / RESULT_NAME).is_file():
        hint = "repeat its eval command to finish it" if (folder / SPEC_NAME).is_file() else "name one run's folder"
        raise BadInput(f"{folder} holds no {RESULT_NAME}: {hint}")
    result = read_stored(Result, folder / RESULT_NAME)
    if result.status != "ok":
        raise BadInput(f"the run in {folder} ended as {result.status}, so it has no model")
    spec = read_spec(folder)
    if not spec.ladder:
        return spec, result
    pairs = zip(spec.ladder.tested, result.rungs, strict=True)
    rung, found = max(
        pairs, key=lambda pair: (pair[1].score is not None, pair[1].trained, pair[1].length, pair[1].level)
    )
    spec = spec.at_rung(rung)
    fields = {"metric": spec.metric, "metrics": found.metrics | {"floor": found.floor}, "validation": found.validation}
    return spec, result.model_copy(update=fields | {"task": rung.task, "ladder": None, "rungs": []})


def stored_model(folder: Path, spec: RunSpec) -> tuple[Backbone | WholeModel, Source]:
    """The trained model, and its rows."""
    return trained_model(folder, spec), open_source(with_its_rows(spec), spec.task.load())


def trained_model(folder: Path, spec: RunSpec) -> Backbone | WholeModel:
    seed_all(spec.seed)  # What a layer draws and does not save comes out as it did in training.
    model = build_model(spec.model, spec.task.load())
    try:
        restore(model, load_weights(folder / WEIGHTS_NAME))
    except RuntimeError:
        raise BadInput(f"{folder / WEIGHTS_NAME} does not hold the weights of {spec.model.name}") from None
    return model


def with_its_rows(spec: RunSpec) -> RunSpec:
    """The spec, changed to draw its rows from the stream if its dataset folder no longer has them."""
    with suppress(BadInput):
        if not spec.data or read_manifest(Path(spec.data.path)).content_hash == spec.data.content_hash:
            return spec
    return spec.model_copy(update={"data": None})
