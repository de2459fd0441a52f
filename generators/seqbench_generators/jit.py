"""How generator kernels are compiled and cached.

Kernels are serial and release the GIL, so callers run them on threads: `parallel=True` would kill
forked DataLoader workers. There is no `fastmath`, because it lets the CPU's features change the bytes.
"""

import hashlib
import os
import tempfile
from collections.abc import Callable
from functools import cache
from pathlib import Path
from pickle import UnpicklingError
from typing import Any, TypeVar, cast

import numba
from numba.core.caching import FunctionCache
from numba.extending import lower_builtin, type_callable

F = TypeVar("F", bound=Callable[..., Any])


@cache
def _cache_folder() -> str | None:
    """A writable folder named after the shared modules' source, or None if there is none.

    Numba notices an edit to a kernel's own file but not to a callee's. Callees that several tasks
    share all live beside this file, so a change to any of them moves the cache to a new folder.
    """
    shared = sorted(Path(__file__).parent.glob("*.py"))
    sources = b"".join(text for path in shared if b"@kernel" in (text := path.read_bytes()))
    home = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    root = Path(os.environ.get("NUMBA_CACHE_DIR") or home)
    folder = root / "seqbench" / hashlib.sha256(sources).hexdigest()[:16]
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        return None
    return str(folder)


def wide_vectors() -> None:
    """Let the calling kernel's loops use 512-bit registers, which LLVM avoids on Intel's CPUs unless it is asked."""


def _ask_for_wide_vectors(context: Any, builder: Any, *_: Any) -> Any:
    set.add(builder.function.attributes, '"prefer-vector-width"="512"')  # llvmlite's own `add` knows only flags.
    return context.get_dummy_value()


type_callable(wide_vectors)(lambda _: lambda: numba.none)
lower_builtin(wide_vectors)(_ask_for_wide_vectors)


class _Cache(FunctionCache):  # type: ignore[misc]
    """A file that a crash has cut short counts as missing."""

    def load_overload(self, *key: Any) -> Any:
        try:
            return super().load_overload(*key)
        except (EOFError, UnpicklingError):
            return self.flush()


def kernel(function: F) -> F:
    """Compile `function` at its first call; without a writable cache, once in every process."""
    folder = _cache_folder()
    previous, numba.config.CACHE_DIR = numba.config.CACHE_DIR, folder or ""
    try:
        compiled = numba.njit(nogil=True, error_model="numpy")(function)
        if folder and compiled is not function:  # NUMBA_DISABLE_JIT leaves it as it is.
            compiled._cache = _Cache(function)
        return cast(F, compiled)
    finally:
        numba.config.CACHE_DIR = previous
