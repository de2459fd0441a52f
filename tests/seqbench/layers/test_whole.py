"""All of a layer is trained and saved, every option arrives, and a passing failure gives no score."""

import sys
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

import seqbench
from seqbench.core.settings import gather
from seqbench.layers.resolve import resolve
from seqbench.layers.subject import subjects_of
from seqbench.layers.whole import require_trained_and_saved
from seqbench.records.spec import TrainConfig
from seqbench.train.course import Stage
from seqbench.train.learner import Learner
from seqbench.train.optimizer import learning_rate
from tests.seqbench.conftest import repeatable, sets
from tests.seqbench.layers.conftest import SHORT

LINEAR = "torch.nn.Linear(width, width)"
UNSEEDED = "__import__('numpy').random.default_rng().normal"


def forward(*lines):
    return "def forward(self, x):\n" + "".join(f"    {line}\n" for line in lines)


@pytest.mark.parametrize(
    ("methods", "setup", "message"),
    [
        (forward("return self.fs[0](x)"), f"self.fs = [{LINEAR}]", "fs[0].weight, fs[0].bias would never"),
        (
            forward("return torch.utils.checkpoint.checkpoint(self.fs[0], x, use_reentrant=True)"),
            f"__import__('torch.utils.checkpoint'); self.fs = [{LINEAR}]",
            "fs[0].weight",
        ),
        (forward("return self.fs['a'](x)"), f"self.fs = {{'a': {LINEAR}}}", "fs['a'].weight"),
        (forward("return self.o.f(x)"), f"self.o = __import__('types').SimpleNamespace(f={LINEAR})", "o.f.weight"),
        (forward("return self.w * x"), "self.w = torch.ones(1, requires_grad=True)", "w would never"),
        (forward("return self.w * x"), "self.w = 2 * torch.nn.Parameter(torch.ones(1))", "w would never"),
        (forward("return self.w * x"), "self.v = torch.nn.Parameter(torch.ones(1)); self.w = self.v + 1", "w would"),
        (forward("return self.w * x"), f"self.f = {LINEAR}; self.w = (self.f.bias + 1)[None]", "w would"),
        (forward("self.f = self.f or torch.nn.Linear(8, 8)", "return self.f(x)"), "self.f = None", "f.weight"),
        (forward("return torch.nn.Linear(8, 8)(x)"), "pass", "that the layer does not hold"),
        (forward("return self.fs[0](x)"), f"self.fs = [{LINEAR}] if layer_idx else [abs]", "fs[0].weight"),
        (forward("return self.w * x"), f"self.w = torch.tensor({UNSEEDED}(size=8)).float()", "w is not saved"),
        (forward("return self.w * x"), f"self.w = {UNSEEDED}()", "w is not saved"),
        (
            forward("return x + self.gate * self.w * x"),
            "self.gate = torch.nn.Parameter(torch.zeros(1)); "
            f"self.register_buffer('w', torch.tensor({UNSEEDED}()), persistent=False)",
            "w is not saved",
        ),
        (
            forward("if self.training: self.m = 0.99 * self.m + 0.01 * x.detach().abs().mean()", "return x / self.m"),
            "self.m = torch.tensor(2.0)",
            "m is not saved",
        ),
        (
            forward("if self.w is None: self.w = torch.randn(8)", "return self.w * x"),
            "self.w = None",
            "w is not saved",
        ),
        ("def forward(self, x): return x\ndef get_extra_state(self): return {}", "pass", "_extra_state is a dict"),
    ],
)
def test_what_would_not_be_trained_or_saved_is_refused_by_name(cli, layer_file, methods, setup, message):
    model = layer_file(methods, setup, signature="width, layer_idx")
    checked = cli("check", "--model", model, "--task", "cumsum", *sets(*SHORT))
    code, _, err = cli("eval", "--model", model, "--task", "cumsum", *sets(*SHORT))
    assert (checked.code, message in checked.out, code, message in err) == (1, True, 1, True), err
    assert not Path("runs").exists()


@pytest.mark.parametrize(
    ("methods", "setup"),
    [
        (
            forward(
                "if self.n != x.shape[1]: self.n, self.cache = x.shape[1], (torch.arange(x.shape[1])[:, None].cos(),)",
                "return self.f(x) * self.cache[0]",
            ),
            f"self.f, self.n, self.cache = {LINEAR}, 0, None",
        ),
        (
            forward(
                "if self.n < x.shape[1]: self.n, self.f.table = x.shape[1], torch.arange(x.shape[1])[:, None].cos()",
                "return self.f(x) * self.f.table[: x.shape[1]]",
            ),
            f"self.f, self.n = {LINEAR}, 0",
        ),
        (
            forward(
                "if self.n < x.shape[1]: self.n, self.c[: x.shape[1]] = x.shape[1], 1",
                "return self.f(x) * self.c[: x.shape[1]]",
            ),
            f"self.f, self.n = {LINEAR}, 0; self.register_buffer('c', torch.zeros(999, 1), persistent=False)",
        ),
        (forward("return self.f(x) @ self.s.to_dense()"), f"self.f, self.s = {LINEAR}, torch.eye(width).to_sparse()"),
        (forward("return self.f(x) * self.view"), f"self.f = {LINEAR}; self.view = self.f.bias[None]"),
        (forward("self.last = self.f(x)", "return self.last"), f"self.f = {LINEAR}"),
        (
            forward(
                "with torch.enable_grad():",
                "    w = torch.zeros(x.shape, requires_grad=True)",
                "    return torch.autograd.grad((w - self.f(x)).square().sum(), w, create_graph=True)[0]",
            ),
            f"self.f = {LINEAR}",
        ),
    ],
)
def test_a_cache_a_record_and_an_inner_gradient_are_no_weights(tiny_eval, layer_file, methods, setup):
    model = layer_file(methods, setup)
    result = tiny_eval(model, "cumsum", "train.eval_lengths=16")
    assert repeatable(tiny_eval(model, "cumsum")) == repeatable(result)
    assert seqbench.load_model("run", model)(torch.ones(1, 16, 3)).shape[1] == 16


def test_a_weight_that_is_made_late_stops_the_run_and_one_that_thaws_is_trained(cli, tiny_eval, layer_file):
    setup = f"self.calls, self.f = 0, {LINEAR}; self.g = torch.nn.Parameter(torch.ones(1), False)"
    late = ["self.calls += self.training", "if self.calls == 5: {}", "return self.g * self.f(x)"]
    model = layer_file(forward(*late).format("self.h = torch.nn.Linear(1, 1)"), setup)
    assert (
        "mixer.h.weight, blocks.0.mixer.h.bias" in cli("eval", "--model", model, "--task", "cumsum", *sets(*SHORT)).err
    )
    tiny_eval(layer_file(forward(*late).format("self.g.requires_grad_()"), setup), "cumsum")
    assert load_file("run/model.safetensors")["blocks.0.mixer.g"] != 1


@pytest.mark.parametrize(
    ("late", "message"),
    [("x = self.fs[0](x)", "fs[0].bias, blocks.1"), ("self.m = self.m + self.training", "blocks.0.mixer.m")],
)
def test_what_acts_only_after_some_steps_gets_no_score_either(cli, layer_file, late, message):
    methods = forward("self.calls += self.training", f"if self.calls > 4: {late}", "return self.m * x")
    model = layer_file(methods, f"self.calls, self.fs, self.m = 0, [{LINEAR}], torch.ones(())")
    code, _, err = cli("eval", "--model", model, "--task", "cumsum", *sets(*SHORT))
    assert (code, message in err, list(Path().rglob("result.json"))) == (1, True, []), err


@pytest.mark.parametrize(
    ("counter", "more"), [("self.calls", ""), ("self.calls", "self.last = x"), ("self.s['t']", "")]
)
def test_a_counter_is_saved_and_resumed(cli, tiny_eval, layer_file, monkeypatch, counter, more):
    methods = forward(f"{counter} += self.training", more, f"return min(1, {counter} / 50) * self.f(x).cumsum(1)")
    model = layer_file(methods, f"self.calls, self.s, self.f = 0, {{'t': 0}}, {LINEAR}")
    thrice = "train.evaluations=3"
    calm = tiny_eval(model, "cumsum", thrice, out="calm")
    mixer = seqbench.load_model("calm", model).blocks[0].mixer
    assert mixer.calls + mixer.s["t"] == calm["best_step"]
    assert seqbench.evaluate(model, "cumsum", gather(None, [*SHORT, thrice])).metrics == calm["metrics"]
    with monkeypatch.context() as patch:
        step, rates = Learner.train_step, []
        patch.setattr(
            Learner, "train_step", lambda *a: step(*a) if rates.append(a[2]) or len(rates) < 4 else sys.exit()
        )
        cli("eval", "--model", model, "--task", "cumsum", *sets(*SHORT, thrice), "--out", "run")
    assert Path("run/checkpoint.json").exists()
    assert repeatable(tiny_eval(model, "cumsum", thrice)) == repeatable(calm)


@pytest.mark.parametrize(
    ("mark", "lr", "decay"),
    [
        ({}, 0.1, 0.5),
        ({"weight_decay": 0.0}, 0.1, 0),
        ({"lr": 0.02, "weight_decay": 0.3}, 0.02, 0.3),
        ({"lr": 0.0}, 0, 1),
    ],
)
def test_the_s4_family_s_marks_are_honoured(tiny_eval, layer_file, brief, mark, lr, decay):
    setup = f"self.poles = torch.nn.Parameter(torch.ones(2, 2)); self.poles._optim = {mark}"
    model = layer_file(forward("return x + 0 * self.poles.sum()"), setup)
    train = tiny_eval(model, "cumsum", "train.lr=0.1", "train.weight_decay=0.5")["train"]
    shares = torch.tensor([learning_rate(TrainConfig(**train), step) / 0.1 for step in range(6)])
    poles = load_file("run/model.safetensors")["blocks.0.mixer.poles"]
    torch.testing.assert_close(poles, (1 - lr * decay * shares).prod().expand(2, 2))


def test_an_unknown_mark_is_refused(cli, layer_file):
    model = layer_file(forward("return self.f(x)"), f"self.f = {LINEAR}; self.f.bias._optim = {{'momentum': 0}}")
    assert "f.bias._optim has 'momentum'" in cli("eval", "--model", model, "--task", "cumsum").err


@pytest.fixture
def keywords(layer_file):
    setup = "self.f = torch.nn.Linear(d_model, more.get('N', more.get('state', 1)) * n * (1 + mlp_ratio))"
    return layer_file(
        forward("return x * self.f(x).sum(-1, True)"), setup, signature="d_model, n=1, mlp_ratio=0, **more"
    )


def test_each_option_arrives_under_its_own_name(tiny_eval, keywords, brief):
    tiny_eval(keywords, "cumsum", "model.N=5", "model.n=3", "model.Mine.mlp_ratio=1", "model.Layers=1")
    weights = load_file("run/model.safetensors")
    assert (len(weights["blocks.0.mixer.f.bias"]), len(weights["blocks.0.mlp.1.0.bias"])) == (5 * 3 * 2, 16)


@pytest.mark.parametrize(
    ("setting", "code", "message"),
    [
        ("model.lr=0.1", 0, "model.lr=0.1 changes nothing in Mine"),
        ("model.mlp_ratio=1", 0, "Mine's own is model.Mine.mlp_ratio"),
        ("model.glu=true", 0, "model.glu changes nothing in the backbone"),
        ("model.d_model=128", 2, "set model.width"),
        ("model.N=3", 0, None),
    ],
)
def test_an_option_that_goes_astray_is_reported(cli, keywords, brief, setting, code, message):
    found = cli("eval", "--model", keywords, "--task", "cumsum", *sets(*SHORT, setting))
    assert (found.code, message in found.err if message else "nothing" not in found.err) == (code, True), found.err


def test_a_layer_that_asks_is_told_the_model_s_depth(layer_file):
    mine = layer_file(forward("return x"), signature="width, model_layers=12, depth=3")
    rwkv7, own = resolve(
        f"rwkv7,{mine}", seqbench.get_task("mqar"), {"model.layers": 6}, 0, torch.device("cpu")
    ).model.parts
    assert (rwkv7.options["depth"], own.options) == (6, {"model_layers": 6, "depth": 3})


@pytest.mark.filterwarnings("error:.*changes nothing")
def test_a_sweep_varies_an_option_in_every_layer_that_may_take_it(cli, keywords, inline, brief):
    settings = {"model.width": 8, "train.steps": 1, "train.ess_budget": 0, "train.state_budget": 0}
    for key, runs in (("state", 4), ("N", 3)):
        grid = {"models": ["gla", keywords], "tasks": ["cumsum"], f"model.{key}": [1, 4]}
        results = seqbench.evaluate(sweep=grid, settings=settings | {"train.test_rows": 2, "train.validation_rows": 2})
        assert len({result.model.parameter_count for result in results}) == runs


@pytest.mark.parametrize(
    ("methods", "setup", "message"),
    [
        (forward("return self.f(x)"), "self.f = torch.nn.Conv1d(width, width, 1)", "takes [batch, width, length]"),
        (forward("return self.f(x)"), "self.f = torch.nn.GRU(width, width)", "batch_first=True"),
    ],
)
def test_other_axes_are_refused_on_a_bidirectional_task_as_long_as_it_is_wide(cli, layer_file, methods, setup, message):
    width = seqbench.get_task("pathfinder-grid").length
    settings = sets(*SHORT, f"model.width={width}")
    code, _, err = cli("eval", "--model", layer_file(methods, setup), "--task", "pathfinder-grid", *settings)
    assert (code, message in err) == (1, True), err


@pytest.mark.parametrize(
    ("output", "setup", "code"),
    [("self.f(x.mT).mT", "torch.nn.Linear(seq_len, seq_len)", 0), ("self.f(x)", "torch.nn.Conv1d(width, width, 1)", 1)],
)
def test_a_layer_of_one_length_is_not_taken_for_one_with_other_axes(cli, layer_file, output, setup, code):
    model = layer_file(forward(f"return {output}"), f"self.f = {setup}", signature="width, seq_len")
    settings = sets(*SHORT, f"model.width={seqbench.get_task('pathfinder-grid').length}")
    ended = cli("eval", "--model", model, "--task", "pathfinder-grid", *settings)
    assert (ended.code, "takes [batch, width, length]" in ended.err) == (code, bool(code)), ended.err


@pytest.mark.parametrize("where", ["training", "an untrained rung"])
def test_a_suite_that_ran_out_of_memory_has_no_verdict_until_it_is_repeated(
    cli, tiny_suite, inline, brief, monkeypatch, where
):
    def score(self, *rest, score=Stage.score):
        if where == "training" or not self.rung.trained:
            raise MemoryError
        return score(self, *rest)

    suite = (tiny_suite / "rungs-v1.toml").read_text().replace("selective-copy", "parity")
    (tiny_suite / "rungs-v1.toml").write_text(suite)
    command = ["eval", "--model", "none", "--suite", "rungs-v1", "--only", "parity", "--out", "s"]
    with monkeypatch.context() as patch:
        patch.setattr(Stage, "score", score)
        code, out, err = cli(*command)
    assert (code, out, "ran out of memory" in err, list(Path("s").glob("*.verdict.json"))) == (1, "", True, [])
    assert set(seqbench.load_results("s")["score"].to_pylist()) == {None}
    assert cli(*command).code == 0


def test_a_sweep_that_ran_out_of_memory_shows_its_table_and_fails(cli, inline, monkeypatch):
    monkeypatch.setattr(Learner, "train_step", lambda *_: (_ for _ in ()).throw(MemoryError))
    Path("grid.toml").write_text('models = "none"\ntasks = "cumsum"')
    code, out, _ = cli("sweep", "grid.toml", "--out", "s", *sets(*SHORT))
    assert (code, "out-of-memory" in out) == (1, True)


def test_a_deeper_hybrid_is_told_before_it_trains_that_it_is_unranked(cli, tiny_suite, inline, monkeypatch, caplog):
    monkeypatch.setattr("seqbench.train.run.train", lambda *_, **__: sys.exit())
    cli("eval", "--model", "gla,gla,gla,attention", "--suite", "ladder-quick", "--only", "parity")
    assert "has 4 layers, and the baselines of ladder-quick have 2, so it cannot be ranked" in caplog.text


def test_a_long_loop_is_checked_without_overflowing_the_stack(layer_file):
    """A crash would end the tests' own process too, and so be noticed."""
    model = layer_file(
        "def forward(self, x):\n    return self.gru(x)[0]", "self.gru = torch.nn.GRU(width, width, batch_first=True)"
    )
    spec = resolve(model, seqbench.get_task("cumsum", seq_len=8192), {"model.width": 4}, 0, torch.device("cpu"))
    (subject,) = subjects_of(spec, spec.task.load(), torch.device("cpu"))
    lengths = []
    with torch.nn.modules.module.register_module_forward_hook(lambda _, x, y: lengths.append(x[0].shape[1])):
        require_trained_and_saved(subject)
    assert (min(lengths), max(lengths)) == (256, 8192)
