"""The command that reads results: tables, a comparison, a page and figures."""

import json
import warnings
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from seqbench.cli.options import Overwrite, option
from seqbench.cli.output import emit
from seqbench.core.errors import BadInput
from seqbench.core.files import refuse_to_replace, write_text
from seqbench.core.names import choose

if TYPE_CHECKING:
    from seqbench.report.collect import Found
    from seqbench.report.compare import Comparison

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
    from seqbench.leaderboard.compared import baseline_scores, entry_scores, holds_entries
    from seqbench.report.collect import Found, collect
    from seqbench.report.compare import Comparison
    from seqbench.report.results import unfinished_notes
    from seqbench.report.scores import BOARD, joined, scores_of

    form, entries = choose(form, _FORMATS, "format"), [path for path in folders if holds_entries(path)]
    compare = bool(compare or against is not None or reference or groups or entries)
    if runs and compare:
        raise BadInput("--runs lists runs, and a comparison has their means: ask for one of them")
    _check_outputs(out, plot, figure, overwrite)
    found = Found([], {}, []) if entries == folders else collect([path for path in folders if path not in entries])
    if untested := sum(r.status == "ok" and not r.tested_for_leaks for r in found.results.values()):
        warnings.warn(f"{untested} of the runs were never tested for leaks: repeat `eval` to do so", stacklevel=1)

    own = scores_of(found)
    for scores in entry_scores(entries):
        own = joined(own, scores, str(scores[0].suite))
    if not own and not found.results:
        raise BadInput(f"{folders[0]} holds no entries")
    scores = own if against is None or not own else joined(own, baseline_scores(against, own), BOARD)
    comparison = Comparison(scores, reference, groups, list(unfinished_notes(found)))
    if plot:
        from seqbench.report.paper import KINDS, save_plot, usual_kind

        kind = choose(figure, KINDS, "figure") if figure else usual_kind(own)
        if against and own and kind == "frontier":
            scores = joined(own, baseline_scores(against, own, at_all_sizes=True), BOARD)
        save_plot(scores, kind, plot, comparison.rows, [*comparison.left_out, *comparison.unlike()])
        typer.echo(f"drawn in {plot}, from {plot.with_suffix('.csv')}", err=True)

    text = _text(found, comparison, form, compare, runs)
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


def _text(found: "Found", comparison: "Comparison", form: str, only_compare: bool, runs: bool) -> str:
    from seqbench.leaderboard.baselines import ladder_baselines
    from seqbench.report.results import full_csv, run_table, sections

    only_compare = only_compare and bool(comparison.rows)
    if form == "json":
        compared = {"reference": comparison.reference, "notes": [*comparison.notes()], "cells": comparison.records()}
        stored = {"verdicts": [verdict.stored() for verdict in found.verdicts]}
        stored |= {"runs": [result.model_dump(mode="json") for result in found.results.values()]}
        return json.dumps({"format": 1, "comparison": compared} | stored, indent=2, allow_nan=False)
    if form == "csv":
        return comparison.csv() if only_compare else full_csv(found, runs)
    found = found.as_runs() if runs else found
    if form == "latex":
        return run_table(found.loose).latex() if runs else comparison.latex()
    compared_part = [comparison.section()] if only_compare or (len(comparison.rows) > 1 and not runs) else []
    if form == "html":
        from seqbench.report.page import render_page

        return render_page(found, ladder_baselines, compared_part)
    parts = [*(() if only_compare else sections(found, ladder_baselines)), *compared_part]
    return "\n\n".join(part.markdown() if form == "markdown" else part.text() for part in parts)
