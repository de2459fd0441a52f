"""The folder that `generate`, `download` or `import` writes: whose files are in it, and how work begins and ends."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from seqbench.core.errors import BadInput
from seqbench.core.files import PARTIAL_SUFFIX, atomic, locked, read_text, write_json, write_text
from seqbench.core.limits import require_disk
from seqbench.data.card import CARD, VOCABULARY, card, indexes
from seqbench.data.manifest import MANIFEST, UNFINISHED, Manifest, parse_manifest
from seqbench.data.shards import size_fault
from seqbench.tasks.imported import PRESET
from seqbench.tasks.own import is_same_task
from seqbench_generators.task import SPLITS

FETCHING = ".seqbench-{}.fetching"
"""The start of a shard that is being downloaded, named after its SHA-256."""


def shard_files(folder: Path) -> list[Path]:
    """Whatever `load_dataset` would take for a shard."""
    return sorted(path for split in SPLITS for path in folder.glob(f"{split}/data-*.arrow"))


def require_room(folder: Path, size: int, advice: str) -> None:
    """Shards that are there already will be reused or deleted, so their space counts as free."""
    held = (*shard_files(folder), *folder.glob(FETCHING.format("*")), *folder.glob(f".data-*{PARTIAL_SUFFIX}"))
    require_disk(size - sum(path.lstat().st_size for path in held), folder, advice)


@contextmanager
def writing(folder: Path) -> Iterator[None]:
    try:
        with locked(folder):
            yield
    except OSError as error:
        raise BadInput(
            f"cannot write to {folder}: {error.strerror or error}\n"
            "Finished shards are kept: put that right and repeat the command to resume."
        ) from None


def _other_dataset(folder: Path, old: Manifest) -> BadInput:
    return BadInput(f"{folder} holds a different dataset ({old.title}): choose another folder, or pass --overwrite")


def _in_the_way(path: Path) -> BadInput:
    return BadInput(f"{path} is in the way, and seqbench did not write it: move it, or choose another folder")


def refuse_early(folder: Path, overwrite: bool) -> None:
    """Refuse a folder that `claim` would refuse whatever the imported rows turn out to be. Nothing is written."""
    if folder.is_file():
        raise BadInput(f"cannot write to the folder {folder}: it is a file")
    path = next(filter(Path.exists, (folder / UNFINISHED, folder / MANIFEST)), None)
    if path and not overwrite and (old := parse_manifest(read_text(path), path, False)).task.preset != PRESET:
        raise _other_dataset(folder, old)
    for needed in () if path else filter(os.path.lexists, (folder / CARD, folder / VOCABULARY, *shard_files(folder))):
        raise _in_the_way(needed)


def claim(folder: Path, wanted: Manifest, overwrite: bool) -> Manifest | None:
    """The manifest of earlier work on the `wanted` dataset; or None, with the folder ready for a fresh start."""
    finished = not (folder / UNFINISHED).exists()
    path = folder / (MANIFEST if finished else UNFINISHED)
    try:
        old = parse_manifest(read_text(path), path, finished) if path.exists() else None
    except BadInput as error:
        raise BadInput(
            f"{error}\nSo seqbench cannot tell which files in {folder} are its own: choose another."
        ) from None
    own = {path, *_files(folder, old)} if old else set()
    for needed in (folder / MANIFEST, *_files(folder, wanted), *shard_files(folder)):
        if needed not in own and os.path.lexists(needed):
            raise _in_the_way(needed)
    if old is None:
        return None
    same = is_same_task(old.generator, wanted.generator) and old.identity[1:] == wanted.identity[1:]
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


def _files(folder: Path, manifest: Manifest) -> list[Path]:
    names = [CARD, *indexes(manifest), *(part.shard.path for part in manifest.parts())]
    return [folder / name for name in ([*names, VOCABULARY] if manifest.task.preset == PRESET else names)]


def _card_is_edited(folder: Path, manifest: Manifest) -> bool:
    return (folder / CARD).exists() and (folder / CARD).read_bytes() != card(manifest).encode()


def is_whole(folder: Path, manifest: Manifest) -> bool:
    """Whether every file is there at its full size. This reads no rows."""
    there = all(path.exists() for path in (folder / MANIFEST, *_files(folder, manifest)))
    return there and not any(size_fault(folder, part.shard) for part in manifest.parts())


def _reopen(folder: Path) -> None:
    """One rename, so that at every moment exactly one manifest says which files are ours."""
    if (folder / MANIFEST).exists():
        os.replace(folder / MANIFEST, folder / UNFINISHED)


def begin(folder: Path, manifest: Manifest) -> None:
    """Mark a claimed folder as unfinished, and drop any shards that cut the same rows in another way."""
    _reopen(folder)
    for path in set(shard_files(folder)) - set(_files(folder, manifest)):
        path.unlink()
    if (folder / CARD).exists() and not _card_is_edited(folder, manifest):
        (folder / CARD).unlink()  # `finish` writes it again, with the hash that the rows turn out to have.
    record(folder, manifest)


def record(folder: Path, manifest: Manifest) -> None:
    write_json(folder / UNFINISHED, manifest.model_dump())


def finish(folder: Path, manifest: Manifest) -> None:
    record(folder, manifest)
    for name, value in indexes(manifest).items():
        with atomic(folder / name, scratch=folder) as temporary:
            write_json(temporary, value)
    if not (folder / CARD).exists():
        write_text(folder / CARD, card(manifest))
    for leftover in folder.glob(FETCHING.format("*")):
        leftover.unlink()
    os.replace(folder / UNFINISHED, folder / MANIFEST)
