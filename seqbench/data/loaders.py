"""A task or a dataset folder as a torch dataset."""

import itertools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import torch
from torch import Tensor, distributed
from torch.utils.data import Dataset, IterableDataset, get_worker_info

from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.data.folder import Folder
from seqbench.data.stream import Batch
from seqbench.tasks.lookup import get_task
from seqbench_generators.rng import Array
from seqbench_generators.task import MAX_INDEX, SPLITS, Task

Example = tuple[Tensor, Tensor]
Take = Callable[[Array], Batch]


def torch_dataset(
    source: Task | str | os.PathLike[str],
    split: str = "train",
    *,
    rows: int | None = None,
    endless: bool = False,
    start: int = 0,
    seed: int | None = None,
    rank: int | None = None,
    world_size: int | None = None,
    drop_last: bool = False,
) -> Dataset[Example]:
    """(inputs, targets) pairs, with integers as int64, from a task, a task's name or a dataset folder.

    The dataset has `rows` rows from row `start` on (by default, the rest of the split) and can be indexed
    and shuffled. An `endless` one is only iterated. A string that names a task is never a folder.

    Each rank gets its own rows, so do not add a DistributedSampler, or pass `world_size=1` if you do.
    `rank` and `world_size` default to those of torch.distributed or torchrun. `drop_last` leaves out the
    few rows that would make some ranks' shares longer than others'.
    """
    split, origin = choose(split, SPLITS, "split"), _open(source)
    rank, world_size = _rank_and_world_size(rank, world_size)
    for name, value in {"rows": rows, "start": start, "seed": seed}.items():
        if value is not None and not 0 <= operator.index(value) <= MAX_INDEX:
            raise BadInput(f"{name}={value} must be between 0 and 2^63")
    if endless and (rows is not None or isinstance(origin, Folder)):
        raise BadInput("endless=True needs a task, not a folder, and no `rows`")

    size = getattr(origin.rows, split)
    stop = MAX_INDEX if endless else size if rows is None else start + rows
    if isinstance(origin, Folder):
        if seed not in (None, origin.seed):
            raise BadInput(f"seed={seed}, but {origin.path} was made with seed {origin.seed}: leave it out")
        if stop > size:
            raise BadInput(f"start={start} and rows={rows} pass the {size:,} rows of {origin.path / split}")
        take = partial(origin.take, split)
    else:
        take = partial(origin.take, split, seed=seed or 0)
    if start > stop:
        raise BadInput(f"start={start} is past the {size:,} rows of the {split} split")
    if drop_last:
        stop -= (stop - start) % world_size
    chosen = range(start + rank, stop, world_size)
    if endless and not isinstance(origin, Folder):
        return Endless(take, chosen, block=min(1024, max(1, 2**20 // origin.row_bytes)))
    return Finite(take, chosen)


def _open(source: Task | str | os.PathLike[str]) -> Task | Folder:
    if isinstance(source, Task):
        return source
    if isinstance(source, str):
        try:
            return get_task(source)
        except BadInput as error:
            if not Path(source).exists():
                raise BadInput(f"there is no folder {source}, and no such task: {error}") from None
    return Folder(source)


def _rank_and_world_size(rank: int | None, world_size: int | None) -> tuple[int, int]:
    if distributed.is_available() and distributed.is_initialized():
        found = distributed.get_rank(), distributed.get_world_size()
    else:
        found = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    if world_size is None:
        world_size = found[1]
    if rank is None:
        if world_size not in (1, found[1]):
            raise BadInput(f"world_size={world_size} needs a rank too")
        rank = found[0] if world_size > 1 else 0
    if not 0 <= rank < world_size:
        raise BadInput(f"rank={rank} must be at least 0 and below world_size={world_size}")
    return rank, world_size


def _examples(take: Take, rows: Sequence[int]) -> list[Example]:
    inputs, targets = (torch.from_numpy(a if a.dtype.kind == "f" else a.astype(np.int64)) for a in take(np.array(rows)))
    return list(zip(inputs.unbind(), targets.unbind(), strict=True))


class Finite(Dataset[Example]):
    def __init__(self, take: Take, rows: range) -> None:
        self.take, self.rows = take, rows

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> Example:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[int]) -> list[Example]:
        """A DataLoader asks for a whole batch through this."""
        return _examples(self.take, [self.rows[i] for i in indices])


class Endless(IterableDataset[Example]):
    def __init__(self, take: Take, rows: range, block: int) -> None:
        self.take, self.rows, self.block = take, rows, block

    def __iter__(self) -> Iterator[Example]:
        """A loader takes whole batches from its workers in turn, and they are not told the batch size. So to keep the
        rows in order, the first worker makes them all, on a thread for each of the workers.
        """
        worker = get_worker_info()
        if worker and worker.id:
            return
        threads = worker.num_workers if worker else 1
        with ThreadPoolExecutor(threads) as pool:
            for first in itertools.count(0, threads * self.block):
                blocks = [self.rows[first + i * self.block :][: self.block] for i in range(threads)]
                for examples in pool.map(partial(_examples, self.take), blocks):
                    yield from examples
