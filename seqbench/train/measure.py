"""What is measured on trained weights. MEASUREMENTS has a row for each, and a finished run gains any that it lacks."""

import time
from collections.abc import Callable
from typing import NamedTuple

from seqbench.core.devices import seed_all
from seqbench.core.errors import optional
from seqbench.layers.probing import trained_probe
from seqbench.records.result import MEASURING_FAILED, Memory, Result, RungResult, StateSize
from seqbench.records.spec import ESS_KEYS, TrainConfig
from seqbench.train.course import Course, Stage
from seqbench.train.learner import Learner
from seqbench.train.logs import unwritten_logs
from seqbench.train.memory import final_memory
from seqbench.train.speed import measure_throughput
from seqbench.train.state import measure_states


class Measurement(NamedTuple):
    is_lacking: Callable[[Result, TrainConfig], bool]
    add: Callable[[Result, Course, Learner], None]
    """Puts its figures into the result."""
    keys: tuple[str, ...] = ()
    """Its `train.*` keys. A result has the values that it was measured with."""


def _add_probe(result: Result, course: Course, learner: Learner) -> None:
    task = course.main.task
    tested = [task.at_length(length).length for length in result.train["eval_lengths"]]
    tested += [rung.length for rung in result.rungs if not rung.reason]
    result.probe = trained_probe(learner.model, learner.device, task.length, tested)


def _test_for_leaks(result: Result, course: Course, learner: Learner) -> None:
    others = [course.main.at_length(length) for length, metrics in result.lengths.items() if metrics]
    for stage in (course.main, *others):
        stage.require_causal(learner)
    result.tested_for_leaks = True


def _untested_lengths(result: Result, config: TrainConfig) -> list[int]:
    """A length that failed is tried again, as its fault may have passed."""
    return [length for length in dict.fromkeys(config.eval_lengths) if not result.lengths.get(length)]


def _add_lengths(result: Result, course: Course, learner: Learner) -> None:
    for length in _untested_lengths(result, course.spec.train):
        stage = course.main.at_length(length)
        result.lengths[length] = None
        with optional(f"{result.model.name} has no score at length {length}"):
            stage.require_causal(learner)
            seed_all(result.seed)
            metrics = stage.score(learner, "test")
            result.lengths[length] = metrics and metrics | {"floor": stage.task.floor()}


def _scored_rungs(result: Result, course: Course) -> dict[Stage, RungResult]:
    """These share a budget for measuring."""
    pairs = zip(course.tested, result.by_rung, strict=True)
    return {stage: rung for stage, rung in pairs if rung.score is not None and not stage.refusal}


def _lacks_ess(result: Result, config: TrainConfig) -> bool:
    """A budget of 0 keeps an earlier measurement."""
    asked = config.model_dump(mode="json", include=set(ESS_KEYS))
    is_wanting = result.memory.reason == MEASURING_FAILED or any(result.train.get(key) != asked[key] for key in asked)
    return result.memory == Memory() or (is_wanting and config.ess_budget > 0)


def _add_ess(result: Result, course: Course, learner: Learner) -> None:
    rungs = _scored_rungs(result, course)
    for stage in dict.fromkeys([course.main, *rungs]):
        seed_all(result.seed)
        validation = rungs[stage].validation if stage in rungs else result.validation
        memory = final_memory(stage, learner, validation or 0.0, shares=max(1, len(rungs)))
        if stage is course.main:
            memory.state, memory.model_state = result.memory.state, result.memory.model_state
            result.memory = memory
        if stage in rungs:
            rungs[stage].ess, rungs[stage].tss = memory.ess, memory.tss


def _lacks_state(result: Result, config: TrainConfig) -> bool:
    """A budget of 0, or the default, keeps an earlier measurement."""
    state, had = result.memory.state, result.train.get("state_budget")
    if state is None or config.state_budget == 0:
        return state is None
    failed = any(layer.reason == MEASURING_FAILED for layer in state.layers)
    return failed or had == 0 or config.state_budget not in (None, had)


def _add_state(result: Result, course: Course, learner: Learner) -> None:
    rungs, config = _scored_rungs(result, course), course.spec.train
    shares = max(1, len(rungs))
    budget = config.state_budget and config.state_budget / shares
    for stage in dict.fromkeys([course.main, *rungs]):
        spec = stage.spec.with_train(steps=config.steps // shares, state_budget=budget)  # The usual budget is by steps.
        with optional(f"{result.model.name} has no measured state"):
            inputs = stage.inputs(min(8, max(2, 128 // stage.task.length)), learner.device)
            state, whole = measure_states(spec, learner.model, inputs)
            if stage is course.main:
                result.memory.state, result.memory.model_state = state, whole
            if stage in rungs:
                rungs[stage].state = StateSize(**state.model_dump(exclude={"layers"}))


def needs_timing(result: Result, config: TrainConfig) -> bool:
    speed = result.throughput
    if not speed or not speed.alone or speed.out_of_date or not (speed.decode_tokens_per_s or speed.decode_reason):
        return result.status == "ok"
    lengths = {result.task.load().at_length(length).length for length in config.speed_lengths}
    return not lengths <= {at.length for at in speed.by_length}


def _add_speed(result: Result, course: Course, learner: Learner) -> None:
    with optional(f"{result.model.name} has no speed"):
        lengths, first_step = result.train["speed_lengths"], result.seconds.get("first_step", 0.0)
        result.throughput = measure_throughput(course.main, learner, lengths, first_step)


MEASUREMENTS = {
    "probe": Measurement(lambda result, config: not result.probe or any(_untested_lengths(result, config)), _add_probe),
    "leaks": Measurement(lambda result, _: not result.tested_for_leaks, _test_for_leaks),
    "lengths": Measurement(lambda result, config: any(_untested_lengths(result, config)), _add_lengths),
    "ess": Measurement(_lacks_ess, _add_ess, ESS_KEYS),
    "state": Measurement(_lacks_state, _add_state, ("state_budget",)),
    "speed": Measurement(needs_timing, _add_speed),  # Last, as its training steps move running statistics.
}


def _lacking(result: Result, config: TrainConfig, timed: bool) -> list[str]:
    return [name for name, row in MEASUREMENTS.items() if (timed or name != "speed") and row.is_lacking(result, config)]


def lacks(result: Result, config: TrainConfig, timed: bool = False) -> bool:
    """Whether `config` asks for a measurement or a log that a scored run does not have. Speed counts if `timed`."""
    return result.status == "ok" and bool(_lacking(result, config, timed) or unwritten_logs(result, config))


def measure(earlier: Result, course: Course, learner: Learner, timed: bool) -> Result:
    """`earlier`, with what the course's spec asks for and it lacks. Raises Leak."""
    result, lacking = earlier.model_copy(deep=True), _lacking(earlier, course.spec.train, timed)
    result.train = course.spec.train.with_lengths_of(TrainConfig(**earlier.train)).model_dump(mode="json")
    for name, row in MEASUREMENTS.items():
        if name in lacking:
            started = time.perf_counter()
            row.add(result, course, learner)
            result.seconds[name] = time.perf_counter() - started
        else:
            result.train |= {key: earlier.train.get(key) for key in row.keys}
    return result
