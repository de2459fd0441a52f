"""A run's state: measured in each mixer, and counted for the whole model as papers plot it."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from seqbench.core.errors import BadInput, optional
from seqbench.ess.jacobian import NotCausal
from seqbench.ess.running import mixer_inputs
from seqbench.ess.state import Measurement, observing, token_seconds
from seqbench.layers.decoding import find_stepper, numbers_in
from seqbench.records.result import MEASURING_FAILED, LayerState, MeasuredState, ModelState
from seqbench.records.spec import RunSpec
from seqbench_baselines.outputs import output_of
from seqbench_baselines.stepping import checked_state

_SHARE, _LEAST_SECONDS, _MOST_SECONDS = 0.1, 0.23, 60.0
"""The default budget is this share of a mixer's backward passes in training (about 3% of a run), within these bounds.
The lower bound is enough for GLA at width 32."""
_WITHOUT_KERNELS = 4  # A layer in plain torch takes at least this much longer to train, and so may take to measure.
_FLOAT32_BYTES, _CHECKED_STEPS = 4, 1024
_DECLARE = (
    "Give it a method state_size(self, sequence_length) that returns how many numbers it keeps, and repeat the command"
)


def _budget(spec: RunSpec, measurement: Measurement, mixers: int) -> float:
    if spec.train.state_budget is not None:
        return spec.train.state_budget / mixers
    tokens = spec.train.steps * spec.train.batch_size * measurement.length
    directions = 2 if spec.model.backbone and spec.model.backbone.bidirectional else 1
    seconds = max(_LEAST_SECONDS / directions, _SHARE * tokens * token_seconds(measurement.layer))
    return min(_MOST_SECONDS / mixers, seconds * (1 if measurement.signs.operators else _WITHOUT_KERNELS))


@torch.no_grad()
def _decoded(mixer: nn.Module, x: Tensor) -> int | None:
    with suppress(Exception):
        stepper = find_stepper(mixer, x)
        if not type(mixer).__module__.startswith("seqbench_baselines."):  # It may have a memory that wakes late.
            checked_state(stepper.step, x[:1, :_CHECKED_STEPS], output_of(mixer(x[:1].clone()))[:, :_CHECKED_STEPS])
        return numbers_in(stepper.state_at(x[:1], x.shape[1]))
    return None


def _count(mixer: nn.Module, x: Tensor, measurement: Measurement, state: LayerState) -> tuple[dict[str, Any], bool]:
    """The numbers that the mixer keeps at the end of a row and their source, and whether that is sure."""
    least, operators = measurement.least, measurement.signs.operator_numbers(measurement.length)
    for numbers, source in (
        (_decoded(mixer, x), "decoding"),
        (state.declared, "declaration"),
        (measurement.carried_numbers, "trace"),
    ):
        if numbers is not None and numbers >= (measurement.looped or least):  # A lower count has missed something.
            return {"numbers": numbers, "counted_from": source}, True
    if operators > least:
        return {"numbers": operators, "counted_from": "operators"}, False
    return {} if state.size is None else {"numbers": least, "counted_from": "measurement"}, False


def _layer_state(
    spec: RunSpec, place: LayerState, mixer: nn.Module, x: Tensor, mixers: int
) -> tuple[LayerState, str | None]:
    """With the reason, if its `numbers` is a lower bound or is missing."""
    with observing(mixer, x.device):
        measurement = Measurement.of(mixer, x)
        try:
            state = place.model_copy(update=dict(measurement.state(_budget(spec, measurement, mixers))))
        except NotCausal:
            raise
        except BadInput as reason:  # It can still be counted.
            state = place.model_copy(update={"reason": str(reason), "declared": measurement.declared(x.shape[1])})
        count, sure = _count(mixer, x, measurement, state)
    if state.above_declared:
        message = "warning: %s declares a state of %s numbers, and more were found"
        logging.getLogger("seqbench").warning(message, state.mixer, state.declared)
    why = "its state could not be counted in full" if state.declared is None else "its state_size is too small"
    return state.model_copy(update=count), None if sure else f"{why}. {_DECLARE}"


def _layers(spec: RunSpec, model: nn.Module, inputs: Tensor) -> Iterator[tuple[LayerState, str | None]]:
    mixers = list(mixer_inputs(model.eval(), inputs))
    for index, direction, mixer, x in mixers:
        place = LayerState(layer=index, direction=direction, mixer=type(mixer).__name__, reason=MEASURING_FAILED)
        found: tuple[LayerState, str | None] = place, MEASURING_FAILED
        with optional(f"{place.mixer} in layer {index} has no measured state"):
            try:
                found = _layer_state(spec, place, mixer, x, len(mixers))
            except BadInput as reason:
                found = place.model_copy(update={"reason": str(reason)}), str(reason)
        yield found


def _total(values: list[Any]) -> Any:
    """None if any value is None, as a sum of the rest would be mistaken for the model's."""
    return None if None in values else sum(values)


def measure_states(spec: RunSpec, model: nn.Module, inputs: Tensor) -> tuple[MeasuredState, ModelState]:
    length = inputs.shape[1]
    if spec.train.state_budget == 0:
        reason = "train.state_budget is 0"
        return MeasuredState(reason=reason), ModelState(length=length, reason=reason)
    found = list(_layers(spec, model, inputs))
    layers = [layer for layer, _ in found]
    growth = [layer.grows for layer in layers]
    doubtful = sorted((layer for layer in layers if layer.reason), key=lambda layer: layer.size is not None)
    measured = MeasuredState(
        **{key: _total([getattr(layer, key) for layer in layers]) for key in ("size", "used", "declared")},
        grows=True if True in growth else None if None in growth else False,
        lower_bound=any(layer.lower_bound for layer in layers),
        reason=next((f"{layer.mixer} in layer {layer.layer}: {layer.reason}" for layer in doubtful), None),
        window=min((layer.window for layer in layers if layer.window), default=None),
        above_declared=any(layer.above_declared for layer in layers),
        layers=layers,
    )
    doubt = next((f"{layer.mixer} in layer {layer.layer}: {why}" for layer, why in found if why), None)
    if (numbers := _total([layer.numbers for layer in layers])) is None:
        return measured, ModelState(length=length, reason=doubt)
    numbers += spec.model.short_conv_state
    return measured, ModelState(
        numbers=numbers, bytes=_FLOAT32_BYTES * numbers, length=length, lower_bound=bool(doubt), reason=doubt
    )
