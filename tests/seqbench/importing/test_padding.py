from pathlib import Path

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tokenizers import Tokenizer, models, pre_tokenizers

from seqbench.data.importing.cells import Ragged
from seqbench.data.importing.padding import seem_padded
from tests.seqbench.importing.conftest import ragged, write_lines

ROWS = [[token + 1 for token in row] for row in ragged(60)]


def right(row, value=0):
    return row + [value] * (14 - len(row))


def left(row, value=0):
    return [value] * (14 - len(row)) + row


def tags(row):
    return [token % 2 for token in row]


def reals(row):
    return [token / 4 - 1 for token in row]


FORMS = {
    "labels of -100": (lambda r: {"x": r}, lambda r: {"x": right(r), "labels": right(r, -100)}, ["--targets", "next"]),
    "a mask": (lambda r: {"x": r}, lambda r: {"x": left(r), "attention_mask": left([1] * len(r))}, []),
    "a mask and tags": (
        lambda r: {"x": r, "y": tags(r)},
        lambda r: {"x": right(r), "y": right(tags(r), 7), "attention_mask": right([1] * len(r))},
        [],
    ),
    "a value": (lambda r: {"x": r, "y": r[0] % 2}, lambda r: {"x": left(r, 99), "y": r[0] % 2}, ["--padding", 99]),
    "NaN": (
        lambda r: {"x": reals(r), "y": reals(r)},
        lambda r: {"x": right(reals(r), float("nan")), "y": right(reals(r), None)},
        ["--padding", "nan"],
    ),
    "a word": (
        lambda r: {"x": [f"w{token}" for token in r], "y": r[0] % 2},
        lambda r: {"x": right([f"w{token}" for token in r], "<pad>"), "y": r[0] % 2},
        ["--padding", "<pad>"],
    ),
}


@pytest.mark.parametrize("form", FORMS)
def test_padded_rows_give_the_folder_of_the_same_rows_without_it(imported, form):
    plain, padded, flags = FORMS[form]
    wanted = imported(write_lines("plain.jsonl", map(plain, ROWS)), out="plain").folder
    found = imported(write_lines("padded.jsonl", map(padded, ROWS)), *flags)
    assert (found.folder.content_hash, found.folder.task.floor()) == (wanted.content_hash, wanted.task.floor())
    counted = f"line 1: a step of padding is left out ({sum(14 - len(row) for row in ROWS)} in all)"
    assert counted in found.err or form == "a word"


def test_what_only_seems_to_be_padding_can_be_kept(imported):
    assert not imported(
        write_lines("a.jsonl", [{"x": right(row)} for row in ROWS]), "--padding", "none"
    ).folder.task.ragged


def test_a_prompt_that_is_scored_is_counted(imported):
    rows = [{"x": row, "labels": [-100, -100, *row[2:]]} for row in ROWS]
    assert "despite its -100 (120 in all)" in imported(write_lines("a.jsonl", rows), "--targets", "next").err


@given(st.lists(st.lists(st.integers(0, 2), max_size=6), min_size=1, max_size=5))
def test_seeming_padding_against_a_plain_search(rows):
    def ends_so(row):
        return bool(row) and 1 < row.count(row[-1]) < len(row) and set(row[row.index(row[-1]) :]) == {row[-1]}

    found = seem_padded(Ragged(np.array([token for row in rows for token in row]), np.array([*map(len, rows)])))
    assert found.tolist() == [ends_so(row) or ends_so(row[::-1]) for row in rows]


def test_unknown_tokens_are_counted(imported):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "[UNK]": 1}, "[UNK]"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    tokenizer.save("tokenizer.json")
    Path("a.txt").write_text("a b\n" * 2000)
    assert "a token is unknown (2,000 in all)" in imported("a.txt", "--tokenizer", "tokenizer.json").err


@pytest.mark.parametrize("steps", [list, reals])
def test_padding_counts_in_neither_ess_nor_state_nor_speed(imported, tiny_eval, monkeypatch, steps):
    monkeypatch.setattr("seqbench.train.speed._step_seconds", lambda step, device: 1.0)
    write_lines("a.jsonl", [{"x": steps(row[:6]), "y": tags(row[:6])} for row in ROWS])
    results = []
    for length in (6, 40):
        imported("a.jsonl", "--length", length, "--validation", 8, "--test", 8, out=f"data{length}")
        results.append(
            tiny_eval(
                "attention", None, "train.state_budget=0.1", flags=["--data", f"data{length}"], out=f"run{length}"
            )
        )
    bare, padded = results
    assert bare["throughput"]["train_tokens_per_s"] == padded["throughput"]["train_tokens_per_s"]
    assert bare["memory"]["model_state"]["numbers"] == padded["memory"]["model_state"]["numbers"]
    assert bare["memory"]["tss"] == padded["memory"]["tss"]
    assert bare["memory"]["max_ess"] == padded["memory"]["max_ess"] >= padded["memory"]["ess"]
