"""From data to a verdict. A claim holds only if all of an interval is on its side, and fails likewise."""

import math
import statistics
from collections import defaultdict
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy.special import stdtrit
from scipy.stats import binomtest, rankdata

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
        if math.isnan(self.low):
            return "too few data" if math.isnan(self.value) else f"{value} [no interval]"
        return f"{value} [{low}, {high}]"

    def above(self, bar: float) -> Outcome:
        return "held" if self.low > bar else "did not hold" if self.high <= bar else "cannot be told"

    def below(self, bar: float) -> Outcome:
        return Interval(-self.value, -self.high, -self.low).above(-bar)


def both(*outcomes: Outcome) -> Outcome:
    """The outcome of a claim that is all of these."""
    return "did not hold" if "did not hold" in outcomes else "held" if set(outcomes) == {"held"} else "cannot be told"


def given(premise: Outcome, outcome: Outcome) -> Outcome:
    """The outcome of a test that means something only if its premise held."""
    return outcome if premise == "held" else "cannot be told"


def over_seeds(values: Sequence[float]) -> Interval:
    """The mean, with Student's 95% interval."""
    return _sum_of_means([values])


def gap(first: Sequence[float], second: Sequence[float]) -> Interval:
    """The first's mean over seeds minus the second's, with Welch's 95% interval."""
    return _sum_of_means([first, [-value for value in second]])


def share(successes: Sequence[bool]) -> Interval:
    """With Clopper and Pearson's 95% interval."""
    return Interval(statistics.fmean(successes), *binomtest(sum(successes), len(successes)).proportion_ci())


def _sum_of_means(samples: list[Sequence[float]]) -> Interval:
    if not all(samples):
        return Interval()
    value = sum(map(statistics.fmean, samples))
    if min(map(len, samples)) < 2:
        return Interval(value)
    variances = [statistics.variance(sample) / len(sample) for sample in samples]
    if not (total := sum(variances)):
        return Interval(value, value, value)
    freedom = 1 / sum((part / total) ** 2 / (len(sample) - 1) for part, sample in zip(variances, samples, strict=True))
    margin = float(stdtrit(freedom, 0.975)) * math.sqrt(total)
    return Interval(value, value - margin, value + margin)


def bootstrap(units: Sequence[Any], statistic: Callable[[Array], Any] = lambda data: data.mean(-1)) -> Interval:
    """A 95% percentile interval from resampling the units, with a fixed seed.

    `statistic` gets them transposed, with the units on the last axis. The resamples come at once, on the axis before.
    """
    data = np.array(units, float).T
    if len(units) < _LEAST_UNITS:
        return Interval()
    picks = np.random.RandomState(0).randint(len(units), size=(_RESAMPLES, len(units)))  # This stream never changes.
    draws = statistic(data[..., picks])
    if np.isnan(draws).mean() > 0.05:
        return Interval()
    return Interval(float(statistic(data)), *map(float, np.nanpercentile(draws, [2.5, 97.5])))


def spearman(x: Array, y: Array) -> Any:
    """The correlation of ranks along the last axis, with ties averaged. NaN where either is constant."""
    a, b = (ranks - ranks.mean(-1, keepdims=True) for ranks in rankdata([x, y], axis=-1))
    with np.errstate(invalid="ignore"):
        return (a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1))


def correlation(rows: Sequence[Row], x: str, y: str) -> Interval:
    return bootstrap([(row[x], row[y]) for row in rows], lambda data: spearman(*data))


def advantage(rows: Sequence[Row], x: str, rival: str, y: str) -> Interval:
    """By how much x's correlation with y exceeds its rival's."""
    units = [(row[x], row[rival], row[y]) for row in rows]
    return bootstrap(units, lambda data: spearman(data[0], data[2]) - spearman(data[1], data[2]))


def partial_correlation(rows: Sequence[Row], x: str, y: str, held: str) -> Interval:
    """Of the ranks of x and y, once what the ranks of `held` explain is taken out of both."""

    def partial(data: Array) -> Any:
        xy, xh, yh = (spearman(data[a], data[b]) for a, b in ((0, 1), (0, 2), (1, 2)))
        left = (1 - xh**2) * (1 - yh**2)
        return (xy - xh * yh) / np.sqrt(np.where(left > 1e-12, left, np.nan))

    return bootstrap([(row[x], row[y], row[held]) for row in rows], partial)


def having(rows: Iterable[Row], **wanted: Any) -> list[Row]:
    return [row for row in rows if all(row.get(key) == value for key, value in wanted.items())]


def column(rows: Iterable[Row], key: str, **wanted: Any) -> list[Any]:
    """Without the rows that lack a value."""
    return [row[key] for row in having(rows, **wanted) if row.get(key) is not None]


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
