"""What a ladder's scores come to: its area and its reach."""

import statistics
from collections.abc import Sequence
from itertools import pairwise
from typing import NamedTuple

from seqbench_generators.scoring import normalized

SOLVED = 0.9
LONGER = "longer"
"""The variant of a ladder that has the same runs, and is scored on the rungs that measure length generalization."""


def area(scores: Sequence[float | None], floors: Sequence[float]) -> float:
    """The mean over the rungs of the score above its floor, from 0 to 1. A rung without a score counts as 0."""
    return statistics.fmean(0.0 if s is None else normalized(s, floor) for s, floor in zip(scores, floors, strict=True))


class Reach(NamedTuple):
    level: float
    """0 if the lowest rung is not solved."""
    open_ended: bool
    """Whether the ladder ended before the score fell."""
    lowest: float
    """The lowest level that has a score."""

    def short(self, under: str = "<", at_least: str = "≥") -> str:
        if not self.level:
            return f"{under}{self.lowest:,g}"
        digits = f"{self.level:,.0f}" if self.level >= 10 else f"{self.level:.2g}"
        return f"{at_least if self.open_ended else ''}{digits}"

    def text(self, unit: str) -> str:
        return f"{self.short('under ', 'at least ')} {unit}"


def reach(levels: Sequence[float], scores: Sequence[float | None]) -> Reach:
    """The level at which the score first falls below 0.9, interpolated on a log scale.

    It starts at the lowest rung that has a score, as a layer may take only whole chunks, and ends below the next that
    has none.
    """
    start = next((place for place, score in enumerate(scores) if score is not None), 0)
    levels, scores = levels[start:], scores[start:]
    if (scores[0] or 0.0) < SOLVED:
        return Reach(0.0, False, levels[0])
    for (low, above), (high, below) in pairwise(zip(levels, scores, strict=True)):
        if above is None or below is None:
            return Reach(float(low), False, levels[0])
        if below < SOLVED:
            return Reach(low * (high / low) ** ((above - SOLVED) / (above - below)), False, levels[0])
    return Reach(float(levels[-1]), True, levels[0])
