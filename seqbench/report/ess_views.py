"""What `seqbench ess` measures, from each of its sources, and how that is printed."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from seqbench.core.arrays import read_array
from seqbench.core.errors import BadInput
from seqbench.core.limits import require_memory
from seqbench.ess.measure import require_measurable
from seqbench.ess.model import Layer, measure_layer, measure_model, summarize
from seqbench.ess.reading import Reading
from seqbench.records.result import LayerMemory, Memory, Result
from seqbench.records.spec import RunSpec
from seqbench.report.summary import memory_rows
from seqbench.report.tables import Cell, Table
from seqbench.train.memory import diagnose, ess_inputs
from seqbench.train.stored import stored_model
from seqbench_baselines.operators.dense import Dense


class Request(NamedTuple):
    tolerances: Sequence[float]
    budget: float
    causal: bool


class View(NamedTuple):
    memory: Memory
    layers: Sequence[Layer] = ()
    tokens: Sequence[str] = ()

    def by_token(self) -> dict[str, list[float]]:
        """Totals over layers and channels at each measured position. Measured heads stand for all of them."""
        measured = [(ess, record.channels) for record, ess, _ in self.layers if ess]
        entropy = torch.stack([ess.entropy.mean((0, 1)) * channels for ess, channels in measured]).sum(0)
        counts = torch.stack([ess.tolerance.mean((1, 2)) * channels for ess, channels in measured]).sum(0)
        return {"total ESS": entropy.tolist()} | {
            f"total ESS at {name}": row for name, row in zip(self.memory.by_tolerance, counts.tolist(), strict=False)
        }

    def measured_tokens(self) -> list[str]:
        return [self.tokens[i] for i in next(ess.positions for _, ess, _ in self.layers if ess)]

    def json(self) -> dict[str, Any]:
        content: dict[str, Any] = {"format": 1} | self.memory.model_dump(mode="json")
        if self.tokens:
            return content | {"tokens": self.measured_tokens(), "by_token": self.by_token()}
        for entry, (_, ess, _) in zip(content["layers"], self.layers, strict=False):
            if ess:
                arrays = {"entropy": ess.entropy, "tolerance": ess.tolerance, "tss": ess.tss}
                entry["by_position"] = {"positions": ess.positions} | {key: a.tolist() for key, a in arrays.items()}
        return content

    def text(self) -> str:
        limits = list(dict.fromkeys(key for record in self.memory.layers for key in record.by_tolerance))
        header = ["layer", "mixer", "direction", "ess", *(f"ess at {key}" for key in limits), "tss", "utilization"]
        rows: list[list[Cell]] = [
            [
                r.layer,
                r.mixer,
                r.direction,
                r.ess,
                *map(r.by_tolerance.get, limits),
                r.tss,
                r.utilization,
                r.method,
                r.samples,
                *_coverage(r),
            ]
            for r in self.memory.layers
        ]
        tables = [
            Table([*header, "method", "samples", "positions", "heads"], rows),
            Table(["", ""], memory_rows(self.memory)),
        ]
        if self.tokens:
            totals = self.by_token()
            lines = zip(map(repr, self.measured_tokens()), *totals.values(), strict=True)
            tables.insert(0, Table(["token", *totals], list(lines)))
        return "\n\n".join(table.text() for table in tables if table.rows)


def _coverage(record: LayerMemory) -> list[Cell]:
    return [
        None if record.ess is None else "all" if c == "all" else f"{len(c)} sampled"
        for c in (record.positions, record.heads)
    ]


def _of_readings(name: str, readings: Sequence[Reading], request: Request) -> list[Layer]:
    """Here an operator that cannot be measured is bad input: there is no other result to keep."""
    for reading in readings:
        require_measurable(reading.operator)
    share = request.budget / len(readings)
    layers = [
        measure_layer(LayerMemory(layer=index, mixer=name), reading, request.tolerances, share, request.causal)
        for index, reading in enumerate(readings)
    ]
    if reason := next((layer.record.reason for layer in layers if layer.record.reason), None):
        raise BadInput(f"{reason}: raise --budget" if "budget" in reason else reason)
    return layers


def view_operator(path: Path, channels: int, request: Request) -> View:
    array = read_array(path)
    require_memory(20 * array.size, f"measuring {path}", "give fewer samples or heads")
    try:
        op = Dense(torch.from_numpy(np.array(array, np.float64)), channels)
        layers = _of_readings(path.stem, [Reading(op, channels)], request)
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None
    return View(summarize(layers), layers)


def view_text(name: str, text: str, request: Request) -> View:
    from seqbench.ess.pretrained import load_pretrained, read_pretrained

    model, ids, tokens = load_pretrained(name, text)
    layers = _of_readings(model.config.model_type, read_pretrained(model, ids), request)
    return View(summarize(layers), layers, tokens)


def view_run(folder: Path, spec: RunSpec, result: Result, request: Request) -> View:
    task, (model, source) = spec.task.load(), stored_model(folder, spec)
    layers = measure_model(model, ess_inputs(spec, task, source, spec.train.ess_samples), *request)
    memory = summarize(layers, task.demand)
    memory.short_conv_state = result.memory.short_conv_state
    memory.state, memory.model_state = result.memory.state, result.memory.model_state
    if not request.causal and request.tolerances[0] == spec.train.ess_tolerances[0]:
        memory.diagnosis = diagnose(memory, result.validation or 0.0, result.metrics["floor"])
    return View(memory, layers)
