import gc
import os
import sys
from typing import NamedTuple

import pytest
from hypothesis import HealthCheck, settings

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
os.environ["HF_UPDATE_DOWNLOAD_COUNTS"] = "0"
os.environ["WANDB_MODE"] = "offline"
os.environ.setdefault("OMP_NUM_THREADS", "1")  # Tests run side by side, one to a core.
gc.set_threshold(50_000)  # At the usual 700, collecting takes a tenth of the time, mostly in imports and compilers.

KILLED = 1 if sys.platform == "win32" else -9
"""The return code of a process after `kill()`."""

settings.register_profile(
    "quick",
    max_examples=25,
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")


class Outcome(NamedTuple):
    code: int
    out: str
    err: str


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch):
    """Run a seqbench command in this process, in an empty folder."""
    from seqbench.cli import main

    monkeypatch.chdir(tmp_path)

    def run(*args):
        with pytest.raises(SystemExit) as stop:
            main([str(arg) for arg in args])
        return Outcome(stop.value.code, *capsys.readouterr())

    return run


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def pytest_collection_finish():
    gc.freeze()  # Each full collection would otherwise walk all that torch and the tests' modules hold.


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs CUDA")


@pytest.fixture(autouse=True)
def _fla_only_where_it_is_tested(request):
    """Triton would tune its kernels for minutes at each of the other tests' sizes."""
    with pytest.MonkeyPatch.context() as patch:
        if request.node.get_closest_marker("gpu") and request.path.name != "test_fla.py":
            patch.setattr("seqbench_baselines.operators.fla._INSTALLED", False)
        yield
