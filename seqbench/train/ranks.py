"""The processes that share one run under torchrun. Rank 0 validates, decides and writes."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta
from typing import Any, NamedTuple, TypeVar

import torch
import torch.distributed as dist
from torch import Tensor

from seqbench.core.devices import under_torchrun, using
from seqbench.core.errors import BadInput, CheckFailed

Value = TypeVar("Value")


class Ranks(NamedTuple):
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
        result: Value = box[0]
        return result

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
