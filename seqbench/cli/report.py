"""The commands that read results and models: tables, a comparison, a page, figures, and effective state-size."""

import json
import math
import warnings
from pathlib import Path
from typing import Annotated

import typer

from seqbench.cli.options import AsJson, Overwrite, OwnModel, Plot, option, require_free_plot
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
    plot: Plot = None,
    figure: Annotated[str | None, option("--figure", "KIND", "ladders, frontier, length, speed or ess.")] = None,
    out: Annotated[Path | None, option("--out", "FILE", "Write it here.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Tabulate and compare results, draw figures for a paper, or make one HTML page."""
    from seqbench.records.entry import holds_entries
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
    if boards:
        from seqbench.leaderboard.board import entries_under  # It loads torch, which takes longer than the rest.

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
    require_free_plot(plot, overwrite)
    if plot and out and out.resolve() in (plot.resolve(), plot.with_suffix(".csv").resolve()):
        raise BadInput(f"--plot writes {out} too: give --out another name")
    if out:
        refuse_to_replace(out, overwrite)


def ess(
    run: Annotated[Path | None, typer.Argument(metavar="RUN_DIR", help="A finished run.")] = None,
    operator: Annotated[Path | None, typer.Option("--operator", metavar="FILE.npy", help="A matrix T.")] = None,
    hf: Annotated[str | None, typer.Option("--hf", metavar="MODEL_ID", help="A pretrained language model.")] = None,
    text: Annotated[str | None, typer.Option("--text", help="What the language model reads.")] = None,
    model: OwnModel = None,
    channels: Annotated[int, typer.Option("--channels", min=1, help="With --operator: channels that T mixes.")] = 1,
    tolerance: Annotated[list[float] | None, typer.Option("--tolerance", help="Repeatable. [default: 0.001]")] = None,
    causal: Annotated[bool, typer.Option("--causal", help="Measure causal ESS.")] = False,
    budget: Annotated[float, typer.Option("--budget", help="Estimated seconds, past which it samples.")] = 120.0,
    as_json: AsJson = False,
    plot: Annotated[Path | None, typer.Option("--plot", metavar="FILE", help="Draw it in this file.")] = None,
    overwrite: Overwrite = False,
) -> None:
    """Measure the effective state-size of a run, a matrix or a pretrained language model."""
    if [run, operator, hf].count(None) != 2:
        raise BadInput("give exactly one of RUN_DIR, --operator FILE.npy and --hf MODEL_ID")
    if (hf is None) != (text is None) or (model and not run) or (channels > 1 and not operator):
        raise BadInput("--hf and --text go together; --model goes with RUN_DIR, and --channels with --operator")
    if not all(0 <= limit < math.inf for limit in tolerance or ()) or not budget > 0:
        raise BadInput("--tolerance must be a finite number that is at least 0, and --budget must be above 0")
    if plot:
        from seqbench.report.figures import check_picture_path, save_figure

        check_picture_path(plot, overwrite)

    from seqbench.report import ess_plots, ess_views

    request = ess_views.Request(tolerance or [], budget, causal)
    if run:
        view = ess_views.view_run(run, model, request, to_plot=bool(plot))
    elif operator:
        view = ess_views.view_operator(operator, channels, request)
    else:
        view = ess_views.view_text(str(hf), str(text), request)
    if plot:
        figure = ess_plots.plot_tokens(str(hf), view) if hf else ess_plots.plot_layers(view, causal)
        save_figure(figure, plot)
    emit(json.dumps(view.json(), allow_nan=False) if as_json else view.text())
