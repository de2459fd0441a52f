"""Copying somebody's dataset. Only manifests and shards are fetched: the other files follow from the manifest."""

import os
from functools import partial
from pathlib import Path
from posixpath import join

from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.limits import size_text
from seqbench.core.progress import Bar, progress
from seqbench.data import output
from seqbench.data.folder import is_intact, sha256
from seqbench.data.manifest import MANIFEST, Manifest, Shard, parse_manifest
from seqbench.data.sources import Dropped, Source, open_source, with_retries
from seqbench.data.verify import row_faults
from seqbench.tasks.ladders import Ladder

MAX_MANIFEST_BYTES = 2**24


def download(ladder: Ladder, out: Path, source: str, overwrite: bool = False) -> dict[Path, Manifest]:
    """Copy the datasets from `source`, whatever their seeds and row counts."""
    read, manifests = open_source(source), {}
    for folder, rung in output.rungs_by_folder(ladder).items():
        where = join(source.partition("?")[0], folder).rstrip("/")
        text = with_retries(partial(_read_manifest, read, folder), f"{MANIFEST} from {where}")
        manifest = manifests[folder] = parse_manifest(text, f"the {MANIFEST} at {where}")
        if manifest.generator.fingerprint != rung.task.fingerprint:
            raise BadInput(
                f"{where} holds another task than you asked for: {manifest.title} (v{manifest.task.version})"
            )
        if manifest.pin_fault:
            raise CheckFailed(f"{where}: {manifest.pin_fault}")
    output.prepare(out, ladder, {folder: manifest.bytes for folder, manifest in manifests.items()}, overwrite)
    return {
        out / folder: output.write_folder(out / folder, manifest, partial(_fetch_shards, read, folder), overwrite)
        for folder, manifest in manifests.items()
    }


def _read_manifest(read: Source, folder: str) -> bytes:
    text = bytearray()
    for chunk in read(join(folder, MANIFEST), 0):
        text += chunk
        if len(text) > MAX_MANIFEST_BYTES:
            raise BadInput(f"the source's {MANIFEST} is over {size_text(MAX_MANIFEST_BYTES)}, which no real one is")
    return bytes(text)


def _fetch_shards(read: Source, folder: str, out: Path, manifest: Manifest) -> None:
    with progress(manifest.bytes, manifest.generator.label, "B", unit_scale=True) as bar:
        for _, _, shard in manifest.parts():
            if is_intact(out, shard):
                bar.update(shard.bytes)
            else:
                _fetch(read, join(folder, shard.path), shard, out, bar)
    # The hashes came from the same place as the shards, so only the generator can vouch for the rows.
    if faults := row_faults(out, manifest):
        raise CheckFailed("\n  ".join([f"the source is not what it claims, so {out} is left unfinished:", *faults]))


def _fetch(read: Source, name: str, shard: Shard, out: Path, bar: Bar) -> None:
    fetching, before = out / output.FETCHING.format(shard.sha256), bar.n

    def attempt() -> None:
        with fetching.open("ab") as file:
            if file.tell() < shard.bytes:
                for chunk in read(name, file.tell()):
                    file.write(chunk[: shard.bytes - file.tell()])
                    bar.update(before + file.tell() - bar.n)
                    if file.tell() == shard.bytes:  # Never more than the manifest promised.
                        break
            if file.tell() < shard.bytes:
                raise Dropped(f"it ends after {file.tell():,} of {shard.bytes:,} bytes")
            file.flush()
            os.fsync(file.fileno())
        if sha256(fetching) != shard.sha256:
            fetching.write_bytes(b"")
            raise Dropped("its bytes do not have the SHA-256 that the manifest gives")

    fetching.touch()
    with_retries(attempt, name, lambda: fetching.stat().st_size)
    (out / shard.path).parent.mkdir(exist_ok=True)
    os.replace(fetching, out / shard.path)
