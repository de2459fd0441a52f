"""Which columns are the inputs and the targets, and their cells in blocks of rows that know their places."""

import fnmatch
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqbench.core.errors import BadInput
from seqbench.core.names import choose, fold
from seqbench.data.importing.cells import Column, matches
from seqbench.data.importing.sources import Options, find_files
from seqbench.data.importing.tables import Table, explaining, open_table
from seqbench_generators.rng import Array

_INPUTS = ("inputs", "input_ids", "input", "tokens", "text", "source", "sequence", "sentence", "x")
_TARGETS = ("targets", "target", "labels", "label", "y")
_LABEL_FIRST = r"-?\d+(\.0*)? .* \S*\.\d*[1-9]\S*"  # A row as the UCR archive has it: a label, and then real numbers.
_NO_NAME = r"[,;|\t]|\s.*\s"  # This is rather a whole line, or a text.


class Block(NamedTuple):
    split: str
    continues: bool
    """Whether it is more of the same document: a text file comes in pieces."""
    inputs: Column
    targets: Column
    mask: Column
    """A column that the source lacks has no name."""


class Findings(dict[str, Callable[[], str]]):
    """For each text, the place of the first row that it is about."""

    def __init__(self) -> None:
        self.counts = Counter[str]()

    def add(self, text: str, counts: Array, place: Callable[[int], str]) -> None:
        if counts.any():
            self.setdefault(text, partial(place, int((counts > 0).argmax())))
            self.counts[text] += int(counts.sum())

    def lines(self) -> list[str]:
        return [f"{place()}: {text} ({self.counts[text]:,} in all)" for text, place in self.items()]


def _named(names: list[str], given: str | None, usual: Sequence[str]) -> list[str]:
    """The first usual name; or those given by name, by a pattern, or by position as in 1, 2-7 and 2-."""
    found = [name for choice in ([given] if given else usual) for name in names if fold(name) == fold(choice)][:1]
    if given and not found and (places := re.fullmatch(r"([1-9]\d*)(-?)(\d*)", given)):
        found = names[int(places[1]) - 1 : int(places[3] or (len(names) if places[2] else places[1]))]
    return found or (fnmatch.filter(filter(None, names), given) or [choose(given, names, "column")] if given else [])


class Source:
    def __init__(self, path: Path, out: Path, options: Options, scratch: str) -> None:
        self.options, self.notes, self.faults, self.tables = options, Findings(), Findings(), []
        self.form, files = find_files(path, out, options)
        for split, file in files:
            with explaining(file, self.form):
                table = open_table(file, self.form, options, scratch, [options.inputs] if options.inputs else _INPUTS)
            self.tables += [(split, table)] * bool(table.names)
        if not self.tables:
            raise BadInput(f"{path} has no rows")
        self.first: Table = self.tables[0][1]
        self._choose_columns(self.first.names, self.first.first_row)
        if (options.cut or options.bidirectional) if self.is_next else options.ngram:
            raise BadInput("--ngram is only for --targets next, which takes neither --cut nor --bidirectional")

    def _choose_columns(self, names: list[str], first_row: list[str] | None) -> None:
        options, self.mask = self.options, _named(names, None, ["attention_mask"])
        is_next = "next" in (options.predict, options.targets) and options.targets not in names
        self.target = _named(names, None if is_next else options.targets, _TARGETS)[:1]
        if not self.target and re.fullmatch(_LABEL_FIRST, " ".join(first_row or ())):
            self.target = names[:1]
        others = [name for name in names if name not in (*self.target, *self.mask, "")]  # pandas' index has no name.
        is_only = len(others) == 1 and "" not in names[1:] and (names[1:] or not re.search(_NO_NAME, names[0]))
        self.inputs = [name for name in _named(names, options.inputs, _INPUTS) if name in others or is_next]
        self.inputs = self.inputs or (others if is_only or (self.target and first_row) else [])
        if not self.inputs or not (self.target or is_next or self.inputs == others):
            what = "the targets' column with --targets, or pass --targets next"
            what = what if self.inputs else "the inputs' column with --inputs, or several as in 'pixel*' or 2-"
            advice = ". If those are not their names, pass --header or --separator" * bool(self.first.separator)
            raise BadInput(f"name {what}. The columns of {self.first.file} are {names!r:.200}{advice}")
        self.is_next = is_next or not self.target

    def blocks(self) -> Iterator[Block]:
        """At the end, this raises if any row had a fault."""
        self.notes, used = Findings(), list(dict.fromkeys(self.inputs + self.target + self.mask))
        for split, table in self.tables:
            if name := next((name for name in used if table.names.count(name) != 1), None):
                raise BadInput(f"{table.file} has {table.names.count(name) or 'no'} columns named {name!r}, not one")
            with explaining(table.file, self.form):
                for cells, numbers in self._rows(table, used):
                    place = partial(table.place, numbers)
                    columns = (_column(cells, names, place) for names in (self.inputs, self.target, self.mask))
                    yield from [Block(split, table.is_document and numbers[0] > 0, *columns)] if len(cells) else ()
        if self.faults:
            raise BadInput("\n".join(self.faults.lines()))

    def _rows(self, table: Table, used: list[str]) -> Iterator[tuple[Any, Array]]:
        """Each block with its rows' numbers, and without the lines of a CSV file that are no data."""
        done, header = 0, r"^\x{feff}?\s*" + r"\s*\x00\s*".join(map(re.escape, table.names)) + r"\s*$"
        for block in table.blocks(used):
            numbers, done = done + np.arange(len(block)), done + len(block)
            if table.separator:
                whole = pc.binary_join_element_wise(*(cells.fill_null("") for cells in block.columns), "\0")
                breaks = np.asarray(pc.count_substring_regex(whole, "\n+" if table.names[1:] else "\n"))
                numbers, done = numbers + breaks.cumsum() - breaks, done + breaks.sum()
                note = partial(self.notes.add, place=partial(table.place, numbers))
                joined = breaks * (len(table.names) - 1) == np.asarray(pc.count_substring(whole, table.separator))
                note("a cell looks like several rows: if quotes are text, pass --no-quoting", joined & (breaks > 0))
                note("an empty row is passed over", empty := matches(whole, r"^[\s\x00]*$"))
                again = (matches(whole, header) | (numbers == 0)) & (not table.first_row)
                note("the header comes again, and is passed over", again & (numbers > 0))
                block, numbers = block.rename_columns(table.names).filter(~again & ~empty), numbers[~again & ~empty]
            yield block, numbers


def _column(block: Any, names: list[str], place: Callable[[int], str]) -> Column:
    """Several columns become one of lists, in which each is a step."""
    parts = [getattr(block[name], "storage", block[name]) for name in names] or [pa.nulls(len(block))]
    parts = [part.dictionary_decode() if pa.types.is_dictionary(part.type) else part for part in parts]
    if len(parts) == 1:
        return Column("".join(names), parts[0], place)
    joined = pa.concat_arrays(parts if len({p.type for p in parts}) == 1 else [p.cast("float64") for p in parts])
    steps = joined.take(np.arange(len(joined)).reshape(len(parts), -1).T.ravel())
    return Column(f"{names[0]} to {names[-1]}", pa.FixedSizeListArray.from_arrays(steps, len(parts)), place)
