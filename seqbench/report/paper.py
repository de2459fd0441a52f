"""Figures for a paper. Each is drawn from a table of points, which is saved beside it."""

import math
import statistics
import textwrap
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import EngFormatter

from seqbench.core.errors import BadInput
from seqbench.core.files import write_text
from seqbench.records.flat import columns
from seqbench.report.collect import grouped
from seqbench.report.figures import CROSS, literal, log_axis, new_figure, save_figure
from seqbench.report.scores import Score, task_names
from seqbench.report.summary import metric_name
from seqbench.report.tables import NOT_PLACED, Table, number
from seqbench.runner.suites import is_frontier

_PAGE_INCHES, _COLUMN_INCHES, _FLOAT32_BYTES = 6.75, 3.4, 4
# Okabe and Ito's colours. Their count, the markers' and the dashes' share no factor, so neighbours differ in all three.
_COLOURS = ("#0072b2", "#e69f00", "#009e73", "#d55e00", "#56b4e9", "#cc79a7")
_MARKERS, _DASHES = "osD^vPX<>*p", ("-", "--", "-.", ":", (0, (5, 1, 1, 1, 1, 1)))
_STYLE: Any = {
    "font.size": 8,
    "axes.titlesize": 8,
    "xtick.labelsize": 7,
    "ytick.labelsize": 7,
    "axes.spines.top": False,
    "axes.spines.right": False,
    "pdf.fonttype": 42,  # Publishers refuse the default, Type 3.
    "savefig.dpi": 300,
}


class Point(NamedTuple):
    panel: str
    series: str
    x_name: str
    x: float
    y_name: str
    y: float
    low: float
    high: float
    """Over the seeds."""
    note: str = ""
    """Why its marker is open."""
    model: str = ""
    failed: bool = False
    """Whether a failure of the layer's own counts in it."""


class Absent(NamedTuple):
    """What has no point, and why."""

    panel: str
    series: str
    model: str
    note: str


def _point(panel: str, series: str, x: tuple[str, float], y_name: str, seeds: Sequence[float], **more: Any) -> Point:
    return Point(panel, series, x[0], x[1], y_name, statistics.fmean(seeds), min(seeds), max(seeds), **more)


def _ladders(scores: Sequence[Score]) -> Iterator[Point]:
    names = task_names(scores)
    for s in scores:
        for level, trained, seeds, failed in s.rungs():
            x, note = (s.ladder.unit if s.ladder else "", level), "" if trained else "untrained"
            yield _point(
                names[s.column], s.model, x, "accuracy or R²", seeds, note=note, model=s.model, failed=failed > 0
            )


def _size_keys(scores: Sequence[Score]) -> set[str]:
    """The options that change the state when all else is equal. The others name a family."""
    found = set()
    for key in {key for score in scores for key in score.options}:
        states = {(s.column, s.label(k for k in s.options if k != key), s.size.state) for s in scores}
        if key.startswith("model.") and len({each[:2] for each in states}) < len(states):
            found.add(key)
    return found


def _frontier(scores: Sequence[Score]) -> Iterator[Point | Absent]:
    """Score against state, for the tasks on which some model has several sizes, or for all if there is none."""
    sizes = _size_keys(scores)
    merged = [
        s._replace(column=s.column._replace(variant=""), task=s.task.rpartition("-")[0]) if s.column.variant else s
        for s in scores
    ]
    names, counts = task_names(merged), Counter((s.name, s.column) for s in merged)
    swept = {column for (_, column), count in counts.items() if count > 1} or set(names)
    for s in (s for s in merged if s.column in swept):
        panel, family = names[s.column], s.label(key for key in s.options if key not in sizes)
        if s.size.lower_bound:
            yield Absent(panel, family, s.model, f"not placed, as {NOT_PLACED}")
        elif s.size.state:
            x = "state, bytes", _FLOAT32_BYTES * s.size.state
            yield _point(panel, family, x, metric_name(s.metric), s.counted, model=s.model, failed=bool(s.failure))
        elif s.failure:
            yield Absent(panel, family, s.model, "it failed, and has no state size")


def _by_length(scores: Sequence[Score]) -> Iterator[Point | Absent]:
    names = task_names(scores)
    for s in scores:
        for place, (length, seeds) in enumerate(s.by_length.items()):
            if seeds.count(None) > s.seeds.count(None):
                yield Absent(names[s.column], s.model, s.model, f"no score at length {length}")
            else:
                counted = [s.floor if seed is None else seed for seed in seeds]
                more = {"note": "" if place == len(s.by_length) - 1 else "untrained", "failed": None in seeds}
                yield _point(
                    names[s.column], s.model, ("length", length), metric_name(s.metric), counted, model=s.model, **more
                )


def _speeds(scores: Sequence[Score]) -> Iterator[Point]:
    """Only speeds that were timed with no other work running. Where machines differ, each has its own panels."""
    names = task_names(scores)
    timed = [(s, run.throughput) for s in scores for run in s.runs if run.throughput and run.throughput.alone]
    timed = [(score, speed) for score, speed in timed if speed.by_length]
    several = len({speed.place for _, speed in timed}) > 1
    for key, title in (("train_tokens_per_s", "training"), ("decode_tokens_per_s", "decoding")):
        found = (
            (f"{names[s.column]}, {title}" + (f"\n{speed.place}" if several else ""), s.model, at.length, value)
            for s, speed in timed
            for at in (speed, *speed.by_length)
            if (value := getattr(at, key))
        )
        for (panel, model, length), same in grouped(found, lambda item: item[:3]).items():
            yield _point(panel, model, ("length", length), "tokens/s", [item[3] for item in same], model=model)


def _ess(scores: Sequence[Score]) -> Iterator[Point]:
    names = task_names(scores)
    for s in scores:
        if s.ess and s.tss:
            yield _point(
                names[s.column], s.model, ("TSS", s.tss), "ESS", [s.ess], model=s.model, failed=bool(s.failure)
            )


class Kind(NamedTuple):
    points: Callable[[Sequence[Score]], Iterator[Point | Absent]]
    needs: str


KINDS = {
    "ladders": Kind(_ladders, "a run on a ladder"),
    "frontier": Kind(_frontier, "a measured state"),
    "length": Kind(_by_length, "a run with train.eval_lengths"),
    "speed": Kind(_speeds, "a run with train.speed_lengths, timed with the machine to itself"),
    "ess": Kind(_ess, "ESS, which a layer has if it applies an operator"),
}


def usual_kind(scores: Sequence[Score]) -> str:
    several_sizes = _size_keys(scores) or any(s.suite and is_frontier(s.suite) for s in scores)
    fitting = (
        kind for kind in ("ladders", "length", "speed") if any(isinstance(p, Point) for p in KINDS[kind].points(scores))
    )
    return "frontier" if several_sizes else next(fitting, "frontier")


def _style(place: int) -> dict[str, Any]:
    style = {
        "color": _COLOURS[(place - 1) % 6] if place else "black",
        "marker": _MARKERS[place % 11],
        "linestyle": _DASHES[place % 5],
    }
    return style | {
        "markersize": 3.5,
        "markeredgewidth": 0.8,
        "linewidth": 1.0 if place else 1.5,
        "zorder": 2 + (not place),
    }


def _undominated(points: list[Point]) -> list[Point]:
    """The points of one family that no other beats with as little state."""
    sign = -1 if points[0].y_name == "perplexity" else 1
    return [p for p in points if not any(q.x <= p.x and sign * q.y > sign * p.y for q in points)]


def _lines(axes: Axes, points: list[Point], styles: dict[str, dict[str, Any]], kind: str) -> None:
    for series, own in grouped(sorted(points, key=lambda point: point.x), lambda point: point.series).items():
        style, joined = styles[series], _undominated(own) if kind == "frontier" else own
        axes.plot([p.x for p in joined], [p.y for p in joined], **style, markevery=[])
        for p in own:
            axes.vlines(p.x, p.low, p.high, color=style["color"], linewidth=0.6)
            axes.plot(p.x, p.y, **style, markerfacecolor="white" if p.note else style["color"])
            if p.failed:
                axes.plot(p.x, p.y, color=style["color"], clip_on=False, **CROSS)
    first, levels = points[0], sorted({point.x for point in points})
    log_axis(axes)
    if kind != "frontier" and len(levels) <= 8:
        shown = levels[::2] if sum(len(f"{level:g}") for level in levels) > 16 else levels
        axes.set(xticks=shown, xlim=(levels[0] / 1.2, levels[-1] * 1.2))
    axes.set(xlabel=literal(number(first.x_name)), ylabel=first.y_name)
    if first.y_name == "tokens/s":
        if max(point.high for point in points) > 30 * min(point.low for point in points):
            axes.set_yscale("log")
        else:
            axes.set_ylim(0, 1.05 * max(point.high for point in points))
        axes.yaxis.set_major_formatter(EngFormatter(sep=""))
    elif first.y_name != "perplexity":
        axes.set_ylim(max(-1, min(0, *(point.low for point in points))) - 0.03, 1.03)


def _bars(axes: Axes, points: list[Point], styles: dict[str, dict[str, Any]]) -> None:
    for point in points:
        place = list(styles).index(point.series)
        axes.barh(place, point.x, color="white", edgecolor="black", linewidth=0.6, height=0.7)
        axes.barh(place, point.y, color="#555555", height=0.7)
        if point.failed:
            axes.plot(point.x, place, color="black", clip_on=False, **CROSS)
    axes.set_yticks(range(len(styles)), [literal(number(name)) for name in styles])
    axes.set(xlabel="numbers a channel", ylim=(len(styles) - 0.5, -0.5))


def _legend(figure: Figure, points: list[Point], styles: dict[str, dict[str, Any]], kind: str) -> None:
    entries = {literal(number(name)): Line2D([], [], **style) for name, style in styles.items()}
    if kind == "ess":
        entries = {"ESS, used": _marker("s", "#555555"), "TSS, held": _marker("s", "white")}
    entries |= {note: _marker("o", "white") for note in dict.fromkeys(p.note for p in points) if note}
    entries |= {"failed": Line2D([], [], color="black", **CROSS)} if any(p.failed for p in points) else {}
    across = max(1, int(figure.get_figwidth() / (0.45 + 0.06 * max(map(len, entries)))))
    figure.set_figheight(figure.get_figheight() + 0.17 * math.ceil(len(entries) / across))
    labels = [f" {name}" for name in entries]  # matplotlib hides a label that starts with an underscore.
    place: Any = {"loc": "outside lower center", "handlelength": 2.6, "handletextpad": 0.2, "columnspacing": 1}
    figure.legend(entries.values(), labels, ncols=min(across, len(entries)), frameon=False, **place)


def _marker(shape: str, face: str) -> Line2D:
    return Line2D([], [], marker=shape, linestyle="", markersize=4, color="black", markerfacecolor=face)


def draw(points: list[Point], kind: str, order: Iterable[str] = (), notes: Sequence[str] = ()) -> Figure:
    """One column of a page wide if it has one panel, and otherwise the whole page."""
    panels, places = grouped(points, lambda point: point.panel), {model: i for i, model in enumerate(order)}
    series = dict.fromkeys(p.series for p in sorted(points, key=lambda point: places.get(point.model, 0)))
    styles = {name: _style(place) for place, name in enumerate(series)}
    across = 2 if len(panels) == 4 else min(4, len(panels))
    down, height = math.ceil(len(panels) / across), 2.3 if across <= 2 else 1.6
    height = 0.7 + 0.15 * len(styles) if kind == "ess" else height
    figure = new_figure(_COLUMN_INCHES if across == 1 else _PAGE_INCHES, down * height + 0.1)
    y_names = {point.y_name for point in points}
    for place, (title, own) in enumerate(panels.items()):
        axes = figure.add_subplot(down, across, place + 1)
        if kind == "ess":
            _bars(axes, own, styles)
        else:
            _lines(axes, own, styles, kind)
        axes.set_title("\n".join(literal(number(line)) for line in title.split("\n")))
        if place % across and len(y_names) == 1:
            axes.set_ylabel("")
            axes.tick_params(labelleft=kind != "ess")
    _legend(figure, points, styles, kind)
    if lines := [line for note in notes for line in textwrap.wrap(number(note), int(17 * figure.get_figwidth()))]:
        figure.suptitle(literal("\n".join(lines)), fontsize=7)
        figure.set_figheight(figure.get_figheight() + 0.12 * len(lines))
    return figure


def save_plot(scores: Sequence[Score], kind: str, path: Path, order: Iterable[str], notes: Iterable[str]) -> None:
    """The figure, with `notes` as its title, and its points as CSV."""
    found = list(dict.fromkeys(KINDS[kind].points(scores)))
    points, absent = [p for p in found if isinstance(p, Point)], [p for p in found if isinstance(p, Absent)]
    reasons = [
        f"{', '.join(dict.fromkeys(each.model for each in same))}: {note}."
        for note, same in grouped(absent, lambda each: each.note).items()
    ]
    if not points:
        raise BadInput(
            ". ".join([f"the {kind} figure needs {KINDS[kind].needs}, and these results have none", *reasons])
        )
    named = {each.model for each in found}
    if missing := [model for model in dict.fromkeys(score.model for score in scores) if model not in named]:
        warnings.warn(
            f"the {kind} figure leaves out {', '.join(map(repr, missing))}: it needs {KINDS[kind].needs}", stacklevel=2
        )
    for reason in reasons:
        warnings.warn(f"in the {kind} figure, {reason}", stacklevel=2)
    with matplotlib.rc_context(_STYLE):
        save_figure(draw(points, kind, order, [*notes, *reasons]), path)
    table = Table.of(columns([*map(Point._asdict, points), *map(Absent._asdict, absent)]))
    write_text(path.with_suffix(".csv"), table.csv() + "\n")
