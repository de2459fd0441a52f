"""A file as blocks of Arrow columns. DuckDB reads CSV and JSON, pyarrow Arrow and Parquet, and NumPy its own."""

import bz2
import errno
import gzip
import lzma
import re
import tempfile
import warnings
import zipfile
import zlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import cache, partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from seqbench.core.errors import BadInput
from seqbench.data.importing.sources import Options

_BLOCK_BYTES, _BLOCK_ROWS, _TEXT_BYTES, _LINE_BYTES, _TITLE_LINES = 2**22, 2**13, 2**20, 2**25, 20
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BROKEN = (OSError, EOFError, ValueError, LookupError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, duckdb.Error)
_DUCKDB_EXTRAS = (
    r'(?s)^[\w ]+ Error: |Original Line:.*?\n(?=[A-Z])| (in )?file "[^"]*"|\n\s*(Possible|LINE|Try|The s).*'
)


class Table(NamedTuple):
    file: Path
    names: list[str]
    blocks: Callable[[list[str]], Any]
    """Arrow batches of these columns. Those of a CSV file have all its columns and lines, even the header."""
    lines: Callable[[], Iterator[int]] | None = None
    """The numbers of the lines that are not blank."""
    is_document: bool = False
    """Whether its rows are pieces of one text."""
    separator: str = ""
    first_row: list[str] | None = None
    """Of a table that has no header."""

    def place(self, numbers: Any, row: int) -> str:
        line = self.lines and next(islice(self.lines(), numbers[row], None))
        return f"{self.file}, line {line:,}" if line else f"{self.file}, row {numbers[row] + 1:,}"


@contextmanager
def explaining(file: Path, form: str) -> Iterator[None]:
    try:
        yield
    except BadInput:
        raise
    except UnicodeError as error:
        advice = "save it as UTF-8, or pass --encoding, such as cp1252, utf-16 or utf-16-le for a file from Windows"
        raise BadInput(f"{file} is text in another encoding ({error}): {advice}") from None
    except (*_BROKEN, pa.ArrowException) as error:
        said = " ".join(re.sub(_DUCKDB_EXTRAS, "", str(error)).split())[:300]
        said += ": set TMPDIR to a larger disk" * (getattr(error, "errno", None) == errno.ENOSPC)
        if isinstance(error, duckdb.Error) and form.endswith("sv"):
            said += "\nMend the line's quotes and separators, or try --no-quoting, --separator or --header."
        raise BadInput(f"cannot read {file} as {form}: {said}") from None


def open_table(file: Path, form: str, options: Options, scratch: str, inputs: Sequence[str]) -> Table:
    """`inputs` are the names that the inputs' column may have."""
    if form == "text":
        return Table(
            file, ["text"], lambda _: (pa.record_batch([[t]], ["text"]) for t in _text(file, options)), None, True
        )
    if form == "parquet":
        source = partial(pq.ParquetFile, file, buffer_size=2**20, pre_buffer=False)
        schema, rows = source().schema_arrow, _block_rows(source().metadata.num_rows, 2 * file.stat().st_size)
        index = (schema.pandas_metadata or {}).get("index_columns", ())
        return Table(
            file, [n for n in schema.names if n not in index], lambda used: source().iter_batches(rows, None, used)
        )
    if form == "arrow":
        return Table(file, next((block.schema.names for block in _arrow(file)), []), lambda _: _arrow(file))
    if form == "npy":
        is_document = np.lib.format.open_memmap(file, "r").ndim == 1
        name = "tokens" if is_document else "inputs"
        return Table(file, [name], partial(_numpy, {name: str(file)}, is_document), None, is_document)
    folder = Path(tempfile.mkdtemp(dir=scratch))
    if form == "npz":
        with zipfile.ZipFile(file) as archive:
            arrays = {Path(name).stem: archive.extract(name, folder) for name in archive.namelist()}
        return Table(file, list(arrays), partial(_numpy, arrays, False))
    with (copy := folder / "copy").open("w", encoding="utf-8", newline="") as plain:
        plain.writelines(_text(file, options))
    if not copy.stat().st_size:
        return Table(file, [], iter)
    return _csv(file, copy, form, options, inputs) if form.endswith("sv") else _json(file, copy, form)


def _block_rows(rows: int, size: int) -> int:
    return max(1, min(_BLOCK_ROWS, rows * _BLOCK_BYTES // (size + 1)))


def _text(file: Path, options: Options) -> Iterator[str]:
    """Whole lines that end in LF, about a megabyte at a time."""
    with _OPENERS.get(file.suffix.lower(), open)(file, "rt", encoding=options.encoding or "utf-8") as text:
        while piece := text.read(_TEXT_BYTES) + text.readline(_TEXT_BYTES):
            if "\0" in piece:
                raise UnicodeError("it has NUL characters, as UTF-16 has")
            yield piece.removeprefix("\ufeff")


def _arrow(file: Path) -> Iterator[Any]:
    with file.open("rb") as stream:
        stream.seek(8 if stream.read(6) == b"ARROW1" else 0)  # A Feather file is a stream behind this mark.
        for batch in pa.ipc.open_stream(stream):
            rows = _block_rows(len(batch), batch.nbytes)
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _numpy(files: dict[str, str], is_document: bool, used: list[str]) -> Iterator[Any]:
    def mapped() -> list[Any]:
        return [np.atleast_1d(np.lib.format.open_memmap(files[name], "r")) for name in used]

    def column(array: Any) -> Any:
        if array.ndim == 1:
            return pa.array(array.astype(array.dtype.newbyteorder("=")))
        return pa.FixedSizeListArray.from_arrays(column(array.reshape(-1, *array.shape[2:])), array.shape[1])

    count = max(map(len, mapped()))
    rows = _TEXT_BYTES if is_document else _block_rows(count, 4 * mapped()[0].size)
    for start in range(0, count, rows):
        parts = [array[start : start + rows] for array in mapped()]
        yield pa.record_batch([column(part[None] if is_document else part) for part in parts], used)


@cache
def database() -> duckdb.DuckDBPyConnection:
    offline = dict.fromkeys(("autoinstall_known_extensions", "autoload_known_extensions"), False)
    return duckdb.connect(config={"threads": 1, **offline})


def _fetch(sql: str, copy: Path, *values: Any) -> list[Any]:
    return database().sql(sql, params=[str(copy), *values]).fetchall()


def _batches(call: str, count: int, copy: Path, *values: Any) -> Any:
    rows = _block_rows(count, copy.stat().st_size)
    return database().cursor().sql(f"FROM {call}", params=[str(copy), *values]).to_arrow_reader(rows)


def _lines(copy: Path, counts: Callable[[str], Any], skip: int = 0) -> Iterator[int]:
    with copy.open(encoding="utf-8") as text:
        yield from (number for number, line in enumerate(text, 1) if number > skip and counts(line))


def _json(file: Path, copy: Path, form: str) -> Table:
    """The types come from all rows. What looks like a date, or has several types, stays text."""
    table = Table(file, [], iter, partial(_lines, copy, str.strip) if form == "jsonl" else None)
    layout = f"?, maximum_object_size = {_LINE_BYTES}, format = {'nd' if table.lines else 'auto'!r}"
    rows = f"read_json_objects({layout}, ignore_errors = {bool(table.lines)}) WITH ORDINALITY rows(json, n)"
    ((count, bad),) = _fetch(f"SELECT count(*), min(n) FILTER (json IS NULL OR json NOT LIKE '{{%') FROM {rows}", copy)
    if bad:
        raise BadInput(f'{table.place([bad - 1], 0)} is not a JSON object, such as {{"inputs": [1, 2], "targets": 0}}')
    every = "sample_size = -1, map_inference_threshold = -1, field_appearance_threshold = 0"
    found = _fetch(f"DESCRIBE FROM read_json({layout}, records = true, {every})", copy) if count else []
    types = {name: re.sub(r"^(DATE|TIME|UUID|JSON)[\w ]*", "VARCHAR", kind) for name, kind, *_ in found}
    read = partial(_batches, f"read_json({layout}, columns = ?)", count, copy)
    return table._replace(names=[*types], blocks=lambda used: read({n: types[n].replace("HUGE", "BIG") for n in used}))


def _csv(file: Path, copy: Path, form: str, options: Options, inputs: Sequence[str]) -> Table:
    """The header is the line that names the inputs. DuckDB finds its separator, and decides if no line does.

    Left to itself, DuckDB would take another separator or drop the lines above a faulty one, and say nothing.
    """
    wanted = "|".join(re.escape(name).replace(r"\*", r"\w*") for name in inputs if re.search(r"[^\d*-]", name))
    with copy.open(encoding="utf-8") as text:
        top = list(islice(text, options.header or _TITLE_LINES))
    cell = rf'(?i)(^|[,;\t|]) *"?({wanted or "(?!)"})"? *([,;\t|]|$)'
    named = (number for number, line in enumerate(top, 1) if re.search(cell, line))
    header = next(named, None) if options.header is None else options.header
    skip, quote = max(0, (header or 0) - 1), "" if options.no_quoting else '"'
    if skip and not options.header:
        warnings.warn(f"{file}, line {header} is the header, and what is above it is passed over", stacklevel=2)
    (head := copy.with_name("head")).write_text("".join(top[:header]), encoding="utf-8")
    dialect = f"?, quote = '{quote}', escape = '{quote}', comment = '', skip = {skip}"
    dialect += f", max_line_size = {_LINE_BYTES}, buffer_size = {_LINE_BYTES}"
    given = [options.separator.replace("\\t", "\t")] if options.separator else ["\t"] * (form == "tsv" and not header)
    call = f"sniff_csv({dialect}, ignore_errors = true{', delim = ?' * len(given)})"
    sniffed = _fetch(f"SELECT Delimiter, HasHeader, len(Columns) FROM {call}", head if header else copy, *given)
    separator, guess, width = sniffed[0]

    places = [str(place + 1) for place in range(width)]
    call = f"read_csv({dialect}, auto_detect = false, header = false, delim = ?, columns = ?)"
    values = copy, separator, dict.fromkeys(places, "VARCHAR")
    ((count,),) = _fetch(f"SELECT count(*) FROM {call}", *values)
    first = [(cell or "").strip() for row in _fetch(f"FROM {call} LIMIT 1", *values) for cell in row]
    lines = partial(_lines, copy, lambda line: width == 1 or line != "\n", skip)
    by_pandas = first in (["0", *places[:-1]], ["", "0", *places[:-2]])
    table = Table(file, first, lambda _: _batches(call, count, *values), lines, separator=separator)
    has_header = guess or by_pandas if header is None else header
    return table if has_header or not first else table._replace(names=places, first_row=first)
