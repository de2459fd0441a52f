"""The commands of the leaderboard."""

import getpass
import subprocess
from contextlib import suppress
from pathlib import Path
from typing import Annotated

import typer

from seqbench.cli.options import Device, Only, OutFolder, Overwrite, OwnModel, Slurm, Workers
from seqbench.cli.output import emit, results_only
from seqbench.core.errors import BadInput, CheckFailed

app = typer.Typer(help="Submit to the leaderboard, check it, rerun an entry and build its site.", no_args_is_help=True)

_BOARD = Path("leaderboard")
BoardFolder = Annotated[Path | None, typer.Option("--board", metavar="DIR", help="[default: leaderboard]")]


@app.callback()
def _before(context: typer.Context, board: BoardFolder = None) -> None:
    context.obj = board or _BOARD  # --board may come before the command or after it.


def _person(given: str | None, flag: str) -> str:
    """The given name, or else git's, or else the login's."""
    name = given
    if name is None:
        with suppress(OSError):
            name = subprocess.run(["git", "config", "user.name"], capture_output=True, encoding="utf-8").stdout.strip()
        with suppress(OSError, KeyError):
            name = name or getpass.getuser()
    if not name or not name.strip() or len(name) > 100:
        raise BadInput(f"give your name, in at most 100 characters, with {flag}")
    return name.strip()


def submit(
    context: typer.Context,
    runs: Annotated[Path, typer.Argument(metavar="RUNS_DIR", help="The folder of `eval --suite`, or a verdict in it.")],
    name: Annotated[str, typer.Option("--name", metavar="NAME", help="The entry's name.")],
    author: Annotated[str | None, typer.Option("--author", help="By default, your name in git.")] = None,
    description: Annotated[str, typer.Option("--description", help="A sentence or two.")] = "",
    model: OwnModel = None,
    board: BoardFolder = None,
    overwrite: Overwrite = False,
) -> None:
    """Turn a finished suite into a submission."""
    from seqbench.leaderboard.submit import submit, void_records

    entry = submit(runs, board or context.obj, name, _person(author, "--author"), description, model, overwrite)
    score = "unranked, as it lacks some tasks" if (value := entry.submission.score) is None else f"score {value:.3f}"
    emit(f"{entry.folder}: {score}, by {entry.submission.author}")
    for path in void_records(entry):
        emit(f"{path} is a rerun of the entry as it was: remove it.")
    if untimed := [key for key, task in entry.tasks.items() if task.speed is None and task.parameters]:
        emit(f"It has no speed for {', '.join(untimed)}. To add one, repeat `eval` on an idle machine and resubmit.")


def validate(
    context: typer.Context,
    path: Annotated[Path | None, typer.Argument(metavar="[PATH]", help="An entry, or a folder of them.")] = None,
    board: BoardFolder = None,
) -> None:
    """Check submissions as data, and list every fault. No submitted code is run."""
    from seqbench.leaderboard.validate import Reader

    reader = Reader()
    count = len(reader.under(path) if path else reader.board(board or context.obj))
    reader.require_sound()
    emit(f"{count} {'entry is' if count == 1 else 'entries are'} valid")


def reproduce(
    context: typer.Context,
    name: Annotated[str, typer.Argument(metavar="NAME", help="An entry's name, or SUITE/NAME.")],
    only: Only = None,
    by: Annotated[str | None, typer.Option("--by", help="Who reran it. By default, your name in git.")] = None,
    out: Annotated[Path | None, typer.Option("--out", metavar="DIR", help="By default, a folder in runs/.")] = None,
    board: BoardFolder = None,
    device: Device = "auto",
    workers: Workers = None,
    slurm: Slurm = None,
) -> None:
    """Execute an entry's code: check it, rerun it, and record whether the scores agree."""
    from seqbench.leaderboard.reproduce import reproduce
    from seqbench.runner.machines import Machines

    machines = Machines(device, workers, slurm)
    report, agreed = reproduce(board or context.obj, name, _person(by, "--by"), only or (), out, machines)
    emit(report)
    if not agreed:
        raise CheckFailed(f"the rerun of {name} differs from the entry")


def build(context: typer.Context, out: OutFolder, board: BoardFolder = None, overwrite: Overwrite = False) -> None:
    """Validate the board, write its site and CSV files, and update the tables in its Markdown pages."""
    from seqbench.leaderboard.board import read_boards
    from seqbench.leaderboard.markdown import write_pages
    from seqbench.leaderboard.site import write_site

    folder = board or context.obj
    found = read_boards(folder, must_exist=folder != _BOARD)
    write_site(found, out, overwrite)
    if folder.exists():
        write_pages(found, folder)
    emit(out / "index.html")


def predictions(
    context: typer.Context,
    runs: Annotated[Path | None, typer.Argument(metavar="[RUNS_DIR]", help="Further seeds of the entries.")] = None,
    board: BoardFolder = None,
) -> None:
    """Judge what published results predict, on the board's entries."""
    from seqbench.leaderboard.board import read_boards
    from seqbench.leaderboard.predictions import judge, predictions_text
    from seqbench.report.collect import collect
    from seqbench.report.reading import of_found

    folder, more = board or context.obj, of_found(collect([runs])) if runs else []
    emit(predictions_text(judge(read_boards(folder, must_exist=folder != _BOARD), more)))


for command in (submit, validate, reproduce, build, predictions):
    app.command()(results_only()(command))
