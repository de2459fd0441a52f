import os
from pathlib import Path

import pytest
import torch

from seqbench import get_task
from seqbench.layers.resolve import resolve
from seqbench.train.conditions import conditions
from seqbench_baselines.backends import chosen

CPU = torch.device("cpu")


@pytest.fixture
def threads(monkeypatch):
    """The counts that torch is told to use, on a machine of 8 cores."""
    told = []
    monkeypatch.setattr(torch, "get_num_threads", lambda: 8)
    monkeypatch.setattr(torch, "set_num_threads", told.append)
    return told


@pytest.mark.parametrize(
    ("task", "settings", "count"),
    [
        ("mqar", {}, 1),
        ("pathfinder", {}, 1),
        ("mqar", {"model.width": 512}, 4),
        ("mqar", {"model.width": 512, "train.accumulation": 2}, 2),
        ("shift/paper", {}, 8),
        ("mqar", {"train.threads": 3}, 3),
    ],
)
def test_a_small_step_takes_one_thread_and_a_large_one_all(threads, task, settings, count):
    with conditions(resolve("gla", get_task(task), settings, 0, CPU), CPU):
        assert threads == [count]
    assert threads[-1] == 8


@pytest.mark.parametrize(("given", "used"), [(None, "PASSIVE"), ("ACTIVE", "ACTIVE")])
def test_the_command_line_s_threads_sleep_while_they_wait(cli, monkeypatch, given, used):
    monkeypatch.setenv("OMP_WAIT_POLICY", given or "")
    if given is None:
        monkeypatch.delenv("OMP_WAIT_POLICY")
    cli("--help")
    assert os.environ["OMP_WAIT_POLICY"] == used


def test_each_back_end_is_a_run_of_its_own_with_the_same_losses(tiny_eval, cli):
    paths = {
        "auto": ["fused-convolution", "fused-scan"],
        "chunked": ["chunked-scan", "fft"],
        "reference": ["reference"],
    }
    results = [tiny_eval("gla,dlr", "cumsum", "model.width=16", f"train.backend={name}", out=name) for name in paths]
    assert {result["train"]["backend"]: result["paths"] for result in results} == paths
    assert len({result["id"] for result in results}) == 3
    first, *others = ([point["loss"] for point in result["curves"][1:]] for result in results)
    assert others == [pytest.approx(first, rel=1e-4)] * 2
    assert chosen() == "auto"
    code, _, err = cli("eval", "--model", "gla", "--task", "mqar", "--set", "train.backend=numba")
    assert (code, "auto, fused, chunked, reference" in err) == (2, True)


def test_a_suite_on_another_back_end_can_be_submitted(cli, tiny_suite, inline):
    suite = ("--suite", "tiny-v1", "--only", "cumsum", "--out", "gla")
    assert cli("eval", "--model", "gla", *suite, "--set", "train.backend=chunked").code == 0
    assert cli("leaderboard", "submit", "gla", "--name", "gla", "--author", "The Tests").code == 0
    assert cli("leaderboard", "validate").code == 0
    record = Path("leaderboard/submissions/tiny-v1/gla/tasks/cumsum.json")
    record.write_text(record.read_text().replace('"chunked"', '"reference"'))
    assert cli("leaderboard", "validate").code == 1
