"""The device, the threads, the back end and the compiler under which a run computes."""

import logging
import math
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from seqbench.core import devices
from seqbench.records.spec import RunSpec
from seqbench_baselines.backends import use_backend

_NUMBERS_A_THREAD = 2**18
_USUAL_WIDTH = 64
_VARIANTS = 64  # Of one compiled function: for each mixer of a hybrid, in training and evaluation, at each length.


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
    with devices.using(device, threads), use_backend(spec.train.backend), ExitStack() as compiling:
        if spec.train.compile:  # torch keeps a few variants of a function for the whole process, then runs it eagerly.
            torch.compiler.reset()
            torch._dynamo.utils.counters.clear()
            compiling.enter_context(torch.compiler.config.patch(recompile_limit=_VARIANTS))  # type: ignore[attr-defined]
        yield


def compiled_path() -> str:
    """The entry for `paths` in result.json, which says whether a part of the model has run eagerly."""
    if not any("recompile_limit" in reason for reason in torch._dynamo.utils.counters["unimplemented"]):
        return "torch.compile"
    logging.getLogger("seqbench").warning("warning: a part of the model ran eagerly, as it kept needing new code")
    return "torch.compile, partly eager"
