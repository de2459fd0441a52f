import contextlib
import json
import shutil
from pathlib import Path

import pytest

from seqbench.cli import main
from seqbench.records import shipped
from tests.seqbench.conftest import InlinePool
from tests.seqbench.tiny_suite import suite_folder

MINE = """import pathlib
import torch
from helper import SCALE

pathlib.Path("executed").touch()

class Mine(torch.nn.Module):
    def __init__(self, width, gain=1.0):
        super().__init__()
        self.gain = gain

    def forward(self, x):
        return x.cumsum(1) * SCALE * self.gain
"""
ENTRIES = Path("leaderboard/submissions/tiny-v1")
REAL = Path(__file__).parents[3] / "leaderboard"


@pytest.fixture(scope="session")
def _submitted(tmp_path_factory):
    """A folder with the runs of a baseline, of a user's mixer and of half a suite, and a board of the three."""
    folder = tmp_path_factory.mktemp("submitted")
    (folder / "mine.py").write_bytes(MINE.replace("\n", "\r\n").encode())
    (folder / "helper.py").write_text("SCALE = 0.25\n")
    commands = {
        "gla": ["--model", "gla"],
        "mine": ["--model", "mine.py:Mine", "--set", "model.gain=2.0"],
        "half": ["--model", "dlr", "--only", "cumsum"],
    }
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr("seqbench.runner.suites._FOLDER", suite_folder(tmp_path_factory.mktemp("suites")))
        patch.setattr("seqbench.runner.machines.LocalPool", InlinePool)
        patch.setattr("seqbench.train.speed._OTHERS_CORES", 1e9)  # Other tests run beside this one.
        patch.setattr("seqbench.train.speed._TIMED_SECONDS", 0)
        for name, flags in commands.items():
            with contextlib.suppress(SystemExit):
                main(["eval", "--suite", "tiny-v1", "--out", f"runs/{name}", *flags])
            with contextlib.suppress(SystemExit):
                main(["leaderboard", "submit", f"runs/{name}", "--name", name, "--author", "The Tests"])
    (folder / "executed").unlink()
    assert len(list((folder / ENTRIES).iterdir())) == 3
    return folder


@pytest.fixture
def board(_submitted, cli, tiny_suite, inline, tmp_path, monkeypatch):
    """Run a leaderboard command in a copy of that folder, with no shipped entries."""
    monkeypatch.setattr(shipped, "FOLDER", tmp_path / "nothing")
    shutil.copytree(_submitted, tmp_path, dirs_exist_ok=True)
    return lambda *args: cli("leaderboard", *args)


@contextlib.contextmanager
def editing(path):
    content = json.loads(Path(path).read_text())
    yield content
    Path(path).write_text(json.dumps(content))


def ship(monkeypatch):
    """The package's entries are now the baselines of the board in this folder."""
    monkeypatch.setattr(shipped, "FOLDER", shutil.copytree(ENTRIES.parent, Path("shipped").resolve()))


def clone(name, new, **fields):
    shutil.copytree(ENTRIES / name, ENTRIES / new)
    with editing(ENTRIES / new / "submission.json") as submission:
        submission.update(name=new, **fields)
