"""The commands that make and check dataset folders."""

from pathlib import Path
from typing import Annotated, Any

import typer

from seqbench.cli.options import Assignments, Config, OutFolder, Overwrite, Seed, TaskName, Workers, named_task
from seqbench.cli.output import emit


def _count(split: str) -> Any:
    return typer.Option(f"--{split}", min=0, max=2**63 - 1, metavar="N", help="Rows, if not the preset's.")


def generate(
    name: TaskName,
    out: OutFolder,
    train: Annotated[int | None, _count("train")] = None,
    validation: Annotated[int | None, _count("validation")] = None,
    test: Annotated[int | None, _count("test")] = None,
    seed: Seed = 0,
    workers: Workers = None,
    assignments: Assignments = None,
    config: Config = None,
    overwrite: Overwrite = False,
) -> None:
    """Write a task's rows as an Arrow dataset. Repeat the command to resume it."""
    from seqbench.data.generate import generate

    task = named_task(name, config, assignments)
    counts = {"train": train, "validation": validation, "test": test}
    rows = task.rows._replace(**{split: count for split, count in counts.items() if count is not None})
    emit(f"{out}: {generate(task, out, rows, seed, workers, overwrite).summary}")


def download(
    name: TaskName,
    out: OutFolder,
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

    task = named_task(name, config, assignments)
    if source is None:
        manifest = build_official(task, out, workers, overwrite)
    else:
        manifest = download(task, out, source, overwrite)
    emit(f"{out}: {manifest.summary}")


def verify(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A dataset folder.")]) -> None:
    """Check every byte of a dataset folder, and list what is wrong with it."""
    from seqbench.data.verify import verify

    emit(f"{folder} is sound: {verify(folder).summary}")
