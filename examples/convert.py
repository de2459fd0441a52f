"""Turns benchmarks whose files are pictures, sounds or pairs of texts into Parquet, which `seqbench import` reads.

Usage: python convert.py speech|image|pathfinder|retrieval FOLDER OUT. docs/data.md has the recipes.
"""

import ast
import csv
import io
import sys
from collections.abc import Iterator
from contextlib import ExitStack
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image
from scipy.io import wavfile

Rows = Iterator[tuple[str, Any, Any]]
"""The split, the inputs and the label of each."""


def speech(folder: Path) -> Rows:
    """A folder for each word, and two lists of the files that are held out."""
    lists = {"validation": "validation_list.txt", "test": "testing_list.txt"}
    splits = {name: split for split, file in lists.items() for name in (folder / file).read_text().split()}
    for path in sorted(folder.glob("[!_]*/*.wav")):  # _background_noise_ is no word.
        samples = wavfile.read(path)[1] / np.float32(2**15)
        yield splits.get(path.relative_to(folder).as_posix(), "train"), samples, path.parent.name


def grey(file: Any) -> Any:
    return np.asarray(Image.open(file).convert("L"), np.float32).ravel() / 255


def image(folder: Path) -> Rows:
    """CIFAR-10 as the Hub has it: Parquet files with the columns img and label."""
    for path in sorted(folder.rglob("*.parquet")):
        for row in pq.read_table(path).to_pylist():
            yield "test" if "test" in path.name else "train", grey(io.BytesIO(row["img"]["bytes"])), row["label"]


def pathfinder(folder: Path) -> Rows:
    """The metadata is text, whatever its files are called: a picture's folder, its name, its number and its label."""
    for path in sorted(folder.glob("metadata/*")):
        for home, name, _, label, *_ in map(str.split, path.read_text().splitlines()):
            if (picture := folder / home / name).stat().st_size:
                yield "train", grey(picture), int(label)
            else:
                print(f"left out {picture}, which is empty", file=sys.stderr)


def retrieval(folder: Path) -> Rows:
    """The first 4,000 bytes of each text, with the token 256 between them. A text is written as Python's bytes."""
    for split, name in {"train": "train", "validation": "eval", "test": "test"}.items():
        with (folder / f"new_aan_pairs.{name}.tsv").open(encoding="utf-8") as lines:
            for label, _, _, *texts in csv.reader(lines, delimiter="\t"):
                first, second = (ast.literal_eval(text)[:4000] for text in texts)
                yield split, [*first, 256, *second], int(float(label))


def convert(rows: Rows, out: Path) -> None:
    out.mkdir(parents=True)
    with ExitStack() as files:
        writers: dict[str, Any] = {}
        while block := list(islice(rows, 256)):
            for split in {row[0] for row in block}:
                _, inputs, labels = zip(*(row for row in block if row[0] == split), strict=True)
                table = pa.table({"inputs": list(inputs), "targets": list(labels)})
                if split not in writers:
                    writers[split] = files.enter_context(pq.ParquetWriter(out / f"{split}.parquet", table.schema))
                writers[split].write_table(table)


if __name__ == "__main__":
    kinds = {kind.__name__: kind for kind in (speech, image, pathfinder, retrieval)}
    if len(sys.argv) != 4 or sys.argv[1] not in kinds or not Path(sys.argv[2]).is_dir():
        sys.exit(__doc__)
    csv.field_size_limit(2**31 - 1)
    convert(kinds[sys.argv[1]](Path(sys.argv[2])), Path(sys.argv[3]))
