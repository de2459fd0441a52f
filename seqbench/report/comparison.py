"""Whether a layer is ahead of a baseline on some ladders, from their seeds. docs/ladders.md gives the method."""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from typing import Literal, NamedTuple

from scipy.special import stdtr, stdtrit

from seqbench.records.ladder import Reach, reach
from seqbench.records.result import Record
from seqbench.records.verdict import LadderVerdict, Size, mean

CONTROL = "none"
HEADLINE = ("attention", "dlr", "gla")
RISK = 0.05
"""The share of a verdict's claims of "ahead" and "behind" that may be expected to be false."""
_USUAL_RISK = 0.01  # About what RISK leaves for each comparison of a verdict.
LEAST_SPREAD = 0.002  # Where every seed is perfect, a few rows more or less are no difference.


class Climbs(Record):
    """One layer on one ladder."""

    areas: list[float | None]
    """By seed; None for a failed run."""
    scores: list[list[float | None] | None]
    """By seed and rung."""
    size: Size

    @property
    def counted(self) -> list[float]:
        return [area or 0.0 for area in self.areas]

    @property
    def mean(self) -> float:
        return statistics.fmean(self.counted)

    def _columns(self, rungs: int) -> list[list[float | None]]:
        return [[seed[place] if seed else None for seed in self.scores] for place in range(rungs)]

    def by_rung(self, rungs: int) -> list[list[float]]:
        """Each seed's score, with 0 for one that failed there."""
        return [[score or 0.0 for score in column] for column in self._columns(rungs)]

    def failed(self, rungs: int) -> list[int]:
        """How many seeds failed on each rung, or as a whole."""
        return [column.count(None) for column in self._columns(rungs)]

    def reach(self, levels: Sequence[float]) -> Reach:
        """The reach of the mean scores over seeds."""
        rungs = zip(self.by_rung(len(levels)), self.failed(len(levels)), strict=True)
        return reach(levels, [mean(seeds) if failed < len(seeds) else None for seeds, failed in rungs])


def failure(seeds: Sequence[float | None], ladder: LadderVerdict | None) -> str | None:
    """The layer's own failures on one task, in words: whole seeds, and then single rungs."""
    parts = [f"{seeds.count(None)} failed"] if None in seeds else []
    if ladder:
        scored = [seed for seed in ladder.scores if seed]
        levels = [f"{at:g}" for place, at in enumerate(ladder.levels) if any(seed[place] is None for seed in scored)]
        parts += [f"failed with no score at {', '.join(levels)} {ladder.unit}"] if levels else []
    return ", ".join(parts) or None


Layer = Mapping[str, Climbs]
"""By ladder."""
Weights = Mapping[str, float]
"""A weight for each of some ladders. They sum to 1."""


class Baselines(NamedTuple):
    """The baselines' layers, by name."""

    full: Mapping[str, Layer]
    """Each at its best rate, on all its seeds."""
    rivals: Mapping[str, Layer]
    """The same; or, for a layer that has had one rate only, their runs at that rate."""


class Gap(NamedTuple):
    """A difference in area, and half the width of its interval."""

    value: float
    margin: float

    @property
    def word(self) -> Literal["ahead of", "level with", "behind"]:
        return "level with" if abs(self.value) <= self.margin else "ahead of" if self.value > 0 else "behind"


def mean_area(layer: Layer, weights: Weights) -> float:
    return sum(weight * layer[ladder].mean for ladder, weight in weights.items())


class _Noise(NamedTuple):
    variance: float
    freedom: float


def _margin(noise: _Noise, risk: float) -> float:
    variance, freedom = noise
    return float(stdtrit(freedom, 1 - risk / 2)) * math.sqrt(variance)


class Difference(NamedTuple):
    """A layer's area minus a baseline's, with two estimates of its variance. The more cautious one always counts.

    Welch's allows for a layer whose seeds vary more than others'. The one that is pooled over the baselines allows for
    three seeds that agree by chance.
    """

    value: float
    estimates: list[_Noise]

    @property
    def p_value(self) -> float:
        return max(2 * float(stdtr(freedom, -abs(self.value) / math.sqrt(var))) for var, freedom in self.estimates)

    def at(self, risk: float) -> Gap:
        return Gap(self.value, max(_margin(noise, risk) for noise in self.estimates))


def _between_seeds(layer: Layer, weights: Weights) -> _Noise:
    """The variance of each seed's mean over the ladders, as one seed's luck may carry from ladder to ladder."""
    seeds = zip(*([weight * area for area in layer[key].counted] for key, weight in weights.items()), strict=True)
    means = [sum(seed) for seed in seeds]
    return _Noise(max(LEAST_SPREAD**2, statistics.variance(means) if means[1:] else 0.0), len(means) - 1)


def _of_one_seed(name: str, each: Mapping[str, _Noise]) -> _Noise:
    """One seed shows no spread, so it is given the largest among the baseline `name` and the headline ones.

    Three seeds bound that spread loosely. The largest on the whole board bounds it too, and more surely the more layers
    there are, so the tighter bound counts. Half a degree of freedom for each layer is a rule of thumb, which a test
    checks on the board's own seeds.
    """
    near = max(each[other] for other in (*HEADLINE, name) if other in each)
    board = _Noise(max(each.values()).variance, max(near.freedom, len(each) / 2))
    return min(near, board, key=lambda noise: _margin(noise, _USUAL_RISK))


def difference(layer: Layer, name: str, baselines: Baselines, weights: Weights) -> Difference:
    """The layer's area minus that of the baseline `name`."""
    rival, each = baselines.rivals[name], {n: _between_seeds(other, weights) for n, other in baselines.full.items()}
    own = _between_seeds(layer, weights)
    if not own.freedom:
        own = _of_one_seed(name, each)
    counts = [min(len(side[key].areas) for key in weights) for side in (layer, rival)]
    sides = zip((own, each[name]), counts, strict=True)
    parts = [_Noise(noise.variance / count, noise.freedom) for noise, count in sides]
    total = sum(part.variance for part in parts)
    welch = _Noise(total, total**2 / sum(part.variance**2 / part.freedom for part in parts))
    usual = statistics.fmean(noise.variance for noise in each.values())
    pooled = _Noise(sum(usual / count for count in counts), sum(noise.freedom for noise in each.values()))
    return Difference(mean_area(layer, weights) - mean_area(rival, weights), [welch, pooled])


def risk_of_each(differences: Collection[Difference]) -> float:
    """Benjamini and Hochberg's level, at which the expected share of false claims among them all is at most RISK."""
    ordered, count = sorted(each.p_value for each in differences), max(1, len(differences))
    return RISK * max((rank for rank, p in enumerate(ordered, 1) if p < RISK * rank / count), default=1) / count
