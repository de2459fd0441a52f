"""From a column of cells to arrays, for many rows at once."""

import ast
import json
import re
from collections.abc import Callable
from contextlib import suppress
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqbench.core.errors import BadInput
from seqbench.data.importing.places import Place
from seqbench_generators.rng import Array

NUMBER = r"([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|-?([iI]nf|Infinity)|NA|nan|NaN|null|NULL|None)"
LIST_OF_WORDS = r"""(?s)^\s*\[\s*['"].*\]\s*$"""
_LIST_OF_LISTS = rf"^\s*\[\s*\[\s*{NUMBER}"
_PLAIN_LIST = r"^\s*\[[^\[\]]*\]\s*$"
_WITH_GAP = r"(?s)^\s*\[(.*[\[,])?\s*,"
_LIST_ITEM = re.compile(r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*"|[^\s,\[\]]+""")


class Ragged(NamedTuple):
    values: Any
    """The steps of all rows, end to end."""
    lengths: Array

    def positions(self) -> Array:
        """Of each step in its row."""
        starts = self.lengths.cumsum() - self.lengths
        return np.asarray(np.arange(len(self.values)) - np.repeat(starts, self.lengths))

    def per_row(self, flags: Any) -> Array:
        """How many steps of each row are flagged."""
        return np.diff(np.searchsorted(np.flatnonzero(flags), self.lengths.cumsum()), prepend=0)

    def where(self, keep: Array) -> "Ragged":
        if keep.all():
            return self
        values = self.values[keep] if isinstance(self.values, np.ndarray) else self.values.filter(keep)
        return Ragged(values, self.per_row(keep))

    def as_bytes(self) -> list[bytes]:
        data = self.values.tobytes()
        ends = (self.lengths.cumsum() * self.values[:1].nbytes).tolist()
        return [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def is_text(cells: Any) -> bool:
    return bool(cells.type == pa.string())


def is_list(cells: Any) -> bool:
    return hasattr(cells, "value_lengths")


def matches(cells: Any, pattern: str) -> Array:
    found = pc.match_substring_regex(cells, pattern).fill_null(False) if is_text(cells) else False
    return np.broadcast_to(found, len(cells))


def from_numpy(array: Array) -> Any:
    if array.ndim == 1:
        return pa.array(array.astype(array.dtype.newbyteorder("=")))
    return pa.FixedSizeListArray.from_arrays(from_numpy(array.reshape(-1, *array.shape[2:])), array.shape[1])


def plain(cells: Any) -> Any:
    """Numbers, truths, lists or text, whichever of Arrow's many types held them."""
    if isinstance(cells, pa.FixedShapeTensorArray):
        return from_numpy(cells.to_numpy_ndarray())
    cells = getattr(cells, "storage", cells)
    if pa.types.is_dictionary(cells.type):
        cells = cells.dictionary_decode()
    kept = pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal, pa.types.is_boolean, pa.types.is_nested
    return cells if any(is_kept(cells.type) for is_kept in kept) else cells.cast("string")


def floats(cells: Any) -> Array:
    """With NaN for what is missing or no number."""
    try:
        return np.asarray(cells if cells.type == pa.float32() else cells.cast("float64", safe=False))
    except pa.ArrowInvalid:
        cells = pc.utf8_trim_whitespace(cells)
        is_number = matches(cells, f"^{NUMBER}$") & matches(cells, r"\d")
        return np.asarray(pc.if_else(is_number, cells, None).cast("float64"))


def _split(cells: Any) -> Any:
    cells = pc.utf8_trim_whitespace(cells)
    return pc.utf8_split_whitespace(pc.if_else(pc.equal(cells, ""), None, cells))


def _unbracketed(cells: Any) -> Any:
    return pc.utf8_trim(pc.replace_substring(cells, ",", " "), "[] \n")


def _parsed(cell: str) -> list[str | None]:
    """A list of words as JSON, pandas or NumPy, which has no commas, writes it. What is no word becomes a gap."""
    if not cell.lstrip().startswith("["):
        return [*cell.split()]
    items: Any = [None]
    try:
        items = json.loads(cell)
    except (ValueError, RecursionError):
        with suppress(ValueError, SyntaxError, TypeError, RecursionError):
            if cell.rstrip().endswith("]"):
                items = ast.literal_eval(f"[{','.join(_LIST_ITEM.findall(cell))}]")
    return [str(item) if isinstance(item, str | int | float) else None for item in items]


def _flattened(cells: Any) -> Ragged:
    if is_list(cells):
        return Ragged(plain(cells.flatten()), np.asarray(cells.value_lengths().fill_null(0), np.int64))
    return Ragged(cells.drop_null(), np.asarray(cells.is_valid(), np.int64))


class Column(NamedTuple):
    name: str
    cells: Any
    place: Callable[[int], Place]

    def refuse(self, rows: Any, why: str) -> None:
        if np.any(rows):
            row = int(np.argmax(np.asarray(rows, bool)))
            raise BadInput(f"{self.place(row)}: {self.name} is {self.cells[row].as_py()!r:.60}, which {why}")

    def words(self) -> Ragged:
        """As an Arrow array. Text is split at white space."""
        return _flattened(_split(self.cells) if is_text(self.cells) else self.cells)

    def items(self) -> Ragged:
        """As `words`, but text that spells a list is that list."""
        cells = self.cells
        if matches(cells, LIST_OF_WORDS).any():
            return _flattened(pa.array(map(_parsed, cells.fill_null("").to_pylist()), pa.list_(pa.string())))
        self.refuse(matches(cells, _WITH_GAP), "has a gap between its commas")
        if matches(cells, _LIST_OF_LISTS).mean() > 0.5:
            steps = _flattened(pc.split_pattern_regex(cells, r"\][\s,]*\["))
            self.refuse(matches(cells, r"[^\s\]]\s*$"), "is not a whole list, as other rows are")
            return steps._replace(values=_split(_unbracketed(steps.values)))
        if (listed := matches(cells, _PLAIN_LIST)).any():
            cells = pc.if_else(listed, _unbracketed(cells), cells)
        return self._replace(cells=cells).words()

    def numbers(self) -> Ragged:
        """As [steps] or [steps, channels], with NaN for what is missing."""
        items = self.items()
        flat, shape = items.values, [len(items.values)]
        if is_list(flat) and len(flat):
            flat, widths = _flattened(flat)
            self.refuse(items.per_row((widths != widths[0]) | (widths == 0)), "differs from the first in a step's size")
            shape.append(widths[0])
        self.refuse(pa.types.is_nested(flat.type), "is neither [steps] nor [steps, channels] of numbers")
        values = floats(flat)
        if is_text(flat) and np.isnan(values).any():
            is_word = ~matches(flat.fill_null(""), rf"^\s*{NUMBER}?\s*$").reshape(shape[0], -1).all(1)
            advice = "write decimals with a point, and lists whole, as [1, 2] or 1 2. For text, pass --read words"
            self.refuse(items.per_row(is_word), f"is not numbers: {advice}")
        return Ragged(values.reshape(shape), items.lengths)

    def has_point(self) -> Array:
        """Whether each row's numbers are written or stored as real ones, though they may be whole."""
        if is_text(self.cells):
            return matches(self.cells, r"\d\.")
        return np.full(len(self.cells), pa.types.is_floating(_flattened(self.cells).values.type))
