"""The one way in which `generate`, `download` and `import` claim, lock, resume and finish a folder."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path

from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.files import PARTIAL_SUFFIX, atomic, locked, read_text, write_json, write_text
from seqbench.core.limits import require_disk
from seqbench.data.card import CARD, TRAINING, VOCABULARY, card, indexes
from seqbench.data.folder import shard_files, size_fault
from seqbench.data.manifest import (
    INDEX,
    MANIFEST,
    UNFINISHED,
    Index,
    Manifest,
    parse_manifest,
    rung_folders,
    rungs_by_folder,
)
from seqbench.tasks.imported import PRESET
from seqbench.tasks.ladders import Ladder
from seqbench.tasks.own import is_same_task

FETCHING = ".seqbench-{}.fetching"
"""The start of a shard that is being downloaded, named after its SHA-256."""


def prepare(out: Path, ladder: Ladder, sizes: Mapping[str, int], overwrite: bool) -> None:
    """Check that there is room for these folders' bytes, and write a ladder's index of them."""
    folders = [out / name for name in sizes]
    patterns = ("*/data-*.arrow", FETCHING.format("*"), f".data-*{PARTIAL_SUFFIX}")  # To be reused or deleted.
    held = sum(path.lstat().st_size for folder in folders for pattern in patterns for path in folder.glob(pattern))
    require_disk(sum(sizes.values()) - held, out, "choose another disk, or fewer rows")
    if ladder.single:
        return
    if (out / MANIFEST).exists():
        raise BadInput(f"{out} holds one task's dataset: give the ladder a folder of its own")
    with locked(out):
        if not overwrite and rung_folders(out) not in ([], folders):
            raise BadInput(f"{out} holds other rungs: choose another --out, or pass --overwrite")
        longer = [name for name, rung in rungs_by_folder(ladder).items() if rung.longer]
        write_json(out / INDEX, Index(name=ladder.name, rungs=list(sizes), longer=longer).model_dump())


def write_folder(out: Path, wanted: Manifest, write: Callable[[Path, Manifest], None], overwrite: bool) -> Manifest:
    """Make `out` hold the `wanted` dataset, keeping whatever an earlier command finished.

    `write` makes the shards that are not there intact, and fills in any hashes that the manifest lacks.
    """
    try:
        with locked(out):
            earlier = _claim(out, wanted, overwrite)
            if earlier and not overwrite and _is_whole(out, earlier) and not earlier.pin_fault:
                return earlier
            if earlier and overwrite and (out / MANIFEST).exists():  # An unfinished folder resumes all the same.
                earlier = earlier.unhashed()
            if earlier and not wanted.content_hash:  # Rows that are made here go on in the earlier shards.
                wanted = earlier
            _begin(out, wanted if wanted is earlier else wanted.unhashed())
            write(out, wanted)
            _finish(out, wanted)
            return wanted
    except OSError as error:
        raise BadInput(
            f"cannot write to {out}: {error.strerror or error}\n"
            "Finished shards are kept: put that right and repeat the command to resume."
        ) from None


def refuse_early(folder: Path, overwrite: bool) -> None:
    """Refuse a folder that no import could be written to, whatever its rows turn out to be. Nothing is written."""
    if folder.is_file():
        raise BadInput(f"cannot write to the folder {folder}: it is a file")
    old = _earlier(folder)
    if old is None:
        _refuse_strangers([folder / CARD, folder / VOCABULARY, *shard_files(folder)], own=[])
    elif old.task.preset != PRESET and not overwrite:
        raise _other_dataset(folder, old)


def _earlier(folder: Path) -> Manifest | None:
    finished = not (folder / UNFINISHED).exists()
    path = folder / (MANIFEST if finished else UNFINISHED)
    try:
        return parse_manifest(read_text(path), path, finished) if path.exists() else None
    except BadInput as error:
        raise BadInput(f"{error}\nSo seqbench cannot tell its own files in {folder}: choose another folder.") from None


def _claim(folder: Path, wanted: Manifest, overwrite: bool) -> Manifest | None:
    """The manifest of earlier work on the `wanted` dataset; or None, with the folder ready for a fresh start."""
    old, finished = _earlier(folder), not (folder / UNFINISHED).exists()
    own = [folder / (MANIFEST if finished else UNFINISHED), *_files(folder, old)] if old else []
    _refuse_strangers([folder / MANIFEST, *_files(folder, wanted), *shard_files(folder)], own)
    if old is None:
        return None
    same = is_same_task(old.generator, wanted.generator) and (old.seed, old.rows) == (wanted.seed, wanted.rows)
    if same and (not finished or wanted.content_hash in ("", old.content_hash)):
        return old
    if not overwrite:
        raise _other_dataset(folder, old)
    if _card_is_edited(folder, old):
        raise BadInput(f"{folder / CARD} is not the card as seqbench writes it: move it away, so that no edit is lost")
    _reopen(folder)
    for file in (*_files(folder, old), folder / UNFINISHED):
        file.unlink(missing_ok=True)
    return None


def _refuse_strangers(needed: list[Path], own: list[Path]) -> None:
    for path in sorted(set(needed) - set(own)):
        if os.path.lexists(path):
            raise BadInput(f"{path} is in the way, and seqbench did not write it: move it, or choose another folder")


def _other_dataset(folder: Path, old: Manifest) -> BadInput:
    return BadInput(f"{folder} holds a different dataset ({old.title}): choose another folder, or pass --overwrite")


def _files(folder: Path, manifest: Manifest) -> list[Path]:
    names = [CARD, *indexes(manifest), *(part.shard.path for part in manifest.parts())]
    return [folder / name for name in ([*names, VOCABULARY] if manifest.task.preset == PRESET else names)]


def _card_is_edited(folder: Path, manifest: Manifest) -> bool:
    """The cards of earlier releases end before the section on training."""
    ours = [text.encode() for text in (card(manifest), card(manifest).partition(TRAINING)[0])]
    return (folder / CARD).exists() and (folder / CARD).read_bytes() not in ours


def _is_whole(folder: Path, manifest: Manifest) -> bool:
    """Whether every file is there at its full size. This reads no rows."""
    there = all(path.exists() for path in (folder / MANIFEST, *_files(folder, manifest)))
    return there and not any(size_fault(folder, part.shard) for part in manifest.parts())


def _reopen(folder: Path) -> None:
    """One rename, so that at every moment exactly one manifest says which files are ours."""
    if (folder / MANIFEST).exists():
        os.replace(folder / MANIFEST, folder / UNFINISHED)


def _begin(folder: Path, manifest: Manifest) -> None:
    """Mark a claimed folder as unfinished, and drop any shards that cut the same rows in another way."""
    _reopen(folder)
    for path in set(shard_files(folder)) - set(_files(folder, manifest)):
        path.unlink()
    if not _card_is_edited(folder, manifest):
        (folder / CARD).unlink(missing_ok=True)  # It is written again, with the hash that the rows turn out to have.
    record(folder, manifest)


def record(folder: Path, manifest: Manifest) -> None:
    write_json(folder / UNFINISHED, manifest.model_dump())


def _finish(folder: Path, manifest: Manifest) -> None:
    if manifest.pin_fault:
        record(folder, manifest.unhashed())
        raise CheckFailed(
            f"{manifest.pin_fault}\n{folder} is left unfinished. If a second try fails, please report it."
        )
    record(folder, manifest)
    for name, value in indexes(manifest).items():
        with atomic(folder / name, scratch=folder) as temporary:
            write_json(temporary, value)
    if not (folder / CARD).exists():
        write_text(folder / CARD, card(manifest))
    for leftover in folder.glob(FETCHING.format("*")):
        leftover.unlink()
    os.replace(folder / UNFINISHED, folder / MANIFEST)
