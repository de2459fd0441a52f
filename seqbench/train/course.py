"""What a run trains and is scored on: the rungs of a ladder. A plain task is a ladder of one."""

import itertools
import logging
import math
import time
import timeit
from bisect import bisect_right
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn

from seqbench.core import devices
from seqbench.core.errors import Forbidden, Leak
from seqbench.layers.build import build_model
from seqbench.layers.check import require_no_leak
from seqbench.records.ladder import area
from seqbench.records.result import RungResult
from seqbench.records.spec import RungSpec, RunSpec
from seqbench.train.batches import Batch, Source, ess_inputs, model_inputs, open_source, training_batches, training_rows
from seqbench.train.conditions import is_small
from seqbench.train.fitting import fit
from seqbench.train.learner import Cut, Learner
from seqbench_generators.rng import Array
from seqbench_generators.scoring import Metrics, normalized
from seqbench_generators.task import Task

_LONGEST_TRIAL = 2**13
_PRIMER_BATCHES = 2
_AT_ONCE = 8

log = logging.getLogger("seqbench")


@dataclass(eq=False)
class Stage:
    """A rung with its rows, and the spec of a run on that rung alone."""

    rung: RungSpec
    spec: RunSpec
    task: Task
    source: Source
    refusal: str | None = None
    """Why the model cannot take it."""

    def at_length(self, length: int) -> "Stage":
        task = self.task.at_length(length)
        return replace(self, task=task, source=task.take)

    def inputs(self, samples: int, device: torch.device, padded: bool = False) -> Tensor:
        return ess_inputs(self.spec, self.task, self.source, samples, padded).to(device)

    def rows(self, split: str) -> int:
        return int(getattr(self.spec.train, f"{split}_rows") or getattr(self.task.rows, split))

    def score(self, learner: Learner, split: str, size: int | None = None) -> Metrics | None:
        return learner.score(self.task, self.source, split, self.rows(split), size)

    def result(self, **found: Any) -> RungResult:
        about = self.rung.model_dump(include={"level", "longer"}) | {"trained": self.rung.trained and not self.refusal}
        return RungResult(**about, length=self.task.length, floor=self.task.floor(), **found)

    def require_causal(self, learner: Learner, brief: bool = False) -> None:
        inputs = self.inputs(min(8, learner.eval_rows), learner.device, padded=True)
        require_no_leak(self.spec, self.task, learner.model, inputs, brief)


class Course:
    """Each primer trains alone, and then steps take the trained rungs in turn, less any that the model cannot take."""

    def __init__(self, spec: RunSpec, device: torch.device) -> None:
        self.spec, self.device = spec, device
        refusals = _refusals(spec, device)
        if not _can_train(spec, refusals):
            refusals = {}  # Training then fails with the model's own error.
        every = []
        for index, rung in enumerate((*spec.rungs, *spec.primers)):
            own, task = spec.at_rung(rung), rung.task.load()
            every.append(Stage(rung, own, task, open_source(own, task), refusals.get(index)))
        self.stages = every[: len(spec.rungs)]
        self.primers = [stage for stage in every[len(spec.rungs) :] if not stage.refusal]
        self.trained = [stage for stage in self.stages if stage.rung.trained and not stage.refusal]
        self.tested = sorted((stage for stage in self.stages if stage.rung.tested), key=lambda stage: stage.rung.level)
        self.main = max(self.trained, key=lambda stage: (stage.task.length, stage.rung.level))

    def learner(self, model: nn.Module, cut: Cut | None = None, ranks: int = 1) -> Learner:
        return Learner(model, self.main.task, self.main.spec.train, self.device, ranks, cut)

    def cut(self, ranks: int = 1) -> Cut:
        """Fit both the longest rung and the shortest, whose many rows cost more if each has a large state."""
        ends = dict.fromkeys([self.main, min(self.trained + self.primers, key=lambda stage: stage.task.length)])
        cuts = [fit(stage.spec, stage.task, stage.source, self.device, ranks) for stage in ends]
        return Cut(max(cut.pieces for cut in cuts), any(cut.recompute for cut in cuts))

    @torch.no_grad()
    def require_time(self) -> None:
        """Refuse rows so long that one would take ten minutes, if a trial on its start shows a quadratic cost."""

        def timed(steps: int) -> float:
            return min(
                timeit.repeat(lambda: float(model(row[:, :steps]).sum()), timer=time.thread_time, number=1, repeat=3)
            )

        longest, seconds = max(self.stages, key=lambda stage: stage.task.length), 0.0
        if (times := longest.task.length / _LONGEST_TRIAL) > 8:
            with suppress(Exception):  # The checks say why a model cannot run.
                model = build_model(self.spec.model, self.main.task).to(self.device)
                row = longest.inputs(1, self.device, padded=True)
                if (trial := timed(_LONGEST_TRIAL)) > 8 * timed(_LONGEST_TRIAL // 4):
                    seconds = trial * times**2
        if seconds > 600:
            cost = f"about {seconds / 60:,.0f} minutes for one row of {longest.task.length:,} steps on {self.device}"
            raise Forbidden(f"{self.spec.model.name} would take {cost}: shorten the rows, or use a faster device")

    def batches(self, step: int, pieces: int, ranks: int, primer: Stage | None = None) -> list[Batch]:
        """The step's batch, in `pieces` parts for each rank. A primer's rows come after any that a rung will get."""
        if primer:
            stage, rows = primer, training_rows(primer.spec, self.spec.train.steps + step)
        else:
            stage, rows = self._in_order(step) if self.main.rung.rows else self._in_turn(step)
        return training_batches(stage.task, *stage.source("train", rows), min(pieces, len(rows) // ranks) * ranks)

    def _in_turn(self, step: int) -> tuple[Stage, Array]:
        turn, place = divmod(step, len(self.trained))
        return self.trained[place], training_rows(self.trained[place].spec, turn)

    def _in_order(self, step: int) -> tuple[Stage, Array]:
        """An epoch goes through each rung's fixed rows. Its last batch of a rung is filled up with the first ones."""
        size, counts = self.spec.train.batch_size, [stage.rung.rows or 1 for stage in self.trained]
        starts = [0, *itertools.accumulate(math.ceil(count / size) for count in counts)]
        place = bisect_right(starts, step % starts[-1]) - 1
        first = (step % starts[-1] - starts[place]) * size
        return self.trained[place], np.arange(first, first + size) % counts[place]

    def rows_at_once(self, stage: Stage, learner: Learner) -> int:
        """As many tokens as a batch of the main rung has. A card scores several small batches in the time of one."""
        is_idle = self.device.type == "cuda" and is_small(self.main.spec) and learner.cut == Cut(1)
        batches = _AT_ONCE if is_idle and not learner.config.eval_batch_size else 1
        return max(1, batches * learner.eval_rows * self.main.task.length // stage.task.length)

    def _score(self, stage: Stage, learner: Learner, split: str) -> Metrics | None:
        return stage.score(learner, split, self.rows_at_once(stage, learner))

    def primer_score(self, primer: Stage, learner: Learner) -> float:
        """On a few validation rows, from 0 at its floor to 1."""
        task, rows = primer.task, _PRIMER_BATCHES * primer.spec.train.batch_size
        metrics = learner.score(task, primer.source, "validation", rows, self.rows_at_once(primer, learner))
        return normalized(metrics[task.metric], task.floor()) if metrics else 0.0

    def validate(self, learner: Learner) -> float | None:
        """The run's metric on the rungs that are meant for training. None if an output is not finite."""
        scores: dict[Stage, float | None] = {stage: None for stage in self.stages if stage.rung.trained}
        for stage in self.trained:
            if not (metrics := self._score(stage, learner, "validation")):
                return None
            scores[stage] = metrics[stage.task.metric]
        if not self.spec.ladder:
            return scores[self.main]
        return area(list(scores.values()), [stage.task.floor() for stage in scores])

    def test(self, learner: Learner) -> list[RungResult]:
        """Empty if a plain task has no score, which no other rung can make up for. Raises Leak."""
        rungs = [self._test_rung(stage, learner) for stage in self.tested]
        if not self.spec.ladder and rungs[0].reason:
            return []
        for rung in rungs:
            if rung.reason:
                log.warning("warning: %s has no score at level %g: %s", self.spec.model.name, rung.level, rung.reason)
        return rungs

    def _test_rung(self, stage: Stage, learner: Learner) -> RungResult:
        task, trained, rung = stage.task, stage in self.trained, stage.result
        if stage.refusal:
            return rung(reason=stage.refusal)
        try:
            stage.require_causal(learner, brief=stage is not self.main)
            devices.seed_all(self.spec.seed)
            # A plain task's validation score is the run's, which is known already.
            validation = self._score(stage, learner, "validation") if self.spec.ladder else {}
            test = self._score(stage, learner, "test")
        except Exception as error:
            if trained or isinstance(error, Leak) or _may_pass(error):
                raise
            return rung(reason=_reason(error))
        if validation is None or test is None:
            return rung(reason="its outputs are not finite")
        return rung(score=test[task.metric], validation=validation.get(task.metric), metrics=test)


def why_no_rung(spec: RunSpec, device: torch.device) -> str | None:
    """Why the model can train on none of the ladder's rungs, or None if it can train."""
    refusals = _refusals(spec, device)
    return None if _can_train(spec, refusals) else f"it takes no trained rung: {next(iter(refusals.values()))}"


def _refusals(spec: RunSpec, device: torch.device) -> dict[int, str]:
    """Why a user's model cannot take some of several rungs and primers, by their index.

    The CPU is tried first, as an index out of range would leave a CUDA device unusable.
    """
    found: dict[int, str] = {}
    if spec.model.is_users and len(rungs := (*spec.rungs, *spec.primers)) > 1:
        tasks = [rung.task.load() for rung in rungs]
        for place in dict.fromkeys([torch.device("cpu"), device]):
            with suppress(Exception):  # The checks before a run say why it cannot be built.
                model = build_model(spec.model, spec.task.load()).to(place)
                found = {index: error for index, task in enumerate(tasks) if (error := _refusal(model, task, place))}
                if _can_train(spec, found):
                    break
    return found


def _can_train(spec: RunSpec, refusals: dict[int, str]) -> bool:
    """Whether a trained rung is left. A whole model is built for the top rung, so it must take that one."""
    taken = [rung for index, rung in enumerate(spec.rungs) if rung.trained and index not in refusals]
    return any(spec.model.backbone or rung.task == spec.task for rung in taken)


@torch.no_grad()
def _refusal(model: nn.Module, task: Task, device: torch.device) -> str | None:
    try:
        if task.length <= _LONGEST_TRIAL:
            model(model_inputs(task, task.batch("train", 0, 2)[0]).to(device))
    except Exception as error:
        return None if _may_pass(error) else _reason(error)
    return None


def _may_pass(error: BaseException) -> bool:
    """Whether the machine is at fault and not the layer, which must then not be given a 0."""
    return devices.is_out_of_memory(error) or isinstance(error, OSError)


def _reason(error: BaseException) -> str:
    return f"it raised {error!r:.200}"
