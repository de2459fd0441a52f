"""A source's files, and their records, each with its place. The `datasets` library reads all but Parquet."""

import csv
import glob
import json
import logging
import re
import tempfile
import warnings
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any, NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq

from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.data.manifest import MANIFEST, UNFINISHED
from seqbench_generators.task import SPLITS

FORMATS = {
    "arrow": (".arrow", ".feather"),
    "parquet": (".parquet", ".pq"),
    "jsonl": (".jsonl", ".ndjson"),
    "csv": (".csv",),
    "tsv": (".tsv", ".tab"),
    "text": (".txt",),
    "json": (".json",),
}
"""A folder is read as the first of these that it has."""

_PACKED = (".gz", ".bz2", ".xz")
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
_ROWS, _TEXT_BYTES = 128, 2**20


class Source(NamedTuple):
    format: str
    files: dict[str, list[Path]]
    """By split. A source that has no splits is all `train`."""


def _format_of(path: Path) -> str | None:
    suffix = (path.with_suffix("") if path.suffix.lower() in _PACKED else path).suffix.lower()
    return next((name for name, suffixes in FORMATS.items() if suffix in suffixes), None)


def _split_of(path: Path) -> str | None:
    """From a folder of that name, or else a word of the file's name or of a folder's, as in basic_val.tsv."""
    names = [name.lower() for name in path.parts]
    for name in (*(name for name in names[:-1] if name in _SPLITS), *reversed(names)):
        if len(found := {_SPLITS[word] for word in re.findall("[a-z]+", name) if word in _SPLITS}) == 1:
            return found.pop()
    return None


def _is_hidden_or_ours(path: Path) -> bool:
    """`datasets` keeps its indexes, and the results of `map`, beside a saved dataset's rows."""
    hidden = any(part.startswith((".", "~$")) for part in path.parts)
    return hidden or any(map(path.match, ("cache-*.arrow", "dataset_*.json", "state.json")))


def find_files(source: Path, form: str | None, out: Path, one_split: bool) -> Source:
    form = form and choose(form, FORMATS, "format")
    if not source.exists():
        raise BadInput(f"there is no file or folder {source}. For a dataset on the Hub, name its `hf download` folder")
    if source.is_dir():
        return _in_folder(source, form, out, one_split)
    if source.suffix.lower() in (".xlsx", ".xls", ".ods"):
        raise BadInput(f"{source} is a workbook: save its sheet as CSV")
    if not (form := form or _format_of(source)):
        raise BadInput(f"the name of {source} does not tell its format: pass --format with one of {', '.join(FORMATS)}")
    return Source(form, {"train": [source]})


def _in_folder(folder: Path, form: str | None, out: Path, one_split: bool) -> Source:
    if (folder / "train").is_dir() and any((folder / name).exists() for name in (MANIFEST, UNFINISHED)):
        raise BadInput(f"{folder} is one of seqbench's own folders, which needs no import: use --data {folder}")
    if out.resolve().is_relative_to(folder.resolve()):
        raise BadInput(f"--out {out} is inside {folder}, where it would be read as part of the source: choose another")
    every = sorted(p.relative_to(folder) for p in folder.rglob("*") if p.is_file())
    every = [path for path in every if not _is_hidden_or_ours(path)]
    present = {_format_of(path) for path in every}
    chosen = form or next((name for name in FORMATS if name in present), None)
    files = [path for path in every if _format_of(path) == chosen] if chosen in present else every
    if not chosen or not files:
        raise BadInput(f"{folder} has no file of a known format. To read every file as plain text, pass --format text")

    named = {path: None if one_split else _split_of(path) for path in files}
    if "train" not in named.values():
        lone = len(set(named.values())) == 1
        named = {path: "train" if lone else split or "train" for path, split in named.items()}
    splits = {
        split: [folder / path for path in files if named[path] == split] for split in SPLITS if split in named.values()
    }
    if "train" not in splits:
        raise BadInput(
            f"{folder} has validation and test files, and none to train on: rename them, or pass --one-split"
        )
    read = {path for paths in splits.values() for path in paths}
    rest = [p for p in every if folder / p not in read and (form or _format_of(p))]
    if rest:
        why = f"they are not {chosen} files, or name no split, which --one-split ignores"
        warnings.warn(f"{len(rest):,} files in {folder} are left out, such as {rest[0]}: {why}", stacklevel=2)
    return Source(chosen, splits)


class Record(NamedTuple):
    place: str
    values: list[Any]
    """Of the columns that were asked for."""
    continues: bool = False
    """Whether it is more of the same document: a text file comes in pieces."""


class Reader:
    def __init__(self, form: str, encoding: str, quoting: bool, cache: str) -> None:
        self.form, self.encoding, self.quoting, self.cache = form, encoding, quoting, cache
        self.empty_rows = 0
        self.joined: str | None = None
        """The first place where a cell looks like several rows between two stray quotes."""

    def columns(self, file: Path) -> list[str]:
        with self._explaining_errors(file):
            if self.form in ("csv", "tsv"):
                return self._header(file)[0]
            if self.form == "jsonl":
                return next((list(row) for _, row in self._objects(file)), [])
            return ["text"] if self.form == "text" else next((t.column_names for t in self._tables(file)), [])

    def records(self, file: Path, columns: Sequence[str]) -> Iterator[Record]:
        with self._explaining_errors(file):
            if self.form == "text":
                for piece, lines in enumerate(self._lines(file)):
                    yield Record(str(file), ["".join(lines)], continues=piece > 0)
            elif self.form == "jsonl":
                for line, row in self._objects(file):
                    yield Record(f"{file}, line {line:,}", [row.get(name) for name in columns])
            else:
                yield from (self._cells if self.form in ("csv", "tsv") else self._rows)(file, columns)

    @contextmanager
    def _explaining_errors(self, file: Path) -> Iterator[None]:
        try:
            yield
        except BadInput:
            raise
        except UnicodeError as error:
            advice = "save it as UTF-8, or pass --encoding, such as cp1252 or utf-16 for a file from Windows"
            raise BadInput(f"{file} is not {self.encoding.removesuffix('-sig')} text ({error}): {advice}") from None
        except (OSError, EOFError, ValueError, TypeError, csv.Error, pa.ArrowException) as error:
            raise BadInput(f"cannot read {file} as {self.form}: {error}") from None

    def _load(self, builder: str, file: Path, rows: int, **options: Any) -> Iterator[Any]:
        import datasets

        files = glob.escape(str(file.absolute()))
        found = datasets.load_dataset(
            builder, data_files=files, split="train", streaming=True, cache_dir=self.cache, **options
        )
        yield from found.with_format("arrow").iter(rows)

    def _lines(self, file: Path) -> Iterator[list[str]]:
        """In pieces of about a megabyte."""
        piece, size = [], 0
        for table in self._load("text", file, _ROWS, keep_linebreaks=True, encoding=self.encoding, chunksize=2**16):
            piece += table["text"].to_pylist()
            if (size := size + table.nbytes) >= _TEXT_BYTES:
                yield piece
                piece, size = [], 0
        if piece:
            yield piece

    def _filled_lines(self, file: Path) -> Iterator[tuple[int, str]]:
        lines = enumerate((line for piece in self._lines(file) for line in piece), 1)
        return ((number, line) for number, line in lines if line.strip())

    def _objects(self, file: Path) -> Iterator[tuple[int, dict[str, Any]]]:
        """The library's JSON reader cannot say which line is at fault, and then reads the whole file at once."""
        for number, line in self._filled_lines(file):
            try:
                row = json.loads(line)
            except (json.JSONDecodeError, RecursionError) as error:
                raise BadInput(f"{file}, line {number:,} is not JSON: {getattr(error, 'msg', error)}") from None
            if not isinstance(row, dict):
                raise BadInput(f'{file}, line {number:,} must be an object, such as {{"inputs": [1, 2], "targets": 0}}')
            yield number, row

    def _tables(self, file: Path) -> Iterator[Any]:
        if self.form == "parquet":  # Through `datasets`, a row group is read whole, and may be the whole file.
            with pq.ParquetFile(file, buffer_size=2**20, pre_buffer=False) as source:
                yield from (pa.table(batch) for batch in source.iter_batches(_ROWS))
        else:
            yield from self._load(self.form, file, _ROWS, **{"encoding": self.encoding} if self.form == "json" else {})

    def _rows(self, file: Path, columns: Sequence[str]) -> Iterator[Record]:
        done = 0
        for table in self._tables(file):
            _places(file, table.column_names, columns)
            for values in zip(*(_values(table[name]) for name in columns), strict=True):
                done += 1
                yield Record(f"{file}, row {done:,}", list(values))

    def _header(self, file: Path) -> tuple[list[str], str, int]:
        """The columns' names, the separator, and the header's line. Excel may put `sep=;` above it."""
        for number, line in self._filled_lines(file):
            if line.strip(",;\t\n ") and not line.lower().startswith("sep="):
                bare = re.sub('"[^"]*"', "", line)
                separator = max("\t,;" if self.form == "tsv" else ",;\t", key=bare.count)
                return [name.strip() for name in next(csv.reader([line], delimiter=separator))], separator, number
        return [], ",", 0

    def _cells(self, file: Path, columns: Sequence[str]) -> Iterator[Record]:
        """Every cell stays text. Rows have the numbers that a spreadsheet shows."""
        from datasets import Features, Value
        from pandas.errors import ParserError, ParserWarning

        names, separator, done = self._header(file)
        places, numbered = _places(file, names, columns), [str(place) for place in range(len(names))]
        options = {
            "features": Features(dict.fromkeys(numbered, Value("string"))),
            "converters": dict.fromkeys(numbered, _as_written),  # Otherwise pandas would read 007 as 7.
            "names": numbered,
            "header": None,
            "sep": separator,
            "encoding": self.encoding,
            "quoting": csv.QUOTE_MINIMAL if self.quoting else csv.QUOTE_NONE,
            "engine": "python",  # The C engine silently joins rows at a stray quote.
        } | dict.fromkeys(("na_filter", "index_col", "skip_blank_lines"), False)
        for size in (_ROWS, 1):  # After a fault, one row at a time, to find it.
            try:
                for table in self._load("csv", file, size, chunksize=size, skiprows=done.__gt__, **options):
                    for cells in zip(*(column.to_pylist() for column in table.columns), strict=True):
                        done += 1
                        if any(0 < cell.count("\n") * (len(names) - 1) == cell.count(separator) for cell in cells):
                            self.joined = self.joined or f"{file}, row {done:,}"
                        if any(cell.strip() for cell in cells):
                            yield Record(f"{file}, row {done:,}", [cells[place] for place in places])
                        else:
                            self.empty_rows += 1
                return
            except (csv.Error, ParserError, ParserWarning) as error:
                fault = error
        if isinstance(fault, ParserWarning) or "fields in line" in str(fault):
            cause = f"has more than the header's {len(names)} cells: put quotes around a cell that holds {separator!r}"
            cause += ", and remove any title above the columns' names" if len(names) < 3 else ""
        else:
            cause = f"has a stray quote ({fault}): if quotes are plain text in this file, pass --no-quoting"
        raise BadInput(f"{file}, row {done + 1:,} {cause}")


def _as_written(cell: str | None) -> str:
    return cell or ""


def _places(file: Path, names: list[str], wanted: Sequence[str]) -> list[int]:
    for name in wanted:
        if names.count(name) != 1:
            raise BadInput(f"{file} has {names.count(name) or 'no'} columns named {name!r}: it needs one")
    return [names.index(name) for name in wanted]


def _values(column: Any) -> list[Any]:
    """A list of numbers comes as an array, which is many times quicker than Python's numbers."""
    column = column.combine_chunks()
    column = getattr(column, "storage", column)
    inner = getattr(column.type, "value_type", None)
    if inner is not None and (pa.types.is_integer(inner) or pa.types.is_floating(inner)) and hasattr(column, "flatten"):
        return [cell.values.to_numpy(zero_copy_only=False) if cell.is_valid else None for cell in column]
    values: list[Any] = column.to_pylist()
    return values


@contextmanager
def open_reader(form: str, encoding: str | None, quoting: bool) -> Iterator[Reader]:
    import datasets

    try:
        "".encode(encoding or "utf-8")
    except LookupError:
        raise BadInput(f"unknown encoding {encoding!r}: try utf-8, utf-16 or cp1252") from None
    encoding = "utf-8-sig" if (encoding or "utf8").lower().replace("-", "") == "utf8" else str(encoding)
    counts, verbosity = datasets.config.HF_UPDATE_DOWNLOAD_COUNTS, datasets.logging.get_verbosity()
    with tempfile.TemporaryDirectory() as cache, warnings.catch_warnings(), ExitStack() as restore:
        restore.callback(setattr, datasets.config, "HF_UPDATE_DOWNLOAD_COUNTS", counts)
        restore.callback(datasets.logging.set_verbosity, verbosity)
        restore.callback(csv.field_size_limit, csv.field_size_limit(2**31 - 1))
        datasets.config.HF_UPDATE_DOWNLOAD_COUNTS = False  # It would otherwise tell the Hub of each local file.
        datasets.logging.set_verbosity(logging.CRITICAL)  # It logs each error that it also raises.
        warnings.filterwarnings("error", "Length of header or names")  # pandas would drop the cells that are too many.
        warnings.filterwarnings("ignore", "Both a converter and dtype")
        yield Reader(form, encoding, quoting, cache)
