"""manifest.json says which rows a dataset folder holds, and ladder.json which such folders a ladder's holds."""

import json
import re
from collections.abc import Iterator
from functools import cached_property
from pathlib import Path
from typing import Annotated, Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from seqbench.core.errors import BadInput
from seqbench.core.files import read_text
from seqbench.core.limits import size_text
from seqbench.core.names import explain
from seqbench.data.pins import pinned_hash
from seqbench.records.spec import TaskSpec
from seqbench.records.stored import Json, is_newer, migration, read_stored
from seqbench.tasks.ladders import Ladder, Rung, ladder_names, load_ladder
from seqbench_generators.task import MAX_INDEX, SPLITS, Rows, Task

SHARD_BYTES = 2**28
INDEX = "ladder.json"
MANIFEST = "manifest.json"
UNFINISHED = "manifest.unfinished.json"
"""Stands in for the manifest while a command works. Hashes that are not known yet are empty."""

Count = Annotated[int, Field(ge=0, le=MAX_INDEX)]
Digest = Annotated[str, Field(pattern="^([0-9a-f]{64})?$")]


class _Record(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)


class ColumnRecord(_Record):
    shape: list[int]
    dtype: str


class Shard(_Record):
    path: str
    rows: Count
    bytes: Count = 0
    sha256: Digest = ""


class Split(_Record):
    rows: Count
    shards: list[Shard] = Field(min_length=1)


class Part(NamedTuple):
    """A shard, with its place in the dataset."""

    split: str
    start: int
    shard: Shard


class Manifest(_Record):
    format: Literal[1]
    task: TaskSpec
    seed: Count
    columns: dict[str, ColumnRecord]
    content_hash: Digest = ""
    splits: dict[str, Split]

    @model_validator(mode="after")
    def _is_laid_out(self) -> Self:
        if set(self.splits) != set(SPLITS):
            raise ValueError(f"the splits must be {', '.join(SPLITS)}")
        for name, split in self.splits.items():
            if split.rows != (total := sum(shard.rows for shard in split.shards)):
                raise ValueError(f"{name} has {split.rows:,} rows but its shards have {total:,}")
            for i, shard in enumerate(split.shards):
                # With one legal name for each shard, no manifest can point outside its folder.
                if shard.path != (path := _shard_path(name, i, len(split.shards))):
                    raise ValueError(f"the shard {shard.path[:100]!r} must be {path!r}, inside the folder")
        return self

    @classmethod
    def plan(cls, task: Task, seed: int, rows: Rows) -> Self:
        """The layout of a dataset that is yet to be written. An empty split has one empty shard."""
        splits, shard_rows = {}, max(1, SHARD_BYTES // task.row_bytes)
        for name, count in zip(SPLITS, rows, strict=True):
            sizes = [min(shard_rows, count - start) for start in range(0, max(count, 1), shard_rows)]
            shards = [Shard(path=_shard_path(name, i, len(sizes)), rows=size) for i, size in enumerate(sizes)]
            splits[name] = Split(rows=count, shards=shards)
        return cls(format=1, task=TaskSpec.of(task), seed=seed, columns=_columns(task), splits=splits)

    @cached_property
    def generator(self) -> Task:
        return self.task.load()

    @property
    def rows(self) -> Rows:
        return Rows(*(self.splits[name].rows for name in SPLITS))

    @property
    def identity(self) -> tuple[Task, int, Rows]:
        return self.generator, self.seed, self.rows

    @property
    def bytes(self) -> int:
        return sum(part.shard.bytes for part in self.parts())

    @property
    def pin_fault(self) -> str | None:
        """What is wrong, if this should be an official dataset and has other rows."""
        pinned = pinned_hash(*self.identity)
        if pinned in (None, self.content_hash):
            return None
        return f"the content hash is {self.content_hash}, but the official {self.generator.label} is pinned as {pinned}"

    @property
    def title(self) -> str:
        task = self.generator
        usual = {key: field.default for key, field in type(task).model_fields.items()}
        usual |= task.presets[task.preset].params
        changes = "".join(f", {key}={value}" for key, value in task.settable.items() if value != usual.get(key))
        counts = " + ".join(f"{count:,} {name}" for name, count in zip(SPLITS, self.rows, strict=True))
        return f"{task.label}{changes}, seed {self.seed}, {counts} rows"

    @property
    def summary(self) -> str:
        official = " (the official dataset)" if self.content_hash == pinned_hash(*self.identity) else ""
        return f"{self.title}, {size_text(self.bytes)}\ncontent hash {self.content_hash}{official}"

    def parts(self) -> Iterator[Part]:
        for name in SPLITS:
            start = 0
            for shard in self.splits[name].shards:
                yield Part(name, start, shard)
                start += shard.rows

    def unhashed(self) -> Self:
        """A copy without the shards' hashes, so that `generate` writes every shard again."""
        copy = self.model_copy(deep=True)
        for part in copy.parts():
            part.shard.sha256 = ""
        return copy


class Index(BaseModel):
    format: Literal[1, 2, 3] = 3
    name: str
    rungs: list[Annotated[str, Field(pattern=r"^(rung|primer)-[\w.+-]+$")]] = Field(min_length=1)
    longer: list[str] = []
    """Those that are scored apart."""

    @property
    def tested(self) -> dict[str, int | float]:
        """The folders of the tested rungs, from the lowest level up."""
        found = {name: re.fullmatch(r"rung-(\d+(\.\d+)?(e[+-]\d+)?)", name) for name in self.rungs}
        levels = {
            name: int(match[1]) if match[1].isdecimal() else float(match[1]) for name, match in found.items() if match
        }
        return dict(sorted(levels.items(), key=lambda item: item[1]))


def rungs_by_folder(ladder: Ladder) -> dict[str, Rung]:
    """Each rung gets a folder inside the one that the user named. A plain task gets that folder itself."""
    if ladder.single:
        return {"": ladder.rungs[0]}
    rungs = {f"rung-{rung.level}{'' if rung.tested else '-untested'}": rung for rung in ladder.rungs}
    return rungs | {f"primer-{place}": primer for place, primer in enumerate(ladder.primers, 1)}


@migration(Index, format=2)
def _longer_as_built_in(index: Json, _: Path) -> None:
    """Format 2 did not say which rungs are scored apart. A built-in ladder of the same rungs tells."""
    if index["name"] in ladder_names():
        rungs = rungs_by_folder(load_ladder(index["name"]))
        index["longer"] = [name for name, rung in rungs.items() if rung.longer and list(rungs) == index["rungs"]]


def _shard_path(split: str, index: int, count: int) -> str:
    return f"{split}/data-{index:05}-of-{count:05}.arrow"


def _columns(task: Task) -> dict[str, ColumnRecord]:
    columns = {"inputs": task.input_column, "targets": task.target_column}
    return {name: ColumnRecord(shape=list(c.shape), dtype=c.dtype.name) for name, c in columns.items()}


def parse_manifest(text: str | bytes, where: object, finished: bool = True) -> Manifest:
    """A manifest that agrees with itself and with the task that it names."""
    try:
        values = json.loads(text)
    except (ValueError, RecursionError) as error:
        raise BadInput(f"{where} is not valid JSON: {error}") from None
    if is_newer(values, Manifest):
        raise BadInput(f"{where} has format {values['format']}, and this seqbench reads format 1: upgrade it")
    if not isinstance(values, dict) or values.get("format") != 1:
        raise BadInput(f'{where} is not the manifest of a seqbench dataset: it lacks "format": 1')
    try:
        manifest = Manifest.model_validate(values)
        task = manifest.generator
    except ValidationError as error:
        raise BadInput(f"{where}: {explain(error, 'manifest')}") from None
    except BadInput as error:
        raise BadInput(f"{where}: {error}") from None
    if (manifest.task.fingerprint, manifest.columns) != (task.fingerprint, _columns(task)):
        raise BadInput(f"{where}: its fingerprint or columns are not those of {task.label} at these parameters")
    if finished:
        if not manifest.content_hash or not all(part.shard.sha256 for part in manifest.parts()):
            raise BadInput(f"{where}: a hash is missing")
        for _, _, shard in manifest.parts():
            # Arrow adds a header to each file and each batch. This bound is also all that a download reads.
            if not 0 < shard.bytes - shard.rows * task.row_bytes <= 4096 + 512 * shard.rows:
                raise BadInput(f"{where}: {shard.path} cannot hold {shard.rows:,} rows in {shard.bytes:,} bytes")
    return manifest


def read_manifest(folder: Path) -> Manifest:
    if (folder / UNFINISHED).exists():
        raise BadInput(f"{folder} is unfinished: repeat the command that began it")
    if (folder / MANIFEST).exists():
        return parse_manifest(read_text(folder / MANIFEST), folder / MANIFEST)
    if not folder.is_dir():
        raise BadInput(f"{folder} {'is a file' if folder.exists() else 'does not exist'}: name a dataset's folder")
    if rungs := rung_folders(folder):
        raise BadInput(
            f"{folder} holds a ladder: name one rung, as in --data {rungs[0]}, or draw its rows with --ladder"
        )
    hint = "make one with `seqbench generate` or `seqbench import`"
    if (folder.parent / MANIFEST).exists():
        hint = f"name {folder.parent}"
    raise BadInput(f"{folder} is not a dataset folder, as it has no {MANIFEST}: {hint}")


def rung_folders(path: Path) -> list[Path]:
    """Empty unless `path` holds a ladder. One that was cut short may lack some of them."""
    if not (path / INDEX).is_file():
        return []
    return [path / name for name in read_stored(Index, path / INDEX).rungs]
