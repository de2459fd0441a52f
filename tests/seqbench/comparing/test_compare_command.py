import csv
import json
from pathlib import Path

import pytest

import seqbench
from seqbench.comparing import running, state
from seqbench.core.errors import BadInput
from seqbench.records.shipped import shipped_entries
from seqbench.report.table import Model, Score, Task
from seqbench.runner import machines
from seqbench.runner.workers import LocalPool
from tests.seqbench.conftest import InlinePool, sets

pytestmark = pytest.mark.usefixtures("inline", "brief")

SHORT = ["train.steps=1", "train.primer_share=0", "train.evaluations=1", "train.ess_budget=0", "train.lr=0.01"]
SHORT += ["train.validation_rows=2", "train.test_rows=2", "train.batch_size=2"]
WHOLE = """
import torch

class Whole(torch.nn.Linear):
    def __init__(self, task):
        super().__init__(task.channels, task.outputs)
"""
MINE = """
import torch

class Mine(torch.nn.Module):
    def __init__(self, width, gain: float = 1.0, unused: int = 0, taps: int = 2):
        super().__init__()
        self.gain, self.conv = gain, torch.nn.Conv1d(width, width, taps, groups=width, padding=taps - 1)

    def forward(self, x):
        return self.gain * self.conv(x.mT)[..., : x.shape[1]].mT
"""


@pytest.fixture
def compare(cli):
    Path("mine.py").write_text(MINE)
    Path("sums.toml").write_text('task = "cumsum"\nlevel = "seq_len"\nrungs = [4, 8]')

    def run(*words, short=True):
        code, out, err = cli("compare", *words, *(["--only", "sums.toml", *sets(*SHORT)] if short else []), "--json")
        assert code == 0, err
        return json.loads(out)

    return run


@pytest.fixture
def one_look(monkeypatch):
    monkeypatch.setattr("seqbench.comparing.looks.LOOKS", (2,))


def results(folder="runs"):
    return [json.loads(path.read_text()) for path in Path(folder).rglob("result.json")]


def test_baselines_come_from_the_board_and_nothing_is_trained(compare):
    found = compare("attention", "gla", "--only", "recall", "--only", "forgetting", short=False)
    entries = shipped_entries("ladder-v2")
    means = [entries[name].submission.tasks["recall"].mean for name in ("attention", "gla")]
    recall, forgetting, overall = found["differences"]
    assert (recall["a"], recall["b"], recall["outcome"], recall["seeds"]) == ("attention", "gla", "ahead", 3)
    assert recall["low"] < recall["difference"] == pytest.approx(means[0] - means[1])
    assert overall["difference"] == pytest.approx((recall["difference"] + forgetting["difference"]) / 2)
    assert "The state differs: attention has 32,896 and gla has 1,152 numbers." in found["notes"]
    assert results() == []


def test_other_widths_come_from_the_frontier_with_a_figure_of_the_differences(compare):
    models = ["mlstm", "dlr", "--only", "recall", "--vary", "width=16,32,64", "--minutes", 0, "--plot", "a.png"]
    found = compare(*models, short=False)
    assert [(each["a"], each["at"], each["seeds"]) for each in found["differences"]] == [
        (f"mlstm width={width}", {"model.width": width}, 3) for width in (16, 32, 64)
    ]
    points = [(float(row["x"]), float(row["y"])) for row in csv.DictReader(Path("a.csv").read_text().splitlines())]
    assert points == [(each["at"]["model.width"], each["difference"]) for each in found["differences"]]
    assert "No decided order changes with model.width." in found["notes"]


def test_a_change_of_order_is_named(compare, monkeypatch):
    on_the_board = running._on_the_board

    def ruined_when_wide(side, trial):
        score = on_the_board(side, trial)
        return score.with_scores([0.0] * 3) if side.label == "attention width=64" else score

    monkeypatch.setattr(running, "_on_the_board", ruined_when_wide)
    notes = compare("attention", "gla", "--only", "recall", "--vary", "width=32,64", short=False)["notes"]
    assert "The order changes on recall: attention is ahead of gla at width=32, and behind gla at width=64." in notes


def test_an_entry_s_further_seeds_are_trained_at_its_rate_and_only_where_undecided(compare, monkeypatch):
    asked = []

    def note(runner, searches):
        asked.extend((spec.model.name, spec.ladder.name, search.rates, list(search.seeds)) for spec, search in searches)
        if searches:
            raise machines.OutOfTime
        return []

    monkeypatch.setattr(running, "search_rates", note)
    found = compare("gla", "gla-block", "dlr", "--only", "recall", short=False)
    assert [each["outcome"] for each in found["differences"]] == ["undecided", "ahead", "ahead"]
    rates = {name: entry.submission.tasks["recall"].lr for name, entry in shipped_entries("ladder-v2").items()}
    assert asked == [(name, "recall", (rates[name],), [3, 4, 5]) for name in ("gla", "gla-block")]


def test_sides_are_paired_and_a_repeat_trains_nothing(cli, compare, one_look):
    found = compare("mine.py:Mine", "--vary", "gain=0.5,2")
    (difference,) = found["differences"]
    runs = {(run["model"]["params"]["gain"], run["seed"]): run["metrics"]["area"] for run in results()}
    assert sorted(runs) == [(0.5, 0), (0.5, 1), (2, 0), (2, 1)]
    assert (difference["a"], difference["ability"]) == ("Mine gain=0.5", "sums")
    assert difference["a_score"] == pytest.approx((runs[0.5, 0] + runs[0.5, 1]) / 2)
    assert compare("mine.py:Mine", "--vary", "gain=0.5,2", "--minutes", 0, "--out", "other") == found
    assert results("other") == []
    assert cli("inspect", found["runs"]["Mine gain=2"]["sums"], "--model", "mine.py:Mine").code == 0


def test_no_run_starts_after_the_budget_and_a_repeat_goes_on(compare, one_look, monkeypatch):
    now = [0.0]

    class Slow(InlinePool):
        def perform(self, jobs):
            for done in super().perform(jobs):
                now[0] += 60
                yield done

    monkeypatch.setattr(machines, "LocalPool", Slow)
    for module in (machines, running):
        monkeypatch.setattr(module, "time", type("Clock", (), {"monotonic": lambda: now[0]}))
    found = compare("none", "mine.py:Mine", "--minutes", 2.5)
    assert [found["differences"][0][key] for key in ("outcome", "difference", "seeds")] == ["undecided", None, 0]
    assert (len(results()), "The budget of 2.5 minutes ran out" in str(found["notes"])) == (3, True)
    assert (compare("none", "mine.py:Mine", "--minutes", 0.5)["differences"][0]["seeds"], len(results())) == (2, 4)


def test_real_workers_take_no_job_after_the_deadline(compare, one_look, monkeypatch):
    monkeypatch.setattr(machines, "LocalPool", LocalPool)
    clock = type("Clock", (), {"monotonic": lambda: 1e9 * len(results())})
    for module in (machines, running):
        monkeypatch.setattr(module, "time", clock)
    compare("none", "mine.py:Mine", "--workers", 1)
    assert len(results()) == 1


def test_a_deep_hybrid_makes_every_model_as_deep_and_all_have_equal_parameters(compare, one_look):
    found = compare("none,none,none,mine.py:Mine", "none", "--set", "model.width=16")
    assert {(run["model"]["params"]["layers"], run["model"]["params"]["width"]) for run in results()} == {(4, 16)}
    first, second = (size["parameters"] for size in found["sizes"].values())
    assert first == pytest.approx(second, rel=0.02)


def test_the_state_is_held_equal_by_the_option_that_is_named(compare):
    found = compare("gla", "dlr", "--set", "model.gla.state=6", "--equal-state", "state", "--minutes", 0)
    assert {name: size["state"] for name, size in found["sizes"].items()} == {"gla": 512, "dlr state=3": 512}
    assert "state differs" not in str(found["notes"])


def test_a_matched_option_leaves_the_rivals_the_same_at_every_size(compare, monkeypatch):
    def flipping(side, trial):
        wins = (side.name == "gla") == (side.at["model.width"] == 16)
        return Score(Model(""), Task("", ""), []).with_scores([float(wins)] * 3)

    monkeypatch.setattr(running, "_on_the_board", flipping)
    found = compare("gla", "dlr", "--vary", "width=16,32", "--equal-state", "dlr.state")
    assert [each["b"] for each in found["differences"]] == ["dlr dlr.state=4 width=16", "dlr dlr.state=8 width=32"]
    assert "The order changes on sums: gla is ahead of dlr at width=16, and behind dlr at width=32." in found["notes"]


def test_a_whole_model_is_spared_the_backbone_s_keys_and_unequal_sizes_are_told_first(compare, caplog):
    Path("whole.py").write_text(WHOLE)
    compare("whole.py:Whole", "none,none,none,gla", "--set", "model.width=16", "--minutes", 0)
    assert "The parameters differ: none,none,none,gla has" in caplog.text


@pytest.mark.parametrize(
    ("numbers", "wanted", "value"),
    [
        (lambda n: 64 * n, 64 * 77, 77),
        (lambda n: n * n, 50, 7),
        (lambda n: None if 32 % n else 1024 // n, 128, 8),
        (lambda n: None if n % 4 else n, 1000, 1000),
        (lambda n: None, 5, None),
    ],
)
def test_the_nearest_value_is_found_whichever_way_the_state_goes(numbers, wanted, value):
    assert state._nearest(numbers, wanted) == value


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("gla", "name two models"),
        ("gla atention", "Did you mean 'attention'"),
        ("mine.py:Mine old/mine.py:Mine", "mine.py:Mine and old/mine.py:Mine are the same model"),
        ("gla gla", "gla #1 and gla #2 are the same model"),
        ("gla dlr --only recal", "Did you mean 'recall'"),
        ("gla --vary stat=4,8", "Did you mean 'state'"),
        ("gla --vary state=4", "needs two values"),
        ("gla --vary state", "with its values"),
        ("gla --vary state=4,4", "are the same model"),
        ("gla --vary state=4,-1", "state"),
        ("gla --vary train.ess_samples=4,8", "are the same model"),
        ("mine.py:Mine --vary unused=1,2", "Mine unused=1 and Mine unused=2 are the same model"),
        ("local-attention --vary window=100,200", "are the same model"),
        ("gla,gla,gla,attention gla --set model.layers=2", "must be a multiple"),
        ("gla dlr --minutes -1", "at least 0"),
        ("gla dlr --equal-state width", "--equal-state needs an option"),
        ("gla dlr --set model.gla.state=1 --equal-state state", "the nearest is 256, at model.state=1"),
        ("gla dlr --plot mine.py", "must end in"),
    ],
)
def test_bad_input_is_refused_before_any_training(cli, compare, words, message):
    Path("old").mkdir()
    Path("old/mine.py").write_text(f"# An earlier version.{MINE}")
    code, _, err = cli("compare", *words.split(), "--only", "sums.toml")
    assert (code, message in err, results()) == (2, True, []), err


def test_from_python_with_classes_and_in_every_format(cli, one_look):
    import torch

    def make(gain):
        class Odd_name(torch.nn.Linear):
            def __init__(self, width):
                super().__init__(width, width)

            def forward(self, x):
                return gain * super().forward(x)

        return Odd_name

    settings = {key: json.loads(value) for key, value in (each.split("=") for each in SHORT)}
    found = seqbench.compare(make(1.0), make(2.0), only="reverse", settings=settings)
    assert [(each["a"], each["b"]) for each in found.differences] == [("Odd_name #1", "Odd_name #2")]
    assert r"Odd\_name \#1 & Odd\_name \#2 & fixed kernels" in found.latex()
    assert "Here fixed kernels stands for reverse alone." in str(found)
    assert found.render("csv").startswith("a,b,ability,a_score,b_score,difference,low,high,outcome,seeds\n")
    assert list(Path().iterdir()) == []
    with pytest.raises(BadInput, match="a list for each key"):
        seqbench.compare("gla", vary={"state": 8})
