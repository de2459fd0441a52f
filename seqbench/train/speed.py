"""Tokens a second: after warm-up, synchronised, on a batch that is already on the device."""

import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import psutil
import torch
from torch import Tensor

from seqbench.core import devices
from seqbench.core.errors import optional
from seqbench.layers.build import build_model
from seqbench.layers.decoding import Decoder, bytes_in
from seqbench.records.provenance import versions
from seqbench.records.result import MEASURING_FAILED, Speed, Throughput
from seqbench.train.batches import Source, any_rows, model_inputs, real_lengths, training_batches
from seqbench.train.course import Stage
from seqbench.train.fitting import fit
from seqbench.train.learner import Learner
from seqbench_baselines.stepping import NoSteps, checked_state
from seqbench_generators.task import Task

_WARM_UP_SECONDS, _TIMED_SECONDS = 0.03, 0.2
_DECODED_ROWS, _CHECKED_STEPS, _TIMED_STEPS = 32, 128, 4
_OTHERS_CORES = 0.5  # Other processes that use more than this many cores, or a tenth of them all, spoil a timing.


def measure_throughput(stage: Stage, learner: Learner, lengths: Sequence[int], first_step_seconds: float) -> Throughput:
    """Time `learner`, whose weights stay as they are, and a new model at each of the `lengths`.

    Compile time is what the first step of training, with the measuring of its memory, took beyond a usual one. No step
    is timed as a CUDA graph, which not every layer allows.
    """
    spec, device, started, others = stage.spec, learner.device, time.perf_counter(), _others_cpu_seconds()
    decoded_rows = min(_DECODED_ROWS, learner.eval_rows)
    speed, by_length = _speed(stage.task, any_rows(spec, stage.task), learner, decoded_rows), []
    for length in lengths:
        task = stage.task.at_length(length)
        rows = max(spec.train.accumulation, speed.batch_size * speed.length // task.length)  # as many tokens
        other = spec.with_train(batch_size=rows, rows=None).at_length(task.length)
        with optional(f"{spec.model.name} has no speed at length {length}"):
            cut = fit(other, task, task.take, device)
            new = Learner(build_model(other.model, task), task, other.train, device, cut=cut)
            by_length.append(_speed(task, task.take, new, decoded_rows))
    tokens = real_lengths(stage.task, any_rows(spec, stage.task)("train", np.arange(speed.batch_size))[0]).sum()
    busy_cores = (_others_cpu_seconds() - others) / (time.perf_counter() - started)
    return Throughput(
        **dict(speed),
        compile_seconds=max(0.0, first_step_seconds - int(tokens) / speed.train_tokens_per_s),
        alone=busy_cores < max(_OTHERS_CORES, (psutil.cpu_count() or 1) / 10),
        hardware=devices.describe_hardware(device),
        by_length=by_length,
        versions=versions(),
    )


def _speed(task: Task, source: Source, learner: Learner, decoded_rows: int) -> Speed:
    device, rows = learner.device, learner.config.batch_size
    inputs, targets = source("train", np.arange(rows))
    pieces = [piece.to(device) for piece in training_batches(task, inputs, targets, learner.cut.pieces)]
    tokens = int(real_lengths(task, inputs).sum())
    learner.model.train()
    with devices.watching_memory(device) as peak:
        if not learner.config.compile:  # The watch's hook would be compiled too.
            learner.train_step(pieces[:1], lr=0.0)
    training = _step_seconds(lambda: learner.train_step(pieces, lr=0.0), device)
    learner.model.eval()
    predicting = _step_seconds(lambda: [learner.predict(piece) for piece in pieces], device)
    return Speed(
        length=task.length,
        batch_size=rows,
        train_tokens_per_s=tokens / training,
        eval_tokens_per_s=tokens / predicting,
        peak_memory_bytes=peak(),
        **_decoding(task, source, learner, decoded_rows),
    )


def _decoding(task: Task, source: Source, learner: Learner, rows: int) -> dict[str, Any]:
    """The fields of a Speed. It is in float32, and is given the task's inputs in place of its own outputs."""
    if not task.causal:
        return {"decode_reason": "the task is bidirectional"}
    with optional("decoding could not be timed"), torch.no_grad():
        try:
            inputs = model_inputs(task, source("train", np.arange(2))[0]).to(learner.device)
            return _time_decoding(Decoder(learner.model, inputs), inputs, rows)
        except NoSteps as reason:
            return {"decode_reason": str(reason)}
    return {"decode_reason": MEASURING_FAILED}


def _time_decoding(decoder: Decoder, inputs: Tensor, rows: int) -> dict[str, Any]:
    device, length, checked = inputs.device, inputs.shape[1], min(inputs.shape[1], _CHECKED_STEPS)
    scored = (torch.arange(len(inputs))[:, None] * length + torch.arange(checked)).flatten().to(device)
    try:
        checked_state(decoder, inputs[:, :checked], decoder.model(inputs, scored).unflatten(0, (len(inputs), -1)))
    except NoSteps as difference:
        raise NoSteps(f"decoding by {decoder.method} {difference}") from None

    carried = bytes_in(decoder.state_at(length, 1))
    rows = max(1, min(rows, devices.free_memory(device) // (8 * carried + 1)))
    start = max(0, length - _TIMED_STEPS)
    before, last = decoder.state_at(start, rows), inputs[:1, start:].repeat_interleave(rows, 0).unbind(1)
    taken: list[float] = []
    while len(taken) < 3 or sum(taken) < _TIMED_SECONDS / 2:
        state = decoder.copied(before)
        with _timed(device, taken):
            for position in last:
                state = decoder(position, state)[1]
    return {
        "decode_tokens_per_s": rows * len(last) / statistics.median(taken),
        "decode_rows": rows,
        "decode_state_bytes": carried,
        "decode_method": decoder.method,
    }


def _step_seconds(step: Callable[[], object], device: torch.device) -> float:
    """The median, after a warm-up."""
    repeats = 1 if device.type == "cpu" else 8  # As in training, a GPU's queue stays full between waits.
    for least, seconds in ((1, _WARM_UP_SECONDS), (3, _TIMED_SECONDS)):
        taken: list[float] = []
        while len(taken) < least or sum(taken) < seconds:
            with _timed(device, taken):
                for _ in range(repeats):
                    step()
    return statistics.median(taken) / repeats


@contextmanager
def _timed(device: torch.device, taken: list[float]) -> Iterator[None]:
    devices.synchronize(device)
    started = time.perf_counter()
    yield
    devices.synchronize(device)
    taken.append(time.perf_counter() - started)


def _others_cpu_seconds() -> float:
    machine = psutil.cpu_times()
    return float(machine.user + machine.system + getattr(machine, "nice", 0.0)) - time.process_time()
