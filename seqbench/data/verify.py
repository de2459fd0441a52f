"""Checking a dataset folder against its manifest, its generator and its pin."""

import os
from pathlib import Path

import numpy as np

from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.names import counted
from seqbench.core.progress import progress
from seqbench.data.card import side_faults
from seqbench.data.folder import read_shard, sha256, shard_files, size_fault
from seqbench.data.manifest import MANIFEST, UNFINISHED, Manifest, Part, read_manifest
from seqbench.data.stream import ContentHash


def verify(path: str | os.PathLike[str]) -> Manifest:
    """The manifest of a sound folder. CheckFailed lists every fault; BadInput means that there is no dataset."""
    folder = Path(path)
    try:
        manifest = read_manifest(folder)
    except BadInput as error:
        if (folder / MANIFEST).exists() or (folder / UNFINISHED).exists():
            raise CheckFailed(str(error)) from None
        raise
    strays = set(shard_files(folder)) - {folder / part.shard.path for part in manifest.parts()}
    faults = [*row_faults(folder, manifest), *filter(None, [manifest.pin_fault]), *side_faults(folder, manifest)]
    faults += [f"{file} is not in the manifest, yet `datasets` would read it" for file in sorted(strays)]
    if faults:
        raise CheckFailed(
            "\n  ".join([f"{folder} has {counted(len(faults), 'fault')}:", *faults])
            + "\nDelete the files at fault, then repeat the command that made the folder, to restore them."
        )
    return manifest


def row_faults(folder: Path, manifest: Manifest) -> list[str]:
    """The first fault of each shard or, if they have none, a fault of the content hash."""
    content, faults = ContentHash(), []
    with progress(manifest.bytes, "verifying", "B", unit_scale=True) as bar:
        for part in manifest.parts():
            try:
                fault = size_fault(folder, part.shard) or _shard_fault(folder, manifest, part, content)
            except (BadInput, OSError) as error:
                fault = str(error)
            if fault:
                faults.append(fault)
            bar.update(part.shard.bytes)
    if not faults and content.hexdigest() != manifest.content_hash:
        faults.append(
            f"the rows have the content hash {content.hexdigest()}, not the manifest's {manifest.content_hash}"
        )
    return faults


def _shard_fault(folder: Path, manifest: Manifest, part: Part, content: ContentHash) -> str | None:
    task, (split, start, shard) = manifest.generator, part
    if sha256(path := folder / shard.path) != shard.sha256:
        return f"{path} does not have the SHA-256 that the manifest gives"
    count = min(shard.rows, 64, max(2, 2**22 // task.row_bytes)) if task.can_draw else 0
    sample = np.linspace(start, start + shard.rows - 1, count, dtype=np.int64)
    for batch in read_shard(folder, manifest, part):
        content.update(split, batch)
        rows = sample[(start <= sample) & (sample < start + len(batch[0]))]
        if rows.size:
            for stored, made in zip(batch, task.take(split, rows, manifest.seed), strict=True):
                if (wrong := (stored[rows - start] != made).reshape(len(rows), -1).any(axis=1)).any():
                    return f"{path}: {split} row {rows[wrong][0]:,} is not what the generator makes"
        start += len(batch[0])
    return None
