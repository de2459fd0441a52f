"""What the columns hold, decided from all the rows. `encoding` then names any row that differs."""

from collections import Counter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from seqbench.data.importing.cells import NESTED, NUMBER, QUOTED, Column, is_list, is_text, matches
from seqbench.data.importing.columns import Source

_FEW_WORDS, _FEW_LABELS = 100, 10
_FORMS = {
    "rows": r"\S",
    "numeric": rf"^[\s\[(]*{NUMBER}([\s,\[\]()]+({NUMBER}|\.\.\.))*[\s\])]*$",
    "several": r"^\s*\[|\S[\s,]+\S",
    "quoted": QUOTED,
    "nested": NESTED,
    "real": rf"\.\d*[1-9]|e-|{NESTED}",
    "no token": rf"\.\d*[1-9]|-|{NESTED}",
    "pointed": r"\d\.",
}


def _typed(column: Column) -> dict[str, Any]:
    """The same forms, for cells that are not text."""
    flat, rows = column.items()
    if is_text(flat) and not matches(flat, f"^{NUMBER}$").all():
        return {"rows": rows, "quoted": rows}
    found, nested = column.numbers(), rows * is_list(flat)
    real = nested if nested.any() else found.per_row(found.values > np.floor(found.values))
    forms = {"rows": rows, "numeric": rows, "several": rows * is_list(column.cells), "nested": nested, "real": real}
    negative = 0 if nested.any() else found.per_row(found.values < 0)
    return forms | {"no token": real + negative, "pointed": rows * pa.types.is_floating(flat.type)}


class Tally(Counter[str]):
    """How many of a column's rows have each form."""

    def __init__(self) -> None:
        self.is_text, self.distinct = False, set[Any]()

    def add(self, column: Column, lengths: Any = ()) -> list[Any]:
        """Gives each cell's length in items and in bytes. `lengths` are the inputs', if these are the targets."""
        cells, self.is_text = column.cells, is_text(column.cells)
        column.refuse("struct<" in str(cells.type), "holds objects: decode them, or save one object for each row")
        forms = {form: matches(cells, pattern) for form, pattern in _FORMS.items()} if self.is_text else _typed(column)
        self.update({form: np.count_nonzero(rows) for form, rows in forms.items()})
        flat, sizes = column.items(brackets=self.most("numeric"))
        as_long = np.any([(sizes == length) & (sizes > 1) for length in lengths], 0)
        self.update({"items": sizes.sum(), "as long": as_long.sum()})
        if len(self.distinct) <= _FEW_WORDS and not is_list(cells) and not is_list(flat):
            self.distinct.update(flat.unique()[: _FEW_WORDS + 1].to_pylist())
        return [sizes, np.asarray(pc.binary_length(cells)) if self.is_text else 0]

    def most(self, form: str) -> bool:
        return 2 * self[form] > self["rows"]

    def some(self, form: str) -> bool:
        """Whether there are too many such rows to be slips."""
        return 10 * self[form] > self["rows"] or self[form] > max(1, self["rows"] / 100)

    def kind(self, source: Source) -> str:
        """Of inputs. Text is words only if it has very few different ones, as ListOps has."""
        if source.options.tokenizer or source.form == "text":
            return "bytes"
        if len(source.inputs) > 1:
            return "numbers"
        is_typed = source.form in ("arrow", "parquet", "npy", "npz")  # Then 1.0 is meant as a real number.
        if self.most("numeric") and (self.most("several") or not self.is_text):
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


def survey(source: Source) -> tuple[Tally, Tally]:
    inputs, targets = Tally(), Tally()
    for block in source.blocks() if source.form != "text" else ():
        lengths = inputs.add(block.inputs)
        if not source.is_next:
            sizes, _ = targets.add(block.targets, lengths)
            for (name, _, place), each in ((block.inputs, lengths[0]), (block.targets, sizes)):
                source.faults.add(f"{name} is empty: fill it in, or remove the row", each == 0, place)
    return inputs, targets
