"""The files of a source, with their format and splits."""

import re
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from seqbench.core.errors import BadInput
from seqbench.core.names import choose
from seqbench.data.manifest import MANIFEST, UNFINISHED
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


def _format_of(path: Path) -> str | None:
    return next(
        (form for form, end in _ENDINGS.items() if re.search(rf"(?i)\.({end})(\.gz|\.bz2|\.xz)?$", path.name)), None
    )


def _split_of(path: Path) -> str | None:
    """From a folder of that name, or else a word of the file's name or of a folder's, as in basic_val.tsv."""
    names = [name.lower() for name in path.parts]
    for name in (*(name for name in names[:-1] if name in _SPLITS), *reversed(names)):
        if len(found := {_SPLITS[word] for word in re.findall("[a-z]+", name) if word in _SPLITS}) == 1:
            return found.pop()
    return None


def find_files(source: Path, out: Path, options: Options) -> tuple[str, list[tuple[str, Path]]]:
    """The format, and each file with its split, in the splits' order. A source without splits is all `train`."""
    form = choose(options.format, _ENDINGS, "format") if options.format else None
    if (options.tokenizer and (options.read or options.drop)) or (options.drop and options.read not in (None, "words")):
        raise BadInput("--tokenizer takes the place of --read and --drop, and --drop goes only with --read words")
    if not source.exists():
        raise BadInput(f"there is no file or folder {source}. For a dataset on the Hub, name its `hf download` folder")
    if not source.is_dir():
        if not (form := form or _format_of(source)):
            advice = f"pass --format with one of {', '.join(_ENDINGS)}. For a workbook, save its sheet as CSV"
            raise BadInput(f"the name of {source} does not tell its format: {advice}")
        return form, [("train", source)]
    if (source / "train").is_dir() and any((source / name).exists() for name in (MANIFEST, UNFINISHED)):
        raise BadInput(f"{source} is one of seqbench's own folders, which needs no import: use --data {source}")
    if out.resolve().is_relative_to(source.resolve()):
        raise BadInput(f"--out {out} is inside {source}, where it would be read as part of the source: choose another")
    every = sorted(path.relative_to(source) for path in source.rglob("*") if path.is_file())
    forms = {path: _format_of(path) for path in every if not re.search(_NOT_ROWS, path.as_posix())}
    if not (form := form or next((name for name in _ENDINGS if name in forms.values()), None)) or not forms:
        raise BadInput(f"{source} has no file of a known format. To read every file as plain text, pass --format text")
    files = [path for path in forms if forms[path] == form or form not in forms.values()]

    splits = {path: None if options.one_split else _split_of(path) for path in files}
    if "train" not in splits.values():
        splits = {path: split if split and len({*splits.values()}) > 1 else "train" for path, split in splits.items()}
    if "train" not in splits.values():
        raise BadInput(f"{source} has validation and test files, but no training: rename them, or pass --one-split")
    if (
        len(parts := {path.parts[0] for path in files if _split_of(path) == "train" != _split_of(Path(path.parts[0]))})
        > 1
    ):
        raise BadInput(f"{source} has several configurations ({', '.join(sorted(parts)):.200}): name the folder of one")
    if rest := [path for path in forms if not splits.get(path) and (options.format or forms[path])]:
        why = f"they are not {form} files, or name no split, which --one-split ignores"
        warnings.warn(f"{len(rest):,} files in {source} are left out, such as {rest[0]}: {why}", stacklevel=2)
    return form, [(split, source / path) for split in SPLITS for path in files if splits[path] == split]
