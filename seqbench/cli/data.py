"""The commands that make and check dataset folders."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from seqbench.cli import options
from seqbench.cli.options import option, task_or_ladder
from seqbench.cli.output import emit
from seqbench.report.tables import Table

if TYPE_CHECKING:
    from seqbench.data.manifest import Manifest


def _count(split: str) -> Any:
    return typer.Option(f"--{split}", min=0, max=2**63 - 1, metavar="N", help="Rows, if not the preset's.")


def _emit_each(manifests: "dict[Path, Manifest]") -> None:
    for folder, manifest in manifests.items():
        emit(f"{folder}: {manifest.summary}")


def generate(
    out: options.OutFolder,
    name: options.TaskName = None,
    ladder: options.LadderName = None,
    train: Annotated[int | None, _count("train")] = None,
    validation: Annotated[int | None, _count("validation")] = None,
    test: Annotated[int | None, _count("test")] = None,
    seed: options.Seed = 0,
    workers: options.Workers = None,
    assignments: options.Assignments = None,
    config: options.Config = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Write a task's rows as an Arrow dataset, or one for each rung of a ladder. Repeat the command to resume it."""
    from seqbench.data.generate import generate

    given = {"train": train, "validation": validation, "test": test}
    counts = {split: count for split, count in given.items() if count is not None}
    what = task_or_ladder(name, ladder, config, assignments)
    _emit_each(generate(what, out, counts, seed, workers, overwrite))


def download(
    out: options.OutFolder,
    name: options.TaskName = None,
    ladder: options.LadderName = None,
    source: Annotated[str | None, option("--from", "SOURCE", "A Hub id, an http(s) URL or any fsspec path.")] = None,
    workers: options.Workers = None,
    assignments: options.Assignments = None,
    config: options.Config = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Fetch a dataset and check it. Without --from, build the official one here."""
    from seqbench.data.download import download
    from seqbench.data.generate import build_official

    what = task_or_ladder(name, ladder, config, assignments)
    if source is None:
        _emit_each(build_official(what, out, workers, overwrite))
    else:
        _emit_each(download(what, out, source, overwrite))


def _number(flag: str, text: str, most: int = 2**63 - 1) -> Any:
    return typer.Option(flag, min=1, max=most, metavar="N", help=text)


def import_(
    context: typer.Context,
    source: Annotated[Path, typer.Argument(metavar="SOURCE", help="A file, or a folder of them.")],
    out: options.OutFolder,
    inputs: Annotated[
        str | None, option("--inputs", "COLUMN", "A name or position, or several: 'pixel*', 2-7.")
    ] = None,
    targets: Annotated[str | None, option("--targets", "COLUMN", "A name, a position, or next.")] = None,
    read: Annotated[str | None, option("--read", "KIND", "The inputs are tokens, numbers, words or bytes.")] = None,
    predict: Annotated[
        str | None, option("--predict", "KIND", "row-label, step-labels, row-numbers, step-numbers or next.")
    ] = None,
    tokenizer: Annotated[str | None, option("--tokenizer", "NAME", "A Hub model, or a tokenizer.json.")] = None,
    drop: Annotated[list[str] | None, option("--drop", "WORD", "Leave this word out. Repeatable.")] = None,
    padding: Annotated[str | None, option("--padding", "VALUE", "What rows are padded with; nan; or none.")] = None,
    length: Annotated[int | None, _number("--length", "Steps in a row. For a text, 256 by default.", 2**22)] = None,
    cut: Annotated[bool, typer.Option("--cut", help="Keep the start of a row that is longer than --length.")] = False,
    bidirectional: Annotated[bool, typer.Option("--bidirectional", help="A step may see later ones.")] = False,
    ngram: Annotated[int | None, _number("--ngram", "Of repeats: 8 for bytes, otherwise 2.", 64)] = None,
    format: Annotated[str | None, option("--format", "FORMAT", "If not the ending's: csv, jsonl, text, say.")] = None,
    encoding: Annotated[str | None, option("--encoding", "NAME", "If not UTF-8: cp1252 or utf-16, say.")] = None,
    separator: Annotated[str | None, option("--separator", "SIGN", "Between a table's cells; \\t is a tab.")] = None,
    header: Annotated[int | None, typer.Option(min=0, metavar="LINE", help="With the columns' names, or 0.")] = None,
    no_quoting: Annotated[bool, typer.Option("--no-quoting", help="A quote in a table is plain text.")] = False,
    validation: Annotated[int | None, _number("--validation", "Rows to hold out, if the source has none.")] = None,
    test: Annotated[int | None, _number("--test", "Rows to hold out, if the source has none.")] = None,
    one_split: Annotated[bool, typer.Option("--one-split", help="Files' names do not tell splits.")] = False,
    seed: options.Seed = 0,
    name: Annotated[str | None, option("--name", "NAME", "In reports. By default, that of the folder.")] = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Make a dataset folder from your own tokens, numbers or text."""
    from seqbench.data.importing.importer import import_dataset
    from seqbench.data.importing.sources import Options

    given = Options(**{flag: context.params[flag] for flag in Options._fields})
    manifest, lines = import_dataset(source, out, given, overwrite)
    emit(Table(["", ""], list(lines.items())).text())
    _emit_each({out: manifest})


def verify(folder: Annotated[Path, typer.Argument(metavar="DIR", help="A dataset folder.")]) -> None:
    """Check every byte of a dataset folder, and list what is wrong with it."""
    from seqbench.data.manifest import rung_folders
    from seqbench.data.verify import verify

    for each in rung_folders(folder) or [folder]:
        emit(f"{each} is sound: {verify(each).summary}")
