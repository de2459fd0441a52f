"""A captured step against the eager one. Without a card, a recording of its operations stands in for the graph."""

from contextlib import nullcontext

import numpy as np
import pytest
import torch

from seqbench import evaluate, get_task
from seqbench.layers.build import build_model
from seqbench.layers.resolve import resolve
from seqbench.tasks.ladders import load_ladder
from seqbench.train import capture
from seqbench.train.batches import training_batches
from seqbench.train.checkpoint import new_model
from seqbench.train.conditions import ALONE
from seqbench.train.course import Course
from seqbench.train.learner import Learner
from seqbench.train.logs import Logs
from seqbench.train.loop import train
from seqbench_baselines.registry import MIXERS
from tests.gpu.stand_ins import META, Recording, pretend_card

CPU = torch.device("cpu")
SMALL = {"model.width": 8, "model.layers": 1, "train.batch_size": 2}


@pytest.fixture
def card(monkeypatch):
    """Yields the recordings that are made."""
    recordings = []

    class Graphs:
        warming = nullcontext

        def capture(self, work):
            recordings.append(Recording())
            values.recording = recordings[-1]
            work()
            values.recording = None
            recordings[-1].undo()
            return recordings[-1].replay

    monkeypatch.setattr(capture, "Graphs", Graphs)
    monkeypatch.setattr(capture, "obstacle", lambda _: None)
    with pretend_card() as values:
        yield recordings


def losses(model, task, captured, steps):
    """At a rate that changes with each step."""
    task = get_task(task)
    spec = resolve(model, task, SMALL, 0, torch.device("cpu"))
    torch.manual_seed(0)
    learner = Learner(build_model(spec.model, task), task, spec.train, META)
    step = capture.CapturedSteps(learner) if captured else learner.train_step
    batches = (training_batches(task, *task.take("train", np.array(rows)))[0].to(META) for rows in steps)
    return [float(step([batch], 0.01 * (1 + index % 3))) for index, batch in enumerate(batches)]


def assert_same_curve(model, task, steps):
    assert losses(model, task, True, steps) == pytest.approx(losses(model, task, False, steps), rel=1e-4)


@pytest.mark.parametrize("model", ["attention", "dlr", "gated-deltanet"])
def test_replays_follow_new_batches_and_rates(card, model):
    assert_same_curve(model, "shift", np.arange(12).reshape(6, 2))
    assert len(card) == 1


def test_each_shape_of_batch_gets_a_graph_of_its_own(card):
    assert_same_curve("dlr", "shift", [range(step, step + 1 + step % 2) for step in range(12)])
    assert len(card) == 2


@pytest.mark.filterwarnings("ignore:.*to a meta parameter")
def test_primers_are_replayed_and_judged_as_eager_steps_are(card, tmp_path):
    """The second primer has the shape of the first rung, and fewer targets."""
    primers = "primers = [{ kv_pairs = 1, seq_len = 4 }, { kv_pairs = 1, seq_len = 8 }]"
    text = f'task = "mqar"\nlevel = "kv_pairs"\nparams = {{ seq_len = 8, vocab_size = 6 }}\n{primers}\nrungs = [2]'
    (tmp_path / "primed.toml").write_text(text)
    settings = SMALL | {"train.steps": 5, "train.primer_share": 12, "train.evaluations": 1, "train.ess_budget": 0}
    settings |= {"train.validation_rows": 2, "train.primer_score": 0.4, "train.lr": 0.03}
    found = []
    for graph in (False, True):
        spec = resolve("none", load_ladder(tmp_path / "primed.toml"), settings | {"train.graph": graph}, 0, CPU)
        course = Course(spec, META)
        found.append(train(course, course.learner(new_model(spec)), None, ALONE, Logs(spec, None), show=False))
    eager, replayed = found
    assert (replayed.primers, replayed.captured, len(card)) == (eager.primers, True, 3)
    assert replayed.curves[-1].loss == pytest.approx(eager.curves[-1].loss, rel=1e-3)


def test_fewer_scored_positions_are_padded_and_more_get_a_new_graph(card):
    counts = (get_task("listops").take("train", np.arange(60))[1] >= 0).sum(1)
    few, some, many = counts.argsort()[[0, 30, -1]]
    assert counts[few] < counts[some] < counts[many]
    assert_same_curve(
        "none", "listops", [[row] * 2 for row in (some, few, some, some, few, many, few, many, some, many)]
    )
    assert len(card) == 2


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("x = x / float(x.detach().abs().max())", "involves the host, in aten._local_scalar_dense"),
        ("x = x + torch.ones(8).to(x.device)", "involves the host, in aten._to_copy"),
        ("x = x * x[x > 0].mean()", "involves the host, in aten.index"),
        ("self.calls += 1; x = x / self.calls", "something else in each step"),
        ("self.calls += 1; x = x / torch.tensor(float(self.calls))", "something else in each step"),
    ],
)
def test_a_layer_that_a_graph_would_freeze_trains_eagerly(card, caplog, tmp_path, line, reason):
    (tmp_path / "mine.py").write_text(
        "import torch\n\nclass Mine(torch.nn.Module):\n    calls = 0\n\n    def __init__(self, width):\n"
        f"        super().__init__()\n\n    def forward(self, x):\n        {line}\n        return x\n"
    )
    assert_same_curve(f"{tmp_path}/mine.py:Mine", "shift", np.arange(10).reshape(5, 2))
    assert (card, reason in caplog.text) == ([], True)


def test_on_a_cpu_the_option_says_that_it_does_nothing_and_is_the_same_run(caplog):
    settings = SMALL | {"train.steps": 4, "train.evaluations": 1, "train.ess_budget": 0, "train.test_rows": 2}
    eager, asked = (evaluate("none", "shift", settings | {"train.graph": on}, device="cpu") for on in (False, True))
    assert (asked.id, asked.metrics, asked.paths) == (eager.id, eager.metrics, eager.paths)
    assert "train.graph does nothing here: it needs CUDA" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("model", sorted(set(MIXERS) - {"lara", "rfa"}))
def test_on_a_card_the_captured_loss_curve_is_the_eager_one(model):
    """LARA is not causal, and RFA's small denominators amplify rounding."""
    settings = {"train.steps": 20, "train.evaluations": 5, "train.precision": "fp32", "train.ess_budget": 0}
    eager, captured = (
        evaluate(model, "listops", settings | {"train.graph": on}, device="cuda") for on in (False, True)
    )
    assert "cuda-graph" in captured.paths
    assert [p.loss for p in captured.curves[1:]] == pytest.approx([p.loss for p in eager.curves[1:]], rel=2e-3)


@pytest.mark.gpu
@pytest.mark.parametrize(("model", "ladder"), [("gla", "recall"), ("attention", "parity"), ("dlr", "reverse")])
def test_on_a_card_a_ladder_climbs_as_on_a_cpu_with_or_without_graphs(model, ladder):
    settings = {"train.steps": 40, "train.lr": 1e-3, "train.precision": "fp32", "train.state_budget": 0}
    ways = ("cpu", False), ("cuda", False), ("cuda", True)
    plain, *others = (
        evaluate(model, ladder=ladder, settings=settings | {"train.graph": on}, device=d) for d, on in ways
    )
    assert "cuda-graph" in others[1].paths
    for other in others:
        assert [p.loss for p in other.curves[1:]] == pytest.approx([p.loss for p in plain.curves[1:]], rel=2e-3)
        assert [rung.score for rung in other.rungs] == pytest.approx([rung.score for rung in plain.rungs], abs=0.02)
