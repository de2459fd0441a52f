"""Rows on their way to a folder, in a temporary database, so that memory does not grow with their number."""

import hashlib
import sqlite3
from collections.abc import Iterator, Mapping
from contextlib import closing, contextmanager

import numpy as np

from seqbench.core.errors import BadInput
from seqbench_generators.rng import Array, shuffled
from seqbench_generators.task import SPLITS, Rows

_BLOCK = 2**14
_SCHEMA = """
PRAGMA page_size = 16384;
PRAGMA journal_mode = OFF;
CREATE TABLE rows (id INTEGER PRIMARY KEY, steps INTEGER, inputs BLOB, targets BLOB);
CREATE TABLE sources (split TEXT, place INTEGER, id INTEGER, hash BLOB, PRIMARY KEY (split, place)) WITHOUT ROWID;
CREATE TABLE places (split TEXT, place INTEGER, id INTEGER, hash BLOB, PRIMARY KEY (split, place)) WITHOUT ROWID;
"""


class Spool:
    def __init__(self, database: sqlite3.Connection) -> None:
        self.database, self.digest = database, hashlib.sha256()
        self.counts = dict.fromkeys(SPLITS, 0)
        """The number of rows in each of the source's own splits."""
        self.shortest, self.longest = 2**62, 0
        database.executescript(_SCHEMA)

    def add(self, split: str, steps: int, inputs: Array, targets: Array) -> None:
        row = inputs.tobytes(), targets.tobytes()
        key = hashlib.sha256(row[0]).digest()
        self.digest.update(f"{split} {steps}".encode() + key + row[1])
        made = self.database.execute("INSERT INTO rows VALUES (NULL, ?, ?, ?)", (steps, *row))
        self.database.execute(
            "INSERT INTO sources VALUES (?, ?, ?, ?)", (split, self.counts[split], made.lastrowid, key[:12])
        )
        self.counts[split] += 1
        self.shortest, self.longest = min(self.shortest, steps), max(self.longest, steps)

    def divide(self, held_out: Mapping[str, int], seed: int) -> Rows:
        """Move so many training rows, chosen by the seed, to each of these splits. Rows keep their order."""
        self.database.execute("INSERT INTO places SELECT * FROM sources WHERE split != 'train'")
        names, ends, counts = [*held_out, "train"], np.cumsum(list(held_out.values())), self.counts | {"train": 0}
        rows = self.database.execute("SELECT place, id, hash FROM sources WHERE split = 'train' ORDER BY place")
        while block := rows.fetchmany(_BLOCK):
            draws = shuffled(["import", seed], np.array([row[0] for row in block]), self.counts["train"])
            for (_, row, key), chosen in zip(block, np.searchsorted(ends, draws, side="right"), strict=True):
                split = names[chosen]
                self.database.execute("INSERT INTO places VALUES (?, ?, ?, ?)", (split, counts[split], row, key))
                counts[split] += 1
        return Rows(**counts)

    def shared(self) -> dict[tuple[str, str], int]:
        """For two splits, how many rows of the first have inputs that the second has too."""
        query = """
            SELECT TOTAL(validation * (train > 0)), TOTAL(test * (train > 0)), TOTAL(test * (validation > 0))
            FROM (
                SELECT SUM(split = 'train') train, SUM(split = 'validation') validation, SUM(split = 'test') test
                FROM places GROUP BY hash
            )"""
        pairs = ("validation", "train"), ("test", "train"), ("test", "validation")
        return {pair: int(n) for pair, n in zip(pairs, self.database.execute(query).fetchone(), strict=True) if n}

    def rows(self, split: str, start: int, count: int) -> Iterator[tuple[int, bytes, bytes]]:
        """The steps, the inputs and the targets of each."""
        query = """
            SELECT steps, inputs, targets FROM places JOIN rows USING (id)
            WHERE split = ? AND place >= ? AND place < ? ORDER BY place"""
        return self.database.execute(query, (split, start, start + count))


@contextmanager
def open_spool() -> Iterator[Spool]:
    """A database with no name is a file that the system removes, even after a kill."""
    try:
        with closing(sqlite3.connect("")) as database:
            yield Spool(database)
    except sqlite3.OperationalError as error:
        raise BadInput(f"cannot keep the rows in a temporary file ({error}): set TMPDIR to a larger disk") from None
