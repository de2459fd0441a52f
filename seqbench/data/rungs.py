"""A ladder on disk: an ordinary dataset folder for each rung, and an index of them."""

from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Literal

from pydantic import BaseModel, Field, ValidationError

from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.files import read_json, write_json
from seqbench.core.names import explain
from seqbench.data import output
from seqbench.data.download import download
from seqbench.data.generate import generate
from seqbench.data.manifest import MANIFEST, Manifest
from seqbench.data.pins import ladder_pin
from seqbench.tasks.ladders import Ladder, Rung
from seqbench_generators.task import Rows

INDEX = "ladder.json"


class _Index(BaseModel):
    format: Literal[1] = 1
    name: str
    rungs: list[Annotated[str, Field(pattern=r"^rung-[\w.+-]+$")]] = Field(min_length=1)


def folder_name(rung: Rung) -> str:
    return f"rung-{rung.level}" if rung.tested else f"rung-{rung.level}-untested"


def rung_folders(path: Path) -> list[Path]:
    """Empty unless `path` holds a ladder. One that was cut short may lack some of them."""
    if not (path / INDEX).is_file():
        return []
    try:
        return [path / name for name in _Index.model_validate(read_json(path / INDEX)).rungs]
    except ValidationError as error:
        raise BadInput(
            f"{path / INDEX} is damaged, or is newer than this seqbench: {explain(error, 'ladder')}"
        ) from None


def _claim(out: Path, ladder: Ladder, folders: list[Path], overwrite: bool) -> None:
    if (out / MANIFEST).exists():
        raise BadInput(f"{out} holds one task's dataset: give the ladder a folder of its own")
    if not overwrite and rung_folders(out) not in ([], folders):
        raise BadInput(f"{out} holds other rungs: choose another --out, or pass --overwrite")
    with output.writing(out):
        write_json(out / INDEX, _Index(name=ladder.name, rungs=[folder.name for folder in folders]).model_dump())


def generate_rungs(
    ladder: Ladder, out: Path, counts: Mapping[str, int], seed: int, workers: int | None, overwrite: bool
) -> dict[Path, Manifest]:
    """`counts` replace the official ones, by split. An untrained rung never has training rows."""
    plans: dict[Path, tuple[Rung, Rows]] = {}
    for rung in ladder.rungs:
        rows = rung.official_rows._replace(**counts)
        if any(rows := rows if rung.trained else rows._replace(train=0)) or rung.trained:
            plans[out / folder_name(rung)] = rung, rows
    missing = sum(sum(rows) * rung.task.row_bytes for folder, (rung, rows) in plans.items() if not folder.exists())
    output.require_room(out, missing, "ask for fewer rows, or choose another disk")
    _claim(out, ladder, list(plans), overwrite)
    return {
        folder: generate(rung.task, folder, rows, seed, workers, overwrite) for folder, (rung, rows) in plans.items()
    }


def build_official_rungs(ladder: Ladder, out: Path, workers: int | None, overwrite: bool) -> dict[Path, Manifest]:
    """Generate a built-in ladder with seed 0, and check it against its pins."""
    if ladder_pin(ladder) is None:
        raise BadInput(f"this {ladder.name} ladder is no official dataset: use `seqbench generate`, or --from")
    return _checked(ladder, generate_rungs(ladder, out, {}, 0, workers, overwrite))


def download_rungs(ladder: Ladder, out: Path, source: str, overwrite: bool) -> dict[Path, Manifest]:
    names = {folder_name(rung): rung.task for rung in ladder.rungs}
    _claim(out, ladder, [out / name for name in names], overwrite)
    found = {out / name: download(task, out / name, source, overwrite, name) for name, task in names.items()}
    return _checked(ladder, found)


def _checked(ladder: Ladder, manifests: dict[Path, Manifest]) -> dict[Path, Manifest]:
    """A folder that has a rung's official seed and row counts must have its pinned rows."""
    for rung, (folder, manifest), pin in zip(ladder.rungs, manifests.items(), ladder_pin(ladder) or (), strict=False):
        if (manifest.seed, manifest.rows) == (0, rung.official_rows) and manifest.content_hash != pin[1]:
            with output.writing(folder):
                output.begin(folder, manifest.unhashed())
            raise CheckFailed(f"{folder} does not have the pinned rows of its rung, so it is left unfinished")
    return manifests
