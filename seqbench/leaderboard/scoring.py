"""An entry's score, which depends on no other entry, and the order of entries."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from seqbench.records.verdict import mean_and_spread
from seqbench_generators.scoring import normalized

_T_95 = 2.776  # Student's t for two sets of three seeds.
_LEAST_GAP = 0.005


class TaskScores(NamedTuple):
    group: str
    floor: float
    seeds: Sequence[float | None]
    """Test scores; None for a failed run."""

    def normalized(self) -> list[float]:
        return [0.0 if score is None else normalized(score, self.floor) for score in self.seeds]

    @property
    def mean(self) -> float:
        return mean_and_spread(self.seeds, self.floor)[0]


class Standing(NamedTuple):
    score: float
    spread: float | None
    seeds: int
    groups: dict[str, float]


def standing(tasks: Iterable[TaskScores]) -> Standing:
    """Each seed's scores are averaged within groups and then across them. The score is the mean over seeds."""
    members: dict[str, list[list[float]]] = {}
    for task in tasks:
        members.setdefault(task.group, []).append(task.normalized())
    groups = {group: np.mean(scores, 0) for group, scores in members.items()}
    by_seed = np.mean(list(groups.values()), 0).tolist()
    return Standing(*mean_and_spread(by_seed, 0), len(by_seed), {k: statistics.fmean(v) for k, v in groups.items()})


def ranks(standings: Mapping[str, Standing]) -> dict[str, str]:
    """Best first. The rows below one share its rank, marked =, down to the first that is clearly worse than it."""
    tiers: list[list[str]] = []
    for name in sorted(standings, key=lambda name: (-standings[name].score, name)):
        if not tiers or _clearly_better(standings[tiers[-1][0]], standings[name]):
            tiers.append([])
        tiers[-1].append(name)
    found: dict[str, str] = {}
    for tier in tiers:
        found |= dict.fromkeys(tier, f"{len(found) + 1}{'=' if len(tier) > 1 else ''}")
    return found


def _clearly_better(first: Standing, second: Standing) -> bool:
    error = math.hypot(*((each.spread or 0) / math.sqrt(each.seeds) for each in (first, second)))
    return first.score - second.score > max(_LEAST_GAP, _T_95 * error)


def tolerance(rerun: TaskScores) -> float:
    """How far a rerun's mean may be from the entry's. The entry's own spread cannot widen it."""
    return min(0.1, 0.02 + 2 * (mean_and_spread(rerun.seeds, rerun.floor)[1] or 0))


def agrees(claimed: TaskScores, rerun: TaskScores) -> bool:
    """Below the floor, all scores are alike."""
    return abs(max(claimed.mean, claimed.floor) - max(rerun.mean, rerun.floor)) <= tolerance(rerun)
