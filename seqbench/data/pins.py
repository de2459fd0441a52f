"""The hashes that every machine must reproduce. `python -m seqbench.data.pins [TASK...]` adds missing ones."""

import sys
from collections.abc import Iterator, Sequence
from contextlib import closing
from pathlib import Path

from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.files import read_json, write_json
from seqbench.core.progress import progress
from seqbench.data.stream import ContentHash, cut, make
from seqbench.tasks.ladders import ladder_names, load_ladder
from seqbench.tasks.lookup import get_task
from seqbench_generators.registry import TASKS, VERSIONS
from seqbench_generators.task import SPLITS, Rows, Task

PATH = Path(__file__).with_name("pins.json")


def pinned_hash(task: Task, seed: int, rows: Rows) -> str | None:
    """The content hash that these rows must have, or None if they are no preset's or rung's official dataset."""
    wanted = task.fingerprint, list(rows), seed
    for found in read_json(PATH).values():
        if (found["fingerprint"], found["rows"], 0) == wanted:
            return str(found["content_hash"])
    return None


def content_hash(task: Task, rows: Rows) -> str:
    """The hash that a folder of these rows would have with seed 0, computed without writing one."""
    spans = [span for split, count in zip(SPLITS, rows, strict=True) for span in cut(task, split, 0, count)]
    content = ContentHash()
    with closing(make(task, 0, spans)) as batches, progress(sum(rows), task.label, "row") as bar:
        for split, _, count in spans:
            content.update(split, next(batches))
            bar.update(count)
    return content.hexdigest()


def sample_hash(task: Task) -> str:
    """The content hash of each split's first rows: 16, or as many as fit in 1 MiB, and at least one."""
    count = min(16, max(1, 2**20 // task.row_bytes))
    return content_hash(task, Rows(count, count, count))


def _official(names: Sequence[str]) -> Iterator[tuple[str, Task, Rows]]:
    """The key, task and row counts of the presets named, and of every ladder's rungs."""
    tasks = [get_task(name) for name in names if "/" in name]
    whole = [get_task(name).name for name in names or TASKS if "/" not in name]
    for kind in VERSIONS:
        if kind.name in whole:
            tasks += [get_task(f"{kind.name}/{preset}", kind.version) for preset in kind.presets]
    for task in tasks:
        yield f"{task.label} v{task.version}", task, task.rows
    for name in ladder_names(earlier=True):
        ladder = load_ladder(name)
        for use, rungs in (("rung", ladder.rungs), ("primer", ladder.primers)):
            yield from ((f"{name} ladder, {use} {n}", rung.task, rung.official_rows) for n, rung in enumerate(rungs))


def add_missing(names: Sequence[str]) -> None:
    """A bare name means all of a task's presets. A pin that exists is only checked."""
    pins, changed = read_json(PATH), []
    for key, task, rows in _official(names):
        entry = {"fingerprint": task.fingerprint, "rows": list(rows), "sample_hash": sample_hash(task)}
        if key not in pins:
            pins[key] = entry | {"content_hash": content_hash(task, rows)}
            write_json(PATH, dict(sorted(pins.items())))
            print(f"pinned {key}", flush=True)
        elif differences := [field for field in entry if entry[field] != pins[key][field]]:
            changed.append(f"{key} ({', '.join(differences)})")
    if changed:
        raise CheckFailed(
            f"these no longer match their pins: {'; '.join(changed)}\n"
            f"Give the task a new version or, if it was never released, delete its entries from {PATH}."
        )


if __name__ == "__main__":
    try:
        add_missing(sys.argv[1:])
    except (BadInput, CheckFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
