import csv
import json
import shutil
from pathlib import Path

import pytest

from seqbench.records.shipped import shipped_entries
from tests.seqbench.leaderboard.conftest import ENTRIES, REAL, clone, ship


@pytest.fixture
def shipped(board, monkeypatch):
    """The board's `gla` now ships, and is not on it."""
    ship(monkeypatch)
    shutil.move(ENTRIES / "gla", "gla")


def table(suite="tiny-v1"):
    return {row["entry"]: row for row in csv.DictReader(Path(f"site/{suite}.csv").read_text().splitlines())}


def test_every_entry_of_the_project_ships():
    for suite in (REAL / "submissions").iterdir():
        heads = [json.loads(path.read_bytes()) for path in suite.glob("*/submission.json")]
        assert {head["name"] for head in heads if head["author"] == "seqbench"} <= set(shipped_entries(suite.name))


def test_a_clone_s_own_board_may_be_unsound(board, monkeypatch):
    monkeypatch.setattr("seqbench.records.shipped.FOLDER", ENTRIES.parent.resolve())
    (ENTRIES / "gla/tasks/cumsum.json").write_text("{")
    (ENTRIES / "mine/submission.json").write_text("[]")
    code, _, err = board("build", "--out", "site")
    assert (code, "2 faults" in err, shipped_entries("tiny-v1")) == (1, True, {})


def test_only_whole_baselines_ship(shipped):
    assert list(shipped_entries("tiny-v1")) == ["gla"]


def test_a_board_has_the_baselines_unless_it_has_their_namesakes(shipped, board):
    assert board("build", "--out", "site").code == 0
    assert sorted(table()) == ["gla", "half", "mine"]
    assert board("validate").out == "2 entries are valid\n"
    clone("mine", "GLA")
    assert board("build", "--out", "site").code == 0
    assert sorted(table()) == ["GLA", "half", "mine"]


def test_a_baseline_is_reproduced_where_there_is_no_board(shipped, board):
    shutil.rmtree("leaderboard")
    assert (board("build", "--out", "site").code, list(table()), Path("leaderboard").exists()) == (0, ["gla"], False)
    assert board("build", "--out", "site", "--board", "mistyped").code == 2
    code, out, err = board("reproduce", "gla", "--by", "Another Test", "--only", "cumsum", "--out", "runs/gla")
    assert (code, out.count("agrees"), "only seqbench's own baselines" in err) == (0, 1, True)
    assert board("build", "--out", "site").code == 0
    assert table()["gla"]["status"] == "reproduced on 1 of 2 tasks"
    Path("leaderboard/reproductions/tiny-v1/gla").rename("leaderboard/reproductions/tiny-v1/gone")
    assert "reproduces an entry that is not there" in board("validate", "leaderboard").err


def test_the_predictions_need_no_clone(cli):
    code, out, _ = cli("leaderboard", "predictions")
    assert (code, out.splitlines()[-1] in (REAL.parent / "README.md").read_text(encoding="utf-8")) == (0, True)
