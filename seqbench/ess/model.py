"""ESS of a whole model: layer by layer, then averaged and totalled."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from seqbench.core.errors import BadInput
from seqbench.ess.measure import ESS, measure_ess, rank_bound
from seqbench.ess.reading import Reading, Unreadable, read_operators
from seqbench.ess.running import mixer_inputs, run_model
from seqbench.records.result import LayerMemory, Memory
from seqbench_baselines.backbones import Backbone
from seqbench_baselines.operators.base import Operator, listening

_AVERAGES = ("ess", "tss", "tolerance_ess", "max_ess")


class Layer(NamedTuple):
    """One operator of a model. Without `ess`, the record has the reason."""

    record: LayerMemory
    ess: ESS | None = None
    operator: Operator | None = None


@torch.no_grad()
def measure_model(
    model: nn.Module, inputs: Tensor, tolerances: Sequence[float], budget: float | None, causal: bool = False
) -> list[Layer]:
    """Every operator that `model` applies to `inputs`. They share the budget equally."""
    model.eval()
    layers, mixers = [], list(mixer_inputs(model, inputs))
    for index, direction, mixer, x in mixers:
        record = LayerMemory(layer=index, direction=direction, mixer=type(mixer).__name__)
        try:
            readings = read_operators(mixer, x)
        except Unreadable as error:
            layers.append(Layer(record.model_copy(update={"reason": str(error)})))
            continue
        share = budget and budget / (len(mixers) * len(readings))
        for order, reading in enumerate(readings):
            # A whole model's layers are known only by the order in which it applies its operators.
            place = record if isinstance(model, Backbone) else record.model_copy(update={"layer": order})
            layers.append(measure_layer(place, reading, tolerances, share, causal))
    return layers


def measure_layer(
    record: LayerMemory, reading: Reading, tolerances: Sequence[float], budget: float | None, causal: bool = False
) -> Layer:
    op, channels = reading.operator, reading.channels * reading.operator.heads
    fields: dict[str, Any] = {"channels": channels}
    try:
        ess = measure_ess(op, list(tolerances), causal=causal, budget=budget)
    except BadInput as error:
        if op.causal and op.length > 1:  # TSS needs no measuring.
            tss = sum(map(op.state_size, range(1, op.length))) / (op.length - 1) / op.stride
            fields |= {"tss": tss, "total_tss": tss * channels}
        return Layer(record.model_copy(update=fields | {"reason": str(error)}))
    # Where T mixes channels, its one ESS is shared among them.
    by_tolerance = (ess.tolerance.mean((1, 2, 3)) / op.stride).tolist()
    fields |= {
        "ess": float(ess.entropy.mean()) / op.stride,
        "tss": float(ess.tss.mean()) / op.stride,
        "tolerance_ess": by_tolerance[0],
        "by_tolerance": {f"{limit:g}": value for limit, value in zip(tolerances, by_tolerance, strict=True)},
        "max_ess": sum(rank_bound(op, i, causal) for i in ess.positions) / len(ess.positions) / op.stride,
        "method": ess.method,
        "samples": len(ess.samples),
        "positions": "all" if len(ess.positions) == op.length - 1 else ess.positions,
        "heads": "all" if len(ess.heads) == op.heads else ess.heads,
        "complete": ess.complete,
    }
    return Layer(record.model_copy(update=fields | _derived(fields, channels)), ess, op)


def _derived(averages: dict[str, Any], channels: int) -> dict[str, float | None]:
    ess, tss = averages["ess"], averages["tss"]
    return {
        "utilization": ess / tss if ess is not None and tss else None,
        "total_ess": None if ess is None else ess * channels,
        "total_tss": None if tss is None else tss * channels,
    }


def summarize(layers: Sequence[Layer], demand: int | None = None) -> Memory:
    """A figure is None if any layer lacks it: an average over the others would pass for the model's."""
    records = [layer.record for layer in layers]
    channels = sum(record.channels for record in records)

    def average(values: list[float | None]) -> float | None:
        if None in values:
            return None
        return sum((value or 0.0) * record.channels for value, record in zip(values, records, strict=True)) / channels

    fields: dict[str, Any] = {key: average([getattr(record, key) for record in records]) for key in _AVERAGES}
    if fields["ess"] is not None:
        fields["by_tolerance"] = {
            key: average([r.by_tolerance[key] for r in records]) for key in records[0].by_tolerance
        }
    for key in ("ess", "tss"):
        fields[f"task_adjusted_{key}"] = fields[key] / demand if demand and fields[key] is not None else None
    return Memory(
        **fields | _derived(fields, channels),
        complete=all(record.complete for record in records),
        reason=next((f"{r.mixer} in layer {r.layer}: {r.reason}" for r in records if r.reason), None),
        layers=records,
    )


@torch.no_grad()
def fast_paths(model: nn.Module, inputs: Tensor, compiled: bool) -> list[str]:
    """The names of the paths that the model's operators take."""
    applied: list[Operator] = []
    with listening(lambda op, _: applied.append(op)):
        run_model(model, inputs)
    return sorted({op.compiled_path or op.path if compiled else op.path for op in applied})
