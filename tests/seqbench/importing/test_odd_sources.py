import json
from pathlib import Path

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest

from tests.seqbench.importing.conftest import ragged, write_lines

TOKENS = [[token + 1 for token in row] for row in ragged(30)]
WORDS = [[f"w{token}" for token in row] for row in TOKENS]
TEXTS = [f"film {i} was, well, w{7 * i}" for i in range(30)]
STEPS = np.random.default_rng(0).integers(1, 99, (30, 4, 2)) / 8
LABELS = [i % 2 for i in range(30)]
SIDES = ["o", "x"] * 15


def padded(rows, value):
    return [row + [value] * (14 - len(row)) for row in rows]


def lines(name="a.jsonl", **columns):
    return write_lines(name, [dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True)])


def text(name, content):
    Path(name).parent.mkdir(exist_ok=True)
    Path(name).write_text(content)
    return name


def table(name="a.csv", above="", sep=",", **columns):
    return text(name, above + pd.DataFrame(columns).to_csv(index=False, sep=sep))


def arrow(**columns):
    pa.feather.write_feather(pa.table(columns), "a.arrow")
    return "a.arrow"


def indexed(index, **columns):
    pd.DataFrame(columns).set_index(index).to_parquet("a.parquet")
    return "a.parquet"


def array(values):
    np.save("a.npy", values)
    return "a.npy"


SAME = {
    "tokens padded with -1": ({"x": TOKENS}, lambda: [table(x=padded(TOKENS, -1)), "--padding", "-1"]),
    "tags of padded words": (
        {"x": WORDS, "y": WORDS},
        lambda: [lines(x=padded(WORDS, "<p>"), y=padded(WORDS, "O")), "--padding", "<p>"],
    ),
    "tags without the inputs' padding": (
        {"x": TOKENS, "y": WORDS},
        lambda: [lines(x=padded(TOKENS, 0), y=WORDS), "--padding", 0],
    ),
    "tags of the words that are not dropped": (
        {"x": WORDS, "y": WORDS},
        lambda: [table(x=[f"( {' '.join(row)} )" for row in WORDS], y=map(" ".join, WORDS)), "--drop=(", "--drop=)"],
    ),
    "another column's mask": (
        {"x": WORDS, "y": LABELS},
        lambda: [lines(x=WORDS, y=LABELS, input_ids=[[1, 0]] * 30, attention_mask=[[1, 0]] * 30), "--inputs", "x"],
    ),
    "a label like a column's name": ({"x": TEXTS, "y": SIDES}, lambda: [table(board=TEXTS, label=SIDES)]),
    "Excel's separator": ({"x": TEXTS, "y": SIDES}, lambda: [table("a.csv", "sep=;\n", ";", a=TEXTS, label=SIDES)]),
    "one column of TSV": ({"x": TEXTS}, lambda: [table("a.tsv", sep="\t", text=TEXTS)]),
    "commas in TSV": ({"x": TEXTS, "y": SIDES}, lambda: [table("a.tsv", review=TEXTS, label=SIDES)]),
    "a name of two lines": ({"x": TEXTS, "y": SIDES}, lambda: [table(sep=";", x=TEXTS, **{"a\nb": 1}, y=SIDES)]),
    "R's X beside x": ({"x": TOKENS, "y": SIDES}, lambda: [table(X=range(30), x=TOKENS, y=SIDES)]),
    "NumPy's steps in a cell": ({"x": STEPS.tolist(), "y": SIDES}, lambda: [table(x=list(STEPS), y=SIDES)]),
    "letters with spaces": ({"x": [*map(list, TEXTS)], "y": SIDES}, lambda: [table(x=map(list, TEXTS), y=SIDES)]),
    "lists of words among empty ones": ({"x": WORDS}, lambda: [table(x=[*WORDS, *[[]] * 30])]),
    "Excel's exponents": (
        {"x": TOKENS, "y": [float(f"{i}e-5") for i in range(1, 31)]},
        lambda: [table(x=TOKENS, y=[f"{i}E-05" for i in range(1, 31)])],
    ),
    "savetxt's labels": (
        {"x": STEPS[..., 0].clip(0, 0.9).tolist(), "y": [i % 12 for i in range(30)]},
        lambda: [np.savetxt("a.csv", np.c_[np.arange(30) % 12, STEPS[..., 0].clip(0, 0.9)], delimiter=",") or "a.csv"],
    ),
    "a JSON list of texts": ({"x": TEXTS}, lambda: [text("a.json", json.dumps(TEXTS))]),
    "a JSON list of lists": ({"x": TOKENS}, lambda: [text("a.json", json.dumps(TOKENS))]),
    "odd keys in another column": (
        {"x": TOKENS, "y": SIDES},
        lambda: [lines(x=TOKENS, y=SIDES, about=[{"k": 1, "K": 2}] * 30)],
    ),
    "views and bytes": (
        {"x": TEXTS, "y": SIDES},
        lambda: [arrow(x=pa.array(TEXTS, pa.string_view()), y=pa.array(SIDES, pa.binary()))],
    ),
    "lists of categories": (
        {"x": WORDS},
        lambda: [arrow(x=pa.array(WORDS, pa.list_(pa.dictionary(pa.int8(), pa.string()))))],
    ),
    "tensors": (
        {"x": STEPS.tolist(), "y": SIDES},
        lambda: [arrow(x=pa.FixedShapeTensorArray.from_numpy_ndarray(STEPS), y=SIDES)],
    ),
    "labels as pandas' index": ({"x": TOKENS, "y": SIDES}, lambda: [indexed("y", x=TOKENS, y=SIDES)]),
    "a named index": ({"x": TOKENS, "y": SIDES}, lambda: [indexed("id", id=TEXTS, row=TOKENS, y=SIDES)]),
    "an index that was kept": ({"x": TOKENS}, lambda: [arrow(row=TOKENS, __index_level_0__=LABELS)]),
    "NumPy's texts": ({"x": TEXTS}, lambda: [array(TEXTS)]),
    "the next token beside labels": (
        {"x": TOKENS},
        lambda: [lines(x=TOKENS, y=[[{"a": 1}]] * 30), "--predict", "NEXT", "--targets", "y"],
    ),
}


@pytest.mark.parametrize("case", SAME)
def test_an_odd_source_gives_what_its_plain_form_gives(imported, case):
    columns, source = SAME[case]
    wanted, found = imported(lines("plain.jsonl", **columns), out="plain"), imported(*source())
    assert (found.folder.content_hash, found.vocabulary) == (wanted.folder.content_hash, wanted.vocabulary)
    assert found.folder.task.params == wanted.folder.task.params


def folder(*files):
    return Path(files[0]).parts[0]


REFUSED = {
    "--targets names 2 columns": lambda: [lines(x=TOKENS, y1=LABELS, y2=LABELS), "--targets", "y*"],
    "name the targets' column": lambda: [lines(x=TOKENS, y=TOKENS), "--inputs", "y"],
    "unknown column '2-9'": lambda: [table(y=LABELS, a=0.5, b=1.5), "--inputs", "2-9"],
    "which --targets next is not": lambda: [lines(x=TOKENS, y=LABELS), "--targets", "next", "--predict", "row-label"],
    "--padding is for rows": lambda: [array(np.arange(999)), "--padding", 0],
    "test.csv has the column 'p2'": lambda: [
        folder(table("a/train.csv", p0=1, p1=2, y=LABELS), table("a/test.csv", p0=1, p1=2, p2=3, y=LABELS)),
        *("--inputs", "p*"),
    ],
    "2.jsonl has the column 'y'": lambda: [folder(lines("a/1.jsonl", x=TOKENS), lines("a/2.jsonl", x=TOKENS, y=SIDES))],
    "configurations (data/de, data/en)": lambda: [
        folder(*(lines(f"a/data/{name}/train.jsonl", x=TOKENS) for name in ("de", "en")))
    ],
    "line 2: x is '[np.int64(": lambda: [table(x=[list(np.array(row)) for row in TOKENS], y=LABELS)],
    "line 2: x is 'c(1, 2)', which is not numbers": lambda: [table(x="c(1, 2)", y=LABELS)],
    "line 2: x is '1;2', which is not numbers": lambda: [table(x="1;2", y=LABELS)],
    "line 31: x is \"['a', 'b\", which has a gap": lambda: [table(x=[*WORDS[1:], "['a', 'b"], y=LABELS)],
    "line 31: x is '[[1, 2], [3, 4', which": lambda: [table(x=[*STEPS[1:].tolist(), "[[1, 2], [3, 4"], y=LABELS)],
    "line 31: x is among whole numbers that": lambda: [table(x=[*TOKENS[1:], "1 7.0"], y=LABELS)],
    "line 30: text has another type": lambda: [lines(text=[*TEXTS[1:], {"a": 1}], y=LABELS)],
    "line 1: x has another type": lambda: [lines(x=[[1, 2], *STEPS[1:].tolist()], y=LABELS)],
    "line 3: y has another type": lambda: [lines(x=TOKENS, y=[0, 1, True] * 10)],
    "line 4: the label '<NA>' often": lambda: [table(x=TOKENS, y=["a", "b", "<NA>"] * 10)],
    "line 4: the label '#VALUE!' often": lambda: [table(x=TOKENS, y=["a", "b", "#VALUE!"] * 10)],
    "line 7: Expected Number of Columns": lambda: [text("a.csv", 'Title\nx,y\n\n"1\n\n2",0\n1,0,3\n')],
    "line 5: y is empty": lambda: [text("a.csv", 'x,y,z\n"1 2\n","\n0",a\n1 3,,a\n')],
    "line 1: attention_mask is [1, None]": lambda: [lines(x=[[1, 2]], attention_mask=[[1, None]])],
}


@pytest.mark.parametrize("message", REFUSED)
def test_what_would_be_misread_is_refused(cli, message):
    code, _, err = cli("import", *REFUSED[message](), "--out", "data")
    assert code == 2
    assert message in err


def test_what_may_stand_for_nothing_is_counted(imported):
    assert "line 31: text seems to be missing" in imported(table(text=[*TEXTS[1:], "NA"], y=LABELS)).err
    found = imported(lines(x=[[1, 2]] * 30, y=[[i / 8, -100] for i in range(30)]), out="steps")
    assert "line 1: a target of -100 is scored as a number (30 in all)" in found.err


def test_what_is_decided_without_proof_is_told(imported):
    assert "the first row is taken for the header" in imported(text("a.csv", "ACGT\nTTGA\n" * 9)).err
    found = imported(lines(x=[[0, 0, i + 0.5] for i in range(30)], y=LABELS), "--padding", 0, out="signals")
    assert "line 1: padding at a row's start is kept (60 in all)" in found.err


def test_one_split_merges_configurations(imported):
    source = folder(*(lines(f"a/{name}/train.jsonl", x=TOKENS) for name in ("de", "en")))
    assert sum(imported(source, "--one-split").folder.rows) == 60


def test_brackets_and_spaces_that_are_text_stay_text(imported):
    found = imported(table(x=[f'["Hi"] {i}' for i in range(30)], y="[CLS] [SEP]"), "--read", "words", out="words")
    assert (found.vocabulary["words"][:2], found.vocabulary["labels"]) == (['["Hi"]', "0"], ["[CLS]", "[SEP]"])
    assert imported(lines(x=[[1, 2, 3]] * 30, y=[[" ", "\n", "a"]] * 30)).vocabulary["labels"] == ["\n", " ", "a"]


@pytest.mark.parametrize("size", [16, 17, 50])
def test_a_long_line_is_cut_between_words(imported, monkeypatch, size):
    source = text("a.txt", " ".join(["alpha", '["beta"]', "\ufeffgamma"] * 99))
    wanted = imported(source, "--read", "words", "--length", 9, out="whole")
    monkeypatch.setattr("seqbench.data.importing.tables._TEXT_BYTES", size)
    found = imported(source, "--read", "words", "--length", 9)
    assert (found.folder.content_hash, found.vocabulary) == (wanted.folder.content_hash, wanted.vocabulary)
    assert len(found.vocabulary["words"]) == 3
