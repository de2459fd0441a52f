"""A dataset folder's rows. A shard is an uncompressed Arrow IPC stream whose two columns are flat fixed-size lists."""

import hashlib
import math
import os
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.data.manifest import Manifest, Part, Shard, read_manifest
from seqbench.data.stream import Batch
from seqbench_generators.rng import Array
from seqbench_generators.task import SPLITS


class Folder:
    """A finished dataset. Opening one checks its manifest and its files' sizes; `verify` checks the bytes."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._manifest = manifest = read_manifest(Path(path))
        for part in manifest.parts():
            if fault := size_fault(Path(path), part.shard):
                raise BadInput(f"{fault}: repeat the command that made the folder, to restore it")
        self.path = Path(path).absolute()
        self.task, self.seed, self.rows = manifest.identity
        self.content_hash = manifest.content_hash
        self._maps: dict[str, tuple[Array, list[Batch]]] = {}

    def __getstate__(self) -> dict[str, Any]:
        """Another process maps the files again: pickling the maps would copy every row."""
        return self.__dict__ | {"_maps": {}}

    def take(self, split: str, rows: Array) -> Batch:
        """Inputs and targets of the rows with these indices, in their order, as `Task.take` gives them."""
        split, rows = choose(split, SPLITS, "split"), np.asarray(rows)
        count = getattr(self.rows, split)
        if rows.ndim != 1 or (rows.size and (rows.dtype.kind not in "iu" or rows.min() < 0 or rows.max() >= count)):
            raise BadInput(f"rows must be a list of whole numbers below {count:,}, the size of {self.path / split}")
        columns = self.task.input_column, self.task.target_column
        inputs, targets = (np.empty((len(rows), *column.shape), column.dtype) for column in columns)
        if rows.size:
            starts, batches = self._mapped(split)
            rows = rows.astype(np.int64)
            homes = np.searchsorted(starts, rows, side="right") - 1
            for home in np.unique(homes):
                places = np.flatnonzero(homes == home)
                inputs[places], targets[places] = (array[rows[places] - starts[home]] for array in batches[home])
        return inputs, targets

    def _mapped(self, split: str) -> tuple[Array, list[Batch]]:
        """A split's record batches, and the first row of each."""
        if split not in self._maps:
            parts = (part for part in self._manifest.parts() if part.split == split)
            batches = [batch for part in parts for batch in read_shard(self.path, self._manifest, part, mapped=True)]
            self._maps[split] = np.cumsum([0, *(len(inputs) for inputs, _ in batches)]), batches
        return self._maps[split]


def _schema(manifest: Manifest, part: Part) -> Any:
    """The metadata says which rows these are, so that a shard in the wrong place is noticed without hashing."""
    fields = [(name, pa.list_(pa.type_for_alias(c.dtype), math.prod(c.shape))) for name, c in manifest.columns.items()]
    note = f"task {manifest.task.fingerprint}, seed {manifest.seed}, {part.split} from row {part.start}"
    return pa.schema(sorted(fields), metadata={"seqbench": note})


def write_shard(path: Path, manifest: Manifest, part: Part, batches: Iterable[Batch]) -> None:
    schema = _schema(manifest, part)
    with path.open("wb") as file, pa.ipc.new_stream(file, schema) as writer:
        for batch in batches:
            columns = []
            for kind, array in zip(schema.types, batch, strict=True):
                values = pa.Array.from_buffers(kind.value_type, array.size, [None, pa.py_buffer(array)])
                columns.append(pa.FixedSizeListArray.from_arrays(values, type=kind))
            writer.write_batch(pa.RecordBatch.from_arrays(columns, schema=schema))


def read_shard(folder: Path, manifest: Manifest, part: Part, mapped: bool = False) -> Iterator[Batch]:
    """A shard's batches: read one at a time, or as views of a memory map, which outlive the open file."""
    path, rows = folder / part.shard.path, 0
    try:
        with (pa.memory_map if mapped else pa.OSFile)(str(path)) as file:
            reader, schema = pa.ipc.open_stream(file), _schema(manifest, part)
            if not reader.schema.equals(schema):
                raise ValueError("its columns are not those of the manifest")
            if reader.schema.metadata != schema.metadata:
                raise ValueError("it belongs to another dataset, or to another place in this one")
            for batch in reader:
                batch.validate()
                rows += len(batch)
                if any(column.null_count or column.values.null_count for column in batch.columns):
                    raise ValueError("it has nulls")
                if len(batch):
                    yield _view(batch, "inputs", manifest), _view(batch, "targets", manifest)
        if rows != part.shard.rows:
            raise ValueError(f"it has {rows:,} rows, not {part.shard.rows:,}")
    except (OSError, ValueError, pa.ArrowException) as error:
        raise BadInput(f"cannot use {path}: {error}") from None


def _view(batch: Any, name: str, manifest: Manifest) -> np.ndarray:
    column = manifest.columns[name]
    return np.ndarray((len(batch), *column.shape), column.dtype, batch[name].values.buffers()[1])


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def size_fault(folder: Path, shard: Shard) -> str | None:
    """What can be seen to be wrong without reading the file."""
    if not (path := folder / shard.path).is_file():
        return f"{path} is missing"
    if (size := path.stat().st_size) != shard.bytes:
        return f"{path} is {'truncated' if size < shard.bytes else 'too long'}: {size:,} bytes, not {shard.bytes:,}"
    return None


def is_intact(folder: Path, shard: Shard) -> bool:
    return bool(shard.sha256) and not size_fault(folder, shard) and sha256(folder / shard.path) == shard.sha256


def shard_files(folder: Path) -> list[Path]:
    """Whatever `load_dataset` would take for a shard."""
    return sorted(path for split in SPLITS for path in folder.glob(f"{split}/data-*.arrow"))
