"""The docs' examples, run as a reader would run them, and their links."""

import json
import os
import re
import shlex
import subprocess
import sys
from pathlib import Path

import datasets
import pyarrow
import pytest
import torch

import seqbench
from seqbench.records.spec import TrainConfig
from seqbench.tasks.ladders import ladder_names
from seqbench_baselines.config import BackboneConfig
from seqbench_baselines.registry import MIXERS
from seqbench_generators.registry import TASKS
from tests.seqbench.conftest import _brief_timing, brief, inline, sets, tiny_suite  # noqa: F401

ROOT = Path(__file__).parents[1]
PAGES = [
    path
    for folder in (".", "docs", "docs/studies", "leaderboard", "benchmarks")
    for path in (ROOT / folder).glob("*.md")
]
BRIEF = sets("train.evaluations=1", "train.validation_rows=32", "train.test_rows=128")
UNMEASURED = sets("train.ess_budget=0", "train.state_budget=0")


def anchor(heading):
    return re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-")


def sections(path):
    """The text under each heading, by the heading's anchor."""
    _, *parts = re.split(r"^#+ (.*)", path.read_text(encoding="utf-8"), flags=re.MULTILINE)
    return dict(zip(map(anchor, parts[::2]), parts[1::2], strict=True))


def text(place):
    """A page of docs/, or one section of it as `page#anchor`."""
    page, _, section = place.partition("#")
    path = ROOT / "docs" / f"{page}.md"
    return sections(path)[section] if section else path.read_text(encoding="utf-8")


def blocks(place, language):
    return re.findall(rf"^```{language}\n(.*?)^```", text(place), re.DOTALL | re.MULTILINE)


def run(cli, commands, more=()):
    """`more` is added to each `eval`."""
    for line in commands:
        code, _, err = cli(*shlex.split(line, comments=True)[1:], *(more if " eval " in line else ()))
        assert code == 0, err


def only_result(folder="runs"):
    (result,) = Path(folder).rglob("result.json")
    return json.loads(result.read_text())


def follow(cli, place, file, more=()):
    """Save a section's example as `file`, and run its commands."""
    Path(file).write_text(blocks(place, "python" if file.endswith(".py") else "toml")[0])
    run(cli, blocks(place, "sh")[0].splitlines(), more)


def test_from_a_layer_s_file_to_a_result(cli):
    follow(cli, "your-layer#from-a-file-to-a-result", "layers.py", [*BRIEF, *sets("train.batch_size=4")])
    assert only_result()["memory"]["state"]["size"] == 2 * 32
    run(
        cli,
        [
            f"seqbench check --model layers.py:{name} --task cummax --set model.width=8 --set task.seq_len=8"
            for name in ("GatedConv", "mamba2")
        ],
    )


@pytest.mark.usefixtures("inline")
def test_from_a_copy_of_fla_s_layer_to_a_verdict(cli, tiny_suite, monkeypatch):  # noqa: F811
    place = "your-layer#a-copy-of-one-of-flas-layers"
    monkeypatch.setenv("PATH", f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}")
    subprocess.run(["bash", "-ec", blocks(place, "bash")[0]], check=True)
    assert "self.b_proj(hidden_states) - 2" in Path("mine.py").read_text()
    check, verdict = blocks(place, "sh")[0].splitlines()
    run(cli, [f"{check} --set model.width=8 --set task.seq_len=32 --set train.state_budget=0.1"])
    run(cli, [verdict.replace("ladder-quick", "rungs-v2")])
    results = [json.loads(path.read_text()) for path in Path("runs").rglob("result.json")]
    assert {path for result in results for path in result["paths"]} >= {"fla-0.6.2-operators", "fused-delta-rule"}
    assert any(result["memory"]["ess"] for result in results)


def test_from_an_operator_s_file_to_its_scores(cli):
    follow(
        cli,
        "your-layer#a-layer-on-an-operator",
        "forgetful.py",
        [*BRIEF, *sets("train.batch_size=8", "train.state_budget=0")],
    )
    result = only_result()
    assert result["metrics"]["r2"] > 0.8
    assert 1 <= result["memory"]["ess"] <= result["memory"]["tss"] == 8
    assert result["throughput"]["decode_method"] == "its operators"
    assert Path("first.png").exists()


@pytest.mark.usefixtures("inline", "brief")
def test_from_a_verdict_to_the_fault_and_to_a_better_layer(cli, tiny_suite, capsys):  # noqa: F811
    """With one rate and a sixth of the steps."""
    suite = tiny_suite / "ladder-v2.toml"
    short = "steps = 150, evaluations = 1, ess_budget = 0, test_rows = 32,"
    changes = {"[5e-3, 1e-2, 2e-2]": "[1e-2]", "widen = true": "", "train = {": f"train = {{ {short}"}
    for old, new in changes.items():
        suite.write_text(suite.read_text().replace(old, new))
    Path("chunked.py").write_text(blocks("comparing", "python")[0])
    _, inspected, compared = (cli(*line.split()[1:]).out for line in blocks("comparing", "sh")[0].splitlines())
    assert ("Rung 16 divides best at position 48:" in inspected, Path("fails.png").exists()) == (True, True)
    assert "Chunked carry=True is ahead at recall" in compared
    assert len(list(Path("runs/compare").rglob("result.json"))) % 3 == 2  # The verdict's run was reused.


def test_a_hugging_face_model_learns_by_the_loop_of_the_docs_and_of_the_card(cli):
    place = "data#scoring-a-model-trained-elsewhere"
    (loop,), (generate, score) = blocks(place, "python"), blocks(place, "sh")
    run(cli, [generate])
    on_the_card = re.search(r"```python\n(.*)\nloss = (.*)", Path("data/easy/README.md").read_text())
    assert all(line in loop for line in on_the_card.groups())
    torch.manual_seed(0)
    exec(loop, {})
    assert json.loads(cli(*score.split()[1:], "--json").out)["accuracy"] > 0.9


def test_from_a_task_s_file_to_its_scores(cli, monkeypatch):
    monkeypatch.setenv("SEQBENCH_TASKS", "")
    follow(cli, "tasks#your-own-task", "majority.py", BRIEF + UNMEASURED)
    assert only_result()["metrics"]["accuracy"] > 0.9


def test_from_a_ladder_s_file_to_its_rungs(cli):
    follow(cli, "tasks#your-own-ladder", "sums.toml", BRIEF + UNMEASURED)
    assert [(rung["level"], rung["score"] > 0.8) for rung in only_result()["rungs"][:3]] == [
        (8, True),
        (16, True),
        (32, True),
    ]


@pytest.mark.usefixtures("inline", "brief")
def test_from_a_layer_s_file_to_a_latex_table_and_a_frontier(cli, tiny_suite):  # noqa: F811
    """With one rate, two seeds and two steps."""
    suite = tiny_suite / "frontier-v2.toml"
    short = "steps = 2, evaluations = 1, validation_rows = 2, test_rows = 2, ess_budget = 0, state_budget = 0.01,"
    changes = {"[5e-3, 1e-2, 2e-2]": "[1e-2]", "true\nseeds = [0, 1, 2]": "false\nseeds = [0, 1]"}
    for old, new in (changes | {"train = {": f"train = {{ {short}"}).items():
        suite.write_text(suite.read_text().replace(old, new))
    follow(cli, "reports", "decaying.py")
    run(cli, ["seqbench check --model decaying.py:Decaying --task cummax --set model.width=8 --set task.seq_len=8"])
    models = ["Decaying", "attention", "dlr", "gla", "mlstm"]
    assert re.findall(r"^(\w+) & .*\\pm", Path("table.tex").read_text(), re.MULTILINE) == models
    assert re.findall(r"^recall,(\w+),", Path("frontier.csv").read_text(), re.MULTILINE) == sorted(
        models * 3, key=models.index
    )
    assert Path("frontier.pdf").read_bytes().startswith(b"%PDF")


@pytest.mark.usefixtures("brief")
def test_from_real_data_to_scores_past_their_floors(cli):
    exec(blocks("../benchmarks/README#scores-on-real-data", "python")[0], {})
    commands = blocks("data#your-own-data", "sh")[0].splitlines()
    run(cli, commands[:2], BRIEF + UNMEASURED + sets("train.batch_size=4", "train.steps=40"))
    run(cli, commands[2:], BRIEF + UNMEASURED + sets("train.batch_size=8", "train.steps=200"))
    words, digits = (only_result(f"runs/{name}")["metrics"] for name in ("python", "digits"))
    assert words["perplexity"] < words["floor"] - 0.1
    assert digits["accuracy"] > digits["floor"] + 0.1


@pytest.mark.usefixtures("brief")
def test_measuring_a_finished_run(cli):
    run(cli, blocks("results", "sh")[0].splitlines(), BRIEF + sets("train.batch_size=2", "train.state_budget=0"))
    result = only_result()
    assert (list(result["lengths"]), result["train"]["ess_samples"]) == (["64"], 16)


@pytest.mark.filterwarnings("ignore:This DataLoader will create")
@pytest.mark.parametrize(
    ("page", "made"),
    [
        ("tasks#tasks", "targets"),
        ("data#reading-a-dataset", "loader"),
        ("models", "state"),
        ("state", "small"),
        ("machines", "y"),
        ("training", "table"),
    ],
)
def test_a_page_s_python_runs(cli, page, made):
    run(cli, ["seqbench generate mqar --out data/mqar --train 4 --validation 4 --test 4"])
    names = {"seqbench": seqbench, "torch": torch, "datasets": datasets, "pyarrow": pyarrow}
    exec("\n".join(blocks(page, "python")), names)
    assert made in names


def test_every_name_and_key_is_documented():
    for page, names in (
        ("tasks", TASKS),
        ("models", [*MIXERS, *(f"model.{key}" for key in BackboneConfig.model_fields)]),
        ("verdict", ladder_names()),
        ("training", TrainConfig.model_fields),
    ):
        assert [name for name in names if f"`{name}`" not in text(page)] == []


@pytest.mark.parametrize("page", sorted(PAGES), ids=lambda page: page.relative_to(ROOT).as_posix())
def test_links_lead_somewhere(page):
    broken = []
    for file, section in re.findall(r"\]\(([^)#:]*)#?([^):]*)\)", page.read_text(encoding="utf-8")):
        target = page.parent / file if file else page
        if not target.exists() or (section and section not in sections(target)):
            broken.append(f"{file}#{section}")
    assert broken == []
