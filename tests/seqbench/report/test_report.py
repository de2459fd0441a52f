import csv
import io
import json
import re
from pathlib import Path

import pytest

from tests.seqbench.conftest import TINY, sets

NASTY = "=1+1 <script>$x^$ | *a*"


@pytest.fixture
def runs(tiny_eval):
    return [tiny_eval("gla", "mqar", f"model.state={n}", "train.speed_lengths=32", out=f"r/{n}") for n in (2, 4)]


def test_a_table_has_a_column_for_what_varies(cli, runs):
    rows = list(csv.DictReader(io.StringIO(cli("report", "r", "--format", "CSV").out)))
    assert [(row["model.state"], float(row["score"]), float(row["ess"])) for row in rows] == [
        (str(run["model"]["params"]["state"]), run["metrics"]["accuracy"], run["memory"]["ess"]) for run in runs
    ]
    assert "model.width" not in rows[0]
    assert cli("report", "r", "r/2").out == cli("report", "r").out
    assert cli("report", "r", "--format", "markdown").out.count("| gla | mqar/mini |") == 2


def test_models_that_were_trained_differently_show_how(cli, tiny_eval):
    tiny_eval("gla", "cumsum", "task.seq_len=8", out="r/a")
    tiny_eval("attention", "cumsum", "model.layers=1", out="r/b")
    assert cli("report", "r", "--format", "csv").out.startswith("model,task,task.seq_len,model.layers,seed,")


def test_the_page_needs_nothing_else_and_names_stay_text(cli, runs):
    runs[0]["model"]["name"] = NASTY
    Path("r/2/result.json").write_text(json.dumps(runs[0]))
    assert cli("report", "r", "--format", "html", "--out", "page.html").code == 0
    page = Path("page.html").read_text(encoding="utf-8")
    for title in ("Scores against floors", "Learning curves", "state size", "task-adjusted ESS", "Breakdowns"):
        assert title in page
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert {link[:15] for link in re.findall(r'(?:src|href)="([^"]*)', page)} == {"data:image/png;"}
    assert f"'{NASTY}" in cli("report", "r", "--format", "csv").out
    assert r"\<script\>\$x^\$ \| \*a\*" in cli("report", "r", "--format", "markdown").out
    assert cli("report", "r", "--out", "page.html").code == 2
    assert Path("page.html").read_text(encoding="utf-8") == page


def test_a_suite_is_reported_by_its_verdict(cli, tiny_suite, inline):
    printed = cli("eval", "--model", "dlr", "--suite", "tiny-v1", "--out", "s").out
    assert printed.startswith(cli("report", "s").out)
    assert len(cli("report", "s", "--format", "csv").out.splitlines()) == 1 + 2
    assert len(cli("report", "s", "--format", "csv", "--runs").out.splitlines()) == 1 + 10


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "holds no result.json"), ("{", "not valid JSON"), ('{"format": 3}', "upgrade it"), ("{}", "is missing")],
)
def test_what_is_not_a_result_is_named(cli, content, message):
    Path("r").mkdir()
    if content:
        Path("r/result.json").write_text(content)
    code, _, err = cli("report", "r")
    assert (code, message in err) == (2, True)


def test_what_cannot_be_read_costs_a_warning_and_no_other_run(cli, runs):
    wanted, good = cli("report", "r").out, runs[0] | {"id": "other"}
    spoilt = {
        "another tool's": '{"accuracy": 0.5}',
        "a list": "[1]",
        "cut": json.dumps(good)[:200],
        "no floor": json.dumps(good | {"metrics": {"accuracy": 0.5}}),
        "a word for a score": json.dumps(good | {"metrics": {"accuracy": "high", "floor": 0}}),
        "no score at a length": json.dumps(good | {"lengths": {"8": {"floor": 0}}}),
        "no hardware": json.dumps(good | {"throughput": good["throughput"] | {"hardware": {}}}),
    }
    for name, text in spoilt.items():
        Path("r", name).mkdir()
        Path("r", name, "result.json").write_text(text)
    Path("r/cut.verdict.json").write_text("{")
    code, out, err = cli("report", "r")
    assert (code, out, err.count("warning: left out")) == (0, wanted, len(spoilt) + 1)


def test_no_figure_drops_a_run_without_saying_why(cli, tiny_eval):
    short = ("task.seq_len=8", "train.speed_lengths=16")
    gru = tiny_eval("torch.nn:GRU", "cumsum", *short, "train.state_budget=1", out="r/gru")
    tiny_eval("none", "cumsum", *short, out="r/none")
    assert cli("eval", "--model", "la", "--task", "cumsum", "--out", "r/la", *sets(*TINY, "train.lr=1e30")).code == 1
    sections = dict(re.findall(r"<h2>(.*?)</h2>(.*?)(?=<h2>|$)", cli("report", "r", "--format", "html").out, re.DOTALL))

    def missing(title):
        return dict(re.findall(r"Not shown: (\w+) on cumsum/mini[^:]*: (.*)\.</p>", sections[title]))

    failed = {"la": "it ended as diverged"}
    assert missing("Learning curves") == missing("Speed by length") == failed
    assert missing("Score against state size") == failed | {"none": "train.state_budget is 0"}
    assert "<img" in sections["Score against state size"]
    assert missing("Score against TSS").keys() == {"la", "none", "GRU"}
    assert "not timed: it ended as diverged" in sections["Speed"]
    rows = {row["model"]: row for row in csv.DictReader(io.StringIO(cli("report", "r", "--format", "csv").out))}
    assert (rows["GRU"]["measured state"], rows["GRU"]["note"]) == ("16", "no ESS: no operator")
    assert int(rows["GRU"]["state bytes"]) == gru["memory"]["model_state"]["bytes"]
    assert rows["none"]["note"] == "no state: train.state_budget is 0"
