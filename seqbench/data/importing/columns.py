"""Which columns are the inputs and the targets."""

import fnmatch
import re
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import pyarrow as pa

from seqbench.core.errors import BadInput
from seqbench.core.names import choose, fold
from seqbench.data.importing.cells import NUMBER, floats, matches
from seqbench.data.importing.sources import Options
from seqbench.data.importing.tables import Table

_INPUTS = ("inputs", "input_ids", "input", "tokens", "text", "source", "sequence", "sentence", "x")
_TARGETS = ("targets", "target", "labels", "label", "y")
_INDEX = re.compile(r"|Unnamed: 0|__index_level_\d+__")
_POSITIONS = re.compile(r"(?P<first>[1-9]\d*)(?P<dash>-?)(?P<last>\d*)")
_NO_NAME = re.compile(r"[,;|\t]|\s.*\s")  # This is rather a whole line, or a text.


class Choice(NamedTuple):
    inputs: list[str]
    target: list[str]
    """One name or none, as `mask` is. For the next token, its labels only mark padding."""
    mask: list[str]
    goal: str | None
    """If the flags or the layout tell it."""

    @property
    def used(self) -> list[str]:
        return list(dict.fromkeys(self.inputs + self.target + self.mask))


def header_names(options: Options) -> list[str]:
    if options.inputs:
        return [options.inputs, options.targets] if options.targets else [options.inputs]
    return [*_INPUTS, options.targets] if options.targets else [*_INPUTS, *_TARGETS]


def _usual(names: list[str], choices: Sequence[str]) -> list[str]:
    """The first of the choices that is there, in its own spelling if it can be."""
    for choice in choices:
        if found := [name for name in names if fold(name) == fold(choice)]:
            return [choice] if choice in found else found[:1]
    return []


def _named(names: list[str], given: str) -> list[str]:
    """By name, by position as in 1, 2-7 and 2-, or by a pattern."""
    found = _usual(names, [given])
    if not found and (span := _POSITIONS.fullmatch(given)):
        last = int(span["last"] or (len(names) if span["dash"] else span["first"]))
        found = names[int(span["first"]) - 1 : last] if last <= len(names) else []
    return found or fnmatch.filter(names, given) or [choose(given, names, "column")]


def _has_label_first(row: list[str]) -> bool:
    """Whether it is a row as the UCR archive has them: a whole number, and then real ones."""
    cells = pa.array(row, pa.string())
    is_whole = floats(cells) % 1 == 0
    return len(row) > 2 and bool(is_whole[0] and not is_whole[-1] and matches(cells, f"^{NUMBER}?$").all())


def choose_columns(table: Table, options: Options) -> Choice:
    names = table.names
    is_next = options.targets == "next" and "next" not in names
    goal = "next" if is_next else options.predict
    inputs = _named(names, options.inputs) if options.inputs else []
    if options.targets and not is_next:
        target = _named(names, options.targets)
    else:
        target = _usual([name for name in names if [name] != inputs], _TARGETS)
    if is_next and options.predict not in (None, "next"):
        raise BadInput(f"--predict {options.predict} needs a column, which --targets next is not")
    if len(target) > 1:
        raise BadInput(f"--targets names {len(target):,} columns: name one, which may hold lists")
    if not target and _has_label_first(table.first_row or []):
        target, goal = names[:1], goal or "row-label"

    mask = _usual(names, ["attention_mask"])
    taken = {*target, *mask, *filter(_INDEX.fullmatch, names), *(name for name in names if name in table.pandas_index)}
    free = [name for name in names if name not in taken]
    if len(inputs) > 1:
        inputs = [name for name in inputs if name not in taken]
    is_only = len(free) == 1 and "" not in names[1:] and (len(names) > 1 or not _NO_NAME.search(names[0]))
    if not options.inputs:
        inputs = _usual(free, _INPUTS) or (free if is_only or (target and table.first_row) else [])
    others = set(free) - set(inputs)
    if "input_ids" in others:  # The mask is theirs.
        mask = []
    if not (goal or target or others):
        goal = "next"
    return Choice(inputs, target, mask, goal)


def check_columns(tables: list[Table], choice: Choice, options: Options) -> None:
    """`choice` is of the first table."""
    first = tables[0]
    columns = f"The columns of {first.file} are {first.names!r:.200}"
    if first.separator:
        columns += ". If those are not their names, pass --header or --separator"
    if not choice.inputs:
        raise BadInput(f"name the inputs' column with --inputs, or several as in 'pixel*' or 2-. {columns}")
    if not choice.target and choice.goal != "next":
        raise BadInput(f"name the targets' column with --targets, or pass --targets next. {columns}")
    for table in tables:
        counts = Counter(table.names)
        for name in choice.used:
            if counts[name] != 1:
                raise BadInput(f"{table.file} has {counts[name] or 'no'} columns named {name!r}, not one")
        if more := set(choose_columns(table, options).used) - set(first.names):
            raise BadInput(f"{table.file} has the column {min(more)!r}, which {first.file} lacks")
