"""What is measured on trained weights: other test lengths, ESS, state and speed. Each can be added or redone."""

import time

from seqbench.core.devices import seed_all
from seqbench.core.errors import optional
from seqbench.harness.batches import Source
from seqbench.harness.learner import Learner
from seqbench.harness.memory import ess_inputs, final_memory
from seqbench.harness.speed import measure_throughput
from seqbench.harness.state import measure_states
from seqbench.models.check import require_no_leak
from seqbench.runs.result import Result
from seqbench.runs.spec import ESS_KEYS, RunSpec, TrainConfig
from seqbench_generators.task import Task


def require_causal(spec: RunSpec, task: Task, source: Source, learner: Learner) -> None:
    inputs = ess_inputs(spec, task, source, min(8, learner.eval_rows))
    require_no_leak(spec, task, learner.model, inputs.to(learner.device))


def measure(earlier: Result, spec: RunSpec, source: Source, learner: Learner, timed: bool) -> Result:
    """`earlier`, with what `spec` asks for and it lacks. Raises Leak."""
    result, task, asked = earlier.model_copy(deep=True), spec.task.load(), spec.train
    config = asked.with_lengths_of(TrainConfig(**earlier.train))
    if not result.tested_for_leaks:
        require_causal(spec, task, source, learner)
        for other in (task.at_length(length) for length, found in result.lengths.items() if found):
            require_causal(spec, other, other.take, learner)
        result.tested_for_leaks = True

    for length in result.untested_lengths(asked):
        other, result.lengths[length] = task.at_length(length), None
        with optional(f"{spec.model.name} has no score at length {length}"):
            require_causal(spec, other, other.take, learner)
            seed_all(spec.seed)
            metrics = learner.score(other, other.take, "test", config.test_rows or other.rows.test)
            result.lengths[length] = metrics and metrics | {"floor": other.floor()}

    result.train = config.model_dump(mode="json")
    if earlier.needs_ess(asked):
        seed_all(spec.seed)
        result.memory = final_memory(spec, task, source, learner, result.validation or 0.0)
        result.memory.state, result.memory.model_state = earlier.memory.state, earlier.memory.model_state
    else:
        result.train |= {key: earlier.train[key] for key in ESS_KEYS}
    if earlier.needs_state(asked):
        started = time.perf_counter()
        with optional(f"{spec.model.name} has no measured state"):
            inputs = ess_inputs(spec, task, source, min(8, max(2, 128 // task.length))).to(learner.device)
            result.memory.state, result.memory.model_state = measure_states(spec, learner.model, inputs)
        result.seconds["state"] = time.perf_counter() - started
    else:
        result.train["state_budget"] = earlier.train.get("state_budget")

    if timed and earlier.needs_timing(asked):  # Last, as its training steps move running statistics.
        with optional(f"{spec.model.name} has no speed"):
            spec = spec.model_copy(update={"train": config})
            result.throughput = measure_throughput(spec, task, learner, result.seconds.get("first_step", 0.0))
    return result
