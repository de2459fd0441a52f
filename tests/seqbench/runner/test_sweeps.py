import codecs
import json
import os
import re
from pathlib import Path

import pytest

from tests.seqbench.conftest import TINY, sets

GRID = """
models = ["gla", "attention", "lara"]
tasks = ["mqar"]
seeds = [0, 1]

[task]
seq_len = 32
kv_pairs = [2, 9]

[model]
state = [2, 4]
"""


def sweep(cli, text, *flags):
    Path("grid.toml").write_bytes(text if isinstance(text, bytes) else text.encode())
    return cli("sweep", "grid.toml", *sets(*TINY), *flags)


def results(folder="s"):
    return [json.loads(path.read_text()) for path in sorted(Path(folder).glob("runs/*/result.json"))]


def test_a_grid_runs_what_is_allowed_and_names_what_is_not(cli, inline):
    code, out, err = sweep(cli, GRID, "--out", "s")
    assert code == 0, err
    found = {(r["model"]["name"], r["model"]["params"].get("state"), r["seed"]) for r in results()}
    assert found == {(*model, seed) for model in [("gla", 2), ("gla", 4), ("attention", None)] for seed in (0, 1)}
    assert len(out.splitlines()) == 1 + 6
    assert "task.kv_pairs=9 model.state=2 seed=0: task: kv_pairs=9 needs 4·kv_pairs ≤ seq_len=32" in err
    assert "lara sees the whole sequence" in err
    assert len(set(err.splitlines())) == len(err.splitlines())
    assert all(result["throughput"] for result in results())
    assert "6 runs, 0 to do" in sweep(cli, GRID, "--out", "s", "--dry-run").out


def test_a_dry_run_estimates_and_writes_nothing(cli):
    out = sweep(cli, codecs.BOM_UTF8 + GRID.replace("\n", "\r\n").replace("models", "Models").encode(), "--dry-run").out
    assert "6 runs, 6 to do" in out
    assert os.listdir() == ["grid.toml"]


def test_a_list_of_lengths_is_one_value(cli, inline):
    text = 'models = "dlr"\ntasks = "cumsum"\ntrain = { eval_lengths = [8, 64], speed_lengths = [16, 128] }'
    assert sweep(cli, text, "--out", "s").code == 0
    (result,) = results()
    assert list(result["lengths"]) == ["8", "64"]
    assert [speed["length"] for speed in result["throughput"]["by_length"]] == [16, 128]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('model = ["gla"]\ntasks = ["mqar"]', "write models = [...]"),
        ('models = ["gla"]', "needs tasks as a list"),
        ('models = ["gla"]\ntasks = ["mqar"]\ntrain.lr = []', "empty list"),
        ('models = ["gla"]\ntasks = ["mqar"]\ntrain.lrs = [1]', "Did you mean 'lr'"),
        ('models = ["gla"]\ntasks = ["mqar"]\nseeds = ["a"]', "seed='a'"),
        ('models = ["lara"]\ntasks = ["mqar"]', "every combination is forbidden"),
        (f'models = ["gla"]\ntasks = ["mqar"]\nseeds = {list(range(10_001))}', "the limit is 10,000"),
        ("models = [gla]", "not valid TOML"),
        (f"seeds = {'[' * 1000}{']' * 1000}", "not valid TOML"),
        (f"seeds = [{'9' * 5000}]", "not valid TOML"),
        ("#" * 10**6 + "\n", "may have 1 MB"),
    ],
    ids=lambda value: value[:30],
)
def test_a_bad_grid_is_refused_before_any_work(cli, text, message):
    code, _, err = sweep(cli, text, "--out", "s")
    assert (code, os.listdir()) == (2, ["grid.toml"])
    assert message in err


def test_without_a_terminal_each_finished_run_gets_a_line(cli, inline, caplog):
    assert sweep(cli, 'models = ["none"]\ntasks = ["cumsum"]\nseeds = [0, 1]', "--out", "s", *sets(*TINY)).code == 0
    lines = [line for line in caplog.messages if line.startswith("runs ")]
    assert [re.sub("-[0-9a-f]{10}", "", line) for line in lines] == [f"runs {n}/2: none-cumsum ok" for n in (1, 2)]


def test_a_worker_that_raises_exits_or_is_killed_stops_no_other_and_is_tried_again(cli, layer_file, request):
    methods = """
    def forward(self, x):
        step = len(x) == 4 and self.training and next(self.steps)  # Only in training, past the checks.
        if step == 3 and os.path.exists("trouble"):  # After the first checkpoint, and again after the second.
            {"die": lambda: os.kill(os.getpid(), 9), "raise": lambda: 1 / 0, "exit": sys.exit, "live": int}[self.fate]()
        return x
    """
    setup = "global os, sys; import os, sys; self.fate, self.steps = fate, iter(range(1, 99))"
    layer_file(methods, setup, signature="width, fate=''")
    grid = 'models = "mine.py:Mine"\ntasks = "cumsum"\nmodel.fate = ["raise", "live", "die", "exit"]'
    Path("trouble").touch()
    code, _, err = sweep(cli, grid, "--out", "s", "--workers", "1")
    assert (code, "3 of 4 runs did not finish" in err, "ZeroDivisionError" in err) == (1, True, True)
    assert [(r["model"]["params"]["fate"], r["status"]) for r in results()] == [("live", "ok")]
    steps = [json.loads(path.read_text())["step"] for path in Path("s").glob("runs/*/checkpoint.json")]
    assert sorted(steps) == [2, 2, 4]
    Path("trouble").unlink()
    request.getfixturevalue("inline")
    assert sweep(cli, grid, "--out", "s", "--workers", "1").code == 0
    assert [r["metrics"] for r in results()] == [results()[0]["metrics"]] * 4


def test_values_that_differ_only_in_what_is_measured_are_one_run(cli, inline):
    assert sweep(cli, 'models = "dlr"\ntasks = "cumsum"\ntrain.eval_lengths = [[8], [16]]', "--out", "s").code == 0
    assert [list(result["lengths"]) for result in results()] == [["8", "16"]]
