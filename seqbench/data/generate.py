"""Writing the rows of a task, or of each rung of a ladder, to dataset folders."""

import math
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping
from contextlib import closing
from functools import partial
from itertools import chain, islice
from pathlib import Path

from seqbench.core.errors import BadInput
from seqbench.core.files import atomic
from seqbench.core.limits import require_memory
from seqbench.core.progress import progress
from seqbench.data import output
from seqbench.data.folder import is_intact, read_shard, sha256, write_shard
from seqbench.data.manifest import Manifest, rungs_by_folder
from seqbench.data.pins import pinned_hash
from seqbench.data.stream import Batch, ContentHash, Span, batch_memory, cut, make
from seqbench.tasks.ladders import Ladder
from seqbench.tasks.lookup import warn_of_overlap
from seqbench_generators.task import Rows, Task

MAX_ROW_VALUES = 2**31 - 1
"""The length of an Arrow list is a 32-bit number."""

Batches = Callable[[Iterable[Span]], Generator[Batch, None, None]]


def generate(
    ladder: Ladder,
    out: Path,
    counts: Mapping[str, int] | None = None,
    seed: int = 0,
    workers: int | None = None,
    overwrite: bool = False,
) -> dict[Path, Manifest]:
    """`counts` replace the official row counts, by split. An untrained rung never has training rows."""
    datasets: dict[str, tuple[Task, Rows]] = {}
    for folder, rung in rungs_by_folder(ladder).items():
        rows = rung.official_rows._replace(**counts or {})
        if not rung.trained:
            rows = rows._replace(train=0)
        if rung.trained or any(rows):
            require_fit(rung.task, rows)
            warn_of_overlap(rung.task, rows.train)
            datasets[folder] = rung.task, rows
    sizes = {folder: sum(rows) * task.row_bytes for folder, (task, rows) in datasets.items()}
    output.prepare(out, ladder, sizes, overwrite)

    manifests = {}
    for folder, (task, rows) in datasets.items():
        write = partial(write_shards, partial(make, task, seed, workers=workers))
        manifests[out / folder] = output.write_folder(out / folder, Manifest.plan(task, seed, rows), write, overwrite)
    return manifests


def build_official(ladder: Ladder, out: Path, workers: int | None, overwrite: bool) -> dict[Path, Manifest]:
    """Generate only what has a pinned hash to be checked against."""
    if not all(pinned_hash(rung.task, 0, rung.official_rows) for rung in rungs_by_folder(ladder).values()):
        raise BadInput(
            f"{ladder.label} has no official dataset at these parameters: use `seqbench generate`, or --from"
        )
    return generate(ladder, out, workers=workers, overwrite=overwrite)


def require_fit(task: Task, rows: Rows) -> None:
    if not any(rows):
        raise BadInput("a dataset needs at least one row: raise --train, --validation or --test")
    values = max(math.prod(task.input_column.shape), math.prod(task.target_column.shape))
    if values > MAX_ROW_VALUES:
        raise BadInput(f"a row of {task.label} has {values:,} values and Arrow allows {MAX_ROW_VALUES:,}: shorten it")
    require_memory(batch_memory(task), f"making a row of {task.label}", "shorten it")


def write_shards(batches: Batches, out: Path, manifest: Manifest) -> None:
    """Write the shards that are not there intact. The manifest gets their hashes, and the content hash."""
    task, content = manifest.generator, ContentHash()
    missing = {
        shard.path: cut(task, split, start, shard.rows)
        for split, start, shard in manifest.parts()
        if not is_intact(out, shard)
    }
    with closing(batches(chain(*missing.values()))) as fresh, progress(sum(manifest.rows), task.label, "row") as bar:

        def counted(split: str, made: Iterable[Batch]) -> Iterator[Batch]:
            for batch in made:
                content.update(split, batch)
                bar.update(len(batch[0]))
                yield batch

        for part in manifest.parts():
            split, _, shard = part
            if shard.path not in missing:
                for _batch in counted(split, read_shard(out, manifest, part)):
                    pass
                continue
            with atomic(out / shard.path, scratch=out) as temporary:
                write_shard(temporary, manifest, part, counted(split, islice(fresh, len(missing[shard.path]))))
                shard.bytes, shard.sha256 = temporary.stat().st_size, sha256(temporary)
            output.record(out, manifest)
    manifest.content_hash = content.hexdigest()
