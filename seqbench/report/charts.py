"""The figures of a report: one panel for each task, and one colour for each model."""

import math
import statistics
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from seqbench.report.figures import literal, log_axis, new_figure
from seqbench.report.summary import metric_name
from seqbench.runs.result import Result

_COLUMNS = 4
_MARKERS = "osD^v"


class Series(NamedTuple):
    """A finished run, the name of its model in the legend, and that model's place there."""

    result: Result
    label: str
    place: int

    @property
    def style(self) -> dict[str, Any]:
        return {"color": f"C{self.place % 10}", "marker": _MARKERS[self.place // 10 % len(_MARKERS)], "markersize": 4}


Draw = Callable[[Axes, list[Series]], None]


def _panels(runs: Sequence[Series], draw: Draw, x_label: str) -> Figure | None:
    tasks = list(dict.fromkeys(run.result.task.label for run in runs))
    if not tasks:
        return None
    columns, rows = min(_COLUMNS, len(tasks)), math.ceil(len(tasks) / _COLUMNS)
    figure = new_figure(max(5.5, 2.7 * columns), 2.1 * rows + 0.9)
    for place, task in enumerate(tasks):
        axes, own = figure.add_subplot(rows, columns, place + 1), [run for run in runs if run.result.task.label == task]
        axes.set_title(literal(task), fontsize=10)
        axes.set_ylabel(metric_name(own[0].result.metric), fontsize=8)
        axes.set_xlabel(x_label, fontsize=8)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        draw(axes, own)
    models = {run.label: Line2D([], [], linestyle="", **run.style) for run in runs}
    labels = [literal(label) for label in models]
    figure.legend(
        models.values(), labels, loc="outside upper center", ncols=min(len(models), 2 * columns), frameon=False
    )
    return figure


def _score_axis(axes: Axes, runs: list[Series]) -> None:
    for floor in {run.result.metrics["floor"] for run in runs}:
        axes.axhline(floor, color="gray", linestyle="--", linewidth=0.8)
    axes.set_ylim(max(-1.0, min(0.0, *(run.result.score or 0 for run in runs))) - 0.05, 1.05)


def _scores(axes: Axes, runs: list[Series]) -> None:
    for place, label in enumerate(dict.fromkeys(run.label for run in runs)):
        own = [run for run in runs if run.label == label]
        scores = [run.result.score or 0.0 for run in own]
        axes.bar(place, statistics.fmean(scores), color=own[0].style["color"], alpha=0.35)
        axes.plot([place] * len(scores), scores, linestyle="", **own[0].style)
    axes.set_xticks([])
    _score_axis(axes, runs)


def _curves(axes: Axes, runs: list[Series]) -> None:
    for run in runs:
        axes.plot(
            *zip(*((p.step, p.validation) for p in run.result.curves), strict=True),
            linewidth=1,
            color=run.style["color"],
        )
    _score_axis(axes, runs)


def _ess_curves(axes: Axes, runs: list[Series]) -> None:
    for run in runs:
        points = [point for point in run.result.curves if point.ess is not None]
        axes.plot([p.step for p in points], [p.ess or 0.0 for p in points], linewidth=1, color=run.style["color"])
    axes.set_ylabel("ESS")
    axes.set_ylim(bottom=0)


def _against(runs: Sequence[Series], field: str, x_label: str) -> Figure | None:
    def draw(axes: Axes, own: list[Series]) -> None:
        for run in own:
            axes.plot(getattr(run.result.memory, field), run.result.score or 0.0, linestyle="", **run.style)
        _score_axis(axes, own)
        log_axis(axes)

    return _panels([run for run in runs if getattr(run.result.memory, field)], draw, x_label)


def _speeds(axes: Axes, runs: list[Series]) -> None:
    for run in runs:
        if speed := run.result.throughput:
            points = sorted((at.length, at.train_tokens_per_s) for at in (speed, *speed.by_length))
            axes.plot(*zip(*points, strict=True), **run.style)
    axes.set(ylabel="train tokens/s", ylim=(0, None))
    log_axis(axes)


def charts(labelled: Sequence[tuple[Result, str]]) -> Iterator[tuple[str, str, Figure]]:
    """The title, the caption and the figure of each chart that has something to show."""
    labels = list(dict.fromkeys(label for _, label in labelled))
    runs = [Series(result, label, labels.index(label)) for result, label in labelled if result.status == "ok"]
    stateful = [run for run in runs if any(point.ess for point in run.result.curves)]
    timed = [run for run in runs if (speed := run.result.throughput) and speed.by_length and speed.alone]
    for title, caption, figure in (
        (
            "Scores against floors",
            "A dot is a run's test score, a bar their mean, and the dashed line the floor.",
            _panels(runs, _scores, ""),
        ),
        ("Learning curves", "The validation score of each run.", _panels(runs, _curves, "step")),
        ("Score against state size", "TSS summed over channels and layers.", _against(runs, "total_tss", "total TSS")),
        (
            "Score against task-adjusted ESS",
            "Average ESS over the number of things that the task asks to be remembered.",
            _against(runs, "task_adjusted_ess", "ESS / demand"),
        ),
        (
            "ESS through training",
            "From a few samples and positions at each validation.",
            _panels(stateful, _ess_curves, "step"),
        ),
        ("Speed by length", "With about the same number of tokens in each batch.", _panels(timed, _speeds, "length")),
    ):
        if figure:
            yield title, caption, figure
