"""What commit 7ac16e6 wrote, in tests/stored/format-3: runs on a ladder, whose convolution has no skip."""

import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import seqbench
from seqbench.train.batches import model_inputs
from tests.seqbench.test_stored import SMALL, no_training, result_in  # noqa: F401

EVAL = ["eval", "--model", "gla", *SMALL, "--ladder"]


@pytest.fixture(autouse=True)
def _stored(cli, tmp_path, brief):
    shutil.copytree(Path(__file__).parents[1] / "stored/format-3", tmp_path, dirs_exist_ok=True)


def test_a_run_loads_with_the_backbone_that_it_had():
    inputs, targets = (task := seqbench.get_task("parity", seq_len=32, scored="later-half")).batch("test", 0, 4)
    model = seqbench.load_model("run")
    right = (model(model_inputs(task, inputs)).argmax(-1).numpy() == targets)[targets >= 0]
    assert (right.mean(), model.blocks[0].short_conv.present) == (result_in("run")["rungs"][3]["score"], None)
    assert seqbench.load_results("run").to_pylist()[0]["model.params.conv_skip"] is False


def test_its_ladder_of_version_1_is_the_same_run_and_today_s_is_another(cli, no_training):  # noqa: F811
    before = result_in("run")
    assert "holds another run" in cli(*EVAL, "parity", "--out", "run").err
    assert cli(*EVAL, "v1/parity", "--out", "run").code == 0
    assert [result_in("run")[key] for key in ("id", "metrics")] == [before["id"], before["metrics"]]


def test_an_interrupted_run_ends_as_it_would_have(cli):
    assert cli(*EVAL, "v1/parity", "--out", "interrupted").code == 0
    weights = (load_file(f"{name}/model.safetensors") for name in ("interrupted", "run"))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)
    assert result_in("interrupted")["id"] == result_in("run")["id"]
