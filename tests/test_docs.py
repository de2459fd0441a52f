"""The docs' examples, run as a reader would run them."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch

import seqbench
from seqbench.records.spec import TrainConfig
from seqbench.tasks.ladders import ladder_names
from seqbench_baselines.config import BackboneConfig
from seqbench_baselines.registry import MIXERS
from seqbench_generators.registry import TASKS
from tests.seqbench.conftest import InlinePool, sets
from tests.seqbench.tiny_suite import suite_folder

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "leaderboard/README.md", *sorted(ROOT.glob("docs/*.md"))]


def text(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(name), re.DOTALL | re.MULTILINE)


def follow(cli, name, example=0, more=()):
    for file in re.findall(r"Save this as `(.*?\.py)`", text(name))[example : example + 1]:
        Path(file).write_text(blocks(name, "python")[example])
    for line in blocks(name, "sh")[example].splitlines():
        code, _, err = cli(*shlex.split(line)[1:], *(more if " eval " in line else ()))
        assert code == 0, err
    (result,) = Path("runs").rglob("result.json")
    return json.loads(result.read_text())


def test_from_a_layer_s_file_to_a_result(cli):
    assert follow(cli, "your-mixer")["memory"]["state"]["size"] == 2 * 32
    for name in ("GatedConv", "LinearAttention", "mamba2"):
        assert cli("check", "--model", f"layers.py:{name}", "--task", "cummax", "--set", "model.width=8")[0] == 0


def test_from_a_mixer_s_file_to_its_scores(cli):
    result = follow(cli, "your-mixer", example=1)
    assert result["metrics"]["r2"] > 0.8
    assert 1 <= result["memory"]["ess"] <= result["memory"]["tss"] == 8
    assert result["throughput"]["decode_method"] == "its operators"
    assert Path("first.png").exists()


def test_from_a_task_s_file_to_its_scores(cli, monkeypatch):
    monkeypatch.setenv("SEQBENCH_TASKS", "")
    assert follow(cli, "your-task")["metrics"]["accuracy"] > 0.9


def test_from_a_ladder_s_file_to_its_rungs(cli):
    Path("sums.toml").write_text(blocks("ladders", "toml")[0])
    result = follow(cli, "ladders")
    assert [(rung["level"], rung["score"] > 0.8) for rung in result["rungs"][:3]] == [(8, True), (16, True), (32, True)]


def test_from_a_layer_s_file_to_a_latex_table_and_a_frontier(cli, monkeypatch, tmp_path):
    """With one rate, two seeds and two steps."""
    suite = suite_folder(tmp_path) / "frontier-v1.toml"
    short = "steps = 2, evaluations = 1, validation_rows = 2, test_rows = 2, ess_budget = 0, state_budget = 0.01,"
    changes = {"[3e-3, 1e-2, 3e-2]": "[1e-2]", "true\nseeds = [0, 1, 2]": "false\nseeds = [0, 1]"}
    for old, new in (changes | {"train = {": f"train = {{ {short}"}).items():
        suite.write_text(suite.read_text().replace(old, new))
    monkeypatch.setattr("seqbench.runner.suites._FOLDER", suite.parent)
    monkeypatch.setattr("seqbench.runner.machines.LocalPool", InlinePool)
    Path("decaying.py").write_text(blocks("paper", "python")[0])
    for line in blocks("paper", "sh")[0].splitlines():
        code, _, err = cli(*shlex.split(line)[1:])
        assert code == 0, err
    models = ["Decaying", "attention", "dlr", "gla", "based"]
    assert re.findall(r"^(\w+) & .*\\pm", Path("table.tex").read_text(), re.MULTILINE) == models
    assert re.findall(r"^recall,(\w+),", Path("frontier.csv").read_text(), re.MULTILINE) == sorted(
        models * 3, key=models.index
    )
    assert Path("frontier.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.parametrize(("example", "steps", "metric", "sign"), [(0, 60, "perplexity", -1), (1, 300, "accuracy", 1)])
def test_from_real_data_to_a_score_past_its_floor(cli, example, steps, metric, sign):
    exec(blocks("your-data", "python")[example], {})
    short = [f"{steps=}", "batch_size=8", "evaluations=1", "validation_rows=32", "test_rows=128", "state_budget=0"]
    metrics = follow(cli, "your-data", example, sets(*(f"train.{each}" for each in short)))["metrics"]
    assert sign * metrics[metric] > sign * metrics["floor"] + 0.1


def test_measuring_a_finished_run(cli):
    result = follow(cli, "identity")
    assert (list(result["lengths"]), result["train"]["ess_samples"]) == (["64"], 16)


@pytest.mark.parametrize(
    ("name", "made"),
    [
        ("tasks", "targets"),
        ("models", "state"),
        ("ess", "small"),
        ("backends", "y"),
        ("state", "state"),
        ("python", "table"),
    ],
)
def test_a_page_s_python_runs(cli, name, made):
    names = {"seqbench": seqbench, "torch": torch}
    exec("\n".join(blocks(name, "python")), names)
    assert made in names


def test_every_name_and_key_is_documented():
    for page, names in (
        ("tasks", TASKS),
        ("models", [*MIXERS, *(f"model.{key}" for key in BackboneConfig.model_fields)]),
        ("ladders", ladder_names()),
        ("training", TrainConfig.model_fields),
    ):
        assert [name for name in names if f"`{name}`" not in text(page)] == []


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        assert target.exists()
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text(encoding="utf-8"), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings]
