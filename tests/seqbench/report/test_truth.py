"""Reports of results that clash, are unfinished, failed, or cannot be compared as they stand."""

import contextlib
import csv
import io
import json
import shutil
from pathlib import Path

import pytest

import seqbench
from seqbench.cli import main
from seqbench.report.collect import collect
from seqbench.report.page import charts
from seqbench.report.reading import of_found
from seqbench.report.verdict import picture
from tests.seqbench.conftest import InlinePool
from tests.seqbench.leaderboard.conftest import editing
from tests.seqbench.report.test_compare import cells
from tests.seqbench.tiny_suite import suite_folder

FORMATS = ("table", "markdown", "csv", "json", "latex")


@pytest.fixture(scope="module")
def _stored(tmp_path_factory):
    """A short suite on `reverse` with two rates and two seeds, under the name that the shipped baselines have."""
    folder = tmp_path_factory.mktemp("stored")
    suites = suite_folder(folder)
    text = (suites / "rungs-v1.toml").read_text().replace("1e-3, 3e-3, 1e-2", "3e-3, 1e-2").replace("0, 1, 2", "0, 1")
    text = text.replace("widen = true", "").replace("layers = 1", "layers = 2").replace("steps = 12", "steps = 2")
    (suites / "ladder-v1.toml").write_text(text)
    with pytest.MonkeyPatch.context() as patch, contextlib.suppress(SystemExit):
        patch.setattr("seqbench.runner.suites._FOLDER", suites)
        patch.setattr("seqbench.runner.machines.LocalPool", InlinePool)
        patch.setattr("seqbench.train.course.require_no_leak", lambda *_: None)
        patch.setattr("seqbench.train.speed._OTHERS_CORES", 1e9)
        patch.setattr("seqbench.train.speed._TIMED_SECONDS", 0)
        patch.setattr("seqbench.train.speed._WARM_UP_SECONDS", 0)
        main(["eval", "--model", "la", "--suite", "ladder-v1", "--only", "reverse", "--out", str(folder / "a")])
    return folder / "a"


@pytest.fixture
def suite(_stored, cli):
    """In `a`, with every rung solved."""
    shutil.copytree(_stored, "a")
    set_rungs("a", [1.0] * 5)


def verdict_file(folder):
    (path,) = Path(folder).glob("*.verdict.json")
    return path


def run_files(folder):
    """The first seed at each rate, and then the second seed."""
    names = json.loads(verdict_file(folder).read_text())["tasks"][0]["runs"]
    return [Path(folder, "runs", name, "result.json") for name in names]


def set_rungs(folder, scores):
    area = sum(score or 0 for score in scores) / 5
    for path in run_files(folder):
        with editing(path) as run:
            run["metrics"]["area"] = area
            for rung, score in zip(run["rungs"], scores, strict=True):
                rung.update(score=score, reason=None if score else "its outputs are not finite")
    with editing(verdict_file(folder)) as verdict:
        verdict["tasks"][0].update(scores=[area] * 2, mean=area, spread=0)
        verdict["tasks"][0]["ladder"]["scores"] = [scores] * 2


def end(path, status):
    with editing(path) as run:
        run.update(status=status, validation=None, rungs=[], lengths={}, throughput=None, memory={})
        run["metrics"] = {run["metric"]: None, "floor": run["metrics"]["floor"]}


def table(cli, *arguments):
    return list(csv.DictReader(io.StringIO(cli("report", *arguments, "--format", "csv").out)))


def crosses(figure):
    lines = (line for axes in figure.axes for line in axes.lines if line.get_marker() == "x")
    return [tuple(at) for line in lines for at in line.get_xydata()]


def page_charts(*folders):
    return {c.title: c for c in charts(of_found(collect([*map(Path, folders)])))}


def test_different_results_under_one_id_are_both_shown_in_any_order(cli, suite):
    shutil.copytree("a", "b")
    set_rungs("b", [0.5] * 5)
    for form in FORMATS:
        out = cli("report", "a", "b", "--format", form).out
        assert out == cli("report", "b", "a", "--format", form).out
        assert ("la {(}a)" if form == "latex" else "la (a)") in out
    rows = table(cli, ".")
    assert [(row["model"], row["score"], row["rungs.4.score"]) for row in rows] == [
        ("la (a)", "1.0", "1.0"),
        ("la (b)", "0.5", "0.5"),
    ]
    loose = cells(cli, "b/runs", "a/runs")
    assert {model: cell["seeds"] for (model, _), cell in loose.items()} == {"la (a)": [1, 1], "la (b)": [0.5, 0.5]}
    assert sorted(seqbench.load_results("b", "a")["model"].to_pylist()) == ["la (a)"] * 3 + ["la (b)"] * 3


def test_a_verdict_does_not_borrow_another_folder_s_runs(cli, suite):
    shutil.copytree("a", "b")
    set_rungs("b", [0.5] * 5)
    run_files("a")[2].unlink()
    assert [row["rungs.4.score"] for row in table(cli, "a", "b")] == ["1.0", "0.5"]


def test_copies_count_once_with_what_was_measured_since(cli, suite):
    wanted = cli("report", "a").out
    shutil.copytree("a", "0")
    for path in run_files("0"):
        with editing(path) as run:
            run.update(throughput=None, seconds={})
    with editing(verdict_file("0")) as verdict:
        verdict["tasks"][0]["ladder"]["size"]["state"] = None
    assert cli("report", "0", "a").out == cli("report", "a", "0").out == wanted
    assert len(seqbench.load_results("0", "a")) == 3


@pytest.mark.parametrize("place", range(3))
def test_a_verdict_with_a_run_that_lacked_memory_is_no_verdict(cli, suite, place):
    end(run_files("a")[place], "out-of-memory")
    assert "is no verdict" in cli("report", "a").err
    for form in FORMATS:
        code, out, err = cli("report", "a", "--against", "gla", "--format", form)
        assert (code, "repeat its" in out) == (0, True), err
        assert not any(word in out for word in ("behind", "ahead", "1.000", "gla"))
    assert "No verdict" in cli("report", "a", "--format", "html").out


def test_a_verdict_stays_void_once_another_command_has_redone_its_run(cli, suite):
    with editing(verdict_file("a")) as verdict:
        verdict["tasks"][0]["scores"][1] = None
    out = cli("report", "a").out
    assert ("No verdict" in out, "reach" in out) == (True, False)


def test_an_unfinished_run_is_in_no_mean_and_a_diverged_one_is_marked(cli, suite):
    with editing(verdict_file("a")) as verdict:
        path = next(p for p in run_files("a") if json.loads(p.read_text())["id"] == verdict["tasks"][0]["chosen"][1])
    for other in (
        other
        for other in run_files("a")[:2]
        if json.loads(other.read_text())["train"]["lr"] != verdict["tasks"][0]["lr"]
    ):
        other.unlink()
    end(path, "out-of-memory")
    (cell,) = cells(cli, "a/runs").values()
    assert (cell["seeds"], cell["failed"]) == ([1.0], None)
    assert "Unfinished for lack of memory" in cli("report", "a/runs", "--compare").out
    assert crosses(page_charts("a/runs")["Scores against floors"].figure) == []
    end(path, "diverged")
    (cell,) = cells(cli, "a/runs").values()
    assert (cell["score"], cell["failed"]) == (0.5, "1 failed")
    bars = page_charts("a/runs")["Scores against floors"].figure
    assert (crosses(bars), bars.axes[0].patches[0].get_width()) == ([(0.5, 0)], 0.5)


def test_a_length_without_a_score_is_missing(cli, tiny_suite, inline):
    file = tiny_suite / "tiny-v1.toml"
    file.write_text(file.read_text().replace("1e-3, 1e-2, 3e-2", "1e-2").replace("0, 1, 2", "0, 1"))
    flags = ["--suite", "tiny-v1", "--only", "cumsum", "--set", "train.eval_lengths=16", "--out", "s"]
    assert cli("eval", "--model", "none", *flags).code == 0
    with editing(run_files("s")[1]) as run:
        run["lengths"]["16"] = None
    (row,) = table(cli, "s")
    assert ("no score at length 16" in row["note"], row["lengths.16.r2"]) == (True, "")
    assert cli("report", "s", "--plot", "f.svg", "--figure", "length").code == 0
    points = csv.DictReader(Path("f.csv").read_text().splitlines())
    assert [(point["x"], point["note"]) for point in points] == [("8", ""), ("", "no score at length 16")]


def test_a_failed_rung_shows_in_every_table_and_figure(cli, suite):
    set_rungs("a", [1.0, 1.0, None, 1.0, 1.0])
    for form in FORMATS:
        for flags in ([], ["--runs"], ["--compare"], ["--groups"]):
            assert "no score at 16 values" in cli("report", "a", *flags, "--format", form).out, (form, flags)
    text = " ".join(cli("report", "a").out.split())
    assert (" 8 values" in text, "at least 64" in text, "A failed run or rung" in text) == (True, False, True)
    assert set(seqbench.load_results("a")["failed"].to_pylist()) == {"no score at 16 values"}
    assert crosses(picture(collect([Path("a")]).suites[0], "la")) == [(16, 0)]
    assert crosses(page_charts("a")["Ladders"].figure) == [(16, 0)]


def test_equal_models_have_equal_sizes_whatever_their_tasks(cli, tiny_eval):
    def sizes(*folders):
        lines = cli("report", *folders, "--compare", "--format", "markdown").out.splitlines()
        return [tuple(line.split(" | ")[1:3]) for line in lines if line.startswith(("| gla", "| twin"))]

    runs = {task: tiny_eval("gla", task, "task.seq_len=32", out=task) for task in ("mqar", "cumsum")}
    assert runs["mqar"]["model"]["parameter_count"] != runs["cumsum"]["model"]["parameter_count"]
    shutil.copytree("cumsum", "twin")
    with editing("twin/result.json") as run:
        run["id"], run["model"]["name"] = "other", "twin"
    assert sizes("mqar", "cumsum", "twin") == [(f"{run['model']['parameter_count']:,}", "-")] * 2
    first, second = sizes("mqar", "twin")
    blocks = sum(weight.numel() for weight in seqbench.load_model("mqar").blocks.parameters())
    assert first == second == (f"{blocks:,}", "-")


def test_speeds_from_two_places_are_marked(cli, suite):
    shutil.copytree("a", "b")
    set_rungs("b", [0.5] * 5)
    for folder, threads in (("a", 3), ("b", 5)):
        for path in run_files(folder):
            with editing(path) as run:
                if speed := run["throughput"]:
                    speed["hardware"]["threads"], speed["by_length"] = threads, [speed | {"length": 999}]
    for flags in ([], ["--runs"], ["--runs", "--format", "latex"], ["--compare", "--format", "csv"]):
        out = cli("report", "a", "b", *flags).out
        assert (out.count("3 threads"), out.count("5 threads")) == (1, 1), flags
    assert len(page_charts("a", "b")["Speed by length"].figure.axes) == 2 * len(["training", "decoding"])


def test_a_lower_bound_is_never_placed_or_bare(cli, suite):
    with editing(verdict_file("a")) as verdict:
        verdict["tasks"][0]["ladder"]["size"].update(state=77, lower_bound=True)
    for path in run_files("a"):
        with editing(path) as run:
            run["memory"]["model_state"].update(numbers=77, bytes=308, lower_bound=True)
    assert all("at least 77" in cli("report", "a", *flags).out for flags in ([], ["--compare"]))
    assert [row["state bytes"] for row in table(cli, "a") + table(cli, "a", "--runs")] == ["at least 308"] * 4
    assert cli("report", "a", "--against", "gla", "--plot", "f.svg", "--figure", "frontier").code == 0
    points = {point["model"]: point for point in csv.DictReader(Path("f.csv").read_text().splitlines())}
    assert (points["gla"]["x"], points["la"]["x"], "declare state_size" in points["la"]["note"]) == ("4608", "", True)
    assert "declare state_size" in cli("report", "a", "--plot", "g.svg", "--figure", "frontier").err
    chart = page_charts("a")["Score against state size"]
    assert (chart.figure, "declare state_size" in chart.gaps[0]) == (None, True)


def test_a_deeper_model_is_not_compared_with_the_baselines(cli, suite):
    def compared():
        marked = (cells(cli, "a", "--against", "gla", *flags).values() for flags in ([], ["--groups"]))
        return ["ahead of" in cli("report", "a").out, *(any(c["outcome"] for c in each) for each in marked)]

    assert compared() == [True] * 3
    for path in run_files("a"):
        with editing(path) as run:
            run["model"]["params"]["layers"] = 4
    assert compared() == [False] * 3
    why = "It has 4 layers and the baselines have 2, so it is not compared."
    assert why in cli("report", "a").out
    assert "not compared: 4 layers in la; 2 layers in gla." in cli("report", "a", "--against", "gla").out
    assert why in " ".join(picture(collect([Path("a")]).suites[0], "la").get_suptitle().split())
