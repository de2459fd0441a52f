"""A run's state: measured in each mixer, and counted for the whole model as papers plot it."""

import logging
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from seqbench.core.errors import BadInput, optional
from seqbench.ess.jacobian import NotCausal
from seqbench.ess.model import mixer_inputs
from seqbench.ess.state import Measurement, observing, token_seconds
from seqbench.models.decoding import find_stepper, numbers_in
from seqbench.runs.result import MEASURING_FAILED, LayerState, MeasuredState, ModelState
from seqbench.runs.spec import RunSpec

_SHARE, _LEAST_SECONDS, _MOST_SECONDS = 0.1, 0.23, 60.0
"""The default budget is this share of a mixer's backward passes in training (about 3% of a run), within these bounds.
The lower bound is enough for GLA at width 32."""
_WITHOUT_KERNELS = 4  # A layer in plain torch takes at least this much longer to train, and so may take to measure.
_FLOAT32_BYTES = 4


def _budget(spec: RunSpec, measurement: Measurement, mixers: int) -> float:
    if spec.train.state_budget is not None:
        return spec.train.state_budget / mixers
    tokens = spec.train.steps * spec.train.batch_size * measurement.length
    directions = 2 if spec.model.backbone and spec.model.backbone.bidirectional else 1
    seconds = max(_LEAST_SECONDS / directions, _SHARE * tokens * token_seconds(measurement.layer))
    return min(_MOST_SECONDS / mixers, seconds * (1 if measurement.signs.operators else _WITHOUT_KERNELS))


def _counts(mixer: nn.Module, x: Tensor, measurement: Measurement, state: LayerState) -> Iterator[tuple[int, str]]:
    """Counts of the numbers that the mixer keeps at the end of a row, each with its source, the surest first."""
    signs, length, size = measurement.signs, measurement.length, state.size or 0
    decoded = None
    with suppress(Exception), torch.no_grad():
        decoded = numbers_in(find_stepper(mixer, x).state_at(x[:1], length))
    if decoded is not None:
        yield decoded, "decoding"
    if state.declared is not None:
        yield state.declared, "declaration"
    if signs.attends:  # The measurement sees one input for each key and value.
        steps = length if signs.reaches_the_start else signs.reach
        yield 2 * measurement.width * steps + signs.operator_numbers(length), "estimate"
    if state.grows and state.window and not signs.caches_all:
        yield size * length // state.window, "estimate"
    if signs.operators and signs.operator_numbers(length) > size:
        yield signs.operator_numbers(length), "operators"


def _layer_state(spec: RunSpec, place: LayerState, mixer: nn.Module, x: Tensor, mixers: int) -> LayerState:
    with observing(mixer, x.device):
        measurement = Measurement.of(mixer, x)
        try:
            state = place.model_copy(update=dict(measurement.state(_budget(spec, measurement, mixers))))
        except NotCausal:
            raise
        except BadInput as reason:  # It can still be counted.
            state = place.model_copy(update={"reason": str(reason), "declared": measurement.declared})
        least = 0 if state.grows else state.size or 0  # A count below the measurement has missed something.
        counts = (count for count in _counts(mixer, x, measurement, state) if count[0] >= least)
        numbers, source = next(counts, (state.size, None if state.size is None else "measurement"))
    return state.model_copy(update={"numbers": numbers, "counted_from": source})


def _layers(spec: RunSpec, model: nn.Module, inputs: Tensor) -> Iterator[LayerState]:
    with torch.no_grad():
        mixers = list(mixer_inputs(model.eval(), inputs))
    for index, direction, mixer, x in mixers:
        place = state = LayerState(
            layer=index, direction=direction, mixer=type(mixer).__name__, reason=MEASURING_FAILED
        )
        with optional(f"{place.mixer} in layer {index} has no measured state"):
            try:
                state = _layer_state(spec, place, mixer, x, len(mixers))
            except BadInput as reason:
                state = place.model_copy(update={"reason": str(reason)})
        yield state


def _total(values: list[Any]) -> Any:
    """None if any value is None, as a sum of the rest would be mistaken for the model's."""
    return None if None in values else sum(values)


def _first_reason(layers: list[LayerState]) -> str | None:
    doubtful = sorted((layer for layer in layers if layer.reason), key=lambda layer: layer.size is not None)
    return next((f"{layer.mixer} in layer {layer.layer}: {layer.reason}" for layer in doubtful), None)


def measure_states(spec: RunSpec, model: nn.Module, inputs: Tensor) -> tuple[MeasuredState, ModelState]:
    length = inputs.shape[1]
    if spec.train.state_budget == 0:
        reason = "train.state_budget is 0"
        return MeasuredState(reason=reason), ModelState(length=length, reason=reason)
    layers = list(_layers(spec, model, inputs))
    growth = [layer.grows for layer in layers]
    measured = MeasuredState(
        **{key: _total([getattr(layer, key) for layer in layers]) for key in ("size", "used", "declared")},
        grows=True if True in growth else None if None in growth else False,
        lower_bound=any(layer.lower_bound for layer in layers),
        reason=_first_reason(layers),
        window=min((layer.window for layer in layers if layer.window), default=None),
        above_declared=any(layer.above_declared for layer in layers),
        layers=layers,
    )
    if wrong := next((layer for layer in layers if layer.above_declared), None):
        logging.getLogger("seqbench").warning(
            "warning: %s declares a state of %s numbers, and %s were measured", wrong.mixer, wrong.declared, wrong.size
        )

    if (numbers := _total([layer.numbers for layer in layers])) is None:
        return measured, ModelState(length=length, reason=_first_reason([x for x in layers if x.numbers is None]))
    numbers += spec.model.short_conv_state
    open_ended = [x for x in layers if x.counted_from in ("operators", "measurement") and x.reason]
    return measured, ModelState(
        numbers=numbers,
        bytes=_FLOAT32_BYTES * numbers,
        length=length,
        lower_bound=bool(open_ended),
        reason=_first_reason(open_ended),
    )
