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
    (tmp_path / "dlr").mkdir()
    so_far = {"step": 1200, "best_step": 1100, "best_score": 0.5, "train_seconds": 500}
    (tmp_path / "dlr/checkpoint.json").write_text(json.dumps(so_far))
    assert run("dlr", "", None)[0] == 0
    assert run("tests", "old", None)[0] == 1
    failed, report = run("tests", "[gw0] [ 50%] PASSED tests/a.py::test_a \n[gw1] FAILED tests/a.py::test_b[x y] ", 1)
    tests, dlr = report.split("\n## ")[1:]
    assert (failed, "**Failed**" in tests, "**Unfinished**" in dlr) == (1, True, True)
    assert "1 passed, 1 failed, 0 error, 0 skipped.\n\n- `tests/a.py::test_b[x y]`" in tests
    assert "1,200 steps in 500 s. The best validation score is 0.5000, at step 1,100." in dlr
