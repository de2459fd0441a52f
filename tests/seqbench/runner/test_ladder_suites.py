import copy
import hashlib
import json
import shutil
from collections import Counter
from pathlib import Path
from statistics import fmean

import pytest
import torch

import seqbench
from seqbench.layers.build import build_model
from seqbench.records.shipped import shipped_entries
from seqbench.report import baselines
from seqbench.runner.machines import Machines
from seqbench.runner.protocol import plan_suite
from seqbench.runner.suites import load_suite
from seqbench_baselines.registry import MIXERS
from tests.seqbench.leaderboard.conftest import editing, ship

CPU = Machines("cpu")
OFF_IN_V1 = ("conv_skip", "equal_parameters")


@pytest.mark.parametrize(
    ("scores", "tried", "chosen"),
    [
        ({0.003: 0.5, 0.01: 0.7, 0.03: 0.709}, 3, 0.01),
        ({0.003: 0.5, 0.01: 0.7, 0.03: 0.8, 0.09: 0.805}, 4, 0.03),
        ({0.003: 0.5, 0.01: 0.7, 0.03: 0.8, 0.09: 0.9}, 4, 0.09),
        ({0.003: 0.8, 0.01: None, 0.03: 0.795, 0.001: None}, 4, 0.003),
        ({0.003: None, 0.01: None, 0.03: None}, 3, 0.01),
    ],
)
def test_a_rate_must_gain_a_hundredth_and_one_at_the_edge_widens_the_grid(scores, tried, chosen):
    suite = load_suite("ladder-v1")
    search = suite.search(suite.tasks[0])
    assert (search.tried(scores), search.chosen(scores)) == (tuple(scores)[:tried], chosen)


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("ladder-v2", "f344cfe1c2552fbd"),
        ("classic-v1", "145d369c05d2219d"),
        ("frontier-v2", "00c1d1f09f4b3ebe"),
        ("ladder-v1", "00ec94358008cc76"),
        ("frontier-v1", "39fd1df0f284947e"),
        ("ladder-extra-v1", "7b5b48905cf58459"),
        ("mad-v2", "aa7b6544a3ae4610"),
    ],
)
def test_a_suite_is_frozen_with_its_rungs_and_its_choice_of_rate(name, digest):
    """A change needs a new suite, never a new digest."""
    suite = load_suite(name)
    settings = [suite.seeds, suite.margin, suite.widen]
    for model in ("dlr", "gla"):
        for entry, spec, grid in plan_suite(suite, model, {}, CPU):
            rows = (spec.ladder or spec.task).fingerprint
            train = spec.train.model_dump(exclude_defaults=True)
            params = {key: value for key, value in spec.model.params.items() if value or key not in OFF_IN_V1}
            settings.append([entry.key, entry.group, rows, params, train, [*grid]])
    assert hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16] == digest


def test_the_quick_look_and_the_frontier_share_runs_with_the_full_suite():
    quick, full, frontier = (
        plan_suite(load_suite(name), "gla", {}, CPU) for name in ("ladder-quick", "ladder-v2", "frontier-v2")
    )
    assert [list(trial.grid.values()) for trial in quick] == [[trial.grid[0.01]] for trial in full]
    assert [trial.base.model.width for trial in frontier] == [16, 32, 64]
    assert frontier[1].base.id == full[0].base.id
    assert (10 <= len(full) <= 16, load_suite("ladder-quick").ranked) == (True, False)


@pytest.mark.parametrize(
    "name", [name for name, entry in MIXERS.items() if not entry.tss.startswith(("i", "min", "0", "u"))]
)
def test_the_baselines_recurrences_have_equal_state(name):
    """DLR-prod's can only be N(N+1), Based's (n+1)(n+2)/2, and minGRU has one number for each of its channels."""
    (trial,) = plan_suite(load_suite("ladder-v2").only(["recall"]), name, {}, CPU)
    mixer = build_model(trial.base.model, trial.base.task.load()).blocks[0].mixer
    op, channels = mixer.operator(x := torch.zeros(1, 64, 32)), mixer.values(x)[0, :, 0].numel()
    assert op.state_size(32) * channels / op.stride == 32 * {"dlr-prod": 12, "based": 15, "mingru": 2}.get(name, 16)


def test_mad_v2_has_every_setting_of_mad():
    suite = load_suite("mad-v2")
    assert list(Counter(task.group for task in suite.tasks).values()) == [11, 14, 11, 13, 11, 6]
    trials = {trial.entry.key: trial.base for trial in plan_suite(suite, "none", {}, CPU)}
    assert len({spec.id for spec in trials.values()}) == 66
    assert (trials["recall-rows800"].train.rows, trials["recall-rows800"].train.steps) == (800, 200 * 800 // 128)
    assert [trials[f"noisy-recall{v}"].task.load().tokens for v in ("", "-v32", "-v64", "-v128")] == [32, 48, 80, 144]
    assert {spec.task.version for key, spec in trials.items() if "fuzzy" in key} == {2}
    assert [len(suite.only([name]).tasks) for name in ("memorization", "recall-v64")] == [6, 1]


def test_variants_are_scored_as_their_paper_does(cli, tiny_suite, inline):
    (tiny_suite / "paper-v9.toml").write_text(
        'summary = ""\nranked = true\nrates = [0.01]\nseeds = [0]\npublished = "class_accuracy"\n'
        "train = { steps = 2, evaluations = 1, test_rows = 8, ess_budget = 0, state_budget = 0 }\ntasks = [\n"
        '{ name = "recall/mini", group = "r" },\n'
        '{ name = "recall/mini", group = "r", variant = "v8", task = { vocab_size = 8 } }]'
    )
    out = cli("eval", "--model", "none", "--suite", "paper-v9", "--out", "s").out
    scores = [json.loads(path.read_text())["metrics"]["class_accuracy"] for path in Path("s").rglob("result.json")]
    assert ["r", "2", f"{sum(scores) / 2:.3f}"] in map(str.split, out.splitlines())
    assert cli("leaderboard", "submit", "s", "--name", "none", "--author", "A").code == 0


def test_from_a_suite_of_ladders_to_the_board_and_a_verdict(cli, tiny_suite, inline, monkeypatch):
    monkeypatch.setattr("seqbench.train.course.require_no_leak", lambda *_: None)  # It would take half the time.
    command = ("eval", "--model", "dlr", "--suite", "rungs-v1", "--out", "s")
    code, out, err = cli(*command)
    assert (code, "no results of attention, dlr and gla" in " ".join(out.split())) == (0, True), err
    results = [json.loads(path.read_text()) for path in Path("s").rglob("result.json")]
    assert 0.03 in {result["train"]["lr"] for result in results}
    assert sum(result["memory"]["model_state"]["numbers"] is not None for result in results) == 2

    assert cli("leaderboard", "submit", "s", "--name", "dlr", "--author", "A").code == 0
    assert cli("leaderboard", "build", "--out", "site").code == 0
    ship(monkeypatch)
    alike = {name: copy.deepcopy(shipped_entries("rungs-v1")["dlr"]) for name in ("attention", "dlr", "gla")}
    for name, entry in alike.items():
        entry.submission.name = name
    monkeypatch.setattr(baselines, "shipped_entries", {"rungs-v1": alike}.get)
    out = cli(*command).out
    assert (out.count(" +0.00 ["), "ahead of" in out, len(list(Path("s").glob("*.png")))) == (9, False, 1)
    assert all(cli("report", "s", "--format", form).out.count(" +0.00 [") == 9 for form in ("table", "markdown"))
    assert cli("report", "s", "--format", "csv").out.count("rungs-v1") == 2

    entry = Path("leaderboard/submissions/rungs-v1/dlr")
    for change, message in (
        (lambda runs: runs[0]["rungs"].pop(), "has 4 scores, and must have 5"),
        (lambda runs: runs[0].update(rungs=[1.0] * 5), "its rungs give an area of 1.0"),
        (lambda runs: runs.pop(3), "lacks the run with lr=0.03 and seed 0"),
    ):
        shutil.copytree(entry, "draft", dirs_exist_ok=True)
        with editing("draft/tasks/reverse.json") as record:
            change(record["runs"])
        assert message in cli("leaderboard", "validate", "draft").err


def test_a_ladder_on_which_a_layer_takes_no_rung_is_left_out(cli, tiny_suite, inline, layer_file):
    (tiny_suite / "look.toml").write_text('look_at = "rungs-v1"')
    model = layer_file("def forward(self, x):\n    assert x.shape[1] % 16 == 0, 'whole chunks'\n    return x.cumsum(1)")
    code, out, err = cli("eval", "--model", model, "--suite", "look", "--out", "s")
    assert code == 0, err
    assert "no score at 4" in out
    assert "selective-copy is left out, as it takes no trained rung: it raised AssertionError" in " ".join(out.split())
    code, _, err = cli("eval", "--model", model, "--suite", "look", "--out", "s", "--only", "selective-copy")
    assert (code, "AssertionError: whole chunks" in err) == (1, True)


@pytest.fixture
def enter(cli, tiny_suite, inline, brief):
    """Run rungs-v2, which has a primer and longer rungs, and submit it. Return what `eval` prints."""

    def run(model, name, *flags):
        code, out, err = cli("eval", "--model", model, "--suite", "rungs-v2", "--out", name, *flags)
        assert code == 0, err
        code, _, err = cli("leaderboard", "submit", name, "--name", name, "--author", "A")
        assert code == 0, err
        return " ".join(out.split())

    return run


def test_longer_rungs_are_an_ability_of_their_own_from_the_same_runs(cli, enter):
    out = enter("dlr", "dlr")
    runs = seqbench.load_results("dlr").to_pylist()
    swaps = [run for run in runs if run["task"] == "swaps ladder"]
    entry = json.loads(Path("leaderboard/submissions/rungs-v2/dlr/submission.json").read_text())
    assert (len(runs), "length generalization (" in out, "never solved its primer on 2 of 2" in out) == (4, True, True)
    for key, metric in (("swaps", "metrics.area"), ("swaps-longer", "metrics.longer_area")):
        assert entry["tasks"][key]["mean"] == pytest.approx(fmean(run[metric] for run in swaps))
    assert entry["score"] == pytest.approx(fmean(task["mean"] for task in entry["tasks"].values()))
    assert cli("leaderboard", "build", "--out", "site").code == 0
    assert any("never solved its primer" in page.read_text() for page in Path("site").rglob("*.html"))

    shutil.copytree("leaderboard/submissions/rungs-v2/dlr", "draft")
    with editing("draft/tasks/swaps.json") as record:
        record["parameter_budget"] *= 2
    assert "parameter_budget is" in cli("leaderboard", "validate", "draft").err


def test_a_layer_over_the_budget_runs_and_is_marked(cli, enter, layer_file):
    model = layer_file("def forward(self, x): return x * self.w.mean()", "self.w = torch.nn.Parameter(torch.ones(999))")
    assert "It is over the budget" in enter(model, "large")
    assert cli("leaderboard", "build", "--out", "site").code == 0
    assert "large has more parameters than the suite" in Path("leaderboard/README.md").read_text()
    assert "over the budget" not in enter("none", "none")


def test_a_hybrid_is_ranked_and_compared_with_attention_and_its_own_recurrence(cli, enter, layer_file, monkeypatch):
    for name in ("attention", "dlr"):
        enter(name, name)
    ship(monkeypatch)
    out = enter("dlr,attention", "dlr+attention")
    assert ("unranked" in out, "Against dlr alone" in out, out.count("its own recurrence")) == (False, True, 4)
    assert set(seqbench.load_results("dlr+attention")["model"].to_pylist()) == {"dlr,attention"}

    model = layer_file(
        "def forward(self, x): return self.gain * x.cumsum(1)", "self.gain = gain", signature="width, gain=1.0"
    )
    out = enter(f"{model},attention", "mine", "--set", "model.gain=0.5", "--set", "model.heads=1")
    assert ("Against Mine gain=0.5 alone" in out, " attention 0." in out) == (True, True)
    assert "Against Mine gain=0.5 alone" in " ".join(cli("report", "mine").out.split())
    alone = [run for run in seqbench.load_results("mine").to_pylist() if run["model"] == "Mine"]
    assert [run["model.params.gain"] for run in alone] == [0.5] * 4
    assert (
        len(json.loads(Path("leaderboard/submissions/rungs-v2/mine/submission.json").read_text())["model"]["mixers"])
        == 2
    )


def test_the_classic_suite_has_the_sixteen_tasks_and_shares_the_runs_of_layers_at_equal_state():
    def ids(suite, model, options):
        return {trial.entry.key: trial.base.id for trial in plan_suite(load_suite(suite), model, options, CPU)}

    def shared(model, options={}):  # noqa: B006
        return {key for key, _ in ids("classic-v1", model, options).items() & ids("ladder-v2", model, {}).items()}

    tasks = {entry.load().top.name for entry in load_suite("classic-v1").tasks}
    assert tasks == {entry.stem for entry in load_suite("paper-v2").tasks}
    assert (
        shared("gla") == shared("dlr", {"model.state": 8}) == {"recall", "selective-copy", "shift", "reverse", "select"}
    )
    assert shared("dlr") == set()
