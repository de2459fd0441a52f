"""The files of a source, with their format and splits."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.data.manifest import MANIFEST, UNFINISHED
from seqbench.tasks.imported import GOALS
from seqbench_generators.task import SPLITS

_ENDINGS = {"arrow": "arrow|feather", "parquet": "parquet|pq", "jsonl": "jsonl|ndjson", "csv": "csv", "tsv": "tsv|tab"}
_ENDINGS |= {"text": "txt", "json": "json", "npz": "npz", "npy": "npy"}
"""A folder is read as the first of these formats that it has."""
_SPLITS = {"train": "train", "training": "train", "test": "test", "testing": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev", "eval"), "validation")
_NOT_ROWS = r"(^|/)(\.|~\$|cache-[^/]*\.arrow$|dataset_[^/]*\.json$|state\.json$)"  # Hidden, or kept by `datasets`.


class Options(NamedTuple):
    """The flags of `seqbench import`, which docs/data.md explains."""

    inputs: str | None = None
    targets: str | None = None
    read: str | None = None
    predict: str | None = None
    tokenizer: str | None = None
    drop: Sequence[str] | None = None
    padding: str | None = None
    length: int | None = None
    cut: bool = False
    bidirectional: bool = False
    ngram: int | None = None
    format: str | None = None
    encoding: str | None = None
    separator: str | None = None
    header: int | None = None
    no_quoting: bool = False
    validation: int | None = None
    test: int | None = None
    one_split: bool = False
    seed: int = 0
    name: str | None = None

    def checked(self) -> "Options":
        """With each choice in its own spelling."""
        read = self.read and choose(self.read, ("tokens", "numbers", "words", "bytes"), "--read")
        predict = self.predict and choose(self.predict, GOALS, "--predict")
        if (self.tokenizer and (read or self.drop)) or (self.drop and read not in (None, "words")):
            raise BadInput("--tokenizer takes the place of --read and --drop, and --drop goes only with --read words")
        return self._replace(read=read, predict=predict, format=self.format and choose(self.format, _ENDINGS, "format"))


def _format_of(path: Path) -> str | None:
    name = re.sub(r"\.(gz|bz2|xz)$", "", path.name.lower())
    return next((form for form, endings in _ENDINGS.items() if re.search(rf"\.({endings})$", name)), None)


def _split_of(path: Path) -> str | None:
    """From a folder of that name, or else a word of the file's name or of a folder's, as in basic_val.tsv."""
    names = [name.lower() for name in path.parts]
    for name in (*(name for name in names[:-1] if name in _SPLITS), *reversed(names)):
        if len(found := {_SPLITS[word] for word in re.findall("[a-z]+", name) if word in _SPLITS}) == 1:
            return found.pop()
    return None


def _splits(source: Path, files: list[Path]) -> dict[Path, str | None]:
    splits = {path: _split_of(path) for path in files}
    for split in SPLITS:
        named = [path for path in files if splits[path] == split]
        # A configuration is the innermost folder above a file that names no split.
        folders = {next(str(folder) for folder in path.parents if not _split_of(folder)) for path in named}
        if len(folders) > 1:
            advice = "name the folder of one, or pass --one-split"
            raise BadInput(f"{source} has several configurations ({', '.join(sorted(folders)):.200}): {advice}")
    if len(set(splits.values())) == 1:
        return dict.fromkeys(files, "train")
    if "train" not in splits.values():
        splits = {path: split or "train" for path, split in splits.items()}
    if "train" not in splits.values():
        raise BadInput(f"{source} has validation and test files, but no training: rename them, or pass --one-split")
    return splits


def find_files(source: Path, out: Path, options: Options) -> tuple[str, list[tuple[str, Path]]]:
    """The format, and each file with its split, in the splits' order. A source without splits is all `train`."""
    if not source.exists():
        raise BadInput(f"there is no file or folder {source}. For a dataset on the Hub, name its `hf download` folder")
    if not source.is_dir():
        form = options.format or _format_of(source)
        if not form:
            advice = f"pass --format with one of {', '.join(_ENDINGS)}. For a workbook, save its sheet as CSV"
            raise BadInput(f"the name of {source} does not tell its format: {advice}")
        return form, [("train", source)]
    if (source / "train").is_dir() and any((source / name).exists() for name in (MANIFEST, UNFINISHED)):
        raise BadInput(f"{source} is one of seqbench's own folders, which needs no import: use --data {source}")
    if out.resolve().is_relative_to(source.resolve()):
        raise BadInput(f"--out {out} is inside {source}, where it would be read as part of the source: choose another")

    every = sorted(path.relative_to(source) for path in source.rglob("*") if path.is_file())
    forms = {path: _format_of(path) for path in every if not re.search(_NOT_ROWS, path.as_posix())}
    form = options.format or next((name for name in _ENDINGS if name in forms.values()), None)
    if not form or not forms:
        raise BadInput(f"{source} has no file of a known format. To read every file as plain text, pass --format text")
    files = [path for path in forms if forms[path] == form] or list(forms)
    splits = dict.fromkeys(files, "train") if options.one_split else _splits(source, files)
    if rest := [path for path in forms if not splits.get(path) and (options.format or forms[path])]:
        why = f"they are not {form} files, or name no split, which --one-split ignores"
        warnings.warn(f"{len(rest):,} files in {source} are left out, such as {rest[0]}: {why}", stacklevel=2)
    return form, [(split, source / path) for split in SPLITS for path in files if splits[path] == split]
