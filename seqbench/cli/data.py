"""The commands that make and check dataset folders."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from seqbench.cli.options import (
    Assignments,
    Config,
    LadderName,
    OutFolder,
    Overwrite,
    Seed,
    TaskName,
    Workers,
    task_or_ladder,
)
from seqbench.cli.output import emit

if TYPE_CHECKING:
    from seqbench.data.manifest import Manifest


def _count(split: str) -> Any:
    return typer.Option(f"--{split}", min=0, max=2**63 - 1, metavar="N", help="Rows, if not the preset's.")


def _emit_each(manifests: "dict[Path, Manifest]") -> None:
    for folder, manifest in manifests.items():
        emit(f"{folder}: {manifest.summary}")


def generate(
    out: OutFolder,
    name: TaskName = None,
    ladder: LadderName = None,
    train: Annotated[int | None, _count("train")] = None,
    validation: Annotated[int | None, _count("validation")] = None,
    test: Annotated[int | None, _count("test")] = None,
    seed: Seed = 0,
    workers: Workers = None,
    assignments: Assignments = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a task's rows as an Arrow dataset, or one for each rung of a ladder. Repeat the command to resume it."""
    from seqbench.data.generate import generate
    from seqbench.data.rungs import generate_rungs
    from seqbench.tasks.ladders import Ladder

    what = task_or_ladder(name, ladder, config, assignments)
    given = {"train": train, "validation": validation, "test": test}
    counts = {split: count for split, count in given.items() if count is not None}
    if isinstance(what, Ladder):
        _emit_each(generate_rungs(what, out, counts, seed, workers, overwrite))
    else:
        _emit_each({out: generate(what, out, what.rows._replace(**counts), seed, workers, overwrite)})


def download(
    out: OutFolder,
    name: TaskName = None,
    ladder: LadderName = None,
    source: Annotated[
        str | None,
        typer.Option("--from", metavar="SOURCE", help="A Hub dataset id, an http(s) URL, or any fsspec path."),
    ] = None,
    workers: Workers = None,
    assignments: Assignments = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Fetch a dataset and check it. Without --from, build the official one here."""
    from seqbench.data.download import build_official, download
    from seqbench.data.rungs import build_official_rungs, download_rungs
    from seqbench.tasks.ladders import Ladder

    what = task_or_ladder(name, ladder, config, assignments)
    if isinstance(what, Ladder) and source is None:
        _emit_each(build_official_rungs(what, out, workers, overwrite))
    elif isinstance(what, Ladder):
        _emit_each(download_rungs(what, out, str(source), overwrite))
    elif source is None:
        _emit_each({out: build_official(what, out, workers, overwrite)})
    else:
        _emit_each({out: download(what, out, source, overwrite)})


def verify(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A dataset folder.")]) -> None:
    """Check every byte of a dataset folder, and list what is wrong with it."""
    from seqbench.data.rungs import rung_folders
    from seqbench.data.verify import verify

    for each in rung_folders(folder) or [folder]:
        emit(f"{each} is sound: {verify(each).summary}")
