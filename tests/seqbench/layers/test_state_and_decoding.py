"""What a run says of the state that its model carries, and of decoding."""

import json
import re
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import seqbench
from seqbench.core.settings import gather
from seqbench.layers.build import build_model
from seqbench.layers.decoding import Decoder, Stepper, bytes_in, find_stepper, numbers_in
from seqbench.layers.resolve import resolve
from seqbench_baselines.registry import MIXERS
from seqbench_baselines.stepping import NoSteps
from tests.baselines.references import assert_near
from tests.seqbench.conftest import sets
from tests.seqbench.ess.test_state import FastWeights
from tests.seqbench.layers.conftest import SHORT

MEASURED = ("train.state_budget=1", "task.seq_len=32")
CONV = 2 * 2 * 8  # The backbone's two convolutions of 3 taps.


def all_steps(step, x):
    state, outputs = None, []
    for position in x.unbind(1):
        y, state = step(position, state)
        outputs.append(y)
    return torch.stack(outputs, 1), state


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        *((name, {}) for name in MIXERS if name != "lara"),
        ("local-attention", {"window": 3, "short_conv": 0}),
        ("dlr", {"kernel_length": 5}),
        ("attention,s6", {"backbone": "dlr", "prenorm": True}),
        ("gla", {"backbone": "dlr", "short_conv": 1, "glu": True}),
    ],
)
@torch.no_grad()
def test_a_model_decodes_as_it_runs_in_parallel(name, settings):
    torch.manual_seed(0)
    task = seqbench.get_task("cumsum", seq_len=20)
    spec = resolve(name, task, {f"model.{k}": v for k, v in (settings | {"width": 8}).items()}, 0, torch.device("cpu"))
    model, x = build_model(spec.model, task), torch.randn(2, 20, task.channels)
    decoder = Decoder(model, x)
    outputs, state = all_steps(decoder, x)
    assert_near(outputs, model(x), 1e-4)
    assert bytes_in(decoder.state_at(20, rows=2)) == bytes_in(state)
    assert decoder(x[:, 19], decoder.state_at(19, rows=2))[0].shape == outputs[:, 19].shape


class Built(seqbench.ProjectedMixer):
    """From the public parts, with no step of its own."""

    def __init__(self, operator):
        super().__init__(8, heads=2)
        self.make, self.to_q, self.to_k = operator, nn.Linear(8, 8), nn.Linear(8, 8)
        self.kernel = nn.Parameter(torch.randn(2, 40))

    def operator(self, x):
        q, k = (F.normalize(self.split(to(x)), dim=-1) for to in (self.to_q, self.to_k))
        return self.make(self, q, k, q[..., :1].sigmoid())

    def output(self, y, x):
        return super().output(seqbench.head_norm(y), x) * x.sigmoid()


def shifted(x, steps):
    return x + F.pad(x, (0, 0, steps, 0))[:, :, : x.shape[2]]


@pytest.mark.parametrize(
    ("operator", "numbers"),
    [
        (lambda _, q, k, gate: seqbench.Recurrence(seqbench.rotary(q), seqbench.rotary(k), gate.log()), 32),
        (lambda _, q, k, gate: seqbench.DeltaRule(q, k, gate), 32),
        (lambda _, q, k, gate: seqbench.LowRankRecurrence(q, k, gate.log(), k, -gate * k), 32),
        (lambda _, q, k, gate: seqbench.Attention(seqbench.rotary(q), seqbench.rotary(k)), 2 * 8 * 30),
        (lambda _, q, k, gate: seqbench.Attention(q, k, window=5), 2 * 8 * 5),
        (lambda m, q, k, gate: seqbench.Convolution(m.kernel, q.shape[2]), 8 * 30),
        (lambda _, q, k, gate: seqbench.Recurrence(seqbench.rotary(q), seqbench.rotary(shifted(k, 3))), 32 + 3 * 8),
    ],
)
def test_a_mixer_steps_by_its_operator(operator, numbers):
    torch.manual_seed(0)
    layer, x = Built(operator), torch.randn(1, 30, 8)
    outputs, state = all_steps(layer.step, x)
    assert_near(outputs, layer(x), 1e-4)
    assert numbers_in(state) == numbers == numbers_in(find_stepper(layer, x).state_at(x, 30))


@torch.no_grad()
def test_a_kernel_that_is_made_for_the_length_is_kept():
    layer = Built(lambda m, q, k, gate: seqbench.Convolution(m.kernel[:, : q.shape[2]].softmax(1)))
    x = torch.randn(2, 30, 8)
    assert_near(all_steps(find_stepper(layer, x).step, x)[0], layer(x), 1e-4)


@pytest.mark.parametrize(
    ("operator", "reason"),
    [
        (lambda _, q, k, gate: seqbench.Recurrence(q, k.cumsum(2)), "depend on the position, or on more than 8 inputs"),
        (lambda _, q, k, gate: seqbench.Recurrence(q, k + torch.arange(k.shape[2])[:, None]), "depend on the position"),
        (lambda _, q, k, gate: seqbench.Dense((q @ k.mT).tril()), "a Dense operator has no step-by-step form"),
    ],
)
def test_otherwise_it_says_why_not(operator, reason):
    with pytest.raises(NoSteps, match=reason):
        find_stepper(Built(operator), torch.randn(2, 30, 8))
    with pytest.raises(NotImplementedError, match=reason):
        Built(operator).step(torch.randn(2, 8))


SUM = "def forward(self, x): return x.cumsum(1)\n"
STEP = (
    "def step(self, x, state=None):\n    total = x if state is None else state['sum'].add_(x)\n"
    "    return {}, {{'sum': total}}"
)
LATE = (
    "def forward(self, x):\n    q = (x + (torch.arange(x.shape[1]) > 13)[:, None])[:, None]\n"
    "    return seqbench.Recurrence(q, q).apply(x[:, None])[:, 0]"
)


@pytest.mark.parametrize(
    ("methods", "outcome", "reason"),
    [
        (SUM + STEP.format("total.clone()"), "ok", None),
        (SUM + STEP.format("1.1 * total"), "warning", "its step differs from the parallel form"),
        (SUM + "def step(self, x, cache): return cache[0]", "skipped", "decoding by its step raised TypeError"),
        (SUM, "skipped", "it has no step"),
        ("def forward(self, x): return x.cumsum(1), x @ x.mT\n", "skipped", "it has no step"),
        (LATE, "skipped", "at position 14"),
    ],
)
def test_a_run_s_decoding_is_checked(cli, tiny_eval, layer_file, methods, outcome, reason):
    model = layer_file(methods)
    code, out, _ = cli("check", "--model", model, "--task", "cumsum", *sets("model.width=8", "train.state_budget=0"))
    assert (code, re.search(r"decoding +(\w+)", out)[1]) == (0, outcome)
    speed = tiny_eval(model, "cumsum")["throughput"]
    if reason:
        assert (speed["decode_tokens_per_s"], reason in speed["decode_reason"]) == (None, True)
    else:
        assert (speed["decode_tokens_per_s"] > 0, speed["decode_state_bytes"]) == (True, 4 * (2 * 8 + CONV))


@pytest.mark.parametrize(
    ("name", "carried"), [("attention", lambda n: 2 * 2 * 8 * n), ("linear-elu", lambda n: 2 * 40)]
)
def test_decoding_by_context_length(tiny_eval, name, carried):
    speed = tiny_eval(name, "cumsum", "train.speed_lengths=2,300")["throughput"]
    for at in (speed, *speed["by_length"]):
        assert (at["decode_state_bytes"], at["decode_rows"]) == (4 * (carried(at["length"]) + CONV), 4)


@pytest.mark.parametrize(("task", "reason"), [("compression", "whole row"), ("pathfinder", "bidirectional")])
def test_some_tasks_have_no_decoding(tiny_eval, task, reason):
    assert reason in tiny_eval("none", task, "train.steps=1")["throughput"]["decode_reason"]


ATTENTION = "def forward(self, x): return torch.nn.functional.scaled_dot_product_attention(x, x, x, {})"
WINDOW = "torch.ones(x.shape[1], x.shape[1]).tril().triu(-3).bool()"
TOEPLITZ = (
    "def forward(self, x):\n    kernel = torch.randn(8, 1, 256, generator=torch.Generator().manual_seed(0)).to(x)\n"
    "    return torch.nn.functional.conv1d(torch.nn.functional.pad(x.mT, (255, 0)), kernel, groups=8).mT"
)
LATE_MEMORY = (  # Its step is right for 16 positions only.
    "def forward(self, x): return x + (torch.arange(x.shape[1]) > 15)[:, None] * x.cumsum(1)\n"
    "def step(self, x, state=None): return x, x.repeat(1, 2)"
)


@pytest.mark.parametrize(
    ("model", "grows", "each", "source"),
    [
        ("gla", False, 32, "decoding"),
        ("attention", True, 2 * 8 * 32, "decoding"),
        (SUM, False, 8, "trace"),
        (SUM + "def state_size(self, sequence_length): return 10", False, 10, "declaration"),
        (SUM + "def state_size(self, sequence_length): return 7", False, 8, "trace"),
        (ATTENTION.format("is_causal=True"), True, 2 * 8 * 32, "trace"),
        (ATTENTION.format(WINDOW), False, 2 * 8 * 3, "trace"),
        (TOEPLITZ + "\ndef state_size(self, sequence_length): return 8 * sequence_length", None, 8 * 32, "declaration"),
        (LATE_MEMORY, False, 8, "trace"),
    ],
)
def test_the_whole_model_s_state(tiny_eval, layer_file, brief, caplog, model, grows, each, source):
    memory = tiny_eval(model if model in MIXERS else layer_file(model), "cumsum", *MEASURED)["memory"]
    state, numbers = memory["state"], 2 * each + CONV
    assert memory["model_state"] == {
        "numbers": numbers,
        "bytes": 4 * numbers,
        "length": 32,
        "lower_bound": False,
        "reason": None,
    }
    assert (state["grows"], [layer["counted_from"] for layer in state["layers"]]) == (grows, [source] * 2)
    assert state["size"] == sum(layer["size"] for layer in state["layers"])
    assert state["above_declared"] == ("return 7" in model) == ("declares a state of 7" in caplog.text)


@pytest.mark.parametrize("declaration", ["", "\nstate_size = 9"])
def test_a_state_that_cannot_be_counted_is_a_lower_bound_and_asks_for_a_declaration(
    tiny_eval, layer_file, brief, declaration
):
    settings = ("task.seq_len=8", "model.layers=1", "train.state_budget=0.1")
    found = tiny_eval(layer_file(TOEPLITZ + declaration), "cumsum", *settings)["memory"]
    whole = found["model_state"]
    assert found["state"]["window"] > 8  # What a wider window shows is not yet there at the end of the row.
    assert (whole["numbers"], whole["lower_bound"]) == (8 * 8 + CONV // 2, True)
    assert ("state_size(self" in whole["reason"], "too small" in whole["reason"]) == (True, bool(declaration))


@pytest.mark.parametrize(("momentum", "numbers"), [(0.3, 2 * 32 * 32 + 64), (0.0, 32 * 32 + 64)])
def test_a_chunked_memory_is_counted_on_the_default_budget(brief, momentum, numbers):
    def memory(width):
        return FastWeights(width, chunk=32, momentum=momentum)

    settings = gather(None, [*SHORT, "model.width=32", "model.layers=1", "task.seq_len=16"])
    del settings["train.state_budget"]
    whole = seqbench.evaluate(memory, "cumsum", settings).memory.model_state
    assert (whole.numbers, whole.lower_bound, whole.reason) == (numbers, False, None)


@pytest.mark.parametrize("declared", [None, 64])
def test_a_higher_rank_inside_a_chunk_does_not_undo_the_count(brief, declared):
    def memory(width):
        layer = FastWeights(width, chunk=16)
        layer.state_size = declared
        return layer

    found = seqbench.evaluate(memory, "cumsum", gather(None, [*SHORT, *MEASURED])).memory
    assert (found.state.size > 2 * 64, found.state.above_declared) == (True, False)
    assert (found.model_state.numbers, found.model_state.lower_bound) == (2 * 64 + CONV, False)


def test_an_own_state_that_grows_now_and_then_is_followed():
    def step(x, state):
        position, kept = state or (0, [])
        return x, (position + 1, kept + [x] * (position % 100 == 0))

    assert numbers_in(Stepper(step, "its step").state_at(torch.randn(1, 250, 8), 250)) == 3 * 8


def test_a_whole_model_is_measured_from_its_embedding_and_decodes(tiny_eval, layer_file):
    setup = "self.a, self.b = torch.nn.Embedding(task.tokens, 8), torch.nn.Linear(8, task.outputs)"
    setup += "; self.mixer = seqbench.get_mixer('gla', 8)"
    model = layer_file("def forward(self, x): return self.b(self.mixer(self.a(x)))", setup, signature="task")
    result = seqbench.evaluate(model, "mqar", gather(None, [*SHORT[1:], "train.state_budget=1"]))
    assert (result.memory.state.size, result.memory.model_state.numbers) == (32, 32)
    assert result.throughput.decode_state_bytes == 4 * 32


def test_it_is_the_trained_weights_that_are_measured(tiny_eval, layer_file, brief):
    gate = "self.gate = torch.nn.Parameter(torch.zeros(width))"
    model = layer_file("def forward(self, x): return x + self.gate * x.cumsum(1)", gate)
    sizes = [
        tiny_eval(model, "cumsum", *MEASURED, f"train.steps={n}", out=str(n))["memory"]["state"]["size"] for n in (0, 3)
    ]
    assert sizes == [0, 2 * 8]


def test_both_directions_count_and_a_layer_that_sees_all_has_a_reason(tiny_eval):
    settings = ("train.steps=1", "train.state_budget=1")
    assert tiny_eval("la", "pathfinder", *settings)["memory"]["state"]["size"] == 4 * 32
    memory = tiny_eval("lara", "pathfinder", *settings, out="lara")["memory"]
    assert all("whole sequence" in memory[key]["reason"] for key in ("state", "model_state"))


def test_a_finished_run_gains_its_state_and_keeps_it(cli, tiny_eval):
    first = tiny_eval("gla", "cumsum")
    assert first["memory"]["state"]["reason"] == "train.state_budget is 0"
    del first["memory"]["state"], first["memory"]["model_state"], first["train"]["state_budget"]
    first["throughput"] = {key: value for key, value in first["throughput"].items() if "decode" not in key}
    Path("run/result.json").write_text(json.dumps(first))  # As an earlier release wrote it.
    usual_budget = [setting for setting in SHORT if "state_budget" not in setting]
    code, out, _ = cli("eval", "--model", "gla", "--task", "cumsum", "--out", "run", *sets(*usual_budget))
    assert (code, "64 numbers, fixed" in out, "tokens/s, carrying 384 B a row" in out) == (0, True, True)
    last = tiny_eval("gla", "cumsum", "train.ess_samples=1")
    assert (last["id"], last["metrics"], last["memory"]["state"]["size"]) == (first["id"], first["metrics"], 64)


def test_check_flags_a_declaration_that_is_too_small(cli, layer_file):
    model = layer_file(SUM + "def state_size(self, sequence_length): return 7")
    code, out, _ = cli("check", "--model", model, *sets("model.width=8", "task.seq_len=32"))
    assert code == 0
    assert re.search(r"state +warning +8 numbers, fixed, 8.0 used; it declares 7, which is too few", out)
