"""What a run trains and is scored on: one task, or the rungs of a ladder."""

import itertools
import logging
import math
from bisect import bisect_right
from collections.abc import Collection
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import torch

from seqbench.core import devices
from seqbench.core.errors import Leak
from seqbench.layers.build import build_model
from seqbench.layers.check import require_no_leak
from seqbench.records.ladder import area, reach
from seqbench.records.result import RungResult
from seqbench.records.spec import LadderSpec, RunSpec
from seqbench.train.batches import Batch, Source, model_inputs, open_source, training_batches, training_rows
from seqbench.train.fitting import fit
from seqbench.train.learner import Cut, Learner
from seqbench.train.memory import ess_inputs
from seqbench_generators.scoring import Metrics
from seqbench_generators.task import Task

_LONGEST_TRIAL = 2**13

log = logging.getLogger("seqbench")


class Stage(NamedTuple):
    """A task, its rows, and the spec of a run on that task alone."""

    spec: RunSpec
    task: Task
    source: Source

    @classmethod
    def of(cls, spec: RunSpec) -> "Stage":
        task = spec.task.load()
        return cls(spec, task, open_source(spec, task))

    def score(self, learner: Learner, split: str, size: int | None = None) -> Metrics | None:
        rows = getattr(self.spec.train, f"{split}_rows") or getattr(self.task.rows, split)
        return learner.score(self.task, self.source, split, rows, size)

    def require_causal(self, learner: Learner, brief: bool = False) -> None:
        inputs = ess_inputs(self.spec, self.task, self.source, min(8, learner.eval_rows))
        require_no_leak(self.spec, self.task, learner.model, inputs.to(learner.device), brief)


class Course:
    """One task."""

    def __init__(self, spec: RunSpec) -> None:
        self.spec, self.main = spec, Stage.of(spec)
        self.rungs: list[Stage | None] = []
        """One for each tested rung of a ladder, or None if the model cannot take it."""

    def cut(self, device: torch.device, ranks: int = 1) -> Cut:
        return fit(*self.main, device, ranks)

    def batches(self, step: int, pieces: int, ranks: int) -> list[Batch]:
        """The step's batch, in `pieces` parts for each rank."""
        spec, task, source = self.main
        return training_batches(task, *source("train", training_rows(spec, step)), pieces * ranks)

    def validate(self, learner: Learner) -> float | None:
        """None if an output is not finite."""
        metrics = self.main.score(learner, "validation")
        return metrics[self.main.task.metric] if metrics else None

    def test(self, learner: Learner) -> dict[str, Any] | None:
        """The fields of a result, or None if an output is not finite. Raises Leak."""
        self.main.require_causal(learner)
        devices.seed_all(self.spec.seed)
        metrics = self.main.score(learner, "test")
        return metrics and {"metrics": metrics | {"floor": self.main.task.floor()}}


class Climb(Course):
    """A ladder. Steps take the trained rungs in turn, less any that the model cannot take."""

    def __init__(self, spec: RunSpec, ladder: LadderSpec, device: torch.device) -> None:
        self.spec, self.ladder = spec, ladder
        self.stages = [Stage.of(spec.at_rung(rung)) for rung in ladder.rungs]
        refusals = _refusals(spec, device)
        self.refusals = refusals if _can_train(spec, refusals) else {}  # Training then fails with the model's error.
        self.trained = [i for i, rung in enumerate(ladder.rungs) if rung.trained and i not in self.refusals]
        self.tested = [ladder.rungs.index(rung) for rung in ladder.tested]
        self.main = self.stages[max(self.trained, key=lambda i: (self.stages[i].task.length, ladder.rungs[i].level))]
        self.rungs = [None if i in self.refusals else self.stages[i] for i in self.tested]

    def cut(self, device: torch.device, ranks: int = 1) -> Cut:
        """Fit both the longest rung and the shortest, whose many rows cost more if each has a large state."""
        shortest = min((self.stages[i] for i in self.trained), key=lambda stage: stage.task.length)
        cuts = [fit(*stage, device, ranks) for stage in (self.main, shortest)]
        return Cut(max(cut.pieces for cut in cuts), any(cut.recompute for cut in cuts))

    def batches(self, step: int, pieces: int, ranks: int) -> list[Batch]:
        if self.ladder.has_rows:
            index, rows = self._in_order(step)
        else:
            turn, place = divmod(step, len(self.trained))
            index, rows = self.trained[place], training_rows(self.stages[self.trained[place]].spec, turn)
        _, task, source = self.stages[index]
        return training_batches(task, *source("train", rows), min(pieces, len(rows) // ranks) * ranks)

    def _in_order(self, step: int) -> tuple[int, np.ndarray[Any, Any]]:
        """An epoch goes through each rung's rows. Its last batch of a rung is filled up with the first ones."""
        size, counts = self.spec.train.batch_size, [self.ladder.rungs[i].rows or 1 for i in self.trained]
        starts = [0, *itertools.accumulate(math.ceil(count / size) for count in counts)]
        place = bisect_right(starts, step % starts[-1]) - 1
        first = (step % starts[-1] - starts[place]) * size
        return self.trained[place], np.arange(first, first + size) % counts[place]

    def _score(self, index: int, learner: Learner, split: str) -> Metrics | None:
        """In batches of as many tokens as the main rung's."""
        stage = self.stages[index]
        return stage.score(learner, split, max(1, learner.eval_rows * self.main.task.length // stage.task.length))

    def validate(self, learner: Learner) -> float | None:
        """The area over the trained rungs alone."""
        scores = []
        for index in (i for i, rung in enumerate(self.ladder.rungs) if rung.trained):
            task = self.stages[index].task
            if index in self.refusals:
                scores.append((task.floor(), task.floor()))
            elif metrics := self._score(index, learner, "validation"):
                scores.append((metrics[task.metric], task.floor()))
            else:
                return None
        return area(*zip(*scores, strict=True))

    def test(self, learner: Learner) -> dict[str, Any] | None:
        rungs = [self._test_rung(index, learner) for index in self.tested]
        levels, scores, floors = ([getattr(rung, key) for rung in rungs] for key in ("level", "score", "floor"))
        for rung in (rung for rung in rungs if rung.reason):
            log.warning("warning: %s has no score at level %g: %s", self.spec.model.name, rung.level, rung.reason)
        metrics = {"area": area(scores, floors), "reach": reach(levels, scores).level, "floor": 0.0}
        return {"metrics": metrics, "rungs": rungs}

    def _test_rung(self, index: int, learner: Learner) -> RungResult:
        rung, stage = self.ladder.rungs[index], self.stages[index]
        found = RungResult(
            level=rung.level,
            trained=index in self.trained,
            length=stage.task.length,
            floor=stage.task.floor(),
            reason=self.refusals.get(index),
        )
        if found.reason:
            return found
        try:
            stage.require_causal(learner, brief=stage is not self.main)
            devices.seed_all(self.spec.seed)
            validation, test = (self._score(index, learner, split) for split in ("validation", "test"))
        except Exception as error:
            if found.trained or isinstance(error, Leak) or _may_pass(error):
                raise
            return found.model_copy(update={"reason": _reason(error)})
        if not validation or not test:
            return found.model_copy(update={"reason": "its outputs are not finite"})
        scores = {"score": test[stage.task.metric], "validation": validation[stage.task.metric], "metrics": test}
        return found.model_copy(update=scores)


def open_course(spec: RunSpec, device: torch.device) -> Course:
    return Climb(spec, spec.ladder, device) if spec.ladder else Course(spec)


def _may_pass(error: BaseException) -> bool:
    """Whether the machine is at fault and not the layer, which must then not be given a 0."""
    return devices.is_out_of_memory(error) or isinstance(error, OSError)


def _reason(error: BaseException) -> str:
    return f"it raised {error!r:.200}"


def why_no_rung(spec: RunSpec, device: torch.device) -> str | None:
    """Why the model can train on none of the ladder's rungs, or None if it can train."""
    refusals = _refusals(spec, device)
    return None if _can_train(spec, refusals) else f"it takes no trained rung: {next(iter(refusals.values()))}"


def _refusals(spec: RunSpec, device: torch.device) -> dict[int, str]:
    """Why a user's model cannot take some rungs, by their index in the ladder.

    The CPU is tried first, as an index out of range would leave a CUDA device unusable.
    """
    found: dict[int, str] = {}
    if spec.ladder and spec.model.is_users:
        tasks = [rung.task.load() for rung in spec.ladder.rungs]
        for place in dict.fromkeys([torch.device("cpu"), device]):
            with suppress(Exception):  # The checks before a run say why it cannot be built.
                model = build_model(spec.model, spec.task.load()).to(place)
                found = {index: error for index, task in enumerate(tasks) if (error := _refusal(model, task, place))}
                if _can_train(spec, found):
                    break
    return found


def _can_train(spec: RunSpec, refusals: Collection[int]) -> bool:
    """Whether a trained rung is left. A whole model is built for the top rung, so it must take that one."""
    taken = [rung for index, rung in enumerate(spec.ladder.rungs if spec.ladder else ()) if index not in refusals]
    return not refusals or any(rung.trained and (spec.model.backbone or rung.task == spec.task) for rung in taken)


@torch.no_grad()
def _refusal(model: torch.nn.Module, task: Task, device: torch.device) -> str | None:
    try:
        if task.length <= _LONGEST_TRIAL:
            model(model_inputs(task, task.batch("train", 0, 2)[0]).to(device))
    except Exception as error:
        return None if _may_pass(error) else _reason(error)
    return None
