"""A file as batches of Arrow columns. This reads the formats that need no parser."""

import bz2
import errno
import gzip
import lzma
import re
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import duckdb
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from numpy.lib.format import open_memmap

from seqbench.core.errors import BadInput
from seqbench.data.importing.cells import from_numpy
from seqbench.data.importing.places import Lines, Place
from seqbench_generators.rng import Array

CSV_ADVICE = "\nMend the line's quotes and separators, or try --no-quoting, --separator or --header."
_BLOCK_BYTES = 2**22
_BLOCK_ROWS = 2**13
_TEXT_BYTES = 2**20
_OPENERS: dict[str, Any] = {".gz": gzip.open, ".bz2": bz2.open, ".xz": lzma.open}
_BROKEN = (OSError, EOFError, ValueError, LookupError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, duckdb.Error)
_DUCKDB_EXTRAS = r'^[\w ]+ Error: | (in )?file "[^"]*"'  # The file that it names is our copy.


class Table(NamedTuple):
    file: Path
    names: list[str]
    batches: Callable[[list[str]], Iterable[Any]]
    """Of these columns. Those of a CSV file have all its columns and rows, even the header."""
    lines: Lines | None = None
    is_document: bool = False
    """Whether its rows are pieces of one text."""
    pandas_index: Sequence[str] = ()
    separator: str = ""
    first_row: list[str] | None = None
    """Of a CSV file that has no header."""

    def place(self, rows: Array, row: int) -> Place:
        return Place(self.file, None if self.is_document else int(rows[row]), self.lines)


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
        cause = re.sub(_DUCKDB_EXTRAS, "", str(error).partition("\n")[0])
        advice = ": set TMPDIR to a larger disk" if getattr(error, "errno", None) == errno.ENOSPC else ""
        if isinstance(error, duckdb.Error) and form in ("csv", "tsv"):
            advice = CSV_ADVICE
        raise BadInput(f"cannot read {file} as {form}: {cause:.300}{advice}") from None


def open_table(file: Path, form: str, encoding: str | None, scratch: Path) -> Table:
    if form == "text":
        return Table(file, ["text"], partial(_text, file, encoding), is_document=True)
    if form == "npz":
        with zipfile.ZipFile(file) as archive:
            arrays = {Path(name).stem: Path(archive.extract(name, scratch)) for name in archive.namelist()}
        return Table(file, list(arrays), partial(_numpy, arrays, False))
    if form == "npy":
        array = open_memmap(file, "r")
        is_stream = array.ndim == 1 and array.dtype.kind not in "US"
        name = "tokens" if is_stream else "inputs"
        return Table(file, [name], partial(_numpy, {name: file}, is_stream), is_document=is_stream)
    batches = partial(_parquet if form == "parquet" else _arrow, file)
    schema = next((batch.schema for batch in batches(None)), pa.schema([]))
    return Table(file, schema.names, batches, pandas_index=(schema.pandas_metadata or {}).get("index_columns", ()))


def block_rows(rows: int, size: int) -> int:
    return max(1, min(_BLOCK_ROWS, rows * _BLOCK_BYTES // (size + 1)))


def pieces(file: Path, encoding: str | None) -> Iterator[str]:
    """About a megabyte of text at a time. A piece ends with a line or, in a very long line, with a word."""
    with _OPENERS.get(file.suffix.lower(), open)(file, "rt", encoding=encoding or "utf-8") as text:
        rest = text.read(1).removeprefix("\ufeff")
        while piece := rest + text.read(_TEXT_BYTES - len(rest)) + text.readline(_TEXT_BYTES):
            if "\0" in piece:
                raise UnicodeError("it has NUL characters, as UTF-16 has")
            is_cut = len(piece) == 2 * _TEXT_BYTES and not piece.endswith("\n")
            space = piece.rfind(" ", _TEXT_BYTES)
            end = space if is_cut and space > 0 else len(piece)
            yield piece[:end]
            rest = piece[end:]


def _text(file: Path, encoding: str | None, used: list[str]) -> Iterator[Any]:
    return (pa.record_batch([[piece]], used) for piece in pieces(file, encoding))


def _parquet(file: Path, used: list[str] | None) -> Iterator[Any]:
    with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as source:
        rows = block_rows(source.metadata.num_rows, 2 * file.stat().st_size)
        yield from source.iter_batches(rows, columns=used)


def _arrow(file: Path, used: list[str] | None) -> Iterator[Any]:
    with file.open("rb") as stream:
        stream.seek(8 if stream.read(6) == b"ARROW1" else 0)  # A Feather file is a stream behind this mark.
        for batch in pa.ipc.open_stream(stream):
            rows = block_rows(len(batch), batch.get_total_buffer_size())
            yield from (batch.slice(start, rows) for start in range(0, len(batch), rows))


def _numpy(files: dict[str, Path], is_stream: bool, used: list[str]) -> Iterator[Any]:
    def mapped() -> list[Array]:
        return [np.atleast_1d(open_memmap(files[name], "r")) for name in used]

    count = max(map(len, mapped()))
    rows = _TEXT_BYTES if is_stream else block_rows(count, 4 * mapped()[0].size)
    for start in range(0, count, rows):
        parts = [array[start : start + rows] for array in mapped()]  # A map that stayed open would keep its pages.
        yield pa.record_batch([from_numpy(part[None] if is_stream else part) for part in parts], used)
