"""The hashes that every machine must reproduce. `python -m seqbench.data.pins [TASK...]` adds missing ones."""

import sys
from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.files import read_json, write_json
from seqbench.core.progress import progress
from seqbench.data.stream import ContentHash, cut, make
from seqbench.tasks.ladders import Ladder, ladder_names, load_ladder
from seqbench.tasks.lookup import get_task
from seqbench_generators.registry import TASKS, VERSIONS
from seqbench_generators.task import SPLITS, Rows, Task

PATH = Path(__file__).with_name("pins.json")


def key(task: Task) -> str:
    return f"{task.label} v{task.version}"


def pin(task: Task) -> dict[str, Any] | None:
    """The fingerprint, rows, sample_hash and content_hash of the task's preset, if it is pinned."""
    pins: dict[str, dict[str, Any]] = read_json(PATH)
    return pins.get(key(task))


def pinned_hash(task: Task, seed: int, rows: Rows) -> str | None:
    """The content hash that these rows must have, or None if they are not an official dataset."""
    found = pin(task)
    if found and (task.fingerprint, seed, list(rows)) == (found["fingerprint"], 0, found["rows"]):
        return str(found["content_hash"])
    return None


def ladder_pin(ladder: Ladder) -> list[list[str]] | None:
    """The fingerprint and the content hash of each rung's official dataset, if the ladder is pinned."""
    found: list[list[str]] | None = read_json(PATH).get(f"{ladder.name} ladder")
    return found if found and [pin[0] for pin in found] == [rung.task.fingerprint for rung in ladder.rungs] else None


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


def _add(name: str, entry: object) -> None:
    write_json(PATH, dict(sorted({**read_json(PATH), name: entry}.items())))
    print(f"pinned {name}", flush=True)


def add_missing(names: Sequence[str]) -> None:
    """Pin the presets named, where a bare name means all of a task's. A pin that exists is only checked."""
    tasks = [get_task(name) for name in names if "/" in name]
    whole = [get_task(name).name for name in names or TASKS if "/" not in name]
    for kind in (kind for kind in VERSIONS if kind.name in whole):
        tasks += [get_task(f"{kind.name}/{preset}", kind.version) for preset in kind.presets]
    changed = []
    for task in tasks:
        entry = {"fingerprint": task.fingerprint, "rows": list(task.rows), "sample_hash": sample_hash(task)}
        if (old := pin(task)) is None:
            entry["content_hash"] = content_hash(task, task.rows)
            _add(key(task), entry)
        elif differences := [field for field in entry if entry[field] != old[field]]:
            changed.append(f"{key(task)} ({', '.join(differences)})")
    if changed:
        raise CheckFailed(
            f"these no longer match their pins: {'; '.join(changed)}\n"
            f"Give the task a new version or, if it was never released, delete its entries from {PATH}."
        )


def add_missing_ladders() -> None:
    for ladder in map(load_ladder, ladder_names()):
        if (name := f"{ladder.name} ladder") not in read_json(PATH):
            hashes = [[rung.task.fingerprint, content_hash(rung.task, rung.official_rows)] for rung in ladder.rungs]
            _add(name, hashes)


if __name__ == "__main__":
    try:
        add_missing(sys.argv[1:])
        add_missing_ladders()
    except (BadInput, CheckFailed) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, BadInput) else 1)
