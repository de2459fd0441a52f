"""A finished run, read back from its folder."""

from pathlib import Path

from seqbench.core.errors import BadInput
from seqbench.harness.batches import Source, open_source
from seqbench.harness.checkpoint import load_weights
from seqbench.harness.run import require_same_source
from seqbench.models.build import build_model
from seqbench.models.resolve import locate_parts
from seqbench.runs.result import RESULT_NAME, SPEC_NAME, WEIGHTS_NAME, Result, read_stored
from seqbench.runs.spec import RunSpec
from seqbench_baselines.backbones import Backbone, WholeModel


def stored_run(folder: Path) -> tuple[RunSpec, Result]:
    if not (folder / RESULT_NAME).is_file():
        hint = "repeat its eval command to finish it" if (folder / SPEC_NAME).is_file() else "name one run's folder"
        raise BadInput(f"{folder} holds no {RESULT_NAME}: {hint}")
    result = read_stored(Result, folder / RESULT_NAME)
    if result.status != "ok":
        raise BadInput(f"the run in {folder} ended as {result.status}, so it has no model")
    return read_stored(RunSpec, folder / SPEC_NAME), result


def relocated(spec: RunSpec, model_name: str | None) -> RunSpec:
    """A run's folder may have come from anyone, so a user's code is loaded only from where `model_name` says."""
    if model_name is None:
        if any(part.location for part in spec.model.parts):
            raise BadInput(f"this runs your own code, which you must name: pass --model FILE.py:{spec.model.name}")
        return spec
    named = locate_parts(model_name)
    if [part.name for part in named] != [part.name for part in spec.model.parts]:
        raise BadInput(f"--model names {','.join(part.name for part in named)}, and the run is of {spec.model.name}")
    parts = [
        old.model_copy(update={"location": new.location}) for old, new in zip(spec.model.parts, named, strict=True)
    ]
    spec = spec.model_copy(update={"model": spec.model.model_copy(update={"parts": tuple(parts)})})
    if any(part.location for part in parts):
        require_same_source(spec)
    return spec


def stored_model(folder: Path, spec: RunSpec) -> tuple[Backbone | WholeModel, Source]:
    """The trained model, and its rows: from its dataset folder if that is still there, or else from the stream."""
    task = spec.task.load()
    model = build_model(spec.model, task)
    try:
        model.load_state_dict(load_weights(folder / WEIGHTS_NAME))
    except RuntimeError:
        raise BadInput(f"{folder / WEIGHTS_NAME} does not hold the weights of {spec.model.name}") from None
    gone = spec.data and not Path(spec.data.path).is_dir()
    return model, open_source(spec.model_copy(update={"data": None}) if gone else spec, task)
