"""Fetching a dataset, or building the official one.

Only the manifest and the shards are fetched. The other files are written here, from the manifest.
"""

import logging
import os
import sys
import time
from collections.abc import Callable, Generator
from contextlib import closing
from pathlib import Path
from typing import Any, TypeVar

from tqdm import tqdm

from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.limits import size_text
from seqbench.core.progress import progress
from seqbench.data import output
from seqbench.data.generate import generate
from seqbench.data.manifest import MANIFEST, Manifest, Shard, parse_manifest
from seqbench.data.shards import is_intact, sha256
from seqbench.data.sources import Busy, Dropped, Source, open_source
from seqbench.data.verify import pin_faults, row_faults
from seqbench.tasks.lookup import get_task
from seqbench.tasks.own import Described
from seqbench_generators.task import Task

MAX_MANIFEST_BYTES = 2**24
PAUSES = (0.5, 1.0, 2.0, 4.0)
"""Seconds before each further attempt. An attempt that gets further into a file than any before resets the count."""
MAX_WAIT = 900
"""The most seconds to wait for a busy server while a file makes no progress. The Hub's rate limits last up to 300."""

T = TypeVar("T")
log = logging.getLogger("seqbench")


def build_official(task: Task, out: Path, workers: int | None = None, overwrite: bool = False) -> Manifest:
    """Generate the preset's rows with seed 0, and check them against their pin."""
    if isinstance(task, Described):
        raise BadInput("your own task has no official dataset: use `seqbench generate`, or --from")
    if task != get_task(task.label):
        raise BadInput(f"{task.label} with other parameters is no official dataset: use `seqbench generate`, or --from")
    manifest = generate(task, out, task.rows, 0, workers, overwrite)
    if manifest.pinned_hash is None:
        log.warning("warning: %s has no pinned hash to check these rows against", task.label)
    for fault in pin_faults(manifest):
        with output.writing(out):
            output.begin(out, manifest.unhashed())
        raise CheckFailed(f"{fault}\n{out} is left unfinished. If a second try fails too, please report it.")
    return manifest


def download(task: Task, out: Path, source: str, overwrite: bool = False, folder: str = "") -> Manifest:
    """Copy a dataset of `task` from `source` or a `folder` in it, whatever its seed and row counts."""
    whole, where = open_source(source), source.partition("?")[0]
    where = f"{where.rstrip('/')}/{folder}" if folder else where

    def read(name: str, start: int) -> Generator[bytes, None, None]:
        return whole(f"{folder}/{name}" if folder else name, start)

    text = _retried(lambda: _read_manifest(read), f"{MANIFEST} from {where}")
    manifest = parse_manifest(text, f"the {MANIFEST} at {where}")
    if manifest.generator.fingerprint != task.fingerprint:
        raise BadInput(f"{where} holds another task than you asked for: {manifest.title} (v{manifest.task.version})")
    for fault in pin_faults(manifest):
        raise CheckFailed(f"{where}: {fault}")
    output.require_room(out, manifest.bytes, "choose another disk")
    with output.writing(out):
        earlier = output.claim(out, manifest, overwrite)
        if earlier and not overwrite and output.is_whole(out, earlier):
            return earlier
        output.begin(out, manifest.unhashed())
        with progress(manifest.bytes, task.label, "B", unit_scale=True) as bar:
            for _, _, shard in manifest.parts():
                if is_intact(out, shard):
                    bar.update(shard.bytes)
                else:
                    _fetch(read, shard, out, bar)
        # The hashes came from the same place as the shards, so only the generator can vouch for the rows.
        if faults := list(row_faults(out, manifest)):
            raise CheckFailed("\n  ".join([f"{where} is not what it claims, so {out} is left unfinished:", *faults]))
        output.finish(out, manifest)
    return manifest


def _retried(attempt: Callable[[], T], what: str, reached: Callable[[], int] = lambda: 0) -> T:
    pauses, furthest = iter(PAUSES), reached()
    waits: list[float] = []
    while True:
        try:
            return attempt()
        except Busy as fault:
            waits.append(_wait(fault, what, waits))
        except Dropped as fault:
            if reached() > furthest:
                pauses, furthest, waits = iter(PAUSES), reached(), []
            elif (pause := next(pauses, None)) is None:
                raise CheckFailed(f"gave up on {what}: {fault}\nRepeat the command to resume.") from None
            else:
                with tqdm.external_write_mode(sys.stderr):
                    log.info("trying %s again: %s", what, fault)
                time.sleep(pause)


def _wait(fault: Busy, what: str, earlier: list[float]) -> float:
    """Sleep as long as the server asks, and at least 1, 2, 4, ... up to 60 s. Return the seconds."""
    if fault.seconds > MAX_WAIT:
        raise CheckFailed(
            f"gave up on {what}: {fault}\nThe server asks for a wait of {fault.seconds:,.0f} s, "
            f"and the limit is {MAX_WAIT} s. Repeat the command after that wait to resume."
        ) from None
    seconds: float = max(fault.seconds, min(2 ** len(earlier), 60))
    if sum(earlier) + seconds > MAX_WAIT:
        raise CheckFailed(
            f"gave up on {what} after waiting {sum(earlier):.0f} s: {fault}\n"
            f"Another {seconds:.0f} s would pass the limit of {MAX_WAIT} s. Repeat the command later to resume."
        ) from None
    with tqdm.external_write_mode(sys.stderr):
        log.warning("waiting %.0f s before trying %s again: %s", seconds, what, fault)
    time.sleep(seconds)
    return seconds


def _read_manifest(read: Source) -> bytes:
    text = bytearray()
    with closing(read(MANIFEST, 0)) as chunks:
        for chunk in chunks:
            text += chunk
            if len(text) > MAX_MANIFEST_BYTES:
                raise BadInput(f"the source's {MANIFEST} is over {size_text(MAX_MANIFEST_BYTES)}, which no real one is")
    return bytes(text)


def _fetch(read: Source, shard: Shard, out: Path, bar: Any) -> None:
    partial, before = out / output.FETCHING.format(shard.sha256), bar.n

    def attempt() -> None:
        with partial.open("ab") as file:
            if file.tell() < shard.bytes:
                with closing(read(shard.path, file.tell())) as chunks:
                    for chunk in chunks:
                        file.write(chunk[: shard.bytes - file.tell()])
                        bar.update(before + file.tell() - bar.n)
                        if file.tell() == shard.bytes:  # Never more than the manifest promised.
                            break
            if file.tell() < shard.bytes:
                raise Dropped(f"it ends after {file.tell():,} of {shard.bytes:,} bytes")
            file.flush()
            os.fsync(file.fileno())
        if sha256(partial) != shard.sha256:
            partial.write_bytes(b"")
            raise Dropped("its bytes do not have the SHA-256 that the manifest gives")

    partial.touch()
    _retried(attempt, shard.path, lambda: partial.stat().st_size)
    (out / shard.path).parent.mkdir(exist_ok=True)
    os.replace(partial, out / shard.path)
