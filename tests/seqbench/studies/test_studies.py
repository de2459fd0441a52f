import ast
import csv
import importlib
import json
import math
from pathlib import Path

import pytest
import torch

from seqbench.core.settings import parse_value
from seqbench.runner.machines import Machines
from seqbench.runner.sweep import plan_sweep
from seqbench.studies import lab, state_modulation
from seqbench.studies.corpus import write_corpus
from seqbench.studies.registry import STUDIES
from seqbench.studies.sizes import mqar
from tests.seqbench.conftest import TINY
from tests.seqbench.studies.test_language_models import FILES

DOCS = Path(__file__).parents[3] / "docs"


def module(name):
    return importlib.import_module(f"seqbench.studies.{name.replace('-', '_')}")


def cell(text):
    try:
        return ast.literal_eval(text or "None")
    except (ValueError, SyntaxError):
        return text


def read_rows(path):
    """Only a token is text that may look like a number."""
    return [
        {key: text if key == "token" else cell(text) for key, text in row.items()}
        for row in csv.DictReader(path.open(encoding="utf-8"))
    ]


@pytest.mark.parametrize("name", STUDIES)
def test_the_documented_verdict_follows_from_the_documented_data(name):
    rows, page = read_rows(DOCS / "studies" / f"{name}.csv"), " ".join((DOCS / "studies.md").read_text("utf-8").split())
    for claim in lab.judged(module(name), rows):
        assert f"| {claim.claim} | {claim.outcome} | {claim.evidence} |" in page
    for note in lab.noted(module(name), rows):
        assert note in page
    assert any(axes.has_data() for axes in module(name).draw(rows).axes)


@pytest.mark.parametrize("size", ["quick", "full", "published"])
@pytest.mark.parametrize("name", [name for name in STUDIES if name != "state-modulation"])
def test_every_run_of_every_size_resolves(name, size, monkeypatch, tmp_path):
    class Planned(Exception):
        pass

    def stop(out, machines, specs):
        raise Planned(specs)

    def whole(*arguments):
        plan = plan_sweep(*arguments)
        assert plan.skipped == []
        return plan

    monkeypatch.setattr(lab, "running", stop)
    monkeypatch.setattr(lab, "plan_sweep", whole)
    monkeypatch.setattr("seqbench.runner.sweep.preflight", lambda *_, **__: None)
    with pytest.raises(Planned) as planned:
        module(name).collect(lab.Lab(tmp_path, Machines("cpu"), size, texts=FILES))
    specs = planned.value.args[0]
    assert min(spec.train.steps for spec in specs) >= (10_000 if size == "published" else 100)
    if name.startswith("ess") and size != "quick":
        assert {spec.model.backbone.short_conv for spec in specs} == {0}


@pytest.fixture
def shrunk(monkeypatch, inline):
    """The first sweeps only, with runs of a few steps."""
    run, tiny = lab.Lab.run, {key: parse_value(text) for key, text in (item.split("=") for item in TINY)}
    monkeypatch.setattr(lab.Lab, "run", lambda self, sweeps: run(self, [(a, b | tiny) for a, b in sweeps[:2]]))


def test_a_study_writes_its_files_resumes_and_keeps_to_its_own_folder(cli, shrunk, monkeypatch):
    code, out, err = cli("study", "DLR_long_shift", "--out", "s")
    assert code == 0, err
    verdict = json.loads(Path("s/verdict.json").read_text())
    assert verdict["claims"] == [c._asdict() for c in module("dlr-long-shift").judge(read_rows(Path("s/data.csv")))]
    assert "held" not in [claim["outcome"] for claim in verdict["claims"]]  # Nothing is learnt in six steps.
    assert len(read_rows(Path("s/data.csv"))) == len(list(Path("s").rglob("result.json"))) == 8
    assert Path("s/figure.png").read_bytes().startswith(b"\x89PNG")
    monkeypatch.setattr("seqbench.train.run.train", lambda *_, **__: pytest.fail("trained again"))
    assert cli("study", "dlr-long-shift", "--out", "s").out == out
    assert cli("study", "dlr-long-shift", "--out", "s", "--size", "small").out == out
    assert verdict["size"] == "small"
    assert "holds dlr-long-shift at the quick size" in cli("study", "ess-init", "--out", "s").err
    assert "at the quick size" in cli("study", "dlr-long-shift", "--out", "s", "--size", "full").err


def test_the_documented_correlations_leave_out_the_control():
    rows = read_rows(DOCS / "studies/language-models.csv")
    mixers = [row for row in rows if row["layer"] != "none"]
    assert len(mixers) == len(rows) - 1
    assert module("language-models").judge(rows) == module("language-models").judge(mixers)


def test_a_failed_run_is_no_evidence():
    rows = read_rows(DOCS / "studies/dlr-long-shift.csv")
    rows[-1]["status"] = "out-of-memory"
    assert {claim.outcome for claim in lab.judged(module("dlr-long-shift"), rows)} == {"cannot be told"}


def test_of_several_rates_the_best_on_validation_stays(shrunk, tmp_path):
    sweep = {"models": "la", "tasks": "cumsum", "seeds": [0, 1], "train.lr": [1e-6, 3e-2, 1e-4]}
    runs = lab.Lab(tmp_path, Machines("cpu"), "quick").run([({}, sweep)])
    assert [(run.result.seed, run.result.train["lr"]) for run in runs] == [(0, 3e-2), (1, 3e-2)]
    assert len(list(tmp_path.rglob("result.json"))) == 4


def test_of_several_rates_the_lowest_perplexity_stays(shrunk, tmp_path):
    write_corpus(FILES, 16, tmp_path / "text")
    sweep = {"models": "la", "data": tmp_path / "text", "train.lr": [1e-6, 3e-2]}
    assert lab.Lab(tmp_path, Machines("cpu"), "quick").run([({}, sweep)])[0].result.train["lr"] == 3e-2


def test_a_ladder_s_run_is_scored_on_its_longest_rung(shrunk, tmp_path):
    own = lab.Lab(tmp_path, Machines("cpu"), "full")
    (run,) = own.run([({}, mqar(own, 4, 32) | {"models": "la"})])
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
