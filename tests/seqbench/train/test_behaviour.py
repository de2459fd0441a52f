"""A run belongs to its model's behaviour, whatever the source says."""

import ast
import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import seqbench
from seqbench.core.errors import BadInput
from seqbench.core.sources import code_hash
from seqbench.layers.resolve import resolve
from seqbench.records.probe import same_model
from seqbench.train.identity import probed
from seqbench.train.learner import Learner
from seqbench_baselines.registry import MIXERS
from tests.seqbench.conftest import ONCE, TINY, repeatable, sets
from tests.seqbench.runner.test_slurm import slurm, sweep  # noqa: F401
from tests.seqbench.train.test_identity import SETTINGS, forbid_training

CPU = torch.device("cpu")
READS = "self.f, self.k = torch.nn.Linear(width, width), float(__import__('os').environ['K'])"
SHORT = ["train.steps=4", "train.evaluations=2", "train.ess_budget=0"]
SCALED = "def forward(self, x): return self.k * self.f(x).cumsum(1)"


@pytest.fixture
def run(cli, monkeypatch):
    """With K in the environment, run `eval` in the usual folder, and return the result."""

    def run(model, k, *more):
        monkeypatch.setenv("K", str(k))
        code, out, err = cli("eval", "--model", model, "--task", "cumsum", *sets(*TINY, *SHORT), *more)
        assert code == 0, err
        return json.loads(Path(out.split()[-1]).read_text())

    return run


def test_each_behaviour_has_its_own_run_and_its_own_row(run, cli, layer_file, monkeypatch):
    model = layer_file(SCALED, READS)
    first, second = run(model, 1), run(model, 0)
    assert (first["id"] == second["id"], first["metrics"] == second["metrics"]) == (False, False)
    assert repeatable(second) == repeatable(run(model, 0, "--out", "elsewhere"))
    run(model, 1, "--seed", "1")
    forbid_training(monkeypatch)
    assert (run(model, 1), run(model, 0)) == (first, second)
    cells = json.loads(cli("report", "runs", "--format", "json").out)["comparison"]["cells"]
    assert sorted(len(cell["seeds"]) for cell in cells) == [1, 2]
    assert all(cell["model"].startswith("Mine @") for cell in cells)


@pytest.mark.parametrize(
    ("forward", "setup"),
    [
        ("self.f(x) * (1 + self.k / 200)", ""),
        ("x + self.gate * self.k * self.f(x)", "self.gate = torch.nn.Parameter(torch.zeros(1))"),
        ("x + self.f(self.k * self.g(x))", "self.g = torch.nn.Linear(width, width); self.f.weight.data.zero_()"),
        ("torch.nn.functional.dropout(self.f(x), self.k / 10, self.training)", ""),
        ("self.f(x) + (self.k * self.f(x) - self.k * self.f(x).detach())", ""),
        ("self.f(x) * (1 + self.k * (torch.arange(x.shape[1]) == 50))[:, None]", ""),
        (
            "self.checkpoint(lambda x: self.d(self.f(x if self.k > 1 else x.detach())), x, use_reentrant=False)",
            "import torch.utils.checkpoint as c; self.checkpoint, self.d = c.checkpoint, torch.nn.Dropout()",
        ),
        ("self.f(x)", "self.f.weight.data *= self.k"),
        ("self.f(x)", "self.f.weight._optim = {'lr': self.k / 100}"),
        ("self.f(x)", "self.f.bias.requires_grad_(self.k > 1)"),
    ],
)
def test_the_probe_sees(cli, layer_file, monkeypatch, forward, setup):
    model, probes = layer_file(f"def forward(self, x): return {forward}", f"{READS}; {setup}"), []
    for k in ("1", "1", "2"):
        monkeypatch.setenv("K", k)
        probes.append(probed(resolve(model, seqbench.get_task("mqar"), {"model.width": 8}, 0, CPU), CPU).probe)
    assert (len(probes[0]), same_model(*probes[:2]), same_model(*probes[1:])) == (6, True, False)


def test_a_file_that_is_read_as_the_layer_is_imported_counts_in_one_process(cli, layer_file):
    model = layer_file(f"k = float(open('gain.yaml').read().split()[1])\n{SCALED}", "self.f = torch.nn.Linear(8, 8)")
    scores = []
    for gain in (1, 0, 1):
        Path("gain.yaml").write_text(f"gain: {gain}")
        scores.append(seqbench.evaluate(model, "cumsum", SETTINGS).score)
    assert scores[0] == scores[2] != scores[1]


def test_a_change_that_only_trained_weights_show_is_another_run(run, layer_file):
    forward = "def forward(self, x): return self.f(x) * (self.k if self.f.bias.max() > 1 else 1)"
    model, rate = layer_file(forward, READS), sets("train.lr=2")
    first, second = run(model, 1, *rate), run(model, 0, *rate)
    assert first["model"]["probe"] == second["model"]["probe"]
    assert (first["id"] == second["id"], first["metrics"] == second["metrics"]) == (False, False)
    assert (run(model, 1, *rate), run(model, 0, *rate)) == (first, second)


def test_resuming_measuring_and_loading_check_the_probe(run, cli, layer_file, monkeypatch):
    model = layer_file(SCALED, READS)
    command = ["eval", "--model", model, "--task", "cumsum", *sets(*TINY, *SHORT)]
    run(model, 1, "--out", "done")
    with monkeypatch.context() as patch:
        step, rates = Learner.train_step, []
        patch.setattr(
            Learner, "train_step", lambda *a: step(*a) if rates.append(a[2]) or len(rates) < 3 else sys.exit()
        )
        cli(*command, "--out", "begun")
    assert Path("begun/checkpoint.json").exists()
    monkeypatch.setenv("K", "2")
    for words in ([*command, "--out", "begun"], [*command, "--out", "done", "--set", "train.eval_lengths=8"]):
        code, _, err = cli(*words)
        assert (code, "gave other outputs" in err) == (2, True)
    assert "does not give the outputs" in cli("ess", "done", "--model", model).err
    with pytest.raises(BadInput, match="does not give the outputs"):
        seqbench.load_model("done", model)
    assert repeatable(run(model, 1, "--out", "begun")) == repeatable(run(model, 1, "--out", "done"))


def test_a_suite_has_a_verdict_for_each_behaviour(cli, layer_file, tiny_suite, inline, monkeypatch):
    command = ["eval", "--model", layer_file(SCALED, READS), "--suite", "tiny-v1", "--only", "cumsum", "--out", "s"]
    shown = []
    for k in "101":
        monkeypatch.setenv("K", k)
        shown.append(cli(*command).out)
    assert shown[0] == shown[2] != shown[1]
    assert (len(list(Path("s").glob("*.verdict.json"))), len(list(Path("s/runs").iterdir()))) == (2, 10)
    assert len({line for line in cli("report", "s").out.splitlines() if "on tiny-v1" in line and "Mine @" in line}) == 2


def test_a_slurm_job_in_another_environment_refuses(cli, slurm, layer_file, monkeypatch):  # noqa: F811
    monkeypatch.setenv("K", "1")
    slurm.steps = [lambda: (monkeypatch.setenv("K", "0"), slurm.run_all()), *[{}] * 8]
    code, _, err = sweep(cli, grid=f'models = "{layer_file(SCALED, READS)}"\ntasks = "cumsum"')
    assert (code, "gives other outputs in a worker" in err, list(Path().rglob("result.json"))) == (1, True, [])


def test_a_user_s_task_counts_by_its_rows_too(cli, monkeypatch):
    monkeypatch.setenv("SEQBENCH_TASKS", "")
    sample = "def sample(self, rng): return (x := rng.normal(size=(8, 1))), x * float(os.environ['K'])"
    text = f"import os, seqbench\nclass Own(seqbench.OwnTask):\n    def floor(self): return 0\n    {sample}"
    for k, comment, runs in (("1", "", 1), ("1", "  # Scaled.", 1), ("2", "", 2)):
        monkeypatch.setenv("K", k)
        Path("own.py").write_text(text + comment)
        assert cli("eval", "--model", "none", "--task", "own.py:Own", *sets(*TINY, ONCE)).code == 0
        assert len(list(Path("runs").iterdir())) == runs


def test_a_layer_that_saves_what_it_draws_by_itself_keeps_its_run(run, layer_file, monkeypatch):
    draw = "torch.tensor(__import__('numpy').random.default_rng().normal(size=(width, width))).float()"
    model = layer_file("def forward(self, x): return self.f(x @ self.w)", f"{READS}; self.register_buffer('w', {draw})")
    first = run(model, 1)
    forbid_training(monkeypatch)
    assert run(model, 1) == first


def test_comments_and_a_declaration_train_nothing_and_the_state_is_counted_again(run, layer_file, monkeypatch):
    methods = "def forward(self, x): return torch.ones(x.shape[1], x.shape[1]).tril() @ self.f(x)"
    budget = sets("train.state_budget=2")
    first = run(layer_file(methods, READS), 1, *budget)
    assert (first["memory"]["model_state"]["lower_bound"], "state_size" in str(first["memory"])) == (True, True)
    forbid_training(monkeypatch)
    assert run(layer_file(f'"""A sum."""\n\n# Of the past.\n{methods}', READS), 1, *budget) == first
    later = run(layer_file(f"{methods}\ndef state_size(self, sequence_length): return 9", READS), 1, *budget)
    whole = later["memory"]["model_state"]
    assert (later["id"], whole["numbers"], whole["lower_bound"]) == (first["id"], 2 * 9 + 2 * 2 * 8, False)


def test_the_hash_of_code_is_pinned_and_sees_only_code():
    text = "def f(x, y=None):\n    return f'{x!r:>4}' + 'é', 0, b''\n"
    assert code_hash([text.encode()])[:16] == "0a94044d56de7aca"
    assert code_hash([ast.unparse(ast.parse(text)).encode() + b"  # More."]) == code_hash([text.encode()])
    edits = [("None", "0"), ("0,", "False,"), ("0,", "0.0,"), ("b''", "''"), (">4", ">5"), ("y=", "*, y=")]
    assert len({code_hash([text.replace(*edit).encode()]) for edit in [("", ""), *edits]}) == 7


def test_a_damaged_run_in_a_sweep_is_trained_again(cli, inline):
    Path("grid.toml").write_text('models = "none"\ntasks = "cumsum"')
    for name in ("", "model.safetensors", "result.json"):
        for path in Path().glob(f"s/runs/*/{name or 'nothing'}"):
            path.write_bytes(path.read_bytes()[:50])
        assert cli("sweep", "grid.toml", "--out", "s", *sets(*TINY, ONCE)).code == 0
    assert len(list(Path("s/runs").iterdir())) == 3


def test_every_baseline_s_probe_survives_another_kind_of_processor(cli, layer_file):
    """torch and its matrix library are held to their plainest instructions, which round differently."""
    setup = "self.f, self.d = torch.nn.GRU(width, width, batch_first=True), torch.nn.Dropout()"
    dropout = layer_file("def forward(self, x): return self.d(self.f(x)[0])", setup)
    models = [dropout, *(name for name in MIXERS if name != "lara")]
    script = f"""import json, seqbench, torch
from seqbench.train.identity import probed
from seqbench.layers.resolve import resolve
cpu, task = torch.device("cpu"), seqbench.get_task("mqar")
print(json.dumps([probed(resolve(m, task, {{"model.width": 32}}, 0, cpu), cpu).probe for m in {models}]))"""
    plain = {"ATEN_CPU_CAPABILITY": "default", "MKL_CBWR": "COMPATIBLE", "ONEDNN_MAX_CPU_ISA": "SSE41"}
    theirs = json.loads(subprocess.check_output([sys.executable, "-c", script], env=os.environ | plain))
    task = seqbench.get_task("mqar")
    ours = [probed(resolve(model, task, {"model.width": 32}, 0, CPU), CPU).probe for model in models]
    assert [m for m, a, b in zip(models, ours, theirs, strict=True) if len(a) < 6 or not same_model(a, b)] == []


def test_importing_seqbench_changes_no_import():
    script = "import sys; was = [*sys.meta_path]; import seqbench; assert was == sys.meta_path"
    subprocess.run([sys.executable, "-c", script], check=True)
