"""What the studies' figures share."""

from collections.abc import Mapping

import numpy as np
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.transforms import Bbox

from seqbench.report.figures import new_figure
from seqbench.studies.rows import Rows


def panels(rows: int, columns: int, width: float = 4.0, height: float = 3.2) -> tuple[Figure, list[Axes]]:
    figure = new_figure(width * columns, height * rows)
    found = list(figure.subplots(rows, columns, squeeze=False).flat)
    for axes in found:
        axes.spines[["top", "right"]].set_visible(False)
    return figure, found


def with_legend(figure: Figure) -> Figure:
    """One for all the panels."""
    marks = {line.get_label(): line for axes in figure.axes for line in axes.get_legend_handles_labels()[0]}
    figure.legend(handles=list(marks.values()), loc="outside upper center", ncols=4, frameon=False, fontsize=8)
    return figure


def dots(axes: Axes, groups: Mapping[str, Rows], x: str, y: str, marker: str = "o") -> None:
    """A colour for each group. An empty group takes one too, so that panels agree."""
    for place, (label, own) in enumerate(groups.items()):
        points = own.where(lambda row: None not in (row[x], row[y]))
        axes.plot(points.column(x), points.column(y), f"C{place}{marker}", markersize=4, alpha=0.75, label=label)


def lines(axes: Axes, groups: Mapping[str, Rows], x: str, y: str) -> None:
    for label, own in groups.items():
        means = {at: seeds.mean(y).value for at, seeds in own.by(x).items()}
        axes.plot(list(means), list(means.values()), "o-", markersize=4, label=label)


def bars(axes: Axes, groups: Mapping[str, Rows], y: str) -> None:
    """A horizontal bar for the mean of each group, and a dot for each seed."""
    for place, own in enumerate(groups.values()):
        axes.barh(place, own.mean(y).value, color=f"C{place}", alpha=0.35)
        axes.plot(own.column(y), [place] * len(own.column(y)), f"C{place}o", markersize=4)
    axes.set_yticks(range(len(groups)), list(groups), fontsize=8)
    axes.invert_yaxis()


def name_points(figure: Figure, axes: Axes, points: Mapping[str, tuple[float, float]]) -> None:
    """Each name goes on the side of its point where it covers least, the most crowded first.

    Call it once the figure has all its panels.
    """

    def cost(box: Bbox) -> int:
        return int(box.count_overlaps(taken) + 2 * (box.x0 < axes.bbox.x0 or box.x1 > axes.bbox.x1))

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
        best = min(choices, key=lambda text: cost(text.get_window_extent()))
        taken.append(best.get_window_extent())
        for text in choices:
            if text is not best:
                text.remove()
