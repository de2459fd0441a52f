"""A run's folder: where it is, whose it is, and what is already in it."""

import shutil
import warnings
from collections import defaultdict
from contextlib import suppress
from pathlib import Path

from seqbench.core.errors import BadInput
from seqbench.core.files import write_json
from seqbench.core.sources import OTHER_FILES
from seqbench.runs.format1 import is_same_run
from seqbench.runs.result import Result, read_stored
from seqbench.runs.spec import RunSpec

SPEC_NAME, RESULT_NAME, WEIGHTS_NAME = "run.json", "result.json", "model.safetensors"
CHECKPOINT_NAME, TENSORBOARD_NAME, WANDB_NAME = "checkpoint.json", "tensorboard-events", "wandb-logs"


def read_spec(folder: Path) -> RunSpec:
    spec = read_stored(RunSpec, folder / SPEC_NAME)
    if spec.format == 1 and (result := final_result(folder)):
        return spec.model_copy(update={"device": result.hardware.get("device")})
    return spec


def final_result(folder: Path) -> Result | None:
    """The folder's result, unless it ran out of memory: another process may have caused that, so it is retried."""
    result = read_stored(Result, folder / RESULT_NAME) if (folder / RESULT_NAME).exists() else None
    return result if result and result.status != "out-of-memory" else None


def holds_finished(folder: Path, spec: RunSpec) -> bool:
    """Whether the run is finished. It then skips `preflight`, whose refusal would leave its stored score in place."""
    return (folder / SPEC_NAME).exists() and is_same_run(read_spec(folder), spec) and bool(final_result(folder))


class RunFolders:
    """The runs side by side in one folder. Each is named after its id, or after the id that it had in format 1."""

    def __init__(self, parent: Path) -> None:
        self.parent = parent
        self.older: dict[tuple[str, str], list[tuple[RunSpec, Path]]] = defaultdict(list)
        for path in sorted(parent.glob(f"*-{'[0-9a-f]' * 10}/{SPEC_NAME}")):
            with suppress(BadInput):
                if (spec := read_spec(path.parent)).folder_name != path.parent.name:
                    self.older[spec.task.fingerprint, spec.model.source_hash].append((spec, path.parent))

    def of(self, spec: RunSpec) -> Path:
        older = self.older[spec.task.fingerprint, spec.model.source_hash]
        return next((path for stored, path in older if is_same_run(stored, spec)), self.parent / spec.folder_name)


def claim(folder: Path, spec: RunSpec, overwrite: bool) -> Result | None:
    """Make the folder this run's, and return its result if it has one. Only seqbench's files are ever removed."""
    own = [folder / name for name in (RESULT_NAME, WEIGHTS_NAME, SPEC_NAME)]
    advice = "choose another --out, or pass --overwrite"
    if overwrite:
        remove_checkpoint(folder)
        shutil.rmtree(folder / TENSORBOARD_NAME, ignore_errors=True)
        (folder / WANDB_NAME / "id").unlink(missing_ok=True)  # The logs stay, as they may not have been sent yet.
        for path in own:
            path.unlink(missing_ok=True)
    stored = read_spec(folder) if (folder / SPEC_NAME).exists() else None
    if stored and not is_same_run(stored, spec):
        raise BadInput(f"{folder} holds another run ({_difference(stored, spec)}): {advice}")
    if not stored and not overwrite:
        for path in filter(Path.exists, (*own, *folder.glob("checkpoint*"), folder / TENSORBOARD_NAME)):
            raise BadInput(f"{path} exists: {advice}")
    if stored and stored.format == 1 and OTHER_FILES in spec.versions:
        doubt = "does not record the files that your layer imports from other folders"
        warnings.warn(f"{folder} {doubt}: if you have edited them since, delete it", stacklevel=2)
    if stored != spec:
        write_json(folder / SPEC_NAME, spec.model_dump(mode="json"))
    if result := final_result(folder):
        remove_checkpoint(folder)
    else:
        (folder / RESULT_NAME).unlink(missing_ok=True)
    return result


def _difference(stored: RunSpec, spec: RunSpec) -> str:
    def flat(run: RunSpec) -> dict[str, object]:
        sections = {"task": run.task.params, "model": run.model.params, "train": run.train.trained_with()}
        named = {"task": run.label, "model": run.model.name, "seed": run.seed, "the device": run.device}
        named |= {"the rungs' hash": run.ladder and run.ladder.fingerprint}
        named |= {f"{name}.{key}": value for name, values in sections.items() for key, value in values.items()}
        named |= {f"the version of {name}": value for name, value in run.versions.items()}
        return named | {"the data": run.data and run.data.content_hash[:8]}

    was, now = flat(stored), flat(spec)
    changed = (f"{key} was {value}" for key, value in was.items() if str(now.get(key)) != str(value))
    return next((text for text in changed if text != "the device was None"), "the model's source has changed")


def checkpoint_tensors(folder: Path) -> set[Path]:
    return {path for path in folder.glob("checkpoint-*.safetensors") if path.stem.partition("-")[2].isdecimal()}


def remove_checkpoint(folder: Path) -> None:
    for path in (folder / CHECKPOINT_NAME, *checkpoint_tensors(folder)):
        path.unlink(missing_ok=True)
