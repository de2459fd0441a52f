"""What goes wrong on a card, replayed without one."""

import threading
from multiprocessing import Pipe
from types import SimpleNamespace

import pytest
import torch

from seqbench import evaluate
from seqbench.core import devices
from seqbench.records.result import Result
from seqbench.runner import machines, workers
from seqbench.runner.workers import Crash, Job, LocalPool
from seqbench.train import conditions
from seqbench.train.learner import _compiled
from tests.gpu.published import spec_of


@pytest.mark.parametrize(
    ("text", "lacks_memory"),
    [
        ("CUDA error: out of memory\nCUDA kernel errors might be asynchronously reported", True),
        ("CUDA error: CUBLAS_STATUS_ALLOC_FAILED when calling `cublasCreate(handle)`", True),
        ("cuFFT error: CUFFT_ALLOC_FAILED", True),
        ("cuDNN error: CUDNN_STATUS_INTERNAL_ERROR_DEVICE_ALLOCATION_FAILED", True),
        ("Triton Error [CUDA]: out of memory", True),
        ("MPS backend out of memory (MPS allocated: 17.9 GB)", True),
        ("CUDA error: an illegal memory access was encountered", False),
        ("CUDA error: CUBLAS_STATUS_EXECUTION_FAILED", False),
    ],
)
def test_each_library_s_words_for_running_out_of_memory(text, lacks_memory):
    assert devices.is_out_of_memory(RuntimeError(text)) == lacks_memory


@pytest.fixture
def threads(monkeypatch):
    """Workers become threads, each of which a job named "sticky" poisons. Returns those that were started."""
    started = []

    class Worker:
        def __init__(self, device):
            self.device, (self.pipe, theirs) = device, Pipe()
            started.append(threading.Thread(target=workers._work, args=(theirs, device), daemon=True))
            started[-1].start()

        def stop(self):
            pass

    def synchronize(_):
        if getattr(threading.current_thread(), "poisoned", False):
            raise RuntimeError("CUDA error: device-side assert triggered")

    def perform(job, device, callback):
        threading.current_thread().poisoned = job.spec == "sticky"
        return Crash(f"worker {started.index(threading.current_thread())}")

    monkeypatch.setattr(workers, "_Worker", Worker)
    monkeypatch.setattr(workers, "perform", perform)
    monkeypatch.setattr(devices, "synchronize", synchronize)
    return started


def test_a_worker_is_replaced_after_a_sticky_error_and_only_then(threads):
    with LocalPool(["cpu"]) as pool:
        outcomes = [outcome.text for _, outcome in pool.perform([Job(x, None, False) for x in ("a", "sticky", "b")])]
    assert outcomes == ["worker 0", "worker 0", "worker 1"]


@pytest.mark.parametrize(("slots", "status"), [(["cpu", "cpu"], "ok"), (["cpu"], "out-of-memory")])
def test_a_run_that_lacked_memory_on_a_shared_device_is_tried_again(threads, monkeypatch, slots, status):
    outcomes = [Result.model_construct(status=name) for name in ("out-of-memory", "ok")]
    monkeypatch.setattr(workers, "perform", lambda *_: outcomes.pop(0))
    with LocalPool(slots) as pool:
        assert [outcome.status for _, outcome in pool.perform([Job("a", None, False)])] == [status]


@pytest.mark.parametrize(("task", "cores", "each"), [("mqar", 64, 12), ("mqar", 4, 2), ("pathfinder/paper", 16, 1)])
def test_small_runs_share_a_card(monkeypatch, task, cores, each):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 2)
    monkeypatch.setattr(machines, "total_memory", lambda _: 80 * 10**9)
    monkeypatch.setattr(machines, "usable_cores", lambda: cores)
    assert machines.Machines("cuda").slots([spec_of("gla", task)]) == ["cuda:0", "cuda:1"] * each


@pytest.mark.parametrize("driver", [True, False])
def test_auto_says_so_if_it_passes_over_a_card(monkeypatch, caplog, driver):
    monkeypatch.setattr(devices, "_DRIVER", SimpleNamespace(exists=lambda: driver))
    monkeypatch.setattr(torch.version, "cuda", "13.0")
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    assert devices._usual_device.__wrapped__() == "cpu"
    assert ("built for CUDA 13.0: update the driver" in caplog.text) == driver


@pytest.mark.parametrize(("variants", "path"), [(4, "torch.compile"), (1, "torch.compile, partly eager")])
def test_each_run_is_compiled_afresh_or_its_result_says_that_it_was_not(monkeypatch, variants, path):
    """Together the three runs need more variants than either may have."""
    graphs, real = [], torch.compile
    monkeypatch.setattr(conditions, "_VARIANTS", variants)
    monkeypatch.setattr(
        torch, "compile", lambda model, **kw: real(model, **kw, backend=lambda g, _: graphs.append(g) or g)
    )
    settings = {"model.layers": 1, "model.mlp_ratio": 0, "model.short_conv": 0, "train.compile": True}
    settings |= {"train.steps": 1, "train.evaluations": 1, "train.validation_rows": 32, "train.test_rows": 32}
    for width in (4, 6, 8)[: variants - 1 or 1]:
        graphs.clear()
        result = evaluate("none", "cumsum", settings | {"model.width": width, "train.ess_budget": 0}, device="cpu")
        assert (result.paths[-1], len(graphs)) == (path, min(2, variants))


def test_each_length_is_compiled_apart_but_not_each_number_of_targets(monkeypatch):
    shapes, real = [], torch.compile

    def backend(graph, inputs):
        shapes.append(sum(isinstance(each, torch.SymInt) for each in inputs))
        return graph

    monkeypatch.setattr(torch, "compile", lambda model, **options: real(model, **options, backend=backend))
    torch.compiler.reset()
    forward = _compiled(lambda inputs, scored: inputs[scored])
    for length, targets in ((8, 3), (8, 5), (16, 5), (32, 7)):
        assert forward(torch.arange(length), torch.arange(targets)).tolist() == list(range(targets))
    assert shapes == [1, 1, 1]
