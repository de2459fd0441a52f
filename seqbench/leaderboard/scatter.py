"""Where the marks of the site's plot of score against state go."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from seqbench.leaderboard.rows import Board
from seqbench.report.tables import NOT_PLACED
from seqbench.runner.suites import is_frontier

WIDTH, HEIGHT = 720, 460
LEFT, RIGHT, TOP, BOTTOM = 50, 700, 15, 410
_MOST_LABELS, _LETTER, _LINE, _GAP, _FARTHEST = 30, 6.5, 13, 24, 10


class Point(NamedTuple):
    name: str
    state: float
    score: float
    failed: bool = False
    """Whether a failure counts in its score."""


class Label(NamedTuple):
    """Where a line from the dot ends, and its name begins."""

    x: float
    y: float
    anchor: str


class Dot(NamedTuple):
    point: Point
    x: float
    y: float
    on_frontier: bool
    label: Label | None


class Scatter(NamedTuple):
    dots: list[Dot]
    lines: dict[str, str]
    """For each entry, the SVG points that join its dots."""
    frontier: str
    """An SVG path."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


def points_of(board: Board) -> Iterator[Point]:
    """One for each entry; or on a frontier, one for each of its sizes. A lower bound places nothing."""
    for row in board.rows:
        if is_frontier(board.suite.name):
            for key, scores in row.scores.items():
                if (state := row.entry.tasks[key].state) and not state.lower_bound:
                    yield Point(row.name, state.state, scores.mean, bool(board.failure(row, key)))
        elif row.standing and row.state is not None and not row.lower_bound:
            yield Point(row.name, row.state, row.standing.score, bool(board.failures(row)))


def missing(board: Board) -> Iterator[str]:
    """A sentence for each entry that lacks a dot."""
    shown = {point.name for point in points_of(board)}
    stateless = "its state was not measured" if board.ladders else "it shows no operator, so it has no TSS"
    for row in board.rows:
        if row.lower_bound:
            yield f"Not placed{' at every size' if row.name in shown else ''}: {row.name}, as {NOT_PLACED}."
        elif row.name not in shown:
            reason = "it failed on some tasks" if board.failures(row) else stateless
            reason = reason if row.standing else "it lacks some of the suite's tasks"
            yield f"Not shown: {row.name}, as {reason}."


def frontier(points: list[Point]) -> list[Point]:
    """The points that beat all others with no more state, smallest first."""
    found: list[Point] = []
    for point in sorted(points, key=lambda point: (point.state, -point.score)):
        if not found or point.score > found[-1].score or point[1:3] == found[-1][1:3]:
            found.append(point)
    return found


def scatter(points: list[Point]) -> Scatter:
    """The state axis is logarithmic, with a place of its own at the left for none at all."""
    powers = [math.log10(point.state) for point in points if point.state] or [0.0]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1
    has_zero = any(not point.state for point in points)
    start = LEFT + (80 if has_zero else 0)

    def x_of(state: float) -> float:
        return round(start + (math.log10(state) - low) / (high - low) * (RIGHT - 20 - start) if state else LEFT + 20, 1)

    def y_of(score: float) -> float:
        return round(BOTTOM - score * (BOTTOM - TOP), 1)

    best, places = frontier(points), {point: (x_of(point.state), y_of(point.score)) for point in points}
    named = list({point.name: point for point in points}.values())  # An entry's name goes by its last dot.
    named = sorted(named, key=lambda point: point not in best)[:_MOST_LABELS]
    taken = [(x - 4, x + 4, y) for point, (x, y) in places.items() if point in named or len(named) < _MOST_LABELS]
    labels = {point: _label(point.name, *places[point], taken) for point in sorted(named, key=lambda p: -p.score)}
    lines: dict[str, str] = {}
    for point, (x, y) in places.items():
        lines[point.name] = f"{lines.get(point.name, '')} {x},{y}".lstrip()
    steps = "".join(f"H{x}V{y}" if place else f"M{x} {y}" for place, (x, y) in enumerate(places[p] for p in best))
    decades = range(low, high + 1, math.ceil((high - low) / 6))
    x_ticks = [(x_of(10.0**power), f"{10**power:,}" if 0 <= power < 8 else f"1e{power}") for power in decades]
    return Scatter(
        [Dot(point, *places[point], point in best, labels.get(point)) for point in points],
        lines,
        steps and f"{steps}H{RIGHT}",
        [(x_of(0), "0"), *x_ticks] if has_zero else x_ticks,
        [(y_of(fifth / 5), f"{fifth / 5:.1f}") for fifth in range(6)],
    )


def _label(name: str, x: float, y: float, taken: list[tuple[float, float, float]]) -> Label | None:
    """The nearest free place beside the dot. With none, the name shows on hovering."""
    width = _LETTER * len(name)
    for level in (y + shift for shift in sorted(range(-_FARTHEST * _LINE, _FARTHEST * _LINE), key=abs)):
        for start, side in ((x + _GAP, 1), (x - _GAP - width, -1)):
            clear = all(
                right < start or left > start + width or abs(at - level) >= _LINE - 1 for left, right, at in taken
            )
            if clear and LEFT <= start <= WIDTH - width and TOP - 5 <= level <= BOTTOM:
                taken.append((start, start + width, level))
                return Label(round(x + side * _GAP, 1), round(level, 1), "start" if side > 0 else "end")
    return None
