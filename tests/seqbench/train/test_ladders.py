import json
import os
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from safetensors.torch import load_file

import seqbench
from seqbench.core.errors import Forbidden
from seqbench.layers.resolve import resolve
from seqbench.records.ladder import area, reach
from seqbench.records.probe import same_model
from seqbench.records.spec import TrainConfig
from seqbench.tasks.ladders import load_ladder
from seqbench.train.course import Course
from seqbench.train.optimizer import learning_rate
from tests.seqbench.conftest import ONCE, TINY, on_two_ranks, repeatable, sets, stopped_at_write

CPU = torch.device("cpu")
LADDER = 'task = "cumsum"\nlevel = "seq_len"\nunit = "steps"\nrungs = [4, 8, 16]\nuntrained = [32]\n'


@pytest.fixture
def climb(cli, tiny_eval):
    Path("sums.toml").write_text(LADDER)
    return lambda model="gla", *settings, out="run": tiny_eval(
        model, None, "model.layers=1", *settings, out=out, flags=["--ladder", "sums.toml"]
    )


def course_of(ladder, **train):
    settings = {f"train.{key}": value for key, value in train.items()}
    return Course(resolve("none", load_ladder(ladder), settings, 0, CPU), CPU)


@pytest.mark.parametrize(
    ("scores", "level", "text"),
    [
        ([1, 1, 0.8, 0.1], 8 * 2**0.5, "11 pairs"),
        ([0.95, 0.45, 1, 1], 4 * 2**0.1, "4.3 pairs"),
        ([1, 1, 1, 0.9], 32, "at least 32 pairs"),
        ([0.89, 1, 1, 1], 0, "under 4 pairs"),
        ([1, 1, None, None], 8, "8 pairs"),
        ([1, 1, None, 1], 8, "8 pairs"),
        ([None, 1, 1, 1], 32, "at least 32 pairs"),
        ([None, None, 0.85, 1], 0, "under 16 pairs"),
        ([None] * 4, 0, "under 4 pairs"),
    ],
)
def test_the_reach_is_where_the_score_first_falls_below_nine_tenths(scores, level, text):
    found = reach([4, 8, 16, 32], scores)
    assert (found.level, found.text("pairs")) == (pytest.approx(level), text)


@given(st.lists(st.floats(0, 1), min_size=4, max_size=4), st.floats(0, 1))
def test_a_higher_score_never_lowers_the_area_or_the_reach(scores, gain):
    higher = [score + gain * (1 - score) for score in scores]
    assert reach([1, 2, 4, 8], higher).level >= reach([1, 2, 4, 8], scores).level - 1e-9
    assert 0 <= area(scores, [0.5] * 4) <= area(higher, [0.5] * 4) <= 1


def test_the_trapezoid():
    config = TrainConfig(steps=100, lr=1, warmup=0.04, schedule="trapezoid")
    assert [learning_rate(config, step) for step in (0, 3, 70, 85, 99)] == pytest.approx([0.25, 1, 1, 0.5, 1 / 30])


def test_steps_take_the_trained_rungs_in_turn_with_equal_tokens_and_fresh_rows():
    course = course_of("v1/parity")
    batches = [course.batches(step, 1, 1)[0].inputs for step in range(8)]
    assert [tuple(inputs.shape) for inputs in batches] == [(256, 4), (128, 8), (64, 16), (32, 32)] * 2
    assert batches[7].tolist() == load_ladder("v1/parity").top.batch("train", 32, 32)[0].tolist()


def test_zoology_goes_through_its_five_sets_in_order_for_32_epochs():
    course, ladder = course_of("zoology"), load_ladder("zoology")
    assert course.spec.train.steps == 32 * 707
    for step, rung, first in ((0, 0, 0), (389, 0, 389 * 256), (391, 1, 0), (628, 4, 0), (707, 0, 0), (1178, 2, 256)):
        wanted = ladder.rungs[rung].task.batch("train", first, 256)[0]
        np.testing.assert_array_equal(course.batches(step, 1, 1)[0].inputs, wanted)
    tested = [(stage.task.length, stage.task.kv_pairs, stage.spec.train.test_rows) for stage in course.tested]
    pairs = [(64, 4), (64, 8), (64, 16), (128, 32), (256, 64), (512, 128), (1024, 256)]
    assert tested == [(*pair, 1000) for pair in pairs]
    assert [rung.trained for rung in ladder.tested] == [True, False, False, False, True, False, False]


def test_a_run_has_each_rung_s_score_ess_and_state(cli, climb):
    result = climb("gla", "train.steps=30", "train.state_budget=0.2")
    rungs = result["rungs"]
    assert [(rung["level"], rung["trained"]) for rung in rungs] == [(4, True), (8, True), (16, True), (32, False)]
    assert result["metrics"]["area"] == pytest.approx(np.mean([max(0, rung["score"]) for rung in rungs]))
    assert result["metrics"]["area"] > 0.05
    assert result["validation"] == pytest.approx(np.mean([max(0, rung["validation"]) for rung in rungs[:3]]))
    assert all(1 <= rung["ess"] <= rung["tss"] and 1 <= rung["state"]["used"] <= 32 for rung in rungs)
    assert (rungs[2]["ess"], result["throughput"]["length"]) == (result["memory"]["ess"], 16)
    assert "sums ladder" in cli("report", "run").out
    assert "<h2>Ladders</h2>" in cli("report", "run", "--format", "html").out
    assert cli("ess", "run").code == 0


def test_longer_rungs_are_scored_apart(cli, climb):
    together = climb("gla", "train.steps=30", out="together")
    Path("sums.toml").write_text(LADDER.replace("untrained = [32]", "longer = [20, 32]"))
    apart = climb("gla", "train.steps=30")
    scores = [max(0, rung["score"]) for rung in apart["rungs"]]
    assert scores[:3] == [max(0, rung["score"]) for rung in together["rungs"][:3]]
    assert [apart["metrics"][key] for key in ("area", "longer_area")] == pytest.approx(
        [np.mean(scores[:3]), np.mean(scores[3:])]
    )
    cells = json.loads(cli("report", "run", "--format", "json").out)["comparison"]["cells"]
    found = {cell["task"]: (cell["score"], [rung["level"] for rung in cell["rungs"]]) for cell in cells}
    metrics = apart["metrics"]
    assert found == {"sums": (metrics["area"], [4, 8, 16]), "sums-longer": (metrics["longer_area"], [20, 32])}


def test_the_state_can_be_measured_afterwards(climb):
    first, again = climb(), climb("gla", "train.state_budget=0.2")
    assert [rung["state"]["size"] is None for rung in first["rungs"] + again["rungs"]] == [True] * 4 + [False] * 4
    assert first["metrics"] == again["metrics"]


def test_a_stop_at_any_checkpoint_resumes_to_the_same_result(climb):
    wanted = repeatable(climb(out="whole"))
    for stop in (3, 5):  # After steps 2 and 4, in the middle of a turn.
        with stopped_at_write(stop):
            climb(out=f"cut{stop}")
        assert Path(f"cut{stop}/checkpoint.json").exists()
        assert repeatable(climb(out=f"cut{stop}")) == wanted


def test_the_penalty_weighs_the_same_on_a_short_rung_of_fixed_rows(cli):
    """A new WLA's decay is 0.5^(1/16) in each of a head's 4 keys, and the first step is on the short rung."""
    Path("fixed.toml").write_text('task = "cumsum"\nlevel = "seq_len"\nrungs = [4, 32]\nrows = [8, 8]\n')
    settings, losses = [*TINY, "model.width=8", "model.layers=1", "train.steps=1"], []
    for weight in (0, 1):
        flags = sets(*settings, f"train.decay_penalty={weight}")
        assert cli("eval", "--model", "wla", "--ladder", "fixed.toml", "--out", weight, *flags).code == 0
        losses.append(json.loads(Path(f"{weight}/result.json").read_text())["curves"][-1]["loss"])
    assert losses[1] - losses[0] == pytest.approx(2 * (1 - 0.5 ** (1 / 16)), rel=1e-3)


def test_two_ranks_with_accumulation_match_one_process(tiny_eval):
    """The pieces are uneven, and so are their numbers of targets."""
    rungs = "[{ max_len = 32, min_len = 16 }, { max_len = 64, min_len = 32 }]"
    Path("lists.toml").write_text(f'task = "listops"\nlevel = "max_len"\nrungs = {rungs}')
    settings = ["model.layers=1", "train.batch_size=7", "train.decay_penalty=0.1", "train.ess_budget=0"]
    alone = tiny_eval("gla", None, *settings, out="one", flags=["--ladder", "lists.toml"])
    flags = sets(*TINY, *settings, "train.accumulation=2")
    spread = on_two_ranks("two", "--model", "gla", "--ladder", "lists.toml", *flags)
    wanted, found = ([point["loss"] for point in result["curves"][1:]] for result in (alone, spread))
    assert found == pytest.approx(wanted, rel=1e-5)
    assert spread["metrics"] == pytest.approx(alone["metrics"], abs=1e-4)
    torch.testing.assert_close(*map(load_file, ("two/model.safetensors", "one/model.safetensors")), atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    ("condition", "trained", "scored"),
    [("<= 16", [4, 8, 16], [4, 8, 16]), ("<= 8", [4, 8], [4, 8]), ("% 8 == 0", [8, 16], [8, 16, 32])],
)
def test_a_rung_that_a_layer_cannot_take_is_marked_and_the_rest_stand(
    cli, climb, layer_file, thorough, condition, trained, scored
):
    model = layer_file(
        f"def forward(self, x):\n    assert x.shape[1] {condition}, 'no such length'\n    return x.cumsum(1)"
    )
    result = climb(model, ONCE)
    assert [rung["level"] for rung in result["rungs"] if rung["trained"]] == trained
    assert [rung["level"] for rung in result["rungs"] if rung["score"] is not None] == scored
    assert all("no such length" in rung["reason"] for rung in result["rungs"] if rung["score"] is None)
    assert result["metrics"]["area"] == pytest.approx(sum(max(0, r["score"] or 0) for r in result["rungs"]) / 4)
    assert result["throughput"]["length"] == trained[-1]
    assert cli("ess", "run", "--model", model).code == 0


def test_a_rung_that_lacked_memory_is_tried_again(cli, climb, layer_file, thorough, monkeypatch):
    forward = "def forward(self, x):\n    import os\n    if x.shape[1] == 32 and 'BUSY' in os.environ:\n"
    model = layer_file(f"{forward}        raise MemoryError\n    return x.cumsum(1)")
    with monkeypatch.context() as patch:
        patch.setenv("BUSY", "1")
        settings = sets(*TINY, "model.layers=1")
        code, _, err = cli("eval", "--model", model, "--ladder", "sums.toml", "--out", "run", *settings)
        assert (code, "out-of-memory" in err) == (1, True)
    resumed, calm = repeatable(climb(model)), repeatable(climb(model, out="calm"))
    assert same_model(resumed["model"].pop("probe"), calm["model"].pop("probe"))
    assert resumed == calm | {"id": resumed["id"]}  # The id holds the first probe, which lacked that length.


def test_a_layer_is_distilled_on_the_longest_trained_rung(cli, climb):
    top = climb()["rungs"][2]
    assert cli("distill", "run", "--layer", "0", "--out", "d", *sets("model.state=2", "train.steps=2")).code == 0
    found = json.loads(Path("d/distill.json").read_text())
    assert (found["metric"], found["teacher_score"]) == ("r2", top["score"])


def test_a_layer_that_takes_no_rung_fails_with_its_own_error(cli, layer_file, thorough):
    code, _, err = cli(
        "eval", "--model", layer_file("def forward(self, x): raise KeyError('mine')"), "--ladder", "parity"
    )
    assert (code, "KeyError: 'mine'" in err, Path("runs").exists()) == (1, True, False)


def test_a_leak_on_one_rung_alone_is_refused(cli, climb, layer_file, thorough):
    model = layer_file("def forward(self, x): return x.flip(1) if x.shape[1] == 32 else x")
    code, _, err = cli("eval", "--model", model, "--ladder", "sums.toml", *sets(*TINY))
    assert (code, "sees the future: at length 32" in err) == (1, True)


def test_a_layer_is_told_the_longest_trained_rung_and_the_longest_of_all(climb, layer_file):
    model = layer_file("def forward(self, x): return x", signature="width, seq_len, l_max=3")
    assert climb(model)["model"]["params"].items() >= {"seq_len": 16, "l_max": 32}.items()


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('task = "mqar"\nlevel = "kv_pairs"\nrungs = [4, 32]', "kv_pairs=32 is refused: task: kv_pairs=32 needs"),
        ('task = "mqar"\nlevel = "vocab_size"\nrungs = [64, 128]', "one model must take every rung"),
        (LADDER.replace("[32]", "[16]"), "two rungs have seq_len=16"),
        (LADDER.replace("seq_len", "seq_length"), "Did you mean 'seq_len'"),
        (LADDER.replace("[4,", "[{},"), "needs seq_len as its level"),
        (LADDER.replace("[4, 8, 16]", "[]"), "at least 1 item"),
        (LADDER.replace("[4, 8, 16]", str(list(range(4, 40)))), "at most 32 items"),
        (LADDER.replace("untrained", "untraind"), "Did you mean 'untrained'"),
        (LADDER + "primers = [64]", "the primer with seq_len=64 is longer than every trained rung"),
        (LADDER + "primers = [0]", "the primer with seq_len=0 is refused"),
        (LADDER + "primers = [2]\nrows = [8, 8, 8]", "cannot go with `primers`"),
        (LADDER + "longer = [12]", "put it in `untrained`"),
        (LADDER + 'recipe = "mine"', "'ladder' or 'ladder-v1'"),
        (LADDER + "tested = [4]", "move those of `untrained`"),
        (LADDER + "rows = [10]", "1 counts for 3 trained rungs"),
        (LADDER + "[train]\nstep = 4", "Did you mean 'steps'"),
        (LADDER.replace('task = "cumsum"', "") + '[task]\nname = "cumsum"', "under [params]"),
    ],
)
def test_a_bad_ladder_is_refused_before_any_work(cli, text, message):
    Path("bad.toml").write_text(text)
    code, _, err = cli("eval", "--model", "gla", "--ladder", "bad.toml")
    assert (code, os.listdir()) == (2, ["bad.toml"])
    assert message in err


def test_a_file_as_people_save_it_and_settings_for_every_rung(cli):
    Path("Mine.TOML").write_bytes(LADDER.upper().replace("\n", "\r\n").encode("utf-8-sig"))
    assert [rung.task.length for rung in load_ladder("Mine.TOML").rungs] == [4, 8, 16, 32]
    assert {rung.task.vocab_size for rung in load_ladder("Recall", {"vocab-size": 512}).rungs} == {512}
    assert "the rungs set it" in cli("eval", "--model", "gla", "--ladder", "recall", "--set", "task.seq_len=512").err


def test_an_edited_ladder_is_another_run(cli, climb):
    climb()
    Path("sums.toml").write_text(LADDER.replace("[4,", "[6,"))
    code, _, err = cli(
        "eval", "--model", "gla", "--ladder", "sums.toml", "--out", "run", *sets(*TINY, "model.layers=1")
    )
    assert (code, "the rungs' hash was" in err) == (2, True)


def test_a_ladder_over_your_own_task_from_python(cli, monkeypatch):
    monkeypatch.setenv("SEQBENCH_TASKS", "")
    Path("in").mkdir()
    Path("in/echo.py").write_text(
        "import seqbench\n\nclass Echo(seqbench.OwnTask):\n    size: int = 4\n\n"
        "    def sample(self, rng):\n        x = rng.normal(size=(self.size, 1))\n        return x, x\n"
        "    def floor(self):\n        return 0\n"
    )
    Path("in/echo.toml").write_text('task = "echo.py:Echo"\nlevel = "size"\nrungs = [2, 4]\n[train]\nbatch_size = 8')
    settings = {"train.steps": 60, "train.evaluations": 1, "train.state_budget": 0, "model.width": 8}
    result = seqbench.evaluate("none", ladder="in/echo.toml", settings=settings)
    assert (result.metrics["reach"], result.train["batch_size"]) == (4, 8)


def test_a_sweep_takes_ladders_beside_tasks(cli, climb, inline):
    Path("grid.toml").write_text(
        'models = ["none"]\ntasks = ["parity"]\nladders = ["sums.toml", "parity"]\nseeds = [0, 1]'
    )
    assert "6 runs" in cli("sweep", "grid.toml", "--dry-run", *sets(*TINY)).out
    code, out, err = cli("sweep", "grid.toml", "--out", "s", *sets(*TINY, ONCE))
    assert code == 0, err
    assert [out.count(label) for label in ("parity/mini", "parity ladder", "sums ladder", "reach ")] == [2, 2, 2, 4]


def test_show_and_list(cli):
    listed = {item["name"]: item for item in json.loads(cli("list", "ladders", "--json").out)}
    assert listed["recall"]["trained"] == [2, 4, 8, 16, 32, 64]
    assert {"overwrite", "parity"} < set(listed)
    assert "A test row at 4 pairs" in cli("show", "--ladder", "recall").out
    assert cli("show", "swaps").out.startswith("swaps ladder")
    assert cli("show", "recall").out.startswith("recall/mini")
    assert cli("show", "--ladder", "select", "--out", "select.png").code == 0
    assert [cli("show", *words).code for words in ([], ["mqar", "--ladder", "recall"])] == [2, 2]


@pytest.mark.parametrize(("power", "message"), [(2, "about 24,835 minutes for one row of 1,000,000 steps"), (1, None)])
def test_a_rung_that_a_quadratic_layer_would_never_finish_is_refused(power, message, layer_file, tmp_path, monkeypatch):
    (tmp_path / "long.toml").write_text(LADDER + "longer = [1_000_000]\n")
    monkeypatch.setattr(torch, "clock", 0.0, raising=False)
    monkeypatch.setattr("time.thread_time", lambda: torch.clock)
    model = layer_file(f"def forward(self, x):\n    torch.clock += 100 * (x.shape[1] / 8192) ** {power}\n    return x")
    course = Course(resolve(model, load_ladder(str(tmp_path / "long.toml")), {"model.layers": 1}, 0, CPU), CPU)
    with pytest.raises(Forbidden, match=message) if message else nullcontext():
        course.require_time()
