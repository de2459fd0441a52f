"""The one drawing of points, at a size and in a style for a paper: a panel for each task, a line for each series."""

import math
import textwrap
import warnings
from collections.abc import Container, Iterable, Sequence
from pathlib import Path
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter, LogLocator

from seqbench.core.errors import BadInput
from seqbench.core.files import write_text
from seqbench.records.flat import columns
from seqbench.report.figures import literal, log_axis, new_figure, save_figure
from seqbench.report.points import KINDS, Point, gaps, undominated
from seqbench.report.table import Score, grouped
from seqbench.report.tables import Table, number

Style = dict[str, Any]

_PAGE_INCHES, _COLUMN_INCHES = 6.75, 3.4
# Okabe and Ito's colours. Their count, the markers' and the dashes' share no factor, so neighbours differ in all three.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7")
_MARKERS, _DASHES = "osD^vPX<>*p", ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_MOST_MARKERS = 100
_FAINT: Style = {"color": "#d4d4d4", "linewidth": 0.6, "marker": "", "zorder": 1}
_CROSS: Style = {"marker": "x", "markersize": 7, "markeredgewidth": 1.4, "linestyle": "", "zorder": 4, "clip_on": False}
_TYPE: Any = {"font.size": 8, "axes.titlesize": 8, "xtick.labelsize": 7, "ytick.labelsize": 7}


def _style(place: int) -> Style:
    """The first series is black, bolder and in front."""
    shape = {"marker": _MARKERS[place % 11], "linestyle": _DASHES[place % 5], "markersize": 3, "markeredgewidth": 0.7}
    if place == 0:
        return shape | {"color": "black", "linewidth": 1.5, "zorder": 3}
    return shape | {"color": _COLOURS[(place - 1) % 6], "linewidth": 0.9, "zorder": 2}


def _series(axes: Axes, points: list[Point], style: Style, form: str) -> None:
    def plot(some: Iterable[Point], **changes: Any) -> None:
        if places := [each.at for each in some]:
            axes.plot(*zip(*places, strict=True), **style | changes)

    plot(undominated(points) if form == "frontier" else points, marker="")
    plot((each for each in points if each.failed), **_CROSS)
    if style is _FAINT or len(points) > _MOST_MARKERS:
        return
    plot((each for each in points if not each.note), linestyle="")
    plot((each for each in points if each.note), linestyle="", markerfacecolor="white")
    if ranges := [(*each.at, each.low, each.high) for each in points if each.low < each.high]:
        xs, _, lows, highs = zip(*ranges, strict=True)
        axes.vlines(xs, lows, highs, color=style["color"], linewidth=0.5, zorder=style["zorder"])


def _lines(axes: Axes, points: list[Point], styles: dict[str, Style], form: str) -> None:
    for name, own in grouped(sorted(points, key=lambda each: each.at), lambda each: each.series).items():
        _series(axes, own, styles.get(name, _FAINT), form)
    first, levels = points[0], sorted({each.at[0] for each in points})
    low, high = min(each.low for each in points), max(each.high for each in points)
    axes.set(xlabel=literal(number(first.x_name)), ylabel=first.y_name)
    if form != "curves":
        log_axis(axes)
    if form in ("lines", "differences") and len(levels) <= 8:
        ticks = levels[::2] if sum(len(f"{level:g}") for level in levels) > 14 else levels
        axes.set(xticks=ticks, xlim=(levels[0] / 1.2, levels[-1] * 1.2))
    if form == "frontier":
        axes.set_xlim(levels[0] / 1.5, levels[-1] * 1.5)
        axes.xaxis.set_major_locator(LogLocator(2, numticks=5))
    if form == "differences":
        axes.axhline(0, color="#999999", linewidth=0.6, zorder=0)
    elif first.y_name not in ("tokens/s", "ESS", "perplexity"):
        axes.set_ylim(max(-1, min(0, low)) - 0.03, 1.03)
    elif high > 30 * low > 0:
        axes.set_yscale("log")
    else:
        axes.set_ylim(0, 1.05 * high or 1)
    if first.y_name == "tokens/s":
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))


def _bars(axes: Axes, points: list[Point], series: list[str]) -> None:
    """A filled bar up to y, with the range of the seeds, and an outline up to x."""
    places, (xs, ys) = [series.index(each.series) for each in points], zip(*(each.at for each in points), strict=True)
    axes.barh(places, ys, color="#999999", height=0.7)
    axes.barh(places, xs, fill=False, linewidth=0.6, height=0.7)
    axes.hlines(places, [each.low for each in points], [each.high for each in points], color="black", linewidth=0.8)
    for place, each in zip(places, points, strict=True):
        if each.failed:
            axes.plot(each.y, place, color="black", **_CROSS)
    axes.set_yticks(range(len(series)), [literal(number(name)) for name in series])
    axes.set(xlabel="numbers a channel" if points[0].y_name == "ESS" else "", ylim=(len(series) - 0.5, -0.5))
    if points[0].y_name == "score" and max(xs) <= 1:  # A perplexity's floor is higher.
        axes.set_xlim(max(-1, min(0, *ys)), 1.02)


def _marker(shape: str, face: str) -> Line2D:
    return Line2D([], [], marker=shape, linestyle="", markersize=4, color="black", markerfacecolor=face)


def _legend(figure: Figure, points: list[Point], styles: dict[str, Style], form: str) -> None:
    entries = {literal(number(name)): Line2D([], [], **style) for name, style in styles.items()}
    if form == "bars":
        entries = {str(points[0].y_name): _marker("s", "#999999"), str(points[0].x_name): _marker("s", "white")}
    if any(each.series not in styles for each in points):
        entries["other baselines"] = Line2D([], [], **_FAINT)
    if any(each.note for each in points):
        entries["longer than in training"] = _marker("o", "white")
    if any(each.failed for each in points):
        entries["failed"] = Line2D([], [], color="black", **_CROSS)
    across = max(1, int(figure.get_figwidth() / (0.45 + 0.06 * max(map(len, entries)))))
    figure.set_figheight(figure.get_figheight() + 0.17 * math.ceil(len(entries) / across))
    labels = [f" {name}" for name in entries]  # matplotlib hides a label that starts with an underscore.
    place: Any = {"loc": "outside lower center", "handlelength": 2.6, "handletextpad": 0.2, "columnspacing": 1}
    figure.legend(entries.values(), labels, ncols=min(across, len(entries)), frameon=False, **place)


@matplotlib.rc_context(_TYPE)
def draw(
    points: list[Point], form: str, order: Iterable[str] = (), notes: Sequence[str] = (), faint: Container[str] = ()
) -> Figure | None:
    """None if there is no point to show. `order` lists models, and `faint` the series to draw in grey with no name.

    The title has the notes, and what is not shown. It is one column of a page wide if it has one panel.
    """
    if not (shown := [each for each in points if each.x is not None]):
        return None
    panels, places = grouped(shown, lambda each: each.panel), {model: place for place, model in enumerate(order)}
    series = dict.fromkeys(each.series for each in sorted(shown, key=lambda each: places.get(each.model, 0)))
    styles = {name: _style(place) for place, name in enumerate(name for name in series if name not in faint)}
    across = 2 if len(panels) == 4 else min(4, len(panels))
    down, height = math.ceil(len(panels) / across), 2.3 if across <= 2 else 1.6
    height = 0.7 + 0.15 * len(styles) if form == "bars" else height
    figure = new_figure(_COLUMN_INCHES if across == 1 else _PAGE_INCHES, down * height + 0.1, dpi=200)
    for place, (title, own) in enumerate(panels.items()):
        axes = figure.add_subplot(down, across, place + 1)
        if form == "bars":
            _bars(axes, own, list(styles))
        else:
            _lines(axes, own, styles, form)
        axes.set_title("\n".join(literal(number(line)) for line in title.split("\n")))
        axes.spines[["top", "right"]].set_visible(False)
        axes.tick_params(labelsize=7, labelleft=form != "bars" or place % across == 0)
        if place % across and len({each.y_name for each in shown}) == 1:
            axes.set_ylabel("")
    _legend(figure, shown, styles, form)
    width = int(17 * figure.get_figwidth())
    if lines := [line for note in (*notes, *gaps(points)) for line in textwrap.wrap(number(note), width)]:
        figure.suptitle(literal("\n".join(lines)), fontsize=7)
        figure.set_figheight(figure.get_figheight() + 0.12 * len(lines))
    return figure


def save_plot(scores: Sequence[Score], name: str, path: Path, order: Iterable[str], notes: Sequence[str]) -> None:
    kind = KINDS[name]
    points = list(dict.fromkeys(kind.points(scores)))
    if all(each.x is None for each in points):
        raise BadInput(" ".join([f"the {name} figure needs {kind.needs}, and these results have none.", *gaps(points)]))
    named = {each.model for each in points}
    if missing := [label for label in dict.fromkeys(score.model.label for score in scores) if label not in named]:
        warnings.warn(f"the {name} figure leaves out {missing}: it needs {kind.needs}", stacklevel=2)
    for sentence in gaps(points):
        warnings.warn(sentence, stacklevel=2)
    save_points(points, kind.form, path, order, notes)


def save_points(
    points: list[Point], form: str, path: Path, order: Iterable[str] = (), notes: Sequence[str] = ()
) -> None:
    """The figure, and its points as CSV."""
    figure = draw(points, form, order, notes)
    assert figure is not None
    with matplotlib.rc_context({"pdf.fonttype": 42, "savefig.dpi": 300}):  # Publishers refuse the default, Type 3.
        save_figure(figure, path)
    blank = dict.fromkeys(("y", "low", "high", "failed"))
    rows = [each._asdict() for each in points if each.x is not None]
    rows += [each._asdict() | blank for each in points if each.x is None]
    write_text(path.with_suffix(".csv"), Table.of(columns(rows)).csv() + "\n")
