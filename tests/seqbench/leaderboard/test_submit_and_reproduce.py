import html
import re
import shlex
from pathlib import Path

import pytest

from seqbench.leaderboard.board import read_boards
from seqbench.train.learner import Learner
from tests.seqbench.leaderboard.conftest import ENTRIES, editing, ship


def row(name):
    return next(row for row in read_boards(Path("leaderboard"))[0].rows if row.name == name)


@pytest.fixture
def unchecked(monkeypatch):
    """`check` would take longer than the rerun."""
    monkeypatch.setattr("seqbench.leaderboard.reproduce.check_model", lambda *_: [])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["runs/gla", "--name", "GLA"], "exists: choose another --name"),
        (["runs/gla", "--name", "../x"], "names a folder"),
        (["runs", "--name", "x"], "holds no finished run"),
        (["runs/gla", "--name", "x", "--description", "x" * 501], "at most 500 characters"),
    ],
)
def test_a_bad_submission_changes_nothing(board, arguments, message):
    before = sorted(Path("leaderboard").rglob("*"))
    code, _, err = board("submit", *arguments)
    assert (code, message in err, sorted(Path("leaderboard").rglob("*"))) == (2, True, before)


def test_a_moved_source_must_be_named_and_an_edited_one_is_refused(board):
    for path in Path("runs/mine").rglob("run.json"):
        with editing(path) as spec:
            spec["model"]["parts"][0]["location"] = "/gone/mine.py:Mine"
    command = ("submit", "runs/mine", "--name", "mine", "--overwrite")
    assert "is gone, has changed" in board(*command).err
    assert board(*command, "--model", "mine.py:Mine").code == 0
    Path("helper.py").write_text("SCALE = 9")
    assert "has changed" in board(*command, "--model", "mine.py:Mine").err
    assert board("validate").code == 0


def test_failed_runs_are_submitted_and_count_as_the_floor(board, cli, monkeypatch):
    monkeypatch.setattr(Learner, "train_step", lambda *args, step=Learner.train_step: step(*args) * float("nan"))
    assert cli("eval", "--model", "la", "--suite", "tiny-v1", "--out", "la").code == 0
    assert board("--board", "leaderboard", "submit", "la", "--name", "la").code == 0
    assert (row("la").overall.mean, row("la").ess, row("la").speed) == (0, None, None)
    assert board("build", "--out", "site").code == 0


def test_only_somebody_else_can_mark_a_row(board, unchecked):
    code, out, err = board("reproduce", "MINE", "--by", "the-tests", "--only", "cumsum")
    assert (code, out.count("agrees")) == (0, 1)
    assert err.startswith("This will execute the entry's code")
    assert row("mine").status == "self-reported"
    assert board("reproduce", "mine", "--by", "Another Test", "--only", "cumsum").code == 0
    assert row("mine").status == "reproduced on 1 of 2 tasks"
    assert board("reproduce", "tiny-v1/mine", "--by", "Another Test", "--out", "runs/mine").code == 0
    assert row("mine").status == "reproduced"
    assert row("mine").entry.reproductions[0].scores["cumsum"] == row("mine").scores["cumsum"].scores
    with editing(ENTRIES / "mine/tasks/cumsum.json") as task:
        task["speed"] = None
    assert row("mine").status == "reproduced"
    with editing(ENTRIES / "mine/tasks/cumsum.json") as task:
        task["parameters"] += 1
    assert "entry_hash is that of another version" in board("validate").err


def test_invented_scores_are_disputed(board, unchecked):
    for path in Path("runs/half").rglob("result.json"):
        with editing(path) as result:
            result["metrics"]["r2"] = 0.99
    with editing(next(Path("runs/half").glob("*.verdict.json"))) as verdict:
        verdict["tasks"][0].update(scores=[0.99] * 3, mean=0.99, spread=0.0)
    assert board("submit", "runs/half", "--name", "half", "--overwrite", "--author", "The Tests").code == 0
    code, out, _ = board("reproduce", "half", "--by", "Another Test")
    assert (code, "differs" in out, row("half").status) == (1, True, "disputed")


def test_an_entry_that_fails_the_check_is_not_rerun(board, cli):
    Path("mine.py").write_text(
        Path("mine.py").read_text().replace("x.cumsum(1)", "x.unflatten(1, (-1, 2)).flatten(1, 2).cumsum(1)")
    )
    assert cli("eval", "--model", "mine.py:Mine", "--suite", "tiny-v1", "--only", "cumsum", "--out", "r").code == 0
    assert board("submit", "r", "--name", "rows").code == 0
    code, _, err = board("reproduce", "rows")
    assert (code, "odd lengths" in err, Path("leaderboard/reproductions").exists()) == (1, True, False)


def test_the_command_on_an_entry_s_page_names_the_same_runs(board, cli):
    assert board("build", "--out", "site").code == 0
    command = re.search("<pre>(.*?)</pre>", Path("site/entries/tiny-v1/mine.html").read_text(encoding="utf-8"))[1]
    Path("mine.py").unlink()
    before = sorted(Path("runs/mine/runs").iterdir())
    assert cli(*shlex.split(html.unescape(command))[1:], "--out", "runs/mine").code == 0
    assert sorted(Path("runs/mine/runs").iterdir()) == before


def test_a_verdict_with_more_seeds_is_passed_over(board, cli):
    (own,) = Path("runs/half").glob("*.verdict.json")
    more = ("--suite", "tiny-v1", "--only", "cumsum", "--seeds", "4", "--out", "runs/half")
    assert cli("eval", "--model", "dlr", *more).code == 0
    assert board("submit", "runs/half", "--name", "again").code == 0
    own.unlink()
    code, _, err = board("submit", "runs/half", "--name", "third")
    assert (code, "without --seeds" in err) == (2, True)


def test_a_suite_ends_with_where_the_layer_stands(board, cli, monkeypatch):
    ship(monkeypatch)
    out = cli("eval", "--model", "gla", "--suite", "tiny-v1", "--out", "runs/gla").out
    theirs = next(line for line in out.partition("\noverall")[2].splitlines() if "against gla" in line).split()
    assert theirs[4:6] == [f"{row('gla').overall.mean:.2f}", "+0.00"]
