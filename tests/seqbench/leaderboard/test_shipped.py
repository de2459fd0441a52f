import csv
import json
import shutil
from pathlib import Path
from unittest.mock import Mock

import pytest

from seqbench.core.errors import BadInput
from seqbench.leaderboard.retime import retime
from seqbench.records.shipped import shipped_entries
from tests.seqbench.leaderboard.conftest import ENTRIES, REAL, clone, editing, ship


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


def test_an_entry_of_fla_s_ships_only_if_its_whole_source_is_the_import(tmp_path, monkeypatch):
    assert shipped_entries("ladder-v2")["fla-hgrn2"].model_name(Path()) == "fla.layers:HGRN2Attention"
    edited = shutil.copytree(REAL / "submissions/ladder-v2/fla-hgrn2", tmp_path / "ladder-v2/fla-hgrn2")
    with editing(edited / "submission.json") as submission:
        submission["model"]["files"] = {"layer.py": "0" * 64}
    monkeypatch.setattr("seqbench.records.shipped.FOLDER", tmp_path)
    assert shipped_entries("ladder-v2") == {}


def test_an_entry_of_fla_s_is_rerun_by_its_name_without_its_file(cli, tmp_path, monkeypatch):
    folder, without = tmp_path / "shipped/ladder-v2/fla-hgrn2", shutil.ignore_patterns("source")
    shutil.copytree(REAL / "submissions/ladder-v2/fla-hgrn2", folder, ignore=without)
    monkeypatch.setattr("seqbench.records.shipped.FOLDER", tmp_path / "shipped")
    monkeypatch.setattr("seqbench.leaderboard.reproduce.plan_suite", plan := Mock(side_effect=BadInput("planned")))
    assert "planned" in cli("leaderboard", "reproduce", "fla-hgrn2", "--by", "The Tests").err
    assert plan.call_args.args[1] == "fla.layers:HGRN2Attention"


def test_retiming_changes_the_speeds_alone_and_nothing_on_a_busy_machine(shipped, monkeypatch):
    def read():
        tasks = [json.loads(path.read_bytes()) for path in sorted(Path("shipped/tiny-v1/gla/tasks").iterdir())]
        return [task.pop("speed")["train_tokens_per_s"] for task in tasks], tasks

    speeds, rest = read()
    monkeypatch.setattr("seqbench.train.speed._TIMED_SECONDS", 0)
    monkeypatch.setattr("seqbench.train.speed._OTHERS_CORES", -1e9)
    with pytest.raises(SystemExit, match="other work"):
        retime(["tiny-v1"])
    assert read() == (speeds, rest)
    monkeypatch.setattr("seqbench.train.speed._OTHERS_CORES", 1e9)
    retime(["tiny-v1"])
    assert read()[1] == rest
    assert all(0 < new != old for new, old in zip(read()[0], speeds, strict=True))
