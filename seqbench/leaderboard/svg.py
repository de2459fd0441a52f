"""Where the points of a figure go on the site, whose plots are SVG so that the reader's choice can stand out."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from seqbench.leaderboard.board import Board
from seqbench.report.points import KINDS, NOT_PLACED, Point, point, undominated
from seqbench.report.table import grouped
from seqbench.runner.suites import is_frontier

_LEFT, _TOP, _BELOW, _MARGIN = 34, 8, 34, 16
_MOST_LABELS, _LETTER, _LINE, _GAP, _FARTHEST = 40, 6.5, 13, 24, 10


class Label(NamedTuple):
    """Where a line from the dot ends, and its name begins."""

    x: float
    y: float
    anchor: str


class Plot:
    """Scores from 0 to 1 against a logarithmic axis, which has a place of its own at the left for 0."""

    def __init__(self, points: Sequence[Point], ticks: Sequence[float], width: int, height: int) -> None:
        self.points, self.ticks, self.width, self.height = points, ticks, width, height
        self.left, self.top, self.bottom = _LEFT, _TOP, height - _BELOW
        self.lines = grouped(sorted(points, key=lambda each: each.at), lambda each: each.series)

    def x(self, value: float) -> float:
        low, *_, high = sorted(2 * [tick for tick in self.ticks if tick])
        start = _LEFT + _MARGIN + (60 if 0 in self.ticks else 0)
        share = math.log(value / low) / (math.log(high / low) or 1) if value else None
        return _LEFT + _MARGIN if share is None else round(start + share * (self.width - 2 * _MARGIN - start), 1)

    def y(self, score: float) -> float:
        return round(self.bottom - max(0.0, score) * (self.bottom - _TOP), 1)

    def at(self, each: Point) -> tuple[float, float]:
        return self.x(each.at[0]), self.y(each.y)

    def path(self, points: Sequence[Point]) -> str:
        """Through the points, with a cross on each that has a failure."""
        line = "M" + "L".join("{} {}h0".format(*self.at(each)) for each in points)
        return line + "".join("M{} {}m-5 -5l10 10m0 -10l-10 10".format(*self.at(p)) for p in points if p.failed)

    def labels(self) -> dict[Point, Label | None]:
        """A name goes by its line's last dot. Where there are too many, those on the frontier come first."""
        best = undominated(self.points)
        named = sorted((line[-1] for line in self.lines.values()), key=lambda each: each not in best)[:_MOST_LABELS]
        taken = [(x - 4, x + 4, y) for x, y in map(self.at, named if len(named) == _MOST_LABELS else self.points)]
        return {each: self._label(each, taken) for each in sorted(named, key=lambda each: -each.y)}

    def _label(self, each: Point, taken: list[tuple[float, float, float]]) -> Label | None:
        """The nearest free place beside the dot. With none, the name shows on hovering."""
        (x, y), width = self.at(each), _LETTER * len(each.series)
        for level in (y + shift for shift in sorted(range(-_FARTHEST * _LINE, _FARTHEST * _LINE), key=abs)):
            near = [(left, right) for left, right, at in taken if abs(at - level) < _LINE - 1]
            for start, side in ((x + _GAP, 1), (x - _GAP - width, -1)):
                is_free = all(right < start or left > start + width for left, right in near)
                if is_free and _LEFT <= start <= self.width - width and _TOP <= level <= self.bottom:
                    taken.append((start - _LETTER, start + width + _LETTER, level))
                    return Label(round(x + side * _GAP, 1), round(level, 1), "start" if side > 0 else "end")
        return None


def ladder_plot(board: Board, key: str) -> Plot:
    points = list(KINDS["ladders"].points([row.scores[key] for row in board.rows if key in row.scores]))
    return Plot(points, sorted({each.at[0] for each in points}), 280, 170)


def state_points(board: Board) -> Iterator[Point]:
    """One for each entry; or on a frontier, one for each of its sizes. A lower bound places nothing."""
    for row in board.rows:
        if is_frontier(board.suite.name):
            known = (score for score in row.scores.values() if not score.size.lower_bound)
            yield from (point(score, "", "state", score.size.state) for score in known if score.size.state is not None)
        elif row.overall and row.state is not None and not row.lower_bound:
            yield point(row.overall, "", board.state_name, row.state)


def state_plot(board: Board) -> Plot:
    points = list(state_points(board))
    powers = [math.log10(each.x) for each in points if each.x] or [0.0]
    decades = [10**power for power in range(math.floor(min(powers)), math.floor(max(powers)) + 2)]
    return Plot(points, [0, *decades] if any(each.x == 0 for each in points) else decades, 720, 460)


def not_placed(board: Board) -> Iterator[str]:
    """A sentence for each entry that lacks a dot."""
    shown = {each.model for each in state_points(board)}
    stateless = "its state was not measured" if board.suite.has_ladders else "it shows no operator, so it has no TSS"
    for row in board.rows:
        if row.lower_bound:
            yield f"Not placed{' at every size' if row.name in shown else ''}: {row.name}, as {NOT_PLACED}."
        elif not row.overall and row.name not in shown:
            yield f"Not shown: {row.name}, as it lacks some of the suite's tasks."
        elif row.name not in shown:
            yield f"Not shown: {row.name}, as {'it failed on some tasks' if row.failures else stateless}."
