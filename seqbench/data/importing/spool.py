"""Rows on their way to a folder, in temporary files, so that memory does not grow with their number."""

import hashlib
import mmap
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import IO

import numpy as np

from seqbench_generators.rng import Array, shuffled
from seqbench_generators.task import SPLITS, Rows

START = -1
"""Stands for the token before a document's first, whose id is known only when the whole vocabulary is."""
_ENTRY = np.dtype([(name, "i8") for name in ("steps", "start", "middle", "end", "key")])
_BLOCK, _KEYS = 2**18, 2**21

Row = tuple[int, bytes, bytes]
"""The number of steps, the inputs and the targets."""


def windows(documents: list[bytes], steps: int, before: bytes) -> Iterator[Row]:
    """Each document begins a row, and goes on in as many as it needs. A row also holds the token before it."""
    for tokens in documents:
        tokens = (before or np.int32(START).tobytes()) + tokens
        for start in range(0, len(tokens) - 4, 4 * steps):
            yield len(row := tokens[start : start + 4 * steps + 4]) // 4 - 1, row, b""


class Spool:
    """One file has the rows' bytes, and one for each split says where they are."""

    def __init__(self, new_file: Callable[[], IO[bytes]]) -> None:
        self.data, self.index, self.digest = new_file(), defaultdict[str, IO[bytes]](new_file), hashlib.sha256()
        self.counts, self.shortest, self.longest, self.steps = Counter[str](), 2**62, 0, 0

    def add(self, split: str, rows: list[Row]) -> None:
        if not rows:
            return
        keys = [hashlib.sha256(inputs).digest() for _, inputs, _ in rows]
        name = split.encode()
        self.digest.update(
            b"".join([b"%b %d%b%b" % (name, row[0], key, row[2]) for row, key in zip(rows, keys, strict=True)])
        )
        steps, parts = [row[0] for row in rows], [part for row in rows for part in row[1:]]
        ends = np.cumsum([self.data.tell(), *map(len, parts)])
        entries = [np.array(steps), ends[:-1:2], ends[1::2], ends[2::2], np.frombuffer(b"".join(keys), "i8")[::4]]
        self.data.write(b"".join(parts))
        self.index[split].write(np.stack(entries, 1).tobytes())
        self.counts[split] += len(rows)
        self.shortest, self.longest, self.steps = (
            min(self.shortest, *steps),
            max(self.longest, *steps),
            self.steps + sum(steps),
        )

    def _entries(self, file: IO[bytes], start: int, count: int) -> Array:
        file.seek(start * _ENTRY.itemsize)
        return np.frombuffer(file.read(count * _ENTRY.itemsize), _ENTRY)

    def divide(self, held_out: Mapping[str, int], seed: int) -> Rows:
        """Move so many training rows, chosen by the seed, to each of these splits. Rows keep their order."""
        pool, size, ends = self.index.pop("train"), self.counts.pop("train"), np.cumsum(list(held_out.values()))
        for start in range(0, size, _BLOCK):
            entries = self._entries(pool, start, _BLOCK)
            draws = np.searchsorted(ends, shuffled(["import", seed], start + np.arange(len(entries)), size), "right")
            for place, split in enumerate([*held_out, "train"]):
                self.counts[split] += self.index[split].write(entries[draws == place].tobytes()) // _ENTRY.itemsize
        return Rows(*(self.counts[split] for split in SPLITS))

    def shared(self) -> Iterator[str]:
        """A sentence for each two splits that have the same inputs in some rows."""
        for first, second in (("validation", "train"), ("test", "train"), ("test", "validation")):
            count = 0
            for start in range(0, self.counts[first], _KEYS):
                keys = self._entries(self.index[first], start, _KEYS)["key"]
                others = (self._entries(self.index[second], at, _KEYS) for at in range(0, self.counts[second], _KEYS))
                count += int(np.count_nonzero(sum(np.isin(keys, other["key"]) for other in others)))
            if count:
                text = f"{count:,} of the {self.counts[first]:,} {first} rows have the same inputs as a {second} row"
                yield f"{text}, so a model may score by having seen them"

    def rows(self, split: str, start: int, count: int) -> tuple[Array, bytes, bytes]:
        """Each row's steps, and the inputs and the targets of all."""
        entries = self._entries(self.index[split], start, count)
        self.data.flush()
        with mmap.mmap(self.data.fileno(), 0, access=mmap.ACCESS_READ) as data:
            starts, middles, ends = (entries[name].tolist() for name in ("start", "middle", "end"))
            inputs = b"".join(map(data.__getitem__, map(slice, starts, middles)))
            return entries["steps"], inputs, b"".join(map(data.__getitem__, map(slice, middles, ends)))
