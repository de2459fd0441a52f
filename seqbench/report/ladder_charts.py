"""The figures of a suite of ladders: a layer in front, and the baselines behind it."""

import math
import statistics
import textwrap
from collections.abc import Iterator, Mapping
from itertools import pairwise
from typing import Any

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D

from seqbench.records.ladder import SOLVED
from seqbench.records.result import Result
from seqbench.records.verdict import LadderVerdict, Verdict
from seqbench.report.abilities import ladders_of, layer_of, other_depth
from seqbench.report.comparison import CONTROL, HEADLINE, Climbs, Layer
from seqbench.report.figures import CROSS, literal, log_axis, new_figure
from seqbench.report.tables import NOT_PLACED
from seqbench.runner.suites import is_frontier

_COLUMNS = 4
_COLOURS = ("#0072b2", "#009e73", "#e69f00", "#cc79a7", "#56b4e9")  # Okabe and Ito's, which most people tell apart.
_OWN: dict[str, Any] = {"color": "black", "linewidth": 2, "marker": "o", "markersize": 4, "zorder": 3}


def _styles(baselines: Mapping[str, Layer]) -> Iterator[tuple[str, str, dict[str, Any]]]:
    """Each baseline, its name in the legend, and its line. The headline ones and the best others have colours."""
    others = sorted(
        set(baselines) - {*HEADLINE, CONTROL}, key=lambda n: (-sum(c.mean for c in baselines[n].values()), n)
    )
    for place, name in enumerate([*HEADLINE, *others]):
        if name in baselines and place < len(_COLOURS):
            yield name, name, {"color": _COLOURS[place], "linewidth": 1.2, "zorder": 2}
        elif name in baselines:
            yield name, "other baselines", {"color": "#ccc", "linewidth": 0.8, "zorder": 1}
    if CONTROL in baselines:
        yield CONTROL, "no mixing", {"color": "#888", "linewidth": 1, "linestyle": ":", "zorder": 1}


def _legend(figure: Figure, label: str, baselines: Mapping[str, Layer], columns: int) -> None:
    entries = {shown: style for _, shown, style in _styles(baselines)}
    own = f"{label} (this run)" if label in entries else label
    lines = [Line2D([], [], **style) for style in (_OWN, *entries.values())]
    names = [literal(name) for name in (own, *entries)]
    if any(line.get_marker() == CROSS["marker"] for axes in figure.axes for line in axes.lines):
        lines, names = [*lines, Line2D([], [], color="black", **CROSS)], [*names, "failed, and counts as 0"]
    figure.legend(lines, names, loc="outside lower center", ncols=min(len(lines), columns), frameon=False)


def _line(axes: Axes, levels: list[float], climbs: Climbs, style: dict[str, Any], band: bool = False) -> None:
    seeds = climbs.by_rung(len(levels))
    means = [statistics.fmean(found) for found in seeds]
    axes.plot(levels, means, **style)
    for level, score, failed in zip(levels, means, climbs.failed(len(levels)), strict=True):
        if failed:
            axes.plot(level, score, color=style["color"], clip_on=False, **CROSS)
    if band:
        axes.fill_between(levels, [*map(min, seeds)], [*map(max, seeds)], color="black", alpha=0.15, linewidth=0)


def _panel(axes: Axes, key: str, ladder: LadderVerdict, own: Climbs, baselines: Mapping[str, Layer]) -> None:
    levels = ladder.levels
    for name, _, style in _styles(baselines):
        _line(axes, levels, baselines[name][key], style)
    _line(axes, levels, own, _OWN, band=True)
    axes.set(xscale="log", xlim=(levels[0] / 1.2, levels[-1] * 1.2), ylim=(-0.03, 1.03), xlabel=literal(ladder.unit))
    edges = [levels[0] / 1.2, *(math.sqrt(a * b) for a, b in pairwise(levels)), levels[-1] * 1.2]
    for place in (place for place, trained in enumerate(ladder.trained) if not trained):
        axes.axvspan(edges[place], edges[place + 1], color="#f0f0f0", linewidth=0, zorder=0)
    axes.axhline(SOLVED, color="#bbb", linewidth=0.6, linestyle="--", zorder=0)
    axes.set_xticks(levels, [f"{level:g}" for level in levels])
    axes.minorticks_off()
    axes.tick_params(labelsize=8)
    axes.spines[["top", "right"]].set_visible(False)


def ladders_figure(verdict: Verdict, label: str, baselines: Mapping[str, Layer], unlike: str = "") -> Figure:
    layer, ladders = layer_of(verdict), ladders_of(verdict)
    columns, rows = min(_COLUMNS, len(ladders)), math.ceil(len(ladders) / _COLUMNS)
    figure, seeds = new_figure(max(7.5, 3.0 * columns), 2.3 * rows + 1.2), len(verdict.tasks[0].scores)
    about = "one seed" if seeds == 1 else f"the mean and range of {seeds} seeds"
    figure.suptitle(
        literal(f"{label} on {verdict.suite}: {about}. Shaded rungs are untrained.\n{unlike}".strip()), fontsize=11
    )
    for place, task in enumerate(verdict.tasks):
        axes = figure.add_subplot(rows, columns, place + 1)
        axes.set_title(literal(task.task if task.task == task.group else f"{task.group}: {task.task}"), fontsize=10)
        axes.set_ylabel("" if place % columns else "accuracy or R²")
        _panel(axes, task.task, ladders[task.task], layer[task.task], baselines)
    _legend(figure, label, baselines, max(4, 2 * columns))
    return figure


def frontier_figure(verdict: Verdict, label: str, baselines: Mapping[str, Layer], unlike: str = "") -> Figure:
    """Area against state, with a point for each ladder of the suite."""
    figure, ladders, notes = new_figure(7.5, 5), ladders_of(verdict), ["A bar is the range of the seeds."]
    axes = figure.add_subplot()
    layers = [(name, baselines[name], style | {"marker": "."}) for name, _, style in _styles(baselines)]
    for name, layer, style in (*layers, (label, layer_of(verdict), _OWN)):
        bounded = [key for key in ladders if layer[key].size.lower_bound]
        points = {key: state for key in ladders if (state := layer[key].size.state) and key not in bounded}
        if bounded:
            notes.append(f"Not placed: {name} on {', '.join(bounded)}, as {NOT_PLACED}.")
        if missing := [key for key in ladders if key not in (*points, *bounded)]:
            failed = ", where it failed" if all(set(layer[key].areas) == {None} for key in missing) else ""
            notes.append(f"Not shown where it has no state size: {name} on {', '.join(missing)}{failed}.")
        axes.plot(list(points.values()), [layer[key].mean for key in points], **style)
        for key, state in points.items():
            climbs = layer[key]
            axes.vlines(state, min(climbs.counted), max(climbs.counted), color=style["color"], linewidth=0.8)
            if any(climbs.failed(len(ladders[key].levels))):
                axes.plot(state, climbs.mean, color=style["color"], **CROSS)
    log_axis(axes)
    axes.set(xlabel="the whole model's state on the top rung, in numbers", ylabel="area", ylim=(-0.03, 1.03))
    axes.spines[["top", "right"]].set_visible(False)
    figure.suptitle(literal(f"{label} on {verdict.suite}\n{unlike}".strip()), fontsize=11)
    axes.set_title(literal("\n".join(textwrap.fill(note, 100) for note in notes)), fontsize=9)
    _legend(figure, label, baselines, 4)
    return figure


def verdict_figure(
    verdict: Verdict, results: Mapping[str, Result], label: str, baselines: Mapping[str, Layer]
) -> Figure:
    draw = frontier_figure if is_frontier(verdict.suite) else ladders_figure
    return draw(verdict, label, baselines, other_depth(verdict, results))
