"""One shard: an uncompressed Arrow IPC stream whose two columns are flat fixed-size lists."""

import hashlib
import math
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from seqbench.core.errors import BadInput
from seqbench.data.manifest import Manifest, Part, Shard
from seqbench.data.stream import Batch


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
