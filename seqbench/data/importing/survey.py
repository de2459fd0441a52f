"""What the columns hold, decided from all the rows. `encoding` then names any row that differs."""

from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqbench.data.importing.blocks import Source
from seqbench.data.importing.cells import LIST_OF_WORDS, NUMBER, Column, floats, is_list, is_text, matches
from seqbench_generators.rng import Array

_FEW_WORDS = 100
_FEW_LABELS = 10
_BETWEEN = r"([\s,;\[\]()]|\.\.\.|(np\.\w+|array|tensor|c)\()"
_MEANT_AS_NUMBERS = rf"^{_BETWEEN}*{NUMBER}({_BETWEEN}+{NUMBER})*{_BETWEEN}*$"
"""This takes in forms that cannot be read, such as c(1, 2), so that they are refused and not taken for text."""
_SEVERAL = r"^\s*\[|\S[\s,;]+\S"


class Tally(Counter[str]):
    """How many of a column's rows have each form."""

    def __init__(self) -> None:
        self.distinct: set[Any] = set()

    def count(self, form: str, rows: Any) -> None:
        self[form] += int(np.count_nonzero(rows))

    def most(self, form: str) -> bool:
        return 2 * self[form] > self["rows"]

    def some(self, form: str) -> bool:
        """Whether there are too many such rows to be slips."""
        return 10 * self[form] > self["rows"] or self[form] > max(1, self["rows"] / 100)

    def add(self, column: Column, padding: float | None = None) -> Array:
        """Gives the number of items in each cell."""
        cells = column.cells
        has_objects = "struct<" in str(cells.type) or "map<" in str(cells.type)
        column.refuse(has_objects, "holds objects: decode them, or save one object for each row")
        if is_text(cells):
            numeric, quoted = matches(cells, _MEANT_AS_NUMBERS), matches(cells, LIST_OF_WORDS)
            items = column.items() if quoted.any() or numeric.mean() > 0.5 else column.words()
            self.count("several", matches(cells, _SEVERAL))
        else:
            items = column.items()
            is_word = is_text(items.values) and ~matches(items.values.fill_null("0"), f"^{NUMBER}$")
            quoted = items.per_row(is_word) > 0
            numeric = (items.lengths > 0) & ~quoted
            self.count("several" if is_list(cells) else "stored number", items.lengths)
        self.count("rows", items.lengths)
        self.count("numeric", numeric)
        self.count("quoted", quoted)
        self["items"] += int(items.lengths.sum())
        if is_list(items.values):
            for form in ("nested", "real", "no token"):
                self.count(form, items.lengths)
            return items.lengths
        if numeric.mean() > 0.5:
            values = floats(items.values)
            is_fraction = values > np.floor(values)
            self.count("real", items.per_row(is_fraction))
            self.count("no token", items.per_row((is_fraction | (values < 0)) & (values != (padding or 0))))
            self.count("pointed", column.has_point())
        if len(self.distinct) <= _FEW_WORDS and not is_list(cells):
            self.distinct.update(items.values.unique()[: _FEW_WORDS + 1].to_pylist())
        return items.lengths

    def kind(self, source: Source) -> str:
        """Of inputs. Text is words only if it has very few different ones, as ListOps has."""
        if source.options.drop:
            return "words"
        if source.options.tokenizer or source.form == "text":
            return "bytes"
        if len(source.columns.inputs) > 1:
            return "numbers"
        if self.most("numeric") and (self.most("several") or self.most("stored number")):
            is_typed = source.form in ("arrow", "parquet", "npy", "npz")  # Then 1.0 is meant as a real number.
            return "numbers" if self.some("no token") or (is_typed and self["pointed"]) else "tokens"
        few = len(self.distinct) <= _FEW_WORDS and self["items"] >= max(5 * len(self.distinct), 2 * self["rows"])
        return "words" if self.most("quoted") or (few and not source.is_next) else "bytes"

    def goal(self) -> str:
        """Of targets. 1.0 and 2.0 are labels if there are few different ones."""
        few = 0 < len(self.distinct) <= min(_FEW_LABELS, self["rows"] / 2) and not self.most("several")
        if self.most("numeric") and (self.some("real") or (self.some("pointed") and not few)):
            return "step-numbers" if self.most("as long") or self.most("nested") else "row-numbers"
        listed = self.most("numeric") or self.most("quoted")
        return "step-labels" if self.most("as long") or (listed and self["items"] > 1.5 * self["rows"]) else "row-label"


def _lengths(column: Column, items: Array, drop: Sequence[str] | None) -> list[Array]:
    """The numbers of steps that each row may come to have."""
    if not is_text(column.cells):
        return [items]
    if not drop:
        return [items, np.asarray(pc.binary_length(column.cells))]
    words = column.words()
    return [items, words.lengths - words.per_row(pc.is_in(words.values, pa.array(drop)))]


def survey(source: Source, padding: float | None) -> tuple[Tally, Tally]:
    inputs, targets = Tally(), Tally()
    if source.form == "text":
        return inputs, targets
    for block in source.blocks():
        steps = inputs.add(block.inputs, padding)
        if source.is_next:
            continue
        sizes = targets.add(block.targets)
        targets.count("as long", (sizes > 1) & np.any(sizes == _lengths(block.inputs, steps, source.options.drop), 0))
        for column, lengths in ((block.inputs, steps), (block.targets, sizes)):
            source.faults.add(f"{column.name} is empty: fill it in, or remove the row", lengths == 0, column.place)
    return inputs, targets
