"""CSV and JSON as tables. DuckDB parses a copy that is unpacked and in UTF-8."""

import csv
import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any

import duckdb

from seqbench.core.errors import BadInput
from seqbench.data.importing.places import Place
from seqbench.data.importing.sources import Options
from seqbench.data.importing.tables import CSV_ADVICE, Table, block_rows, pieces

_LINE_BYTES = 2**24  # DuckDB takes up to 24 times this to parse a JSON array.
_TITLE_LINES = 20
_CSV_FAULT = re.compile(r"(?s)Error on Line: (?P<row>\d+).*\n(?P<cause>(Expected Number|Value with|Maximum)[^\n]*)")
_SHAPE = r"""regexp_extract(json_structure(cell), '^\[*(\{|"BOOL)?')"""
"""SQL for how deep a value's lists are, and whether they hold objects or truths."""


def parse_table(file: Path, form: str, options: Options, scratch: Path, wanted: Sequence[str]) -> Table:
    """`wanted` are the names by which a header can be told."""
    copy = scratch / "copy"
    with copy.open("w", encoding="utf-8", newline="") as text:
        text.writelines(pieces(file, options.encoding))
    if not any(piece.strip() for piece in pieces(copy, None)):
        return Table(file, [], iter)
    return _csv(file, copy, form, options, wanted) if form in ("csv", "tsv") else _json(file, copy, form)


@cache
def database() -> duckdb.DuckDBPyConnection:
    offline = dict.fromkeys(("autoinstall_known_extensions", "autoload_known_extensions"), False)
    return duckdb.connect(config={"threads": 1, **offline})


def _query(sql: str, file: Path, **values: Any) -> duckdb.DuckDBPyRelation:
    return database().cursor().sql(sql, params={"file": str(file), **values})


def _filled_lines(copy: Path) -> Iterator[int]:
    with copy.open(encoding="utf-8") as text:
        yield from (number for number, line in enumerate(text, 1) if line.strip())


def _json(file: Path, copy: Path, form: str) -> Table:
    """The types come from all rows. What looks like a date, or is a number here and a word there, stays text."""
    lines = partial(_filled_lines, copy) if form == "jsonl" else None
    layout = f"$file, maximum_object_size = {_LINE_BYTES}, format = '{'nd' if lines else 'auto'}'"
    rows = f"read_json_objects({layout}, ignore_errors = {bool(lines)}) WITH ORDINALITY rows(json, n)"
    counted = "SELECT count(*), count_if(json LIKE '{%'), min(n) FILTER (json IS NULL OR json NOT LIKE '{%')"
    ((count, objects, odd),) = _query(f"{counted} FROM {rows}", copy).fetchall()
    if odd and (objects or lines):
        raise BadInput(
            f'{Place(file, odd - 1, lines)} is not a JSON object, such as {{"inputs": [1, 2], "targets": 0}}'
        )
    layout += f", records = {bool(objects)}"
    every = "sample_size = -1, map_inference_threshold = -1, field_appearance_threshold = 0, ignore_errors = true"
    types = {name: kind for name, kind, *_ in _query(f"DESCRIBE FROM read_json({layout}, {every})", copy).fetchall()}

    def batches(used: list[str]) -> Any:
        for name in (name for name in used if types[name].startswith("JSON")):
            cells = f"(SELECT n, json -> $name AS cell FROM {rows}) WHERE json_type(cell) != 'NULL'"
            sql = f"SELECT min(n) FROM {cells} GROUP BY {_SHAPE} ORDER BY count(*), min(n) DESC"
            if len(firsts := _query(sql, copy, name=name if objects else "$").fetchall()) > 1:
                raise BadInput(f"{Place(file, firsts[0][0] - 1, lines)}: {name} has another type than in other rows")
        as_text = r"^(DATE|TIME|UUID|JSON)[\w ]*"
        columns = {name: re.sub(as_text, "VARCHAR", types[name]).replace("HUGEINT", "BIGINT") for name in used}
        found = _query(f"FROM read_json({layout}, columns = $columns)", copy, columns=columns)
        return found.to_arrow_reader(block_rows(count, copy.stat().st_size))

    return Table(file, list(types) if count else [], batches, lines)


def _header(file: Path, top: list[str], wanted: Sequence[str]) -> int | None:
    """The first line with a cell that is one of these names."""
    names = [re.escape(name).replace(r"\*", r"\w*") for name in wanted if re.search(r"[^\d*-]", name)]
    cell = rf'(?i)(^|[,;\t|]) *"?({"|".join(names)})"? *([,;\t|]|$)'
    found = next((number for number, line in enumerate(top, 1) if names and re.search(cell, line)), None)
    if found and found > 1:
        warnings.warn(f"{file}, line {found} is the header, and what is above it is passed over", stacklevel=2)
    return found


def _row_lines(copy: Path, skip: int, separator: str, quote: str, with_blank: bool) -> Iterator[int]:
    """The line on which each row begins. DuckDB only counts rows, and a cell may have several lines."""
    with copy.open(encoding="utf-8") as text, ExitStack() as restore:
        restore.callback(csv.field_size_limit, csv.field_size_limit(2**31 - 1))
        rows = csv.reader(
            islice(text, skip, None), delimiter=separator[-1], quotechar=quote or None, skipinitialspace=True
        )
        line = skip + 1
        for cells in rows:
            if cells or with_blank:
                yield line
            line = skip + 1 + rows.line_num


def _csv(file: Path, copy: Path, form: str, options: Options, wanted: Sequence[str]) -> Table:
    """DuckDB finds the separator in the header alone, and decides whether there is one if no line has a wanted name.

    Left to itself, it would take another separator or drop the lines above a faulty one, and say nothing.
    """
    with copy.open(encoding="utf-8") as text:
        top = list(islice(text, (options.header or 0) + _TITLE_LINES))
    header = _header(file, top, wanted) if options.header is None else options.header
    skip = header - 1 if header else 0
    quote = "" if options.no_quoting else '"'
    dialect = f"$file, quote = '{quote}', escape = '{quote}', comment = ''"
    dialect += f", max_line_size = {_LINE_BYTES}, buffer_size = {_LINE_BYTES}"

    end = skip + 1
    while quote and "".join(top[skip:end]).count(quote) % 2 and end < len(top):  # A name may have several lines.
        end += 1
    head = "".join(top[skip:end]) if header else ""
    copy.with_name("head").write_text(head, encoding="utf-8")
    separator = (options.separator or "").replace("\\t", "\t")
    if not separator and form == "tsv" and not re.search("[,;|]", head):
        separator = "\t"
    given = f", delim = {duckdb.ConstantExpression(separator)}" if separator else ""
    sql = f"SELECT Delimiter, HasHeader, len(Columns) FROM sniff_csv({dialect}, skip = 0, ignore_errors = true{given})"
    ((separator, seems_header, width),) = _query(sql, copy.with_name("head") if header else copy).fetchall()

    positions = [str(position + 1) for position in range(width)]
    call = f"read_csv({dialect}, skip = {skip}, auto_detect = false, header = false, delim = $sign, columns = $columns)"
    read = partial(_query, file=copy, sign=separator, columns=dict.fromkeys(positions, "VARCHAR"))
    lines = partial(_row_lines, copy, skip, separator, quote)
    try:
        ((count,),) = read(f"SELECT count(*) FROM {call}").fetchall()
    except duckdb.Error as error:
        if not (fault := _CSV_FAULT.search(str(error))):
            raise
        place = Place(file, int(fault["row"]) - skip - 1, partial(lines, True))
        advice = " Save longer rows as Parquet." if fault["cause"].startswith("Maximum") else CSV_ADVICE
        raise BadInput(f"{place}: {fault['cause']}{advice}") from None

    def batches(used: list[str]) -> Any:
        return read(f"FROM {call}").to_arrow_reader(block_rows(count, copy.stat().st_size))

    first = [(cell or "").strip() for row in read(f"FROM {call} LIMIT 1").fetchall() for cell in row]
    by_pandas = first in (["0", *positions[:-1]], ["", "0", *positions[:-2]])
    table = Table(file, first, batches, partial(lines, width == 1), separator=separator)
    if header is None and seems_header and not by_pandas:
        warnings.warn(f"{file}: the first row is taken for the header. If it is data, pass --header 0", stacklevel=2)
    has_header = (seems_header or by_pandas) if header is None else header
    return table if has_header else table._replace(names=positions, first_row=first)
