"""The commands that ask whether one model is better than another, and where a model fails."""

from pathlib import Path
from typing import Annotated

import typer

from seqbench.cli import options
from seqbench.cli.options import option
from seqbench.cli.output import emit
from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.limits import keep_freed_memory
from seqbench.core.names import choose
from seqbench.core.settings import gather, parse_value

_FORMATS = ("table", "json", "latex", "csv")
_OwnTask = Annotated[str | None, option("--task", "FILE.py:NAME", "Your own task's class, if it is on one.")]


def compare(
    models: Annotated[list[str], typer.Argument(metavar="MODEL...", help="Baselines, file.py:NAME, or a,b hybrids.")],
    vary: Annotated[list[str] | None, option("--vary", "KEY=A,B", "Try each value of a setting. Repeatable.")] = None,
    only: Annotated[list[str] | None, option("--only", "LADDER", "Only this ladder or ability. Repeatable.")] = None,
    assignments: options.Assignments = None,
    config: options.Config = None,
    equal_state: Annotated[str | None, option("--equal-state", "KEY", "The option that makes the state equal.")] = None,
    minutes: Annotated[float, option("--minutes", "M", "No run starts after this long.")] = 30.0,
    out: Annotated[Path, option("--out", "DIR", "The folder for its runs.")] = Path("runs/compare"),
    form: Annotated[str, option("--format", "FORMAT", f"One of {', '.join(_FORMATS)}.")] = "table",
    as_json: options.AsJson = False,
    plot: options.Plot = None,
    device: options.Device = "auto",
    workers: options.Workers = None,
    slurm: options.Slurm = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Find which of several models is better at each ability. Repeat the command to go on."""
    form, settings, varied = choose(form, _FORMATS, "format"), gather(config, assignments), {}
    for key, equals, text in (each.partition("=") for each in vary or ()):
        if not equals or key.strip() in varied:
            raise BadInput(f"--vary {key} must come once, with its values, as in --vary model.width=32,64")
        varied[key.strip()] = values if isinstance(values := parse_value(text), list) else [values]
    options.require_free_plot(plot, overwrite)

    from seqbench.api import compare

    keep_freed_memory()
    what = {"vary": varied, "only": only or (), "settings": settings, "equal_state": equal_state, "minutes": minutes}
    where = {"device": device, "workers": workers, "slurm": slurm, "out": out, "within": Path("runs")}
    found = compare(*models, **what, **where)  # type: ignore[arg-type]
    emit(found.render("json" if as_json else form))
    if plot and not found.plot(plot):
        raise CheckFailed(f"nothing has a score yet to draw in {plot}: repeat the command, or raise --minutes")


def inspect(
    run: Annotated[Path, typer.Argument(metavar="RUN", help="A run's folder; or a suite's, with --only.")],
    model: options.OwnModel = None,
    task: _OwnTask = None,
    only: Annotated[str | None, option("--only", "LADDER", "Of a suite, the run on this.")] = None,
    rung: Annotated[float | None, option("--rung", "LEVEL", "Of a ladder, only this rung.")] = None,
    split: Annotated[str, option("--split", "SPLIT", "test or validation.")] = "test",
    as_json: options.AsJson = False,
    plot: options.Plot = None,
    device: options.Device = "auto",
    overwrite: options.Overwrite = False,
) -> None:
    """Show where a trained model fails: by position and distance, by kind of mistake, and in rows."""
    options.require_free_plot(plot, overwrite)

    from seqbench.api import inspect

    found = inspect(run, model, task=task, only=only, rung=rung, split=split, device=device)
    if plot:
        found.plot(plot)
    emit(found.json_text() if as_json else found)


def score(
    data: Annotated[Path, option("--data", "DIR", "A dataset's folder, or a ladder's.")],
    predictions: Annotated[Path, option("--predictions", "FILE.npy|DIR", "One for each row; for a ladder, a folder.")],
    task: _OwnTask = None,
    split: Annotated[str, option("--split", "SPLIT", "train, validation or test.")] = "test",
    as_json: options.AsJson = False,
    plot: options.Plot = None,
    overwrite: options.Overwrite = False,
) -> None:
    """Score predictions that were made elsewhere, and show where they fail."""
    options.require_free_plot(plot, overwrite)

    from seqbench.data.predictions import score_predictions
    from seqbench.report.inspection import Inspection

    found = Inspection("", *score_predictions(data, split, predictions, task))
    if plot:
        found.plot(plot)
    emit(found.json_text() if as_json else found)
