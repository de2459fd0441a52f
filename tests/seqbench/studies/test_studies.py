import json
import math
import shlex
import shutil
from pathlib import Path

import pytest
import torch

from seqbench.core.settings import parse_value
from seqbench.records.stored import read_stored
from seqbench.runner.machines import Machines
from seqbench.runner.sweep import plan_sweep, read_grid
from seqbench.studies import state_modulation
from seqbench.studies.__main__ import readme
from seqbench.studies.corpus import write_corpus
from seqbench.studies.finding import Finding, judged, larger_command, load_study
from seqbench.studies.lab import Lab
from seqbench.studies.registry import STUDIES
from seqbench.studies.rows import Rows
from tests.seqbench.conftest import TINY
from tests.seqbench.studies.test_language_models import FILES

ROOT = Path(__file__).parents[3]
STORED = ROOT / "docs/studies"


def statuses(name, rows):
    return [claim.status for claim in judged(load_study(name), rows)[0]]


def test_the_page_of_results_follows_from_the_data_beside_it():
    assert readme(STORED) == (STORED / "README.md").read_text("utf-8"), "run: python -m seqbench.studies docs/studies"


@pytest.mark.parametrize("name", [name for name in STUDIES if name != "language-models"])  # That one is run below.
def test_each_panel_of_a_figure_has_data(name):
    assert all(axes.has_data() for axes in load_study(name).draw(Rows.read(STORED / f"{name}.csv")).axes)


@pytest.mark.parametrize("size", ["quick", "full", "published"])
@pytest.mark.parametrize("name", [name for name in STUDIES if name != "state-modulation"])
def test_every_run_of_every_size_resolves(name, size, monkeypatch, tmp_path):
    class Asked(Exception):
        pass

    def stop(_, sweeps):
        raise Asked(sweeps)

    monkeypatch.setattr(Lab, "run", stop)
    monkeypatch.setattr(Lab, "texts", FILES)
    monkeypatch.setattr("seqbench.runner.sweep.preflight", lambda *_, **__: None)
    with pytest.raises(Asked) as asked:
        load_study(name).collect(Lab(tmp_path, Machines("cpu"), size))
    for _, axes in asked.value.args[0]:
        plan = plan_sweep(read_grid({}, axes | {"seeds": 0, "train.lr": 1e-3}), Machines("cpu"))
        assert plan.skipped == []
        for _, spec in plan.runs:
            assert spec.train.steps >= (10_000 if size == "published" else 100)
            if name.startswith("ess") and size != "quick":
                assert spec.model.backbone.short_conv == 0


@pytest.fixture
def shrunk(monkeypatch, inline):
    """The first sweeps only, with runs of a few steps."""
    run, tiny = Lab.run, {key: parse_value(text) for key, text in (item.split("=") for item in TINY)}
    monkeypatch.setattr(Lab, "run", lambda self, sweeps: run(self, [(a, b | tiny) for a, b in sweeps[:2]]))


def test_a_study_writes_its_files_resumes_and_keeps_to_its_own_folder(cli, shrunk, monkeypatch):
    code, out, err = cli("study", "DLR_long_shift", "--out", "s")
    assert code == 0, err
    verdict = json.loads(Path("s/verdict.json").read_text())
    outcomes = [claim["outcome"] for claim in verdict["claims"]]
    assert (verdict["format"], verdict["size"]) == (2, "quick")
    assert outcomes == statuses("dlr-long-shift", Rows.read(Path("s/data.csv")))
    assert "held" not in outcomes  # Nothing is learnt in six steps.
    assert len(Rows.read(Path("s/data.csv"))) == len(list(Path("s").rglob("result.json"))) == 8
    assert Path("s/figure.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr("seqbench.train.run.train", lambda *_, **__: pytest.fail("trained again"))
    assert cli("study", "dlr-long-shift", "--out", "s").out == out
    assert "holds dlr-long-shift at the quick size" in cli("study", "ess-init", "--out", "s").err
    assert "at the quick size" in cli("study", "dlr-long-shift", "--out", "s", "--size", "full").err


def test_a_verdict_of_format_1_opens_in_today_s_words_and_keeps_its_folder(cli):
    shutil.copytree(ROOT / "tests/stored/format-1/study", "s")
    path = Path("s/verdict.json")
    path.write_text(path.read_text().replace("did not hold", "cannot be told", 1))
    finding = read_stored(Finding, path)
    assert (finding.size, [claim["outcome"] for claim in finding.claims]) == ("quick", ["undecided", "failed"])
    assert "which must be above 0.3" in finding.text(Path("s"))
    assert "holds dlr-long-shift at the quick size" in cli("study", "ess-init", "--out", "s").err


def test_the_command_for_an_undecided_claim_is_the_next_size_where_there_is_one():
    def command(size, **own):
        return larger_command("state-modulation", Lab(Path("my runs"), Machines("cpu"), size, **own))

    assert shlex.split(command("full"))[2:] == ["state-modulation", "--size", "published", "--out", "my runs-published"]
    assert command("published") is command("quick", language_model="mine/model") is None


def test_the_correlations_of_language_models_leave_out_the_control():
    rows = Rows.read(STORED / "language-models.csv")
    mixers = rows.where(lambda row: row["layer"] != "none")
    assert len(mixers) == len(rows) - 1
    assert load_study("language-models").judge(rows) == load_study("language-models").judge(mixers)


@pytest.mark.parametrize("name", ["dlr-long-shift", "ess-regularizer", "ess-distill"])
def test_a_failed_run_is_no_evidence(name):
    rows = Rows.read(STORED / f"{name}.csv")
    for row in rows.where(seed=1):
        row["status"] = "diverged"
    assert set(statuses(name, rows)) == {"undecided"}


def test_failures_on_mqar_say_nothing_unless_gla_solves_it():
    rows = Rows.read(STORED / "ess-init.csv")
    for row in rows.where(part="trained", layer="gla"):
        row["score"] = 0.0
    assert statuses("ess-init", rows)[3:] == ["undecided"] * 3


def test_a_lead_in_accuracy_of_a_hundredth_is_a_tie():
    rows = Rows.read(STORED / "ess-regularizer.csv")
    for row in rows:
        row["score"] = 0.99 if row["model"] == "la" else 1.0
    ahead_of_la = load_study("ess-regularizer").judge(rows)[-1]
    assert ({each.outcome for each in ahead_of_la.comparisons}, ahead_of_la.status) == ({"tied"}, "failed")


def test_of_several_rates_the_lowest_perplexity_runs_on_the_other_seeds(shrunk, tmp_path):
    write_corpus(FILES[:10], 16, tmp_path / "text")
    sweep = {"models": "la", "data": tmp_path / "text", "seeds": [0, 1], "train.lr": [1e-6, 3e-2]}
    runs = Lab(tmp_path, Machines("cpu"), "quick").run([({}, sweep)])
    assert [(run.result.seed, run.result.train["lr"]) for run in runs] == [(0, 3e-2), (1, 3e-2)]
    assert len(list(tmp_path.rglob("result.json"))) == 3


def test_a_ladder_s_run_is_scored_on_its_longest_rung(shrunk, tmp_path):
    own = Lab(tmp_path, Machines("cpu"), "full")
    (run,) = own.run([({}, own.mqar(4, 32) | {"models": "la"})])
    assert [(rung.task.params["kv_pairs"], rung.level) for rung in run.result.ladder.rungs] == [
        (2, 8),
        (4, 16),
        (4, 32),
    ]
    top = run.result.rungs[-1]
    assert (run.row()["score"], run.row()["ess"]) == (top.score, top.ess)


def test_perplexity_on_repeated_bigrams():
    class Uniform(torch.nn.Module):
        device = "cpu"

        def forward(self, ids):
            return type("Output", (), {"logits": torch.zeros(*ids.shape, 7)})

    rows = state_modulation._losses(Uniform(), [1, 2, 3, 1, 2, 4, 1, 2, 1, 2], window=6)
    assert [row["position"] for row in rows if row["repeated"]] == [4, 9]
    assert [row["loss"] for row in rows] == pytest.approx([math.log(7)] * 8)
