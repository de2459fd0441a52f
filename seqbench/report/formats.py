"""What `seqbench report` prints, in each of its formats."""

import json
from collections.abc import Iterator, Sequence
from itertools import zip_longest
from typing import Any

from seqbench.records.flat import columns
from seqbench.report import verdict
from seqbench.report.collect import NO_VERDICT, Found, is_unfinished, model_label
from seqbench.report.compare import Comparison
from seqbench.report.reading import of_verdict
from seqbench.report.results import run_table, seed_columns, several_places
from seqbench.report.table import Score
from seqbench.report.tables import Section, Table


def unfinished_notes(found: Found) -> Iterator[str]:
    """What a comparison leaves out."""
    for void in found.void:
        yield f"{model_label(void, found.void)} has no verdict on {void.suite}: {NO_VERDICT}."
    short = (run for run in found.loose if is_unfinished(run))
    if runs := [f"{run.model.name} on {run.label} (seed {run.seed}, lr {run.train['lr']:g})" for run in short]:
        yield f"Unfinished for lack of memory, and left out until you repeat the command: {'; '.join(runs)}."


def _sections(found: Found, scores: Sequence[Score]) -> Iterator[Section]:
    places = several_places(found.shown())
    more = [score for score in scores if score.model.folder and len(score.seeds) > 1]
    for suite in found.suites:
        yield from verdict.sections(suite, model_label(suite.verdict, found.verdicts), places, more)
    if found.void:
        rows = [[model_label(void, found.void), void.suite, NO_VERDICT] for void in found.void]
        yield Section("No verdict", Table(["model", "suite", "why"], rows))
    if found.loose:
        yield Section("Runs", run_table(found.loose, places))


def _csv_rows(found: Found, runs: bool) -> Iterator[dict[str, Any]]:
    """The columns of the tables, and then every figure. It has room for one table: of verdicts, or else of runs."""
    if runs or found.loose or not found.suites:
        for row, figures in zip(run_table(list(found.results.values())).records(), found.rows(), strict=True):
            yield row | {"chosen": None} | {name: value for name, value in figures.items() if name not in row}
        return
    for suite in found.suites:
        scores = of_verdict(suite, model_label(suite.verdict, found.verdicts))
        first = {"model": scores[0].model.name, "suite": suite.verdict.suite}
        for row, score in zip_longest(verdict.task_table(suite.verdict, scores).records(), scores):
            yield first | row | (seed_columns(score) | {"failed": score.failure} if score else {})


def _json(found: Found, comparison: Comparison) -> str:
    compared = {"reference": comparison.reference, "notes": list(comparison.notes()), "cells": comparison.records()}
    verdicts = [each.stored() for each in found.verdicts]
    runs = [result.model_dump(mode="json") for result in found.results.values()]
    whole = {"format": 1, "comparison": compared, "verdicts": verdicts, "runs": runs}
    return json.dumps(whole, indent=2, allow_nan=False)


def render(found: Found, comparison: Comparison, form: str, only_compare: bool, runs: bool) -> str:
    """With `runs`, a suite is shown run by run."""
    only_compare = only_compare and bool(comparison.rows)
    if form == "json":
        return _json(found, comparison)
    if form == "csv":
        return comparison.csv() if only_compare else Table.of(columns(list(_csv_rows(found, runs)))).csv()
    found = found._replace(suites=[], loose=list(found.results.values())) if runs else found
    if form == "latex":
        return run_table(found.loose).latex() if runs else comparison.latex()
    compared = [comparison.section()] if only_compare or (len(comparison.rows) > 1 and not runs) else []
    if form == "html":
        from seqbench.report.page import render_page

        return render_page(found, [*compared, *_sections(found, comparison.scores)])
    parts = compared if only_compare else [*_sections(found, comparison.scores), *compared]
    return "\n\n".join(part.markdown() if form == "markdown" else part.text() for part in parts)
