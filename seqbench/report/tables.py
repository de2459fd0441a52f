"""Tables for a terminal, Markdown, HTML, LaTeX and CSV. In each of them a user's text stays text."""

import csv
import html
import io
import re
import textwrap
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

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


def setting_text(value: Any) -> str | None:
    return None if value is None else f"{value:g}" if isinstance(value, float) else str(value)


def listed(words: Iterable[str]) -> str:
    """As in "a, b and c"."""
    *first, last = words
    return f"{', '.join(first)} and {last}" if first else last


def at_least(size: float | None, lower_bound: bool) -> Cell:
    """A size as a cell. A lower bound is never a bare number."""
    return None if size is None else f"at least {size:,.0f}" if lower_bound else round(size)


def markdown_text(value: Cell) -> str:
    return re.sub(r"([\\`*_\[\]<>|&~$])", r"\\\1", number(value))


class Latex(str):
    """Text of ours that is LaTeX already."""


_LATEX = str.maketrans(
    {sign: f"\\{sign}" for sign in "#$%&_{}"}
    | {sign: f"{{{sign}}}" for sign in "[(*`"}  # After a row's end, or another sign, these would be syntax.
    | {"\\": r"\textbackslash{}", "^": r"\textasciicircum{}", "~": r"\textasciitilde{}", "|": r"\textbar{}"}
    | {"<": r"\textless{}", ">": r"\textgreater{}"}
)


def latex_text(value: Cell) -> str:
    if value is None or isinstance(value, Latex):
        return value or "--"
    return re.sub("-(?=-)", "-{}", number(value).translate(_LATEX))


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[Cell]]

    @classmethod
    def of(cls, columns: Mapping[str, Sequence[Any]]) -> Self:
        return cls(list(columns), list(zip(*columns.values(), strict=True)))

    @classmethod
    def from_records(cls, records: Iterable[Mapping[str, Cell]]) -> Self:
        rows = list(records)
        return cls.of({key: [row.get(key) for row in rows] for key in dict.fromkeys(k for row in rows for k in row)})

    def records(self) -> list[dict[str, Cell]]:
        return [dict(zip(self.header, row, strict=True)) for row in self.rows]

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

    def html(self) -> str:
        sides = ["right" if right else "left" for right in self.numeric()]

        def line(row: Sequence[Cell], tag: str) -> str:
            cells = zip(row, sides, strict=True)
            return "".join(f'<{tag} style="text-align: {side}">{html.escape(number(c))}</{tag}>' for c, side in cells)

        lines = [*([line(self.header, "th")] if any(self.header) else []), *(line(row, "td") for row in self.rows)]
        # The classes keep a notebook from reading two dollar signs as mathematics.
        return f'<table class="tex2jax_ignore mathjax_ignore">{"".join(f"<tr>{each}</tr>" for each in lines)}</table>'

    def latex(self) -> str:
        """For booktabs."""
        head, *lines = (" & ".join(map(latex_text, row)) + r" \\" for row in (self.header, *self.rows))
        begin = rf"\begin{{tabular}}{{{''.join('r' if right else 'l' for right in self.numeric())}}}"
        return "\n".join([begin, r"\toprule", head, r"\midrule", *lines, r"\bottomrule", r"\end{tabular}"])

    def csv(self) -> str:
        """Numbers in full. A quote goes before any text that a spreadsheet would run as a formula."""
        out = io.StringIO()
        csv.writer(out, lineterminator="\n").writerows(
            [f"'{cell}" if isinstance(cell, str) and re.match(r"\s*[=+\-@]|[\t\r]", cell) else cell for cell in row]
            for row in (self.header, *self.rows)
        )
        return out.getvalue().removesuffix("\n")


class Section(NamedTuple):
    """A title, some text that is already laid out, and a table with its notes."""

    title: str
    table: Table
    notes: str = ""
    opening: str = ""

    def text(self) -> str:
        first = "\n\n" if self.opening else "\n"
        body = "\n\n".join(filter(None, [self.opening, self.table.text(), self.notes]))
        return f"{self.title}{first}{body}" if self.title else body

    def markdown(self) -> str:
        opening, notes = (textwrap.indent(text, "    ") for text in (self.opening, self.notes))
        return "\n\n".join(filter(None, [f"### {markdown_text(self.title)}", opening, self.table.markdown(), notes]))

    def html(self) -> str:
        opening, notes = (text and f"<pre>{html.escape(text)}</pre>" for text in (self.opening, self.notes))
        return f"<h2>{html.escape(self.title)}</h2>{opening}{self.table.html()}{notes}"
