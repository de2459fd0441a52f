"""Whether a layer is ahead of a baseline on some ladders, from their seeds. docs/ladders.md gives the method."""

import math
import statistics
from collections.abc import Mapping, Sequence
from typing import Literal, NamedTuple

from scipy.special import fdtri, stdtrit

from seqbench.runs.ladder import Reach, reach
from seqbench.runs.result import Record
from seqbench.runs.verdict import Size

CONTROL = "none"
RISK = 0.05
"""Of any false "ahead" or "behind" in a whole verdict."""
_LEAST_SPREAD = 0.002  # Where every seed is perfect, a few rows more or less are no difference.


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

    @property
    def variance(self) -> float:
        return statistics.variance(self.counted) if self.areas[1:] else 0.0

    def by_rung(self, rungs: int) -> list[list[float]]:
        """The seeds that have a score on each."""
        return [[score for seed in self.scores if seed and (score := seed[i]) is not None] for i in range(rungs)]

    def reach(self, levels: Sequence[float]) -> Reach:
        """Of the mean over seeds."""
        return reach(levels, [statistics.fmean(found) if found else None for found in self.by_rung(len(levels))])


Layer = Mapping[str, Climbs]
"""By ladder."""


class Noise(NamedTuple):
    variance: float
    freedom: int


def usual_noise(baselines: Mapping[str, Layer], ladder: str) -> Noise:
    """Between seeds, pooled over the baselines. The control learns too little to vary."""
    climbs = [layer[ladder] for name, layer in baselines.items() if name != CONTROL or len(baselines) == 1]
    variance = statistics.fmean(each.variance for each in climbs)
    return Noise(max(variance, _LEAST_SPREAD**2), sum(len(each.areas) - 1 for each in climbs))


def _noise_of_mean(climbs: Climbs, usual: Noise) -> Noise:
    """Three seeds can agree by chance, so the usual spread is the least. One far above it stands on its own seeds."""
    seeds = len(climbs.areas)
    if seeds > 1 and climbs.variance > usual.variance * fdtri(seeds - 1, usual.freedom, 0.99):
        return Noise(climbs.variance / seeds, seeds - 1)
    return Noise(max(climbs.variance, usual.variance) / seeds, usual.freedom)


class Gap(NamedTuple):
    """A difference in area, and half the width of its interval."""

    value: float
    margin: float

    @property
    def word(self) -> Literal["ahead of", "level with", "behind"]:
        return "level with" if abs(self.value) <= self.margin else "ahead of" if self.value > 0 else "behind"


def gap(layer: Layer, baseline: Layer, noise: Mapping[str, Noise], weights: Mapping[str, float], family: int) -> Gap:
    """Over the ladders in `weights`. It is Welch's interval, with Bonferroni's allowance for `family` comparisons."""
    parts = []
    for ladder, weight in weights.items():
        sides = [_noise_of_mean(side[ladder], noise[ladder]) for side in (layer, baseline)]
        if sides[0].freedom == sides[1].freedom == noise[ladder].freedom:  # Both rest on the one pooled estimate.
            sides = [Noise(sides[0].variance + sides[1].variance, sides[0].freedom)]
        parts += [Noise(weight**2 * side.variance, side.freedom) for side in sides]
    variance = sum(part.variance for part in parts)
    freedom = variance**2 / sum(part.variance**2 / part.freedom for part in parts)
    margin = float(stdtrit(freedom, 1 - RISK / family / 2)) * math.sqrt(variance)
    return Gap(mean_area(layer, weights) - mean_area(baseline, weights), margin)


def mean_area(layer: Layer, weights: Mapping[str, float]) -> float:
    return sum(weight * layer[ladder].mean for ladder, weight in weights.items())
