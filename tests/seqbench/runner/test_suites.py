import hashlib
import json
import os
import random
import re
import statistics
import subprocess
import sys
import time
from pathlib import Path

import pytest
from filelock import FileLock, Timeout

from seqbench.core.files import LOCK_NAME, write_json
from seqbench.records.verdict import best_rate
from seqbench.runner.machines import Machines
from seqbench.runner.protocol import plan_suite
from seqbench.runner.suites import load_suite
from seqbench.train.learner import Learner
from seqbench_baselines.config import BackboneConfig
from tests.conftest import KILLED
from tests.seqbench.conftest import repeatable
from tests.seqbench.tiny_suite import TINY_SUITE

FIRST_BACKBONE_KEYS = {
    "backbone",
    "layers",
    "width",
    "bidirectional",
    "short_conv",
    "mlp_ratio",
    "tie_embeddings",
    "glu",
    "prenorm",
}
ONE_TASK = re.sub(".*selective-copy.*", "", TINY_SUITE).replace("1e-3, 1e-2, 3e-2", "1e-2").replace("0, 1, 2", "0, 1")
ROOT = Path(__file__).parents[3]
CUMULATIVE = "def forward(self, x):\n    return x.cumsum(1) / {}"


def results_in(folder):
    return {path.parent.name: json.loads(path.read_text()) for path in Path(folder).glob("runs/*/result.json")}


def verdict_in(folder):
    (path,) = Path(folder).glob("*.verdict.json")
    return json.loads(path.read_text())


@pytest.mark.parametrize(
    ("name", "digest"),
    [
        ("mini-v1", "4682387a0b0f05f2"),
        ("paper-v1", "51d14690cb9a4a61"),
        ("paper-v2", "82f413ceed8bea90"),
        ("mad-v1", "bbb57f7f7930923c"),
        ("state-v1", "c6bf7e102ba02234"),
    ],
)
def test_a_suite_is_frozen(name, digest):
    """Through recipes, presets and defaults too. A change needs a new suite, never a new digest."""
    suite, settings = load_suite(name), []
    for model in ("dlr", "attention", "none"):
        for trial in plan_suite(suite, model, {}, Machines("cpu")):
            train, built = trial.base.train.model_dump(exclude_defaults=True), trial.base.model.params
            for key in set(BackboneConfig.model_fields) - FIRST_BACKBONE_KEYS:  # A later one must be at its default.
                assert built.pop(key) == BackboneConfig.model_fields[key].default
            settings.append([trial.entry.group, trial.base.task.fingerprint, built, train, [*trial.grid], suite.seeds])
    assert hashlib.sha256(json.dumps(settings, sort_keys=True).encode()).hexdigest()[:16] == digest


def test_the_quick_look_is_unranked_and_its_runs_are_part_of_the_full_suite():
    quick, full = (plan_suite(load_suite(name), "gla", {}, Machines("cpu")) for name in ("quick", "mini-v1"))
    assert not load_suite("quick").ranked
    assert [list(trial.grid.values()) for trial in quick] == [list(trial.grid.values())[1:2] for trial in full]


def test_the_rate_is_chosen_on_validation_and_then_repeated(cli, tiny_suite, inline):
    code, out, err = cli("eval", "--model", "gla", "--suite", "Tiny_V1", "--out", "s")
    assert code == 0, err
    results = results_in("s").values()
    assert len(results) == 10
    for task in verdict_in("s")["tasks"]:
        own = [result for result in results if task["task"].startswith(result["task"]["name"])]
        first = {result["train"]["lr"]: result["validation"] for result in own if result["seed"] == 0}
        assert first[task["lr"]] == max(first.values())
        scores = {r["seed"]: r["metrics"][r["metric"]] for r in own if r["train"]["lr"] == task["lr"]}
        assert task["scores"] == [scores[0], scores[1], scores[2]]
        assert task["mean"] == pytest.approx(statistics.mean(scores.values()))
        assert task["spread"] == pytest.approx(statistics.stdev(scores.values()))
        assert task["at_edge"] == (task["lr"] != 1e-2) == (task["task"] in err)
        assert sum(result["throughput"] is not None for result in own) == 1
        assert f"{task['mean']:.3f}" in out
    assert "grid's edge" in err


def test_more_seeds_reuse_the_runs_and_leave_the_ranked_verdict(cli, tiny_suite, inline):
    (tiny_suite / "one-v1.toml").write_text(ONE_TASK)
    for flags in ([], ["--seeds", 3], ["--seeds", 2], ["--seeds", 3]):
        assert cli("eval", "--model", "none", "--suite", "one-v1", *flags).code == 0
    verdicts = [json.loads(path.read_text()) for path in Path("runs/none").glob("*.verdict.json")]
    assert {len(verdict["tasks"][0]["scores"]): verdict["ranked"] for verdict in verdicts} == {2: True, 3: False}
    assert (len(verdicts), sorted(result["seed"] for result in results_in("runs/none").values())) == (2, [0, 1, 2])


def test_a_superseded_suite_runs_and_says_so(cli, tiny_suite, inline, caplog):
    (tiny_suite / "one-v1.toml").write_text(f'superseded_by = "tiny-v1"{ONE_TASK}')
    assert cli("eval", "--model", "none", "--suite", "one-v1").code == 0
    assert "one-v1 is superseded by tiny-v1" in caplog.text
    assert [load_suite(name).superseded_by for name in ("mad-v1", "paper-v1", "mini-v1")] == [
        "mad-v2",
        "paper-v2",
        "classic-v1",
    ]


@pytest.mark.parametrize(
    ("validations", "chosen"),
    [((0.5, 0.5, 0.5), 2), ((0.9, 0.5, 0.9), 1), ((None, -3.0, None), 2), ((-2.0, None, -1.0), 3), ((None,) * 3, 2)],
)
def test_ties_go_to_the_middle_and_a_failed_run_never_wins(validations, chosen):
    assert best_rate(dict(zip((1, 2, 3), validations, strict=True))) == chosen


def test_a_finished_run_is_not_repeated_and_an_edited_mixer_is(cli, tiny_suite, inline, layer_file, monkeypatch):
    command = ("eval", "--model", layer_file(CUMULATIVE.format(8)), "--suite", "one-v1", "--out", "s")
    (tiny_suite / "one-v1.toml").write_text(ONE_TASK)
    assert cli(*command).code == 0
    first = results_in("s")
    with monkeypatch.context() as patch:
        patch.setattr("seqbench.train.run.train", lambda *_, **__: pytest.fail("trained again"))
        assert cli(*command).code == 0
    layer_file(CUMULATIVE.format(2))
    assert cli(*command).code == 0
    assert len(results_in("s")) == 4
    assert all(repeatable(results_in("s")[name]) == repeatable(result) for name, result in first.items())
    assert len(set(re.findall(r"Mine @(\w+) on one-v1", cli("report", "s").out))) == 2


@pytest.mark.parametrize("error", [None, MemoryError])
def test_a_failed_run_is_recorded_and_the_rest_go_on(cli, tiny_suite, inline, monkeypatch, error):
    step = Learner.train_step

    def failing(self, pieces, lr):
        if error and self.config.lr == 3e-2:
            raise error
        return step(self, pieces, lr) * (float("nan") if self.config.lr == 3e-2 else 1)

    monkeypatch.setattr(Learner, "train_step", failing)
    assert cli("eval", "--model", "la", "--suite", "tiny-v1", "--out", "s").code == bool(error)
    statuses = sorted(result["status"] for result in results_in("s").values())
    if error:  # The other seeds wait, as the missing run may yet have the best rate.
        assert (statuses, list(Path("s").glob("verdict*"))) == (["ok"] * 4 + ["out-of-memory"] * 2, [])
        return
    assert statuses == ["diverged"] * 2 + ["ok"] * 8
    assert all(task["validation"]["0.03"] is None and task["lr"] < 0.03 for task in verdict_in("s")["tasks"])


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--set", "train.steps=5"], "train.steps is frozen in mini-v1"),
        (["--set", "model.Short-Conv=0"], "model.Short_Conv is frozen"),
        (["--set", "task.seq_len=8"], "is frozen"),
        (["--set", "model.stat=8"], "Did you mean 'state'"),
        (["--seed", "1"], "leave out --seed and --overwrite"),
        (["--seeds", "2"], "takes from 3 to 64 seeds"),
        (["--seeds", "65"], "takes from 3 to 64 seeds"),
    ],
)
def test_a_suite_cannot_be_bent(cli, flags, message):
    code, _, err = cli("eval", "--model", "gla", "--suite", "mini-v1", *flags)
    assert (code, message in err, os.listdir()) == (2, True, [])


def test_the_verdict_is_written_under_the_folders_lock(cli, tiny_suite, inline, monkeypatch):
    def write(path, value):
        with pytest.raises(Timeout):
            FileLock(path.parent / LOCK_NAME).acquire(timeout=0)
        write_json(path, value)

    monkeypatch.setattr("seqbench.runner.protocol.write_json", write)
    assert cli("eval", "--model", "none", "--suite", "tiny-v1", "--only", "cumsum", "--out", "s").code == 0
    assert verdict_in("s")["model"] == "none"


def test_kills_and_a_second_command_change_nothing(cli, tiny_suite, inline, tmp_path):
    """Real processes, killed whole or by their parent alone, each a random moment after it has written a file."""
    arguments = ["eval", "--model", "gla", "--suite", "tiny-v1", "--only", "cumsum", "--workers", "1", "--out"]
    assert cli(*arguments, "calm").code == 0

    def start(pool):
        command = [sys.executable, "-m", "tests.seqbench.tiny_suite", tiny_suite, pool, *arguments, tmp_path / "rough"]
        return subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE)

    def begun():
        return len(list(tmp_path.glob("rough/runs/*/run.json")))

    moments = random.Random(0)
    for pool, runs in (("inline", 1), ("workers", 3)):
        process = start(pool)
        while begun() < runs and process.poll() is None:
            time.sleep(0.005)
        time.sleep(moments.uniform(0, 0.05))
        process.kill()
        process.communicate()
        assert process.returncode == KILLED
    assert len(results_in("rough")) < 5
    other = start("inline")
    assert cli(*arguments, "rough").code == 0
    other.communicate()
    assert other.returncode == 0
    assert cli("report", "rough").out == cli("report", "calm").out
    calm, rough = ({name: repeatable(r) for name, r in results_in(folder).items()} for folder in ("calm", "rough"))
    assert rough == calm
    assert not list(tmp_path.glob("rough/**/*.partial")) + list(tmp_path.glob("rough/runs/*/checkpoint*"))
