import bz2
import csv
import gzip
import json
import lzma
from pathlib import Path

import datasets
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pyarrow.parquet
import pytest

from seqbench.data.importing.parsing import database
from seqbench.data.importing.tables import open_table
from seqbench_generators.task import SPLITS
from tests.seqbench.importing.conftest import ragged, write_lines

TOKENS = ragged(150)
COLUMNS = {"inputs": TOKENS, "targets": [row[0] % 3 for row in TOKENS]}
ROWS = [dict(zip(COLUMNS, row, strict=True)) for row in zip(*COLUMNS.values(), strict=True)]
TABLE = "inputs,targets\n" + "".join(f"{' '.join(map(str, row['inputs']))},{row['targets']}\n" for row in ROWS)
WORDS = "text,label\n" + "".join(f"text {i},{['pos', 'neg'][i % 2]}\n" for i in range(30))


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
    "a[1] b::c'.csv": lambda name: saved(name, TABLE.replace(",", "|")),
    "space.csv": lambda name: saved(name, "".join(f'{b}, "{a}"\n' for a, b in csv.reader(TABLE.splitlines()))),
    "title.csv": lambda name: saved(name, "My results\n\n" + TABLE),
    "title-row.csv": lambda name: saved(name, "My results,\n,\n" + TABLE),
    "twice.csv": lambda name: saved(name, TABLE.replace("\n", "\r\n", 9) + "\ufeffinputs,targets\n"),
    "a.csv.bz2": lambda name: Path(name).write_bytes(bz2.compress(TABLE.encode())),
    "a.json.xz": lambda name: Path(name).write_bytes(lzma.compress(json.dumps(ROWS).encode())),
    "index.parquet": lambda name: pd.DataFrame(COLUMNS, index=[f"r{i}" for i in range(150)]).to_parquet(name),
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
        flags = "--format", "tsv", "--encoding", encoding, "--read", "bytes", "--predict", "row-label"
        found = imported(saved("a.txt", text, encoding), *flags, out=encoding)
        assert "line 2: the label 'NA' often stands for no label (4 in all)" in found.err
        assert found.vocabulary["labels"] == sorted(labels)
        assert bytes(found.rows("train")[0][0].tolist()[:11]).decode() == 'line 0\n"é"'


@pytest.mark.parametrize(
    ("name", "content", "flags", "message"),
    [
        ("a.csv", TABLE + "\n1 2,0,5\n", [], "line 153: Expected Number of Columns: 2 Found: 3"),
        ("a.csv", "inputs,targets\n1,2,3\n4,5,6\n", [], "line 2: Expected Number of Columns: 2 Found: 3"),
        ("a.csv", TABLE + '"1 2" 3,0\n1 2,1\n', [], "line 152: Value with unterminated quote"),
        ("a.csv", TABLE + '"1 2,0\n1 2,1\n', [], "line 152: Value with unterminated quote"),
        ("a.csv", TABLE + "1 2\n", [], "line 152: Expected Number of Columns: 2 Found: 1"),
        ("a.csv", TABLE + ",1\n", [], "line 152: inputs is empty"),
        (
            "a.csv",
            WORDS + '\n"a\n\nb",pos\nc, \nd,\n',
            [],
            "line 36: label is empty: fill it in, or remove the row (2 in",
        ),
        ("a.csv", TABLE + "1 x,1\n", [], "line 152: inputs is '1 x', which is not numbers"),
        ("a.csv", TABLE + "1 2,1\n" * 60 + "1 -2,1\n", [], "line 212: inputs is '1 -2', which is not tokens"),
        ("a.csv", TABLE + "1 2,1\n" * 60 + "1 2,1.5\n", [], "line 212: the label '1.5' is no whole number"),
        ("a.csv", TABLE + "1 2,NA\n" * 60, [], "line 152: the label 'NA' often stands for no label (60 in all)"),
        ("a.csv", WORDS + "x,NA\n", [], "line 32: the label 'NA' often stands for no label"),
        ("a.csv", TABLE + "1 2,-1\n" * 60, [], "line 152: the label '-1' often stands for no label"),
        ("a.csv", "x;y\n1 2;0,5\n", [], "line 2: the label '0,5' looks like a quantity: write decimals with"),
        ("a.csv", "x0;x1;y\n0,5;1;a\n", ["--inputs", "x*"], "write decimals with a point"),
        ("a.csv", "x0,x1,y\n1,2,a\n1,,b\n", ["--inputs", "x*"], "line 3: x0 to x1 has a missing"),
        ("a.csv", 'x,y\n"1,2,3",a\n', [], "and lists whole, as [1, 2] or 1 2"),
        ("a.csv", "x,y\n[0.1 0.2 ... 0.9],a\n", [], "and lists whole"),
        ("a.csv", "x,y\n0.1 NA 0.9,a\n", [], "line 2: x has a missing or infinite value"),
        ("a.csv", TABLE, ["--length", 8], "has over 8 steps: give a larger --length, or add --cut"),
        ("a.csv", TABLE + "1 2 " * 9999 + ",1\n", [], "line 152 is so long that all would be padded to its 19,998"),
        ("a.csv", "1,2,3\n4,5,6\n", [], "name the inputs' column with --inputs"),
        ("a.csv", "0.5,2.5,1\n4.5,5.5,0\n", [], "name the inputs' column with --inputs"),
        ("a.csv", WORDS[11:].replace(" ", "-"), ["--inputs", 1, "--targets", 2], "if that is a row, pass --header 0"),
        ("a.csv", "a fine film\na dull one\n", [], "pass --header or --separator"),
        ("a.tsv", WORDS.replace("text,label", "review,mood"), [], "pass --header or --separator"),
        ("a.csv.gz", gzip.compress(TABLE.encode())[:-40], [], "cannot read a.csv.gz as csv: Compressed file ended"),
        ("a.csv.gz", gzip.compress(TABLE.encode())[:20] + bytes(range(99)), [], "cannot read a.csv.gz as csv"),
        ("a.csv.xz", TABLE, [], "cannot read a.csv.xz as csv"),
        ("a.npz", TABLE, [], "cannot read a.npz as npz"),
        ("a.npy", TABLE, [], "cannot read a.npy as npy"),
        ("a.arrow", TABLE, [], "cannot read a.arrow as arrow"),
        ("a.txt", TABLE.encode("utf-16-le"), [], "it has NUL characters, as UTF-16 has"),
        ("a.jsonl", '{"x": [1]}\n\n{"x": [1], "y": 0}\n', [], "a.jsonl, line 1: y is empty"),
        ("a.jsonl", '{"x": [1, 2], "y": 1}\n{"x": [1, 2.0], "y": 0}', [], "a.jsonl: x is among whole numbers that"),
        ("a.jsonl", '{"x": [1, 2], "y": 0}\n' * 9 + '{"x": [1, "n/a"], "y": 1}', [], "line 10: x is ['1', 'n/a']"),
        ("a.csv", "x,y\n1 2,1\n1 2.0,0\n", [], "line 3: x is among whole numbers that have a point"),
        ("a.csv", 'x,y\n"[1,2]",a\n"[1,,2]",b\n', [], "line 3: x is '[1,,2]', which has a gap"),
        ("a.csv", 'x,y\n"[1,2]",a\n"[ ,1,2]",b\n', [], "line 3: x is '[ ,1,2]', which has a gap"),
        ("a.csv", 'x,y\n"[[1],[2]]",a\n"[[1],,[2]]",b\n', [], "line 3: x is '[[1],,[2]]', which has a gap"),
        (
            "a.jsonl",
            "".join(f'{{"x": [1, 2], "y": {2**200 + k % 2}}}\n' for k in range(9)),
            [],
            "too large to be exact",
        ),
        ("a.jsonl", '{"x": [1, 2], "y": 0}\n[1]\n', [], "line 2 is not a JSON object"),
        ("a.jsonl", '{"x": [1, 2, 0, 0], "y": 0}\n', [], "line 1: a row begins or ends with a run of a value"),
        ("a.jsonl", '{"x": [0, 0, 1, 2]}\n', [], "pass --padding VALUE, or none (1 in all)"),
        ("a.jsonl", '{"x": [1, 2], "y": 0}\n', ["--padding", "pad"], "--padding must be a number"),
        ("a.csv", TABLE, ["--targets", "target"], "Did you mean 'targets'?"),
        ("a.csv", "a,b\n1,2\n", [], "name the inputs' column with --inputs"),
        ("a.csv", "text,stars\nfine,2\n", [], "name the targets' column with --targets"),
        ("a.csv", "x,x,y\n1,2,3\n", [], "has 2 columns named 'x'"),
        ("a.csv", "x,y\n" + "1 2,a\n" * 9, [], "every label in y is 'a'"),
        ("a.csv", "x,y\n1 2,a\n2 1,b\n", [], "too few"),
        ("a.csv", "x,y\n", [], "has no rows"),
        ("a.csv", "", [], "has no rows"),
        ("a.csv", TABLE.encode("utf-16"), [], "is text in another encoding"),
        ("a.csv", TABLE.encode() + b"caf\xe9,1\n", [], "pass --encoding"),
        ("a.csv", TABLE, ["--encoding", "klingon"], "unknown encoding"),
        ("a.jsonl", '{"x": [1], "y": 0}\n\n{"x": [1, "y": 0}\n', [], "a.jsonl, line 3 is not a JSON object"),
        (
            "a.jsonl",
            '{"x": [1, 2], "y": [0, 1]}\n{"x": [1, 2], "y": [0, 1, 1]}',
            [],
            "line 2: y is [0, 1, 1], which is not as long",
        ),
        ("a.jsonl", '{"x": [1.5, 2], "y": 0}\n{"x": [1, NaN], "y": 1}', [], "line 2: x has a missing or infinite"),
        ("a.jsonl", '{"x": [1, 2], "y": 0}\n{"x": [1, null], "y": 1}', [], "line 2: x is [1, None]"),
        (
            "a.jsonl",
            '{"x": [[1, 2]], "y": 0}\n{"x": [[1, 2, 3]], "y": 1}',
            [],
            "line 2: x is [[1, 2, 3]], which differs from the first",
        ),
        ("a.jsonl", '{"x": [1, 2], "y": [-100, -100]}', [], "line 1: y is [-100, -100], which leaves nothing to score"),
        ("a.jsonl", '{"x": {"bytes": 1}, "y": 0}', [], "which holds objects"),
        ("a.jsonl", '{"text": "a\\ud800"}', [], "line 1 is not a JSON object"),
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
    found = imported(saved("a.csv", TABLE + "\n,\n , \n"), "--length", 8, "--cut")
    assert f"line 2: a row is cut to its first 8 steps ({sum(len(row) > 8 for row in TOKENS)} in all)" in found.err
    assert "line 153: an empty row is passed over (2 in all)" in found.err
    assert found.folder.task.length == 8


def test_cells_are_never_taken_for_numbers_or_truths(imported):
    rows = "".join(f"{i:030b},{['TRUE', '01', '1.10', '1.1'][i % 4 if i > 130 else 0]}\n" for i in range(200))
    found = imported(saved("a.csv", f'"x; as; bits",y\n{rows},\n'), "--predict", "row-label")
    assert (found.folder.task.length, found.folder.task.ragged) == (30, False)
    assert found.vocabulary["labels"] == ["01", "1.1", "1.10", "TRUE"]


def test_a_table_as_pandas_saves_it(imported):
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
            "a.tsv, line 3: a cell looks like several rows",
        ),
        ("a.jsonl", '{"input_ids": [1, 2, 3], "labels": [-100, 2, 3]}\n' * 9, "labels is the same as the inputs"),
        ("a.csv", "x,y\n" + "".join(f"1 {i},{i * 99}\n" for i in range(20)), "gives 1,882 classes for 20 rows"),
        ("a.csv", 'text\na\n\n"b\nc"\nd\ne\n', "a.csv, line 4: a cell looks like several rows"),
        ("a.csv", "Results\n" + TABLE, "line 2 is the header, and what is above it is passed over"),
        ("a.csv", TABLE + TABLE, "line 152: the header comes again, and is passed over (1 in all)"),
        (
            "a.csv",
            WORDS + "x,Pos\n",
            "line 32: the label 'Pos' differs from another only in how it is typed (1 in all)",
        ),
        ("a.csv", WORDS + "x,psoo\n", "line 32: the label 'psoo' is rare (1 in all)"),
    ],
    ids=["quotes", "unshifted", "quantities", "one column", "title", "header", "case", "slip"],
)
def test_what_is_probably_not_meant_gets_a_warning(imported, name, content, message):
    assert message in imported(saved(name, content)).err


def test_a_test_split_without_labels_is_refused(cli):
    write_lines("glue/train.jsonl", ROWS)
    write_lines("glue/test.jsonl", [{"inputs": [1], "targets": -1}])
    assert "stands for no label" in cli("import", "glue", "--out", "data").err


@pytest.mark.parametrize("separator", ";\t|")
def test_commas_in_the_cells_are_not_taken_for_the_separator(imported, separator):
    table = pd.DataFrame({"text": [f'{i}, said "so"; ok' for i in range(24)], "label": ["a", "b"] * 12})
    table.to_csv("a.csv", index=False)
    wanted = imported("a.csv", out="a").folder.content_hash
    for quoting in (csv.QUOTE_MINIMAL, csv.QUOTE_ALL):
        table.to_csv("b.csv", index=False, sep=separator, quoting=quoting)
        assert imported("b.csv", "--overwrite").folder.content_hash == wanted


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


def test_a_line_past_the_limit_is_named_and_the_csv_module_is_left_as_it_was(cli, monkeypatch):
    monkeypatch.setattr("seqbench.data.importing.parsing._LINE_BYTES", 2**18)
    usual = csv.field_size_limit()
    err = cli("import", saved("a.csv", TABLE + "1 " * 140_000 + ",1\n"), "--out", "data").err
    assert ("line 152: Maximum line size" in err, "Parquet" in err, csv.field_size_limit()) == (True, True, usual)


def test_duckdb_fetches_no_extension():
    settings = database().sql("SELECT value FROM duckdb_settings() WHERE name LIKE 'auto%_known_extensions'")
    assert settings.fetchall() == [("false",), ("false",)]


def test_a_row_group_of_parquet_is_not_read_whole(tmp_path):
    numbers = pa.array(np.random.default_rng(0).random(2**24, np.float32))
    pa.parquet.write_table(pa.table({"x": pa.FixedSizeListArray.from_arrays(numbers, 2**10)}), tmp_path / "a.parquet")
    before = pa.total_allocated_bytes()
    blocks = open_table(tmp_path / "a.parquet", "parquet", None, tmp_path).batches(["x"])
    rows, held = zip(*((len(block), pa.total_allocated_bytes() - before) for block in blocks), strict=True)
    assert (sum(rows), max(held) < numbers.nbytes / 4) == (2**14, True)


def test_a_table_without_a_header_as_the_ucr_archive_has_them(imported):
    steps, labels = np.random.default_rng(0).normal(size=(20, 6)).round(4), np.arange(20) % 2 + 1
    np.savez("a.npz", x=steps, y=labels)
    wanted = imported("a.npz", out="wanted").folder
    assert (sum(wanted.rows), wanted.task.goal, wanted.task.length) == (20, "row-label", 6)
    table = pd.DataFrame(steps).assign(y=labels)
    table[["y", *range(6)]].to_csv("a.tsv", sep="\t", header=False, index=False)
    table.to_csv("last.csv", sep=" ", header=False, index=False)
    table.set_axis(range(7), axis=1).to_csv("numbered.csv", index=False)
    table.set_axis(range(10, 17), axis=1).to_csv("years.csv", index=False)
    for name, *flags in (
        ("a.tsv",),
        ("a.tsv", "--inputs", "2-", "--targets", 1),
        ("last.csv", "--separator", " ", "--targets", 7),
        ("numbered.csv", "--inputs", "[0-5]", "--targets", 6),
        ("years.csv", "--header", 1, "--inputs", "1-6", "--targets", 16),
    ):
        assert imported(name, *flags, "--overwrite").folder.content_hash == wanted.content_hash, name


def test_numpy_s_files_give_what_json_lines_give_and_no_pickle_is_loaded(cli, imported):
    rows = np.random.default_rng(0).integers(0, 99, (40, 9))
    wanted = imported(write_lines("a.jsonl", [{"x": row} for row in rows.tolist()]), out="wanted").folder
    np.save("a.npy", np.asfortranarray(rows.astype(">u2")))
    np.savez_compressed("a.npz", rows)
    for name in ("a.npy", "a.npz"):
        assert imported(name, out=name[2:]).folder.content_hash == wanted.content_hash
    np.save("stream.npy", rows.ravel())
    found = imported("stream.npy", "--length", 9)
    assert sorted(row for split in SPLITS for row in found.rows(split)[1].tolist()) == sorted(rows.tolist())
    np.savez("objects.npz", x=np.array([[1], [1, 2]], object))
    assert "Python objects" in cli("import", "objects.npz", "--out", "objects").err
    np.savez("uneven.npz", x=rows, y=np.arange(39))
    assert "same length" in cli("import", "uneven.npz", "--out", "uneven").err


def test_json_keeps_tiny_numbers_dates_and_accents(imported):
    rows = [{"x": [3e-11, 0.5 + i], "y": ["café", "cafe\u0301", "2020-01-01"][i % 3]} for i in range(30)]
    found = imported(saved("a.json", json.dumps(rows)))
    assert (found.rows("test")[0][:, 0] == np.float32(3e-11)).all()
    assert found.vocabulary["labels"] == ["2020-01-01", "café"]
    dates = [{"text": f"2020-01-{i + 1:02}T00:00:00", "label": i % 2} for i in range(20)]
    inputs = imported(saved("b.json", json.dumps(dates)), out="dates").rows("test")[0]
    assert bytes(inputs[0].tolist()).decode() in [row["text"] for row in dates]


def test_late_rows_decide_too(imported, monkeypatch):
    monkeypatch.setattr("seqbench.data.importing.tables._BLOCK_ROWS", 64)
    rows = "".join(f"{i} 1,{i % 2}\n" for i in range(300)) + "".join(f"{i}.5 1,0.{i}\n" for i in range(30))
    task = imported(saved("a.csv", "x,y\n" + rows)).folder.task
    assert (task.tokens, task.goal) == (None, "row-numbers")


@pytest.mark.parametrize("rows", [1, 7, 8192])
def test_the_hash_is_the_last_release_s_however_the_rows_are_cut(imported, monkeypatch, rows):
    monkeypatch.setattr("seqbench.data.importing.tables._BLOCK_ROWS", rows)
    monkeypatch.setattr("seqbench.data.importing.spool._BLOCK", rows)
    folder = imported(saved("a.csv", TABLE)).folder
    assert (folder.content_hash[:16], folder.task.source_hash[:16]) == ("6ce516f728d57527", "5785f0d9a83e983c")


def test_a_folder_s_configurations_are_not_merged(cli, imported):
    for name in ("cola", "sst2"):
        write_lines(f"glue/{name}/train-00000.jsonl", ROWS)
    assert "several configurations (cola, sst2)" in cli("import", "glue", "--out", "data").err
    assert sum(imported("glue/cola").folder.rows) == 150


@pytest.mark.parametrize("flags", [[], ["--predict", "row-numbers"]])
def test_a_regression_without_test_targets_is_refused(cli, flags):
    write_lines("stsb/train.jsonl", [{"x": row, "y": row[0] / 4} for row in TOKENS])
    write_lines("stsb/test.jsonl", [{"x": [1, 2], "y": -1.0}] * 3)
    assert "stands for no label" in cli("import", "stsb", "--out", "data", *flags).err
