"""Rows in order: making them on threads within a fixed budget of memory, and hashing them."""

import hashlib
from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import Future, ThreadPoolExecutor

from seqbench.core.limits import usable_cores
from seqbench_generators.rng import Array
from seqbench_generators.task import SPLITS, Task

BATCH_BYTES = 2**23
AHEAD_BYTES = 280_000_000
"""What the batches that are being made, or are waiting to be used, may hold together."""

Batch = tuple[Array, Array]
Span = tuple[str, int, int]
"""A split, a first row and a count."""


def batch_rows(task: Task) -> int:
    return max(1, BATCH_BYTES // task.row_bytes)


def batch_memory(task: Task) -> int:
    """A batch, its rows' indices and random keys, and a generator's scratch space of about a row in float64."""
    return batch_rows(task) * (task.row_bytes + 32) + 2 * task.row_bytes


def cut(task: Task, split: str, start: int, count: int) -> list[Span]:
    """These rows as batches. The cuts depend on the task alone, so files do not depend on the workers."""
    step = batch_rows(task)
    return [(split, start + done, min(step, count - done)) for done in range(0, count, step)]


def make(task: Task, seed: int, spans: Iterable[Span], workers: int | None = None) -> Generator[Batch, None, None]:
    """The batch of each span, in order."""
    cores = usable_cores()
    ahead = max(1, AHEAD_BYTES // batch_memory(task))
    # malloc keeps each thread's freed memory apart, so threads beyond the cores cost memory and gain nothing.
    pool = ThreadPoolExecutor(min(workers or cores, cores, ahead))
    waiting: deque[Future[Batch]] = deque()
    try:
        for span in spans:
            waiting.append(pool.submit(task.batch, *span, seed))
            if len(waiting) == ahead:
                yield waiting.popleft().result()
        while waiting:
            yield waiting.popleft().result()
    finally:
        pool.shutdown(cancel_futures=True)


class ContentHash:
    """The SHA-256 of six SHA-256 digests: of each split's inputs, then its targets, as bytes in row order."""

    def __init__(self) -> None:
        self._digests = {split: (hashlib.sha256(), hashlib.sha256()) for split in SPLITS}

    def update(self, split: str, batch: Batch) -> None:
        for digest, array in zip(self._digests[split], batch, strict=True):
            digest.update(array.data)

    def hexdigest(self) -> str:
        return hashlib.sha256(b"".join(d.digest() for pair in self._digests.values() for d in pair)).hexdigest()
