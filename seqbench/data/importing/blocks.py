"""A source's inputs and targets, in blocks of rows that know their places."""

import re
import tempfile
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqbench.core.errors import BadInput
from seqbench.data.importing.cells import Column, matches, plain
from seqbench.data.importing.columns import check_columns, choose_columns, header_names
from seqbench.data.importing.parsing import parse_table
from seqbench.data.importing.places import Findings, Place
from seqbench.data.importing.sources import Options, find_files
from seqbench.data.importing.tables import Table, explaining, open_table
from seqbench_generators.rng import Array


class Block(NamedTuple):
    split: str
    continues: bool
    """Whether it is more of the same document: a text file comes in pieces."""
    inputs: Column
    targets: Column
    mask: Column
    """A column that the source lacks has no name."""


class Source:
    def __init__(self, path: Path, out: Path, options: Options, scratch: str) -> None:
        self.options = options
        self.notes, self.faults = Findings(), Findings()
        self.form, files = find_files(path, out, options)
        self.tables: list[tuple[str, Table]] = []
        for split, file in files:
            folder = Path(tempfile.mkdtemp(dir=scratch))
            with explaining(file, self.form):
                if self.form in ("csv", "tsv", "json", "jsonl"):
                    table = parse_table(file, self.form, options, folder, header_names(options))
                else:
                    table = open_table(file, self.form, options.encoding, folder)
            if table.names:
                self.tables.append((split, table))
        if not self.tables:
            raise BadInput(f"{path} has no rows")
        self.first = self.tables[0][1]
        self.columns = choose_columns(self.first, options)
        check_columns([table for _, table in self.tables], self.columns, options)
        self.is_next = self.columns.goal == "next"

    def blocks(self) -> Iterator[Block]:
        """At the end, this raises if any row had a fault."""
        self.notes = Findings()
        for split, table in self.tables:
            done = 0
            with explaining(table.file, self.form):
                for batch in table.batches(self.columns.used):
                    rows = done + np.arange(len(batch))
                    done += len(batch)
                    if table.separator:
                        is_data = self._is_data(table, batch, rows)
                        batch, rows = batch.rename_columns(table.names).filter(is_data), rows[is_data]
                    if len(rows):
                        column = partial(_column, batch, partial(table.place, rows))
                        inputs, targets, mask = map(column, self.columns[:3])
                        yield Block(split, table.is_document and rows[0] > 0, inputs, targets, mask)
        if self.faults.counts:
            raise BadInput("\n".join(self.faults.lines()))

    def _is_data(self, table: Table, batch: Any, rows: Array) -> Array:
        """Whether each row of a CSV file is neither empty nor the header."""
        note = partial(self.notes.add, place=partial(table.place, rows))
        joined = pc.binary_join_element_wise(*(cells.fill_null("") for cells in batch.columns), "\0")
        breaks = np.asarray(pc.count_substring(joined, "\n"))
        separators = np.asarray(pc.count_substring(joined, table.separator))
        like_rows = (breaks > 0) & (separators == breaks * (len(table.names) - 1))
        note("a cell looks like several rows: if quotes are text, pass --no-quoting", like_rows)
        is_empty = matches(joined, r"^[\s\x00]*$")
        note("an empty row is passed over", is_empty)
        if table.first_row:
            return ~is_empty
        header = r"\s*\x00\s*".join(map(re.escape, table.names))
        is_repeat = matches(joined, rf"^\x{{feff}}?\s*{header}\s*$") & (rows > 0)
        note("the header comes again, and is passed over", is_repeat)
        return ~is_empty & ~is_repeat & (rows > 0)


def _column(batch: Any, place: Callable[[int], Place], names: list[str]) -> Column:
    """Several columns become one of lists, in which each is a step."""
    parts = [plain(batch[name]) for name in names] or [pa.nulls(len(batch), pa.string())]
    if len(parts) == 1:
        return Column("".join(names), parts[0], place)
    if len({part.type for part in parts}) > 1:
        parts = [part.cast("float64", safe=False) for part in parts]
    by_row = np.arange(len(parts) * len(batch)).reshape(len(parts), -1).T.ravel()
    cells = pa.FixedSizeListArray.from_arrays(pa.concat_arrays(parts).take(by_row), len(parts))
    return Column(f"{names[0]} to {names[-1]}", cells, place)
