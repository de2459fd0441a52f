"""Where the marks of the site's plot of score against state size go."""

import math
from typing import NamedTuple

from seqbench.leaderboard.rows import Row

WIDTH, HEIGHT = 720, 380
_LEFT, _RIGHT, _TOP, _BOTTOM = 50, 660, 15, 330
_MOST_LABELS, _LETTER, _LINE, _GAP = 24, 7, 13, 20


class Label(NamedTuple):
    """Where a line from the dot ends, and its name begins."""

    x: float
    y: float
    anchor: str


class Dot(NamedTuple):
    row: Row
    x: float
    y: float
    label: Label | None


class Scatter(NamedTuple):
    dots: list[Dot]
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    missing: list[tuple[str, str]]
    """The name of each entry that has no dot, and why."""


def scatter(rows: list[Row]) -> Scatter:
    """The state axis is logarithmic, with a place of its own at the left for none at all."""
    shown = [(row, row.total_tss, row.standing.score) for row in rows if row.standing and row.total_tss is not None]
    powers = [math.log10(size) for _, size, _ in shown if size] or [0.0]
    low, high = math.floor(min(powers)), math.floor(max(powers)) + 1

    def x_of(power: float | None) -> float:
        return round(
            _LEFT + 20 if power is None else _LEFT + 80 + (power - low) / (high - low) * (_RIGHT - _LEFT - 80), 1
        )

    def y_of(score: float) -> float:
        return round(_BOTTOM - score * (_BOTTOM - _TOP), 1)

    places = [(x_of(math.log10(size) if size else None), y_of(score)) for _, size, score in shown]
    taken = [(x - 4, x + 4, y) for x, y in places[:_MOST_LABELS]]
    dots = [
        Dot(row, x, y, _label(row.name, x, y, taken) if index < _MOST_LABELS else None)
        for index, ((row, _, _), (x, y)) in enumerate(zip(shown, places, strict=True))
    ]
    decades = range(low, high + 1, math.ceil((high - low) / 6))
    x_ticks = [(x_of(None), "0"), *((x_of(p), f"{10**p:,}" if 0 <= p < 8 else f"1e{p}") for p in decades)]
    missing = [
        (row.name, "it shows no operator, so it has no TSS" if row.standing else "it lacks some of the suite's tasks")
        for row in rows
        if not row.standing or row.total_tss is None
    ]
    return Scatter(dots, x_ticks, [(y_of(k / 5), f"{k / 5:.1f}") for k in range(6)], missing)


def _label(name: str, x: float, y: float, taken: list[tuple[float, float, float]]) -> Label | None:
    """The first free place beside the dot or below it. With none, the name shows on hovering."""
    width = _LETTER * len(name)
    for level in (y + lines * _LINE for lines in range(5)):
        for start, side in ((x + _GAP, 1), (x - _GAP - width, -1)):
            clear = all(
                right < start or left > start + width or abs(at - level) >= _LINE - 2 for left, right, at in taken
            )
            if clear and _LEFT <= start <= WIDTH - width and level <= _BOTTOM:
                taken.append((start, start + width, level))
                return Label(round(x + side * _GAP, 1), round(level, 1), "start" if side > 0 else "end")
    return None
