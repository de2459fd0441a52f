import csv
import io
import json
import re
import shutil
import subprocess
from pathlib import Path

import pytest

from seqbench.records.shipped import shipped_entries
from seqbench.records.verdict import Size
from seqbench.report.baselines import baselines, beside
from seqbench.report.compare import Comparison
from seqbench.report.drawing import draw
from seqbench.report.points import Point
from seqbench.report.table import Model, Score, Seed, Task

BOARD = Path(__file__).parents[3] / "leaderboard/submissions"
NASTY = r"[x] \input{a} 50% #1 a_b & $c^~ <d>|--"


def score(name, seeds, task="t", metric="accuracy"):
    return Score(
        Model(name), Task(task, task, "", metric, 0.1), [*map(Seed, seeds)], 0.01, Size(parameters=1000, state=64)
    )


def table(text):
    return list(csv.DictReader(io.StringIO(text)))


def cells(cli, *arguments):
    code, out, err = cli("report", *arguments, "--format", "json")
    assert code == 0, err
    return {(cell["model"], cell["task"]): cell for cell in json.loads(out)["comparison"]["cells"]}


def test_marks_need_the_seeds_support():
    rows = {"mine": [0.5, 0.51, 0.52], "near": [0.48, 0.5, 0.52], "high": [0.9, 0.91, 0.92], "low": [0.2, 0.21, 0.22]}
    rows["twin"] = [0.505, 0.51, 0.515]
    found = Comparison([score(name, seeds) for name, seeds in rows.items()])
    assert [row[-1] for row in found.table().rows] == [
        "0.510 ± 0.010",
        "0.500 ± 0.020 (?)",
        "0.910 ± 0.010 (+) *",
        "0.210 ± 0.010 (-)",
        "0.510 ± 0.005 (=)",
    ]
    assert r"high & 1,000 & 64 & $\mathbf{0.910}_{\pm 0.010}^{\uparrow}$ \\" in found.latex()
    lone = Comparison(
        [score(name, seeds) for name, seeds in (rows | {"one": [0.0], "lost": [0.9, None]}).items()], "low"
    )
    assert [row[-1] for row in lone.table().rows[-4:]] == [
        "0.910 ± 0.010 (+)",
        "0.510 ± 0.005 (+)",
        "0.000 (?)",
        "0.500 ± 0.566 (?) †",
    ]
    assert lone.records()[-2]["to_decide"] == "repeat one with 3 seeds in all"


def test_a_lower_perplexity_is_better():
    found = Comparison(
        [score("a", [9.0, 9.1, 9.2], metric="perplexity"), score("b", [5.0, 5.1, 5.2], metric="perplexity")]
    )
    assert [row[-1] for row in found.table().rows] == ["9.100 ± 0.100", "5.100 ± 0.100 (+) *"]


def test_a_user_s_text_stays_text_in_latex(tmp_path):
    text = Comparison([score(NASTY, [0.5, 0.6], NASTY), score("a\nb", [0.5, 0.6], NASTY)]).latex()
    assert (
        r"{[}x] \textbackslash{}input\{a\} 50\% \#1 a\_b \& \$c\textasciicircum{}\textasciitilde{} "
        r"\textless{}d\textgreater{}\textbar{}-{}- & 1,000"
    ) in text
    assert "\na b & " in text
    if shutil.which("pdflatex"):
        (tmp_path / "a.tex").write_text(
            f"\\documentclass{{article}}\\usepackage{{booktabs}}\\begin{{document}}\n{text}\n\\end{{document}}"
        )
        subprocess.run(["pdflatex", "-halt-on-error", "a.tex"], cwd=tmp_path, check=True, stdin=subprocess.DEVNULL)


@pytest.fixture
def grid(tiny_eval):
    """Two sizes at two rates. The higher rate is the better on validation, and the worse on test."""
    for state in (2, 4):
        more = ["task.seq_len=8", "train.state_budget=0.1", "train.eval_lengths=16", "train.speed_lengths=16"]
        result = tiny_eval("gla", "cumsum", f"model.state={state}", *more, out=f"r/{state}")
        for lr, seed in ((0.1, 0), (0.1, 1), (0.2, 0), (0.2, 1)):
            changed = {
                "id": f"{state}-{lr}-{seed}",
                "seed": seed,
                "train": result["train"] | {"lr": lr},
                "validation": lr,
            }
            changed["metrics"] = result["metrics"] | {"r2": state / 10 - lr + seed / 100}
            Path(f"grid/{changed['id']}").mkdir(parents=True)
            Path(f"grid/{changed['id']}/result.json").write_text(json.dumps(result | changed))
    return result


def test_loose_runs_stand_at_their_best_rate_on_validation(cli, grid):
    found = cells(cli, "grid")
    assert {model: (cell["lr"], cell["seeds"]) for (model, _), cell in found.items()} == {
        "gla state=2": (0.2, pytest.approx([0.0, 0.01])),
        "gla state=4": (0.2, pytest.approx([0.2, 0.21])),
    }
    assert found["gla state=4", "cumsum/mini"]["state"] == grid["memory"]["model_state"]["numbers"]
    assert "Comparison" in cli("report", "grid").out
    assert "<h2>Comparison</h2>" in cli("report", "grid", "--format", "html").out


def test_csv_has_every_figure(cli, grid):
    def numbers(value):
        if isinstance(value, dict):
            value = [item for key, item in value.items() if key != "probe"]  # Its numbers are no figures.
        items = value if isinstance(value, list) else None
        return [value] if items is None else [each for item in items for each in numbers(item)]

    (row,) = table(cli("report", "r/4", "--format", "csv").out)
    held = set(re.findall(r"[^\s,\[\]]+", " ".join(row.values())))
    assert {str(value) for value in numbers(grid) if isinstance(value, float)} <= held
    assert (
        float(row["throughput.by_length.16.train_tokens_per_s"])
        == grid["throughput"]["by_length"][0]["train_tokens_per_s"]
    )
    compared = table(cli("report", "grid", "--compare", "--format", "csv").out)[1]
    assert float(compared["memory.total_ess"]) == pytest.approx(grid["memory"]["total_ess"])


def test_each_figure_has_its_data_beside_it(cli, grid):
    for kind, suffix, start in (
        ("frontier", "pdf", b"%PDF"),
        ("length", "svg", b"<?xml"),
        ("speed", "PNG", b"\x89PNG"),
        ("ess", "pdf", b"%PDF"),
    ):
        assert cli("report", "grid", "--plot", f"{kind}.{suffix}", "--figure", kind).code == 0
        assert Path(f"{kind}.{suffix}").read_bytes().startswith(start)
    assert b"Type3" not in Path("frontier.pdf").read_bytes()
    points = table(Path("frontier.csv").read_text())
    assert [(p["series"], float(p["y"])) for p in points] == [
        ("gla", pytest.approx(0.005)),
        ("gla", pytest.approx(0.205)),
    ]
    assert int(points[1]["x"]) == grid["memory"]["model_state"]["bytes"]
    assert [(p["x"], p["note"]) for p in table(Path("length.csv").read_text())[:2]] == [("16", "untrained"), ("8", "")]
    for flags, message in (
        (["--plot", "frontier.png"], "frontier.csv exists"),
        (["--plot", "a.pdf", "--out", "a.csv"], "--plot writes a.csv too"),
        (["--plot", "a.pdf", "--figure", "ladders"], "needs a run on a ladder"),
        (["--plot", "a.jpg"], "must end in"),
        (["--against", "gla"], "the board has no runs of gla on these tasks"),
        (["--against", "atention"], "Did you mean 'attention'?"),
        (["--groups"], "belong to no group"),
    ):
        code, _, err = cli("report", "grid", *flags)
        assert (code, message in err) == (2, True), err


def test_lines_differ_in_more_than_colour():
    points = [Point("", f"_{place}$", "length", 8, "score", 0.5, 0.5, 0.5) for place in range(25)]
    lines = draw(points, "lines").legends[0].get_lines()
    assert len({(line.get_marker(), str(line._unscaled_dash_pattern)) for line in lines}) == 25


def test_entries_and_baselines_have_the_board_s_figures(cli):
    entries = shipped_entries("ladder-v1")
    found = cells(cli, BOARD / "ladder-v1/kda", "--against", "GLA, kda")
    assert len(found) == 3 * 12
    assert found["gla", "recall"]["score"] == pytest.approx(entries["gla"].submission.tasks["recall"].mean)
    assert found["kda (board)", "parity"]["outcome"] in ("tied", "undecided")
    grouped = cells(cli, BOARD / "ladder-v1/kda", "--against", "dlr", "--groups")
    assert grouped["dlr", "overall"]["score"] == pytest.approx(entries["dlr"].submission.score)
    assert (grouped["dlr", "overall"]["outcome"], grouped["kda", "overall"]["best"]) == ("behind", True)


def test_one_model_s_two_suites_share_a_row(cli):
    found = cells(cli, BOARD / "frontier-v1/gla", BOARD / "ladder-v1/gla", "--against", "la", "--groups")
    assert {model for model, _ in found} == {"gla", "la"}
    assert found["la", "ladder-v1: forgetting"]["outcome"] == "behind"


def test_a_row_does_not_hide_that_its_model_changed(cli, tiny_eval, layer_file):
    for task, width in (("cumsum", 8), ("cummax", 16)):
        tiny_eval("none", task, "task.seq_len=8", f"model.width={width}", out=f"r/none-{task}")
        tiny_eval(layer_file(f"def forward(self, x): return x * {width}"), task, "task.seq_len=8", out=f"r/{task}")
    assert len({model for model, _ in cells(cli, "r")}) == 3
    assert "none differs from task to task in model.width." in cli("report", "r").out


def test_a_ladder_s_run_meets_the_baselines_and_is_told_that_it_trained_less(cli, tiny_eval):
    tiny_eval(
        "gla",
        None,
        "train.state_budget=0.01",
        "train.ess_budget=0",
        "train.steps=2",
        "train.evaluations=1",
        flags=["--ladder", "recall"],
    )
    code, out, _ = cli("report", "run", "--against", "gla,dlr", "--plot", "f.pdf", "--figure", "frontier")
    assert (code, "train.steps is 2 for gla and 900 for gla (board), dlr." in out) == (0, True)
    assert [point["series"] for point in table(Path("f.csv").read_text())] == [
        "gla",
        *["gla (board)"] * 3,
        *["dlr"] * 3,
    ]


@pytest.mark.parametrize("suite", ["ladder-v1", "ladder-v2"])
def test_a_ladder_meets_only_the_baselines_of_its_own_protocol(suite):
    own = baselines(suite)["gla"]["copy"]
    alone = own._replace(model=own.model._replace(name="Mine"), task=own.task._replace(suite=None))
    rivals = {score.model.name: score.task.suite for score in beside([alone], "all")[1:]}
    assert rivals == dict.fromkeys(shipped_entries(suite), suite)


def test_a_quick_look_meets_the_baselines_at_its_rate_and_gives_way_to_the_suite(cli, tiny_suite, inline, monkeypatch):
    ladders = (
        (tiny_suite / "rungs-v1.toml")
        .read_text()
        .replace('"reverse"', '"select"')
        .replace("1e-3, 3e-3, 1e-2", "1e-3, 1e-2, 2e-2")
    )
    (tiny_suite / "ladder-v2.toml").write_text(ladders)
    gla = shipped_entries("ladder-v2")["gla"]
    assert gla.submission.tasks["select"].lr != 0.01
    for suite, rate, seeds in (("ladder-quick", 0.01, 1), ("ladder-v2", gla.submission.tasks["select"].lr, 3)):
        assert cli("eval", "--model", "none", "--suite", suite, "--only", "select", "--out", "s").code == 0
        found = cells(cli, "s", "--against", "gla")
        assert (len(found), found["gla", "select"]["lr"], len(found["none", "select"]["seeds"])) == (2, rate, seeds)
