"""Where the marks of the site's plot of one ladder go."""

import math
import statistics
from itertools import compress, pairwise
from typing import NamedTuple

from seqbench.leaderboard.rows import Board
from seqbench.records.ladder import SOLVED

WIDTH, HEIGHT = 280, 170
LEFT, RIGHT, TOP, BOTTOM = 28, 276, 6, 136
_MARGIN = 14


class Curves(NamedTuple):
    lines: dict[str, str]
    """For each entry, an SVG path through its mean scores, with a cross on each rung where a seed failed."""
    untrained: list[tuple[float, float]]
    """The left edge and the width of each such rung."""
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]
    solved: float


def _y(score: float) -> float:
    return round(BOTTOM - max(0.0, score) * (BOTTOM - TOP), 1)


def cross(x: float, y: float) -> str:
    """An SVG path that marks a failure."""
    return f"M{x} {y}m-5 -5l10 10m0 -10l-10 10"


def curves(board: Board, key: str) -> Curves:
    levels, trained, _ = board.ladders[key]
    span = math.log(levels[-1] / levels[0]) or 1.0
    xs = [round(LEFT + _MARGIN + math.log(at / levels[0]) / span * (RIGHT - LEFT - 2 * _MARGIN), 1) for at in levels]
    lines = {}
    for row in (row for row in board.rows if key in row.scores):
        climbs = row.climbs(key)
        places = [(x, _y(statistics.fmean(seeds))) for x, seeds in zip(xs, climbs.by_rung(len(levels)), strict=True)]
        failed = compress(places, climbs.failed(len(levels)))
        lines[row.name] = "M" + "L".join(f"{x} {y}h0" for x, y in places) + "".join(cross(*at) for at in failed)
    edges = pairwise([LEFT, *(round((left + right) / 2, 1) for left, right in pairwise(xs)), RIGHT])
    untrained = [(left, round(right - left, 1)) for (left, right), seen in zip(edges, trained, strict=True) if not seen]
    x_ticks = [(x, f"{level:g}") for x, level in zip(xs, levels, strict=True)]
    return Curves(lines, untrained, x_ticks, [(_y(score), f"{score:g}") for score in (0, 0.5, 1)], _y(SOLVED))
