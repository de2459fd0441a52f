"""What the studies' figures share."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from seqbench.report.figures import new_figure
from seqbench.studies.evidence import Row, column, grouped, levels


def panels(count: int, rows: int = 1, width: float = 3.6, height: float = 3.1) -> tuple[Figure, list[Axes]]:
    figure = new_figure(width * count / rows, height * rows)
    found = list(figure.subplots(rows, count // rows, squeeze=False).flat)
    for axes in found:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, found


def dots(
    axes: Axes, rows: Sequence[Row], x: str, y: str, by: str, order: Sequence[Any] = (), marker: str = "o"
) -> None:
    """One colour for each value of `by`, in `order` where several panels must agree."""
    for place, level in enumerate(order or levels(rows, by)):
        if own := [row for row in rows if row[by] == level and None not in (row[x], row[y])]:
            axes.plot(
                column(own, x), column(own, y), marker, markersize=4, alpha=0.75, color=f"C{place}", label=str(level)
            )


def lines(axes: Axes, rows: Sequence[Row], x: str, y: str, by: str) -> None:
    for (level,), own in grouped(rows, by).items():
        steps = sorted(levels(own, x))
        axes.plot(steps, [np.mean(column(own, y, **{x: at})) for at in steps], "o-", markersize=4, label=str(level))


def bars(axes: Axes, rows: Sequence[Row], y: str, by: str, colour_by: str) -> None:
    """A horizontal bar for the mean of each value of `by`, and a dot for each seed."""
    colours = levels(rows, colour_by)
    for place, own in enumerate(grouped(rows, by).values()):
        values, colour = column(own, y), f"C{colours.index(own[0][colour_by])}"
        axes.barh(place, np.mean(values or [0]), color=colour, alpha=0.35)
        axes.plot(values, [place] * len(values), "o", markersize=4, color=colour)
    axes.set_yticks(range(len(levels(rows, by))), levels(rows, by), fontsize=8)
    axes.invert_yaxis()


def name_points(figure: Figure, axes: Axes, points: Mapping[str, tuple[float, float]]) -> None:
    """Each name goes on the side of its point where it covers least, the most crowded first.

    Call it once the figure has all its panels.
    """
    figure.draw_without_rendering()
    pixels = axes.transData.transform(list(points.values()))
    taken = [Bbox([at, at]).padded(4) for at in pixels]
    crowding = (np.linalg.norm(pixels[:, None] - pixels, axis=-1) < 50).sum(1)
    for _, (name, point) in sorted(zip(-crowding, points.items(), strict=True)):
        choices = [
            axes.annotate(name, point, (4 * x, 3 * y), textcoords="offset points", fontsize=7, ha=ha, va=va)
            for y, va in ((0, "center"), (1, "bottom"), (-1, "top"))
            for x, ha in ((1, "left"), (-1, "right"), (0, "center"))
            if x or y
        ]
        best = min(choices, key=lambda text: text.get_window_extent().count_overlaps(taken))
        taken.append(best.get_window_extent())
        for text in choices:
            if text is not best:
                text.remove()
