import contextlib
import itertools
import json
import os
import socket
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

from seqbench.runner.workers import LocalPool, perform
from tests.seqbench.tiny_suite import suite_folder

TINY = ["model.width=8", "train.steps=6", "train.batch_size=4", "train.evaluations=3"]
TINY += ["train.validation_rows=8", "train.test_rows=8", "train.ess_samples=2", "train.state_budget=0"]

ONCE = "train.evaluations=1"
"""Each validation of a stored run costs a probe and an ESS."""


def sets(*assignments):
    return [word for assignment in assignments for word in ("--set", assignment)]


@pytest.fixture(autouse=True)
def _brief_timing(monkeypatch):
    monkeypatch.setattr("seqbench.train.speed._TIMED_SECONDS", 0)
    monkeypatch.setattr("seqbench.train.speed._WARM_UP_SECONDS", 0)
    monkeypatch.setattr("seqbench.train.speed._CHECKED_STEPS", 16)
    monkeypatch.setattr("seqbench.train.speed._OTHERS_CORES", 1e9)  # Other tests run beside this one.


@pytest.fixture
def thorough():
    """Turns `brief` off."""


@pytest.fixture
def brief(request, monkeypatch):
    """Runs skip the checks of their layer and the timing of its decoding, which are half of a tiny run's time."""
    if "thorough" not in request.fixturenames:
        monkeypatch.setattr("seqbench.train.run.require_sound", lambda *_: None)
        monkeypatch.setattr("seqbench.train.course.require_no_leak", lambda *_: None)
        monkeypatch.setattr("seqbench.train.speed._decoding", lambda *_: {"decode_reason": "it was skipped"})


@pytest.fixture
def tiny_suite(tmp_path_factory, monkeypatch):
    """Add the suite `tiny-v1`, and return the folder of suites."""
    folder = suite_folder(tmp_path_factory.mktemp("suites"))
    monkeypatch.setattr("seqbench.runner.suites._FOLDER", folder)
    return folder


class InlinePool(LocalPool):
    def perform(self, jobs):
        for job in jobs:
            yield job, perform(job, "cpu")


@pytest.fixture
def inline(monkeypatch):
    """Carry out runs in this process, sparing the seconds that a worker takes to import torch."""
    monkeypatch.setattr("seqbench.runner.machines.LocalPool", InlinePool)


@pytest.fixture
def tiny_eval(cli):
    """Run a very short `eval` that must succeed, and return its result.json."""

    def run(model="gla", task="mqar", *assignments, out="run", flags=()):
        source = ["--task", task] if task else []
        code, _, err = cli("eval", "--model", model, *source, "--out", out, *sets(*TINY, *assignments), *flags)
        assert code == 0, err
        return json.loads(Path(out, "result.json").read_text(), parse_constant=pytest.fail)

    return run


@pytest.fixture
def layer_file(tmp_path):
    """Write a user's file with a class `Mine`, from its methods, and return what --model takes."""

    def write(methods, setup="pass", path="mine.py", signature="width"):
        head = "import torch\nimport seqbench\n\nclass Mine(torch.nn.Module):\n"
        constructor = f"    def __init__(self, {signature}):\n        super().__init__()\n        {setup}\n\n"
        (tmp_path / path).write_text(head + constructor + textwrap.indent(textwrap.dedent(methods), "    "))
        return f"{tmp_path / path}:Mine"

    return write


def on_two_ranks(out, *arguments):
    """The result.json of an `eval` under torchrun."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [sys.executable, *launch, "-m", "seqbench", "eval", *arguments, "--out", out, "--device", "cpu"]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo"}
    done = subprocess.run(command, env=env, capture_output=True, text=True, timeout=200)
    assert (done.returncode, done.stdout.count("saved in")) == (0, 1), done.stderr
    return json.loads(Path(out, "result.json").read_text())


@contextlib.contextmanager
def stopped_at_write(stop):
    """The run in the block is interrupted as it puts that file in place, counting from 0."""
    writes, real = itertools.count(), os.replace

    def replace(*paths):
        if next(writes) == stop:
            raise KeyboardInterrupt
        real(*paths)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(os, "replace", replace)
        with pytest.raises(AssertionError):
            yield


def repeatable(result):
    """A result without its clocks."""
    return {key: value for key, value in result.items() if key not in ("throughput", "seconds")}
