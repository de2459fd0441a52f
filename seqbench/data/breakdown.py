"""Where predictions go wrong: the score by position and by a task's facts, the kinds of mistake, and wrong rows."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import numpy as np

from seqbench_generators.rng import Array
from seqbench_generators.scoring import IGNORE, Metrics, Scoring
from seqbench_generators.task import Task

Predicted = tuple[Array, Array, Array]
"""Inputs, targets and predictions."""

_SHOWN_ROWS, _WRONG = 3, 0.1
_LEAST_STEP, _LEAST_DEVIATIONS = 0.05, 5
_MOST_MISTAKES = 2**14  # That are sorted into kinds, on each rung.


class WrongRow(NamedTuple):
    task: Task
    place: int
    arrays: Predicted


class Step(NamedTuple):
    value: float
    below: float
    from_there: float
    rung: float | None


class Breakdown:
    """Of a task, or pooled over a ladder's rungs."""

    def __init__(self, scoring: type[Scoring]) -> None:
        self.scoring = scoring
        self.sums: dict[str, dict[Any, Array]] = defaultdict(dict)
        """For each value of each fact: the sum of its targets' errors, and their number."""
        self.by_rung: dict[float | None, dict[str, dict[Any, Array]]] = {}
        self.kinds: Counter[str] = Counter()
        self.by_chance: Counter[str] = Counter()
        """The kinds of the same mistakes, if each had given another target, at random."""
        self.wrong_rows: dict[float | None, list[WrongRow]] = defaultdict(list)

    def add(self, task: Task, batches: Iterable[Predicted], rung: float | None = None) -> Metrics:
        """All of one task's or one rung's rows. It returns their metrics."""
        scoring, own, first, limit = task.scoring(task), Breakdown(task.scoring), 0, self.kinds.total() + _MOST_MISTAKES
        for inputs, targets, predictions in batches:
            scoring.add(inputs, targets, predictions)
            mask, errors = scoring.scored(targets)[0], scoring.errors(targets, predictions)
            rows, positions = np.nonzero(mask)
            facts = {} if rung is None else {"rung": np.full(len(rows), rung)}
            for name, values in (facts | {"position": positions} | scoring.facts(inputs, targets)).items():
                own._count(name, values, errors)
            wrong = (errors > _WRONG * scoring.error_scale) & (scoring.each_target != "perplexity")
            for row in np.unique(rows[wrong])[: _SHOWN_ROWS - len(self.wrong_rows[rung])].tolist():
                self.wrong_rows[rung].append(WrongRow(task, first + row, (inputs[row], targets[row], predictions[row])))
            if scoring.each_target == "accuracy" and targets.shape == mask.shape and self.kinds.total() < limit:
                self._sort(task, (inputs, targets, predictions), zip(rows[wrong], positions[wrong], strict=True))
            first += len(inputs)
        self.by_rung[rung] = own.sums
        for name, sums in own.sums.items():
            for value in sums:
                sums[value] = sums[value] / (scoring.error_scale, 1)
                self.sums[name][value] = self.sums[name].get(value, 0) + sums[value]
        return scoring.metrics() | {"floor": task.floor()}

    def _count(self, name: str, values: Array, errors: Array) -> None:
        distinct, places = np.unique(values, return_inverse=True)
        pairs = np.stack([np.bincount(places, errors), np.bincount(places)], 1)
        for value, pair in zip(distinct.tolist(), pairs, strict=True):
            self.sums[name][value] = self.sums[name].get(value, 0) + pair

    def _sort(self, task: Task, batch: Predicted, mistakes: Iterator[tuple[int, int]]) -> None:
        (inputs, targets, predictions), random = batch, np.random.RandomState(0)
        answers = targets[targets != IGNORE]
        for row, position in mistakes:
            place = inputs[row], targets[row], int(position)
            if kind := task.mistake(*place, int(predictions[row, position])):
                self.kinds[kind] += 1
                if (guess := int(answers[random.randint(len(answers))])) != targets[row, position]:
                    self.by_chance[task.mistake(*place, guess) or ""] += 1

    def score(self, pair: Array) -> float:
        return self.scoring.from_error(float(pair[0] / pair[1]))

    def step(self, name: str) -> Step | None:
        """The cut that explains most of one rung's errors. Over all rungs, a harder rung would pass for a step."""
        found = []
        for rung, own in self.by_rung.items():
            if len(values := sorted(own[name])) < 2 or isinstance(values[0], str | bool):
                continue
            running = np.cumsum([own[name][value] for value in values], 0)
            below, above, (error, count) = running[:-1], running[-1] - running[:-1], running[-1]
            gaps = below[:, 0] / below[:, 1] - above[:, 0] / above[:, 1]
            explained = gaps**2 * below[:, 1] * above[:, 1] / count / max(0.25, (error / count) ** 2)
            if abs(gaps[best := explained.argmax()]) >= _LEAST_STEP and explained[best] >= _LEAST_DEVIATIONS**2:
                found.append(
                    (explained[best], Step(values[best + 1], self.score(below[best]), self.score(above[best]), rung))
                )
        return max(found)[1] if found else None

    def json(self) -> dict[str, Any]:
        by = {
            name: [
                {"value": value, "score": self.score(own[value]), "count": int(own[value][1])} for value in sorted(own)
            ]
            for name, own in self.sums.items()
        }
        errors = [
            {"kind": kind, "count": count, "share": count / self.kinds.total()}
            | {"by_chance": self.by_chance[kind] / max(1, self.by_chance.total())}
            for kind, count in self.kinds.most_common()
        ]
        steps = {name: step._asdict() for name in self.sums if (step := self.step(name))}
        return {"scored_by": self.scoring.each_target, "by": by, "steps": steps, "errors": errors}
