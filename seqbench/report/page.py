"""A report as one HTML file that needs nothing else."""

import base64
import io
from collections.abc import Callable, Sequence
from pathlib import Path

from jinja2 import Environment, StrictUndefined
from matplotlib.figure import Figure

from seqbench.report.charts import Chart, charts
from seqbench.report.collect import Found, varying_keys
from seqbench.report.comparison import Baselines
from seqbench.report.ladder_charts import verdict_figure
from seqbench.report.results import Section, breakdown_table, model_label, run_label, sections, speed_table
from seqbench.report.tables import number


def data_url(figure: Figure) -> str:
    picture = io.BytesIO()
    figure.savefig(picture, format="png", dpi=150, metadata={"Software": None})
    return "data:image/png;base64," + base64.b64encode(picture.getvalue()).decode()


def render_page(found: Found, baselines: Callable[[str], Baselines], first: Sequence[Section] = ()) -> str:
    shown = found.shown()
    keys = [key for key in varying_keys(found.loose) if not key.startswith(("task.", "train."))]
    labels, figures = {id(run): run_label(run, keys) for run in found.loose}, []
    for verdict, runs in found.suites:
        label = model_label(verdict, found.verdicts)
        labels |= {id(run): label for run in runs.values()}
        if verdict.tasks[0].ladder:
            figure = verdict_figure(verdict, runs, label, baselines(verdict.suite).rivals)
            figures.append(Chart(f"{label} on {verdict.suite}", "Test scores, with the baselines behind.", figure, []))
    figures += charts([(run, labels.get(id(run), run.model.name)) for run in shown])
    template = Path(__file__).with_suffix(".html.jinja").read_text(encoding="utf-8")
    return (
        Environment(autoescape=True, undefined=StrictUndefined, trim_blocks=True, lstrip_blocks=True)
        .from_string(template)
        .render(
            scores=[*first, *sections(found, baselines)],
            charts=figures,
            data_url=data_url,
            details=[("Breakdowns", breakdown_table(shown)), ("Speed", speed_table(shown))],
            count=len(found.results),
            number=number,
        )
    )
