"""Real text as a dataset: passages of different files in a row, with a separator before each."""

import re
import sysconfig
import tempfile
import tokenize
import zlib
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from seqbench.core.errors import BadInput
from seqbench.core.files import read_text
from seqbench.data.importing.importer import import_dataset
from seqbench.data.importing.sources import Options
from seqbench_generators.rng import Array

LEAST_BYTES, MOST_BYTES = 200_000, 2**28
_COMMON, _SHARED = 255, 255
"""The ids of the commonest words, and those that all other words share."""
SEPARATOR = _COMMON + _SHARED

_WORD = re.compile(r"\w+|\n[ \t]*|\S")
_SHORTEST, _LONGEST = 256, 1024  # Characters in a passage.
_FOLDS = 20
_HIDDEN = (".", "__pycache__")
_LEFT_OUT = {"site-packages", "dist-packages", "test", "tests", "idlelib", "tkinter", "turtledemo", "lib2to3"}
_TABLES = {"encodings", "pydoc_data"}


def standard_library() -> list[str]:
    """Its Python files, less generated tables and the parts that many installs lack."""
    root, texts = Path(sysconfig.get_path("stdlib")), []
    for path in sorted(root.rglob("*.py")):
        parts = path.relative_to(root).parts
        if not set(parts) & (_LEFT_OUT | _TABLES) and not parts[0].startswith(("config-", "_sysconfigdata")):
            with tokenize.open(path) as file:
                texts.append(file.read())
    return texts


def read_texts(path: Path, out: Path) -> list[str]:
    """A file, or every file in a folder but the hidden ones and the study's own."""
    files = [file for file in sorted(path.rglob("*")) if file.is_file()] if path.is_dir() else [path]
    if path.is_dir():
        files = [file for file in files if not any(part.startswith(_HIDDEN) for part in file.relative_to(path).parts)]
        files = [file for file in files if not file.resolve().is_relative_to(out.resolve())]
        if not files:
            raise BadInput(f"{path} holds no files outside {out}")
    if (size := sum(file.stat().st_size for file in files if file.exists())) > MOST_BYTES:
        raise BadInput(f"{path} has {size:,} bytes, and the limit is {MOST_BYTES:,}: give a part of it")
    return [read_text(file) for file in files]


def passages(text: str) -> Iterator[str]:
    """Each ends at the first empty line past its least size, or else at its largest."""
    start = 0
    while start < len(text):
        empty_line = text.find("\n\n", start + _SHORTEST, start + _LONGEST)
        end = empty_line + 1 if empty_line >= 0 else start + _LONGEST
        if text[start:end].strip():
            yield text[start:end]
        start = end


def split_passages(texts: Sequence[str]) -> dict[str, list[str]]:
    """A twentieth of the files each goes to validation and to test. Fewer than 20 are cut in 20 stretches instead.

    Each split is shuffled, so that what precedes a separator says nothing of what follows it.
    """
    files = [found for text in texts if (found := list(passages(text)))]
    if len(files) < _FOLDS:
        whole = [passage for file in files for passage in file]
        files = [whole[len(whole) * k // _FOLDS : len(whole) * (k + 1) // _FOLDS] for k in range(_FOLDS)]
    random = np.random.RandomState(0)  # This stream never changes.
    splits: dict[str, list[str]] = {"validation": [], "test": [], "train": []}
    for place, index in enumerate(random.permutation(len(files))):
        splits[list(splits)[min(place % _FOLDS, 2)]] += files[index]
    return {name: [own[i] for i in random.permutation(len(own))] for name, own in splits.items()}


def token_streams(splits: dict[str, list[str]]) -> dict[str, Array]:
    """A word is a name, a number, a sign, or a line break with its indentation.

    A rare word's id is a hash of it. So the vocabulary is small, and yet a model gains by recalling a name.
    """
    counts = Counter(word for passage in splits["train"] for word in _WORD.findall(passage))
    common = {word: place for place, (word, _) in enumerate(counts.most_common(_COMMON))}

    def tokens(own: list[str]) -> Iterator[int]:
        for passage in own:
            yield SEPARATOR
            for word in _WORD.findall(passage):
                yield common[word] if word in common else _COMMON + zlib.crc32(word.encode()) % _SHARED

    return {name: np.fromiter(tokens(own), np.int32) for name, own in splits.items()}


def write_corpus(texts: Sequence[str], length: int, out: Path) -> None:
    if (size := sum(len(text.strip().encode()) for text in texts)) < LEAST_BYTES:
        raise BadInput(f"the text has {size:,} bytes, and a language model needs at least {LEAST_BYTES:,}")
    with tempfile.TemporaryDirectory() as folder:
        for name, stream in token_streams(split_passages(texts)).items():
            if len(stream) < 4 * length:
                raise BadInput(f"the {name} split has {len(stream):,} words, and needs {4 * length:,}: give more text")
            rows = pa.FixedSizeListArray.from_arrays(pa.array(stream[: len(stream) // length * length]), length)
            pq.write_table(pa.table({"tokens": rows}), Path(folder, f"{name}.parquet"))
        import_dataset(Path(folder), out, Options(targets="next", ngram=2, name="text"))
