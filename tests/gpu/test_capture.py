"""A captured step against the eager one. Without a card, a recording of its operations stands in for the graph."""

import re
from contextlib import nullcontext

import numpy as np
import pytest
import torch

from seqbench import evaluate, get_task, use_backend
from seqbench.core.devices import seed_all
from seqbench.layers.build import build_model
from seqbench.layers.resolve import resolve
from seqbench.records.probe import same_model
from seqbench.tasks.ladders import load_ladder
from seqbench.train import capture
from seqbench.train.batches import training_batches
from seqbench.train.checkpoint import new_model
from seqbench.train.conditions import ALONE
from seqbench.train.course import Course
from seqbench.train.identity import probed
from seqbench.train.learner import Learner
from seqbench.train.logs import Logs
from seqbench.train.loop import train
from seqbench.train.python_state import PythonState
from seqbench_baselines.registry import MIXERS
from tests.gpu.stand_ins import META, Recording, pretend_card

CPU = torch.device("cpu")
FLA_LAYERS = ("GatedDeltaNet", "HGRN2Attention", "Comba", "MultiScaleRetention", "GatedSlotAttention")
SMALL = {"model.width": 8, "model.layers": 1, "train.batch_size": 2}


@pytest.fixture
def card(monkeypatch):
    """Yields the recordings that are made."""
    recordings = []

    class Graphs:
        warming = nullcontext

        def has_room(self, limit):
            return True

        def capture(self, work):
            recordings.append(Recording())
            values.recording = recordings[-1]
            work()
            values.recording = None
            recordings[-1].undo()
            return recordings[-1].replay

    monkeypatch.setattr(capture, "Graphs", Graphs)
    monkeypatch.setattr("seqbench.train.loop.GRAPH_DEVICES", ("meta",))
    with pretend_card() as values:
        yield recordings


def losses(model, task, explain, steps):
    """At a rate that changes with each step, and eagerly unless `explain` is given."""
    task = get_task(task)
    spec = resolve(model, task, SMALL, 0, torch.device("cpu"))
    seed_all(0)
    learner = Learner(build_model(spec.model, task), task, spec.train, META)
    step = capture.CapturedSteps(learner, explain) if explain else learner.train_step
    batches = (training_batches(task, *task.take("train", np.array(rows)))[0].to(META) for rows in steps)
    return [float(step([batch], 0.01 * (1 + index % 3))) for index, batch in enumerate(batches)]


def assert_same_curve(model, task, steps):
    """Returns why it was not captured."""
    reasons = []
    assert losses(model, task, reasons.append, steps) == pytest.approx(losses(model, task, None, steps), rel=1e-4)
    return reasons


def climbs(model, ladder, settings):
    """The progress without graphs and with them."""
    found, settings = [], SMALL | {"train.ess_budget": 0, "train.lr": 0.03} | settings
    for graph in (False, True):
        spec = resolve(model, load_ladder(ladder), settings | {"train.graph": graph}, 0, CPU)
        course = Course(spec, META)
        found.append(train(course, course.learner(new_model(spec)), None, ALONE, Logs(spec, None), show=False))
    return found


@pytest.mark.parametrize("model", ["attention", "dlr", "gated-deltanet", "rwkv7"])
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
    settings = {"train.steps": 5, "train.primer_share": 12, "train.evaluations": 1, "train.validation_rows": 2}
    eager, replayed = climbs("none", tmp_path / "primed.toml", settings | {"train.primer_score": 0.4})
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


MINE = """
import functools, itertools, random, types
import numpy as np
import torch
import helper

CALLS, SEEN, CONFIG, ARRAY = 0, [], types.SimpleNamespace(step=0), np.zeros(1)
CLOCK, DICE = itertools.count(), random.Random(0)

class Options(dict):
    calls = 0

OPTIONS = Options()

def tick(kept=[]):
    kept.append(1)
    return len(kept)

@functools.lru_cache(2)
def table(length, device):
    return torch.arange(length, device=device)[:, None] / length

class Mine(torch.nn.Module):
    calls = 0

    def __init__(self, width):
        super().__init__()
        self.linear, self.own, self.steps = torch.nn.Linear(width, width), 0, torch.zeros(1)
        self.register_buffer("mean", torch.zeros(width))
        self.table = []

    def forward(self, x):
        global CALLS
        {line}
        return self.linear(x)
"""


@pytest.fixture
def mine(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)

    def write(line):
        for name in ("helper", "elsewhere"):
            (tmp_path / f"{name}.py").write_text("calls = 0")
        (tmp_path / "mine.py").write_text(MINE.format(line=line))
        return f"{tmp_path}/mine.py:Mine"

    return write


def test_a_layer_that_waits_for_the_card_trains_eagerly(card, mine):
    lines = {
        "x = x / float(x.detach().abs().max())": "aten._local_scalar_dense",
        "x = x + torch.ones(8).to(x.device)": "aten._to_copy",
        "x = x * x[x > 0].mean()": "aten.index",
        "x = x * 2 if torch.rand(()) < 0.5 else x": "aten.rand",
    }
    for line, operation in lines.items():
        (reason,) = assert_same_curve(mine(line), "shift", np.arange(10).reshape(5, 2))
        assert (card, reason.startswith(f"a step involves the host, in {operation}")) == ([], True)


@pytest.mark.parametrize(
    ("line", "named"),
    [
        ("self.own += 1; x = x * (1 + (self.own > 1000))", "mixer.own"),
        ("Mine.calls += 1", "class.calls"),
        ("CALLS += 1", "forward.CALLS"),
        ("helper.calls += 1", "helper.calls"),
        ("SEEN.append(None)", "SEEN.1"),
        ("CONFIG.step += 1", "CONFIG.step"),
        ("ARRAY[0] += 1", "ARRAY"),
        ("next(CLOCK)", "CLOCK"),
        ("DICE.random()", "DICE"),
        ("tick()", "tick.defaults"),
        ("self.steps += 1", "steps.value"),
        ("self.steps.data.add_(1)", "steps.value"),
        ("self.linear.weight.data = self.linear.weight.data.clamp(-0.1, 0.1)", "weight.data"),
        ("import elsewhere; elsewhere.calls += 1", "elsewhere.calls"),
        ("OPTIONS.calls += 1", "OPTIONS.calls"),
        ("x = x * np.random.default_rng().random()", "something else in each step"),
        ("self.mean = 0.9 * self.mean + 0.1 * x.detach().mean((0, 1)); x = x - self.mean", "mean"),
        ("x = x * 2 if random.random() < 1e-3 else x", "draws random numbers in Python"),
        ("x = x * 2 if np.random.rand() < 1e-3 else x", "draws random numbers in Python"),
    ],
)
def test_a_step_that_changes_anything_in_python_is_named_and_stays_eager(card, mine, line, named):
    reasons = []
    losses(mine(line), "shift", reasons.append, np.arange(8).reshape(4, 2))
    assert (card, len(reasons), named in reasons[0]) == ([], 1, True)


GROWING_TABLE = """if len(self.table) < x.shape[1]:
            self.table = torch.arange(x.shape[1], device=x.device)[:, None] / x.shape[1]
        x = x + self.table[: x.shape[1]]"""


@pytest.mark.filterwarnings("ignore:.*to a meta parameter")
@pytest.mark.parametrize(
    "line",
    [
        "self.mean.lerp_(x.detach().mean((0, 1)), 0.1); x = x - self.mean.clone()",
        "x = x + table(x.shape[1], x.device)",
        GROWING_TABLE,
        "self.own += not self.training; x = x * (1 + self.own / 10)",
    ],
    ids=["a buffer", "a cache", "a table that a longer rung replaces", "a count of validations"],
)
def test_graphs_are_made_again_when_something_else_changes_the_layer(card, mine, tmp_path, line):
    text = 'task = "shift"\nlevel = "seq_len"\nparams = { shifts = 2 }\nprimers = [4]\nrungs = [4, 8]'
    (tmp_path / "two.toml").write_text(text)
    settings = {"train.steps": 14, "train.primer_share": 0.3, "train.evaluations": 2, "train.validation_rows": 2}
    eager, replayed = climbs(mine(line), tmp_path / "two.toml", settings)
    assert replayed.captured
    assert [p.loss for p in replayed.curves[1:]] == pytest.approx([p.loss for p in eager.curves[1:]], rel=1e-4)


@pytest.mark.filterwarnings("ignore:.*to a meta parameter")
def test_a_small_run_without_graphs_says_that_a_cpu_would_be_quicker(card, mine, caplog):
    capture.say_why_eager.cache_clear()
    assert not climbs(mine("self.own += 1"), "reverse", {"train.steps": 6, "train.evaluations": 1})[1].captured
    assert caplog.text.count("Mine trains without CUDA graphs, as a step changes blocks.0.mixer.own. A step") == 1
    assert "--device cpu" in caplog.text


@pytest.mark.parametrize("model", [*MIXERS, *(f"fla.layers:{name}" for name in FLA_LAYERS)])
def test_a_step_of_a_baseline_or_of_fla_changes_nothing_in_python(model):
    task = get_task("pathfinder-classify" if model == "lara" else "shift")
    built = build_model(resolve(model, task, {"model.layers": 1, "train.backend": "chunked"}, 0, CPU).model, task)
    (batch,), states = training_batches(task, *task.take("train", np.arange(1))), []
    for _ in range(2):
        with use_backend("chunked"), torch.no_grad():
            built(batch.inputs, batch.scored)
        states.append(PythonState(built))
    assert states[1].change_from(states[0]) is None


def test_a_library_is_read_only_as_far_as_the_model_s_own_modules():
    import transformers

    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 1}
    model = transformers.LlamaModel(transformers.LlamaConfig(vocab_size=4, **sizes))
    first, second = PythonState(model), PythonState(model)
    assert (second.change_from(first), len(first.values) < 5000) == (None, True)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("line", "reason"),
    [
        ("x = x + torch.linalg.inv(torch.eye(32, device=x.device) + 0 * self.linear.weight)[0]", "host|capture failed"),
        ("x.is_cuda and torch.cuda.synchronize()", "capture failed"),
        ("x.is_cuda and torch.cuda.current_stream().synchronize()", "capture failed"),
        ("pass", None),
    ],
)
def test_on_a_card_dropout_draws_the_same_whether_a_capture_works_or_fails(mine, caplog, line, reason):
    """A later run of the same process is captured as usual."""
    capture.say_why_eager.cache_clear()
    model = mine(f"x = torch.nn.functional.dropout(x, 0.5, self.training); {line}")
    settings = {"train.steps": 12, "train.evaluations": 3, "train.precision": "fp32", "train.ess_budget": 0}
    eager, asked = (evaluate(model, "shift", settings | {"train.graph": on}, device="cuda") for on in (False, True))
    assert [p.loss for p in asked.curves[1:]] == pytest.approx([p.loss for p in eager.curves[1:]], rel=1e-4)
    assert ("cuda-graph" in asked.paths) == (reason is None)
    assert re.search(reason or "", caplog.text)
    assert "cuda-graph" in evaluate(mine("x = torch.dropout(x, 0.1, self.training)"), "shift", settings).paths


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


@pytest.mark.gpu
@pytest.mark.parametrize("model", ["lstm", "torch.nn:GRU"])
def test_on_a_card_cudnn_s_rnn_is_the_model_that_it_is_on_a_cpu(cli, model):
    """It has no backward pass in evaluation mode, which the probe and the state both take."""
    assert cli("check", "--model", model, "--device", "cuda").code == 0
    settings = {"train.steps": 40, "train.precision": "fp32"}
    here, there = (evaluate(model, ladder="parity", settings=settings, device=d) for d in ("cpu", "cuda"))
    assert there.memory.state.size == here.memory.state.size > 0
    spec = resolve(model, get_task("parity"), {}, 0, torch.device("cpu"))
    assert same_model(*(probed(spec, torch.device(d)).probe for d in ("cpu", "cuda")))
    assert "cuda-graph" in there.paths
