"""What a ladder's scores come to: its area and its reach."""

import statistics
from collections.abc import Sequence
from typing import NamedTuple

from seqbench_generators.scoring import normalized

SOLVED = 0.9


def area(scores: Sequence[float | None], floors: Sequence[float]) -> float:
    """The mean over the rungs of the score above its floor, from 0 to 1. A rung without a score counts as 0."""
    return statistics.fmean(0.0 if s is None else normalized(s, floor) for s, floor in zip(scores, floors, strict=True))


class Reach(NamedTuple):
    level: float
    """0 if the lowest rung is not solved."""
    open_ended: bool
    """Whether the ladder, or the rungs that the model can take, ended before its score fell."""

    def text(self, levels: Sequence[float], unit: str) -> str:
        if not self.level:
            return f"under {levels[0]:,g} {unit}"
        digits = f"{self.level:,.0f}" if self.level >= 10 else f"{self.level:.2g}"
        return f"{'at least ' if self.open_ended else ''}{digits} {unit}"


def reach(levels: Sequence[float], scores: Sequence[float | None]) -> Reach:
    """The level at which the score first falls below 0.9, interpolated on a log scale.

    A rung without a score says nothing of those above it: a layer may take only whole chunks, say.
    """
    last: tuple[float, float] | None = None
    for level, score in zip(levels, scores, strict=True):
        if score is None:
            continue
        if score < SOLVED:
            if last is None:
                return Reach(0.0, False)
            share = (last[1] - SOLVED) / (last[1] - score)
            return Reach(last[0] * (level / last[0]) ** share, False)
        last = level, score
    return Reach(float(last[0]), True) if last else Reach(0.0, False)
