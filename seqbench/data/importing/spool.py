"""Rows on their way to a folder, in temporary files, so that memory does not grow with their number."""

import hashlib
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import IO

import numpy as np

from seqbench_generators.rng import Array, shuffled
from seqbench_generators.task import SPLITS, Rows

START = -1
"""Stands for the token before a document's first, whose id is known only when the whole vocabulary is."""
_ENTRY = np.dtype([("steps", "i8"), ("key", "i8"), ("inputs", "i8", 2), ("targets", "i8", 2)])
_BLOCK = 2**18
_KEYS = 2**21

Row = tuple[int, bytes, bytes]
"""The number of steps, the inputs and the targets."""


def windows(documents: list[bytes], steps: int, before: bytes) -> Iterator[Row]:
    """Each document begins a row, and goes on in as many as it needs. A row also holds the token before it."""
    for tokens in documents:
        tokens = (before or np.int32(START).tobytes()) + tokens
        for start in range(0, len(tokens) - 4, 4 * steps):
            row = tokens[start : start + 4 * (steps + 1)]
            yield len(row) // 4 - 1, row, b""


def _write(file: IO[bytes], parts: Sequence[bytes]) -> Array:
    """Gives each part's start and end."""
    ends = np.cumsum([file.tell(), *map(len, parts)])
    file.write(b"".join(parts))
    return np.column_stack([ends[:-1], ends[1:]])


def _read(file: IO[bytes], spans: Array) -> bytes:
    """Spans that touch are read as one."""
    parts, gaps = [], np.flatnonzero(spans[1:, 0] != spans[:-1, 1])
    for start, end in zip(spans[[0, *gaps + 1], 0], spans[[*gaps, -1], 1], strict=True):
        file.seek(start)
        parts.append(file.read(end - start))
    return b"".join(parts)


class Spool:
    """Two files have the rows' bytes, and one for each split says where they are."""

    def __init__(self, new_file: Callable[[], IO[bytes]]) -> None:
        self.inputs, self.targets = new_file(), new_file()
        self.index = defaultdict[str, IO[bytes]](new_file)
        self.digest = hashlib.sha256()
        self.counts = Counter[str]()
        self.lengths = Counter[int]()

    def add(self, split: str, rows: list[Row]) -> None:
        if not rows:
            return
        steps, inputs, targets = zip(*rows, strict=True)
        keys = [hashlib.sha256(row).digest() for row in inputs]
        pattern = split.encode() + b" %d%b%b"
        self.digest.update(b"".join([pattern % row for row in zip(steps, keys, targets, strict=True)]))
        short_keys = np.frombuffer(b"".join(keys), "i8")[::4]
        entries = np.column_stack([steps, short_keys, _write(self.inputs, inputs), _write(self.targets, targets)])
        self.index[split].write(entries.tobytes())
        self.counts[split] += len(rows)
        self.lengths.update(steps)

    def _entries(self, file: IO[bytes], start: int, count: int) -> Array:
        file.seek(start * _ENTRY.itemsize)
        return np.frombuffer(file.read(count * _ENTRY.itemsize), _ENTRY)

    def _keys(self, split: str) -> Iterator[Array]:
        return (self._entries(self.index[split], start, _KEYS)["key"] for start in range(0, self.counts[split], _KEYS))

    def divide(self, held_out: Mapping[str, int], seed: int) -> Rows:
        """Move so many training rows, chosen by the seed, to each of these splits. Rows keep their order."""
        pool, size = self.index.pop("train"), self.counts.pop("train")
        ends = np.cumsum(list(held_out.values()))
        for start in range(0, size, _BLOCK):
            entries = self._entries(pool, start, _BLOCK)
            draws = np.searchsorted(ends, shuffled(["import", seed], start + np.arange(len(entries)), size), "right")
            for number, split in enumerate([*held_out, "train"]):
                drawn = entries[draws == number]
                self.index[split].write(drawn.tobytes())
                self.counts[split] += len(drawn)
        return Rows(*(self.counts[split] for split in SPLITS))

    def shared(self) -> Iterator[str]:
        """A sentence for each two splits that have the same inputs in some rows."""
        for first, second in (("validation", "train"), ("test", "train"), ("test", "validation")):
            count = 0
            for keys in self._keys(first):
                count += int(np.count_nonzero(sum(np.isin(keys, others) for others in self._keys(second))))
            if count:
                text = f"{count:,} of the {self.counts[first]:,} {first} rows have the same inputs as a {second} row"
                yield f"{text}, so a model may score by having seen them"

    def rows(self, split: str, start: int, count: int) -> tuple[Array, bytes, bytes]:
        """Each row's steps, and the inputs and the targets of all."""
        entries = self._entries(self.index[split], start, count)
        return entries["steps"], _read(self.inputs, entries["inputs"]), _read(self.targets, entries["targets"])
