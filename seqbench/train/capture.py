"""A training step as one CUDA graph. A small step is hundreds of launches, each of which outlasts its kernel."""

import logging
import math
import pickle
import random
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext, suppress
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.utils._python_dispatch import TorchDispatchMode

from seqbench.train.batches import Batch
from seqbench.train.learner import Cut, Learner
from seqbench.train.python_state import PythonState

_SPARE = 1.25  # Room for more scored positions, once their number has been seen to vary.
aten = torch.ops.aten
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Trace(TorchDispatchMode):
    """Inside the block, note the operations that involve the host, which no graph can hold, and what the rest read."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.on_host: list[str] = []
        self.calls: list[object] = []
        """Each operation with the numbers that it was given."""
        self.made: weakref.WeakSet[torch.UntypedStorage] = weakref.WeakSet()
        self.read: set[torch.UntypedStorage] = set()
        """The memory from before the block. A graph goes on reading it, even after a cache has dropped it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **kwargs or {})
        given, made = tensors_in([args, *(kwargs or {}).values()]), tensors_in([result])
        self.read.update(memory for memory in _memory(given) if memory not in self.made)
        self.made.update(memory for memory in _memory(made) if memory not in self.read)
        if func.namespace == "aten":
            constants = [x.item() for x in given if x.is_cpu and x.ndim == 0 and x.is_floating_point()]
            self.calls.append((func, repr([x for x in args if isinstance(x, int | float)] + constants)))
            self.on_host += [str(func)] if involves_host(func, given + made) else []
        return result


def tensors_in(values: Any) -> list[Tensor]:
    nested = (x for value in values if isinstance(value, list | tuple) for x in tensors_in(value))
    return [*(value for value in values if isinstance(value, Tensor)), *nested]


def _memory(tensors: list[Tensor]) -> Iterator[torch.UntypedStorage]:
    return (x.untyped_storage() for x in tensors if x.layout is torch.strided)


def involves_host(func: Any, tensors: list[Tensor]) -> bool:
    """Whether `func` waits for the device's values, copies to or from it, or draws random numbers on the CPU."""
    on_cpu = [x.is_cpu for x in tensors]
    if all(on_cpu):
        return torch.Tag.nondeterministic_seeded in func.tags
    if func.overloadpacket in (aten._to_copy, aten.copy_):
        return any(on_cpu)
    if func.overloadpacket is aten.index:  # Only a mask makes its shape depend on values.
        return any(on_cpu) or any(x.dtype is torch.bool for x in tensors[1:-1])
    return func.overloadpacket is aten.lift_fresh or not _NEEDS_VALUES.isdisjoint(func.tags)


@cache
def _stream(card: int) -> Any:
    """One for all runs, as cuBLAS keeps a workspace for each stream that it has seen."""
    return torch.cuda.Stream(card)


class Graphs:
    """The CUDA calls that capturing needs."""

    failed: list[object] = []
    """After a failed capture, torch's allocator of pinned memory still points to the graph."""

    def __init__(self) -> None:
        self.card = torch.cuda.current_device()
        self.stream = _stream(self.card)

    @contextmanager
    def warming(self) -> Iterator[None]:
        """Libraries make their workspaces at a stream's first use, which must come before the capture."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)

    def has_room(self, limit: float) -> bool:
        """A graph keeps a step's memory to itself, and validation needs as much again."""
        held = torch.cuda.memory_reserved()
        return 2 * held < min(limit, torch.cuda.mem_get_info()[0])

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """`work` is recorded and not done. If that fails, the stream and the random generator are left as they were."""
        graph, pool = torch.cuda.CUDAGraph(), torch.cuda.graph_pool_handle()
        generator = torch.cuda.default_generators[self.card]
        before = generator.clone_state()
        with self.warming(), _refusing_to_wait():
            graph.capture_begin(pool, "thread_local")  # The thread that loads batches may go on using the card.
            try:
                work()
            finally:
                try:
                    graph.capture_end()
                except RuntimeError:  # torch 2.11 then leaves its allocator and its generator capturing.
                    self.failed.append(graph)
                    generator.graphsafe_set_state(before)
                    with suppress(RuntimeError):
                        torch._C._cuda_endAllocateToPool(self.card, pool)
                    raise
        return graph.replay


@contextmanager
def _refusing_to_wait() -> Iterator[None]:
    """An operation that waits for the card then raises before it can spoil the capture."""
    mode = torch.cuda.get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):
        torch.cuda.set_sync_debug_mode("error")
        try:
            yield
        finally:
            torch.cuda.set_sync_debug_mode(mode)


def obstacle(learner: Learner) -> str | None:
    """What rules a graph out before any step."""
    if learner.ddp or learner.config.compile:
        return "they go with neither torchrun nor train.compile"
    if learner.cut != Cut(1):
        return "its batch is taken in pieces, or its activations are made twice"
    return None if learner.optimizer.defaults["fused"] else "it has complex parameters"


def _draws() -> bytes:
    return pickle.dumps((random.getstate(), np.random.get_state()))


@dataclass
class _Slot:
    """A batch whose tensors stay in place, and its graph."""

    batch: Batch
    eager_steps: int = 0
    replay: Callable[[], None] | None = None
    trace: Trace | None = None


class CapturedSteps:
    """`Learner.train_step` with a graph for each shape of batch, as a ladder has several.

    Two eager steps of a shape come first, and three before any graph. The first may fill the model's caches. If a later
    one changes anything in Python, involves the host or differs from the last, all steps of all shapes are eager from
    then on, and `explain` is told why.
    """

    def __init__(self, learner: Learner, explain: Callable[[str], None]) -> None:
        self.learner, self.explain, self.possible, self.replayed = learner, explain, True, False
        self.slots: dict[torch.Size, _Slot] = {}
        if reason := obstacle(learner):
            self._give_up(reason)
        else:
            self.graphs, self.state = Graphs(), PythonState(nn.Module())
            self.lr, self.loss = (torch.zeros((), device=learner.device) for _ in range(2))

    def __call__(self, pieces: list[Batch], lr: float) -> Tensor:
        """The loss is overwritten by the next step."""
        if not self.possible:
            return self.learner.train_step(pieces, lr)
        slot = self._load(*pieces)
        self.lr.fill_(lr)
        if slot.eager_steps >= (2 if self.replayed else 3) and not slot.replay:
            self._capture(slot)
        if slot.replay:
            slot.replay()
            self.replayed = True
        else:
            self._watched_step(slot)
        return self.loss

    def refresh(self) -> str | None:
        """Call it when anything else has used the model. If that changed something, name it and drop the graphs."""
        if not self.possible:
            return None
        try:
            earlier, self.state = self.state, PythonState(self.learner.model)
        except Exception as error:
            self._give_up(f"reading its attributes raised {error!r:.100}")
            return None
        if changed := self.state.change_from(earlier):
            for slot in self.slots.values():
                slot.replay, slot.trace, slot.eager_steps = None, None, min(1, slot.eager_steps)
        return changed

    def _step(self, slot: _Slot) -> None:
        self.loss.copy_(self.learner.train_step([slot.batch], self.lr))

    def _watched_step(self, slot: _Slot) -> None:
        trace, draws = Trace() if slot.eager_steps else None, _draws()
        with self.graphs.warming(), trace or nullcontext():
            self._step(slot)
        changed = self.refresh()
        slot.eager_steps, slot.trace, last = slot.eager_steps + 1, trace, slot.trace
        if trace and trace.on_host:
            self._give_up(f"a step involves the host, in {trace.on_host[0]}")
        elif trace and (changed or draws != _draws()):
            self._give_up(f"a step changes {changed}" if changed else "a step draws random numbers in Python")
        elif trace and last and trace.calls != last.calls:
            self._give_up("it does something else in each step")

    def _load(self, batch: Batch) -> _Slot:
        """Scored positions are padded to a fixed number with a weight of 0. More than that need a new graph."""
        count, slot = len(batch.scored), self.slots.get(batch.inputs.shape)
        if slot is None or count > len(slot.batch.scored):
            room = count if slot is None else math.ceil(_SPARE * count)
            scored, targets, weights = (x.new_zeros(room, *x.shape[1:]) for x in batch.tensors[1:])
            slot = _Slot(Batch(torch.empty_like(batch.inputs), scored, targets, weights))
            self.slots[batch.inputs.shape] = slot
        for kept, new in zip(slot.batch.tensors, batch.tensors, strict=True):
            kept[: len(new)].copy_(new)
        if count < len(slot.batch.weights):
            slot.batch.weights[count:].zero_()
        return slot

    def _capture(self, slot: _Slot) -> None:
        if not self.graphs.has_room(1e9 * (self.learner.config.memory_gb or math.inf)):
            self._give_up("they would need too much memory")
            return
        self._allow_capture(True)
        try:
            slot.replay = self.graphs.capture(lambda: self._step(slot))
        except RuntimeError as error:
            self.learner.optimizer.zero_grad()
            self._give_up("a capture failed: " + str(error.__context__ or error).partition("\n")[0])
        self._allow_capture(False)

    def _allow_capture(self, allowed: bool) -> None:
        """Fused AdamW refuses a capture unless it is `capturable`, and warns of eager steps if it is."""
        for group in self.learner.optimizer.param_groups:
            group["capturable"] = allowed

    def _give_up(self, reason: str) -> None:
        if self.possible:
            self.explain(reason)
        self.possible, self.slots = False, {}


@cache
def say_why_eager(model: str, is_small: bool, reason: str) -> None:
    """Once in a process. Without a graph, a small step takes a card longer than it takes a CPU."""
    log, text = logging.getLogger("seqbench"), f"{model} trains without CUDA graphs, as {reason}"
    if is_small:
        log.warning("warning: %s. A step this small is then likely to be quicker with --device cpu", text)
    else:
        log.info(text)
