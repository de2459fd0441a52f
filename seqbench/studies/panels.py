"""What the studies' figures share."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from seqbench.report.figures import new_figure
from seqbench.studies.evidence import Row, column, grouped, levels


def panels(count: int, rows: int = 1, width: float = 3.6, height: float = 3.1) -> tuple[Figure, list[Axes]]:
    figure = new_figure(width * count / rows, height * rows)
    found = list(figure.subplots(rows, count // rows, squeeze=False).flat)
    for axes in found:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, found


def dots(axes: Axes, rows: Sequence[Row], x: str, y: str, by: str, order: Sequence[Any] = ()) -> None:
    """One colour for each value of `by`, in `order` where several panels must agree."""
    for place, level in enumerate(order or levels(rows, by)):
        if own := [row for row in rows if row[by] == level and None not in (row[x], row[y])]:
            axes.plot(
                column(own, x), column(own, y), "o", markersize=4, alpha=0.75, color=f"C{place}", label=str(level)
            )


def lines(axes: Axes, rows: Sequence[Row], x: str, y: str, by: str) -> None:
    for (level,), own in grouped(rows, by).items():
        steps = sorted(levels(own, x))
        axes.plot(steps, [np.mean(column(own, y, **{x: at})) for at in steps], "o-", markersize=4, label=str(level))


def bars(axes: Axes, rows: Sequence[Row], y: str, by: str, colour_by: str) -> None:
    """A horizontal bar for the mean of each value of `by`, and a dot for each seed."""
    colours = levels(rows, colour_by)
    for place, own in enumerate(grouped(rows, by).values()):
        values, colour = [v for v in column(own, y) if v is not None], f"C{colours.index(own[0][colour_by])}"
        axes.barh(place, np.mean(values or [0]), color=colour, alpha=0.35)
        axes.plot(values, [place] * len(values), "o", markersize=4, color=colour)
    axes.set_yticks(range(len(levels(rows, by))), levels(rows, by), fontsize=8)
    axes.invert_yaxis()
