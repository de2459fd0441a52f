"""Compiling a kernel for the kinds of its arguments, once for each machine."""

import hashlib
import logging
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any

import numba
from numba import types
from numba.core import cgutils, event
from numba.extending import NativeValue, models, register_jitable, register_model, unbox

from seqbench_baselines.kernels.memory import array_at

# No kernel allocates, so arrays need no reference counts.
_OPTIONS = {"error_model": "numpy", "_nrt": False, "no_cfunc_wrapper": True}

inlined = register_jitable(forceinline=True, **_OPTIONS)
"""For a function that kernels call."""


class _Strided(types.Array):  # type: ignore[misc]
    """A float32 array, passed as (address, shape, strides). `Tensor.numpy` costs more than a small kernel does."""

    def __init__(self, axes: int) -> None:
        super().__init__(types.float32, axes, "A", name=f"strided({axes})")


register_model(_Strided)(models.ArrayModel)


@unbox(_Strided)
def _unbox(kind: _Strided, value: Any, c: Any) -> Any:
    sizes = types.UniTuple(types.intp, kind.ndim)
    given = c.unbox(types.Tuple([types.uintp, sizes, sizes]), value)
    address, shape, strides = cgutils.unpack_tuple(c.builder, given.value, 3)
    array = array_at(c.context, c.builder, kind, address, shape, cgutils.unpack_tuple(c.builder, strides))
    return NativeValue(array, is_error=given.is_error)


@cache
def compiled(kernel: Callable[..., Any], kinds: tuple[int | type, ...]) -> Any:
    """A kind is an array's number of axes, or int, float or NoneType.

    One compilation serves all sizes and strides. An argument that is None removes the branches that need it.
    """
    scalars = {int: types.intp, float: types.float64, type(None): types.none}
    signature = tuple(_Strided(kind) if isinstance(kind, int) else scalars[kind] for kind in kinds)
    # Numba's cache notices an edit to a kernel's file but not to its callees', so the name carries them all.
    kernel.__qualname__ = f"{kernel.__name__}_{_source_hash()}"
    with event.install_listener("numba:compile", _Notice()):
        try:
            cached = numba.njit(nogil=True, cache=True, **_OPTIONS)(kernel)
            with suppress(EOFError, UnpicklingError):
                return cached.compile(signature)
            cached.recompile()  # This empties the cache, of which a crash has cut a file short.
            return cached.compile(signature)
        except (RuntimeError, OSError):  # No folder is writable, or the disk is full.
            return numba.njit(nogil=True, **_OPTIONS)(kernel).compile(signature)


@cache
def _source_hash() -> str:
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(Path(__file__).parent.glob("*.py"))))).hexdigest()[:8]


class _Notice(event.Listener):  # type: ignore[misc]
    given = False

    def on_start(self, _: object) -> None:
        if not _Notice.given:
            _Notice.given = True
            logging.getLogger("seqbench").warning("compiling CPU kernels, which takes some seconds and is cached")

    def on_end(self, _: object) -> None:
        pass
