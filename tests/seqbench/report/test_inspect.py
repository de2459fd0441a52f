import json
from pathlib import Path

import numpy as np
import pytest

import seqbench
from seqbench.data.breakdown import Breakdown
from seqbench.data.folder import Folder
from seqbench.records.folder import WEIGHTS_NAME
from seqbench.report.inspection import Inspection
from seqbench_generators.registry import TASKS
from tests.seqbench.conftest import ONCE, sets
from tests.test_docs import blocks

pytestmark = pytest.mark.usefixtures("brief")

TRAP = """
import pathlib, torch
pathlib.Path("ran").touch()

class Mine(torch.nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
"""


def answer(cli, *words):
    code, out, err = cli(*words, "--json")
    assert code == 0, err
    return json.loads(out)


def pooled(groups):
    return sum(each["score"] * each["count"] for each in groups) / sum(each["count"] for each in groups)


def rows(name, count=8, **params):
    return (task := seqbench.get_task(name, **params)), *task.batch("test", 0, count)


@pytest.mark.parametrize("name", sorted(TASKS))
def test_every_task_s_groups_average_to_its_score_and_its_wrong_rows_are_shown(name):
    task, inputs, targets = rows(name)
    guesses = np.roll(targets, 1, 0) if targets.dtype.kind == "f" else np.roll(targets, 1, 0).clip(0)
    found = Breakdown(task.scoring)
    metrics = found.add(task, [(inputs[part], targets[part], guesses[part]) for part in (slice(3), slice(3, 8))])
    right = metrics.get("r2", (guesses == targets)[targets >= 0].mean())
    assert [pooled(groups) for groups in found.json()["by"].values()] == pytest.approx([right] * len(found.sums))
    shown = Inspection("", metrics, found)
    assert ("give" in str(shown), "position" in json.loads(shown.json_text())["by"]) == (True, True)


@pytest.mark.parametrize(
    ("name", "params"),
    [
        *[(name, {}) for name in ("mqar", "overwrite", "recall", "noisy-recall", "copy", "selective-copy")],
        *[(name, {}) for name in ("select", "select-fixed", "reverse")],
        ("mqar", {"filler": "random"}),
        ("mqar", {"filler": "noise", "gap": 8}),
        ("overwrite", {"names": 16, "retire": True}),
        ("selective-copy", {"placement": "mad"}),
    ],
)
def test_a_target_is_the_input_at_its_source(name, params):
    task, inputs, targets = rows(name, **params)
    scoring = task.scoring(task)
    (mask, flat), facts = scoring.scored(targets), scoring.facts(inputs, targets)
    row, position = np.nonzero(mask)
    assert (inputs[row, facts["written"]].reshape(len(row), -1)[:, 0] == flat.ravel()).all()
    assert (facts["distance"] == position - facts["written"]).all()
    if name in ("mqar", "overwrite", "recall", "noisy-recall"):
        assert (inputs[row, facts["written"] - 1] == inputs[row, position]).all()


def test_the_distance_of_a_context_shift_is_its_delay():
    task, inputs, targets = rows("context-shift", 40)
    for x, y in zip(inputs, targets, strict=True):
        delay = task.facts(x, y)["distance"][0]
        assert (y[delay:, 0] == x[: len(x) - delay, 0]).all()


def test_overwrites_are_counted_and_mistakes_are_named():
    task = seqbench.get_task("overwrite", writes=4, keys=2, values=8)
    inputs, targets = np.array([0, 2, 1, 3, 0, 4, 0, 5, 1, 0]), np.array([-100] * 8 + [3, 5])
    assert {name: values[8:].tolist() for name, values in task.facts(inputs, targets).items()} == {
        "distance": [5, 2],
        "written": [3, 7],
        "overwritten": [0, 2],
    }
    kinds = ["a stale value", "another key's value", "another token of the row", "a token not in the row"]
    assert [task.mistake(inputs, targets, 9, given) for given in (4, 3, 1, 9)] == kinds


@pytest.mark.parametrize(("far", "step"), [(0.54, 21), (0.74, None)])
def test_a_step_is_found_where_it_is_and_nowhere_else(far, step):
    task, inputs, targets = rows("mqar", 1024)
    distances = np.stack([task.facts(*row)["distance"] for row in zip(inputs, targets, strict=True)])
    is_right = np.random.default_rng(0).random(targets.shape) < np.where(distances < 20, 0.74, far)
    found = Breakdown(task.scoring)
    shown = Inspection("", found.add(task, [(inputs, targets, np.where(is_right, targets.clip(0), 255))]), found)
    assert shown["steps"].get("distance", {}).get("value") == step
    assert ("\n21 to " in str(shown).partition("\ndistance")[2]) or not step
    assert step or not shown["steps"]


@pytest.mark.parametrize("task", ["mqar", "reverse", "compression"])
def test_a_run_s_groups_average_to_its_own_score(cli, tiny_eval, task):
    result = tiny_eval("gla", task, ONCE)
    found = answer(cli, "inspect", "run", "--plot", "a.svg")
    assert pooled(found["by"]["position"]) == pytest.approx(result["metrics"][result["metric"]], abs=1e-6)
    assert (list(found["ess"]), Path("a.svg").exists()) == (["layer 0", "layer 1"], True)
    assert answer(cli, "inspect", "run", "--split", "validation")[result["metric"]] == pytest.approx(
        result["validation"]
    )


def test_a_ladder_is_pooled_or_taken_rung_by_rung(cli, tiny_eval):
    result = tiny_eval("none", None, ONCE, flags=["--ladder", "swaps"])
    found = answer(cli, "inspect", "run")
    assert {each["value"]: each["score"] for each in found["by"]["rung"]} == pytest.approx(
        {rung["level"]: rung["score"] for rung in result["rungs"]}
    )
    assert {key: found[key] for key in result["metrics"]} == pytest.approx(result["metrics"])
    assert [each["value"] for each in answer(cli, "inspect", "run", "--rung", 4)["by"]["position"]] == [2, 3]
    assert "its rungs are 2, 4, 8" in cli("inspect", "run", "--rung", 5).err


def test_a_user_s_code_runs_only_when_it_is_named(cli, tiny_eval):
    Path("mine.py").write_text(TRAP)
    tiny_eval("mine.py:Mine", "mqar", ONCE)
    Path("ran").unlink()
    code, _, err = cli("inspect", "run")
    assert (code, "--model FILE.py:Mine" in err, Path("ran").exists()) == (2, True, False)
    assert answer(cli, "inspect", "run", "--model", "mine.py:Mine")["ess"] == {}
    Path("run", WEIGHTS_NAME).unlink()
    Path("empty").mkdir()
    for folder, message in (
        ("run", f"has no {WEIGHTS_NAME}"),
        ("empty", "holds no result"),
        ("gone", "holds no result"),
    ):
        code, _, err = cli("inspect", folder, "--model", "mine.py:Mine")
        assert (code, message in err) == (2, True), err


def test_a_user_s_task_may_gain_its_facts_after_the_run(cli, tiny_eval, monkeypatch):
    monkeypatch.setenv("SEQBENCH_TASKS", "")
    source = "import seqbench\n" + blocks("comparing#inspecting-a-run", "python")[0]
    Path("echo.py").write_text(source.partition("    def facts")[0])
    tiny_eval("none", "echo.py:Echo", ONCE)
    monkeypatch.setenv("SEQBENCH_TASKS", "")
    monkeypatch.setattr("seqbench.tasks.own._classes", {})
    assert "--task FILE.py:Echo" in cli("inspect", "run").err
    assert list(answer(cli, "inspect", "run", "--task", "echo.py:Echo")["by"]) == ["position"]
    Path("echo.py").write_text(source)
    found = answer(cli, "inspect", "run", "--task", "echo.py:Echo", "--plot", "a.png")
    assert [each["value"] for each in found["by"]["same as the input"]] == [False, True]
    assert {each["kind"] for each in found["errors"]} == {"one step late", "something else"}
    Path("echo.py").write_text(source.replace("inputs == targets", "[None, None, *range(10)]"))
    assert len(answer(cli, "inspect", "run", "--task", "echo.py:Echo")["by"]["same as the input"]) == 10
    for old, new, message in (
        ("[:-2]", "[2:]", "no longer makes the rows"),
        ("== targets}", "[1:]}", "all 12 steps"),
        ("same as the input", "position", "other than position"),
        ('"same as the input"', "str(inputs[0])", "the same names"),
    ):
        Path("echo.py").write_text(source.replace(old, new))
        assert message in cli("inspect", "run", "--task", "echo.py:Echo").err


def test_a_suite_s_folder_gives_the_first_seed_at_the_chosen_rate(cli, tiny_suite, inline):
    assert cli("eval", "--model", "none", "--suite", "tiny-v1", "--only", "cumsum", "--out", "s").code == 0
    (task,) = json.loads(next(Path("s").glob("*.verdict.json")).read_text())["tasks"]
    assert "add --only and one of cumsum" in cli("inspect", "s").err
    assert seqbench.inspect("s", only="cumsum")["r2"] == pytest.approx(task["scores"][0], abs=1e-6)


def test_a_ladder_s_folder_is_scored_with_its_longer_rungs_apart(cli):
    assert cli("generate", "--ladder", "parity", "--out", "d", "--train", 0, "--validation", 0, "--test", 16).code == 0
    Path("p").mkdir()
    for level in (4, 8, 64, 128, 256):
        targets = Folder(f"d/rung-{level}").take("test", np.arange(16))[1].clip(0)
        np.save(f"p/rung-{level}.npy", targets if level in (4, 8, 256) else 1 - targets)
    assert "a folder that has rung-512.npy" in cli("score", "--data", "d", "--predictions", "p").err
    np.save("p/rung-512.npy", Folder("d/rung-512").take("test", np.arange(16))[1].clip(0))
    found = answer(cli, "score", "--data", "d", "--predictions", "p")
    assert (found["area"], found["reach"], found["longer_area"]) == (0.5, pytest.approx(8 * 8**0.1), 1)
    assert found["rungs"] == {"4": 1, "8": 1, "64": 0, "128": 0, "256": 1, "512": 1}
    index = json.loads(Path("d/ladder.json").read_text())
    Path("d/ladder.json").write_text(json.dumps({"format": 2, "name": "parity", "rungs": index["rungs"]}))
    assert answer(cli, "score", "--data", "d", "--predictions", "p") == found


def test_a_harder_rung_is_not_taken_for_a_step():
    found, random = Breakdown(seqbench.get_task("mqar").scoring), np.random.default_rng(0)
    for pairs, accuracy in ((4, 1.0), (8, 1.0), (16, 0.3)):
        task, inputs, targets = rows("mqar", 256, kv_pairs=pairs, seq_len=4 * pairs)
        found.add(
            task, [(inputs, targets, np.where(random.random(targets.shape) < accuracy, targets.clip(0), 0))], pairs
        )
    assert found.json()["steps"] == {}


def test_score_gives_the_facts_of_a_user_s_task_when_it_is_named(cli, monkeypatch):
    monkeypatch.setenv("SEQBENCH_TASKS", "")
    Path("echo.py").write_text("import seqbench\n" + blocks("comparing#inspecting-a-run", "python")[0])
    assert cli("generate", "echo.py:Echo", "--out", "d", "--train", 0, "--validation", 0, "--test", 9).code == 0
    monkeypatch.setenv("SEQBENCH_TASKS", "")
    monkeypatch.setattr("seqbench.tasks.own._classes", {})
    np.save("p.npy", np.zeros((9, 12)))
    command = ["score", "--data", "d", "--predictions", "p.npy"]
    assert "--task FILE.py:Echo" in cli(*command).err
    assert list(answer(cli, *command, "--task", "echo.py:Echo")["by"]) == ["position", "same as the input"]


def test_the_card_of_an_earlier_release_is_not_taken_for_an_edited_one(cli):
    command = ["generate", "mqar", "--out", "d", "--train", 2, "--validation", 2, "--test", 2]
    assert cli(*command).code == 0
    earlier, _, loop = Path("d/README.md").read_text().partition("\n## Training on it")
    assert "already shifted" in loop
    Path("d/README.md").write_text(earlier)
    assert cli(*command, *sets("task.kv_pairs=2"), "--overwrite").code == 0
    assert cli("verify", "d").code == 0
