"""A report as one HTML file that needs nothing else."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jinja2 import Environment, PackageLoader, StrictUndefined
from matplotlib.figure import Figure

from seqbench.records.verdict import mean
from seqbench.report.collect import Found, model_label
from seqbench.report.drawing import draw
from seqbench.report.figures import data_url, png
from seqbench.report.points import PAGE, absent, gaps
from seqbench.report.reading import of_found
from seqbench.report.results import speed_table, with_notes
from seqbench.report.table import Score, grouped, task_names
from seqbench.report.tables import Cell, Section, Table, number
from seqbench.report.verdict import picture


class Chart(NamedTuple):
    title: str
    figure: Figure | None
    gaps: list[str]


def charts(scores: Sequence[Score]) -> Iterator[Chart]:
    """Each kind of figure that some score calls for, with the scores that it does not show."""
    names = task_names(scores)
    for kind in PAGE:
        if points := list(kind.points(scores)):
            named = {each.model for each in points}
            lacking = (score for score in scores if score.model.label not in named)
            points += [absent(score, names[score.task.column], f"it needs {kind.needs}") for score in lacking]
            yield Chart(kind.title, draw([each for each in points if each.x is not None], kind.form), gaps(points))


def _breakdowns(scores: Sequence[Score]) -> Table:
    """The metrics other than the main one: each the mean over the seeds that finished."""
    rows: list[list[Cell]] = []
    names, notes = task_names(scores), []
    for score in sorted(scores, key=lambda score: names[score.task.column]):
        values = [
            (metric, part, value)
            for run in score.runs
            for metric, parts in run.metrics.items()
            if run.status == "ok" and metric not in (run.metric, "floor", "mse", "reach")
            for part, value in (parts.items() if isinstance(parts, dict) else [("", parts)])
        ]
        for metric, own in grouped(values, lambda each: each[0]).items():
            means = {part: mean(each[2] for each in same) for part, same in grouped(own, lambda each: each[1]).items()}
            text = "   ".join(f"{part}: {number(value)}".removeprefix(": ") for part, value in means.items())
            rows.append([names[score.task.column], metric, score.model.label, text])
            notes.append(score.failure or "")
    return with_notes(["task", "metric", "model", "value"], rows, notes)


def _with_rate(score: Score) -> Score:
    """Outside a suite every rate is shown, so the name must tell them apart."""
    if score.one_rate or score.task.suite:
        return score
    return score._replace(model=score.model._replace(options={**score.model.options, "train.lr": score.lr}))


def render_page(found: Found, sections: Sequence[Section]) -> str:
    scores, figures = [_with_rate(score) for score in of_found(found)], []
    for suite in found.suites:
        label = model_label(suite.verdict, found.verdicts)
        if figure := picture(suite, label):
            figures.append(Chart(f"{label} on {suite.verdict.suite}, among the baselines", figure, []))
    details = [Section("Breakdowns", _breakdowns(scores)), Section("Speed", speed_table(found.shown()))]
    pages = Environment(loader=PackageLoader(__package__, "."), autoescape=True, undefined=StrictUndefined)
    return pages.get_template("page.html.jinja").render(
        sections=sections,
        charts=[*figures, *charts(scores)],
        details=[section for section in details if section.table.rows],
        count=len(found.results),
        data_url=lambda figure: data_url(png(figure)),
    )
