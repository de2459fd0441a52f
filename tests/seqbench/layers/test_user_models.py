"""A user's file through `check` and `eval`."""

import os
import py_compile
import re
import sys
from pathlib import Path

import pytest
import torch

import seqbench
from seqbench.core.settings import gather
from seqbench.core.user_code import find_class
from seqbench.ess.model import measure_model, summarize
from seqbench.ess.reading import probe
from seqbench.layers.build import build_model
from seqbench.layers.resolve import resolve
from seqbench_baselines.registry import MIXERS
from tests.seqbench.conftest import sets
from tests.seqbench.layers.conftest import SHORT

CUMSUM = "def forward(self, x): return x.cumsum(1)"
MIX = "def forward(self, x): return self.mix(x, x)\ndef mix(self, x, values): return"
ONES = "seqbench.Convolution(torch.ones(x.shape[2], x.shape[1]))"


def memory_of(model, length):
    task = seqbench.get_task("cumsum", seq_len=length)
    spec = resolve(model, task, {"model.width": 8}, 0, torch.device("cpu"))
    inputs = torch.randn(2, length, task.channels, generator=torch.Generator().manual_seed(0))
    return summarize(measure_model(build_model(spec.model, task), inputs, [1e-3], None))


def outcomes(table):
    return {cells[1]: cells[2] for line in table.splitlines()[1:] if (cells := re.split(r"\s{2,}", line))}


@pytest.mark.parametrize("name", MIXERS)
def test_every_baseline_passes(cli, name):
    code, out, err = cli("check", "--model", name, *sets("model.width=8", "task.seq_len=32", "train.state_budget=0.1"))
    assert code == 0, out + err
    not_ok = [check for check, outcome in outcomes(out).items() if outcome != "ok"]
    assert not_ok == {"lara": ["causality", "state", "decoding"], "lstm": ["operator"]}.get(name, [])


@pytest.mark.parametrize(
    ("body", "setup"),
    [
        ("x + x.mean(1, keepdim=True)", "pass"),
        ("x + 1e-3 * x.roll(-1, 1)", "pass"),
        ("x + self.training * x.flip(1)", "pass"),
        ("x + (not self.training) * x.flip(1)", "pass"),
        ("x + x.flip(1).detach()", "pass"),
        ("x + self.gain * x.flip(1)", "self.gain = torch.nn.Parameter(torch.zeros(width))"),
        ("self.norm(x.mT).mT", "self.norm = torch.nn.GroupNorm(1, width)"),
    ],
)
def test_a_leak_is_found_and_refused(cli, layer_file, body, setup):
    assert_refused(cli, layer_file(f"def forward(self, x): return {body}", setup))


def test_a_leak_at_one_position_is_found_too(cli, layer_file, every_cut):
    leak = "x.roll(-1, 1) * (torch.arange(x.shape[1]) == 41)[:, None]"
    assert_refused(cli, layer_file(f"def forward(self, x): return x + {leak}"))


def assert_refused(cli, model):
    code, out, _ = cli("check", "--model", model, *sets(*SHORT))
    assert (code, outcomes(out)["causality"]) == (1, "failed")
    code, _, err = cli("eval", "--model", model, "--task", "mqar", "--out", "run", *sets(*SHORT))
    assert (code, "sees the future" in err, Path("run").exists()) == (1, True, False)


def test_a_check_leaves_the_random_generator_alone(cli):
    state = torch.manual_seed(5).get_state()
    assert cli("check", "--model", "none", *sets(*SHORT)).code == 0
    assert torch.equal(torch.get_rng_state(), state)


def test_a_leak_is_fine_on_a_bidirectional_task(tiny_eval, layer_file):
    assert tiny_eval(layer_file("def forward(self, x): return x + x.flip(1)"), "pathfinder-grid")["status"] == "ok"


@pytest.mark.parametrize(
    ("methods", "check"),
    [
        ("def forward(self, x): return x[..., 1:]", "shapes"),
        ("def forward(self, x): return None, x", "shapes"),
        ("def forward(self, x): return x.unflatten(1, (-1, 8)).cumsum(2).flatten(1, 2)", "odd lengths"),
        ("def forward(self, x): return x + (x * 0).sqrt()", "gradients"),
        ("def forward(self, x): return x.detach()", "gradients"),
        ("def forward(self, x): return x - x.mean(0)", "independent rows"),
        (f"{CUMSUM} * 2\ndef operator(self, x): return {ONES}", "operator"),
        (f"{CUMSUM}\ndef operator(self, x): return x", "operator"),
        (f"{CUMSUM}\ndef mix(self, x, values): return values", "operator"),
        (
            f"{MIX} values.cumsum(1).tanh()",
            "operator",
        ),
        (f"{MIX} values + 1", "operator"),
        (
            f"{MIX} values\ndef operator(self, x): return {ONES}",
            "operator",
        ),
        (
            f"def forward(self, x): return {ONES}.apply(x.mT[..., None])[..., 0].mT\n"
            "def operator(self, x): return seqbench.Dense(torch.eye(x.shape[1]))",
            "operator",
        ),
    ],
)
def test_each_check_can_fail(cli, layer_file, methods, check):
    code, out, _ = cli("check", "--model", layer_file(methods), *sets(*SHORT))
    assert (code, outcomes(out)[check]) == (1, "failed")


@pytest.mark.parametrize(
    ("methods", "ess", "tss"),
    [
        (CUMSUM, None, None),
        (f"{CUMSUM} * 2\ndef operator(self, x): return {ONES}", None, None),
        (f"{CUMSUM}\ndef operator(self, x): return {ONES}", 1, 8),
        (
            "def forward(self, x):\n    q = torch.ones_like(x[:, None, :, :3])\n"
            "    return seqbench.Recurrence(q, q).apply(x[:, None])[:, 0]",
            1,
            3,
        ),
        (
            "def forward(self, x): return self.mix(x, x).tanh()\ndef mix(self, x, u): return (x * u).cumsum(1)",
            1,
            8,
        ),
        (
            f"state_size = 2\n{MIX} values.cumsum(1)",
            1,
            2,
        ),
        (
            f"{MIX} values.cumsum(1).roll(1, 2)",
            1,
            8,
        ),
    ],
)
def test_each_way_to_expose_an_operator(layer_file, methods, ess, tss):
    memory = memory_of(layer_file(methods), length=16)
    assert (memory.ess, memory.tss, memory.total_ess) == pytest.approx((ess, tss, ess and 2 * 8 * ess))
    assert (memory.reason is None) == (ess is not None)


WIDE = "def forward(self, x): return self.mix(x, x.repeat(1, 1, 2))[..., 4:-4]\ndef mix(self, x, u): return u.cumsum(1)"


@pytest.mark.parametrize(
    ("methods", "channels"),
    [
        (WIDE, 16),
        (f"{WIDE}\ndef operator(self, x): return seqbench.Dense(torch.ones(x.shape[1], x.shape[1]).tril())", 16),
        (WIDE.replace("[..., 4:-4]", "[..., 4:-4] + self.mix(x, u=x)"), 24),
        (WIDE.replace("x.repeat(1, 1, 2))[..., 4:-4]", "x[..., :2]).repeat(1, 1, 4)"), 2),
        (WIDE.replace("x.repeat(1, 1, 2))[..., 4:-4]", "x[..., None])[..., 0]"), None),
    ],
)
def test_totals_count_the_channels_that_mix_is_given(layer_file, methods, channels):
    memory = memory_of(layer_file(methods), length=8)
    assert memory.total_ess == pytest.approx(channels and 2 * channels)
    assert channels or "[batch, length, channels]" in memory.reason


def test_an_operator_that_cannot_be_trusted_costs_a_run_its_ess_alone(tiny_eval, layer_file):
    model = layer_file(f"{CUMSUM} * 2\ndef operator(self, x): return {ONES}")
    result = tiny_eval(model, "cumsum", "train.ess_budget=9")
    assert (result["memory"]["ess"], "does not reproduce" in result["memory"]["reason"]) == (None, True)
    assert result["throughput"]["train_tokens_per_s"] > 0


def test_probing_finds_the_operator_of_attention():
    class Hidden(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.inner = seqbench.get_mixer("attention", 12, heads=3)

        def mix(self, x, values):
            return self.inner.merge(self.inner.operator(x).matrix() @ self.inner.split(values))

    layer, x = Hidden(), torch.randn(2, 9, 12)
    with torch.no_grad():
        operator, channels = probe(layer, x, x.shape[2])
    assert channels == 4
    torch.testing.assert_close(operator.matrix().float(), layer.inner.operator(x).matrix())


def test_options_reach_the_constructor_checked(cli, tiny_eval, layer_file, brief):
    model = layer_file(
        CUMSUM,
        "assert (rank, seq_len, Mode) == (3, 64, 'b')",
        signature="width, rank: int, seq_len, Mode='a', scale=0.5",
    )
    params = tiny_eval(model, "mqar", "model.rank=3", "model.mode=b")["model"]["params"]
    assert {"rank": 3, "seq_len": 64, "Mode": "b", "scale": 0.5}.items() <= params.items()
    assert "--set model.rank=VALUE" in cli("check", "--model", model).err
    assert "model.rank='high'" in cli("check", "--model", model, "--set", "model.rank=high").err
    assert "Did you mean 'Mine'" in cli("check", "--model", model + "s").err


def test_a_whole_model(cli, tiny_eval, layer_file):
    setup = "self.a, self.b = torch.nn.Embedding(task.tokens, width), torch.nn.Linear(width, task.outputs)"
    setup += "; self.mixer = seqbench.get_mixer('gla', width)"
    model = layer_file("def forward(self, x): return self.b(self.mixer(self.a(x)))", setup, signature="task, width=16")
    result = tiny_eval(model, "mqar", "train.ess_budget=1")
    assert (result["model"]["params"], result["memory"]["total_tss"]) == ({"width": 8}, 8 * 4)
    assert cli("check", "--model", model, *sets("train.state_budget=0.1")).code == 0
    leaky = layer_file("def forward(self, x): return self.b(self.a(x.flip(1)))", setup, signature="task, width=16")
    assert "sees the future" in cli("eval", "--model", leaky, "--task", "mqar").err


def test_a_module_and_a_class_from_python(tiny_eval, layer_file, monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    layer_file(CUMSUM, path="my_importable_layers.py")
    from_name = tiny_eval("my_importable_layers:Mine", "cumsum")
    settings = gather(None, SHORT)
    state = torch.get_rng_state()
    assert (
        seqbench.evaluate(sys.modules.pop("my_importable_layers").Mine, "cumsum", settings).metrics
        == from_name["metrics"]
    )
    assert torch.equal(torch.get_rng_state(), state)


@pytest.mark.parametrize("command", ["check", "eval --task mqar"])
@pytest.mark.parametrize(
    ("methods", "setup", "last"),
    [
        ("def forward(self, x): return 1 / 0", "pass", "ZeroDivisionError"),
        (CUMSUM, "raise ValueError('mine')", "ValueError: mine"),
        ("def forward(self x)", "pass", "SyntaxError"),
        ("import not_installed", "pass", "ModuleNotFoundError"),
    ],
)
def test_an_error_shows_the_users_own_traceback(cli, layer_file, command, methods, setup, last):
    code, _, err = cli(*command.split(), "--model", layer_file(methods, setup))
    assert code == 1
    assert err.splitlines()[-1].startswith(last)
    assert {Path(file).name for file in re.findall(r'File "(.*)"', err)} == {"mine.py"}


@pytest.mark.parametrize(("stem", "suffix"), [("edited_file", ".py"), ("edited_module", "")])
def test_an_edit_within_a_second_is_not_hidden_by_bytecode(stem, suffix, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    helper = Path(f"{stem}_scale.py")
    Path(f"{stem}.py").write_text(f"from {helper.stem} import SCALE\nclass Layer:\n    scale = SCALE")
    helper.write_text("SCALE = 1")
    os.utime(helper, (0, 1e9 + 0.1))
    os.utime(py_compile.compile(helper, invalidation_mode=py_compile.PycInvalidationMode.TIMESTAMP), (0, 1e9 + 0.2))
    helper.write_text("SCALE = 2")
    os.utime(helper, (0, 1e9 + 0.3))
    assert find_class(f"{stem}{suffix}:Layer", object)[1].scale == 2


def test_an_edit_to_the_file_or_to_what_it_imports_is_a_new_run(cli, tiny_eval, layer_file, brief):
    Path("my_scale.py").write_text("SCALE = 1")
    model = layer_file("def forward(self, x):\n    from my_scale import SCALE\n    return SCALE * x.cumsum(1)")
    first = tiny_eval(model, "cumsum")
    Path("mine.py").write_bytes(Path("mine.py").read_bytes().replace(b"\n", b"\r\n"))
    assert tiny_eval(model, "cumsum") == first
    Path("my_scale.py").write_text("SCALE = 2")
    assert "source has changed" in cli("eval", "--model", model, "--task", "cumsum", "--out", "run", *sets(*SHORT)).err
    assert tiny_eval(model, "cumsum", out="second")["metrics"] != first["metrics"]
