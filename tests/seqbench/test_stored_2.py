"""What commit 2f3c06b wrote, in tests/stored/format-2. Its runs have no probe."""

import json
import shutil
import sys
import tomllib
import types
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import seqbench
from seqbench.core.errors import BadInput
from seqbench.train.batches import model_inputs
from seqbench.train.learner import Learner
from tests.seqbench.runner.test_slurm import slurm  # noqa: F401
from tests.seqbench.test_stored import SMALL, no_training, result_in  # noqa: F401

STORED = Path(__file__).parents[1] / "stored"
CUMSUM = ["--task", "cumsum", "--set", "task.seq_len=8", *SMALL]
LAYER = ["eval", "--model", "layers.py:Layer"]
(RUN,) = (path.relative_to(STORED / "format-2") for path in STORED.glob("format-2/runs/*"))


@pytest.fixture(autouse=True)
def _stored(cli, tmp_path, tiny_suite, inline, brief, monkeypatch):
    shutil.copytree(STORED / "format-2", tmp_path, dirs_exist_ok=True)
    shutil.copy(STORED / "format-1/pair-v1.toml", tiny_suite)
    monkeypatch.setenv("SEQBENCH_TASKS", "")


@pytest.fixture
def steps(monkeypatch):
    """The rate of each step that trains."""
    taken, step = [], Learner.train_step

    def counted(self, pieces, lr):
        taken.extend([lr] if lr else [])
        return step(self, pieces, lr)

    monkeypatch.setattr(Learner, "train_step", counted)
    return taken


def edit(old, new):
    text = Path("layers.py").read_text()
    assert old in text
    Path("layers.py").write_text(text.replace(old, new))


def test_a_run_is_scored_again_and_gains_a_probe(cli, steps):
    before = result_in(RUN)
    assert str(RUN) in cli(*LAYER, *CUMSUM).out
    after = result_in(RUN)
    assert [key for key in ("id", "metrics", "curves") if after[key] != before[key]] == []
    assert (steps, bool(after["probe"]), bool(after["model"]["probe"])) == ([], True, True)


def test_a_run_whose_layer_now_behaves_otherwise_is_not_served(cli, monkeypatch):
    before = result_in(RUN)
    monkeypatch.setenv("STORED_GAIN", "0.3")
    code, out, _ = cli(*LAYER, *CUMSUM)
    assert (code, str(RUN) in out, result_in(RUN)) == (0, False, before)
    assert "other outputs" in cli(*LAYER, *CUMSUM, "--out", "interrupted").err
    with pytest.raises(BadInput, match="does not give the outputs"):
        seqbench.load_model(RUN, "layers.py:Layer")


def test_a_new_comment_keeps_the_run_and_an_edit_that_acts_only_in_training_does_not(cli, no_training):  # noqa: F811
    edit("cumsum(1)", "cumsum(1) * (1 + self.training)")
    assert "source has changed" in cli(*LAYER, *CUMSUM, "--out", RUN).err
    edit(" * (1 + self.training)", "  # A sum.")
    assert str(RUN) in cli(*LAYER, *CUMSUM).out


def test_a_notebook_s_run_is_kept_unless_its_training_differs(monkeypatch, no_training):  # noqa: F811
    def evaluate(dropout):
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        exec(Path("cell.txt").read_text().replace("0.0", dropout), vars(main))
        settings = tomllib.loads(Path("small.toml").read_text()) | {"task.seq_len": 8}
        return seqbench.evaluate(main.Mine, "cumsum", settings, out="notebook", device="cpu")

    before = result_in("notebook")
    with pytest.raises(BadInput, match="holds another run"):
        evaluate("0.5")
    assert evaluate("0.0").id == before["id"]


def test_an_interrupted_run_ends_as_it_would_have(cli, steps):
    assert (cli(*LAYER, *CUMSUM, "--out", "interrupted").code, len(steps)) == (0, 4)
    weights = (load_file(f"{name}/model.safetensors") for name in ("interrupted", RUN))
    torch.testing.assert_close(*weights, atol=1e-4, rtol=0)


def test_a_run_that_was_trained_wrongly_opens_and_is_not_served(cli):
    for name, folder, fault in (("Marked", "marked", "optimizer marks"), ("InAList", "in-a-list", "linears[0].weight")):
        assert fault in cli("eval", "--model", f"layers.py:{name}", *CUMSUM, "--out", folder).err
        assert not seqbench.load_model(folder, f"layers.py:{name}").training


def test_a_baseline_of_an_earlier_version_loads_as_it_was_trained(cli):
    task = seqbench.get_task("cumsum", seq_len=8)
    inputs, targets = task.batch("test", 0, 4)
    error = (seqbench.load_model("mamba3")(model_inputs(task, inputs)) - torch.from_numpy(targets)).square().mean()
    assert error.item() == pytest.approx(result_in("mamba3")["metrics"]["mse"], rel=1e-5)
    again = cli("eval", "--model", "mamba3", *CUMSUM, "--set", "model.heads=2", "--out", "mamba3")
    assert "the version of mamba3 was 1" in again.err


def test_ladders_and_a_user_s_task_are_taken_up(cli, steps):
    rows = ["--train", "4", "--validation", "2", "--test", "2"]
    assert cli(*LAYER, "--ladder", "steps.toml", *SMALL, "--out", "ladder").code == 0
    assert cli("eval", "--model", "none", "--task", "task.py:Echo", *SMALL, "--out", "own-task").code == 0
    assert cli("generate", "task.py:Echo", "--out", "own-rows", *rows).code == 0
    assert cli("generate", "--ladder", "steps.toml", "--out", "rungs", *rows).code == 0
    assert (cli("verify", "rungs").code, cli("verify", "own-rows").code, steps) == (0, 0, [])


def test_a_guessed_state_and_an_area_short_of_a_rung_are_not_reported_as_facts(cli):
    assert (result_in(RUN)["memory"]["model_state"]["lower_bound"], result_in("short-of-memory")["status"]) == (
        False,
        "ok",
    )
    first, second = (seqbench.load_results(folder).to_pylist()[0] for folder in (RUN, "short-of-memory"))
    assert (first["memory.model_state.lower_bound"], second["status"], second["score"]) == (True, "out-of-memory", None)
    assert cli("eval", "--model", "none", "--ladder", "steps.toml", *SMALL, "--out", "short-of-memory").code == 0
    assert None not in [rung["score"] for rung in result_in("short-of-memory")["rungs"]]


def test_a_suite_and_its_entry_stay_valid_and_can_be_submitted_again(cli, steps):
    submit = ["leaderboard", "submit", "suite", "--author", "a", "--model", "layers.py:Layer", "--name"]
    assert cli(*submit, "as-it-was").code == 0
    assert (cli(*LAYER, "--suite", "pair-v1", "--out", "suite", "--device", "cpu").code, steps) == (0, [])
    assert (cli(*submit, "again").code, len(list(Path("suite").glob("*.verdict.json")))) == (0, 1)
    assert cli("leaderboard", "validate").out == "3 entries are valid\n"
    assert "agrees" in cli("leaderboard", "reproduce", "layer", "--by", "b").out


def test_a_job_that_is_still_queued_is_not_submitted_twice(cli, slurm):  # noqa: F811
    (ticket,) = (t for t in json.loads(Path("queued/slurm/jobs.json").read_text())["runs"].values() if t["index"])
    script = Path("queued/slurm", ticket["batch"], "1_submission.sh").resolve()
    slurm.strangers = [f"1_1|1|PENDING|None|{script}"]
    slurm.reply("sbatch", "1\n")
    slurm.update_queue()
    assert (
        "found 1 run still in Slurm's queue"
        in cli("sweep", "grid.toml", "--out", "queued", "--slurm", "slurm.toml").err
    )
    assert len(list(Path("queued/runs").iterdir())) == 1
