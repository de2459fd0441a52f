"""The device, the threads, the back end, the compiler and the processes under which a run computes."""

import logging
import math
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar, cast

import torch
import torch.distributed as dist
from torch import Tensor

from seqbench.core.devices import under_torchrun, using
from seqbench.core.errors import BadInput, CheckFailed
from seqbench.records.spec import RunSpec
from seqbench_baselines.backends import use_backend

_NUMBERS_A_THREAD = 2**18
_USUAL_WIDTH = 64
_VARIANTS = 64  # Of one compiled function: for each mixer of a hybrid, in training and evaluation, at each length.
Value = TypeVar("Value")


def usual_threads(spec: RunSpec) -> int:
    """One for each 2^18 numbers in a layer's input, up to as many as torch would use.

    A small step is hundreds of short operations. More threads gain nothing there, and each operation waits for the
    slowest, so one that shares its core with another process slows the run tenfold. The choice never looks at the
    machine's load, because sums round differently on other numbers of threads.
    """
    return max(1, min(torch.get_num_threads(), _numbers(spec) // _NUMBERS_A_THREAD))


def _numbers(spec: RunSpec) -> int:
    rows = math.ceil(spec.train.batch_size / spec.train.accumulation)
    return rows * spec.task.load().length * (spec.model.width or _USUAL_WIDTH)


def is_small(spec: RunSpec) -> bool:
    return _numbers(spec) <= _NUMBERS_A_THREAD


@contextmanager
def conditions(spec: RunSpec, device: torch.device) -> Iterator[None]:
    threads = spec.train.threads or (usual_threads(spec) if device.type == "cpu" else None)
    with using(device, threads), use_backend(spec.train.backend), ExitStack() as compiling:
        if spec.train.compile:  # torch keeps a few variants of a function for the whole process, then runs it eagerly.
            torch.compiler.reset()
            torch._dynamo.utils.counters.clear()
            compiling.enter_context(torch.compiler.config.patch(recompile_limit=_VARIANTS))  # type: ignore[attr-defined]
        yield


def compiled_path() -> str:
    """The entry for `paths` in result.json, which says whether a part of the model has run eagerly."""
    if not any("recompile_limit" in reason for reason in torch._dynamo.utils.counters["unimplemented"]):
        return "torch.compile"
    logging.getLogger("seqbench").warning("warning: a part of the model ran eagerly, as it kept needing new code")
    return "torch.compile, partly eager"


class Ranks(NamedTuple):
    """The processes that share one run under torchrun. Rank 0 validates, decides and writes."""

    rank: int = 0
    size: int = 1

    @property
    def leader(self) -> bool:
        return self.rank == 0

    def from_leader(self, work: Callable[[], Value]) -> Value:
        """Do `work` on rank 0 and give every rank its result, or its refusal."""
        if self.size == 1:
            return work()
        box: list[Any] = [None]
        if self.leader:
            try:
                box[0] = work()
            except (BadInput, CheckFailed, MemoryError) as refusal:
                box[0] = refusal
        dist.broadcast_object_list(box)
        if isinstance(box[0], BadInput | CheckFailed | MemoryError):
            raise box[0]
        return cast(Value, box[0])

    def mean(self, value: Tensor) -> float:
        if self.size > 1:
            dist.all_reduce(value)
        return float(value) / self.size


ALONE = Ranks()


@contextmanager
def joined(device: torch.device) -> Iterator[Ranks]:
    if not under_torchrun():
        yield ALONE
        return
    # The other ranks wait while rank 0 validates, which can take far longer than the default allows.
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo", timeout=timedelta(hours=12))
    try:
        with using(device, None):  # NCCL sends objects from the current card.
            yield Ranks(dist.get_rank(), dist.get_world_size())
    finally:
        dist.destroy_process_group()
