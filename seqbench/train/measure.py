"""What is measured on trained weights: other test lengths, ESS, state and speed. Each can be added or redone."""

import time

from seqbench.core.devices import seed_all
from seqbench.core.errors import optional
from seqbench.layers.probing import trained_probe
from seqbench.records.result import MeasuredState, Memory, ModelState, Result, RungResult, StateSize
from seqbench.records.spec import ESS_KEYS, TrainConfig
from seqbench.train.course import Course, Stage
from seqbench.train.learner import Learner
from seqbench.train.memory import ess_inputs, final_memory
from seqbench.train.speed import measure_throughput
from seqbench.train.state import measure_states


def lacks(result: Result, config: TrainConfig, timed: bool = False) -> bool:
    """Whether `config` asks for a measurement that `result` does not have. Speed counts only if `timed`."""
    return result.lacks(config) or (timed and result.needs_timing(config))


def measure(earlier: Result, course: Course, learner: Learner, timed: bool) -> Result:
    """`earlier`, with what the course's spec asks for and it lacks. Raises Leak."""
    result, (spec, task, _), asked = earlier.model_copy(deep=True), course.main, course.spec.train
    config = asked.with_lengths_of(TrainConfig(**earlier.train))

    def at_length(length: int) -> Stage:
        other = task.at_length(length)
        return Stage(spec, other, other.take)

    tested = [task.at_length(n).length for n in config.eval_lengths] + [r.length for r in result.rungs if not r.reason]
    result.probe = trained_probe(learner.model, learner.device, task.length, tested)

    if not result.tested_for_leaks:
        for stage in (course.main, *(at_length(length) for length, found in result.lengths.items() if found)):
            stage.require_causal(learner)
        result.tested_for_leaks = True

    for length in result.untested_lengths(asked):
        other, result.lengths[length] = at_length(length), None
        with optional(f"{spec.model.name} has no score at length {length}"):
            other.require_causal(learner)
            seed_all(spec.seed)
            metrics = other.score(learner, "test")
            result.lengths[length] = metrics and metrics | {"floor": other.task.floor()}

    result.train = config.model_dump(mode="json")
    if earlier.needs_ess(asked):
        _add_ess(result, course, learner)
    else:
        result.train |= {key: earlier.train[key] for key in ESS_KEYS}
    if earlier.needs_state(asked):
        started = time.perf_counter()
        _add_state(result, course, learner)
        result.seconds["state"] = time.perf_counter() - started
    else:
        result.train["state_budget"] = earlier.train.get("state_budget")

    if timed and earlier.needs_timing(asked):  # Last, as its training steps move running statistics.
        with optional(f"{spec.model.name} has no speed"):
            spec = spec.with_train(speed_lengths=config.speed_lengths)
            result.throughput = measure_throughput(spec, task, learner, result.seconds.get("first_step", 0.0))
    return result


def _scored_rungs(result: Result, course: Course) -> list[tuple[RungResult, Stage]]:
    pairs = zip(result.rungs, course.rungs, strict=True)
    return [(rung, stage) for rung, stage in pairs if stage and rung.score is not None]


def _add_ess(result: Result, course: Course, learner: Learner) -> None:
    """A ladder's rungs share the budget."""
    rungs = _scored_rungs(result, course)

    def of(stage: Stage, validation: float | None) -> Memory:
        seed_all(stage.spec.seed)
        spec = stage.spec.with_train(ess_budget=stage.spec.train.ess_budget / max(1, len(rungs)))
        return final_memory(spec, stage.task, stage.source, learner, validation or 0.0)

    main = of(course.main, next((r.validation for r, stage in rungs if stage is course.main), result.validation))
    main.state, main.model_state = result.memory.state, result.memory.model_state
    result.memory = main
    for rung, stage in rungs:
        memory = main if stage is course.main else of(stage, rung.validation)
        rung.ess, rung.tss = memory.ess, memory.tss


def _add_state(result: Result, course: Course, learner: Learner) -> None:
    rungs = _scored_rungs(result, course)

    def of(stage: Stage) -> tuple[MeasuredState | None, ModelState | None]:
        config, shares = stage.spec.train, max(1, len(rungs))  # The usual budget follows from the steps.
        budget = config.state_budget and config.state_budget / shares
        spec = stage.spec.with_train(steps=config.steps // shares, state_budget=budget)
        with optional(f"{spec.model.name} has no measured state"):
            inputs = ess_inputs(*stage, min(8, max(2, 128 // stage.task.length))).to(learner.device)
            return measure_states(spec, learner.model, inputs)
        return None, None

    state, whole = of(course.main)
    if state:
        result.memory.state, result.memory.model_state = state, whole
    for rung, stage in rungs:
        found = state if stage is course.main else of(stage)[0]
        rung.state = found and StateSize(**found.model_dump(exclude={"layers"}))
