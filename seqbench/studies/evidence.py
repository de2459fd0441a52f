"""From data to a verdict. A claim holds only if all of an interval is on its side, and fails likewise."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np

from seqbench.report.tables import number
from seqbench_generators.rng import Array

Row = dict[str, Any]
Outcome = Literal["held", "did not hold", "cannot be told"]

_RESAMPLES, _LEAST_UNITS = 2000, 6


class Claim(NamedTuple):
    claim: str
    outcome: Outcome
    evidence: str


class Interval(NamedTuple):
    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def __str__(self) -> str:
        value, low, high = (f"{part:.2f}".replace("-0.00", "0.00") for part in self)
        return "too few data" if math.isnan(self.low) else f"{value} [{low}, {high}]"

    def above(self, bar: float) -> Outcome:
        return "held" if self.low > bar else "did not hold" if self.high <= bar else "cannot be told"

    def below(self, bar: float) -> Outcome:
        return Interval(-self.value, -self.high, -self.low).above(-bar)


def both(*outcomes: Outcome) -> Outcome:
    """The outcome of a claim that is all of these."""
    return "did not hold" if "did not hold" in outcomes else "held" if set(outcomes) == {"held"} else "cannot be told"


def span(values: Iterable[float]) -> Interval:
    """The mean and the whole range, for the few seeds of one setting."""
    found = list(values)
    return Interval(float(np.mean(found)), min(found), max(found)) if found else Interval()


def gap(first: Sequence[float], second: Sequence[float]) -> Interval:
    """first - second, over every pair of their seeds."""
    return span(a - b for a in first for b in second)


def bootstrap(units: Sequence[Any], statistic: Callable[[Array], Any] = np.mean) -> Interval:
    """A 95% percentile interval from resampling the units, with a fixed seed."""
    data = np.array(units, float)
    if len(data) < _LEAST_UNITS:
        return Interval()
    picks = np.random.RandomState(0).randint(len(data), size=(_RESAMPLES, len(data)))  # This stream never changes.
    draws = np.array([statistic(data[pick]) for pick in picks])
    if np.isnan(draws).mean() > 0.05:
        return Interval()
    return Interval(float(statistic(data)), *map(float, np.nanpercentile(draws, [2.5, 97.5])))


def spearman(x: Array, y: Array) -> float:
    """The correlation of ranks, with ties averaged. NaN if either is constant."""
    ranks = []
    for values in (x, y):
        _, index, counts = np.unique(values, return_inverse=True, return_counts=True)
        ranks.append((counts.cumsum() - (counts - 1) / 2)[index] - (len(values) + 1) / 2)
    scale = math.sqrt((ranks[0] @ ranks[0]) * (ranks[1] @ ranks[1]))
    return float(ranks[0] @ ranks[1] / scale) if scale else math.nan


def correlation(rows: Sequence[Row], x: str, y: str) -> Interval:
    return bootstrap([(row[x], row[y]) for row in rows], lambda data: spearman(*data.T))


def advantage(rows: Sequence[Row], x: str, rivals: Sequence[str], y: str) -> Interval:
    """By how much x's correlation with y exceeds the strongest of its rivals', of either sign."""

    def lead(data: Array) -> float:
        own, *others = (spearman(column, data[:, 0]) for column in data.T[1:])
        return own - float(np.abs(others).max())

    return bootstrap([[row[key] for key in (y, x, *rivals)] for row in rows], lead)


def having(rows: Iterable[Row], **wanted: Any) -> list[Row]:
    return [row for row in rows if all(row.get(key) == value for key, value in wanted.items())]


def column(rows: Iterable[Row], key: str, **wanted: Any) -> list[Any]:
    return [row[key] for row in having(rows, **wanted)]


def levels(rows: Iterable[Row], key: str) -> list[Any]:
    return list(dict.fromkeys(row[key] for row in rows if row.get(key) is not None))


def grouped(rows: Iterable[Row], *keys: str) -> dict[tuple[Any, ...], list[Row]]:
    groups = defaultdict(list)
    for row in rows:
        groups[tuple(row.get(key) for key in keys)].append(row)
    return groups


def listed(values: dict[str, Any]) -> str:
    return "; ".join(
        f"{name} {value if isinstance(value, Interval) else number(value)}" for name, value in values.items()
    )
