import codecs
import functools
import json
import operator
import shutil
from pathlib import Path

import jsonschema
import pytest

from seqbench.leaderboard.board import boards
from seqbench.leaderboard.refresh import derived_files
from seqbench.leaderboard.validate import Reader
from seqbench.records.folder import read_spec
from tests.seqbench.leaderboard.conftest import ENTRIES, REAL, clone, editing

TASK, HEAD = "tasks/cumsum.json", "submission.json"
STORED = REAL.parent / "tests/stored"


def change(path, field, value):
    *parents, last = (int(key) if key.isdigit() else key for key in field.split("."))
    with editing(path) as content:
        functools.reduce(operator.getitem, parents, content)[last] = value


def test_the_real_board_is_valid_and_what_follows_from_it_is_current():
    """If not: `python -m seqbench.leaderboard.refresh`."""
    files = derived_files(REAL.parent)
    assert [path for path, text in files.items() if path.read_text(encoding="utf-8") != text] == []


def test_the_longest_length_has_a_score_of_its_own_and_cannot_be_left_out(tmp_path):
    folder = shutil.copytree(REAL / "submissions/state-v1/deltanet-negative", tmp_path / "entry")
    for task, scores in {"parity": {"64": 0.5, "128": 0.75}, "permutations": {"24": 1.0, "48": 0.0}}.items():
        with editing(folder / "tasks" / f"{task}.json") as content:
            for run in content["runs"]:
                run["score_at_length"] = scores
    reader = Reader()
    table = boards([reader.entry(folder)])[0].table(None)
    assert table.rows[0][table.header.index("at longest length")] == pytest.approx(0.25)
    with editing(folder / "tasks/parity.json") as content:
        content["runs"][0]["score_at_length"] = {"64": -0.5}
    assert reader.entry(folder) is None
    assert [fault.field for fault in reader.faults] == ["runs.0.score_at_length", "runs.0.score_at_length.64"]


@pytest.mark.parametrize(
    ("entry", "file", "field", "value", "fault"),
    [
        ("format-1/leaderboard/submissions/pair-v1/hybrid", TASK, "options.1.heads", 1, "runs.0.id"),
        ("format-1/leaderboard/submissions/pair-v1/hybrid", HEAD, "model.source_hash", "0" * 64, "runs.0.id"),
        ("format-2/leaderboard/submissions/pair-v1/layer", HEAD, "model.source_hash", "0" * 64, "model.source_hash"),
        ("format-2/leaderboard/submissions/pair-v1/layer", HEAD, "format", 3, "model.source_hash"),
    ],
)
def test_an_old_entry_is_valid_until_it_is_changed(tmp_path, tiny_suite, entry, file, field, value, fault):
    shutil.copy(STORED / "format-1/pair-v1.toml", tiny_suite)
    folder, reader = shutil.copytree(STORED / entry, tmp_path / "entry"), Reader()
    assert reader.entry(folder)
    change(folder / file, field, value)
    assert (reader.entry(folder), reader.faults[0].field) == (None, fault)


@pytest.mark.parametrize(
    ("field", "value", "fault"),
    [
        ("runs.0.rungs", [1.0], "runs.0.rungs"),
        ("runs.0.rungs.0", 0.5, "runs.0.score"),
        ("train.precision", "bf16", "train.precision"),
    ],
)
def test_a_ladder_s_rungs_and_precision_are_checked(tmp_path, field, value, fault):
    folder, reader = shutil.copytree(REAL / "submissions/frontier-v1/gla", tmp_path / "entry"), Reader()
    change(folder / "tasks/recall-w16.json", field, value)
    assert (reader.entry(folder), [each.field for each in reader.faults]) == (None, [fault])


def test_a_submission_has_every_run_and_follows_the_published_schema(board):
    for path in ENTRIES.rglob("*.json"):
        schema = json.loads((REAL / "schema" / ("submission.json" if path.name == HEAD else "task.json")).read_text())
        jsonschema.validate(json.loads(path.read_text()), schema)
    submitted = {run["id"] for p in ENTRIES.glob("mine/tasks/*") for run in json.loads(p.read_text())["runs"]}
    assert submitted == {read_spec(p.parent).with_model(behaviour="").id for p in Path("runs/mine").rglob("run.json")}
    assert sorted(path.name for path in ENTRIES.glob("mine/source/*")) == ["helper.py", "mine.py"]


@pytest.mark.parametrize(
    ("path", "count"),
    [
        (None, 3),
        ("leaderboard", 3),
        (ENTRIES.parent, 3),
        (ENTRIES, 3),
        (ENTRIES / "gla", 1),
        (ENTRIES / "mine" / HEAD, 1),
    ],
)
def test_sound_entries_pass_and_their_code_is_not_run(board, path, count):
    assert board("validate", *[path] * bool(path)).out.startswith(f"{count} entr")
    assert not Path("executed").exists()


def test_files_as_windows_saves_them_still_pass(board):
    for path in [path for path in ENTRIES.rglob("*") if path.is_file()]:
        path.write_bytes(codecs.BOM_UTF8 * (path.suffix == ".json") + path.read_bytes().replace(b"\n", b"\r\n"))
    assert board("validate").code == 0


@pytest.mark.parametrize(
    ("entry", "file", "field", "value", "message"),
    [
        ("gla", TASK, "fingerprint", "0" * 16, "fingerprint is '0000"),
        ("gla", TASK, "train.steps", 99, "train.steps is 99, and tiny-v1 fixes it at 12"),
        ("gla", TASK, "train.decay_penalty", 1, "train.decay_penalty is 1, and tiny-v1 fixes it at the default"),
        ("gla", TASK, "train.precision", "bf16", "runs.0.id is not the id"),
        ("gla", TASK, "backbone.width", 16, "backbone.width is 16"),
        ("gla", TASK, "options.0.heads", 4, "runs.0.id is not the id"),
        ("gla", TASK, "options", [], "options has 0 items"),
        ("gla", TASK, "runs.0.ess", 4.5, "runs.0.ess is 4.5, above the TSS of 4.0"),
        ("gla", TASK, "runs.0.score", 1.01, "runs.0.score is 1.01: must be less than or equal to 1"),
        ("gla", "tasks/selective-copy.json", "runs.0.score", -0.1, "runs.0.score is -0.1, and accuracy is at least 0"),
        ("gla", TASK, "runs.0.score", "0.5", "runs.0.score is '0.5': must be a valid number"),
        ("gla", TASK, "runs.0.score", float("nan"), "runs.0.score is nan: must be a finite number"),
        ("gla", TASK, "train.clip", 1e999, "train.clip.float is inf: must be a finite number"),
        ("gla", TASK, "runs.0.status", "diverged", "runs.0.validation must be null"),
        ("gla", TASK, "runs.0.best_step", 13, "runs.0.best_step is 13, past the budget"),
        ("gla", TASK, "runs.0.score_at_length", {"99": 1.0}, "runs.0.score_at_length has the lengths ['99']"),
        ("gla", TASK, "runs.4.seed", 7, "runs.4 is an extra run"),
        ("gla", TASK, "runs.0.validation", 1.0, "runs.3.lr is 0.03, and the rate that validation chooses is 0.001"),
        ("gla", HEAD, "tasks.cumsum.mean", 0.99, "tasks.cumsum.mean is 0.99, and the runs give"),
        ("gla", HEAD, "tasks.cumsum.lr", 0.03001, "tasks.cumsum.lr is 0.03001"),
        ("gla", HEAD, "score", 0.9, "score is 0.9, and the runs give"),
        ("half", HEAD, "score", 0.5, "score is 0.5, and the runs give null"),
        ("gla", HEAD, "reproduced", True, "reproduced is not a known field"),
        ("gla", HEAD, "suite", "mini-v1", "suite is 'mini-v1', and its folder is 'tiny-v1'"),
        ("gla", HEAD, "suite", "quick", "suite is 'quick', and the ranked suites are"),
        ("gla", HEAD, "name", "../up", "name is '../up'"),
        ("gla", HEAD, "format", 4, "format is 4, which is newer"),
        ("gla", HEAD, "model.mixers.0.name", "os", "model.mixers.0.name is 'os': not a baseline"),
        ("mine", HEAD, "model.mixers.0.file", "../../gla/x.py", "model.mixers.0.file is '../../gla/x.py'"),
        ("mine", HEAD, "model.mixers.0.file", "/tmp/x.py", "model.mixers.0.file is '/tmp/x.py'"),
        ("gla", TASK, "runs.0.status", "leaked", "runs.0.status is 'leaked'"),
        ("mine", HEAD, "model.source_hash", "0" * 64, "model.source_hash is not the hash"),
    ],
)
def test_a_fault_is_named_with_its_file_and_field(board, entry, file, field, value, message):
    change(ENTRIES / entry / file, field, value)
    code, _, err = board("validate")
    assert (code, f"{ENTRIES / entry / file}: {message}" in err) == (1, True), err


def test_every_fault_is_listed_at_once(board):
    with editing(ENTRIES / "gla" / TASK) as task:
        del task["runs"][4]
    with editing(ENTRIES / "half" / TASK) as task:
        task["runs"].append(task["runs"][0])
    with editing(ENTRIES / "mine" / HEAD) as submission:
        submission["model"]["options"]["gain"] = 3.0
    (ENTRIES / "gla/tasks/selective-copy.json").unlink()
    (ENTRIES / "gla/notes.txt").touch()
    (ENTRIES / "mine/source/helper.py").write_text("SCALE = 1")
    clone("half", "HALF")
    (ENTRIES / "stray.txt").touch()
    code, _, err = board("validate")
    assert code == 1
    for message in (
        "gla/tasks/cumsum.json: runs lacks the run with lr=0.03 and seed 2",
        "gla/tasks/selective-copy.json: is missing",
        "gla/notes.txt: is not listed",
        "half/tasks/cumsum.json: runs.5 is an extra run",
        "mine/source/helper.py: does not match its hash",
        "mine/tasks/cumsum.json: options.0.gain is 2.0, and the entry's command would give 3.0",
        "half: has a name too like that of HALF",
        "stray.txt: must be a folder",
    ):
        assert message in err
    assert board("build", "--out", "site").code == 1
    assert not Path("site").exists()


@pytest.mark.parametrize(
    ("spoil", "message"),
    [
        (lambda entry: (entry / TASK).write_text(" " * 300_000), "has 300 kB, and the limit is 250 kB"),
        (lambda entry: [(entry / str(n)).touch() for n in range(201)], "has more than 200 files"),
        (lambda entry: (entry / "source/x.py").symlink_to(Path("mine.py").resolve()), "is a link"),
        (lambda entry: (shutil.move(entry, "moved"), entry.symlink_to(Path("moved").resolve())), "not a link"),
        (lambda entry: (entry / HEAD).write_text('{"score": 1, "score": 0}'), "a key is given twice"),
        (lambda entry: (entry / HEAD).write_text("[" * 100_000), "is not valid JSON"),
        (lambda entry: (entry / HEAD).write_bytes(b"\xe9"), "is not UTF-8"),
    ],
)
def test_what_is_not_small_plain_text_is_refused(board, spoil, message):
    spoil(ENTRIES / "mine")
    code, _, err = board("validate")
    assert (code, message in err) == (1, True), err
