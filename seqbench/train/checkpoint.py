"""What training leaves in a folder: tensors in safetensors, and the rest in JSON. Nothing is unpickled."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from seqbench.core.devices import seed_all
from seqbench.core.errors import BadInput
from seqbench.core.files import atomic, write_json
from seqbench.core.settings import section
from seqbench.layers.build import build_model
from seqbench.layers.probing import Model
from seqbench.layers.weights import Weights, restore, snapshot
from seqbench.records.folder import CHECKPOINT_NAME, WEIGHTS_NAME, checkpoint_tensors, final_result
from seqbench.records.probe import Probe
from seqbench.records.result import Point, PrimerResult
from seqbench.records.spec import RunSpec
from seqbench.records.stored import read_stored
from seqbench.train.learner import Learner

_MOMENTS = {"exp_avg": "mean", "exp_avg_sq": "square", "step": "count"}
"""A checkpoint's names for what AdamW keeps of each parameter."""


class Progress(BaseModel):
    """How far training has come."""

    format: Literal[1, 2] = 2
    step: int = 0
    best_step: int = 0
    best_score: float | None = None
    diverged: bool = False
    captured: bool = False
    curves: list[Point] = []
    primers: list[PrimerResult] = []
    """Those that training has left."""
    primer_step: int = 0
    """The steps on primers, which come before `step` counts."""
    train_seconds: float = 0.0
    first_step_seconds: float = 0.0
    probe: Probe = {}
    """Of the latest weights."""

    @property
    def file_name(self) -> str:
        return f"checkpoint-{self.primer_step + self.step}.safetensors"


class Training(NamedTuple):
    """What a run's training has left so far, in its result or its checkpoint."""

    curves: Sequence[Point] = ()
    weights: Weights | None = None
    validation: float | None = None
    probe: Probe = {}
    """Both of those weights."""


class Damaged(BadInput):
    """A result, a checkpoint or weights that cannot be read."""


def new_model(spec: RunSpec) -> Model:
    seed_all(spec.seed)  # What a layer draws and does not save comes out as it did in training.
    return build_model(spec.model, spec.task.load())


def model_with(spec: RunSpec, weights: Weights) -> Model | None:
    """None if they are another model's."""
    model = new_model(spec)
    with suppress(RuntimeError, AttributeError):
        restore(model, weights)
        return model
    return None


def save_weights(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(save({k: t.cpu().contiguous() for k, t in tensors.items()}, metadata={"seqbench": "1"}))


def load_weights(path: Path) -> Weights:
    try:
        return {name: t.clone() for name, t in load_file(path).items()}  # Windows cannot replace a mapped file.
    except (OSError, SafetensorError) as error:
        raise BadInput(f"cannot read {path} ({error}): pass --overwrite to train again") from None


def save_checkpoint(folder: Path, learner: Learner, progress: Progress, best: Weights) -> None:
    """The JSON is written last and names the tensors' step, so a kill leaves one whole checkpoint or the other."""
    groups = {"model": snapshot(learner.model), "best": best}
    states = {name: state for name, p in learner.model.named_parameters() if (state := learner.optimizer.state.get(p))}
    for key, stored in _MOMENTS.items():
        groups[f"optimizer.{stored}"] = {name: state[key] for name, state in states.items()}
    path = folder / progress.file_name
    save_weights(path, {f"{group}.{name}": t for group, tensors in groups.items() for name, t in tensors.items()})
    write_json(folder / CHECKPOINT_NAME, progress.model_dump(mode="json"))
    for older in checkpoint_tensors(folder) - {path}:
        older.unlink()


def read_checkpoint(folder: Path) -> tuple[Progress, Weights]:
    progress = read_stored(Progress, folder / CHECKPOINT_NAME)
    return progress, load_weights(folder / progress.file_name)


def restore_checkpoint(folder: Path | None, learner: Learner) -> tuple[Progress, Weights]:
    """Put the folder's checkpoint, if there is one, into `learner`. Return the progress and the best weights."""
    if folder is None or not (folder / CHECKPOINT_NAME).is_file():
        return Progress(), snapshot(learner.model)
    progress, tensors = read_checkpoint(folder)
    restore(learner.model, section(tensors, "model"))
    names = {parameter: name for name, parameter in learner.model.named_parameters()}
    order = [names[parameter] for group in learner.optimizer.param_groups for parameter in group["params"]]
    states = {
        index: {key: tensors[f"optimizer.{stored}.{name}"].clone() for key, stored in _MOMENTS.items()}
        for index, name in enumerate(order)
        if f"optimizer.count.{name}" in tensors
    }
    learner.optimizer.load_state_dict(learner.optimizer.state_dict() | {"state": states})
    return progress, {name: tensor.clone() for name, tensor in section(tensors, "best").items()}


def stored_training(folder: Path) -> Training:
    try:
        if result := final_result(folder):
            kept = result.status == "ok" and (folder / WEIGHTS_NAME).exists()
            weights = load_weights(folder / WEIGHTS_NAME) if kept else None
            return Training(result.curves, weights, result.validation, result.probe)
        if not (folder / CHECKPOINT_NAME).exists():
            return Training()
        progress, tensors = read_checkpoint(folder)
    except BadInput as fault:
        raise Damaged(str(fault)) from None
    validation = progress.curves[-1].validation if progress.curves else None
    return Training(progress.curves, section(tensors, "model"), validation, progress.probe)
