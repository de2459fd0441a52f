"""What a release wrote must open in every later one. The files in tests/stored/ are never rewritten.

Submissions are held to the same by the entries on the real board.
"""

import json
import shutil
from pathlib import Path

import pytest
import torch

from seqbench.experiments.distill import Distilled
from seqbench.harness.checkpoint import restore_checkpoint
from seqbench.harness.learner import Learner
from seqbench.models.build import build_model
from seqbench.runs.result import read_stored
from seqbench.runs.spec import RunSpec


@pytest.fixture(
    autouse=True, params=sorted((Path(__file__).parents[1] / "stored").iterdir()), ids=lambda path: path.name
)
def _stored(request, cli, tmp_path):
    shutil.copytree(request.param, tmp_path, dirs_exist_ok=True)


def test_a_dataset_verifies(cli):
    assert "is sound" in cli("verify", "dataset").out


def test_a_run_and_a_verdict_are_reported_and_the_weights_give_the_same_ess(cli):
    result, report = json.loads(Path("run/result.json").read_text()), cli("report", ".").out
    assert f"{result['metrics']['r2']:.3f}" in report
    assert "none on mini-v1" in report
    assert json.loads(cli("ess", "run", "--json").out)["ess"] == pytest.approx(result["memory"]["ess"], rel=1e-4)
    assert read_stored(Distilled, Path("distilled/distill.json")).teacher == result["id"]


def test_a_checkpoint_restores_and_its_run_keeps_its_id():
    spec = read_stored(RunSpec, Path("unfinished/run.json"))
    learner = Learner(build_model(spec.model, spec.task.load()), spec.train, torch.device("cpu"))
    assert restore_checkpoint(Path("unfinished"), learner)[0].step == 2
    assert {int(value) for key, value in learner.optimizer.state.items() if key.startswith("count.")} == {2}
    assert spec.id == json.loads(Path("run/result.json").read_text())["id"]
