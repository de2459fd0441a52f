"""How much of its state a run's model uses, and what that says about the run."""

from seqbench.core.errors import optional
from seqbench.ess.model import measure_model, summarize
from seqbench.records.result import MEASURING_FAILED, Memory
from seqbench.train.course import Stage
from seqbench.train.learner import Learner
from seqbench_generators.scoring import normalized

_CURVE_SHARE, _CURVE_POINTS, _CURVE_TOKENS = 0.4, 11, 2**17
SOLVED, SATURATED, COLLAPSED = 0.95, 0.75, 0.1


def _measure(stage: Stage, learner: Learner, samples: int, share: float) -> Memory:
    config = stage.spec.train
    if not config.ess_budget:
        return Memory(reason="train.ess_budget is 0")
    inputs = stage.inputs(samples, learner.device)
    with optional(f"{stage.spec.model.name} has no ESS"):
        layers = measure_model(learner.model, inputs, config.ess_tolerances, config.ess_budget * share)
        return summarize(layers, stage.task.demand)
    return Memory(reason=MEASURING_FAILED)


def curve_memory(stage: Stage, learner: Learner, index: int) -> Memory:
    """A rougher measurement at that validation, if it is one of a few that are evenly spaced and include the last.

    Each needs a forward pass, which long sequences make dear. Together they take _CURVE_SHARE of the budget.
    """
    config, length = stage.spec.train, stage.task.length
    count = min(config.evaluations + 1, _CURVE_POINTS, _CURVE_TOKENS // length)
    last = min(config.evaluations, config.steps)
    if index not in (last - round(k * last / max(1, count - 1)) for k in range(count)):
        return Memory()
    return _measure(stage, learner, 1 if length > 512 else min(2, config.ess_samples), _CURVE_SHARE / count)


def final_memory(stage: Stage, learner: Learner, validation: float, shares: int) -> Memory:
    memory = _measure(stage, learner, stage.spec.train.ess_samples, (1 - _CURVE_SHARE) / shares)
    memory.short_conv_state = stage.spec.model.short_conv_state
    memory.diagnosis = diagnose(memory, validation, stage.task.floor())
    return memory


def diagnose(memory: Memory, score: float, floor: float) -> str | None:
    """A verdict word, a colon and its reason. It goes by tolerance-ESS, as the ESS paper does."""
    if memory.filled is None or memory.tolerance_ess is None or not memory.max_ess:
        return None
    if floor > 1:  # Only a perplexity has such a floor, and no perplexity counts as solved.
        return None
    filled, alive = memory.filled, memory.tolerance_ess / memory.max_ess  # Of the whole state, and of what is usable.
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
