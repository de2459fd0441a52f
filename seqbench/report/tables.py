"""Tables for a terminal, Markdown and CSV. In each of them a user's text stays text."""

import csv
import io
import re
from collections.abc import Sequence
from typing import NamedTuple

from rich.cells import cell_len

Cell = str | int | float | None


def number(value: Cell) -> str:
    """Short, and with a dash for what is undefined."""
    if value is None:
        return "-"
    if isinstance(value, str):
        return re.sub(r"[\x00-\x1f\x7f-\x9f]", " ", value)  # No line breaks and no terminal escapes.
    if isinstance(value, int) or abs(value) >= 1000:
        return f"{value:,.0f}"
    return f"{value:.1f}" if abs(value) >= 10 else f"{value:.3f}".replace("-0.000", "0.000")


def markdown_text(value: Cell) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", number(value))


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    def numeric(self) -> list[bool]:
        return [not any(isinstance(row[i], str) for row in self.rows) for i in range(len(self.header))]

    def text(self) -> str:
        """Aligned columns. A header of empty strings is left out."""
        lines = [[number(cell) for cell in row] for row in (self.header, *self.rows) if any(c != "" for c in row)]
        widths = [max(map(cell_len, column)) for column in zip(*lines, strict=True)]

        def padded(cell: str, width: int, right: bool) -> str:
            space = " " * (width - cell_len(cell))
            return space + cell if right else cell + space

        numeric = self.numeric()
        return "\n".join("  ".join(map(padded, line, widths, numeric)).rstrip() for line in lines)

    def markdown(self) -> str:
        def line(row: Sequence[Cell]) -> str:
            return "| " + " | ".join(map(markdown_text, row)) + " |"

        rule = "|" + "|".join("--:" if right else "---" for right in self.numeric()) + "|"
        return "\n".join([line(self.header), rule, *map(line, self.rows)])

    def csv(self) -> str:
        """Numbers in full. A quote goes before any text that a spreadsheet would run as a formula."""
        out = io.StringIO()
        csv.writer(out, lineterminator="\n").writerows(
            [f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell for cell in row]
            for row in (self.header, *self.rows)
        )
        return out.getvalue().removesuffix("\n")
