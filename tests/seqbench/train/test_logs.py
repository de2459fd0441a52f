from contextlib import nullcontext
from pathlib import Path
from unittest.mock import MagicMock

import pytest
import torch

import seqbench
from seqbench.core.settings import gather
from tests.seqbench.conftest import TINY

SMALL = gather(None, [*TINY, "task.seq_len=8"])
pytestmark = pytest.mark.usefixtures("cli")


def dropping(width):
    return torch.nn.Sequential(torch.nn.Linear(width, width), torch.nn.Dropout(0.5))


def scalars(name):
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator("run/tensorboard-events").Reload().Scalars(name)]


def test_a_callback_hears_each_validation_and_the_losses_between():
    events = []
    result = seqbench.evaluate("gla", "cumsum", SMALL | {"train.log_every": 1}, callback=events.append)
    assert [event["step"] for event in events] == list(range(7))
    keys = result["curves"][0].keys()
    assert [{key: event[key] for key in keys} for event in events[::2]] == result["curves"]
    assert {(event["id"], event["validation"], event["loss"] > 0) for event in events[1::2]} == {
        (result.id, None, True)
    }


def test_a_callback_cannot_change_or_cost_a_run(caplog):
    calls = []

    def meddle(event):
        calls.append(torch.rand(9))
        if event["step"] == 3:
            raise ConnectionError("no server")

    quiet = seqbench.evaluate(dropping, "cumsum", SMALL)
    loud = seqbench.evaluate(dropping, "cumsum", SMALL | {"train.log_every": 1}, callback=meddle)
    assert (loud.id, loud.metrics, len(calls)) == (quiet.id, quiet.metrics, 4)
    assert caplog.text.count("the callback failed, and the run goes on without it") == 1


def test_tensorboard_is_live_and_a_resumed_run_has_each_step_once():
    settings = SMALL | {"train.tensorboard": True, "train.log_every": 1}

    def interrupt(event):
        if event["step"] == 4:
            assert [step for step, _ in scalars("loss")] == [1, 2, 3]
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        seqbench.evaluate("gla", "cumsum", settings, out="run", callback=interrupt)
    result = seqbench.evaluate("gla", "cumsum", settings, out="run")
    assert [step for step, _ in scalars("loss")] == [1, 2, 3, 4, 5, 6]
    assert scalars("validation") == [(point.step, pytest.approx(point.validation)) for point in result.curves]


def test_a_log_that_cannot_start_costs_a_warning(monkeypatch, caplog):
    monkeypatch.setattr("torch.utils.tensorboard.SummaryWriter", None)
    assert seqbench.evaluate("none", "cumsum", SMALL | {"train.tensorboard": True}, out="run").status == "ok"
    assert "tensorboard could not start" in caplog.text


def test_weights_and_biases_offline(monkeypatch, caplog):
    import wandb

    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_BASE_URL", "http://127.0.0.1:9")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    for name in ("CONFIG", "CACHE", "DATA"):
        monkeypatch.setenv(f"WANDB_{name}_DIR", str(Path.cwd()))
    result = seqbench.evaluate("gla", "cumsum", SMALL | {"train.wandb": True}, out="run")
    wandb.teardown()
    (log,) = Path("run/wandb-logs").glob("wandb/offline-run-*/*.wandb")
    for text in ("test/r2", *(repr(point.validation)[:12] for point in result.curves)):
        assert text.encode() in log.read_bytes()
    assert "goes on without it" not in caplog.text


@pytest.mark.parametrize("crashes", [False, True])
def test_weights_and_biases_is_told_of_a_crash(crashes, monkeypatch):
    monkeypatch.setattr("wandb.init", init := MagicMock())
    if crashes:
        monkeypatch.setattr("seqbench.train.course.Course.test", MagicMock(side_effect=KeyError))
    with pytest.raises(KeyError) if crashes else nullcontext():
        seqbench.evaluate("none", "cumsum", SMALL | {"train.wandb": True}, out="run")
    init.return_value.finish.assert_called_once_with(exit_code=int(crashes))
