import csv
import importlib
import json
import math
from pathlib import Path

import pytest
import torch

from seqbench.core.settings import parse_value
from seqbench.experiments.runner import Machines
from seqbench.experiments.sweep import plan_sweep
from seqbench.studies import lab, state_modulation
from seqbench.studies.registry import STUDIES
from tests.seqbench.conftest import TINY

DOCS = Path(__file__).parents[3] / "docs"


def module(name):
    return importlib.import_module(f"seqbench.studies.{name.replace('-', '_')}")


def read_rows(path):
    """Only a token is text that may look like a number."""
    return [
        {
            key: text if key == "token" or "," in text else parse_value(text) if text else None
            for key, text in row.items()
        }
        for row in csv.DictReader(path.open(encoding="utf-8"))
    ]


@pytest.mark.parametrize("name", STUDIES)
def test_the_documented_verdict_follows_from_the_documented_data(name):
    rows, page = read_rows(DOCS / "studies" / f"{name}.csv"), " ".join((DOCS / "studies.md").read_text("utf-8").split())
    for claim in lab.judged(module(name), rows):
        assert f"| {claim.claim} | {claim.outcome} | {claim.evidence} |" in page
    assert any(axes.has_data() for axes in module(name).draw(rows).axes)


@pytest.mark.parametrize("name", [name for name in STUDIES if name != "state-modulation"])
def test_every_run_of_the_published_size_resolves(name, monkeypatch):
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
    monkeypatch.setattr("seqbench.experiments.sweep.preflight", lambda *_, **__: None)
    monkeypatch.setattr("seqbench.studies.ess_init._untrained", lambda *_: {})
    with pytest.raises(Planned) as planned:
        module(name).collect(lab.Lab(Path(), Machines("cpu"), published=True))
    assert min(spec.train.steps for spec in planned.value.args[0]) >= 10_000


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
    monkeypatch.setattr("seqbench.harness.run.train", lambda *_, **__: pytest.fail("trained again"))
    assert cli("study", "dlr-long-shift", "--out", "s").out == out
    assert "holds dlr-long-shift at the small size" in cli("study", "ess-init", "--out", "s").err


def test_a_failed_run_is_no_evidence():
    rows = read_rows(DOCS / "studies/dlr-long-shift.csv")
    rows[-1]["status"] = "out-of-memory"
    assert {claim.outcome for claim in lab.judged(module("dlr-long-shift"), rows)} == {"cannot be told"}


def test_of_several_rates_the_best_on_validation_stays(shrunk, tmp_path):
    sweep = {"models": "la", "tasks": "cumsum", "seeds": [0, 1], "train.lr": [1e-6, 3e-2, 1e-4]}
    runs = lab.Lab(tmp_path, Machines("cpu"), False).run([({}, sweep)])
    assert [(run.result.seed, run.result.train["lr"]) for run in runs] == [(0, 3e-2), (1, 3e-2)]


def test_perplexity_on_repeated_bigrams():
    class Uniform(torch.nn.Module):
        device = "cpu"

        def forward(self, ids):
            return type("Output", (), {"logits": torch.zeros(*ids.shape, 7)})

    rows = state_modulation._losses(Uniform(), [1, 2, 3, 1, 2, 4, 1, 2, 1, 2], window=6)
    assert [row["position"] for row in rows if row["repeated"]] == [4, 9]
    assert [row["loss"] for row in rows] == pytest.approx([math.log(7)] * 8)
