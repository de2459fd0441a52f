"""Intervals, the one rule for "ahead", and the claims that it judges. docs/verdict.md gives the method."""

import math
import statistics
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple

import numpy as np
from scipy import special

from seqbench.report.tables import Table
from seqbench_generators.rng import Array

Outcome = Literal["ahead", "behind", "tied", "undecided"]
Status = Literal["failed", "undecided", "held"]

CONFIDENCE = 0.95
TIE = 0.03
"""Two scores are tied if the whole interval of their difference is this near to zero."""
_LEAST_SPREAD = 0.002  # Where every seed is perfect, a few rows more or less are no difference.
_RESAMPLES, _LEAST_UNITS = 2000, 6


class Interval(NamedTuple):
    """A figure and its 95% interval. NaN is what the data do not give."""

    value: float = math.nan
    low: float = math.nan
    high: float = math.nan

    def outcome(self, bar: float = 0.0, tie: float = TIE) -> Outcome:
        """Where the figure stands against `bar`. Only two scores can be tied: anything else has `tie=0`."""
        if bar - tie <= self.low and self.high <= bar + tie:
            return "tied"
        return "ahead" if self.low > bar else "behind" if self.high < bar else "undecided"

    def known(self) -> list[float | None]:
        return [None if math.isnan(part) else part for part in self]

    def __str__(self) -> str:
        if math.isnan(self.low):
            return "too few data" if math.isnan(self.value) else f"{self.value:z.2f} [no interval]"
        return f"{self.value:z.2f} [{self.low:.2f}, {self.high:.2f}]"  # An end that rounds to zero keeps its sign.


class Noise(NamedTuple):
    """A variance, and the degrees of freedom of its estimate."""

    variance: float
    freedom: float

    def scaled(self, factor: float) -> "Noise":
        """Of `factor` times the figure."""
        return Noise(factor**2 * self.variance, self.freedom)


def noise(seeds: Sequence[float]) -> Noise:
    """Between these seeds. It is NaN for one seed."""
    if len(seeds) < 2:
        return Noise(math.nan, math.nan)
    centre = statistics.fmean(seeds)
    variance = sum((seed - centre) ** 2 for seed in seeds) / (len(seeds) - 1)
    return Noise(max(_LEAST_SPREAD**2, variance), len(seeds) - 1)


def total(parts: Iterable[Noise]) -> Noise:
    """Of a sum of independent figures, with Welch and Satterthwaite's degrees of freedom."""
    variances, freedoms = zip(*parts, strict=True)
    shares = sum(variance**2 / freedom for variance, freedom in zip(variances, freedoms, strict=True))
    return Noise(sum(variances), sum(variances) ** 2 / shares)


def usual_noise(layers: Iterable[Sequence[float]]) -> Noise:
    """What to assume of a layer that has one seed: the mean variance of the noisier half of these layers' seeds."""
    noises = sorted(map(noise, layers))
    noisier = noises[len(noises) // 2 :]
    return total(noisier).scaled(len(noisier) ** -0.5)


class Mean(NamedTuple):
    """A mean over seeds, and how far it may be off."""

    value: float
    error: Noise

    @classmethod
    def of(cls, seeds: Sequence[float], usual: Noise | None = None) -> "Mean":
        """One seed shows no noise, so it is given the `usual` one, if that is known."""
        variance, freedom = usual if usual and len(seeds) == 1 else noise(seeds)
        return cls(statistics.fmean(seeds), Noise(variance / len(seeds), freedom))

    def with_seeds(self, had: int, count: int) -> "Mean":
        """What `count` seeds would give, if they were like the `had` so far."""
        return Mean(self.value, Noise(self.error.variance * had / count, count - 1))

    def __sub__(self, other: "Mean") -> "Mean":
        return Mean(self.value - other.value, total([self.error, other.error]))

    @property
    def interval(self) -> Interval:
        return self.within(CONFIDENCE)

    def within(self, confidence: float) -> Interval:
        """Student's, or for a difference Welch's. scipy.stats has the same, and takes a hundred times as long."""
        margin = float(special.stdtrit(self.error.freedom, (1 + confidence) / 2)) * math.sqrt(self.error.variance)
        return Interval(self.value, self.value - margin, self.value + margin)


def over_seeds(seeds: Sequence[float]) -> Interval:
    return Mean.of(seeds).interval if seeds else Interval()


def difference(first: Sequence[float], second: Sequence[float]) -> Interval:
    """The first's mean over its seeds minus the second's."""
    return (Mean.of(first) - Mean.of(second)).interval if first and second else Interval()


def share(successes: Sequence[bool]) -> Interval:
    """With Clopper and Pearson's interval."""
    from scipy.stats import binomtest  # Its import takes most of a second, and a verdict does not need it.

    return Interval(statistics.fmean(successes), *binomtest(sum(successes), len(successes)).proportion_ci(CONFIDENCE))


def from_draws(value: float, draws: Array) -> Interval:
    """A percentile interval. There is none if over 5% of the draws are undefined."""
    if np.isnan(draws).mean() > 1 - CONFIDENCE:
        return Interval()
    ends = np.nanquantile(draws, [(1 - CONFIDENCE) / 2, (1 + CONFIDENCE) / 2])
    return Interval(float(value), *ends.round(9).tolist())


def bootstrap(units: Sequence[Any], statistic: Callable[[Array], Any] = lambda data: data.mean(-1)) -> Interval:
    """From resampling the units, with a fixed seed.

    `statistic` gets them transposed, with the units on the last axis. The resamples come at once, on the axis before.
    """
    if len(units) < _LEAST_UNITS:
        return Interval()
    data = np.array(units, float).T
    picks = np.random.RandomState(0).randint(len(units), size=(_RESAMPLES, len(units)))  # This stream never changes.
    return from_draws(statistic(data), statistic(data[..., picks]))


def spearman(x: Array, y: Array) -> Any:
    """The correlation of ranks along the last axis, with ties averaged. NaN where either is constant."""
    from scipy.stats import rankdata

    a, b = (ranks - ranks.mean(-1, keepdims=True) for ranks in (rankdata(x, axis=-1), rankdata(y, axis=-1)))
    with np.errstate(invalid="ignore"):
        return (a * b).sum(-1) / np.sqrt((a * a).sum(-1) * (b * b).sum(-1))


def rank_correlation(means: Sequence[Mean], others: Sequence[float]) -> Interval:
    """Spearman's, between some layers' means and other figures. Each mean is drawn from its t distribution."""
    values, (variances, freedoms) = np.array([mean.value for mean in means]), np.array([m.error for m in means]).T
    drawn = values + np.sqrt(variances) * np.random.RandomState(0).standard_t(freedoms, (5 * _RESAMPLES, len(means)))
    return from_draws(spearman(values, np.array(others)), spearman(drawn, np.array(others)))


class Comparison(NamedTuple):
    """A figure against a bar."""

    text: str
    found: Interval
    predicted: Literal["ahead", "behind"] = "ahead"
    bar: float = 0.0
    tie: float = 0.0
    """`TIE` where two scores are compared, and so can be tied."""
    to_decide: str = ""
    """The cheapest command that could decide it, if it is undecided."""

    @property
    def outcome(self) -> Outcome:
        return self.found.outcome(self.bar, self.tie)

    @property
    def status(self) -> Status:
        return "held" if self.outcome == self.predicted else "undecided" if self.outcome == "undecided" else "failed"


def _worst(comparisons: Iterable[Comparison]) -> Status:
    found = {comparison.status for comparison in comparisons}
    return "failed" if "failed" in found else "held" if found == {"held"} else "undecided"


class Claim(NamedTuple):
    text: str
    comparisons: Sequence[Comparison]
    """It holds if they all come out as predicted, and fails if one is decided otherwise."""
    premises: Sequence[Comparison] = ()
    """Unless these hold, the comparisons are no test of it."""
    note: str = ""

    @property
    def status(self) -> Status:
        return "undecided" if self.premises and _worst(self.premises) != "held" else _worst(self.comparisons)

    def table(self) -> Table:
        premises = [each._replace(text=f"premise: {each.text}") for each in self.premises]
        every = [*premises, *self.comparisons]
        rows = [(each.text, str(each.found), f"{each.bar:g}", each.predicted, each.outcome) for each in every]
        return Table(["figure", "found [95% interval]", "against", "predicted", "outcome"], rows)
