"""No leak gets a score, however small or late, and no rounding is taken for one."""

import json
from pathlib import Path

import pytest
import torch
import torch.nn.functional as F

import seqbench
from seqbench.core.errors import Leak
from seqbench.layers.leaks import refuse_leak
from tests.seqbench.conftest import sets
from tests.seqbench.layers.conftest import SHORT

# It is causal until it has taken a step, so only a test of the trained model can see it.
LATE = """
def forward(self, x):
    self.steps += len(x) == 4 and self.training
    return x + (self.steps > 0 and {}) * x.roll(-1, 1)
"""
LATE_SETUP = "self.register_buffer('steps', torch.zeros(()))"


class Layer(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def find_leak(*arguments, **options):
    try:
        refuse_leak(*arguments, **options)
    except Leak as leak:
        return str(leak)
    return None


def leak_in(function, length=33, **options):
    torch.manual_seed(0)
    random = torch.Generator().manual_seed(1)
    return find_leak(Layer(function), lambda *size: torch.randn(*size, 8, generator=random), length, 2**12, **options)


def fft(x):
    kernel = 0.9 ** torch.arange(x.shape[1], dtype=x.dtype)[:, None]
    size = 2 * x.shape[1]
    return torch.fft.irfft(torch.fft.rfft(x, size, 1) * torch.fft.rfft(kernel, size, 0), size, 1)[:, : x.shape[1]]


def fft_by_float32(x):
    """The kernel's spectrum is rounded the same way in every call."""
    size = 2 * x.shape[1]
    spectrum = torch.fft.rfft(0.9 ** torch.arange(x.shape[1])[:, None], size, 0)
    return torch.fft.irfft(torch.fft.rfft(x, size, 1) * spectrum, size, 1)[:, : x.shape[1]]


def shifted_softmax(x):
    weights = (x - x.amax(1, keepdim=True)).exp()
    return (weights * x).cumsum(1) / weights.cumsum(1)


def scan(x):
    """The scan picks its way by the strongest gate of the whole batch."""
    x = x.float()[:, None]
    return seqbench.Recurrence(x, x, -0.2 * x.square().square()).apply(x)[:, 0]


def single_only(x):
    return x @ torch.eye(8)


@pytest.mark.parametrize("size", [1e-2, 1e-6, 1e-10, 1e-30])
@pytest.mark.parametrize("around", [lambda x: x, single_only, lambda x: x.float().cumsum(1)])
def test_a_leak_of_any_size_is_seen(size, around):
    assert "sees the future" in leak_in(lambda x: around(x) + size * around(x).roll(-1, 1))


@pytest.mark.parametrize(
    ("function", "where"),
    [
        (lambda x: fft(x) + 1e-9 * x.flip(1), "float64"),
        (lambda x: x + 1e-9 * x.flip(1).detach(), "float64"),
        (lambda x: (x + 1e-9 * x.flip(1).detach()) * torch.arange(8.0).cos(), "float64"),
        (lambda x: x + 1e-4 * x.flip(1).sign(), "gradients off"),
        (lambda x: x * (x >= x.topk(9, 1).values[:, -1:]), "gradients off"),
        (lambda x: x + 1e-9 * x.flip(1) * (not torch.is_grad_enabled()), "gradients off"),
        (lambda x: x + 1e-3 * x.flip(1).detach() * torch.is_grad_enabled(), "gradients on"),
        (lambda x: x + 1e-3 * x.flip(1).detach() * (x.dtype == torch.float32), "float32"),
        (lambda x: x + x.flip(1) * torch.is_autocast_enabled("cpu"), "bfloat16"),
    ],
)
def test_a_leak_is_seen_wherever_it_hides(function, where):
    assert where in leak_in(function, mixed=True)


@pytest.mark.parametrize("length", [2, 3, 33, 500])
@pytest.mark.parametrize(
    "function",
    [
        fft,
        fft_by_float32,
        lambda x: fft_by_float32(x.double()).to(x),
        shifted_softmax,
        scan,
        lambda x: fft(x.float()),
        lambda x: fft(x.double()).to(x),
        lambda x: fft(x.bfloat16().float()),
        lambda x: fft(single_only(x)),
        lambda x: F.layer_norm(fft(F.layer_norm(x, [8]).float()), [8]),
        lambda x: shifted_softmax(x.float()),
        lambda x: x.sum(1, keepdim=True) - x.flip(1).cumsum(1).flip(1) + x,
        lambda x: F.dropout(x.cumsum(1)).relu(),
    ],
)
def test_rounding_is_no_leak(function, length):
    assert leak_in(function, length, mixed=True) is None


def test_a_spectrum_that_was_stored_in_float32_is_no_leak():
    class Stored(torch.nn.Module):
        def forward(self, x):
            return torch.fft.irfft(torch.fft.rfft(x, 66, 1) * torch.view_as_complex(self.spectrum), 66, 1)[:, :33]

    layer = Stored()
    layer.register_buffer("spectrum", torch.view_as_real(torch.fft.rfft(0.9 ** torch.arange(33)[:, None], 66, 0)))
    assert find_leak(layer, lambda *size: torch.randn(*size, 8), 33, 2**12) is None


def test_rounding_that_a_norm_blows_up_in_bfloat16_is_no_leak(tiny_eval, every_cut):
    settings = ["model.width=16", "train.steps=20", "train.batch_size=8", "train.evaluations=1", "train.lr=0.03"]
    assert tiny_eval("gla-s6", "cumsum", *settings, "train.precision=bf16", "train.threads=1")["status"] == "ok"


def test_a_leak_that_opens_only_on_the_task_s_inputs_is_seen(cli, layer_file, every_cut):
    same = "(x[:, None] == x[:, :, None]).all(-1).triu(1)"  # A later token that is the same as this one.
    model = layer_file(f"def forward(self, x): return x + {same}.to(x) @ x.roll(-1, 1)")
    code, _, err = cli("eval", "--model", model, "--task", "recall", *sets(*SHORT, "model.short_conv=0"))
    assert (code, "once trained: it sees the future" in err) == (1, True)


@pytest.mark.parametrize("start", ["None", "torch.empty(0)"])
def test_a_cache_that_grows_with_the_length_is_tested_scored_and_restored(tiny_eval, layer_file, start):
    methods = """
    def forward(self, x):
        if self.table is None or x.shape[1] > len(self.table):
            self.table = torch.arange(x.shape[1]).to(x).cos()
        return x * self.table[: x.shape[1], None]
    """
    model = layer_file(methods, f"self.register_buffer('table', {start})")
    assert tiny_eval(model, "cumsum", "train.eval_lengths=48")["lengths"]["48"]
    assert tiny_eval(model, "cumsum", "train.eval_lengths=64")["lengths"]["64"]


def test_a_buffer_that_moves_with_each_training_call_is_no_leak(tiny_eval, layer_file):
    setup = "self.f = torch.nn.utils.parametrizations.spectral_norm(torch.nn.Linear(width, width))"
    assert tiny_eval(layer_file("def forward(self, x): return self.f(x)", setup), "cumsum")["status"] == "ok"


def test_the_test_leaves_running_statistics_alone():
    layer = torch.nn.BatchNorm1d(8)
    assert "training mode" in find_leak(layer, lambda rows, _: torch.randn(rows, 8, 3), 8, 64)
    assert (layer.num_batches_tracked, layer.running_mean.any()) == (0, False)


@pytest.mark.parametrize(
    ("body", "setup"),
    [
        (
            "self.conv(x.mT).mT",
            "self.conv = torch.nn.Conv1d(width, width, 5, padding=2); torch.nn.init.dirac_(self.conv.weight)",
        ),
        ("self.matrix[: x.shape[1], : x.shape[1]] @ x", "self.matrix = torch.nn.Parameter(torch.randn(99, 99).tril())"),
        ("x.roll(-1, 1) if torch.is_grad_enabled() else x", "pass"),
    ],
)
def test_a_leak_that_training_would_open_is_refused_before_it(cli, layer_file, body, setup):
    model = layer_file(f"def forward(self, x): return {body}", setup)
    assert "sees the future" in cli("check", "--model", model, *sets(*SHORT)).out
    code, _, err = cli("eval", "--model", model, "--task", "recall", "--out", "run", *sets(*SHORT))
    assert (code, "sees the future" in err, Path("run").exists()) == (1, True, False)


def test_a_mask_that_is_kept_by_the_gradient_is_sound(tiny_eval, layer_file):
    setup = "self.matrix = torch.nn.Parameter(torch.randn(32, 32).tril()); self.matrix.register_hook(torch.tril)"
    assert tiny_eval(layer_file("def forward(self, x): return self.matrix @ x", setup), "cumsum")["status"] == "ok"


def test_a_leak_at_a_tested_length_alone_is_refused(cli, layer_file):
    model = layer_file("def forward(self, x): return x.flip(1) if x.shape[1] > 200 else x")
    code, _, err = cli("eval", "--model", model, "--task", "cumsum", *sets(*SHORT, "train.eval_lengths=256"))
    assert (code, "sees the future: at length 256" in err) == (1, True)


@pytest.mark.parametrize(("when", "length"), [("1e-7", 32), ("x.shape[1] == 48", 48)])
def test_a_leak_in_the_trained_weights_is_recorded_without_a_score(cli, layer_file, when, length):
    command = ["eval", "--model", layer_file(LATE.format(when), LATE_SETUP), "--task", "cumsum", "--out", "run"]
    for _ in range(2):
        code, out, err = cli(*command, *sets(*SHORT, "train.eval_lengths=48"))
        assert (code, "R²" in out, f"sees the future: at length {length}" in err) == (1, False, True)
    result = json.loads(Path("run/result.json").read_text())
    assert (result["status"], result["metrics"]["r2"], result["validation"]) == ("leaked", None, None)
    assert (result["curves"], result["lengths"]) == ([], {})


def test_a_length_that_is_added_later_is_tested_too(cli, tiny_eval, layer_file):
    model = layer_file(LATE.format("x.shape[1] == 48"), LATE_SETUP)
    assert tiny_eval(model, "cumsum")["tested_for_leaks"]
    flags = sets(*SHORT, "train.eval_lengths=48")
    assert "leaked" in cli("eval", "--model", model, "--task", "cumsum", "--out", "run", *flags).err


def test_a_suite_with_a_leak_fails_and_cannot_be_submitted(cli, layer_file, tiny_suite, inline):
    model = layer_file(LATE.format("x.shape[1] == 8"), LATE_SETUP)
    code, out, err = cli("eval", "--model", model, "--suite", "tiny-v1", "--out", "s")
    assert (code, out, "2 of 4 runs leaked" in err) == (1, "", True)
    assert "(unranked)" in cli("report", "s").out
    code, _, err = cli("leaderboard", "submit", "s", "--name", "leak", "--author", "a")
    assert (code, "cannot be submitted" in err, Path("leaderboard").exists()) == (1, True, False)


def test_a_whole_model_cannot_pass_a_bottleneck(cli, layer_file, tiny_suite, inline, caplog):
    setup = "self.table = torch.nn.Embedding(task.tokens, task.outputs)"
    model = layer_file("def forward(self, x): return self.table(x)", setup, signature="task")
    code, _, err = cli("eval", "--model", model, "--task", "compression")
    assert (code, "last position's vector" in err) == (2, True)
    file = tiny_suite / "tiny-v1.toml"
    file.write_text(file.read_text().replace("cumsum", "compression").replace("model = {", "# model = {"))
    code, out, err = cli("eval", "--model", model, "--suite", "tiny-v1", "--out", "s")
    assert (code, "(unranked)" in out, "compression/mini is left out" in caplog.text) == (0, True, True), err
    (line,) = [line for line in cli("report", "s").out.splitlines() if line.startswith("compression")]
    assert line.endswith("left out: a whole model cannot be held to its bottleneck")
    assert not list(Path("s/runs").glob("*compression*"))
