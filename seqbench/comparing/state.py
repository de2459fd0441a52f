"""The sides' sizes, counted before they are trained, and the value of an option that makes their state equal."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import cache

import torch

from seqbench.comparing.sides import Side, has_option, is_shared
from seqbench.core.errors import BadInput, optional
from seqbench.records.spec import RunSpec
from seqbench.records.verdict import Size
from seqbench.report.tables import listed
from seqbench.runner.machines import Machines
from seqbench.runner.suites import Suite
from seqbench.train.checkpoint import new_model
from seqbench.train.conditions import conditions
from seqbench.train.course import Course
from seqbench.train.state import measure_states
from seqbench_baselines.backbones import parameter_count

ALIKE = 1.05
"""Sizes count as equal up to this ratio."""
_LARGEST = 1024


def size_of(spec: RunSpec, device: torch.device) -> Size:
    """On the ladder's longest trained rung."""
    with conditions(spec, device):
        size = Size(parameters=parameter_count(model := new_model(spec)))
        with optional(f"{spec.model.name} has no measured state"):
            inputs = Course(spec, device).main.inputs(2, device)
            state = measure_states(spec.with_train(state_budget=None), model.to(device), inputs)[1]
            size.state, size.lower_bound = state.numbers, state.lower_bound
    return size


def unequal(sizes: Mapping[str, Size], a: str, b: str) -> Iterator[str]:
    if unsure := [name for name in (a, b) if sizes[name].state is None or sizes[name].lower_bound]:
        yield f"The state may differ, as that of {listed(unsure)} could not be counted in full."
    for what, start in [("state", "The state differs"), ("parameters", "The parameters differ")][bool(unsure) :]:
        (less, smaller), (more, larger) = sorted((getattr(sizes[name], what), name) for name in (a, b))
        if more > ALIKE * less:
            yield f"{start}: {larger} has {more:,} and {smaller} has {less:,}{' numbers' * (what == 'state')}."


def _nearest(numbers: Callable[[int], int | None], wanted: int) -> int | None:
    """The value whose state is nearest, by bisection. `numbers` is None for a value that the layer refuses."""
    tried: dict[int, int] = {}

    def first_taken(values: Sequence[int]) -> int | None:
        found = next((value for value in values if numbers(value)), None)
        tried.update({found: numbers(found) or 1} if found else {})
        return found

    if not (least := first_taken(range(1, _LARGEST))):
        return None
    low, high = least + 1, _LARGEST
    while wanted not in tried.values() and low <= high:
        middle = math.sqrt(low * high)
        if not (value := first_taken(sorted(range(low, high + 1), key=lambda each: abs(math.log(each / middle))))):
            break
        is_short = (tried[value] < wanted) == (tried[value] >= tried[least])
        low, high = (value + 1, high) if is_short else (low, value - 1)
    return min(tried, key=lambda value: abs(math.log(tried[value] / wanted)))


def with_equal_state(rivals: Sequence[Side], key: str, ladders: Suite, machines: Machines) -> list[Side]:
    """The first rival that lacks the option sets the state, or else the first of all. The others get a value of it."""
    movable = [side for side in rivals if has_option(side.parts, key) and key not in side.settings | side.options]
    if not movable or is_shared(key):
        raise BadInput(f"--equal-state needs an option of one of the mixers that is not set, unlike {key}")
    model = next((side for side in rivals if side not in movable), rivals[0])
    one = ladders.model_copy(update={"tasks": ladders.tasks[:1]})

    def numbers(side: Side) -> int | None:
        size = size_of(side.planned(one, machines).trials[0].base, machines.local_device())
        return None if size.lower_bound else size.state

    def adjusted(side: Side, wanted: int) -> Side:
        @cache
        def at(value: int) -> int | None:
            try:
                changed = side._replace(matched={key: value})
                new_model(changed.planned(one, machines).trials[0].base)
            except Exception:
                return None
            return numbers(changed)

        value = _nearest(at, wanted)
        if not value or not 1 / ALIKE <= (at(value) or 0) / wanted <= ALIKE:
            nearest = f"the nearest is {at(value):,}, at {key}={value}" if value else "it takes no whole number there"
            raise BadInput(f"no {key} gives {side.rival} the {wanted:,} numbers of {model.rival}'s state: {nearest}")
        return side._replace(matched={key: value})

    if not (wanted := numbers(model)):
        raise BadInput(f"the state of {model.rival} could not be counted: give it a method state_size")
    return [adjusted(side, wanted) if side in movable and side is not model else side for side in rivals]
