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
from seqbench_generators.rng import Array

NUMBER = r"([-+]?(\d+\.?\d*|\.\d+)([eE][-+]?\d+)?|-?(inf|Infinity)|NA|nan|NaN|null|NULL|None)"
QUOTED, NESTED = r"""^\s*\[\s*['"]""", r"^\s*\[\s*\["


class Ragged(NamedTuple):
    values: Any
    """The steps of all rows, end to end."""
    lengths: Array

    @property
    def steps(self) -> Array:
        return np.asarray(np.arange(len(self.values)) - np.repeat(self.lengths.cumsum() - self.lengths, self.lengths))

    def per_row(self, flags: Any) -> Array:
        """How many steps of each row are flagged."""
        return np.diff(np.searchsorted(np.flatnonzero(flags), self.lengths.cumsum()), prepend=0)

    def where(self, keep: Array) -> "Ragged":
        return self if keep.all() else Ragged(self.values[keep], self.per_row(keep))

    def as_bytes(self) -> list[bytes]:
        data, ends = self.values.tobytes(), (self.lengths.cumsum() * self.values[:1].nbytes).tolist()
        return [data[start:end] for start, end in zip([0, *ends], ends, strict=False)]


def is_text(cells: Any) -> bool:
    return cells.type in (pa.string(), pa.large_string())


def is_list(cells: Any) -> bool:
    return hasattr(cells, "value_lengths")


def matches(cells: Any, pattern: str) -> Array:
    found = pc.match_substring_regex(cells, pattern).fill_null(False) if is_text(cells) else False
    return np.broadcast_to(found, len(cells))


def _listed(cell: str) -> Any:
    """The list in a cell such as ['a', 'b'] or [[1, 2]], as JSON, pandas or NumPy, which has no commas, writes it."""
    for parse in (json.loads, lambda text: ast.literal_eval(re.sub(r"""(?<=['"])\s+(?=['"])""", ", ", text.strip()))):
        with suppress(ValueError, SyntaxError, RecursionError, TypeError, AttributeError):
            return list(parse(cell))
    return None


class Column(NamedTuple):
    name: str
    cells: Any
    place: Callable[[int], str]

    def refuse(self, rows: Any, why: str) -> None:
        if np.any(rows):
            row = int(np.argmax(np.asarray(rows, bool)))
            raise BadInput(f"{self.place(row)}: {self.name} is {self.cells[row].as_py()!r:.60}, which {why}")

    def items(self, brackets: bool = True) -> Ragged:
        """As an Arrow array. Text is split at white space and, with `brackets`, at the commas of [1, 2]."""
        cells = self.cells
        if 2 * matches(cells, f"{QUOTED}|{NESTED}" if brackets else QUOTED).sum() > len(cells):
            cells = pa.array(map(_listed, cells.to_pylist()))
            self.refuse(np.asarray(cells.is_null()) & matches(self.cells, r"\S"), "is not a list, as other rows are")
        elif is_text(cells):
            if brackets and (listed := matches(cells, r"(?s)^\s*\[.*\]\s*$")).any():
                cells = pc.if_else(listed, pc.utf8_trim(pc.replace_substring(cells, ",", " "), "[] \n"), cells)
            cells = pc.utf8_trim_whitespace(cells)
            cells = pc.utf8_split_whitespace(pc.if_else(pc.equal(cells, ""), None, cells))
        if not is_list(cells):
            return Ragged(cells.drop_null(), np.asarray(cells.is_valid(), np.int64))
        return Ragged(cells.flatten(), np.asarray(cells.value_lengths().fill_null(0), np.int64))

    def numbers(self) -> Ragged:
        """As [steps] or [steps, channels], with NaN for what is missing."""
        flat, width = (found := self.items()).values, []
        if is_list(flat) and len(flat):
            widths = np.asarray(flat.value_lengths().fill_null(0))
            self.refuse(found.per_row((widths != widths[0]) | (widths == 0)), "differs from the first in a step's size")
            flat, width = flat.flatten(), [widths[0]]
        if is_text(flat):
            with suppress(pa.ArrowInvalid):
                flat = flat.cast("float64")
        if is_text(flat):
            flat = pc.utf8_trim_whitespace(flat.fill_null(""))
            advice = "write decimals with a point, and lists whole, as [1, 2] or 1 2. For text, pass --read words"
            self.refuse(
                found.per_row(~matches(flat, f"^{NUMBER}?$").reshape(len(found.values), -1).all(1)),
                f"is not numbers: {advice}",
            )
            flat = pc.if_else(matches(flat, r"\d"), flat, None)
        self.refuse(pa.types.is_nested(flat.type), "is neither [steps] nor [steps, channels] of numbers")
        values = np.asarray(flat if flat.type == pa.float32() else flat.cast("float64", safe=False))
        return Ragged(values.reshape(-1, *width), found.lengths)
