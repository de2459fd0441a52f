"""The device, the threads and the back end under which a run computes."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import torch

from seqbench.core import devices
from seqbench.records.spec import RunSpec
from seqbench.train.compiling import own_cache
from seqbench_baselines.backends import use_backend

_NUMBERS_A_THREAD = 2**18
_USUAL_WIDTH = 64


def usual_threads(spec: RunSpec) -> int:
    """One for each 2^18 numbers in a layer's input, up to as many as torch would use.

    A small step is hundreds of short operations. More threads gain nothing there, and each operation waits for the
    slowest, so one that shares its core with another process slows the run tenfold. The choice never looks at the
    machine's load, because sums round differently on other numbers of threads.
    """
    rows = math.ceil(spec.train.batch_size / spec.train.accumulation)
    numbers = rows * spec.task.load().length * (spec.model.width or _USUAL_WIDTH)
    return max(1, min(torch.get_num_threads(), numbers // _NUMBERS_A_THREAD))


@contextmanager
def conditions(spec: RunSpec, device: torch.device) -> Iterator[None]:
    threads = spec.train.threads or (usual_threads(spec) if device.type == "cpu" else None)
    with (
        devices.using(device, threads),
        use_backend(spec.train.backend),
        own_cache() if spec.train.compile else nullcontext(),
    ):
        yield
