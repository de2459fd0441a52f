"""What `seqbench ess` measures, from each of its sources, and how that is printed."""

import logging
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from seqbench.core.arrays import read_array
from seqbench.core.errors import BadInput
from seqbench.core.limits import require_memory
from seqbench.ess.model import Layer, measure_layer, measure_model, summarize
from seqbench.ess.pretrained import load_pretrained, read_pretrained
from seqbench.ess.reading import Reading
from seqbench.layers.classes import relocated
from seqbench.records.result import LayerMemory, Memory
from seqbench.report.summary import memory_rows
from seqbench.report.tables import Cell, Table
from seqbench.train.batches import ess_inputs
from seqbench.train.memory import diagnose
from seqbench.train.stored import stored_model, stored_run
from seqbench_baselines.operators.dense import Dense


class Request(NamedTuple):
    tolerances: Sequence[float]
    """If there are none, a run's own, or else 0.001."""
    budget: float
    causal: bool


class View(NamedTuple):
    memory: Memory
    layers: Sequence[Layer] = ()
    tokens: Sequence[str] = ()
    """Of a text, those that the measured states are carried into."""
    by_token: dict[str, list[float]] = {}

    def json(self) -> dict[str, Any]:
        content: dict[str, Any] = {"format": 1} | self.memory.model_dump(mode="json")
        if self.tokens:
            return content | {"tokens": self.tokens, "by_token": self.by_token}
        for entry, (_, ess, _) in zip(content["layers"], self.layers, strict=False):
            if ess:
                arrays = {"entropy": ess.entropy, "tolerance": ess.tolerance, "tss": ess.tss}
                entry["by_position"] = {"positions": ess.positions} | {key: a.tolist() for key, a in arrays.items()}
        return content

    def text(self) -> str:
        limits = list(dict.fromkeys(key for record in self.memory.layers for key in record.by_tolerance))
        tables = [
            Table.of({"token": [repr(token) for token in self.tokens], **self.by_token}),
            Table.from_records(_row(record, limits) for record in self.memory.layers),
            Table(["", ""], memory_rows(self.memory)),
        ]
        return "\n\n".join(table.text() for table in tables if table.rows)


def _row(record: LayerMemory, limits: list[str]) -> dict[str, Cell]:
    row = {key: getattr(record, key) for key in ("layer", "mixer", "direction", "ess")}
    row |= {f"ess at {limit}": record.by_tolerance.get(limit) for limit in limits}
    row |= {key: getattr(record, key) for key in ("tss", "utilization", "method", "samples")}
    for key, measured in (("positions", record.positions), ("heads", record.heads)):
        coverage = "all" if measured == "all" else f"{len(measured)} sampled"
        row[key] = None if record.ess is None else coverage
    return row


def _of_readings(name: str, readings: Sequence[Reading], request: Request) -> View:
    """Here an operator that cannot be measured is bad input: there is no other result to keep."""
    layers, tolerances, share = [], request.tolerances or [1e-3], request.budget / len(readings)
    for index, reading in enumerate(readings):
        layers.append(measure_layer(LayerMemory(layer=index, mixer=name), reading, tolerances, share, request.causal))
        if reason := layers[-1].record.reason:
            raise BadInput(f"{reason}: raise --budget" if "budget" in reason else reason)
    return View(summarize(layers), layers)


def view_operator(path: Path, channels: int, request: Request) -> View:
    array = read_array(path)
    require_memory(20 * array.size, f"measuring {path}", "give fewer samples or heads")
    try:
        op = Dense(torch.from_numpy(np.array(array, np.float64)), channels)
        return _of_readings(path.stem, [Reading(op, channels)], request)
    except ValueError as error:
        raise BadInput(f"{path}: {error}") from None


def view_text(name: str, text: str, request: Request) -> View:
    """With totals over layers and channels at each measured token. Measured heads stand for all of them."""
    model, ids, tokens = load_pretrained(name, text)
    view = _of_readings(model.config.model_type, read_pretrained(model, ids), request)
    measured = [(ess, record.channels) for record, ess, _ in view.layers if ess]
    entropy = torch.stack([ess.entropy.mean((0, 1)) * channels for ess, channels in measured]).sum(0)
    counts = torch.stack([ess.tolerance.mean((1, 2)) * channels for ess, channels in measured]).sum(0)
    totals = {"total ESS": entropy.tolist()}
    for limit, row in zip(request.tolerances or [1e-3], counts.tolist(), strict=True):
        totals[f"total ESS at {limit:g}"] = row
    return view._replace(tokens=[tokens[i] for i in measured[0][0].positions], by_token=totals)


def view_run(folder: Path, code: str | None, request: Request, to_plot: bool) -> View:
    """A user's layer is run only if `code` names it. Otherwise the recorded figures are shown, if they will do."""
    spec, result = stored_run(folder)
    if spec.model.is_users and not (code or to_plot or request.tolerances or request.causal):
        message = "This is what the run recorded; to run your code and measure again, pass --model FILE.py:%s"
        logging.getLogger("seqbench").warning(message, spec.model.name)
        return View(result.memory)
    spec = relocated(spec, code)
    model, source = stored_model(folder, spec)
    task, tolerances = spec.task.load(), request.tolerances or spec.train.ess_tolerances
    inputs = ess_inputs(spec, task, source, spec.train.ess_samples)
    layers = measure_model(model, inputs, tolerances, request.budget, request.causal)
    memory = summarize(layers, task.demand)
    memory.short_conv_state = result.memory.short_conv_state
    memory.state, memory.model_state = result.memory.state, result.memory.model_state
    if not request.causal and tolerances[0] == spec.train.ess_tolerances[0]:
        memory.diagnosis = diagnose(memory, result.validation or 0.0, result.metrics["floor"])
    return View(memory, layers)
