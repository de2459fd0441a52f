"""Checkpoints: tensors in safetensors, and the rest in JSON. Nothing is ever unpickled."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor

from seqbench.core.errors import BadInput
from seqbench.core.files import atomic, write_json
from seqbench.core.settings import section
from seqbench.layers.weights import Weights, restore, snapshot
from seqbench.records.folder import CHECKPOINT_NAME, checkpoint_tensors
from seqbench.records.probe import Probe
from seqbench.records.result import Point, read_stored
from seqbench.train.learner import Learner

_MOMENTS = {"exp_avg": "mean", "exp_avg_sq": "square", "step": "count"}
"""A checkpoint's names for what AdamW keeps of each parameter."""


class Progress(BaseModel):
    """How far training has come."""

    format: Literal[1] = 1
    step: int = 0
    best_step: int = 0
    best_score: float | None = None
    diverged: bool = False
    captured: bool = False
    curves: list[Point] = []
    train_seconds: float = 0.0
    first_step_seconds: float = 0.0
    probe: Probe = {}
    """Of the latest weights."""


def save_weights(path: Path, tensors: Mapping[str, Tensor]) -> None:
    with atomic(path) as temporary:
        temporary.write_bytes(save({k: t.cpu().contiguous() for k, t in tensors.items()}, metadata={"seqbench": "1"}))


def load_weights(path: Path) -> Weights:
    try:
        return load_file(path)
    except (OSError, SafetensorError) as error:
        raise BadInput(f"cannot read {path} ({error}): pass --overwrite to train again") from None


def save_checkpoint(folder: Path, learner: Learner, progress: Progress, best: Weights) -> None:
    """The JSON is written last and names the tensors' step, so a kill leaves one whole checkpoint or the other."""
    groups = {"model": snapshot(learner.model), "best": best}
    states = {name: state for name, p in learner.model.named_parameters() if (state := learner.optimizer.state.get(p))}
    for key, stored in _MOMENTS.items():
        groups[f"optimizer.{stored}"] = {name: state[key] for name, state in states.items()}
    path = folder / f"checkpoint-{progress.step}.safetensors"
    save_weights(path, {f"{group}.{name}": t for group, tensors in groups.items() for name, t in tensors.items()})
    write_json(folder / CHECKPOINT_NAME, progress.model_dump(mode="json"))
    for older in checkpoint_tensors(folder) - {path}:
        older.unlink()


def read_checkpoint(folder: Path) -> tuple[Progress, Weights]:
    progress = read_stored(Progress, folder / CHECKPOINT_NAME)
    return progress, load_weights(folder / f"checkpoint-{progress.step}.safetensors")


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
