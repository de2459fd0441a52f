import csv
import gzip
import json
import logging
from pathlib import Path

import datasets
import numpy as np
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from seqbench.data.importing.reading import open_reader
from tests.seqbench.importing.conftest import ragged, write_lines

TOKENS = ragged(150)
COLUMNS = {"inputs": TOKENS, "targets": [row[0] % 3 for row in TOKENS]}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
TABLE = "inputs,targets\n" + "".join(f"{' '.join(map(str, row['inputs']))},{row['targets']}\n" for row in ROWS)


def saved(name, text, encoding="utf-8"):
    Path(name).write_bytes(text.encode(encoding))
    return name


def with_quotes(name):
    with Path(name).open("w", newline="") as file:
        csv.writer(file).writerows([list(COLUMNS), *([str(row["inputs"]), row["targets"]] for row in ROWS)])


def mapped(name):
    datasets.Dataset.from_dict(COLUMNS).save_to_disk(name)
    datasets.load_from_disk(name).map(lambda row: row)


SOURCES = {
    "folder": mapped,
    "a.parquet": lambda name: pa.parquet.write_table(pa.table(COLUMNS), name, row_group_size=7),
    "a.arrow": lambda name: pa.feather.write_feather(pa.table(COLUMNS), name),
    "a.json": lambda name: saved(name, json.dumps(ROWS, indent=1)),
    "a.jsonl.gz": lambda name: Path(name).write_bytes(gzip.compress("\n".join(map(json.dumps, ROWS)).encode())),
    "windows.jsonl": lambda name: saved(name, "\r\n\r\n".join(map(json.dumps, ROWS)), "utf-8-sig"),
    "a [1].csv": lambda name: saved(name, TABLE),
    "lists.csv": with_quotes,
    "EXCEL.CSV": lambda name: saved(name, (TABLE + ",\n,\n\n").replace("\n", "\r\n"), "utf-8-sig"),
    "europe.csv": lambda name: saved(name, "sep=;\n" + TABLE.replace(",", ";")),
    "mac.csv": lambda name: saved(name, "\r" + TABLE.replace("\n", "\r").replace("inputs,targets", "Inputs, TARGETS")),
    "unnamed.csv": lambda name: saved(name, TABLE.replace("\n", ",,\n")),
    "a.tsv": lambda name: saved(name, TABLE.replace(",", "\t")),
}


@pytest.mark.parametrize("name", SOURCES)
def test_every_format_gives_the_same_rows(imported, name):
    SOURCES[name](name)
    wanted = imported(write_lines("plain.jsonl", ROWS), out="plain").folder
    assert imported(name).folder.content_hash == wanted.content_hash


def test_splits_come_from_the_seed_and_lose_no_row(imported):
    found = imported(write_lines("a.jsonl", ROWS), "--test", 40)
    assert tuple(found.folder.rows) == (95, 15, 40)
    back = []
    for split in ("train", "validation", "test"):
        rows = [{"inputs": x[x != 9].tolist(), "targets": y.item()} for x, y in zip(*found.rows(split), strict=True)]
        assert [ROWS.index(row) for row in rows] == sorted(map(ROWS.index, rows))
        back += rows
    assert sorted(map(ROWS.index, back)) == list(range(150))
    assert imported("a.jsonl", "--test", 40, "--seed", 1, out="other").folder.content_hash != found.folder.content_hash
    assert found.err == ""


def test_the_source_s_splits_are_kept_and_shared_rows_are_counted(imported):
    parts = {"train": slice(100), "test": slice(97, 150), "unsupervised": slice(5)}
    splits = {name: datasets.Dataset.from_list(ROWS[rows]) for name, rows in parts.items()}
    datasets.DatasetDict(splits | {"val": datasets.Dataset.from_list([ROWS[-1]])}).save_to_disk("source")
    found = imported("source")
    assert tuple(found.folder.rows) == (100, 1, 53)
    assert found.rows("test")[1][:, 0].tolist() == COLUMNS["targets"][97:]
    assert "3 of the 53 test rows have the same inputs as a train row" in found.err
    assert "1 of the 53 test rows have the same inputs as a validation row" in found.err
    assert "left out, such as unsupervised" in found.err


def test_a_spreadsheet_s_text_stays_text(imported):
    labels = ["NA", "null", "007", "=1+1", "café"]
    text = "text\tlabel\r\n" + "".join(f'"line {i}\r\n""é"""\t{labels[i % 5]}\r\n' for i in range(20))
    for encoding in ("utf-16", "cp1252"):
        found = imported(
            saved("a.txt", text, encoding), "--format", "tsv", "--encoding", encoding, "--read", "bytes", out=encoding
        )
        assert found.vocabulary["labels"] == sorted(labels)
        assert bytes(found.rows("train")[0][0].tolist()[:12]).decode().endswith('\r\n"é"')


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.csv", TABLE + "\n1 2,0,5\n", [], "a.csv, row 153 has more than the header's 2 cells"),
        ("a.csv", "inputs,targets\n1,2,3\n4,5,6\n", [], "row 2 has more than the header's 2 cells"),
        ("a.csv", TABLE + '"1 2" 3,0\n1 2,1\n', [], "row 152 has a stray quote"),
        ("a.csv", TABLE + '"1 2,0\n1 2,1\n', [], "row 152 has a stray quote"),
        ("a.csv", TABLE + "1 2\n", [], "row 152: targets is empty"),
        ("a.csv", TABLE + ",1\n", [], "row 152: inputs is empty"),
        ("a.csv", TABLE + "1 x,1\n", [], "row 152: inputs is '1 x', which is not a number"),
        ("a.csv", TABLE * 1 + "1 2,1\n" * 60 + "1 -2,1\n", [], "row 212: inputs has -2"),
        ("a.csv", TABLE * 1 + "1 2,1\n" * 60 + "1 2,1.5\n", [], "row 212: targets is 1.5, which does not look like"),
        ("a.csv", "x;y\n1 2;0,5\n", [], "row 2: y is 0,5, which does not look like a label: write decimals with"),
        ("a.csv", "x0;x1;y\n0,5;1;a\n", ["--inputs", "x*"], "write decimals with a point"),
        ("a.csv", 'x,y\n"1,2,3",a\n', [], "and lists as [1, 2] or 1 2"),
        ("a.csv", "x,y\n[0.1 0.2 ... 0.9],a\n", [], "it was shortened"),
        ("a.csv", "x,y\n0.1 NA 0.9,a\n", [], "row 2: x is '0.1 NA 0.9', which is not a number"),
        ("a.csv", TABLE, ["--length", 8], "steps, and a row may have 8: give a larger --length, or add --cut"),
        ("a.csv", TABLE, ["--targets", "target"], "Did you mean 'targets'?"),
        ("a.csv", "a,b\n1,2\n", [], "name the inputs' column with --inputs"),
        ("a.csv", "text,stars\nfine,2\n", [], "name the targets' column with --targets"),
        ("a.csv", "x,x,y\n1,2,3\n", [], "has 2 columns named 'x'"),
        ("a.csv", "x,y\n" + "1 2,a\n" * 9, [], "every label in y is 'a'"),
        ("a.csv", "x,y\n1 2,a\n", [], "too few"),
        ("a.csv", "x,y\n", [], "has no rows"),
        ("a.csv", "", [], "has no rows"),
        ("a.csv", TABLE.encode("utf-16"), [], "is not utf-8 text"),
        ("a.csv", TABLE.encode() + b"caf\xe9,1\n", [], "pass --encoding"),
        ("a.csv", TABLE, ["--encoding", "klingon"], "unknown encoding"),
        ("a.jsonl", '{"x": [1], "y": 0}\n\n{"x": [1, "y": 0}\n', [], "a.jsonl, line 3 is not JSON"),
        ("a.jsonl", '{"x": [1, 2], "y": [0, 1]}\n{"x": [1, 2], "y": [0, 1, 1]}', [], "line 2: y has 3 labels for 2"),
        ("a.jsonl", '{"x": [1.5, 2], "y": 0}\n{"x": [1, NaN], "y": 1}', [], "line 2: x has a missing or infinite"),
        ("a.jsonl", '{"x": [1, 2], "y": 0}\n{"x": [1, null], "y": 1}', [], "line 2: x is [1, None]"),
        ("a.jsonl", '{"x": [[1, 2]], "y": 0}\n{"x": [[1, 2, 3]], "y": 1}', [], "line 2: x has 3 numbers a step"),
        ("a.jsonl", '{"x": [1, 2], "y": [-100, -100]}', [], "line 1: y has nothing to score"),
        ("a.jsonl", '{"x": {"bytes": 1}, "y": 0}', [], "line 1: x holds objects"),
        ("a.jsonl", '{"text": "a\\ud800"}', [], "line 1: text has half of a surrogate pair"),
        ("a.jsonl", '{"x": [0.5, 1]}', [], "only tokens or text have a next token"),
        ("a.parquet", "not Parquet", [], "cannot read a.parquet as parquet"),
        ("a.xlsx", "", [], "save its sheet as CSV"),
        ("a.dat", "", [], "pass --format"),
        ("a.txt", "text", ["--tokenizer", "a.txt"], "must be a tokenizer.json"),
    ],
    ids=lambda value: str(value)[-30:],
)
def test_what_is_wrong_is_named_and_nothing_is_written(cli, name, content, flags, message):
    Path(name).write_bytes(content if isinstance(content, bytes) else content.encode())
    code, out, err = cli("import", name, "--out", "data", *flags)
    assert (code, out, Path("data").exists()) == (2, "", False)
    assert message in err


def test_what_is_cut_or_passed_over_is_counted(imported):
    found = imported(saved("a.csv", TABLE + "\n,\n"), "--length", 8, "--cut")
    assert f"{sum(len(row) > 8 for row in TOKENS)} rows were cut to their first 8 steps" in found.err
    assert "2 empty rows were passed over" in found.err
    assert found.folder.task.length == 8


def test_cells_are_never_taken_for_numbers_or_truths(imported):
    rows = "".join(f"{i:030b},{['TRUE', '01', '1.10', '1.1'][i % 4 if i > 130 else 0]}\n" for i in range(200))
    found = imported(saved("a.csv", f'"x; as; bits",y\n{rows},\n'), "--predict", "row-label")
    assert (found.folder.task.length, found.folder.task.ragged) == (30, False)
    assert found.vocabulary["labels"] == ["01", "1.1", "1.10", "TRUE"]


def test_a_table_as_pandas_saves_it(imported):
    import pandas as pd

    tags = {"tokens": [["it's", f"w{i}", "."] for i in range(20)], "labels": [np.array(["O", "B-X", "O"])] * 20}
    pd.DataFrame(tags).to_csv("tags.csv")
    found = imported("tags.csv", out="tags").vocabulary
    assert (found["words"][:3], found["labels"]) == (["it's", "w0", "."], ["B-X", "O"])
    pd.DataFrame({"a": np.arange(20), "b": 1.5, "y": np.arange(20) % 2.0}).to_csv("wide.csv")
    task = imported("wide.csv", "--inputs", "*").folder.task
    assert (task.length, task.goal, task.outputs) == (2, "row-label", 2)


@pytest.mark.parametrize(
    ("paths", "flags", "rows"),
    [
        (["train_test_split/train", "train_test_split/test"], [], (18, 2, 20)),
        (["train/a-test", "test/the-train", "dev"], [], (20, 20, 20)),
        (["all", "test"], [], (18, 2, 20)),
        (["emma", "the-train"], ["--one-split"], (32, 4, 4)),
    ],
)
def test_splits_by_name(imported, paths, flags, rows):
    for place, path in enumerate(paths):
        write_lines(f"source/{path}.jsonl", ROWS[20 * place :][:20])
    assert tuple(imported("source", *flags).folder.rows) == rows


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.tsv",
            "text\tlabel\n" + 'one\t0\n"two\t1\nthree"\t1\n' * 9,
            "a.tsv, row 3 has a cell that looks like several",
        ),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}\n' * 9, "labels is the same as the inputs"),
        ("a.csv", "x,y\n" + "".join(f"1 {i},{i * 99}\n" for i in range(20)), "gives 1,882 classes for 20 rows"),
    ],
    ids=["quotes", "unshifted", "quantities"],
)
def test_what_is_probably_not_meant_gets_a_warning(imported, name, content, message):
    assert message in imported(saved(name, content)).err


def test_a_test_split_without_labels_is_refused(cli):
    write_lines("glue/train.jsonl", ROWS)
    write_lines("glue/test.jsonl", [{"inputs": [1], "targets": -1}])
    assert "stands for no label" in cli("import", "glue", "--out", "data").err


def test_plain_quotes(imported):
    found = imported(
        saved("a.tsv", "text\tlabel\n" + "".join(f'"{i}" said\t{i % 2}\n' for i in range(9))), "--no-quoting"
    )
    assert found.rows("test")[0][0, 0] == ord('"')


def test_a_folder_is_verified_repaired_and_never_replaced_unasked(cli, imported):
    first = imported(write_lines("a.jsonl", ROWS)).folder.content_hash
    assert datasets.load_from_disk("data")["test"].num_rows == 15
    Path("data/vocabulary.json").write_text("{}")
    assert "vocabulary.json does not agree" in cli("verify", "data").err
    Path("data/vocabulary.json").unlink()
    next(Path("data/train").glob("*.arrow")).unlink()
    assert imported("a.jsonl").folder.content_hash == first
    assert cli("verify", "data").code == 0

    write_lines("a.jsonl", [{"inputs": [1, 1], "targets": 0}, *ROWS[1:]])
    assert "holds a different dataset" in cli("import", "a.jsonl", "--out", "data").err
    assert imported("a.jsonl", "--overwrite").folder.content_hash != first
    assert "needs no import" in cli("import", "data", "--out", "again").err


def test_an_import_leaves_the_libraries_settings_as_they_were(imported):
    usual, verbosity = csv.field_size_limit(1000), datasets.logging.get_verbosity()
    imported(saved("a.csv", TABLE))
    assert csv.field_size_limit(usual) == 1000
    assert datasets.logging.get_verbosity() == verbosity < logging.CRITICAL


def test_a_row_group_of_parquet_is_not_read_whole(tmp_path):
    numbers = pa.array(np.random.default_rng(0).random(2**24, np.float32))
    pa.parquet.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(numbers, 2**10)}), tmp_path / "a.parquet")
    before = pa.total_allocated_bytes()
    with open_reader("parquet", None, True) as reader:
        held = [pa.total_allocated_bytes() - before for _ in reader.records(tmp_path / "a.parquet", ["x"])]
    assert (len(held), max(held) < numbers.nbytes / 4) == (2**14, True)


@pytest.mark.parametrize("title", ["My results,\n\n", "My results\n"])
def test_a_title_is_not_taken_for_the_only_column(cli, title):
    Path("a.csv").write_text(title + TABLE)
    code, _, err = cli("import", "a.csv", "--out", "data")
    assert (code, "title above the columns' names" in err) == (2, True), err
