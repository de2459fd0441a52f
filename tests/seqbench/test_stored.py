"""What a release wrote must open in every later one. The files in tests/stored/ are never rewritten.

Commit 52d33de wrote format-1/, and 2f3c06b format-2/, which test_stored_2.py reads. `seqbench import` wrote
imported-1/, from the sources there.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from seqbench.layers.build import build_model
from seqbench.records.folder import read_spec
from seqbench.records.stored import format1_id, read_stored
from seqbench.runner.distill import Distilled
from seqbench.train.checkpoint import restore_checkpoint
from seqbench.train.learner import Learner
from tests.seqbench.conftest import sets

SMALL = ["--config", "small.toml", "--device", "cpu"]
HYBRID = ["eval", "--model", "layer.py:Layer,la", "--suite", "pair-v1", "--out", "hybrid", "--device", "cpu"]


@pytest.fixture(autouse=True)
def _stored(cli, tmp_path, tiny_suite, inline, brief):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-1", tmp_path, dirs_exist_ok=True)
    shutil.copy("pair-v1.toml", tiny_suite)


@pytest.fixture
def no_training(monkeypatch):
    monkeypatch.setattr("seqbench.train.run.train", lambda *_, **__: pytest.fail("trained again"))


def result_in(folder):
    return json.loads(Path(folder, "result.json").read_text())


def test_a_dataset_verifies(cli):
    assert "is sound" in cli("verify", "dataset").out


def test_a_run_and_a_verdict_are_reported_and_the_weights_give_the_same_ess(cli, recwarn):
    result, report = result_in("run"), cli("report", ".").out
    assert f"{result['metrics']['r2']:.3f}" in report
    assert "none on mini-v1" in report
    assert ("speed out of date" in report, len(recwarn)) == (True, 0)
    assert json.loads(cli("ess", "run", "--json").out)["ess"] == pytest.approx(result["memory"]["ess"], rel=1e-4)
    assert read_stored(Distilled, Path("distilled/distill.json")).teacher == result["id"]


def test_a_checkpoint_restores_and_its_run_keeps_its_id():
    spec = read_spec(Path("unfinished"))
    task = spec.task.load()
    learner = Learner(build_model(spec.model, task), task, spec.train, torch.device("cpu"))
    assert restore_checkpoint(Path("unfinished"), learner)[0].step == 2
    assert {int(learner.optimizer.state[p]["step"]) for p in learner.model.parameters()} == {2}
    assert format1_id(spec) == result_in("run")["id"]


@pytest.mark.parametrize(("folder", "steps"), [("interrupted", 4), ("out-of-memory", 6)])
def test_an_unfinished_run_ends_as_it_would_have(cli, monkeypatch, folder, steps):
    taken, step = [], Learner.train_step
    monkeypatch.setattr(Learner, "train_step", lambda self, pieces, lr: taken.append(lr) or step(self, pieces, lr))
    assert cli("eval", "--model", "gla", "--task", "cumsum", "--out", folder, *SMALL).code == 0
    assert sum(lr > 0 for lr in taken) == steps
    assert result_in(folder)["metrics"] == pytest.approx(result_in("uninterrupted")["metrics"], rel=1e-3)
    weights = (load_file(f"{name}/model.safetensors") for name in (folder, "uninterrupted"))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_a_finished_run_is_found_under_its_old_name_and_measured_further(cli, no_training):
    (folder,) = Path("runs").iterdir()
    before, command = result_in(folder), ["eval", "--model", "layer.py:Layer", "--task", "cumsum", *SMALL]
    for flags in ([], ["--set", "train.eval_lengths=8"]):
        assert str(folder) in cli(*command, *flags).out
    after = result_in(folder)
    assert [key for key in ("id", "metrics", "curves", "versions") if after[key] != before[key]] == []
    assert (list(after["lengths"]), after["tested_for_leaks"], after["checkpoint"]["step"]) == (["8"], True, 6)
    assert cli("ess", folder, "--model", "layer.py:Layer").code == 0
    Path("gain.py").write_text("GAIN = 1")
    assert "source has changed" in cli(*command, "--out", folder).err


def test_a_run_on_a_user_s_task_is_the_same_run(cli, no_training, monkeypatch):
    monkeypatch.setenv("SEQBENCH_TASKS", "")
    assert cli("eval", "--model", "dlr", "--task", "task.py:Echo", "--out", "own-task", *SMALL).code == 0


def test_a_leak_that_was_scored_loses_its_score_when_its_run_is_taken_up(cli, no_training, thorough):
    assert result_in("leaking")["status"] == "ok"
    assert "never tested for leaks" in cli("report", "leaking").err
    assert cli("eval", "--model", "late.py:Late", "--task", "cumsum", "--out", "leaking", *SMALL).code == 1
    assert (result_in("leaking")["status"], result_in("leaking")["metrics"]["r2"]) == ("leaked", None)


def test_a_finished_suite_keeps_its_runs_and_its_verdict(cli, no_training):
    (verdict,) = Path("hybrid").glob("*.verdict.json")
    before = json.loads(verdict.read_text())
    assert cli(*HYBRID).code == 0
    assert list(Path("hybrid").glob("*.verdict.json")) == [verdict]
    source = {read_spec(folder).model.source_hash for folder in Path("hybrid/runs").iterdir()}
    assert json.loads(verdict.read_text()) == before | {"source_hash": source.pop()}


def test_a_suite_that_is_finished_now_can_be_submitted(cli):
    shutil.rmtree(sorted(Path("hybrid/runs").iterdir())[0])
    assert cli(*HYBRID).code == 0
    assert len(list(Path("hybrid/runs").iterdir())) == 3
    assert cli("leaderboard", "submit", "hybrid", "--name", "both", "--author", "a").code == 0


def test_a_submission_validates_and_is_reproduced_and_its_runs_can_be_submitted(cli):
    assert cli("leaderboard", "validate").out == "1 entry is valid\n"
    assert "agrees" in cli("leaderboard", "reproduce", "hybrid", "--by", "b").out
    submit = ["leaderboard", "submit", "hybrid", "--name", "again", "--model", "layer.py:Layer,la"]
    assert "never tested for leaks" in cli(*submit).err
    assert (cli(*HYBRID).code, cli(*submit).code) == (0, 0)


@pytest.mark.parametrize("source", ["labels.csv", "text.txt"])
def test_an_imported_folder_trains_and_its_source_still_gives_it(cli, source):
    shutil.copytree(Path(__file__).parents[1] / "stored/imported-1", "imported")
    folder = f"imported/{Path(source).stem}"
    assert cli("eval", "--model", "gla", "--data", folder, *sets("train.steps=4", "train.evaluations=1")).code == 0
    again = cli("import", f"imported/{source}", "--out", Path(source).stem, "--length", "16").out
    assert again.splitlines()[-1] == cli("verify", folder).out.splitlines()[-1]
