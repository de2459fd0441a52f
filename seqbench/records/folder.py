"""A run's folder, and what is already in it."""

import shutil
from pathlib import Path

from seqbench.core.errors import BadInput
from seqbench.core.files import write_json
from seqbench.records.result import ModelRecord, Result
from seqbench.records.spec import RunSpec
from seqbench.records.stored import read_stored

SPEC_NAME, RESULT_NAME, WEIGHTS_NAME = "run.json", "result.json", "model.safetensors"
CHECKPOINT_NAME, TENSORBOARD_NAME, WANDB_NAME = "checkpoint.json", "tensorboard-events", "wandb-logs"


def read_spec(folder: Path) -> RunSpec:
    return read_stored(RunSpec, folder / SPEC_NAME)


def final_result(folder: Path) -> Result | None:
    """The folder's result, unless it ran out of memory: another process may have caused that, so it is retried."""
    result = read_stored(Result, folder / RESULT_NAME) if (folder / RESULT_NAME).exists() else None
    return result if result and result.status != "out-of-memory" else None


def write_spec(folder: Path, spec: RunSpec) -> None:
    write_json(folder / SPEC_NAME, spec.model_dump(mode="json"))


def write_result(folder: Path, result: Result) -> None:
    write_json(folder / RESULT_NAME, result.model_dump(mode="json"))
    if result.status != "out-of-memory":
        remove_checkpoint(folder)


def take_over(folder: Path, spec: RunSpec) -> Result | None:
    """Have the folder describe its run as `spec` does, which has been found to be the same. The result keeps its id."""
    stored, result = read_spec(folder), final_result(folder)
    if result and (not stored.has_probe or stored.declared != spec.declared):
        result.task, result.ladder = spec.task, spec.ladder
        result.model = ModelRecord.of(spec, result.model.parameter_count)
        if spec.model.is_users:  # A budget of 0 has it measured again. Before probes, some operators' ESS was wrong.
            result.train |= {"state_budget": 0} if stored.has_probe else {"state_budget": 0, "ess_budget": 0}
        write_result(folder, result)
    if stored != spec:
        write_spec(folder, spec)
    return result


def clear(folder: Path, overwrite: bool) -> None:
    """Make room for a new run. Only seqbench's files are ever removed."""
    own = [folder / name for name in (RESULT_NAME, WEIGHTS_NAME, SPEC_NAME)]
    if not overwrite:
        for path in filter(Path.exists, (*own, *folder.glob("checkpoint*"), folder / TENSORBOARD_NAME)):
            raise BadInput(f"{path} exists: choose another --out, or pass --overwrite")
    remove_checkpoint(folder)
    shutil.rmtree(folder / TENSORBOARD_NAME, ignore_errors=True)
    (folder / WANDB_NAME / "id").unlink(missing_ok=True)  # The logs stay, as they may not have been sent yet.
    for path in own:
        path.unlink(missing_ok=True)


def checkpoint_tensors(folder: Path) -> set[Path]:
    return {path for path in folder.glob("checkpoint-*.safetensors") if path.stem.partition("-")[2].isdecimal()}


def remove_checkpoint(folder: Path) -> None:
    for path in (folder / CHECKPOINT_NAME, *checkpoint_tensors(folder)):
        path.unlink(missing_ok=True)
