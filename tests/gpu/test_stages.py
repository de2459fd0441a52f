"""`make gpu`'s report, from stages that finish, fail or run out of time."""

import json
from types import SimpleNamespace

import pytest

from tests.gpu import stages


def test_a_stage_that_runs_out_of_time_keeps_what_it_printed():
    child = "print('so far'); import subprocess; subprocess.run(['sleep', '60'])"
    assert stages.python(SimpleNamespace(seconds=2), "-S", "-c", child) == ("so far\n", None)


@pytest.fixture
def run(monkeypatch, tmp_path):
    def run(stage, printed, code):
        monkeypatch.setattr(stages, "card_name", lambda _: "NVIDIA H100 80GB")
        monkeypatch.setattr(stages, "python", lambda *_: (printed, code))
        failed = stages.main([stage, "--runs", str(tmp_path), "--reports", str(tmp_path)])
        return failed, (tmp_path / "nvidia-h100-80gb.md").read_text("utf-8")

    return run


def test_stages_that_run_alone_make_one_report(run, tmp_path):
    (folder := tmp_path / "mqar/runs/gla").mkdir(parents=True)
    spec = {"task": {"name": "mqar", "preset": "paper"}, "model": {"name": "gla"}, "train": {"steps": 5000}}
    (folder / "run.json").write_text(json.dumps(spec))
    so_far = {"step": 1200, "best_step": 1100, "best_score": 0.5, "train_seconds": 500}
    (folder / "checkpoint.json").write_text(json.dumps(so_far))
    assert run("mqar", "", None)[0] == 0
    assert run("tests", "old", None)[0] == 1
    failed, report = run("tests", "[gw0] [ 50%] PASSED tests/a.py::test_a \n[gw1] FAILED tests/a.py::test_b[x y] ", 1)
    tests, mqar = report.split("\n## ")[1:]
    assert (failed, "**Failed**" in tests, "**Unfinished**" in mqar) == (1, True, True)
    assert "1 passed, 1 failed, 0 error, 0 skipped.\n\n- `tests/a.py::test_b[x y]`" in tests
    assert "| mqar/paper | not run | unfinished: 0.500 after 1,200 of 5,000 steps |" in mqar
