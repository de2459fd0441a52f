"""The figures of a report: one panel for each task, and one colour for each model."""

import math
import statistics
import textwrap
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from seqbench.core.names import counted
from seqbench.records.result import NEVER_MEASURED, Memory, Result
from seqbench.report.collect import grouped, is_unfinished, run_failure
from seqbench.report.figures import CROSS, literal, log_axis, new_figure
from seqbench.report.summary import metric_name
from seqbench.report.tables import NOT_PLACED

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

    @property
    def dot(self) -> dict[str, Any]:
        return self.style | (CROSS if run_failure(self.result) else {"linestyle": ""})

    @property
    def score(self) -> float:
        """A failed run counts as the floor."""
        return self.result.metrics["floor"] if self.result.score is None else self.result.score


Draw = Callable[[Axes, list[Series]], None]


def _panels(runs: Sequence[Series], kind: "Kind") -> Figure | None:
    if not (panels := grouped(runs, lambda run: kind.panel(run.result))):
        return None
    columns, rows = min(_COLUMNS, len(panels)), math.ceil(len(panels) / _COLUMNS)
    figure = new_figure(max(5.5, 2.7 * columns), 2.1 * rows + 0.9)
    for place, (title, own) in enumerate(panels.items()):
        axes = figure.add_subplot(rows, columns, place + 1)
        axes.set_title(literal(title), fontsize=8 if "\n" in title else 10)
        axes.set_ylabel(metric_name(own[0].result.metric), fontsize=8)
        axes.set_xlabel(kind.x_label, fontsize=8)
        axes.tick_params(labelsize=8)
        axes.spines[["top", "right"]].set_visible(False)
        kind.draw(axes, own)
    models = {run.label: Line2D([], [], linestyle="", **run.style) for run in runs}
    if any(line.get_marker() == CROSS["marker"] for axes in figure.axes for line in axes.lines):
        models["failed"] = Line2D([], [], color="black", **CROSS)
    labels = [literal(label) for label in models]
    figure.legend(
        models.values(), labels, loc="outside upper center", ncols=min(len(models), 2 * columns), frameon=False
    )
    return figure


def _score_axis(axes: Axes, runs: list[Series]) -> None:
    for floor in {run.result.metrics["floor"] for run in runs}:
        axes.axhline(floor, color="gray", linestyle="--", linewidth=0.8)
    if runs[0].result.metric == "perplexity":
        axes.set_yscale("log")
        return
    axes.set_ylim(max(-1.0, min(0.0, *(run.score for run in runs))) - 0.05, 1.05)


def _scores(axes: Axes, runs: list[Series]) -> None:
    for place, label in enumerate(dict.fromkeys(run.label for run in runs)):
        own = [run for run in runs if run.label == label]
        axes.bar(place, statistics.fmean(run.score for run in own), color=own[0].style["color"], alpha=0.35)
        for run in own:
            axes.plot(place, run.score, **run.dot)
    axes.set_xticks([])
    _score_axis(axes, runs)


def _rungs(axes: Axes, runs: list[Series]) -> None:
    for run in runs:
        levels = [rung.level for rung in run.result.ladder.tested] if run.result.ladder else []
        scores = {rung.level: rung.score for rung in run.result.rungs if rung.score is not None}
        axes.plot(levels, [scores.get(level, 0.0) for level in levels], linewidth=1, **run.style)
        for level in (level for level in levels if level not in scores):
            axes.plot(level, 0.0, **run.style | CROSS)
    ladder = runs[0].result.ladder
    axes.set(xlabel=literal(ladder.unit) if ladder else "", ylim=(-0.05, 1.05))
    axes.set_ylabel(metric_name(runs[0].result.task_metric))
    log_axis(axes)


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


def _against(value: Callable[[Memory], float | None]) -> Draw:
    def draw(axes: Axes, runs: list[Series]) -> None:
        for run in runs:
            axes.plot(value(run.result.memory) or 0, run.score, **run.dot)
        _score_axis(axes, runs)
        log_axis(axes)

    return draw


def _speeds(figure: str) -> Draw:
    def draw(axes: Axes, runs: list[Series]) -> None:
        for run in runs:
            if speed := run.result.throughput:
                points = [(at.length, getattr(at, figure)) for at in (speed, *speed.by_length) if getattr(at, figure)]
                axes.plot(*zip(*sorted(points), strict=True), **run.style)
        axes.set(ylabel="tokens/s", ylim=(0, None))
        log_axis(axes)

    return draw


def _lacks(value: float | None, reason: str | None) -> str | None:
    return None if value else "it is 0, which a logarithmic axis lacks" if value == 0 else reason or NEVER_MEASURED


def _lacks_bytes(result: Result) -> str | None:
    whole = result.memory.model_state
    return (NOT_PLACED if whole.lower_bound else _lacks(whole.bytes, whole.reason)) if whole else NEVER_MEASURED


def _lacks_adjusted(result: Result) -> str | None:
    return _lacks(result.memory.task_adjusted_ess, result.memory.reason or "the task states no demand")


def _lacks_curve(result: Result) -> str | None:
    values = [point.ess for point in result.curves if point.ess is not None]
    return None if values else result.memory.reason or "it has no ESS from its training"


def _lacks_speeds(result: Result) -> str | None:
    if not (speed := result.throughput):
        return "it was not timed, and a suite times one seed of each task"
    return (
        "it was timed beside other work" if not speed.alone else None if speed.by_length else "it has one length only"
    )


def _lacks_decoding(result: Result) -> str | None:
    speed = result.throughput
    return _lacks_speeds(result) or (speed and _lacks(speed.decode_tokens_per_s, speed.decode_reason)) or None


def _has_lengths(result: Result) -> bool:
    return bool(result.throughput and result.throughput.by_length)


def _task_and_place(result: Result) -> str:
    return f"{result.label}\n{textwrap.fill(result.throughput.place, 36)}" if result.throughput else result.label


class Kind(NamedTuple):
    title: str
    caption: str
    draw: Draw
    x_label: str
    lacks: Callable[[Result], str | None] = lambda _: None
    """Why a run that has a score cannot be shown."""
    needs: Callable[[Result], object] = lambda _: True
    """The chart is left out of a page if this is false for every run."""
    panel: Callable[[Result], str] = lambda result: result.label
    has_failed: bool = False
    """Whether it shows the runs that failed as a whole."""


_KINDS = (
    Kind(
        "Scores against floors",
        "A dot is a run's test score, a bar their mean, and the dashed line the floor.",
        _scores,
        "",
        has_failed=True,
    ),
    Kind(
        "Ladders",
        "Each run's test score on every rung.",
        _rungs,
        "",
        lambda result: None if result.ladder else "it is on no ladder",
        lambda result: result.ladder,
        has_failed=True,
    ),
    Kind("Learning curves", "The validation score of each run.", _curves, "step"),
    Kind(
        "Score against state size",
        "All that the whole model carries at the end of a row, in float32, with attention's keys and values in full.",
        _against(lambda memory: memory.model_bytes),
        "state, bytes",
        _lacks_bytes,
    ),
    Kind(
        "Score against TSS",
        "The operators' state alone, summed over channels and layers.",
        _against(lambda memory: memory.total_tss),
        "total TSS",
        lambda result: _lacks(result.memory.total_tss, result.memory.reason),
    ),
    Kind(
        "Score against task-adjusted ESS",
        "Average ESS over the number of things that the task asks to be remembered.",
        _against(lambda memory: memory.task_adjusted_ess),
        "ESS / demand",
        _lacks_adjusted,
    ),
    Kind(
        "ESS through training",
        "From a few samples and positions at each validation.",
        _ess_curves,
        "step",
        _lacks_curve,
    ),
    Kind(
        "Speed by length",
        "Of training, with about the same number of tokens in each batch.",
        _speeds("train_tokens_per_s"),
        "length",
        _lacks_speeds,
        _has_lengths,
        _task_and_place,
    ),
    Kind(
        "Decoding by context length",
        "One position at a time, with the same rows at each length.",
        _speeds("decode_tokens_per_s"),
        "context",
        _lacks_decoding,
        _has_lengths,
        _task_and_place,
    ),
)


class Chart(NamedTuple):
    title: str
    caption: str
    figure: Figure | None
    missing: list[str]
    """The runs that it does not show, and why."""


def charts(labelled: Sequence[tuple[Result, str]]) -> Iterator[Chart]:
    labels = list(dict.fromkeys(label for _, label in labelled))
    runs = [Series(result, label, labels.index(label)) for result, label in labelled]
    for kind in (kind for kind in _KINDS if any(kind.needs(run.result) for run in runs)):
        shown, tasks_by_reason = [], defaultdict[tuple[str, str], list[str]](list)
        for run in runs:
            status = run.result.status
            can_show = status == "ok" or (kind.has_failed and not is_unfinished(run.result))
            if reason := kind.lacks(run.result) if can_show else f"it ended as {status}":
                tasks_by_reason[run.label, reason].append(run.result.label)
            else:
                shown.append(run)
        missing = [
            f"{label}, {counted(len(tasks), 'run')} on {', '.join(dict.fromkeys(tasks))}: {reason}"
            for (label, reason), tasks in tasks_by_reason.items()
        ]
        yield Chart(kind.title, kind.caption, _panels(shown, kind), missing)
