"""A run's folder: whose it is, and what is already in it."""

import shutil
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path

from seqbench.core.errors import BadInput
from seqbench.core.files import locked, write_json
from seqbench.harness.checkpoint import remove_checkpoint
from seqbench.runs.result import RESULT_NAME, SPEC_NAME, WEIGHTS_NAME, Result, read_stored
from seqbench.runs.spec import RunSpec

_TENSORBOARD = "tensorboard-events"


def holding(folder: Path | None) -> AbstractContextManager[None]:
    return locked(folder) if folder else nullcontext()


def claim(folder: Path, spec: RunSpec, overwrite: bool) -> Result | None:
    """Make the folder this run's, and return its result if it is finished. Only seqbench's files are ever removed."""
    own = [folder / name for name in (RESULT_NAME, WEIGHTS_NAME, SPEC_NAME)]
    if not overwrite and (folder / SPEC_NAME).exists():
        earlier = read_stored(RunSpec, folder / SPEC_NAME)
        if earlier.id != spec.id:
            raise BadInput(
                f"{folder} holds another run ({_difference(earlier, spec)}): choose another --out, or pass --overwrite"
            )
        if not (folder / RESULT_NAME).exists():
            return None
        remove_checkpoint(folder)
        return read_stored(Result, folder / RESULT_NAME)
    if not overwrite and (
        there := [path for path in (*own, *folder.glob("checkpoint*"), folder / _TENSORBOARD) if path.exists()]
    ):
        raise BadInput(f"{there[0]} exists: choose another --out, or pass --overwrite")
    remove_checkpoint(folder)
    shutil.rmtree(folder / _TENSORBOARD, ignore_errors=True)
    for path in own:
        path.unlink(missing_ok=True)
    write_json(folder / SPEC_NAME, spec.model_dump(mode="json"))
    return None


def _difference(earlier: RunSpec, spec: RunSpec) -> str:
    def flat(run: RunSpec) -> dict[str, object]:
        sections = {"task": run.task.params, "model": run.model.params, "train": dict(run.train)}
        keys = {f"{name}.{key}": value for name, values in sections.items() for key, value in values.items()}
        return {"task": run.task.label, "model": run.model.name, "seed": run.seed} | keys

    was, now = flat(earlier), flat(spec)
    changed = [f"{key} was {value}" for key, value in was.items() if str(now.get(key)) != str(value)]
    if changed:
        return changed[0]
    return "its data differed" if earlier.data != spec.data else "the model's source has changed"


def write_tensorboard(folder: Path, result: Result) -> None:
    from torch.utils.tensorboard import SummaryWriter

    shutil.rmtree(folder / _TENSORBOARD, ignore_errors=True)
    with SummaryWriter(str(folder / _TENSORBOARD)) as writer:
        for point in result.curves:
            for name, value in point:
                if name != "step" and value is not None:
                    writer.add_scalar(name, value, point.step)
