"""From a source's records to rows in the spool: which columns they come from, what they hold, and how long they are."""

import fnmatch
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple, cast

import numpy as np

from seqbench.core.errors import BadInput
from seqbench.core.names import choose, fold
from seqbench.core.progress import progress
from seqbench.data.importing import cells
from seqbench.data.importing.cells import KINDS, Fault, Inputs, Targets, is_empty
from seqbench.data.importing.reading import Reader, Record, Source
from seqbench.data.importing.spool import Spool
from seqbench.tasks.imported import GOALS, Goal
from seqbench_generators.rng import Array
from seqbench_generators.task import MAX_LENGTH, SPLITS

START = -1
"""Stands for the token before a document's first, whose id is known only when the whole vocabulary is."""

_INPUTS = ("inputs", "input_ids", "input", "tokens", "text", "source", "sequence", "sentence", "x")
_TARGETS = ("targets", "target", "labels", "label", "y")
_SAMPLE, _TEXT_LENGTH = 200, 256


class Options(NamedTuple):
    """The flags of `seqbench import`, which docs/data.md explains."""

    inputs: str | None = None
    targets: str | None = None
    read: str | None = None
    predict: str | None = None
    tokenizer: str | None = None
    drop: Sequence[str] | None = None
    length: int | None = None
    cut: bool = False
    bidirectional: bool = False
    ngram: int | None = None
    format: str | None = None
    encoding: str | None = None
    no_quoting: bool = False
    validation: int | None = None
    test: int | None = None
    one_split: bool = False
    seed: int = 0
    name: str | None = None


def _columns(file: Path, names: list[str], options: Options) -> tuple[list[str], str | None]:
    """The input columns, and the target column, which is None if the target is the next token."""

    def named(name: str) -> str:
        return name if name in names else choose(name, names, f"column of {file}:")

    def usual(choices: Sequence[str]) -> str | None:
        return next((name for choice in choices for name in names if fold(name) == fold(choice)), None)

    is_next = "next" in (options.predict, options.targets) and options.targets not in names
    target = None if is_next else named(options.targets) if options.targets else usual(_TARGETS)
    others = [name for name in names if name not in (target, "")]  # pandas saves its index without a name.
    if "attention_mask" in names:
        warnings.warn("attention_mask is not read: if the rows are padded, remove the padding first", stacklevel=2)
    only = len(others) == 1 and "" not in names[1:] and others[0]  # One name, then empty cells, is a title.
    if options.inputs and options.inputs not in names and (wide := fnmatch.filter(others, options.inputs)):
        inputs = wide
    elif found := named(options.inputs) if options.inputs else usual(_INPUTS) or only:
        inputs = [found]
    else:
        listed = f"{', '.join(filter(None, names)):.200}"
        title = ". If that is a title above the columns' names, remove it" if "" in names[1:] else ""
        raise BadInput(f"name the inputs' column with --inputs, or several as in 'pixel*'. {file} has: {listed}{title}")
    if not target and not is_next and (unused := [name for name in others if name not in inputs]):
        listed = f"{', '.join(unused):.200}"
        raise BadInput(f"name the targets' column with --targets, or pass --targets next. {file} also has: {listed}")
    return inputs, target


@contextmanager
def _at(record: Record, column: str | None) -> Iterator[None]:
    try:
        yield
    except Fault as fault:
        raise BadInput(f"{record.place}: {column} {fault}") from None


class Encoder:
    """Decides from the first rows what the columns hold, and then holds every row to that."""

    def __init__(self, source: Source, reader: Reader, options: Options) -> None:
        self.source, self.reader, self.options, self.cut_rows = source, reader, options, 0
        if source.format == "text" and options.targets not in (None, "next"):
            raise BadInput(
                "a text file has no columns, and its target is the next token. For a table, pass --format tsv"
            )
        file, names = next(((f, n) for f in source.files["train"] if (n := reader.columns(f))), (None, []))
        if file is None:
            raise BadInput(f"{source.files['train'][0]} has no rows")
        self.input_columns, self.target_column = _columns(file, names, options)
        self.title = self.input_columns[0] if len(self.input_columns) == 1 else str(options.inputs)
        first = (record for file in source.files["train"] for record in self._records(file))
        sample = list(islice(first, 1 if source.format == "text" else _SAMPLE))
        reader.empty_rows = 0
        if not sample:
            raise BadInput(f"{file} has no rows")

        tokenizer = options.tokenizer and cells.load_tokenizer(options.tokenizer)
        self.inputs = Inputs(self._kind(sample), tokenizer, options.drop or ())
        self.goal = self._goal(sample)
        self.targets = Targets(self.goal, guessed=not options.predict)
        is_text = self.inputs.kind != "tokens" or source.format == "text"
        self.window = options.length or (_TEXT_LENGTH if self.goal == "next" and is_text else MAX_LENGTH)

    def _records(self, file: Path) -> Iterator[Record]:
        """The file's records, each with two values: the inputs and the targets."""
        count = len(self.input_columns)
        for record in self.reader.records(file, [*self.input_columns, *filter(None, [self.target_column])]):
            inputs = record.values[0] if count == 1 else record.values[:count]
            while count > 1 and inputs and is_empty(inputs[-1]):  # A shorter row of a wide table.
                inputs.pop()
            yield record._replace(values=[inputs, record.values[count] if self.target_column else None])

    def _kind(self, sample: list[Record]) -> str:
        options = self.options
        if options.tokenizer and (options.read or options.drop):
            raise BadInput("--tokenizer takes the place of --read and --drop: leave those out")
        kind = options.read and choose(options.read, KINDS, "--read")
        if options.drop and kind not in (None, "words"):
            raise BadInput("--drop leaves out words, so it goes with --read words")
        if kind or options.drop or options.tokenizer:
            return kind or ("words" if options.drop else "bytes")
        if self.source.format == "text":
            return "bytes"
        if len(self.input_columns) > 1:
            return "numbers"
        values = [record.values[0] for record in sample if not is_empty(record.values[0])]
        return cells.guess_kind(values, for_next=not self.target_column)

    def _goal(self, sample: list[Record]) -> Goal:
        options = self.options
        goal = options.predict and cast(Goal, choose(options.predict, GOALS, "--predict"))
        if not self.target_column:
            if goal not in (None, "next") or self.inputs.kind == "numbers":
                raise BadInput(
                    "there is no column of targets, and only tokens or text have a next token: pass --targets"
                )
            if options.cut or options.bidirectional:
                raise BadInput(
                    "the next token takes no --bidirectional, and no --cut, as long texts go on in more rows"
                )
            return "next"
        if goal == "next" or options.ngram:
            raise BadInput(f"{self.target_column} holds targets. For the next token and --ngram, pass --targets next")
        known, trial = [], Inputs(self.inputs.kind, self.inputs.tokenizer, self.inputs.drop)
        for inputs, targets in (record.values for record in sample):
            with suppress(Fault):  # `fill` reports the fault when it reaches this row.
                known.append((targets, len(trial(inputs))))
        if all(cells.are_copies(*record.values) for record in sample):
            advice = "To predict the next token, pass --targets next"
            warnings.warn(f"{self.target_column} is the same as the inputs in the first rows. {advice}", stacklevel=2)
        return goal or cells.guess_goal(known)

    def fill(self, spool: Spool) -> None:
        empty = 0
        with progress(0, "reading", "row") as bar:
            for split, file in ((name, path) for name in SPLITS for path in self.source.files.get(name, ())):
                rows = self._windows(file) if self.goal == "next" else map(self._row, self._records(file))
                before = spool.counts[split]
                for steps, inputs, targets in rows:
                    spool.add(split, steps, inputs, targets)
                    bar.update()
                empty += spool.counts[split] == before
        if self.reader.joined:
            advice = "if quotes are plain text in this file, pass --no-quoting"
            warnings.warn(f"{self.reader.joined} has a cell that looks like several rows: {advice}", stacklevel=2)
        for count, what in (
            (self.reader.empty_rows, "empty rows were passed over"),
            (empty, "files have no rows"),
            (self.cut_rows, f"rows were cut to their first {self.window:,} steps"),
        ):
            if count:
                warnings.warn(f"{count:,} {what}", stacklevel=2)

    def _row(self, record: Record) -> tuple[int, Array, Array]:
        given, wanted = record.values
        with _at(record, self.title):
            if isinstance(given, dict) or (isinstance(given, list) and given and isinstance(given[0], dict)):
                advice = "decode them, or save the file as one object for each row"
                raise Fault(f"holds objects, not numbers or text: {advice}")
            if is_empty(given) or not len(inputs := self.inputs(given)):
                raise Fault("is empty")
            if len(inputs) > self.window and not (self.options.cut and self.options.length):
                advice = "give a larger --length, or add --cut to keep each row's start"
                raise Fault(f"has {len(inputs):,} steps, and a row may have {self.window:,}: {advice}")
        with _at(record, self.target_column):
            if is_empty(wanted):
                raise Fault("is empty")
            targets = self.targets(wanted, len(inputs))
            if len(inputs) > self.window:
                inputs, targets, self.cut_rows = inputs[: self.window], targets[: self.window], self.cut_rows + 1
                if np.isnan(targets).all() if targets.ndim > 1 else not targets.any():
                    raise Fault(f"has nothing to score in the first {self.window:,} steps")
        return len(inputs), inputs, targets

    def _windows(self, file: Path) -> Iterator[tuple[int, Array, Array]]:
        """Each document begins a row, and goes on in as many as it needs. A row also holds the token before it."""
        rest, none = np.array([START], np.int32), np.empty(0)
        for record in self._records(file):
            if not record.continues:
                if len(rest) > 1:
                    yield len(rest) - 1, rest, none
                rest = np.array([START], np.int32)
            value = record.values[0]
            if value is None or (hasattr(value, "__len__") and not len(value)):
                self.reader.empty_rows += 1
                continue
            with _at(record, self.title):
                rest = np.concatenate([rest, self.inputs(value)])
            while len(rest) > self.window:
                yield self.window, rest[: self.window + 1], none
                rest = rest[self.window :]
        if len(rest) > 1:
            yield len(rest) - 1, rest, none
