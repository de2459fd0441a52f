"""The docs' examples, run as a reader would run them."""

import json
import re
import shlex
from pathlib import Path

import pytest
import torch

import seqbench
from seqbench.runs.spec import TrainConfig
from seqbench.tasks.ladders import ladder_names
from seqbench_baselines.config import BackboneConfig
from seqbench_baselines.registry import MIXERS
from seqbench_generators.registry import TASKS

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "leaderboard/README.md", *sorted(ROOT.glob("docs/*.md"))]


def text(name):
    return (ROOT / "docs" / f"{name}.md").read_text(encoding="utf-8")


def blocks(name, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(name), re.DOTALL | re.MULTILINE)


def follow(cli, name, example=0):
    for file in re.findall(r"Save this as `(.*?\.py)`", text(name))[example : example + 1]:
        Path(file).write_text(blocks(name, "python")[example])
    for line in blocks(name, "sh")[example].splitlines():
        code, _, err = cli(*shlex.split(line)[1:])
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


def test_measuring_a_finished_run(cli):
    result = follow(cli, "identity")
    assert (list(result["lengths"]), result["train"]["ess_samples"]) == (["64"], 16)


@pytest.mark.parametrize(
    ("name", "made"),
    [("tasks", "targets"), ("models", "state"), ("ess", "small"), ("backends", "y"), ("state", "state")],
)
def test_a_page_s_python_runs(name, made):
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
