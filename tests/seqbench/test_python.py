import importlib
import json
import os
import subprocess
import sys
import types
from functools import partial
from pathlib import Path

import pytest
import torch

import seqbench
from seqbench.core.errors import BadInput, CheckFailed
from seqbench.core.fingerprint import builder_code
from seqbench.core.settings import gather
from seqbench.train.batches import model_inputs
from tests.seqbench.conftest import TINY

SMALL = gather(None, [*TINY, "task.seq_len=8"])
CELL = """
import torch
SCALE = {scale}
class Mine(torch.nn.Linear):
    def __init__(self, width):
        super().__init__(width, width)
    @staticmethod
    def scaled(parts):
        return [SCALE * part for part in parts]
    def forward(self, x):
        return self.scaled([super().forward(x)])[0].{method}(1)
"""

pytestmark = pytest.mark.usefixtures("cli")


@pytest.fixture
def cell(monkeypatch):
    """Run a cell in a new kernel, whose __main__ has no file."""

    def run(scale=0.5, method="cumsum", above=""):
        monkeypatch.setitem(sys.modules, "__main__", main := types.ModuleType("__main__"))
        exec(compile(above + CELL.format(scale=scale, method=method), f"<cell {len(above)}>", "exec"), vars(main))
        return main

    return run


def test_a_result_is_indexed_like_its_json_and_shows_itself():
    result = seqbench.evaluate("gla", "cumsum", SMALL, out="run")
    stored = json.loads(Path("run/result.json").read_text())
    assert {key: result[key] for key in stored} == stored
    assert ("metrics" in result, "nothing" in result) == (True, False)
    with pytest.raises(KeyError):
        result["nothing"]
    assert repr(result).startswith("gla on cumsum/mini, seed 0")
    result.model.name = "<i>"
    assert "&lt;i&gt; on cumsum/mini" in result._repr_html_()
    assert f"{result.score:.4f}" in result._repr_html_()


def test_the_trained_model_comes_back(cell, monkeypatch):
    monkeypatch.setattr("seqbench.api._made", {})  # Other tests have stored the same runs.
    kind, task = cell().Mine, seqbench.get_task("cumsum", seq_len=8)
    result = seqbench.evaluate(kind, "cumsum", SMALL, out="run")
    inputs, targets = task.batch("test", 0, 8)
    for model in (seqbench.load_model(result), seqbench.load_model("run", cell().Mine)):
        error = (model(model_inputs(task, inputs)) - torch.from_numpy(targets)).square().mean()
        assert error.item() == pytest.approx(result["metrics"]["mse"], rel=1e-5)
    before = torch.manual_seed(5).get_state()
    seqbench.load_model(result)
    assert torch.equal(torch.get_rng_state(), before)
    with pytest.raises(BadInput, match="pass model=Mine"):
        seqbench.load_model("run")
    with pytest.raises(BadInput, match="does not give the outputs that it gave"):
        seqbench.load_model("run", cell(scale=2).Mine)
    with pytest.raises(BadInput, match="pass out="):
        seqbench.load_model(seqbench.evaluate("none", "cumsum", SMALL))


def test_a_notebook_s_class_is_known_by_its_code_and_the_variables_that_it_reads(cell):
    main = cell()
    first = builder_code(main.Mine)
    main.SCALE = 2
    assert builder_code(main.Mine) != first
    assert builder_code(cell(above="other = 1\n\n").Mine) == first
    assert builder_code(cell(method="logcumsumexp").Mine) != first


def test_a_class_inside_a_function_does_not_count_by_its_line(cell):
    source = "def make(width):\n    class Inner(Mine):\n        pass\n    return Inner(width)"
    codes = []
    for above in ("", "# A comment.\n"):
        exec(above + source, vars(main := cell()))
        codes.append(builder_code(main.make))
    assert codes[0] == codes[1]


@pytest.mark.skipif(sys.version_info < (3, 14), reason="annotations are evaluated at once")
def test_an_annotation_may_name_what_only_a_type_checker_imports(cell, layer_file):
    methods = "def forward(self, x: Gone):\n    return x\ndef state_size(self, length: Gone):\n    return 24"
    result = seqbench.evaluate(layer_file(methods, signature="width: Gone"), "cumsum", SMALL, out="run")
    assert (result.status, set(json.loads(Path("run/run.json").read_bytes())["declared"])) == ("ok", {24})
    exec("def make(width: Gone):\n    return Mine(width)", vars(main := cell()))
    (swept,) = seqbench.evaluate(sweep={"models": [main.make], "tasks": ["cumsum"]}, settings=SMALL, out="s", workers=1)
    assert swept.status == "ok"


def test_a_script_s_values_are_read_at_each_call_but_for_its_own_counters_and_logs(cell):
    main = cell()
    main.__file__ = "script.py"
    noting = "def forward(self, x):\n    global CALLS\n    CALLS += 1\n    LOG.append(x)\n    return x * (CALLS < LAST)"
    exec(f"CALLS, LOG, LAST = 0, [], 10**9\n{noting}\nMine.forward = forward", vars(main))
    ids = []
    for main.LAST in (10**9, 10**9, 10**8):
        ids.append(seqbench.evaluate(main.Mine, "cumsum", SMALL).id)
    assert ids[0] == ids[1] != ids[2]


def test_a_notebook_s_cached_helpers_and_inner_imports_count(cell, monkeypatch):
    def code(factor):
        main = cell()
        exec(
            f"import functools\n@functools.cache\ndef SCALE():\n    import inner_part\n    return {factor}", vars(main)
        )
        sys.modules.pop("inner_part", None)
        return builder_code(main.Mine)

    monkeypatch.syspath_prepend(Path.cwd())
    Path("inner_part.py").write_text("a = 1\n")
    assert (first := code(1)) == code(1) != code(2)
    Path("inner_part.py").write_text("a = 2\n")
    assert code(1) != first


def test_a_suite_from_python_is_the_command_line_s(cli, tiny_suite, inline):
    verdict = seqbench.evaluate("la", suite="rungs-v1", only="reverse", out="runs")
    (path,) = Path("runs").glob("*.verdict.json")
    assert verdict["tasks"] == json.loads(path.read_text())["tasks"]
    assert cli("eval", "--model", "la", "--suite", "rungs-v1", "--only", "reverse", "--out", "runs").out.startswith(
        str(verdict)
    )
    assert "<img" in verdict._repr_html_()
    table = seqbench.load_results("runs").to_pylist()
    assert {row["id"]: row["score"] for row in table} == {result.id: result.score for result in verdict.results}
    assert {row["id"] for row in table if row["chosen"]} == set(verdict.tasks[0].chosen)
    assert (
        table[0]["rungs.4.score"]
        == json.loads(Path(table[0]["folder"], "result.json").read_text())["rungs"][0]["score"]
    )
    assert seqbench.load_model(verdict.results[-1]).training is False


def test_a_sweep_of_classes_with_nowhere_to_keep_it(inline, cell):
    grid = {"models": [partial(cell().Mine), ("la", "none")], "tasks": ["cumsum"], "seeds": range(2)}
    results = seqbench.evaluate("dlr", sweep=grid, settings=SMALL)
    assert [(r.model.name, r.seed) for r in results] == [(m, s) for m in ("dlr", "Mine", "la,none") for s in (0, 1)]
    assert "la,none" in results._repr_html_()
    assert not list(Path().iterdir())


def test_a_script_without_a_guard_sends_its_layer_and_its_task_to_a_worker():
    script = f"""
import numpy as np, seqbench
class Own(seqbench.OwnTask):
    def sample(self, rng):
        return (x := rng.normal(size=(8, 1))), x
print("started")
from imported_layer import Mine as Imported
steps, grid = [], {{"tasks": [Own], "models": [(Mine, Imported)]}}
small = {{key: value for key, value in {SMALL}.items() if key != "task.seq_len"}}
(result,) = seqbench.evaluate(sweep=grid, settings=small, callback=lambda event: steps.append(event["step"]))
print(result.status, steps)
"""
    Path("imported_layer.py").write_text(CELL.format(scale=1, method="cumsum"))
    Path("script.py").write_text(CELL.format(scale=1, method="cumsum") + script)
    done = subprocess.run([sys.executable, "script.py"], capture_output=True, text=True)
    assert (done.stdout, "started" in done.stderr) == ("started\nok [0, 2, 4, 6]\n", False), done.stderr


def test_code_that_torch_compile_wrote_does_not_stop_the_worker(inline, cell, monkeypatch):
    generated = types.ModuleType("torch._inductor.runtime.compile_tasks.generated")
    Path("generated.py").write_text("")
    generated.__file__ = str(Path("generated.py").absolute())
    monkeypatch.setitem(sys.modules, generated.__name__, generated)
    (result,) = seqbench.evaluate(cell().Mine, sweep={"tasks": ["cumsum"]}, settings=SMALL)
    assert result.status == "ok"


def test_a_worker_refuses_a_model_that_it_would_build_otherwise_and_starts_no_workers_of_its_own(monkeypatch):
    """One module is patched, one is edited after its import, and one starts a sweep when a worker imports it."""
    text = "import torch\nGAIN = 1\nclass Mine(torch.nn.Linear):\n    def forward(self, x): return GAIN * x\n"
    sweeping = f"""import multiprocessing, os, seqbench
if multiprocessing.parent_process() and not os.path.exists("guard"):
    open("guard", "w").close()
    try:
        seqbench.evaluate("none", sweep={{"tasks": ["cumsum"]}}, settings={SMALL}, workers=1)
    except ValueError as error:
        open("guard", "w").write(str(error))
"""
    monkeypatch.syspath_prepend(Path.cwd())
    modules = []
    for name, source in {"patched_layer": text, "edited_layer": text, "sweeping_layer": text + sweeping}.items():
        Path(f"{name}.py").write_text(source)
        importlib.invalidate_caches()
        modules.append(importlib.import_module(name))
    modules[0].GAIN = 0
    Path("edited_layer.py").write_text(text + "GAIN = 2")
    grid = {"models": [partial(module.Mine, out_features=1) for module in modules], "tasks": ["cumsum"]}
    with pytest.raises(CheckFailed, match=r"2 of 3 runs did not finish.*gives other outputs in a worker"):
        seqbench.evaluate(sweep=grid, settings=SMALL, workers=1, out="s")
    assert len(list(Path("s").rglob("result.json"))) == 1
    assert 'under `if __name__ == "__main__"' in Path("guard").read_text()


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"task": "mqar", "suite": "quick"}, "give either a task"),
        ({"task": "mqar", "workers": 2}, "with a suite or a sweep"),
        ({"suite": "quick", "seed": 1}, "leave out `seed` and `overwrite`"),
        ({"suite": "quick", "seeds": 3}, "for more, run mini-v1"),
        ({"task": "mqar", "seeds": 3}, "go with `suite`"),
        ({"suite": "quick", "slurm": "a.toml"}, "needs `out`"),
        ({"suite": "quick", "workers": 0}, "from 1 to 1024"),
        ({"suite": "quick", "slurm": "a.toml", "callback": print}, "cannot hear from Slurm"),
        ({"sweep": {"task": ["mqar"]}}, "write tasks = "),
        ({"sweep": {"tasks": [3]}}, "needs tasks as a list of names"),
    ],
)
def test_arguments_that_do_not_go_together(arguments, message):
    with pytest.raises(BadInput, match=message):
        seqbench.evaluate("gla", **arguments)


def test_the_example_notebook():
    import nbformat
    from nbclient import NotebookClient

    notebook = nbformat.read(Path(__file__).parents[2] / "examples/new-layer.ipynb", 4)
    for each in notebook.cells:
        each.source = each.source.replace("workers=2", "workers=1").replace('"train.steps": 100', '"train.steps": 4')
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    NotebookClient(notebook, timeout=600).execute(env=os.environ | {"PATH": path, "IPYTHONDIR": str(Path.cwd())})
    shown = [output["data"] for each in notebook.cells for output in each.get("outputs", []) if "data" in output]
    assert any("<table" in data.get("text/html", "") and "Smooth" in data["text/html"] for data in shown)
    assert seqbench.load_results("runs")["status"].to_pylist() == ["ok"] * 3


def test_a_task_s_file_is_run_again_at_each_call(monkeypatch):
    sample = "def sample(self, rng): return (x := rng.normal(size=(8, 1))), K * x"
    Path("own.py").write_text(
        f"import os, seqbench\nK = int(os.environ['K'])\nclass Own(seqbench.OwnTask):\n    {sample}"
    )
    errors = []
    for k in "12":
        monkeypatch.setenv("K", k)
        errors.append(seqbench.evaluate("none", "own.py:Own", gather(None, TINY)).metrics["mse"])
    assert errors[0] != errors[1]


def test_settings_are_a_dict():
    with pytest.raises(BadInput, match="settings must be a dict"):
        seqbench.evaluate("gla", "mqar", ["train.lr=1"])


def test_a_notebook_s_class_must_move_to_a_file_for_the_board(cli, cell, tiny_suite, inline):
    seqbench.evaluate(cell().Mine, suite="rungs-v1", only="reverse", out="runs")
    code, _, err = cli("leaderboard", "submit", "runs", "--name", "mine")
    assert (code, "move it to a file of its own" in err) == (2, True), err
