"""Running a kernel on tensors, over torch's threads."""

import os
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from functools import cache, lru_cache
from itertools import pairwise
from typing import Any

import torch
from torch import Tensor

from seqbench_baselines.kernels.compiler import compiled
from seqbench_baselines.kernels.lanes import LANES
from seqbench_baselines.kernels.memory import swap_subnormal_mode

Shape = tuple[int, ...]

_LEAST_SHARE = 2**22
"""The least work, in multiplications, for which waking another thread pays."""


def padded(size: int, multiple: int = LANES) -> int:
    return -(-size // multiple) * multiple


def launch(kernel: Callable[..., None], jobs: int, work: int, *arguments: Any, scratch: tuple[Shape, ...] = ()) -> None:
    """Call `kernel(first, last, *arguments, *scratch)` on shares of range(jobs), which take `work` multiplications.

    An argument is a number, None, a float32 tensor with unit stride along its last axis, or a pair of a dense tensor
    and the shape in which to see its memory. Each thread gets its own arrays of the `scratch` shapes, with any contents.
    Jobs write to separate places, so the result does not depend on the number of threads.
    """
    given, kinds = [], [int, int]
    for x in arguments:
        if isinstance(x, Tensor):
            x = x.data_ptr(), x.shape, x.stride()
        elif type(x) is tuple:
            x = x[0].data_ptr(), x[1], _strides(x[1])[1:]
        given.append(x)
        kinds.append(len(x[1]) if type(x) is tuple else type(x))
    function = compiled(kernel, (*kinds, *map(len, scratch)))

    if work < 2 * _LEAST_SHARE or (threads := min(torch.get_num_threads(), jobs, work // _LEAST_SHARE)) < 2:
        return _run(function, 0, jobs, given, scratch)
    own, *shares = pairwise(jobs * share // threads for share in range(threads + 1))
    others = [_pool(os.getpid()).submit(_run, function, *share, given, scratch) for share in shares]
    try:
        _run(function, *own, given, scratch)
    finally:
        wait(others)
    for other in others:
        other.result()


def _run(function: Any, first: int, last: int, given: list[Any], scratch: tuple[Shape, ...]) -> None:
    if scratch:
        size, places = _places(scratch)
        memory = torch.empty(size, dtype=torch.float32, device="cpu")  # torch aligns it to a vector.
        given = given + [(memory.data_ptr() + offset, shape, strides) for offset, shape, strides in places]
    set_mode = compiled(_set_subnormal_mode, (int,))
    before = set_mode(-1)  # A decaying state passes through subnormal numbers, which cost a hundred times more.
    try:
        function(first, last, *given)
    finally:
        set_mode(before)


def _set_subnormal_mode(mode: int) -> Any:
    return swap_subnormal_mode(mode)


@lru_cache
def _strides(shape: Shape) -> Shape:
    """The size of a dense array, and then its strides."""
    return (shape[0] * (rest := _strides(shape[1:]))[0], *rest) if shape else (1,)


@lru_cache
def _places(shapes: tuple[Shape, ...]) -> tuple[int, list[tuple[int, Shape, Shape]]]:
    """The numbers in all, and each array's offset in bytes, shape and strides."""
    size, places = 0, []
    for shape in shapes:
        places.append((4 * size, shape, _strides(shape)[1:]))
        size += _strides(shape)[0]
    return size, places


@cache
def _pool(process: int) -> ThreadPoolExecutor:
    """One for each process, since a fork takes no threads along. They start as they are needed."""
    return ThreadPoolExecutor(1024, "seqbench-kernel")
