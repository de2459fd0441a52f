"""Running a kernel on tensors, over torch's threads."""

import os
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import torch

from seqbench_baselines.kernels.compiler import compiled
from seqbench_baselines.kernels.lanes import LANES

Shape = tuple[int, ...]

_LEAST_SHARE = 2**22
"""The least work, in multiplications, for which waking another thread pays."""

STEPS_TO_A_JOB = 1024
"""Each job has its own sums, so the gradients do not depend on the threads."""

_KEPT_NUMBERS = 2**16
_kept = threading.local()
"""Each thread keeps so much scratch `memory`, which then stays in the CPU's caches."""

_NOT_TENSORS = (int, float, type(None))
_functions: dict[tuple[Any, ...], Any] = {}


def padded(size: int, multiple: int = LANES) -> int:
    return -(-size // multiple) * multiple


def sums_of(jobs: int, *shape: int) -> tuple[torch.Tensor, Shape]:
    """An argument in which each job sums a gradient of that shape. With one job, autograd has none left to add."""
    every = jobs, *shape
    return torch.empty(shape if jobs == 1 else every, dtype=torch.float32, device="cpu"), every


def groups(batch: int, length: int) -> tuple[int, int]:
    """The samples that share a job, and the jobs."""
    return (samples := max(1, STEPS_TO_A_JOB // length)), -(-batch // samples)


def launch(kernel: Callable[..., None], jobs: int, work: int, *arguments: Any, scratch: tuple[Shape, ...] = ()) -> None:
    """Call `kernel(first, last, *arguments, *scratch)` on shares of range(jobs), which take `work` multiplications.

    An argument is a number, None, a float32 tensor, or a pair of a dense tensor and the shape in which to see its
    memory. A tensor without unit stride along its last axis is copied, so it cannot be an output. Each thread gets its
    own arrays of the `scratch` shapes, with any contents. Jobs write to separate places, so the result does not depend
    on the number of threads.
    """
    given, held = list(arguments), [arguments]
    for i, x in enumerate(arguments):
        if type(x) is tuple:
            given[i] = x[0].data_ptr(), x[1], _strides(x[1])[1:]
        elif type(x) not in _NOT_TENSORS:
            given[i] = _, shape, strides = x.data_ptr(), x.shape, x.stride()
            if x.is_neg() if shape[-1] == 1 else strides[-1] != 1:  # A conjugate's imaginary part is negated lazily.
                held.append(x := x.resolve_neg().contiguous())
                given[i] = x.data_ptr(), shape, x.stride()
    if (function := _functions.get(key := (kernel, *map(type, given)))) is None:
        kinds: list[Any] = [len(x[1]) if type(x) is tuple else type(x) for x in given]
        function = _functions[key] = compiled(kernel, (int, int, *kinds, *map(len, scratch)))

    if work < 2 * _LEAST_SHARE or (threads := min(torch.get_num_threads(), jobs, work // _LEAST_SHARE)) < 2:
        _run(function, 0, jobs, given, scratch)
        return
    own, *shares = pairwise(jobs * share // threads for share in range(threads + 1))
    others = [_pool(os.getpid()).submit(_run, function, *share, given, scratch, held) for share in shares]
    try:
        _run(function, *own, given, scratch)
    finally:
        wait(others)
    for other in others:
        other.result()


def _run(function: Any, first: int, last: int, given: list[Any], scratch: tuple[Shape, ...], *held: Any) -> None:
    """`held` keeps the tensors alive for a thread whose caller was interrupted."""
    if not scratch:
        function(first, last, *given)
        return
    size, places = _places(scratch)
    kept = getattr(_kept, "memory", None)
    if kept is None or size > _KEPT_NUMBERS:
        kept = torch.empty(max(size, _KEPT_NUMBERS), dtype=torch.float32, device="cpu")  # torch aligns it to a vector.
        if size <= _KEPT_NUMBERS:
            _kept.memory = kept
    start = kept.data_ptr()
    function(first, last, *given, *[(start + offset, shape, strides) for offset, shape, strides in places])


@lru_cache
def _strides(shape: Shape) -> Shape:
    """The size of a dense array, and then its strides."""
    return (shape[0] * (rest := _strides(shape[1:]))[0], *rest) if shape else (1,)


@lru_cache
def _places(shapes: tuple[Shape, ...]) -> tuple[int, list[tuple[int, Shape, Shape]]]:
    """The numbers in all, and each array's offset in bytes, shape and strides. An axis of size 1 takes any index."""
    size, places = 0, []
    for shape in shapes:
        strides = tuple(stride * (count > 1) for count, stride in zip(shape, _strides(shape)[1:], strict=True))
        places.append((4 * size, shape, strides))
        size += _strides(shape)[0]
    return size, places


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork takes no threads along. They start as they are needed."""
    return ThreadPoolExecutor(1024, "seqbench-kernel")
