import shlex
import shutil
from pathlib import Path

import pytest

from seqbench.leaderboard.rows import boards
from seqbench.leaderboard.validate import Reader
from seqbench.records.folder import read_spec
from seqbench.train.learner import Learner
from tests.seqbench.leaderboard.conftest import ENTRIES, editing, ship


def row(name):
    reader = Reader()
    return next(row for row in boards(reader, reader.board(Path("leaderboard")))[0].rows if row.name == name)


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
    assert (row("la").standing.score, row("la").ess, row("la").speed) == (0, None, None)
    assert board("build", "--out", "site").code == 0


def test_only_somebody_else_can_mark_a_row(board):
    code, out, err = board("reproduce", "MINE", "--by", "the-tests", "--only", "cumsum")
    assert (code, out.count("agrees")) == (0, 1)
    assert err.startswith("This will execute the entry's code")
    assert row("mine").status == "self-reported"
    assert board("reproduce", "mine", "--by", "Another Test", "--only", "cumsum").code == 0
    assert row("mine").status == "reproduced on 1 of 2 tasks"
    assert board("reproduce", "tiny-v1/mine", "--by", "Another Test").code == 0
    assert row("mine").status == "reproduced"
    assert row("mine").entry.reproductions[0].scores["cumsum"] == row("mine").scores["cumsum"].seeds
    with editing(ENTRIES / "mine/tasks/cumsum.json") as task:
        task["speed"] = None
    assert row("mine").status == "reproduced"
    with editing(ENTRIES / "mine/tasks/cumsum.json") as task:
        task["parameters"] += 1
    assert "entry_hash is that of another version" in board("validate").err


def test_invented_scores_are_disputed(board):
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


def test_the_command_on_an_entry_s_page_makes_the_same_runs(board, cli):
    first = {read_spec(path.parent).id for path in Path("runs/mine").rglob("run.json")}
    shutil.rmtree("runs")
    assert cli(*shlex.split(row("mine").entry.command())[1:]).code == 0
    specs = [read_spec(path.parent) for path in Path("runs").rglob("run.json")]
    assert {spec.id for spec in specs} == first
    made = {spec.with_model(behaviour="").id for spec in specs}
    assert made == {run.id for task in row("mine").entry.tasks.values() for run in task.runs}


def test_a_suite_ends_with_where_the_layer_stands(board, cli, monkeypatch):
    ship(monkeypatch)
    out = cli("eval", "--model", "gla", "--suite", "tiny-v1", "--out", "runs/gla").out
    lines = [line.split() for line in out.partition("Overall")[2].splitlines()[2:4]]
    assert [(line[0], line[-4]) for line in lines] == [("1=", f"{row('gla').standing.score:.3f}")] * 2
