"""The command that reads results: tables, a comparison, a page and figures."""

import warnings
from pathlib import Path
from typing import Annotated

import typer

from seqbench.cli.options import Overwrite, option
from seqbench.cli.output import emit
from seqbench.core.errors import BadInput
from seqbench.core.files import refuse_to_replace, write_text
from seqbench.core.names import choose

_FORMATS = ("table", "csv", "markdown", "html", "latex", "json")


def report(
    folders: Annotated[list[Path], typer.Argument(metavar="DIR...", help="Runs, sweeps, suites or board entries.")],
    form: Annotated[str, option("--format", "FORMAT", f"One of {', '.join(_FORMATS)}.")] = "table",
    runs: Annotated[bool, typer.Option("--runs", help="List a suite's every run, not its verdict.")] = False,
    compare: Annotated[bool, typer.Option("--compare", help="Only the table of models by tasks.")] = False,
    against: Annotated[str | None, option("--against", "NAME,NAME", "Add these baselines, or all.")] = None,
    reference: Annotated[str | None, option("--reference", "ROW", "The row that marks refer to.")] = None,
    groups: Annotated[bool, typer.Option("--groups", help="A column for each ability, not each task.")] = False,
    plot: Annotated[Path | None, option("--plot", "FILE.pdf|svg|png", "Draw a figure, with its data.")] = None,
    figure: Annotated[str | None, option("--figure", "KIND", "ladders, frontier, length, speed or ess.")] = None,
    out: Annotated[Path | None, option("--out", "FILE", "Write it here.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Tabulate and compare results, draw figures for a paper, or make one HTML page."""
    from seqbench.leaderboard.board import entries_under, holds_entries
    from seqbench.report import baselines, reading
    from seqbench.report.collect import Found, collect
    from seqbench.report.compare import Comparison
    from seqbench.report.formats import render, unfinished_notes

    form, boards = choose(form, _FORMATS, "format"), [path for path in folders if holds_entries(path)]
    compare = bool(compare or against is not None or reference or groups or boards)
    if runs and compare:
        raise BadInput("--runs lists runs, and a comparison has their means: ask for one of them")
    _check_outputs(out, plot, figure, overwrite)
    found = Found([], {}, []) if boards == folders else collect([path for path in folders if path not in boards])
    if untested := sum(run.status == "ok" and not run.tested_for_leaks for run in found.results.values()):
        warnings.warn(f"{untested} of the runs were never tested for leaks: repeat `eval` to do so", stacklevel=1)
    own = [score for score in reading.of_found(found) if score.chosen]
    for entry in entries_under(boards):
        own = reading.joined(own, list(reading.of_entry(entry).values()), entry.submission.suite)
    if not own and not found.results:
        raise BadInput(f"{folders[0]} holds no entries")
    comparison = Comparison(baselines.beside(own, against), reference, groups, list(unfinished_notes(found)))
    if plot:
        from seqbench.report.drawing import save_plot
        from seqbench.report.points import KINDS, usual_kind

        kind = choose(figure, KINDS, "figure") if figure else usual_kind(own)
        scores = baselines.beside(own, against, at_all_sizes=kind == "frontier")
        save_plot(scores, kind, plot, comparison.rows, [*comparison.left_out, *comparison.unlike()])
        typer.echo(f"drawn in {plot}, from {plot.with_suffix('.csv')}", err=True)
    text = render(found, comparison, form, compare, runs)
    if out:
        write_text(out, text + "\n")
    emit(out or text)


def _check_outputs(out: Path | None, plot: Path | None, figure: str | None, overwrite: bool) -> None:
    if figure and not plot:
        raise BadInput(f"--figure needs a file to draw in, as in --plot {figure}.pdf")
    if plot:
        from seqbench.report.figures import check_picture_path

        check_picture_path(plot, overwrite)
        refuse_to_replace(plot.with_suffix(".csv"), overwrite)
        if out and out.resolve() in (plot.resolve(), plot.with_suffix(".csv").resolve()):
            raise BadInput(f"--plot writes {out} too: give --out another name")
    if out:
        refuse_to_replace(out, overwrite)
