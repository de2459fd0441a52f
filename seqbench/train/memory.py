"""How much of its state a run's model uses, and what that says about the run."""

import numpy as np
from torch import Tensor

from seqbench.core.errors import optional
from seqbench.ess.model import measure_model, summarize
from seqbench.records.result import MEASURING_FAILED, Memory
from seqbench.records.spec import RunSpec
from seqbench.train.batches import Source, model_inputs
from seqbench.train.learner import Learner
from seqbench_generators.scoring import normalized
from seqbench_generators.task import Task

_MAX_TOKENS = 2**16  # Long sequences get fewer samples.
_CURVE_SHARE, _CURVE_POINTS, _CURVE_TOKENS = 0.4, 11, 2**17
SOLVED, SATURATED, COLLAPSED = 0.95, 0.75, 0.1


def ess_inputs(spec: RunSpec, task: Task, source: Source, samples: int) -> Tensor:
    """The first validation rows."""
    count = min(samples, spec.train.validation_rows or samples, max(1, _MAX_TOKENS // task.length))
    return model_inputs(task, source("validation", np.arange(count))[0])


def _measure(spec: RunSpec, task: Task, source: Source, learner: Learner, samples: int, budget: float) -> Memory:
    if not budget:
        return Memory(reason="train.ess_budget is 0")
    inputs = ess_inputs(spec, task, source, samples).to(learner.device)
    with optional(f"{spec.model.name} has no ESS"):
        return summarize(measure_model(learner.model, inputs, spec.train.ess_tolerances, budget), task.demand)
    return Memory(reason=MEASURING_FAILED)


def curve_points(spec: RunSpec, task: Task) -> int:
    """How many validations measure ESS. Each needs a forward pass, which long sequences make dear."""
    return min(spec.train.evaluations + 1, _CURVE_POINTS, _CURVE_TOKENS // task.length)


def on_curve(spec: RunSpec, task: Task, index: int) -> bool:
    """Whether this validation measures ESS. Those that do are evenly spaced, and include the last."""
    count, last = curve_points(spec, task), min(spec.train.evaluations, spec.train.steps)
    return index in (last - round(k * last / max(1, count - 1)) for k in range(count))


def curve_memory(spec: RunSpec, task: Task, source: Source, learner: Learner) -> Memory:
    """A rougher measurement, for one point of the curve. All the points together take _CURVE_SHARE of the budget."""
    budget = spec.train.ess_budget * _CURVE_SHARE / max(1, curve_points(spec, task))
    return _measure(spec, task, source, learner, 1 if task.length > 512 else min(2, spec.train.ess_samples), budget)


def final_memory(spec: RunSpec, task: Task, source: Source, learner: Learner, validation: float) -> Memory:
    memory = _measure(spec, task, source, learner, spec.train.ess_samples, spec.train.ess_budget * (1 - _CURVE_SHARE))
    memory.short_conv_state = spec.model.short_conv_state
    memory.diagnosis = diagnose(memory, validation, task.floor())
    return memory


def diagnose(memory: Memory, score: float, floor: float) -> str | None:
    """A verdict word, a colon and its reason. It goes by tolerance-ESS, as the ESS paper does."""
    if (filled := memory.filled) is None or (alive := memory.alive) is None:
        return None
    if floor > 1:  # Only a perplexity has such a floor, and no perplexity counts as solved.
        return None
    share = f"{filled:.0%} of the state carries a signal"
    if normalized(score, floor) >= SOLVED:
        return f"solved: {share}"
    if alive <= COLLAPSED:
        return f"collapsed: the task is unsolved and only {alive:.0%} of the usable state carries a signal"
    if memory.tss is not None and memory.tss <= 1:
        return "unsolved: a state of one number a channel always counts as fully used, which says nothing of its size"
    if filled >= SATURATED:
        return f"saturated: the task is unsolved and {share}; a larger state may help"
    return f"unsolved: neither saturated nor collapsed, as {share}"
