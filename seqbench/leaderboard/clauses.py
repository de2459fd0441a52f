"""The parts of a prediction: a figure from the board, its 95% interval over seeds, and the bar that it must clear."""

import math
import statistics
from collections.abc import Callable, Mapping, Sequence
from typing import Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit

from seqbench.leaderboard.rows import Board, Row
from seqbench.records.ladder import SOLVED
from seqbench.report.comparison import LEAST_SPREAD, RISK

Seeds = Sequence[float] | None
"""Each seed's score; None if the board lacks it."""
Outcome = Literal["holds", "fails", "undecided", "not run"]

_DRAWS = 10_000


class Interval(NamedTuple):
    value: float
    low: float
    high: float


class Clause(NamedTuple):
    text: str
    found: Interval | None
    bar: float = 0.0
    above: bool = True
    """Whether it is predicted to be above the bar."""
    aside: str = ""
    """What is shown beside it, and does not count."""

    @property
    def outcome(self) -> Outcome:
        if self.found is None:
            return "not run"
        if self.found.low < self.bar <= self.found.high:
            return "undecided"
        return "holds" if (self.found.low >= self.bar) == self.above else "fails"


def _error(seeds: Sequence[float]) -> float:
    return max(LEAST_SPREAD, statistics.stdev(seeds)) / math.sqrt(len(seeds))


def _interval(value: float, sides: Sequence[Sequence[float]]) -> Interval:
    """Welch's, which for one side is Student's."""
    variance = sum(_error(seeds) ** 2 for seeds in sides)
    freedom = variance**2 / sum(_error(seeds) ** 4 / (len(seeds) - 1) for seeds in sides)
    margin = float(stdtrit(freedom, 1 - RISK / 2)) * math.sqrt(variance)
    return Interval(value, value - margin, value + margin)


def solves(text: str, seeds: Seeds, predicted: bool = True) -> Clause:
    return Clause(text, _interval(statistics.fmean(seeds), [seeds]) if seeds else None, SOLVED, predicted)


def leads(text: str, first: Seeds, second: Seeds, by: float = 0.0) -> Clause:
    if not (first and second):
        return Clause(text, None, by)
    return Clause(text, _interval(statistics.fmean(first) - statistics.fmean(second), [first, second]), by)


def ranks_like(text: str, layers: Sequence[Seeds], published: Sequence[float], least: float) -> Clause:
    """Spearman's correlation. Its interval is from draws of each layer's mean from its t distribution."""
    known = [seeds for seeds in layers if seeds]
    if len(known) < len(layers):
        return Clause(text, None, least)

    def correlation(scores: np.ndarray) -> np.ndarray:
        apart = scores.argsort().argsort() - np.argsort(published).argsort()
        return np.asarray(1 - 6 * (apart**2).sum(-1) / (len(known) ** 3 - len(known))).round(9)

    means = np.array([statistics.fmean(seeds) for seeds in known])
    draws = np.random.default_rng(0).standard_t([len(seeds) - 1 for seeds in known], (_DRAWS, len(known)))
    drawn = correlation(means + draws * [_error(seeds) for seeds in known])
    low, high = np.quantile(drawn, [RISK / 2, 1 - RISK / 2], method="nearest").tolist()
    return Clause(text, Interval(float(correlation(means)), low, high), least)


class Evidence:
    """Each seed's score, for the whole entries of the boards. A failed run counts as 0."""

    def __init__(self, boards: Sequence[Board]) -> None:
        self._boards: Mapping[str, Board] = {board.suite.name: board for board in boards}

    def _of(self, suite: str, name: str, read: Callable[[Row], Sequence[float]]) -> Seeds:
        return next((read(row) for row in self._boards[suite].rows if row.name == name and row.standing), None)

    def area(self, name: str, *ladders: str, suite: str = "ladder-v1") -> Seeds:
        """The mean over those ladders."""
        return self._of(suite, name, lambda row: np.mean([row.scores[key].normalized() for key in ladders], 0).tolist())

    def rung(self, name: str, ladder: str, level: int, suite: str = "ladder-v1") -> Seeds:
        place = self._boards[suite].ladders[ladder].levels.index(level)
        return self._of(suite, name, lambda row: [(seed and seed[place]) or 0.0 for seed in row.climbs(ladder).scores])
