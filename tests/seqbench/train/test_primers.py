import json
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from seqbench.train.learner import Learner
from tests.seqbench.conftest import TINY, on_two_ranks, repeatable, sets, stopped_at_write

LADDER = 'task = "cumsum"\nlevel = "seq_len"\nunit = "steps"\nprimers = [2, 3]\nrungs = [4, 8]\n'
SETTINGS = ["model.layers=1", "train.ess_budget=0", "train.primer_share=15", "train.lr=0.02"]
NEVER = "train.primer_score=1"

pytestmark = pytest.mark.usefixtures("brief")


@pytest.fixture
def climb(tiny_eval):
    Path("sums.toml").write_text(LADDER)
    return lambda *settings, model="gla", out="run": tiny_eval(
        model, None, *SETTINGS, *settings, out=out, flags=["--ladder", "sums.toml"]
    )


@pytest.fixture
def steps(monkeypatch):
    """The length and the rate of each step that trains."""
    taken, step = [], Learner.train_step

    def noted(self, pieces, lr):
        taken.extend([(pieces[0].inputs.shape[1], lr)] if lr else [])
        return step(self, pieces, lr)

    monkeypatch.setattr(Learner, "train_step", noted)
    return taken


def test_each_primer_trains_alone_until_it_is_solved_and_the_rungs_keep_all_their_steps(climb, steps):
    result = climb()
    first, second = (primer["step"] for primer in result["primers"])
    assert [(primer["level"], primer["solved"]) for primer in result["primers"]] == [(2, True), (3, True)]
    assert 0 < first < second < 90
    assert min(primer["score"] for primer in result["primers"]) >= 0.8
    assert [length for length, _ in steps] == [2] * first + [3] * (second - first) + [4, 8] * 3
    assert {lr for _, lr in steps[:second]} == {0.02}
    assert [rung["level"] for rung in result["rungs"]] == [4, 8]


def test_a_run_that_never_solves_its_primer_goes_on_and_says_so(cli, climb, steps):
    result = climb(NEVER, "train.primer_share=5")
    assert [length for length, _ in steps] == [2] * 30 + [4, 8] * 3
    assert [(primer["step"], primer["solved"]) for primer in result["primers"]] == [(30, False)] * 2
    flags = sets(*TINY, *SETTINGS, NEVER, "train.primer_share=5")
    assert "never solved" in cli("eval", "--model", "gla", "--ladder", "sums.toml", "--out", "run", *flags).out
    assert "never solved its primer" in cli("report", "run").out


def test_no_share_means_no_primers(climb, steps):
    assert (climb("train.primer_share=0")["primers"], len(steps)) == ([], 6)


def test_a_stop_in_or_after_the_primers_resumes_to_the_same_result(climb, layer_file):
    model = layer_file("def forward(self, x): return self.drop(x.cumsum(1))", "self.drop = torch.nn.Dropout(0.02)")
    wanted, stopped = repeatable(climb(model=model, out="whole")), []
    for stop in (3, 4, 5, 9):
        with stopped_at_write(stop):
            climb(model=model, out=f"cut{stop}")
        stopped.append(json.loads(Path(f"cut{stop}/checkpoint.json").read_text()))
        assert repeatable(climb(model=model, out=f"cut{stop}")) == wanted
    assert (stopped[0]["primer_step"], stopped[0]["step"], stopped[-1]["step"] > 0) == (20, 0, True)


def test_two_ranks_leave_the_primers_when_one_process_does(climb):
    alone = climb(model="dlr", out="one")
    spread = on_two_ranks("two", "--model", "dlr", "--ladder", "sums.toml", *sets(*TINY, *SETTINGS))
    assert alone["primers"][0]["solved"]
    assert spread["primers"] == [pytest.approx(primer, abs=1e-3) for primer in alone["primers"]]
    torch.testing.assert_close(*map(load_file, ("two/model.safetensors", "one/model.safetensors")), atol=2e-3, rtol=0)


def test_a_primer_that_a_layer_cannot_take_is_passed_over(climb, layer_file, steps):
    model = layer_file("def forward(self, x):\n    assert x.shape[1] != 2\n    return x.cumsum(1)")
    assert [primer["level"] for primer in climb(model=model)["primers"]] == [3]
    assert steps[0][0] == 3


def test_other_primers_make_another_run(cli, climb):
    climb("train.primer_share=0")
    Path("sums.toml").write_text(LADDER.replace("[2, 3]", "[2]"))
    flags = sets(*TINY, *SETTINGS, "train.primer_share=0")
    assert "the rungs' hash was" in cli("eval", "--model", "gla", "--ladder", "sums.toml", "--out", "run", *flags).err


def test_a_ladder_s_folder_has_its_primers(cli):
    Path("sums.toml").write_text(LADDER)
    assert cli("generate", "--ladder", "sums.toml", "--out", "rows", "--train", "8").code == 0
    assert json.loads(Path("rows/ladder.json").read_text())["rungs"] == ["rung-4", "rung-8", "primer-1", "primer-2"]
    assert cli("show", "--ladder", "sums.toml").out.count("primer") == 2
