"""A training step as one CUDA graph. A small step is hundreds of launches, each of which outlasts its kernel."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor
from torch.fx.node import map_aggregate
from torch.utils._python_dispatch import TorchDispatchMode

from seqbench.train.batches import Batch
from seqbench.train.learner import Cut, Learner

_SPARE = 1.25  # Room for more scored positions, once their number has been seen to vary.
aten = torch.ops.aten
_NEEDS_VALUES = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}


class Trace(TorchDispatchMode):
    """Inside the block, note every operation, and those that involve the host. A CUDA graph can hold none of those."""

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self.operations: list[str] = []
        """With their shapes and constants."""
        self.on_host: list[str] = []

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = _leaves((args, kwargs))
        result = func(*args, **kwargs or {})
        if func.namespace == "aten":
            self.operations.append(f"{func}({', '.join(map(_described, given))})")
            tensors = [x for x in (*given, *_leaves(result)) if isinstance(x, Tensor)]
            if involves_host(func, tensors):
                self.on_host.append(str(func))
        return result


def _leaves(nested: Any) -> list[Any]:
    leaves: list[Any] = []
    map_aggregate(nested, leaves.append)
    return leaves


def _described(value: Any) -> str:
    if not isinstance(value, Tensor):
        return repr(value)
    is_constant = value.is_cpu and value.ndim == 0 and value.is_floating_point()
    return repr(float(value.detach())) if is_constant else str(list(value.shape))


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


class Graphs:
    """The CUDA calls that capturing needs."""

    def __init__(self) -> None:
        self.stream = torch.cuda.Stream()

    @contextmanager
    def warming(self) -> Iterator[None]:
        """Libraries make their workspaces at a stream's first use, which must come before the capture."""
        self.stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(self.stream):
            yield
        torch.cuda.current_stream().wait_stream(self.stream)

    def capture(self, work: Callable[[], object]) -> Callable[[], None]:
        """`work` is recorded and not done. The thread that loads batches may go on using the card."""
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph, stream=self.stream, capture_error_mode="thread_local"):
            work()
        return graph.replay


def obstacle(learner: Learner) -> str | None:
    """What rules a graph out before any step."""
    if learner.device.type != "cuda":
        return "it needs CUDA"
    if learner.ddp or learner.config.compile:
        return "it goes with neither torchrun nor train.compile"
    if learner.cut != Cut(1):
        return "the batch is taken in pieces, or its activations are made twice"
    return None if learner.optimizer.defaults["fused"] else "the model has complex parameters"


@dataclass
class _Slot:
    """A batch whose tensors stay in place, and its graph."""

    batch: Batch
    traces: list[Trace | None] = field(default_factory=list)
    replay: Callable[[], None] | None = None


class CapturedSteps:
    """`Learner.train_step` with a graph for each shape of batch, as a ladder has several.

    Three eager steps of a shape come first. If the last two are the same operations, none of them on the host, the rest
    are replayed. Otherwise all steps of all shapes are eager from then on, with a warning.
    """

    def __init__(self, learner: Learner) -> None:
        self.learner, self.possible, self.replayed = learner, True, False
        self.slots: dict[torch.Size, _Slot] = {}
        if reason := obstacle(learner):
            self._give_up(reason)
        else:
            self.graphs = Graphs()
            self.lr, self.loss = (torch.zeros((), device=learner.device) for _ in range(2))

    def __call__(self, pieces: list[Batch], lr: float) -> Tensor:
        """The loss is overwritten by the next step."""
        if not self.possible:
            return self.learner.train_step(pieces, lr)
        slot = self._load(*pieces)
        self.lr.fill_(lr)
        if len(slot.traces) == 3 and not slot.replay:
            self._capture(slot)
        if slot.replay:
            slot.replay()
            self.replayed = True
        elif self.possible:
            slot.traces.append(Trace() if slot.traces else None)  # Step 1 also makes the optimizer's state.
            with self.graphs.warming(), slot.traces[-1] or nullcontext():
                self._step(slot)
        else:
            self._step(slot)
        return self.loss

    def _step(self, slot: _Slot) -> None:
        self.loss.copy_(self.learner.train_step([slot.batch], self.lr))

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
        first, second = filter(None, slot.traces)
        if second.on_host:
            self._give_up(f"a step involves the host, in {second.on_host[0]}")
        elif first.operations != second.operations:
            self._give_up("the model does something else in each step")
        else:
            self._allow_capture(True)
            try:
                slot.replay = self.graphs.capture(lambda: self._step(slot))
            except RuntimeError as error:
                self.learner.optimizer.zero_grad()
                self._give_up(str(error).partition("\n")[0])
            self._allow_capture(False)

    def _allow_capture(self, allowed: bool) -> None:
        """Fused AdamW refuses a capture unless it is `capturable`, and warns of eager steps if it is."""
        for group in self.learner.optimizer.param_groups:
            group["capturable"] = allowed

    def _give_up(self, reason: str) -> None:
        self.possible = False
        logging.getLogger("seqbench").warning("warning: train.graph does nothing here: %s", reason)
