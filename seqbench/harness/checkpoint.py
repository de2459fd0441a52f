"""Checkpoints: tensors in safetensors, and the rest in JSON. Nothing is ever unpickled."""

from collections.abc import Mapping
from pathlib import Path
from typing import Literal

from pydantic import BaseModel
from safetensors import SafetensorError
from safetensors.torch import load_file, save
from torch import Tensor, nn

from seqbench.core.errors import BadInput
from seqbench.core.files import atomic, write_json
from seqbench.core.settings import section
from seqbench.harness.learner import Learner
from seqbench.runs.result import Point, read_stored

Weights = dict[str, Tensor]

_INDEX = "checkpoint.json"


class Progress(BaseModel):
    """How far training has come."""

    format: Literal[1] = 1
    step: int = 0
    best_step: int = 0
    best_score: float | None = None
    diverged: bool = False
    curves: list[Point] = []
    train_seconds: float = 0.0
    first_step_seconds: float = 0.0


def snapshot(model: nn.Module) -> Weights:
    return {name: tensor.detach().to("cpu", copy=True) for name, tensor in model.state_dict().items()}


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
    groups = {"model": snapshot(learner.model), "best": best, "optimizer": learner.optimizer.state}
    path = folder / f"checkpoint-{progress.step}.safetensors"
    save_weights(path, {f"{group}.{name}": t for group, tensors in groups.items() for name, t in tensors.items()})
    write_json(folder / _INDEX, progress.model_dump(mode="json"))
    for older in _tensor_files(folder) - {path}:
        older.unlink()


def _tensor_files(folder: Path) -> set[Path]:
    return {path for path in folder.glob("checkpoint-*.safetensors") if path.stem.partition("-")[2].isdecimal()}


def restore_checkpoint(folder: Path | None, learner: Learner) -> tuple[Progress, Weights]:
    """Put the folder's checkpoint, if there is one, into `learner`. Return the progress and the best weights."""
    if folder is None or not (folder / _INDEX).is_file():
        return Progress(), snapshot(learner.model)
    progress = read_stored(Progress, folder / _INDEX)
    tensors = load_weights(folder / f"checkpoint-{progress.step}.safetensors")
    learner.model.load_state_dict(section(tensors, "model"))
    for name, tensor in section(tensors, "optimizer").items():
        learner.optimizer.state[name].copy_(tensor)
    return progress, {name: tensor.clone() for name, tensor in section(tensors, "best").items()}


def remove_checkpoint(folder: Path) -> None:
    for path in (folder / _INDEX, *_tensor_files(folder)):
        path.unlink(missing_ok=True)
