"""The ways to compute an operator. All give the same numbers up to rounding. This module loads no torch."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Literal, get_args

Backend = Literal["auto", "fused", "chunked", "reference"]

_chosen: Backend = "auto"


def chosen() -> Backend:
    return _chosen


@contextmanager
def use_backend(name: Backend) -> Iterator[None]:
    """Compute with this back end inside the block, on every thread.

    - `auto`: the fastest that serves the device, the type and the sizes.
    - `fused`: the CPU's kernels or FLA's wherever they serve, and `chunked` elsewhere.
    - `chunked`: torch's operations alone, as on a device without kernels.
    - `reference`: each operator's definition, a loop over steps or a product with its matrix.
    """
    global _chosen
    if name not in get_args(Backend):
        raise ValueError(f"unknown back end {name!r}: choose from {', '.join(get_args(Backend))}")
    previous, _chosen = _chosen, name
    try:
        yield
    finally:
        _chosen = previous
